"""The contract that every source in `SOURCES` must keep, and then what is particular to some."""

from dataclasses import replace
from pathlib import Path
from typing import ClassVar

import numpy as np
import polars as pl
import pytest
import safetensors.numpy

from sidmill import InputError, Recommender
from sidmill.catalog.log import Log
from sidmill.params import parse
from sidmill.recommender import files, training
from sidmill.recommender.histories import Histories
from sidmill.recommender.items import Items
from sidmill.recommender.query import Query
from sidmill.recommender.ranker import Ranker
from sidmill.recommender.sources import SOURCES, Affinity, Cooccurrence, Factors, Popularity, Repeats
from sidmill.recommender.sources.contract import FLOOR
from sidmill.recommender.sources.cooccurrence import SHRINK
from sidmill.recommender.trainer import Trainer

TRAINER = Trainer(parse({"recommender.epochs": 1}), Path())
LENGTHS = np.array([1, 30, 2, 7])
HISTORIES = Histories.from_lengths(np.random.default_rng(0).integers(0, 240, LENGTHS.sum()), LENGTHS)
EVERY_ITEM = np.tile(np.arange(240), (len(LENGTHS), 1))


@pytest.fixture(scope="module")
def log(shop):
    rows = {key: row for row, key in enumerate(shop.release.keys)}
    user, item = pl.col("user").rank("dense") - 1, pl.col("item").replace_strict(rows)
    return Log.from_events(shop.events.select(user, item, time=pl.lit(None, pl.Int64)))


@pytest.fixture(params=SOURCES, ids=lambda kind: kind.name)
def source(request, recommender):
    (found,) = (each for each in recommender._model.sources if type(each) is request.param)
    return type(found)(replace(found.items, new=np.arange(240) % 8 == 0), found.arrays, found.params)


def propose(source, histories=HISTORIES, filter_seen=True, allowed=None):
    return source.propose(Query(histories, len(source.items), filter_seen, allowed), {})


def described(source, items=EVERY_ITEM, histories=HISTORIES):
    proposal = propose(source, histories)
    features = {name: np.broadcast_to(each, items.shape) for name, each in proposal.features(items).items()}
    return proposal.items, features


def assert_close(features, others):
    for name, values in features.items():
        np.testing.assert_allclose(values, others[name], atol=1e-4, err_msg=name)


@pytest.mark.parametrize("share", [0, 0.1, 0.5, None])
def test_it_proposes_distinct_eligible_items_best_first(source, share):
    allowed = None if share is None else np.random.default_rng(1).random(240) < share
    items, scores, _ = propose(source, allowed=allowed)
    assert ((items >= 0) == np.isfinite(scores)).all() and (items >= 0).any() == (share != 0)
    for start, stop, row, own in zip(HISTORIES.starts, HISTORIES.stops, items, scores, strict=True):
        found, own = row[row >= 0], own[row >= 0]
        assert len({*found}) == len(found) and (np.diff(own) <= 0).all()
        assert (np.isin(found, HISTORIES.items[start:stop]) == isinstance(source, Repeats)).all()
        assert allowed is None or allowed[found].all()


def test_it_gives_its_named_features_for_any_item(source):
    _, features = described(source)
    assert {*source.prior} <= {*features} == {*source.features}
    assert all(np.isfinite(values).all() and values.min() >= FLOOR for values in features.values())


def test_a_history_gets_the_same_alone_as_in_a_batch(source):
    items, features = described(source)
    alone, own = described(source, EVERY_ITEM[2:3], HISTORIES[2:3])
    assert {*alone[0]} == {*items[2]}
    assert_close(own, {name: values[2:3] for name, values in features.items()})


def test_its_arrays_are_all_that_it_has_learnt(source):
    arrays = safetensors.numpy.load(safetensors.numpy.save(dict(source.arrays)))
    np.testing.assert_equal(described(type(source)(source.items, arrays, source.params)), described(source))


