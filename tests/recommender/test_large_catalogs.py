import numpy as np
import pytest

from sidmill.recommender.events import read_histories
from sidmill.recommender.histories import Histories
from sidmill.recommender.query import Query
from sidmill.recommender.sources import Content, Popularity, corpus
from sidmill.search import index

HISTORIES = [["3-1"], ["7-0", "8-2", "9-9"], [f"{group}-4" for group in range(25)]]


@pytest.fixture
def indexed(recommender, shop, monkeypatch):
    """The shop's recommender, with its new items, as if its catalog were large."""
    with monkeypatch.context() as patch:
        patch.setattr(corpus, "EXACT_UP_TO", 0)
        patch.setattr(index, "FEWEST", 1)
        made = recommender.on(shop.added)
        made.recommend(HISTORIES), made.recommend(HISTORIES, slot="similar")
    return made


def test_with_an_index_every_slot_and_filter_gives_nearly_what_the_exact_scan_gives(recommender, shop, indexed):
    exact, few = recommender.on(shop.added), ["20-9", "21-0", "22-8", "23-3"]
    for options in ({}, {"slot": "similar"}, {"new_items": 2}, {"among": few}, {"exclude": [["4-0"], [], few]}):
        lists = zip(indexed.recommend(HISTORIES, 4, **options), exact.recommend(HISTORIES, 4, **options), strict=True)
        assert all(len(found) == 4 and len({*found} & {*right}) >= 3 for found, right in lists), options


def test_an_index_finds_the_items_that_were_just_added(indexed):
    (content,) = (each for each in indexed._model.sources if isinstance(each, Content))
    new = np.flatnonzero(content.items.new)
    query = Query(Histories.from_lengths(new, np.ones_like(new)), len(content.items), filter_seen=False)
    assert content.corpus.budget < len(content.items) and len(new) == 60
    np.testing.assert_array_equal(content.propose(query, {}).items[:, 0], new)


@pytest.mark.parametrize("share", [0, 0.02, 0.3, 1])
def test_the_most_popular_of_a_mask_are_found_however_far_down_they_lie(recommender, share):
    (source,) = (each for each in recommender._model.sources if isinstance(each, Popularity))
    allowed, every = np.random.default_rng(0).random(240) < share, source.most_popular(240, None)
    assert source.most_popular(3, allowed).tolist() == [item for item in every if allowed[item]][:3]


def test_the_events_of_a_batch_are_read_as_those_of_each_history_alone():
    timed = [{"key": "a", "time": 9, "type": "buy", "order": "x"}, {"key": "b", "time": 5}]
    given, rows = [timed, ["b", "a"], [], [{"key": "a", "order": "x"}]], {"a": 0, "b": 1}
    read = read_histories(given, rows, {"buy": 3}).histories
    np.testing.assert_array_equal(read.items, [1, 0, 1, 0, 0])
    np.testing.assert_array_equal(read.times, [5, 9, np.nan, np.nan, np.nan])
    np.testing.assert_array_equal(read.weights, [1, 3, np.nan, np.nan, np.nan])
    assert len({*read.orders}) == 5
