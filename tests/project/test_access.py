"""Several users of one MLflow server that has its own authentication, and is started as docs/team.md says."""

import os
import re
import shutil
from contextlib import chdir
from pathlib import Path
from urllib.parse import urlsplit

import httpx
import pytest
import requests
from projects import CATALOG, REPOSITORY, Project, catalog, retrain_here, until

import sidmill
from benchmarks.team import AUTH, PASSWORD, free_port
from sidmill.cli.project import grant
from sidmill.project import champion, layout, open_pipeline, recommending
from sidmill.tracking import registry
from sidmill.tracking.store import AccessError, Store


@pytest.fixture(scope="module")
def server(empty_mlflow_project, forking_venv, tmp_path_factory):
    """Its address. It has the users admin, ana, ben and eve."""
    port, host = free_port(), Project(tmp_path_factory.mktemp("mlflow"), forking_venv)
    shutil.copy(empty_mlflow_project / "mlflow.db", host.folder)
    (host / "auth.ini").write_text(AUTH.format(database="sqlite:///auth.db"))
    host.environment |= {
        "MLFLOW_AUTH_CONFIG_PATH": "auth.ini",
        "MLFLOW_AUTH_ADMIN_PASSWORD": PASSWORD,
        "MLFLOW_FLASK_SERVER_SECRET_KEY": PASSWORD,
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    }
    manual = (REPOSITORY / "docs/team.md").read_text().replace(":5000", f":{port}")
    documented = re.search(r"--allowed-hosts \S+ --cors-allowed-origins \S+", manual)[0].split()
    options = ["--host", "127.0.0.1", "--port", port, "--workers", "1", "--backend-store-uri", "sqlite:///mlflow.db"]
    process = host.start("mlflow", "server", "--app-name", "basic-auth", *options, *documented)
    try:
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", auth=("admin", PASSWORD), trust_env=False) as client:

            def healthy():
                try:
                    return client.get("health").is_success
                except httpx.TransportError:
                    return False

            until(healthy, process, pause=0.2)
            for user in ("ana", "ben", "eve"):
                account = {"username": user, "password": PASSWORD}
                client.post("api/2.0/mlflow/users/create", json=account, timeout=60).raise_for_status()
        yield f"http://127.0.0.1:{port}"
    finally:
        host.stop()


@pytest.fixture
def login(server, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", server)

    def log_in(user, password=PASSWORD):
        monkeypatch.setenv("MLFLOW_TRACKING_USERNAME", user)
        monkeypatch.setenv("MLFLOW_TRACKING_PASSWORD", password)

    return log_in


def test_a_second_user_promotes_once_granted_and_until_then_changes_nothing(inside, login, tmp_path):
    inside.set({"tracking.project": "shop"})
    login("ana")
    champion.promote(first := sidmill.load("data/release"))
    store, stale = open_pipeline().store, inside.copy(tmp_path / "stale")
    catalog(401).write_parquet(CATALOG)
    second = sidmill.fit(CATALOG, params="params.yaml")

    for user, password, fault in [("ana", "mistyped", r"login is missing or wrong \(401\)"), ("ben", PASSWORD, "403")]:
        login(user, password)
        for action in (champion.sync_champion, lambda: champion.promote(second), open_pipeline()._publish):
            with pytest.raises(AccessError, match=fault):
                action()
        with pytest.raises(AccessError, match=fault):
            champion.roll_back(first.name)
        assert inside.champion().name == first.name
        assert [path.stem for path in layout.RELEASES.glob("*.dvc")] == [first.name]

    with pytest.raises(sidmill.InputError, match="Only MLflow's admin"):
        grant(["ana"])
    login("admin")
    with pytest.raises(sidmill.InputError, match='no user "bne"'):
        grant(["bne"])
    for _ in range(2):
        grant(["ana", "ben"])

    login("ben")
    promoted = retrain_here().release
    assert registry.aliased(store, "champion").tags["sidmill.release"] == promoted.name != first.name
    for user in ("ana", "ben"):  # the recommender's model is not the first one's alone
        login(user)
        version = recommending.register(store, store.ensure_run(user), layout.RELEASE, first.name, {})
        registry.set_alias(recommending.model_registry(store), "champion", version)
    assert registry.aliased(recommending.model_registry(store), "champion").number == 2
    with chdir(stale.folder), pytest.raises(champion.Stale):
        champion.sync_champion()
    login("eve")
    with pytest.raises(AccessError, match='lacks a permission for "shop"'):
        champion.sync_champion()
    with pytest.raises(AccessError, match="403"):
        store.log_artifact(store.find_run("ana"), layout.PARAMS)


def test_a_wrong_password_stops_training_before_it_starts_with_one_line(project, login):
    login("ana", "mistyped")
    project.environment |= {name: value for name, value in os.environ.items() if name.startswith("MLFLOW_TRACKING")}
    project.set({"train.epochs": 9})
    before = set(project.folder.glob("work/*/checkpoints/*"))
    output = project.run("sidmill", "project", "stage", "train", status=2)
    assert "the login is missing or wrong (401)" in output.splitlines()[-1]
    assert "mistyped" not in output and set(project.folder.glob("work/*/checkpoints/*")) == before


def test_the_server_answers_a_browser_behind_the_proxy_and_another_host_is_named(server, login, tmp_path, monkeypatch):
    proxied = {"Host": "mlflow.example.com", "Origin": "https://mlflow.example.com"}
    search = f"{server}/ajax-api/2.0/mlflow/experiments/search"
    reply = httpx.post(search, json={"max_results": 1}, headers=proxied, auth=("ana", PASSWORD), trust_env=False)
    assert reply.status_code == 200
    login("ana")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", server.replace("127.0.0.1", "localhost"))
    with pytest.raises(AccessError, match=r"does not accept this host name \(403\)\. .* --allowed-hosts"):
        Store(tmp_path).experiment_id()


def test_transfers_get_ten_minutes_once_the_server_has_answered_within_ten_seconds(login, tmp_path, monkeypatch):
    login("ana")
    store, sent, send = Store(tmp_path, "transfers"), [], requests.Session.send
    run_id = store.ensure_run("abc")
    (tmp_path / "model").mkdir()
    (tmp_path / "model/weights").write_text("1")

    def noted(session, request, **options):
        sent.append(("/mlflow-artifacts/" in urlsplit(request.url).path, options["timeout"]))
        return send(session, request, **options)

    monkeypatch.setattr(requests.Session, "send", noted)
    for transfer in (
        lambda: store.log_artifact(run_id, tmp_path / "model"),
        lambda: registry.register(store, run_id, registry.Model(tmp_path / "model", "recipe"), "best"),
        lambda: registry.download(store, registry.Version("transfers", 1, run_id, {}), tmp_path / "fetched"),
    ):
        sent.clear()
        result = transfer()
        assert sent[0] == (False, 10)
        assert {timeout for is_artifact, timeout in sent if is_artifact} == {600}
    assert Path(result, "weights").read_text() == "1"
