"""A recommender is measured on orders after a cut, and the one that is kept has learnt them too."""

import json
from dataclasses import replace
from datetime import datetime, timedelta

import numpy as np
import polars as pl
import pytest
from typer.testing import CliRunner

from sidmill import InputError, Recommender, load
from sidmill.catalog.log import Log
from sidmill.catalog.split import TEST, learnable, roles
from sidmill.cli import app
from sidmill.commands.audit import audit
from sidmill.commands.recommend import summary
from sidmill.evaluate.verdict import verdict
from sidmill.params import parse
from sidmill.recommender.evaluation import baselines_filter
from sidmill.recommender.table import table
from sidmill.release.scratch import scratch_ids

START = datetime(2024, 1, 1)
QUICK = {"recommender.epochs": 1, "tracking.tensorboard": False}


def random_orders(days):
    """Each of 200 users orders four items of a random group every ten days, so no order tells of the next."""
    rng, rows = np.random.default_rng(0), []
    for day in range(days):
        for user in range(day % 10, 200, 10):
            group, time = rng.integers(30), START + timedelta(days=day, minutes=user)
            rows += [(f"u{user}", f"{group}-{number}", time) for number in rng.choice(8, 4, replace=False)]
    return pl.DataFrame(rows, ["user", "item", "timestamp"], orient="row")


@pytest.fixture(scope="module")
def blended(shop):
    return shop.fit("blended", shop.old, interactions=shop.file("orders", random_orders(50)))


@pytest.fixture(scope="module")
def kept(shop, blended):
    return Recommender.fit(blended, shop.folder / "orders.parquet", shop.folder / "kept", params=QUICK)


def test_an_order_that_nothing_foretells_reads_as_chance(kept, shop):
    metrics = json.loads((shop.folder / "kept/metrics.json").read_bytes())
    assert metrics == kept.metrics and list(metrics) == ["protocol", "model", "baselines"]
    facts = metrics["protocol"]
    assert (facts["split"], facts["scratch_ids"], facts["cases"]) == ("time", True, 100)
    assert metrics["model"]["recall_10"] < 3 * facts["chance_recall_10"]  # the rest of an order would score near 1
    assert {"popularity", "buy_again", "item_knn", "transitions", "ease"} == set(metrics["baselines"])

    lucky = metrics | {"model": metrics["model"] | {"recall_10": 0.06, "recall_10_margin": 0.03, "ndcg_10": 0}}
    first, second, *_ = table(lucky).splitlines()
    assert first.startswith("A baseline wins") and second.startswith("The model does no better than chance")
    audited = {"protocol": facts, "retriever": lucky["model"], "popularity": {"recall_10": 0}}
    findings = verdict(
        audit(shop.folder / "blended", None, None, parse({})) | {"recommendation": audited}, (32, 8, 8), 0
    ).findings
    assert [each.grade for each in findings if "no better than chance" in each.text] == ["fair"]


def test_the_kept_model_has_learnt_every_row_and_yesterdays_best_seller_is_popular(kept, shop, blended):
    assert kept._model.provenance.interactions == 4000
    unsold = next(key for key in blended.keys if key not in kept.recommend([[]], 100)[0])
    rush = pl.DataFrame({"user": [f"u{n}" for n in range(60)], "item": unsold, "timestamp": START + timedelta(50)})
    tuned = Recommender.fit(blended, pl.concat([random_orders(50), rush]), previous=kept)
    assert tuned.recommend([[]], 1) == [[unsold]] and f"those of {kept.name}" in table(tuned.metrics)
    assert (tuned.metrics["protocol"]["cases"], tuned.metrics["protocol"]["cut"]) == (60, kept._model.provenance.newest)


