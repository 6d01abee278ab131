import json
import subprocess
import sys
from collections import Counter

import polars as pl
import pytest

import sidmill
from sidmill.commands.lookup import Finder
from sidmill.errors import InputError
from sidmill.release.files import parquet_bytes
from sidmill.release.parsing import parse_id
from sidmill.release.release import Release


@pytest.fixture
def index(releases):
    return json.loads((releases[0] / "index.json").read_bytes())


@pytest.mark.parametrize("command", ["lookup", "diff", "export", "add"])
def test_a_small_command_imports_nothing_slow(command, releases, vectors, tmp_path):
    pl.DataFrame({"key": ["new"], "embedding": (vectors[:1] + 1).tolist()}).write_parquet(tmp_path / "new.parquet")
    more = {
        "lookup": ["--item", "007"],
        "diff": [releases[1]],
        "export": ["--format", "csv", "--out", "ids.csv"],
        "add": ["new.parquet", "--out", "added"],
    }
    script = "import atexit, sys; atexit.register(lambda: print(*sys.modules)); import sidmill.__main__"
    line = [sys.executable, "-c", script, command, releases[0], *more[command]]
    imported = subprocess.check_output(line, cwd=tmp_path, text=True).splitlines()[-1].split()
    assert "polars" in imported
    assert not {"torch", "numba", "mlflow", "matplotlib", "transformers"} & set(imported)


def test_an_item_is_found(releases, index, run):
    assert json.loads(run("lookup", releases[0], "--item", "007", "--json"))["id"] == index["007"]


def test_a_title_cannot_command_the_terminal(releases, index, run):
    assert run("lookup", releases[0], "--item", "007") == f"{''.join(index['007'])}\t007\tBond [2J\n"


@pytest.mark.parametrize("length", [1, 2, 3])
def test_a_prefix_gives_exactly_the_items_under_it(releases, index, run, length):
    prefix = index["sku-9"][:length]
    answer = json.loads(run("lookup", releases[0], "--id", "".join(prefix), "--limit", 80, "--json"))
    expected = {key: tokens for key, tokens in index.items() if tokens[:length] == prefix}
    assert {match["key"]: match["id"] for match in answer["matches"]} == expected
    assert answer["items"] == len(expected)


def test_a_cut_list_says_how_many_are_left(releases, index, run):
    ((token, count),) = Counter(tokens[0] for tokens in index.values()).most_common(1)
    lines = run("lookup", releases[0], "--id", token, "--limit", 2).splitlines()
    assert lines[2:] == [f"… and {count - 2} more. Raise --limit to see them."]


@pytest.mark.parametrize(
    "text",
    ["<a_12><b_3>", " <a_12> <b_3> ", '["<a_12>", "<b_3>"]', "12,3", "12 3", "12-3", "(12, 3)", "a_12 b_3",
     "<|sid_begin|><s_a_12><s_b_3><|sid_end|>"],
)  # fmt: skip
def test_an_id_may_be_written_in_the_usual_ways(text):
    assert parse_id(text, [16, 16, 16]) == [12, 3]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not an ID"),
        ("hammer", "not an ID"),
        ("-1", "not an ID"),
        ("1.5", "not an ID"),
        ("<b_3>", "token 1 must be one of <a_0> to <a_15>"),
        ("1,16", "token 2 must be one of <b_0> to <b_15>"),
        ("1,2,3,4", "has 4 tokens"),
    ],
)
def test_what_is_no_id_is_refused(text, message):
    with pytest.raises(InputError, match=message):
        parse_id(text, [16, 16, 16])


def test_a_question_with_no_answer_says_why(releases, run):
    for words, message in [
        (["--item", "7"], 'has no item "7". Its keys are like "007"'),
        (["--item", "\udcff"], "has no item"),
        (["--text", " "], "text is empty"),
        (["--text", "hammer", "--where", "price<=3"], "Give one with --catalog"),
        (["--item", "007", "--among", "007"], "go with --text"),
        (["--item", "007", "--id", "0"], "exactly one of"),
        ([], "exactly one of"),
    ]:
        with pytest.raises(InputError, match=message):
            run("lookup", releases[0], *words)


