import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from urllib.request import urlopen

import psutil
import pytest
from toy import Crash, Line, Noisy, StopAt, params

from sidmill.engine import train
from sidmill.engine.recorder import SPEED
from sidmill.engine.stopping import Interrupted
from sidmill.errors import InputError
from sidmill.tracking import registry
from sidmill.tracking.mlflow_tracker import MlflowTracker, send_unsent, unsent_runs
from sidmill.tracking.store import Store, TrackingError

PARAMS = params({"every_steps": 5}, log_every_steps=2)
LOADER = "recipe"  # enough to register with, though not to load


def register(store, run_id, folder, alias, loader=LOADER):
    version = registry.register(store, run_id, registry.Model(folder, loader), alias)
    registry.set_alias(store, alias, version)
    return version


def only_run(store):
    with store.open() as client:
        (run,) = client.search_runs([store.experiment_id()])
    return run


def logged(store):
    run = only_run(store)
    with store.open() as client:
        metrics = [each for key in run.data.metrics for each in client.get_metric_history(run.info.run_id, key)]
    return sorted((metric.key, metric.step, metric.value) for metric in metrics if metric.key != SPEED)  # a timing


def expected(result):
    return sorted((name, record.step, value) for record in result.history for name, value in record.metrics.items())


def pictures(store):
    with store.open() as client:
        return [int(Path(f.path).stem) for f in client.list_artifacts(only_run(store).info.run_id, "pictures/weights")]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def test_one_run_holds_each_step_once_across_crashes_signals_and_damage(store, tmp_path):
    def attempt(*more):
        return train(Noisy, PARAMS, tmp_path / "work", identity={"data": "abc"}, trackers=[MlflowTracker(store), *more])

    with pytest.raises(Crash):
        attempt(StopAt(4))
    assert only_run(store).info.status == "FAILED" and logged(store) == []  # nothing was in a checkpoint yet
    with pytest.raises(Interrupted):
        attempt(StopAt(12, signal.SIGTERM))
    assert only_run(store).info.status == "KILLED" and max(step for _, step, _ in logged(store)) == 12
    next(tmp_path.glob("work/*/checkpoints/step-*12/weights.safetensors")).write_bytes(b"")
    attempt()
    result = attempt()

    run = only_run(store)
    assert logged(store) == expected(result) and pictures(store) == [7, 14, 21]
    assert run.info.status == "FINISHED" and store.find_run(result.fingerprint) == run.info.run_id
    assert run.info.run_name == f"Noisy epochs=3 batch_size=8 lr=0.05 log_every_steps=2 {result.fingerprint[:6]}"
    assert run.data.params["train.lr"] == "0.05" and run.data.tags["identity.data"] == "abc"


def test_a_killed_run_that_is_never_resumed_is_closed_by_the_next(store, tmp_path):
    class Killed(MlflowTracker):
        def finish(self, outcome):
            """SIGKILL gives no chance to."""

    with pytest.raises(Crash):
        train(Noisy, PARAMS, tmp_path / "work", trackers=[Killed(store), StopAt(12)])
    abandoned = only_run(store)
    assert abandoned.info.status == "RUNNING"
    train(Line, PARAMS, tmp_path / "work", trackers=[MlflowTracker(store)])
    with store.open() as client:
        assert client.get_run(abandoned.info.run_id).info.status == "KILLED"


@contextmanager
def serving(store, port):
    command, environment = store.ui_command(port)
    server = psutil.Popen(command, env=environment, cwd=store.project, stderr=subprocess.DEVNULL)
    try:
        while server.poll() is None:
            try:
                urlopen(f"http://127.0.0.1:{port}/health").close()
                break
            except OSError:
                time.sleep(0.2)
        yield [server, *server.children(recursive=True)]
    finally:
        for process in [*server.children(recursive=True), server]:
            process.kill()
        server.wait()


def test_a_server_that_is_down_costs_one_warning_and_gets_everything_later(store, tmp_path, monkeypatch, caplog):
    port, work = free_port(), tmp_path / "work"
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{port}")
    remote = Store(tmp_path / "elsewhere")
    result = train(Noisy, PARAMS, work, trackers=[MlflowTracker(remote)])
    assert caplog.text.count("Connection refused. The metrics are kept") == 1
    assert unsent_runs(work) == [result.fingerprint]

    with serving(store, port) as processes:
        assert send_unsent(remote, work) == [result.fingerprint]
        assert logged(remote) == expected(result) and pictures(remote) == [7, 14, 21]
        run = only_run(remote)
        assert run.info.status == "FINISHED" and unsent_runs(work) == []
        version = register(remote, run.info.run_id, result.last.folder, "a")
        assert registry.aliased(remote, "a") == version
        assert {c.laddr.ip for p in processes for c in p.net_connections() if c.status == "LISTEN"} == {"127.0.0.1"}


def test_a_server_that_never_answers_times_out_and_its_password_is_not_shown(tmp_path, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://me:secret@127.0.0.1:{silent.getsockname()[1]}")
        monkeypatch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "1")
        with pytest.raises(TrackingError, match=r"^MLflow at http://127\.0\.0\.1:\d+: timed out\.$"):
            Store(tmp_path).find_run("abc")


