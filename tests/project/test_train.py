"""`make train` and `dvc repro`, with real DVC, Prefect and MLflow."""

import json
import re

import numpy as np
import polars as pl
import pytest
from projects import CATALOG, Project, catalog, interactions, until

import sidmill
from benchmarks.team import free_port
from sidmill.tracking.store import Store

STAGES = ["prepare", "train", "assign", "evaluate", "prune"]


def ran(output):
    return re.findall(r"Running stage '(.+)'", output)


def fingerprint(project):
    return project.read("data/models/run.json")["fingerprint"]


def test_make_train_prints_ids_and_leaves_only_hashes_to_commit(trained):
    assert ran(trained.output) == STAGES
    tokens, key = re.search(r"((?:<\w+>){3}) +(item-\d+)", trained.output).groups()
    assert "".join(trained.read("data/release/index.json")[key]) == tokens
    assert "neighbour recall" in trained.output
    assert trained.status == f"?? {CATALOG}.dvc\n?? dvc.lock\n"
    assert trained.left_running == []


def test_prefect_records_one_task_per_stage(trained, prefect):
    first = prefect.post("flow_runs/filter", json={"sort": "START_TIME_ASC"}).json()[0]
    query = {"flow_runs": {"id": {"any_": [first["id"]]}}, "sort": "EXPECTED_START_TIME_ASC"}
    tasks = prefect.post("task_runs/filter", json=query).json()
    assert [(task["name"], task["state_type"]) for task in tasks] == [
        (stage, "COMPLETED") for stage in [f"{CATALOG}.dvc", *STAGES]
    ]


def test_fit_on_the_same_params_gives_the_same_bytes(trained, tmp_path):
    trained.run("sidmill", "fit", CATALOG, "--params", "params.yaml", "--out", tmp_path / "release")
    for name in ("index.json", "tokenizer.safetensors", "metrics.json", "report.html"):
        assert (tmp_path / "release" / name).read_bytes() == (trained / "data/release" / name).read_bytes()


def test_mlflow_has_one_finished_run_with_params_curves_commit_hashes_and_plots(trained):
    store, release = Store(trained.folder), sidmill.load(trained / "data/release")
    with store.open() as client:
        (run,) = client.search_runs([store.experiment_id()])
        curve = client.get_metric_history(run.info.run_id, "eval/loss")
        reports = {file.path for path in ("", "reports") for file in client.list_artifacts(run.info.run_id, path)}
    assert run.info.status == "FINISHED"
    assert (run.data.params["train.epochs"], run.data.params["data.path"]) == ("8", CATALOG)
    assert sorted(point.step for point in curve) == list(range(1, 9))
    assert run.data.metrics["neighbour_recall"] == release.metrics["neighbour_recall"]
    assert run.data.tags["mlflow.source.git.commit"] == trained.run("git", "rev-parse", "HEAD~").strip()
    assert run.data.tags["data.catalog"] == release.manifest["inputs"]["catalog"]
    assert [
        (each.dataset.name, json.loads(each.dataset.profile)["num_rows"]) for each in run.inputs.dataset_inputs
    ] == [("items.parquet", 400)]
    assert {"report.html", "reports/run.png"} <= reports
    with store.open() as client:
        version = client.get_model_version_by_alias(store.model, "best-loss")
        logged = client.search_logged_models([store.experiment_id()])
    (model,) = [each for each in logged if each.artifact_location == version.source]
    assert {each.dataset_name for each in model.metrics} == {"items.parquet"}
    assert version.tags["datasets"].startswith("items.parquet (")


def test_both_registered_models_load_in_a_new_process_and_encode(trained, tmp_path):
    script = f"""
import json, mlflow, pandas, polars
vectors = polars.read_parquet("{CATALOG}")["vector"].to_numpy()[:50]
loss, collision = (mlflow.pyfunc.load_model(f"models:/sidmill@best-{{name}}") for name in ("loss", "collision"))
answers = [loss.predict(vectors), loss.predict(pandas.DataFrame(dict(v=list(vectors)))), collision.predict(vectors)]
json.dump([answer.tolist() for answer in answers], open(r"{tmp_path}/codes.json", "w"))
"""
    trained.run("python", "-c", script)
    from_matrix, from_frame, other = json.loads((tmp_path / "codes.json").read_text())
    expected = sidmill.load(trained / "data/release").encode(catalog()["vector"].to_numpy()[:50])
    assert from_matrix == from_frame == expected.tolist()
    assert np.shape(other) == (50, 3)


