import numpy as np
import pytest
import torch

from sidmill.search import scan as scanning
from sidmill.search.scan import best_places, rising_order, scan


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
@pytest.mark.parametrize(("rows", "count", "share"), [(3, 5, 1), (40, 7, 0.1), (2500, 4, 0.8), (2500, 4, 0.001)])
def test_the_scan_finds_what_sorting_every_score_finds(monkeypatch, convert, rows, count, share):
    monkeypatch.setattr(scanning, "BLOCK_ROWS", 1100)
    random = np.random.default_rng(rows)
    queries, corpus = (
        random.integers(-9, 10, (size, 6)).astype(np.float32) for size in (300, rows)
    )  # exact, with ties
    among, excluded = random.random(rows) < share, random.random((300, rows)) < 0.2
    scales = random.integers(1, 4, rows).astype(np.float32)
    every = np.where(among & ~excluded, queries @ corpus.T * scales, -np.inf)
    order = np.argsort(-every, kind="stable")[:, :count]
    expected = np.take_along_axis(every, order, 1)

    options = {"exclude": tuple(map(convert, excluded.nonzero())), "among": convert(among), "scales": convert(scales)}
    scores, found = map(np.asarray, scan(convert(queries), convert(corpus), count, **options))

    np.testing.assert_array_equal(scores, expected)
    np.testing.assert_array_equal(np.where(found >= 0, np.take_along_axis(every, found, 1), -np.inf), expected)
    np.testing.assert_array_equal(found < 0, expected == -np.inf)
    assert all(len(set(row[row >= 0])) == (row >= 0).sum() for row in found)
    if convert is np.asarray:
        np.testing.assert_array_equal(found[found >= 0], order[found >= 0])


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
def test_each_owner_gets_its_best_places_and_then_minus_one(convert):
    owners, scores = np.array([0, 0, 0, 0, 2, 2]), np.array([-1.5, 2, -0.25, 1, -np.inf, -3], np.float32)
    places = best_places(convert(owners), convert(scores), 4, 3)
    assert places.tolist() == [[1, 3, 2], [-1, -1, -1], [5, -1, -1], [-1, -1, -1]]


@pytest.mark.parametrize("most", [9, 2**40, 2**62])
def test_the_rising_order_is_that_of_a_stable_sort_however_large_the_keys(most):
    keys = np.random.default_rng(0).integers(-most, most, 1000).repeat(3)
    np.testing.assert_array_equal(rising_order(keys), np.argsort(keys, kind="stable"))
