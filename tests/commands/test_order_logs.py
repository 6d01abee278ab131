"""Every command reads a shop's log alike."""

import json

import numpy as np
import polars as pl
import pytest

import sidmill
from sidmill.catalog.interactions import read_interactions
from sidmill.commands.audit import audit
from sidmill.commands.export import export
from sidmill.commands.recommend_all import recommend_all
from sidmill.migrate.release import manifest
from sidmill.params import gather
from sidmill.params.data import DataParams
from sidmill.recommender.slots import Slot

VECTORS = np.random.default_rng(0).normal(size=(24, 6)).astype(np.float32)
FIT = {"model.kind": "rqkmeans", "prepare.split": "none"}
READING = {"data.user_column": "who", "data.event_weights": {"keep": 1, "look": 0}}
BRIEFLY = {"recommender.epochs": 1}


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    """40 users keep 6 items in two orders, and look at 2 more."""
    folder, rng = tmp_path_factory.mktemp("shop"), np.random.default_rng(0)
    rows = [
        (f"u{user}", item, "keep" if line < 6 else "look", 1_700_000_001 + 1000 * (line // 3))
        for user in range(40)
        for line, item in enumerate(rng.permutation(24)[:8])
    ]
    table = pl.DataFrame(rows, ["who", "item", "event", "time"], orient="row")
    table.write_csv(folder / "log.csv")
    (folder / "days").mkdir()
    for number, part in enumerate(table.sample(fraction=1, shuffle=True, seed=0).iter_slices(100)):
        part.write_csv(folder / "days" / f"{number}.csv")
    release = sidmill.fit(VECTORS, interactions=folder / "log.csv", params=FIT | READING)
    return folder, table, release, sidmill.Recommender.fit(release, folder / "log.csv", params=BRIEFLY)


def batch(recommender, log, out, top=10):
    recommend_all(recommender, DataParams(interactions=str(log)), Slot(k=top), out)
    return pl.read_parquet(out)


def test_shuffled_lines_in_many_files_change_no_id_and_no_recommendation(shop, tmp_path):
    folder, _, release, recommender = shop
    again = sidmill.fit(VECTORS, interactions=folder / "days", params=FIT | READING)
    assert np.array_equal(again.ids, release.ids)
    other = sidmill.Recommender.fit(again, folder / "days", params=BRIEFLY)
    lists = batch(recommender, folder / "log.csv", tmp_path / "a.parquet")
    assert lists.equals(batch(other, folder / "days", tmp_path / "b.parquet"))


def test_the_batch_command_fills_each_list_without_what_its_user_sent_back(shop, tmp_path):
    folder, table, _, recommender = shop
    recommender.save(tmp_path / "model")
    lists = batch(sidmill.Recommender.load(tmp_path / "model"), folder / "days", tmp_path / "a.parquet", top=16)
    assert len(lists) == 40 * 16
    assert lists.join(table.select(user="who", key=pl.col("item").cast(pl.String)), ["user", "key"]).is_empty()


def test_later_commands_read_the_log_as_the_release_did_whatever_its_path(shop, tmp_path):
    folder, table, release, recommender = shop
    assert sidmill.Recommender.fit(release, table, previous=recommender)._model.provenance.interactions == 240
    with_no_log = sidmill.fit(VECTORS, previous=release)
    child = sidmill.fit(VECTORS, tmp_path / "child", interactions=folder / "days", previous=with_no_log)
    assert child.metrics["interactions"] == 240
    export(child, "lcrec", tmp_path / "lc", interactions=folder / "log.csv")
    assert {*map(len, json.loads((tmp_path / "lc/lc.inter.json").read_text()).values())} == {6}
    found = audit(tmp_path / "child", None, folder / "log.csv", gather(None).parse())
    assert found["next_item_recall"] == child.metrics["next_item_recall"]


def test_a_release_that_stored_only_params_gives_the_same_reading(shop):
    _, table, release, _ = shop
    old = manifest({name: value for name, value in release.manifest.items() if name != "log"})
    log = read_interactions(DataParams(), pl.Series(release.keys), table, stored=old["log"])
    assert (len(log), len(log.returns)) == (240, 80)
