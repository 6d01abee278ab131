from collections import Counter

import numpy as np
import polars as pl
import pytest

from sidmill.search.keywords import KeywordIndex

TITLES = [
    "DEWALT 20-Volt Cordless Drill DCD771C2",
    "DEWALT 20-Volt Cordless Drill DCD791D2",
    "Akkubohrschrauber für Fliesen",
    "Große Küchenwaage",
    "LED护眼台灯学生宿舍",
    "台式电脑和灯泡",
    "ステンレスのはさみ",
    "무선청소기",
    "Настольная лампа",
    "กระเป๋าเดินทาง",
    "Spider-Man (2002)",
    "WALL·E",
    "Zoë's hammock",
    "Tea AND biscuits: NOT sweet*",
    "",
]


@pytest.fixture(scope="module")
def index():
    return KeywordIndex(pl.Series(TITLES))


@pytest.mark.parametrize(
    ("query", "row"),
    [
        ("dcd771c2", 0),
        ("DCD-791 D2", 1),
        ("cordles drills 791", 1),
        ("schrauber", 2),
        ("KUCHEN WAAGE", 3),
        ("台灯", 4),
        ("泡", 5),
        ("はさみ", 6),
        ("청소기", 7),
        ("лампы", 8),
        ("เดินทาง", 9),
        ("spiderman", 10),
        ("wall-e", 11),
        ("zoes", 12),
        ("ha", 12),
        ("z", 12),
        ("NOT sweet", 13),
        ('-tea title:(" [a TO z]^9', 13),
    ],
)
def test_a_title_is_found_in_any_script_however_it_is_typed(index, query, row):
    assert index.search(query, 1)[1].tolist() == [row]


@pytest.mark.parametrize("query", ["", " ", ".*", '"', "\0", "qqq", "ﷺ" * 100_000])
def test_a_query_that_shares_nothing_finds_nothing(index, query):
    assert not len(index.search(query, 5)[1])


@pytest.fixture(scope="module")
def random_titles():
    rng = np.random.default_rng(0)
    words = ["".join(rng.choice([*"abcde"], rng.integers(2, 6))) for _ in range(60)]
    titles = [" ".join(rng.choice(words, rng.integers(1, 6))) for _ in range(2000)]
    return titles, KeywordIndex(pl.Series(titles))


@pytest.mark.parametrize("allowed", ["all", "half", "few", "none", "the worst"])
def test_the_best_scores_among_any_rows_are_those_of_bm25s_formula(random_titles, allowed):
    titles, index = random_titles
    trigrams = [Counter(f" {title} "[start : start + 3] for start in range(len(title))) for title in titles]
    lengths, rng = np.array([*map(len, titles)]), np.random.default_rng(0)
    for row in range(5):
        counts = np.array([[each[trigram] for trigram in trigrams[row]] for each in trigrams])
        holders = (counts > 0).sum(0)
        idf = np.log(1 + (len(titles) - holders + 0.5) / (holders + 0.5))
        expected = counts * 2.2 / (counts + 1.2 * (0.25 + 0.75 * lengths / lengths.mean())[:, None]) @ idf / idf.sum()
        shares = {"all": 1, "half": 0.5, "few": 0.01, "none": 0}
        among = rng.random(len(titles)) < shares[allowed] if allowed in shares else expected < np.sort(expected)[-200]
        scores, rows = index.search(titles[row], 10, among)
        assert among[rows].all()
        np.testing.assert_allclose(scores, expected[rows], rtol=1e-4)
        np.testing.assert_allclose(scores, np.sort(expected[among & (expected > 0)])[::-1][:10], rtol=1e-4)