def test_its_features_follow_the_items_into_a_catalog_of_another_order(source):
    rows, items = np.random.default_rng(2).permutation(240), source.items
    columns = {name: getattr(items, name)[rows] for name in ("table", "ids", "content", "new")}
    moved = source.move(replace(items, **columns), rows)
    places = np.argsort(rows)
    _, features = described(moved, places[EVERY_ITEM], replace(HISTORIES, items=places[HISTORIES.items]))
    assert_close(features, described(source)[1])


def test_it_learns_enough_to_rank_alone(source, log, tmp_path):
    model = training.train(source.items, log, replace(TRAINER, work=tmp_path), [type(source)], ranker=None)
    ranked, proposal = model.rank(HISTORIES, 5, filter_seen=True), propose(model.sources[0])
    found = proposal.items[1] >= 0
    assert ranked.items[1].tolist() == proposal.items[1, found][:5].tolist() and found.sum() >= 5
    assert ranked.scores[1].tolist() == proposal.scores[1, found][:5].tolist()


def test_a_new_source_is_learnt_ranked_and_stored_and_voids_no_older_model(
    recommender, shop, log, monkeypatch, tmp_path
):
    class Trending(Popularity):
        name: ClassVar = "trending"

    model = training.train(
        recommender._model.items, log, replace(TRAINER, work=tmp_path), [Cooccurrence, Trending], Ranker
    )
    assert "trending.count" in model.ranker.features
    files.save_model(model, tmp_path / "model")
    with pytest.raises(InputError, match='the source "trending"'):
        files.load_model(tmp_path / "model")
    monkeypatch.setattr(files, "SOURCES", (*SOURCES, Trending))
    np.testing.assert_equal(files.load_model(tmp_path / "model").rank(HISTORIES, 5), model.rank(HISTORIES, 5))
    assert Recommender.load(shop.folder / "model").recommend([["3-1"]]) == recommender.recommend([["3-1"]])


def learn(kind, log, count, **columns):
    items = replace(Items.from_codes(np.arange(count)[:, None]), **columns)
    return kind(items, kind.learn(items, log, TRAINER, None), TRAINER.model_params)


def strengths(source):
    sizes, neighbours, values = (source.arrays[name] for name in ("sizes", "neighbours", "strengths"))
    pairs = zip(np.arange(len(sizes)).repeat(sizes).tolist(), neighbours.tolist(), strict=True)
    return dict(zip(pairs, values.tolist(), strict=True))


SHORT_LOG = Log.from_events(pl.DataFrame({"user": [0, 0, 0, 1, 1], "item": [0, 1, 2, 1, 0], "time": [1, 2, 9, 4, 5]}))
OTHER_ITEMS, OTHER_ROWS = Items.from_codes(np.arange(3)[:, None]), np.array([2, -1, 0])


def test_popularity_counts_the_latest_interactions_again_and_a_new_item_has_none():
    source = learn(Popularity, SHORT_LOG, 4)
    assert source.arrays["counts"].tolist() == [[2, 1, 0, 0], [2, 0, 0, 0], [1, 1, 1, 1], [0, 0, 0, 0]]
    assert source.move(OTHER_ITEMS, OTHER_ROWS).arrays["counts"][:, 0].tolist() == [1, 0, 2]


def test_cooccurrence_weighs_each_pair_by_its_gap_and_drops_those_of_a_retired_item(monkeypatch):
    monkeypatch.setattr("sidmill.recommender.trainer.FEWEST_USERS", 1)
    source = learn(Cooccurrence, SHORT_LOG, 4)
    found, twice, once = strengths(source), 2 + SHRINK, 1 + SHRINK
    assert len(found) == 6
    assert found[0, 1] == pytest.approx([2 / twice, 1 / twice], rel=1e-3)
    assert found[0, 2] == pytest.approx([(2 * twice * once) ** -0.5, 2**-0.5 / twice], rel=1e-3)
    assert found[2, 1] == pytest.approx([(twice * once) ** -0.5, 0], rel=1e-3)
    assert strengths(source.move(OTHER_ITEMS, OTHER_ROWS)) == {(0, 2): found[2, 0], (2, 0): found[0, 2]}


