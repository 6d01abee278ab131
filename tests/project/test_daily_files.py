"""A log that grows by a file each night."""

from pathlib import Path

from projects import CATALOG, catalog, interactions, retrain_here

import sidmill
from sidmill.project import champion, retrain
from sidmill.tracking.store import Store
from tests.shops import ITEM, ON, broken_on, orders, shuffled


def test_a_new_days_file_is_promoted_and_a_broken_one_is_not(inside):
    days = inside / "data/raw/days"
    days.mkdir()
    first, second = interactions().head(400), interactions().tail(80)
    first.write_csv(days / "day1.csv")
    inside.set({"data.interactions": "data/raw/days", "retrain.max_drift": 1})
    inside.run("make", "retrain")
    before = inside.agreed_champion()
    assert (before.metrics["interactions"], inside.read("data/raw/days.dvc")["outs"][0]["nfiles"]) == (400, 1)
    assert "has not changed" in retrain.nothing_to_retrain()

    (days / "day2.csv").write_text(second.write_csv()[:-3])
    assert retrain.nothing_to_retrain() is None
    assert "day2.csv: it looks cut off" in inside.run("make", "retrain", status=2)
    assert inside.agreed_champion().name == before.name

    second.write_csv(days / "day2.csv")
    catalog(401).write_parquet(inside / CATALOG)  # with no recommender, only a changed item is worth a release
    inside.run("make", "retrain")
    assert inside.agreed_champion().metrics["interactions"] == 480
    assert inside.read("data/raw/days.dvc")["outs"][0]["nfiles"] == 2


def test_a_log_that_only_shapes_the_ids_is_guarded_and_a_person_can_accept_it(inside):
    champion.promote(sidmill.load("data/release"))
    rows = orders(31)
    rows.filter(ON < 30).write_parquet("data/raw/log.parquet")
    inside.set({"data.interactions": "data/raw/log.parquet", "retrain.max_drift": 1})
    catalog(401).write_parquet(CATALOG)
    assert "Not run, as the champion has no record of its log: old rows." in retrain_here().message
    first = inside.agreed_champion()

    broken_on(rows, 30, lambda new: new.with_columns(item="SKU" + ITEM)).write_parquet("data/raw/log.parquet")
    assert "as if keys were respelt" in retrain_here().message  # though no row that is read has changed

    broken_on(rows, 30, shuffled).write_parquet("data/raw/log.parquet")
    refusal = retrain_here()
    assert (refusal.status, inside.agreed_champion().name) == ("refused", first.name)
    assert "were shuffled. Mend the log, or if it is right, run `make retrain ACCEPT=1`" in refusal.message
    assert "Accepted: repeats." in retrain_here(accept=True).message
    assert retrain_here().status == "unchanged"
    store = Store(Path())
    assert ("accepted", rows["time"].max()) in store.logged_steps(store.find_run("nights"))