def test_a_clone_gets_the_release_by_dvc_pull_and_has_nothing_to_run(project, tmp_path):
    project.run("dvc", "remote", "add", "--default", "shelf", tmp_path / "remote")
    project.run("dvc", "push")
    project.commit()
    project.run("git", "clone", ".", tmp_path / "clone")
    clone = Project(tmp_path / "clone", project.venv)
    clone.run("dvc", "pull")
    assert (clone / "data/release/index.json").read_bytes() == (project / "data/release/index.json").read_bytes()
    assert ran(clone.run("dvc", "repro")) == []


def test_another_rate_reruns_train_onwards_and_going_back_restores_the_models_then_prunes(project):
    first, version = fingerprint(project), project.aliased("best-loss").number
    assert ran(project.run("dvc", "exp", "run", "-S", "train.lr=0.003")) == STAGES[1:]
    second = fingerprint(project)
    assert project.aliased("best-loss").tags["sidmill.fingerprint"] == second != first
    assert "data/reports/metrics.json" in json.loads(project.run("dvc", "metrics", "diff", "--all", "--json"))
    project.run("dvc", "plots", "show")
    page = (project / "dvc_plots/index.html").read_text()
    assert all(title in page for title in ("Held-out loss", "Collisions before assignment", "Items per code"))

    project.set({"train.lr": 0.001, "prune.keep_runs": 1})
    assert ran(project.run("dvc", "repro")) == ["prune"]
    assert project.aliased("best-loss").number == version
    # The first run is superseded by the rule, but it is in use.
    assert (project / "work" / first).is_dir()

    (project / "work" / first / "run.json").touch()
    size = sum(path.stat().st_size for path in (project / "work" / second).rglob("*") if path.is_file())
    assert f"would free {size:,} bytes" in project.run("make", "prune", "DRY_RUN=1")
    assert (project / "work" / second).is_dir()
    assert f"freed {size:,} bytes" in project.run("make", "prune")
    assert not (project / "work" / second).exists()


def test_a_failing_stage_fails_the_flow_with_its_own_message_and_is_not_retried(project, prefect):
    pl.concat([catalog(), catalog(2)[1:].with_columns(id=pl.lit("item-0"))]).write_parquet(project / CATALOG)
    lock = project.read("dvc.lock")
    output = project.run("make", "train", status=2)
    assert re.search(r'Stage prepare failed: .*"item-0".*unique', output)
    assert ran(output) == ["prepare"]
    assert project.read("dvc.lock") == lock
    state = prefect.post("flow_runs/filter", json={"sort": "START_TIME_DESC"}).json()[0]["state"]
    assert state["type"] == "FAILED"
    assert "item-0" in state["message"]


def test_a_stage_that_is_killed_is_tried_again(project):
    script = project / "pipelines/stage.sh"
    script.write_text(f"[ -e killed ] || {{ touch killed; kill -KILL $$; }}\n{script.read_text()}")
    catalog(401).write_parquet(project / CATALOG)
    flow = project.start("pipelines", "train")
    until(lambda: "train" in ran(flow.log.read_text()), flow)
    assert ran(flow.log.read_text()) == ["prepare", "prepare", "train"]


def test_dvc_notices_an_edit_to_a_catalog_outside_the_project(project, tmp_path):
    catalog().write_parquet(tmp_path / "export.parquet")
    project.set({"data.path": str(tmp_path / "export.parquet")})
    project.run("dvc", "repro", "prepare")
    assert ran(project.run("dvc", "repro", "prepare")) == []
    catalog(410).write_parquet(tmp_path / "export.parquet")
    assert ran(project.run("dvc", "repro", "prepare")) == ["prepare"]