def test_a_saved_model_is_scored_on_each_users_next_order(kept, shop):
    later = random_orders(65)
    words = ["recommender", "evaluate", shop.folder / "kept", "--interactions", shop.file("later-orders", later)]
    found = json.loads(CliRunner().invoke(app, [*map(str, words), "--json"], catch_exceptions=False).stdout)
    assert found == kept.evaluate(later) and found["protocol"]["cases"] == 200

    hits = []
    for (_,), rows in later.group_by("user"):
        history = rows.head(20).rename({"item": "key", "timestamp": "time"}).select("key", "time").to_dicts()
        hits.append(len({*kept.recommend([history])[0]} & {*rows["item"][20:24]}) / 4)
    assert found["model"]["recall_10"] == pytest.approx(np.mean(hits), abs=0.015)  # an order's lines are read by lot
    assert kept.evaluate(later, after="2024-02-29")["protocol"]["cases"] == 100  # the last five days


@pytest.mark.parametrize(
    ("log", "after", "message"),
    [
        (random_orders(50), None, "nothing to test that the recommender has not learnt"),
        (random_orders(60).tail(400), None, "Give the whole log"),
        (random_orders(60), "2024-01-20", "has learnt up to 2024-02-19"),
        (random_orders(60), "soon", "give a date"),
        (random_orders(60).drop("timestamp"), None, "no times"),
    ],
)
def test_rows_that_it_may_have_learnt_are_never_scored(kept, log, after, message):
    with pytest.raises(InputError, match=message):
        kept.evaluate(log, after)


def test_scratch_ids_are_unique_and_owe_nothing_to_the_releases_log(shop, blended):
    training = Log.from_events(pl.DataFrame({"user": np.arange(100).repeat(4), "item": np.arange(400) % 240}))
    other = shop.fit("otherwise", shop.old, interactions=shop.log)
    ids = scratch_ids(blended, training)
    assert len(np.unique(ids, axis=0)) == 240 and (other.ids != blended.ids).any()
    np.testing.assert_array_equal(ids, scratch_ids(other, training))


@pytest.mark.parametrize("seed", range(5))
def test_the_cut_is_one_instant_and_only_a_research_split_holds_rows_back(seed):
    rng = np.random.default_rng(seed)
    orders = pl.DataFrame({"user": rng.integers(20, size=200), "time": rng.integers(60, size=200)}).sort("user", "time")
    lines = orders.with_row_index("order")[np.arange(200).repeat(rng.integers(1, 5, 200))]
    log = Log.from_events(lines.with_columns(item=rng.integers(50, size=len(lines))))
    test = roles(log, "auto") == TEST
    assert log.time[~test].max() < log.time[test].min()
    for split in ("auto", "none", "time", "leave-one-out"):
        assert learnable(log, split).all() == (split in ("auto", "none"))
        assert log.events.with_columns(role=roles(log, split)).n_unique(["order", "role"]) == 200


def test_sessions_of_three_events_are_measured_and_learnt(shop):
    model = Recommender.fit(shop.release, shop.events.group_by("user", maintain_order=True).head(3), params=QUICK)
    assert model._model.provenance.interactions == 1200 and 50 < model.metrics["protocol"]["cases"] < 110


def test_a_research_split_keeps_its_rows_from_the_model_and_is_tested_on_them_again(shop):
    model = Recommender.fit(shop.release, shop.log, params=QUICK | {"prepare.split": "leave-one-out"})
    assert model._model.provenance.interactions == 400 * 5 and "has not learnt the newest rows" in summary(model)
    assert model.evaluate(shop.log)["model"] == model.metrics["model"]


def test_a_release_of_the_first_version_does_not_pass_its_default_split_on(released_2):
    model = Recommender.fit("child", "log.csv", params=QUICK)
    assert model._model.provenance.interactions == pl.read_csv("log.csv")["item"].is_in(load("child").keys).sum()


def test_baselines_offer_seen_items_only_where_users_come_back(kept):
    model = replace(kept._model, params=kept._model.params.model_copy(update={"filter_seen": False}))
    once, twice = (Log.from_events(pl.DataFrame({"user": 0, "item": np.arange(40) % size})) for size in (40, 20))
    assert baselines_filter(model, once) and not baselines_filter(model, twice)
