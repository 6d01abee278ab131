import numpy as np
import pytest

from sidmill.search import index as indexing
from sidmill.search.index import Index

ROWS, COUNT = 6000, 32
RANDOM = np.random.default_rng(0)
CODES = RANDOM.integers(0, (20, 20, 99), (ROWS, 3))
TOPICS = 20 * RANDOM.standard_normal((20, 1, 24)) + 12 * RANDOM.standard_normal((20, 20, 24))
VECTORS = (TOPICS[CODES[:, 0], CODES[:, 1]] + 8 * RANDOM.standard_normal((ROWS, 24))).clip(-127, 127).astype(np.int8)
TRIALS, QUERIES = VECTORS[RANDOM.integers(ROWS, size=(2, 100, 2))].sum(2, dtype=np.float32)
IDS = {
    "by content": CODES,
    "after a category": np.column_stack([RANDOM.integers(0, 3, ROWS), CODES]),
    "shuffled": RANDOM.permutation(CODES),
    "a code for each row": np.arange(ROWS)[:, None],
    "all the same": np.zeros((ROWS, 2), int),
}


@pytest.fixture(autouse=True)
def small_budgets(monkeypatch):
    monkeypatch.setattr(indexing, "FEWEST", 1)


def cosines(queries, vectors=VECTORS):
    return queries @ (vectors / np.linalg.norm(vectors.astype(float), axis=1, keepdims=True).clip(1e-9)).T


def recall(found, every):
    return np.mean([np.isin(np.argsort(-each)[:COUNT], own).mean() for own, each in zip(found, every, strict=True)])


@pytest.mark.parametrize("kind", IDS)
def test_any_ids_keep_the_recall_with_a_mask_or_without(kind):
    index, among = Index(VECTORS, IDS[kind], TRIALS), CODES[:, 0] % 2 == 0
    assert recall(index.scan(QUERIES, COUNT)[1], cosines(QUERIES)) > 0.95
    assert recall(index.scan(QUERIES, COUNT, among=among)[1], np.where(among, cosines(QUERIES), -np.inf)) > 0.95


def test_ids_that_follow_the_content_leave_less_to_read():
    real, shuffled = (Index(VECTORS, IDS[kind], TRIALS).budget for kind in ("by content", "shuffled"))
    assert real < ROWS / 20 and 2 * real < shuffled


@pytest.mark.parametrize("share", [0, 0.002, 0.02])
def test_under_a_narrow_mask_it_finds_what_sorting_every_score_finds(share):
    random, vectors = np.random.default_rng(1), VECTORS[np.arange(ROWS) % 100]  # with ties
    vectors[::50] = 0
    index, among, excluded = (
        Index(vectors, CODES, TRIALS),
        random.random(ROWS) < share,
        random.random((100, ROWS)) < 0.2,
    )
    index.budget = 300
    every = np.where(among & ~excluded, cosines(QUERIES, vectors).round(9), -np.inf)
    order = np.argsort(-every, kind="stable")[:, :COUNT]
    expected = np.take_along_axis(every, order, 1)

    scores, found = index.scan(QUERIES, COUNT, exclude=excluded.nonzero(), among=among)

    np.testing.assert_allclose(scores, expected, atol=1e-3)
    np.testing.assert_array_equal(found, np.where(expected > -np.inf, order, -1))


def test_a_query_that_excludes_all_of_its_cells_still_gets_the_best_of_the_rest():
    every = cosines(QUERIES[:3])
    excluded = (every > np.median(every[1])) & (np.arange(3) == 1)[:, None]
    _, found = Index(VECTORS, CODES, TRIALS).scan(QUERIES[:3], 5, exclude=excluded.nonzero())
    assert found[1].tolist() == np.argsort(-np.where(excluded, -np.inf, every)[1])[:5].tolist()


def test_a_query_gets_the_same_alone_as_in_a_batch():
    index = Index(VECTORS, CODES, TRIALS)
    index.budget //= 4  # so that the cells that it reads matter
    _, found = index.scan(QUERIES, COUNT)
    assert recall(found, cosines(QUERIES)) < 0.95
    np.testing.assert_array_equal(found, [index.scan(query[None], COUNT)[1][0] for query in QUERIES])