def test_the_retriever_is_a_stage_once_it_has_a_seed(project):
    interactions().write_csv(project / "data/raw/log.csv")
    project.run("dvc", "add", "data/raw/log.csv")  # which puts a data source in the graph
    project.set(
        {"data.interactions": "data/raw/log.csv", "recommender.audit.seeds": [3], "recommender.audit.epochs": 2}
    )
    assert "recommend@3" in ran(project.run("pipelines", "train"))
    figures, store = project.read("data/recommend/seed-3.json"), Store(project.folder)
    with store.open() as client:
        logged = client.get_run(store.find_run(fingerprint(project))).data.metrics
    assert figures["protocol"]["cases"] == 60
    assert logged["retriever/recall_10"] == figures["retriever"]["recall_10"]


@pytest.mark.parametrize(
    ("values", "message"),
    [({"train.epocs": 3}, 'Did you mean "epochs"'), ({"retrain.tolerances": {"recal": 1}}, "neighbour_recall")],
)
def test_a_wrong_param_is_one_line(project, values, message):
    project.set(values)
    (line,) = project.run("pipelines", "train", status=2).splitlines()
    assert message in line


def test_a_logged_model_links_to_its_version_with_its_step_metrics_and_release(trained):
    version, best = trained.aliased("best-loss"), trained.read("data/models/run.json")["best"]["best-loss"]
    with (store := Store(trained.folder)).open() as client:
        output = client.get_run(version.run_id).outputs.model_outputs
        (model,) = client.search_logged_models([store.experiment_id()], "name = 'best-loss'")
    assert json.loads(model.tags["mlflow.modelVersions"]) == [{"name": "sidmill", "version": version.number}]
    assert (model.model_id, best["step"]) in [(each.model_id, each.step) for each in output]
    assert {metric.key: metric.value for metric in model.metrics}["best-loss/loss"] == best["loss"]
    assert model.tags["sidmill.release"] == sidmill.load(trained / "data/release").name
    eligible = [row["step"] for row in trained.read("data/reports/curves.json")["rows"] if row["may_win"]]
    assert best["step"] in eligible == [7, 8]


def test_a_sweep_shares_the_prepared_data_and_ends_with_a_table_in_mlflow(project):
    project.set({"sweep.model": {"kind": ["rqkmeans"], "codebook_sizes": [[8, 8, 8], [16, 16, 16]]}})
    output = project.run("make", "sweep")
    assert ran(output) == ["train", "assign", "evaluate"] * 2
    table = pl.read_csv(project / "work/sweep/sweep.csv").sort("explained_variance")
    assert table["model.codebook_sizes"].to_list() == ["[8,8,8]", "[16,16,16]"]
    assert all(name in project.run("git", "for-each-ref") and name in output for name in table["experiment"])
    store = Store(project.folder)
    with store.open() as client:
        (run,) = client.search_runs([store.experiment_id()], "run_name LIKE 'sweep%'")
        assert {file.path for file in client.list_artifacts(run.info.run_id)} == {"sweep.csv", "sweep.png"}
    assert project.aliased("best-loss").tags["sidmill.fingerprint"] == fingerprint(project)


def test_with_nothing_to_do_no_prefect_server_is_asked_and_a_lost_mlflow_is_filled_again(project):
    project.environment["PREFECT_API_URL"] = f"http://127.0.0.1:{free_port()}/api"
    (project / "mlflow.db").unlink()
    output = project.run("make", "train")
    assert "Every stage is up to date." in output
    assert "neighbour recall" in output
    assert project.aliased("best-loss").tags["sidmill.fingerprint"] == fingerprint(project)


def test_a_prefect_profile_is_followed_and_a_server_that_is_down_is_one_line(project, tmp_path):
    del project.environment["PREFECT_API_URL"], project.environment["PREFECT_PROFILES_PATH"]
    project.environment["PREFECT_HOME"], address = str(tmp_path), f"http://127.0.0.1:{free_port()}"
    project.set({"train.epochs": 9})
    (tmp_path / "profiles.toml").write_text(f'active = "team"\n[profiles.team]\nPREFECT_API_URL = "{address}/api"\n')
    (line,) = project.run("pipelines", "train", status=1).splitlines()
    assert f"{address} does not answer" in line