def test_later_stages_can_log_twice_without_doubling_anything(store):
    git = ["git", "-C", store.project, "-c", "user.name=a", "-c", "user.email=a@example.com"]
    subprocess.run([*git, "init", "-q"], check=True)
    subprocess.run([*git, "commit", "-q", "--allow-empty", "-m", "a"], check=True)
    assert store.find_run("abc") is None
    for recall, size in ((0.5, 1), (0.5, 1), (0.75, 2)):
        run_id = Store(store.project).ensure_run("abc")
        store.log_metrics(run_id, {"ids": {"recall@10": recall, "note": "text"}})
        store.log_params(run_id, {"release": {"size": size}})
    run = only_run(store)
    assert logged(store) == [("ids.recall_at_10", 0, 0.5), ("ids.recall_at_10", 1, 0.75)]
    assert run.data.params == {"release.size": "1"} and run.data.tags["now.release.size"] == "2"
    assert run.data.tags["mlflow.source.git.commit"] == subprocess.getoutput(f"git -C '{store.project}' rev-parse HEAD")
    assert run.info.status == "FINISHED"


def test_a_moved_project_still_has_its_artifacts(store, tmp_path):
    (tmp_path / "report.txt").write_text("kept")
    store.log_artifact(store.ensure_run("abc"), tmp_path / "report.txt")
    moved = Store(Path(shutil.move(store.project, tmp_path / "moved")))
    with moved.open() as client:
        assert Path(client.download_artifacts(moved.find_run("abc"), "report.txt")).read_text() == "kept"


def test_the_same_content_is_registered_once_and_aliases_move(store, tmp_path):
    run_id, folder = store.ensure_run("abc"), tmp_path / "model"
    folder.mkdir()

    def stored(content, alias):
        (folder / "weights").write_text(content)
        return register(store, run_id, folder, alias).number

    assert registry.aliased(store, "champion") is None and registry.aliased_runs(store) == set()
    assert [stored("a", "best-loss"), stored("a", "best-loss"), stored("b", "best-collision")] == [1, 1, 2]
    assert [stored("b", "best-loss"), registry.aliased(store, "best-loss").number] == [2, 2]
    assert registry.aliased_runs(store) == {"abc"}


@pytest.mark.parametrize(
    "loader", ["os:system", "sidmill.storage:Path", "sidmill.storage:contextmanager", "sidmill.no:x"]
)
def test_a_model_can_only_name_a_loader_of_sidmill(loader):
    with pytest.raises(InputError, match="not one that this sidmill has"):
        registry.find_loader(loader)


def test_a_registered_model_predicts_in_a_new_process_after_the_project_moved(store, run_python, tmp_path, monkeypatch):
    # A loader that reads its weights from the folder, put into the package here and in the new process.
    loader = """
import sidmill.storage, sidmill.tracking.registry
def load_line(folder):
    from safetensors.numpy import load_file
    weights = load_file(folder / "weights.safetensors")
    return lambda x: x @ weights["slope"] + weights["bias"]
"""
    scope = {}
    exec(loader, scope)
    monkeypatch.setattr("sidmill.storage.load_line", scope["load_line"], raising=False)
    monkeypatch.setitem(registry.LOADERS, "line", ("sidmill.storage", "load_line"))
    last = train(Line, params(), tmp_path / "work").last
    register(store, store.ensure_run("a"), last.folder, "best", "line")
    moved = Store(Path(shutil.move(store.project, tmp_path / "moved")))
    moved.find_run("a")
    script = f"""{loader}
sidmill.storage.load_line = load_line
sidmill.tracking.registry.LOADERS["line"] = ("sidmill.storage", "load_line")
import mlflow.pyfunc, numpy
print(mlflow.pyfunc.load_model("models:/sidmill@best").predict(numpy.ones((1, 4)))[0])
"""
    status, printed = run_python(script, moved.project)
    assert status == 0
    assert float(printed) == pytest.approx(float(last.weights()["slope"].sum() + last.weights()["bias"]))
    assert not list(moved.project.rglob("*.pkl"))
    assert "safetensors==" in next(moved.project.rglob("requirements.txt")).read_text()


def test_an_experiment_that_is_a_path_registers_its_model(store, tmp_path):
    (tmp_path / "weights/file").parent.mkdir()
    (tmp_path / "weights/file").touch()
    nested = Store(store.project, "/Users/me@example.com/ids")
    assert register(nested, nested.ensure_run("a"), tmp_path / "weights", "best").name == "Users-me-example.com-ids"


def test_an_artifact_store_that_lacks_its_package_is_an_outage(store, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "boto3", None)
    with store.open() as client:
        run = client.create_run(client.create_experiment("on s3", "s3://bucket/runs"))
    (tmp_path / "report.txt").touch()
    with pytest.raises(TrackingError, match="boto3"):
        store.log_artifact(run.info.run_id, tmp_path / "report.txt")


def test_a_request_that_is_told_to_slow_down_is_sent_again(tmp_path, monkeypatch):
    statuses = [429, 200]

    class Throttled(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(statuses.pop(0))
            self.end_headers()
            self.wfile.write(b'{"experiment": {"experiment_id": "7", "lifecycle_stage": "active"}}')

    with HTTPServer(("127.0.0.1", 0), Throttled) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{server.server_port}")
        assert Store(tmp_path).experiment_id() == "7"
        server.shutdown()