@pytest.mark.parametrize("seed", range(5))
def test_only_items_with_three_users_cooccur_however_often_each_is_used(seed):
    rng = np.random.default_rng(seed)
    trails = [rng.choice(30, 6).repeat(rng.integers(1, 5, 6)).tolist() for _ in range(12)]
    log = Log.from_events(
        pl.DataFrame(
            [(user, item) for user, trail in enumerate(trails) for item in trail], ["user", "item"], orient="row"
        )
    )
    shared = {item for item in range(30) if sum(item in trail for trail in trails) >= 3}
    met = {(a, b) for trail in trails for n, a in enumerate(trail) for b in trail[max(n - 10, 0) : n + 11] if a != b}
    assert set(strengths(learn(Cooccurrence, log, 30))) == {pair for pair in met if set(pair) <= shared} != set()
    assert any((log.item == item).sum() >= 3 for item in set(range(30)) - shared)


def log_of(rows):
    """From (user, time, items) of each order, by user and oldest first."""
    lines = [(user, item, time, order) for order, (user, time, items) in enumerate(rows) for item in items]
    return Log.from_events(pl.DataFrame(lines, ["user", "item", "time", "order"], orient="row"))


def test_repeats_tell_how_often_and_how_long_ago_in_the_logs_own_rhythm():
    def features(unit, timed=True):
        """Item 0 is in every order, item 1 in every third, and each user has item 2 once."""
        orders = [(u, (n + 1) * unit, [0, *[1] * (n % 3 == 0), *[2] * (n == 1)]) for u in range(9) for n in range(8)]
        log = log_of(orders)
        history = Histories.from_log(log, np.array([0]), np.array([8]))  # the first five orders
        history = history if timed else replace(history, times=None)
        _, found = described(learn(Repeats, log, 4), np.array([[0, 1, 2, 3]]), history)
        return {name: values[0] for name, values in found.items()}

    found = features(60)
    assert np.expm1(found["count"]) == pytest.approx([5, 2, 1, 0])
    assert np.expm1(found["orders_since"]) == pytest.approx([0, 1, 3, 0])
    assert np.expm1(found["age"]) == pytest.approx([3, 4, 6, 0])  # the log ends three orders later
    assert np.expm1(found["gap"]) == pytest.approx([1, 3, 0, 0])
    assert found["item_gap"][1] > 0 > found["item_gap"][0] and found["item_next"][0] > 0 > found["item_next"][1]
    assert found["item_again"][2] < found["item_again"][1]
    assert_close(found, features(86_400))
    untimed = features(60, timed=False)
    assert not untimed["age"].any() and (untimed["orders_since"] == found["orders_since"]).all()


def test_factors_link_items_across_a_whole_history_and_know_none_with_under_three_users():
    rng = np.random.default_rng(0)
    rows = [(user, 1, user % 4 * 50 + rng.choice(50, 25, replace=False)) for user in range(200)]
    source = learn(Factors, log_of([*rows, (200, 1, [0, 200]), (201, 1, [1, 200])]), 261)
    history = np.array([*range(50, 70), *range(201, 261)])  # the last 60 tell nothing
    items, _, _ = propose(source, Histories.from_lengths(history, np.array([80])))
    assert set(items[0, :20]) <= set(range(70, 100)) and not source.arrays["vectors"][200].any()


def test_affinity_learns_which_part_of_the_content_matters_and_keeps_it_on_other_axes():
    """A user keeps to one brand, which the content tells less loudly than it tells the colour."""
    rng, (brand, colour) = np.random.default_rng(0), np.divmod(np.arange(200) % 100, 10)
    content = np.hstack([30 * np.eye(10)[brand], 100 * np.eye(10)[colour]]).astype(np.int8)
    log = log_of([(user, n, [user % 10 * 10 + rng.integers(10)]) for user in range(300) for n in range(6)])
    source = learn(Affinity, log, 200, content=content, new=np.arange(200) >= 100)
    turned = replace(source.items, content=(content @ np.linalg.qr(rng.standard_normal((20, 20)))[0]).astype(np.int8))
    for each in (source, source.move(turned, np.arange(200))):
        items, _, _ = propose(each, Histories.from_lengths(np.array([34]), np.array([1])))
        assert set(items[0, :10]) == set(range(130, 140))
