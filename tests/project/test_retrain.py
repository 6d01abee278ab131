"""The retrain flow, its schedule, and promotion."""

import re
import signal
from pathlib import Path
from unittest.mock import patch

import httpx
import polars as pl
import pytest
from filelock import FileLock
from projects import CATALOG, PATIENCE, catalog, interactions, promote_until, retrain_here, until

import sidmill
from benchmarks.team import free_port
from sidmill.gate.checks import failures
from sidmill.gate.releases import check_ids
from sidmill.project import champion, layout, retrain
from sidmill.release.diff import diff
from sidmill.serving.following import Follower
from sidmill.stages.assign import append
from sidmill.stages.parent import checked_lineage
from sidmill.stages.prepare import prepare
from sidmill.tracking import registry
from sidmill.tracking.store import Store


def summaries(client):
    query = {"artifacts": {"key": {"any_": ["retrain-summary"]}}, "sort": "CREATED_DESC"}
    found = client.post("artifacts/filter", json=query).json()
    return [(artifact["description"], artifact["data"]) for artifact in found]


def test_a_catalog_is_appended_to_refused_retrained_and_rolled_back(inside, prefect):
    project = inside
    assert retrain_here().status == "promoted"
    first = project.agreed_champion()
    assert first.name == sidmill.load(project / "data/release").name

    assert retrain.nothing_to_retrain() == f"The data has not changed. The champion stays {first.name}."

    catalog(405).slice(1).write_parquet(project / CATALOG)
    assert retrain.nothing_to_retrain() is None
    project.set({"train.lr": 0.002})
    assert "stage 'train'" not in project.run("make", "retrain")
    second = project.agreed_champion()
    assert second.manifest["params"]["train"]["lr"] == 0.001  # what its tokenizer was trained with
    change = diff(first, second)
    assert [change[name] for name in ("added", "removed", "moved", "same_tokenizer")] == [5, 1, 0, True]

    catalog(405, strangers=150).slice(1).write_parquet(project / CATALOG)
    project.set({"retrain.tolerances": {"explained_variance": -0.9}})
    output = project.run("pipelines", "retrain", status=3)
    assert "explained_variance is" in output.splitlines()[-1]
    assert project.agreed_champion().name == second.name
    assert summaries(prefect)[0][0] == "refused"

    project.set({"retrain.tolerances": {"explained_variance": 0.01}})
    assert "Trained, as drift is" in project.run("make", "retrain")
    third = project.agreed_champion()
    change = diff(second, third)
    assert (change["is_parent"], change["same_tokenizer"], change["added"]) == (True, False, 150)
    assert change["moved"] <= 0.05 * 404
    assert "150 added" in summaries(prefect)[0][1]

    project.run("make", "rollback")
    assert project.agreed_champion().name == second.name
    assert "has not changed since the rollback" in retrain_here().message
    assert "is not in releases/" in project.run("make", "rollback", "TO=../data", status=2)
    assert project.agreed_champion().name == second.name
    assert "up to date" in project.run("dvc", "status", *project.folder.glob("releases/*.dvc"))

    # Other items, with the very vectors of those that only the abandoned champion had.
    others = catalog(405, strangers=150).slice(1).with_columns(pl.col("id").str.replace("stranger", "newcomer"))
    others.write_parquet(project / CATALOG)
    assert project.read("params.yaml")["release"]["reserve"] == [f"releases/{third.name}"]
    assert "Trained, as drift is" in project.run("make", "retrain")
    fourth, owners = project.agreed_champion(), {third[key]: key for key in third}
    assert all(owners.get(fourth[key], key) == key for key in fourth)
    assert project.read("params.yaml")["release"]["reserve"] is None


