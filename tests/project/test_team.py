"""Several copies of one project, on shared servers."""

import json
import re
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx
import pytest
from projects import CATALOG, Project, catalog, until

import sidmill
from benchmarks.team import Servers, free_port, missing
from sidmill.project import champion, layout, team
from sidmill.project.scaffold import create
from sidmill.tracking import registry
from sidmill.tracking.store import Store


@pytest.fixture
def servers(prefect, monkeypatch):
    if missing():
        pytest.skip(f"needs {missing()}")
    with Servers() as started:
        started.environment["PREFECT_API_URL"] = str(prefect.base_url)
        for name in ("postgres", "s3", "mlflow"):
            started.start(name)
        for name, value in started.environment.items():
            monkeypatch.setenv(name, value)
        yield started


@pytest.fixture
def machine(servers, forking_venv, tmp_path):
    """Makes a folder that shares nothing with the others but the servers, and may be a clone."""
    made = []

    def make(name, clone=False):
        (tmp_path / name).mkdir()
        made.append(Project(tmp_path / name, forking_venv))
        if clone:
            made[-1].run("git", "clone", tmp_path / "shop.git", ".")
        return made[-1]

    yield make
    for each in made:
        each.stop()


@pytest.fixture
def notifications(prefect):
    """What Prefect's server sends to the block custom-webhook/team."""
    received = []

    class Hook(BaseHTTPRequestHandler):
        def do_POST(self):
            received.append(json.loads(self.rfile.read(int(self.headers["content-length"])))["text"])
            self.send_response(204)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Hook) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        kind = prefect.get("block_types/slug/custom-webhook").json()["id"]
        schema = prefect.post("block_schemas/filter", json={"block_schemas": {"block_type_id": {"any_": [kind]}}})
        data = {"name": "team", "url": f"http://127.0.0.1:{server.server_port}", "json_data": {"text": "{{body}}"}}
        block = {"name": "team", "data": data, "block_type_id": kind, "block_schema_id": schema.json()[0]["id"]}
        prefect.post("block_documents/", json=block).raise_for_status()
        yield received
        server.shutdown()


def files(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_a_worker_promotes_a_server_follows_a_clone_pulls_and_a_stale_one_changes_nothing(
    machine, prefect, notifications, tmp_path, monkeypatch
):
    shop = machine("shop")
    create(shop.folder)
    shop.shrink()
    shop.set({"retrain.cron": "0 0 29 2 *", "retrain.notify": "custom-webhook/team", "retrain.max_drift": 0.001})
    monkeypatch.chdir(shop.folder)
    monkeypatch.setenv("DVC_SITE_CACHE_DIR", shop.environment["DVC_SITE_CACHE_DIR"])
    first = sidmill.fit(CATALOG, params="params.yaml")
    champion.promote(first)
    shop.run("git", "init", "--bare", tmp_path / "shop.git")
    shop.run("git", "remote", "add", "origin", tmp_path / "shop.git")
    shop.run("dvc", "remote", "add", "--default", "shelf", "s3://team/dvc")

    def export(items):
        items.write_parquet(CATALOG)
        shop.run("dvc", "add", CATALOG)
        shop.commit()
        shop.run("dvc", "push")
        shop.run("git", "push", "--set-upstream", "origin", "HEAD")

    def deployed_run():
        deployment = prefect.get("deployments/name/retrain/shop").json()["id"]
        run = prefect.post(f"deployments/{deployment}/create_flow_run", json={}).json()["id"]
        until(lambda: prefect.get(f"flow_runs/{run}").json()["end_time"], worker, pause=1)
        return prefect.get(f"flow_runs/{run}").json()["state"]

    export(catalog(strangers=150))
    assert CATALOG not in shop.run("git", "ls-files").split()
    stale, port = machine("stale", clone=True), free_port()
    stale.run("dvc", "pull", "--allow-missing")  # no stage has run yet
    server = machine("serving").start("sidmill", "serve", "models:/shop@champion", "--port", port)
    until(lambda: first.name in server.log.read_text(), server)

    shop.run("make", "deploy")
    gpu = machine("gpu", clone=True)
    gpu.environment["PREFECT_WORKER_QUERY_SECONDS"] = "2"
    worker = gpu.start("make", "worker")
    assert deployed_run()["type"] == "COMPLETED", worker.log.read_text()

    store, second = Store(tmp_path, "shop"), machine("second", clone=True)
    second.run("dvc", "pull")
    promoted, version = second.champion(), registry.aliased(store, "champion")
    assert (len(promoted), promoted.manifest["parent"]) == (550, first.name)
    assert promoted.manifest["files"]["tokenizer.safetensors"] != first.manifest["files"]["tokenizer.safetensors"]
    assert files(second / "releases/champion") == files(registry.download(store, version, tmp_path / "fetched"))
    until(lambda: promoted.name in server.log.read_text(), server)
    reply = httpx.get(f"http://127.0.0.1:{port}/items/stranger-0", trust_env=False, timeout=60).json()
    assert (reply["release"], tuple(reply["codes"])) == (promoted.name, promoted["stranger-0"])

    assert "git pull" in stale.run("pipelines", "retrain", status=3).splitlines()[-1]
    assert stale.run("git", "status", "--porcelain") == ""
    assert registry.aliased(store, "champion") == version

    shop.run("git", "pull")
    shop.run("dvc", "pull")
    export(catalog(300))
    assert deployed_run()["type"] == "FAILED"
    assert "45.5% retired, where release.max_retired allows" in until(lambda: notifications, worker)[0]
    status = re.search(r"http://127\.0\.0\.1:\d+/metrics", worker.log.read_text())[0]
    assert "sidmill_night_refused 1.0" in httpx.get(status, trust_env=False).text
    assert registry.aliased(store, "champion") == version


def test_a_worker_refuses_a_project_that_has_another_sidmill(tmp_path, monkeypatch):
    create(tmp_path / "shop")
    monkeypatch.chdir(tmp_path / "shop")
    team._check_installed()
    with zipfile.ZipFile(next(layout.VENDOR.glob("*.whl")), "a") as wheel:
        wheel.writestr("sidmill/newer.py", "")
    with pytest.raises(sidmill.InputError, match="Start it anew"):
        team.pull()