def test_an_item_that_left_the_catalog_is_called_retired(releases, run, tmp_path):
    pl.read_parquet(releases[0].parent / "items.parquet")[1:].write_parquet(tmp_path / "fewer.parquet")
    sidmill.fit(tmp_path / "fewer.parquet", previous=releases[0], train={"epochs": 1}).save(tmp_path / "next")
    with pytest.raises(InputError, match="was retired"):
        run("lookup", tmp_path / "next", "--item", "007")
    assert "Bond" in run("lookup", releases[0], "--text", "bond 007")
    assert "007" not in run("lookup", tmp_path / "next", "--text", "bond 007", "--among", "007", "--among", "sku-2")


def test_free_text_finds_the_item_that_it_means_with_or_without_markup(worded, run):
    plain, marked = (
        json.loads(run("lookup", worded, "--text", text, "--json"))
        for text in ("a tool to drive nails & pull them", "<p>a tool to <b>drive</b> nails &amp; pull them</p>")
    )
    assert plain["matches"][0]["key"] == "hammer"
    assert plain == marked
    with pytest.raises(InputError, match="nothing but markup"):
        run("lookup", worded, "--text", "<br>")


def found(run, release, text, *more):
    return [each["key"] for each in json.loads(run("lookup", release, "--text", text, "--json", *more))["matches"]]


def test_a_search_goes_by_keywords_where_vectors_fail_and_by_vectors_where_keywords_do(worded, run):
    assert [found(run, worded, text)[0] for text in ("cho", "sweets", "eye makeup")] == ["chocolate"] * 2 + ["mascara"]
    answer = json.loads(run("lookup", worded, "--text", "Green tea", "--json"))
    assert answer["codes"] == sidmill.load(worded).encode("Green tea").tolist()
    assert answer["matches"][0]["similarity"] == pytest.approx(1, abs=0.02)


def test_a_release_with_no_titles_is_searched_by_its_vectors(worded):
    release = sidmill.load(worded)
    files = {name: release.file(name) for name in release.manifest["files"]}
    files["items.parquet"] = parquet_bytes(release.table("items").with_columns(title=pl.lit(None, pl.String)))
    best = Finder(Release(release.manifest, files)).near("sweets", 1)["matches"][0]
    assert (best["key"], best["title"]) == ("chocolate", None)


def test_a_release_with_no_encoder_is_searched_by_keywords(releases, vectors, run, tmp_path):
    answer = json.loads(run("lookup", releases[0], "--text", "bonds", "--json"))
    assert [(each["key"], each["similarity"]) for each in answer["matches"]] == [("007", None)]
    assert run("lookup", releases[0], "--text", "hammer") == ""
    model = {"kind": "rqkmeans", "codebook_sizes": [16, 16]}
    sidmill.fit(vectors, model=model, train={"epochs": 1}).save(tmp_path / "bare")
    with pytest.raises(InputError, match="only its keys can be searched"):
        run("lookup", tmp_path / "bare", "--text", "hammer")


def test_filters_take_items_out_of_a_search_and_leave_the_order(worded, run, tmp_path):
    (stock := tmp_path / "stock.csv").write_text("sku,price\nhammer,$30\ndrill,$90\ntea,$4\nmascara,$9\n")
    ranked = found(run, worded, "drill")
    for filters, passing in [
        (["--exclude", "drill", "--exclude", "nobody"], set(ranked) - {"drill"}),
        (["--among", "tea", "--among", "hammer"], {"tea", "hammer"}),
        (["--catalog", stock, "--where", "price<=30", "--exclude", "tea"], {"hammer", "mascara"}),
        (["--catalog", stock, "--where", "price>=100"], set()),
    ]:
        assert found(run, worded, "drill", *filters) == [key for key in ranked if key in passing]