def test_a_real_schedule_promotes_once_then_finds_nothing_to_do_and_gives_way_to_another_run(serverless):
    project = serverless
    project.set({"retrain.cron": "* * * * * */5"})  # the sixth field is seconds
    project.environment["PREFECT_RUNNER_POLL_FREQUENCY"] = "1"
    port = free_port()
    schedule = project.start("pipelines", "schedule", "--port", port)
    until(lambda: "has not changed" in schedule.log.read_text(), schedule)
    with FileLock(project / ".dvc/tmp/sidmill-flow.lock", timeout=PATIENCE):
        until(lambda: "is skipped" in schedule.log.read_text().partition("has not changed")[2], schedule)
    with httpx.Client(base_url=f"http://127.0.0.1:{port}/api", timeout=60, trust_env=False) as client:
        outcomes = [outcome for outcome, _ in reversed(summaries(client))]
        query = {"flows": {"name": {"any_": ["retrain"]}}, "flow_runs": {"start_time": {"is_null_": False}}}
        runs = client.post("flow_runs/filter", json=query).json()
    status = re.search(r"http://127\.0\.0\.1:\d+/metrics", schedule.log.read_text())[0]
    assert "sidmill_night_refused 0.0" in httpx.get(status, trust_env=False).text
    assert project.read("work/status.json")["outcome"] == "passed"
    assert outcomes[:2] == ["promoted", "unchanged"]
    assert {run["auto_scheduled"] for run in runs} == {True}
    assert "FAILED" not in {run["state_type"] for run in runs}
    project.agreed_champion()
    schedule.send_signal(signal.SIGTERM)
    schedule.wait(PATIENCE)
    until(lambda: not project.processes())


@pytest.mark.parametrize(
    ("changed", "rolled_back", "drift", "force", "action"),
    [
        (None, False, None, False, "train"),
        (None, False, 0.0, False, "append"),  # a parent that the user named, and no champion yet
        (set(), False, 0.5, False, "keep"),
        (set(), False, 0.0, True, "train"),
        ({"catalog"}, True, 0.5, False, "keep"),
        ({"catalog"}, True, 0.0, True, "train"),
        ({"catalog"}, False, 0.01, False, "append"),
        ({"texts"}, False, 0.0, False, "append"),
        ({"catalog"}, False, 0.011, False, "train"),
        ({"interactions", "times"}, False, 0.01, False, "keep"),
        ({"times"}, False, 0.011, False, "train"),
    ],
)
def test_the_decision_follows_from_what_changed_and_the_drift(changed, rolled_back, drift, force, action):
    assert retrain.decide(changed, rolled_back, drift, 0.01, force)[0] == action


# The function after which the promotion is killed, and whether the new release is the champion by then.
STEPS = {
    "sidmill.storage._sync": False,
    "sidmill.release.release.write_folder": False,
    "sidmill.project.graph.add": False,
    "sidmill.project.champion.write_json": False,
    "sidmill.project.graph.atomic": True,  # the link is swapped, and params.yaml not yet written
    "sidmill.project.champion._point": True,
    "sidmill.tracking.registry._save": True,
    "sidmill.tracking.registry.propose_promotion": True,
}


def grown(parent, items, strangers=0):
    catalog(items, strangers).write_parquet(CATALOG)
    params = layout.read_params()
    prepared = prepare(params)
    return append(params, prepared, checked_lineage(params, prepared, parent))


def test_a_kill_at_each_step_of_promotion_leaves_one_whole_champion(inside, forkserver, tmp_path):
    champion.promote(sidmill.load("data/release"))
    for number, (step, swapped) in enumerate(STEPS.items(), 1):
        old = inside.agreed_champion()
        new = grown(old, 400 + number)
        new.save(tmp_path / new.name)
        victim = forkserver.Process(target=promote_until, args=(inside.folder, tmp_path / new.name, step))
        victim.start()
        victim.join()
        assert victim.exitcode == -signal.SIGKILL
        assert inside.champion().name == (new if swapped else old).name
        if step.endswith(("_point", "add")):  # on either side of the swap, a whole retrain
            retrain_here()
            assert len(inside.agreed_champion()) == 400 + number
        else:
            champion.sync_champion()  # what the flow starts with
            assert inside.agreed_champion().name == (new if swapped else old).name
    assert "up to date" in inside.run("dvc", "status", *inside.folder.glob("releases/*.dvc"))


