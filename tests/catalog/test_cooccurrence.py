from itertools import combinations

import numpy as np
import polars as pl
import pytest

from sidmill.catalog.cooccurrence import cooccurrence
from sidmill.catalog.log import Log


@pytest.mark.parametrize("window", [1, 4, 50])
def test_the_counts_match_a_loop_over_all_pairs(window):
    rng = np.random.default_rng(window)
    user, item = np.sort(rng.integers(0, 5, 40)), rng.integers(0, 7, 40)
    weight, counted = rng.random(40) + 0.1, rng.random(40) < 0.8
    expected = np.zeros((8, 8))
    for a, b in combinations(np.flatnonzero(counted), 2):
        if user[a] == user[b] and item[a] != item[b] and b - a <= window:
            expected[item[b], item[a]] += np.sqrt(weight[a] * weight[b]) / weight.mean() / (b - a) ** 0.5
    log = Log.from_events(pl.DataFrame({"user": user, "item": item, "weight": weight}))
    assert cooccurrence(log, 8, window, counted).toarray() == pytest.approx(expected, rel=1e-5)
