import math
from collections import Counter
from itertools import permutations

import numpy as np
import polars as pl
import pytest
from scipy import stats

from sidmill.catalog.log import Log
from sidmill.recommender import baselines
from sidmill.recommender.cases import cases_after, next_orders
from sidmill.recommender.histories import CONTEXT, Histories
from sidmill.recommender.metrics import gains, margin


def as_histories(lists):
    return Histories.from_lengths(np.concatenate(lists), np.array([len(each) for each in lists]))


def as_log(lists):
    return Log.from_events(
        pl.DataFrame({"user": range(len(lists)), "item": [list(each) for each in lists]}).explode("item")
    )


def orders(*rows):
    """From (user, time, items)."""
    events = pl.DataFrame(rows, ["user", "time", "item"], orient="row").with_row_index("order").explode("item")
    return Log.from_events(events)


def listed(histories):
    return [histories.items[start:stop].tolist() for start, stop in zip(histories.starts, histories.stops, strict=True)]


def test_metrics_match_cases_worked_by_hand():
    found = gains(np.tile(np.arange(12), (5, 1)), as_histories([[0], [2], [6], [10], [0, 2, 2, 11]]))
    assert found["recall_5"].tolist() == [1, 1, 0, 0, 2 / 3]
    assert found["recall_10"].tolist() == [1, 1, 1, 0, 2 / 3]
    assert found["ndcg_10"] == pytest.approx([1, 1 / 2, 1 / 3, 0, 1.5 / (1.5 + 1 / math.log2(3))])
    assert gains(np.array([[1, -1]]), as_histories([[0, 3]]))["recall_5"] == 0


def test_items_that_share_an_id_share_its_hits():
    found = gains(np.array([[0, 4], [0, 4]]), as_histories([[1], [1, 2]]), np.array([0, 0, 0, 0, 1]))
    assert found["recall_5"].tolist() == [1 / 4, 1 / 4]


def test_the_interval_counts_users_and_not_their_cases():
    values = np.random.default_rng(0).random(200)
    assert margin(values, np.arange(200)) == pytest.approx(1.96 * stats.sem(values))
    assert margin(values.repeat(9), np.arange(200).repeat(9)) == pytest.approx(1.96 * stats.sem(values))


def test_a_case_is_a_users_first_whole_order_after_the_cut():
    log = orders((0, 1, [1, 2]), (0, 6, [3, 4]), (0, 7, [5]), (1, 5, [6]), (2, 8, [7]), (3, 5, [8]), (3, 9, [9]))
    cases = cases_after(log, 5)
    assert (listed(cases.histories), listed(cases.orders), list(cases.users)) == ([[1, 2], [8]], [[3, 4], [9]], [0, 3])
    assert listed(next_orders(log, log.time > 5, every=True).orders) == [[3, 4], [5], [9]]
    assert not len(cases_after(log, 9))


def test_sessions_that_begin_after_the_cut_are_asked_for_their_last_event():
    cases = cases_after(orders((0, 1, [0]), (0, 2, [1]), (1, 6, [2]), (1, 7, [3]), (1, 8, [4]), (2, 9, [5])), 5)
    assert (listed(cases.histories), listed(cases.orders)) == ([[2, 3]], [[4]])


def test_popularity_passes_over_seen_items_only_when_asked_and_buy_again_never():
    log, asked = as_log([np.repeat(range(4), [1, 9, 5, 7])]), as_histories([[0, 0, 3], [1, 0]])
    assert baselines.popularity(log, 4, asked, False)[:, :5].tolist() == [[1, 3, 2, 0, -1]] * 2
    assert baselines.popularity(log, 4, asked, True)[:, :3].tolist() == [[1, 2, -1], [3, 2, -1]]
    assert baselines.buy_again(log, 4, asked, True)[:, :4].tolist() == [[0, 3, 1, 2], [1, 0, 3, 2]]


def test_popularity_is_recent_where_there_are_times():
    log = orders(*((user, user, [int(user >= 90)]) for user in range(100)))
    assert baselines.most_popular(log, 3).tolist() == [1, 0, 2]


def test_ease_is_a_ridge_regression_of_each_item_on_the_others(monkeypatch):
    monkeypatch.setattr(baselines, "RIDGE", 3)
    had = np.random.default_rng(0).random((300, 30)) < np.linspace(0.1, 0.4, 30)
    lists, scores = [np.flatnonzero(row) for row in had], np.zeros((300, 30))
    for item in range(30):
        others = np.delete(had, item, 1).astype(float)
        scores[:, item] = others @ np.linalg.solve(others.T @ others + 3 * np.eye(29), others.T @ had[:, item])
    found = baselines.ease(as_log(lists), 30, as_histories(lists[:20]), True)
    assert found[:, :5].tolist() == np.argsort(-np.where(had, -np.inf, scores)[:20])[:, :5].tolist()


def test_transitions_look_forward():
    log = as_log([[0, 1, 2]] * 2 + [[1, 3]] * 3)
    assert baselines.transitions(log, 4, as_histories([[1], [0]]), True)[:, :2].tolist() == [[3, 2], [1, 2]]


def test_ties_in_popularity_do_not_follow_item_numbers():
    order = baselines.by_popularity(np.ones(10_000, int), 0)
    assert abs(np.corrcoef(order, np.arange(10_000))[0, 1]) < 0.05


@pytest.mark.parametrize("filter_seen", [False, True])
def test_item_knn_matches_plain_loops(filter_seen, monkeypatch):
    monkeypatch.setattr(baselines, "ENTRIES_AT_ONCE", 200)
    monkeypatch.setattr(baselines, "NEIGHBOURS", 4)
    rng, items = np.random.default_rng(0), range(50)
    train = [rng.integers(0, 45, rng.integers(2, 8)) for _ in range(70)]
    asked = [rng.integers(0, 50, length) for length in (2, 2, 3, 6, 15, 40)]
    log = Log.from_events(pl.DataFrame({"user": range(70), "item": [each.tolist() for each in train]}).explode("item"))
    counts = np.bincount(log.item, minlength=50)
    popular = baselines.by_popularity(counts, 0)
    found = baselines.item_knn(log, 50, as_histories(asked), filter_seen)

    together = Counter()
    for history in train:
        for a, b in permutations(range(len(history)), 2):
            together[history[a], history[b]] += abs(a - b) ** -0.5

    def cosine(a, b):
        shrunk = (counts[a] + baselines.SHRINK) * (counts[b] + baselines.SHRINK)
        return 0 if a == b else together[a, b] / math.sqrt(shrunk)

    nearest = [sorted(popular, key=lambda other, item=item: -cosine(item, other))[:4] for item in items]
    for history, row in zip(asked, found, strict=True):
        scores = np.zeros(50)
        for age, item in enumerate(history[::-1][:CONTEXT]):
            for other in nearest[item]:
                scores[other] += baselines.DECAY**age * cosine(item, other)
        allowed = [item for item in popular if not (filter_seen and item in history)]
        assert row.tolist() == sorted(allowed, key=(-scores).__getitem__)[:10]