def test_drift_adds_up_over_appends(inside):
    first = sidmill.load("data/release")
    once = grown(first, 400, strangers=10)
    twice = grown(once, 400, strangers=20)
    assert grown(first, 400).metrics["drift"] == 0
    assert twice.metrics["drift"] > 1.5 * once.metrics["drift"] > 0
    assert twice.metrics["drift"] == pytest.approx(grown(first, 400, strangers=20).metrics["drift"], rel=0.05)


def test_the_gate_refuses_a_release_that_renames_the_items(inside):
    params, parent = layout.read_params(), sidmill.load("data/release")
    other = sidmill.fit(CATALOG, params="params.yaml", seed=1)
    checks = check_ids(params, prepare(params), other, parent, None, layout.work())
    assert failures(checks) == f"churn is {(other.ids != parent.ids).any(1).mean():.4f}, above the limit of 0.0500"


def test_the_gate_can_judge_by_the_retriever(inside):
    release = sidmill.load("data/release")
    inside.set({"retrain.tolerances": {"recall_10": -0.25}, "recommender.audit.epochs": 1})
    with pytest.raises(sidmill.InputError, match="recall_10 needs interactions"):
        check_ids(layout.read_params(), prepare(layout.read_params()), *[release] * 3, layout.work())
    interactions().write_csv("data/raw/log.csv")
    inside.set({"data.interactions": "data/raw/log.csv"})
    check = check_ids(layout.read_params(), prepare(layout.read_params()), *[release] * 3, layout.work())[-1]
    assert (check.name, check.verdict) == ("recall_10", "FAILED")
    value, limit = map(float, re.findall(r"\d\.\d{4}", check.finding))
    assert limit == pytest.approx(value + 0.25, abs=2e-4)


@pytest.mark.parametrize(("previous", "advice"), [("data/release", "overwrites"), ("link", "Name its target")])
def test_a_parent_that_could_change_behind_dvcs_back_is_refused(inside, tmp_path, previous, advice):
    sidmill.load("data/release").save(tmp_path / "copy")
    (inside / "link").symlink_to(tmp_path / "copy")
    inside.set({"release.previous": previous})
    with pytest.raises(sidmill.InputError, match=advice):
        champion.previous_release(layout.read_params())


def test_a_recommender_is_carried_gated_promoted_and_rolled_back_with_its_release(inside, tmp_path):
    from mlflow.pyfunc import load_model

    def pair():
        """The champion and its recommender, once the links and MLflow have been seen to agree."""
        release, model = inside.agreed_champion(), sidmill.Recommender.load("releases/recommender")
        follower.look()
        assert model.release == release.name
        assert (follower.served.recommender.name, follower.refused) == (model.name, None)
        return release, model

    log = interactions()
    log.filter(pl.col("user") < 50).write_csv("data/raw/log.csv")
    inside.set({"data.interactions": "data/raw/log.csv", "recommender.keep": True, "recommender.epochs": 2})
    inside.set({"retrain.max_drift": 1})
    assert "dvc.yaml:recommender'" in inside.run("make", "retrain")
    with patch("sidmill.serving.following.SECONDS_BETWEEN_REGISTRY_LOOKS", 0):
        follower = Follower(Path("models:/sidmill@champion"), Path("models:/sidmill-recommender@champion"), tmp_path)
        first, old = pair()
        assert old.name == sidmill.Recommender.load("data/recommender/model").name
        version = registry.aliased(Store(Path()).with_model("sidmill-recommender"), "champion")
        assert version.tags["sidmill.release"] == first.name
        with Store(Path()).open() as client:
            registered = load_model(client.get_model_version_download_uri(version.name, version.number))
        assert registered.predict([["item-1", "item-13"]]) == old.recommend([["item-1", "item-13"]])

        log.write_csv("data/raw/log.csv")
        inside.set({"retrain.max_recall_loss": -1})
        assert "recommender's recall_10 is" in retrain_here().message
        assert pair()[1].name == old.name
        inside.set({"retrain.max_recall_loss": 1})
        assert retrain_here().recommender.provenance.previous == old.name
        second, new = pair()
        assert (second.ids.tolist(), new.name != old.name) == (first.ids.tolist(), True)

        champion.roll_back()
        assert [each.name for each in pair()] == [first.name, old.name]
