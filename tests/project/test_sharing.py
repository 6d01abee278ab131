"""Who may move a shared MLflow's champion, and what the gate makes of broken data. No flow is started."""

import shutil
from contextlib import chdir
from pathlib import Path

import polars as pl
import pytest
from projects import CATALOG, catalog, interactions, retrain_here

import sidmill
from benchmarks.team import free_port
from sidmill.project import champion, gate, graph, layout, open_pipeline, plan_retrain, promote
from sidmill.project.scaffold import create
from sidmill.stages.prepare import prepare
from sidmill.tracking import registry
from sidmill.tracking.store import TrackingError


@pytest.fixture
def copies(inside, tmp_path, monkeypatch):
    """Two copies of a project with a champion. Any MLflow but a project's own counts as shared."""
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{shutil.copy('mlflow.db', tmp_path / 'shared.db')}")
    inside.set({"tracking.project": "shop"})
    champion.promote(sidmill.load("data/release"))
    return inside, inside.copy(tmp_path / "other")


def registered():
    return registry.aliased(layout.open_store(layout.read_params()), "champion").tags["sidmill.release"]


def candidate(items):
    catalog(items).write_parquet(CATALOG)
    shutil.rmtree(layout.PREPARED)
    prepare(layout.read_params()).save(layout.PREPARED)
    return gate(plan_retrain())


def test_of_two_promotions_from_one_parent_the_first_to_register_wins(copies, monkeypatch):
    (mine, other), parent = copies, champion.champion()
    with chdir(other.folder):
        theirs = candidate(402)
    propose = registry.propose_promotion

    def overtaken(*arguments, **options):  # after this copy has seen that the parent is still the champion
        monkeypatch.setattr(registry, "propose_promotion", propose)
        with chdir(other.folder):
            promote(theirs)
        propose(*arguments, **options)

    monkeypatch.setattr(registry, "propose_promotion", overtaken)
    with pytest.raises(champion.Stale):
        promote(candidate(401))
    assert (registered(), mine.champion().name) == (theirs.release.name, parent.name)
    assert mine.read("params.yaml")["release"]["previous"] == f"releases/{parent.name}"

    champion.roll_back(theirs.release.name)
    catalog(403).write_parquet(CATALOG)
    assert retrain_here().release.manifest["parent"] == theirs.release.name
    assert registered() == mine.champion().name


def test_a_stale_copy_cannot_undo_a_rollback(copies, tmp_path):
    mine, parent = copies[0], champion.champion()
    promote(candidate(401))
    stale = mine.copy(tmp_path / "stale")
    champion.roll_back()
    with chdir(stale.folder), pytest.raises(champion.Stale):
        champion.sync_champion()
    assert registered() == parent.name


def test_an_outage_stops_a_promotion_but_not_a_rollback_and_mlflow_catches_up(copies, monkeypatch, caplog):
    parent = champion.champion()
    promote(second := candidate(401))
    with monkeypatch.context() as patch:
        patch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{free_port()}")
        with pytest.raises(TrackingError, match=r"Connection refused\. Nothing is promoted"):
            promote(candidate(402))
        assert copies[0].champion().name == second.release.name
        with pytest.raises(TrackingError, match="Connection refused"):
            champion.sync_champion(share=True)
        champion.roll_back()
    assert "not known whether this copy is behind" in caplog.text
    champion.sync_champion()
    assert registered() == copies[0].champion().name == parent.name


def test_each_project_has_its_own_name_on_a_shared_server(tmp_path, monkeypatch):
    create(tmp_path / "my shop")
    monkeypatch.chdir(tmp_path / "my shop")
    assert open_pipeline().store.model == "sidmill"
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/shared.db")
    assert [open_pipeline(name).store.model for name in ("semantic_ids", "trajectory")] == [
        "my-shop",
        "my-shop-trajectory",
    ]


def test_an_appended_champion_and_its_input_are_pushed_and_pulled(inside, tmp_path):
    retrain_here()
    promote(candidate(405))
    inside.run("dvc", "remote", "add", "--default", "shelf", tmp_path / "remote")
    graph.add(Path(CATALOG))
    graph.push()
    inside.commit()
    inside.run("git", "clone", ".", tmp_path / "clone")
    assert not (tmp_path / "clone" / CATALOG).exists()
    with chdir(tmp_path / "clone"):
        graph.pull([Path(f"{CATALOG}.dvc"), *layout.RELEASES.glob("*.dvc")])
        assert len(champion.champion()) == len(pl.read_parquet(CATALOG)) == 405


def test_the_gate_refuses_broken_data_before_any_training(inside):
    interactions().write_csv("data/raw/log.csv")
    inside.set({"data.interactions": "data/raw/log.csv"})
    first = sidmill.fit(CATALOG, params="params.yaml")
    champion.promote(first)
    zeros = pl.when(pl.int_range(400) < 40).then(pl.lit([0.0] * 16, pl.Array(pl.Float32, 16))).otherwise("vector")
    for items, log, fault in [
        (catalog(240), interactions(), "40.0% retired"),
        (catalog(900), interactions(), "125.0% added"),
        (catalog().with_columns(vector=zeros), interactions(), "10.0% emptied"),
        (catalog(), interactions()[:240], "50.0% lost interactions"),
    ]:
        items.write_parquet(CATALOG)
        log.write_csv("data/raw/log.csv")
        outcome = retrain_here(force=True)
        assert (outcome.status, fault in outcome.message) == ("refused", True), outcome.message
    assert inside.champion().name == first.name


def test_items_that_were_retired_by_mistake_come_back_with_their_ids(inside):
    first = retrain_here().release
    promote(candidate(350))
    assert candidate(400).release.ids.tolist() == first.ids.tolist()


def test_a_gitignore_that_hides_the_releases_from_dvc_stops_a_promotion(inside):
    Path(".gitignore").write_text(Path(".gitignore").read_text() + "/releases/*/\n")
    with pytest.raises(sidmill.InputError, match="would never push"):
        retrain_here()
    assert champion.champion() is None


def test_an_input_that_is_missing_is_named_with_both_ways_on(inside):
    Path(CATALOG).unlink()
    with pytest.raises(sidmill.InputError, match=rf"dvc pull`, or delete {CATALOG}\.dvc"):
        open_pipeline().stages()
