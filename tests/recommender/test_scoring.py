import math

import numpy as np
import pytest

from sidmill.recommender import baselines
from sidmill.recommender.histories import CONTEXT, Histories
from sidmill.recommender.metrics import gains, means


def histories_of(lists):
    """The last of each list is its target."""
    lengths = np.array([len(each) for each in lists])
    return Histories(np.concatenate(lists), lengths.cumsum() - lengths, lengths.cumsum() - 1)


def test_metrics_match_cases_worked_by_hand():
    ranked = np.tile(np.arange(12), (5, 1))
    found = gains(ranked, np.array([0, 2, 6, 10, 2]), sharers=np.array([1, 1, 1, 1, 4]))
    assert found["recall_5"].tolist() == [1, 1, 0, 0, 1 / 4]
    assert found["recall_10"].tolist() == [1, 1, 1, 0, 1 / 4]
    assert found["ndcg_5"].tolist() == [1, 1 / 2, 0, 0, 1 / 8]
    assert found["ndcg_10"].tolist() == [1, 1 / 2, 1 / 3, 0, 1 / 8]


def test_rare_figures_cover_the_rare_cases_and_are_absent_without_any():
    by_case = {"recall_5": np.array([1, 0, 0, 0])}
    assert means(by_case, {"rare": np.array([True, True, False, False])}) == {"recall_5": 0.25, "rare_recall_5": 0.5}
    assert means(by_case, {"rare": np.zeros(4, bool)}) == {"recall_5": 0.25}


def test_popularity_passes_over_seen_items_only_when_asked():
    popular, cases = baselines.by_popularity(np.array([1, 9, 5, 7]), 0), histories_of([[3, 3, 0], [1, 0, 2]])
    assert baselines.popularity(popular, cases, False)[:, :5].tolist() == [[1, 3, 2, 0, -1]] * 2
    assert baselines.popularity(popular, cases, True)[:, :4].tolist() == [[1, 2, 0, -1], [3, 2, -1, -1]]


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
    popular = baselines.by_popularity(np.bincount(np.concatenate(train), minlength=50), 0)
    similar = baselines.similarities(histories_of(train), popular)
    found = baselines.item_knn(similar, popular, histories_of(asked), filter_seen)

    users = [{user for user, history in enumerate(train) if item in history} for item in items]

    def cosine(a, b):
        shrunk = (len(users[a]) + baselines.SHRINK) * (len(users[b]) + baselines.SHRINK)
        return 0 if a == b else len(users[a] & users[b]) / math.sqrt(shrunk)

    nearest = [sorted(popular, key=lambda other, item=item: -cosine(item, other))[:4] for item in items]
    for (*history, _), row in zip(asked, found, strict=True):
        scores = np.zeros(50)
        for age, item in enumerate(history[::-1][:CONTEXT]):
            for other in nearest[item]:
                scores[other] += baselines.DECAY**age * cosine(item, other)
        allowed = [item for item in popular if not (filter_seen and item in history)]
        assert row.tolist() == sorted(allowed, key=(-scores).__getitem__)[:10]
