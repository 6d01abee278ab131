import json

import numpy as np
import polars as pl
import pytest

from sidmill import InputError
from sidmill.catalog.behaviour import blend
from sidmill.catalog.hashes import text_hashes
from sidmill.catalog.split import roles

PARAMS = {"model.codebook_sizes": [32, 16, 16], "train.epochs": 6}


@pytest.fixture(scope="module")
def histories():
    """Each user keeps to one of 24 groups of items, which have nothing to do with content. No one uses the last 100."""
    rng = np.random.default_rng(0)
    return [(rng.choice(50, 8, replace=False) * 24 + user % 24).tolist() for user in range(1200)]


@pytest.fixture(scope="module")
def vectors(clustered):
    return clustered(1300, 64)


@pytest.fixture(scope="module")
def fit_with(fit, tmp_path_factory):
    def run(vectors, histories, params=None, **options):
        path = tmp_path_factory.mktemp("histories") / "shop.inter.json"
        path.write_text(json.dumps(dict(enumerate(histories))))
        return fit(vectors, PARAMS | (params or {}), interactions=path, **options)

    return run


@pytest.fixture(scope="module")
def release(fit_with, vectors, histories):
    return fit_with(vectors, histories)


def test_interactions_bring_items_used_together_under_one_prefix(fit_with, vectors, histories, release):
    content_alone = fit_with(vectors, histories, {"prepare.collaborative_weight": 0})
    assert content_alone.metrics["next_item_recall"] < 0.12  # chance is 100 / 1300
    assert release.metrics["next_item_recall"] > 0.6


def test_held_out_interactions_do_not_touch_the_ids(fit_with, vectors, histories, release):
    rng = np.random.default_rng(1)
    other = fit_with(vectors, [[*history[:-2], *rng.integers(1300, size=2).tolist()] for history in histories])
    np.testing.assert_array_equal(other.ids, release.ids)


def test_renumbering_the_items_gives_the_same_quality(fit_with, vectors, histories, release):
    numbers = np.random.default_rng(2).permutation(1300)
    other = fit_with(vectors[np.argsort(numbers)], [numbers[history].tolist() for history in histories])
    assert other.metrics["next_item_recall"] == pytest.approx(release.metrics["next_item_recall"], abs=0.06)


def test_an_unused_item_keeps_its_vector_so_encode_finds_its_prefix(vectors, histories, release):
    interactions = pl.DataFrame({"user": np.arange(1200).repeat(8), "item": np.ravel(histories)})
    blended = blend(vectors, text_hashes(pl.Series(release.keys)), interactions, 0.6)
    np.testing.assert_array_equal(blended[1200:], vectors[1200:])
    np.testing.assert_array_equal(release.encode(vectors[1200:])[:, 0], release.ids[1200:, 0])


def test_the_budget_holds_when_behaviour_changes(fit_with, vectors, histories, release):
    changed = [[item // 2 for item in history] for history in histories]
    assert 0.95 <= fit_with(vectors, changed, previous=release).metrics["unchanged"] < 1


def test_the_splits_hold_out_each_users_last_two_or_the_last_fifth_of_the_time():
    interactions = pl.DataFrame({"user": [0] * 7 + [1, 1, 2], "time": [1, 2, 3, 4, 5, 6, 10, 7, 9, 8]})
    assert roles(interactions, "leave-one-out").tolist() == [0, 0, 0, 0, 0, 1, 2, 1, 2, 2]
    assert roles(interactions, "time").tolist() == [0, 0, 0, 0, 0, 0, 2, 0, 1, 0]
    with pytest.raises(InputError, match="no times"):
        roles(interactions.with_columns(time=None), "time")
