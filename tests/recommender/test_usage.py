import numpy as np
import polars as pl
import pytest

from sidmill.recommender.usage import SHRINK, Usage


def links_of(usage):
    pairs = zip(np.arange(len(usage.links)).repeat(usage.links).tolist(), usage.linked.tolist(), strict=True)
    return dict(zip(pairs, usage.strengths.tolist(), strict=True))


@pytest.fixture
def usage():
    log = pl.DataFrame({"user": [0, 0, 0, 1, 1], "item": [0, 1, 2, 1, 0], "time": [1, 2, 9, 4, 5]})
    return Usage.count(log, 4, seed=0)


def test_links_weigh_each_meeting_by_its_gap_and_never_join_two_users(usage):
    assert usage.uses.tolist() == [[2, 1, 0], [2, 0, 0], [1, 1, 1], [0, 0, 0]]
    links, twice, once = links_of(usage), 2 + SHRINK, 1 + SHRINK
    assert len(links) == 6
    assert links[0, 1] == pytest.approx([2 / twice, 1 / twice], rel=1e-3)
    assert links[0, 2] == pytest.approx([(2 * twice * once) ** -0.5, 2**-0.5 / twice], rel=1e-3)
    assert links[2, 1] == pytest.approx([(twice * once) ** -0.5, 0], rel=1e-3)


def test_counts_follow_their_items_into_another_catalog(usage):
    moved = usage.take(np.array([2, -1, 0]))
    assert moved.uses[:, 0].tolist() == [1, -1, 2]
    assert links_of(moved) == {(0, 2): links_of(usage)[2, 0], (2, 0): links_of(usage)[0, 2]}
