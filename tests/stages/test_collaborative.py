import json

import numpy as np
import polars as pl
import pytest
import torch

from sidmill import InputError
from sidmill.catalog.hashes import text_hashes
from sidmill.catalog.log import Log
from sidmill.catalog.split import roles
from sidmill.commands.add import add
from sidmill.embed.behaviour import blend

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


@pytest.mark.parametrize(
    ("chooser", "work"),
    [("sidmill.hardware", "behaviour"), ("sidmill.stages.evaluate", "quality"), ("sidmill.hardware", "add")],
)
def test_large_products_go_to_the_device(chooser, work, fit_with, vectors, histories, release, monkeypatch):
    """Tensors on the meta device hold no values, so work that is sent there fails once its result is read."""
    monkeypatch.setattr(f"{chooser}.local_device", lambda params: torch.device("meta"))
    monkeypatch.setattr("sidmill.tokenizer.frozen.SMALL_JOB", 0)
    with pytest.raises((NotImplementedError, RuntimeError, TypeError), match=r"(?i)meta") as failure:
        add(release, vectors[:5] + 1) if work == "add" else fit_with(vectors, histories, {"train.epochs": 1})
    assert work in {entry.path.stem for entry in failure.traceback}


def test_only_a_research_split_keeps_the_newest_interactions_from_the_ids(fit_with, vectors, histories, release):
    rng, split = np.random.default_rng(1), {"prepare.split": "leave-one-out"}
    changed = [[*history[:-2], *rng.integers(1300, size=2).tolist()] for history in histories]
    held_back = fit_with(vectors, histories, split).ids
    np.testing.assert_array_equal(fit_with(vectors, changed, split).ids, held_back)
    assert (release.ids != held_back).any()


def test_renumbering_the_items_gives_the_same_quality(fit_with, vectors, histories, release):
    numbers = np.random.default_rng(2).permutation(1300)
    other = fit_with(vectors[np.argsort(numbers)], [numbers[history].tolist() for history in histories])
    assert other.metrics["next_item_recall"] == pytest.approx(release.metrics["next_item_recall"], abs=0.06)


def test_a_new_item_lands_under_the_first_code_of_its_much_used_kin(fit_with):
    """Content sets only a small difference between the kinds of item, and behaviour a large one."""
    rng, kind = np.random.default_rng(0), np.arange(480) % 24
    vectors = (0.6 * rng.standard_normal((24, 64))[kind] + rng.standard_normal((480, 64))).astype("f4")
    histories = [(rng.choice(16, 8, replace=False) * 24 + user % 24).tolist() for user in range(600)]
    params = {"model.kind": "rqkmeans", "model.codebook_sizes": [24, 16, 16], "prepare.collaborative_weight": 0.9}
    release = fit_with(vectors[:432], histories, params)  # no one uses the last 48 of these

    def with_kin(codes, rows):
        return np.mean([code in release.ids[kind[row] : 384 : 24, 0] for code, row in zip(codes, rows, strict=True)])

    unused, new = range(384, 432), range(432, 480)
    added = add(release, vectors[new])
    by_content = release.encode(vectors)[:, 0]
    assert with_kin(release.ids[unused, 0], unused) > with_kin(by_content[unused], unused) + 0.1
    assert with_kin(added.ids[new, 0], new) > with_kin(by_content[new], new) + 0.1


def test_a_heavy_interaction_pulls_harder():
    vectors, hashes = np.eye(3, 64, dtype="f4"), text_hashes(pl.Series(["a", "b", "c"]))
    events = pl.DataFrame({"user": [0, 0, 1, 1], "item": [0, 1, 0, 2]})
    plain, even, heavy = (
        blend(vectors, hashes, Log.from_events(events.with_columns(**weights)), 0.6)
        for weights in ({}, {"weight": 5.0}, {"weight": pl.Series([9.0, 9, 1, 1])})
    )
    np.testing.assert_allclose(even, plain, atol=1e-6)
    assert heavy[0] @ heavy[1] > heavy[0] @ heavy[2] and not np.allclose(heavy, plain, atol=0.01)


def test_the_budget_holds_when_behaviour_changes(fit_with, vectors, histories, release):
    changed = [[item // 2 for item in history] for history in histories]
    assert 0.95 <= fit_with(vectors, changed, previous=release).metrics["unchanged"] < 1


def test_the_splits_hold_out_each_users_last_two_or_the_last_fifth_of_the_time():
    interactions = Log.from_events(
        pl.DataFrame({"user": [0] * 7 + [1, 1, 2], "item": 0, "time": [1, 2, 3, 4, 5, 6, 10, 7, 9, 8]})
    )
    assert roles(interactions, "leave-one-out").tolist() == [0, 0, 0, 0, 0, 1, 2, 1, 2, 2]
    assert roles(interactions, "time").tolist() == [0, 0, 0, 0, 0, 0, 2, 0, 1, 0]
    with pytest.raises(InputError, match="no times"):
        roles(Log.from_events(interactions.events.drop("time")), "time")
