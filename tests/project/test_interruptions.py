"""One training run, disturbed in every way in turn, must end as an undisturbed one does."""

import re
import signal
from pathlib import Path

import pytest
from projects import CATALOG, PATIENCE, until

from sidmill.tracking.store import Store

EPOCHS = 300


def paused_in_training(project, process):
    """Freeze the train stage once it has saved something new, so that what happens next is sure to be mid-stage."""
    before = set(project.folder.glob("work/*/checkpoints/[!.]*"))
    until(lambda: set(project.folder.glob("work/*/checkpoints/[!.]*")) - before, process)
    stage = project.stage("train")
    stage.suspend()
    return stage


def asked_to_stop(frozen):
    pending = re.search(r"ShdPnd:\s*(\w+)", Path(f"/proc/{frozen.pid}/status").read_text())[1]
    return int(pending, 16) >> signal.SIGTERM - 1 & 1


@pytest.fixture
def longer(project):
    project.set({"train.epochs": EPOCHS, "train.eval_every_steps": 1, "checkpoint.every_steps": 5})
    return project


def test_training_survives_a_killed_dvc_a_rival_a_cancelled_flow_and_an_edit(longer, tmp_path):
    project, lock = longer, longer.read("dvc.lock")

    dvc = project.start("dvc", "repro")
    stage = paused_in_training(project, dvc)
    assert "is busy" in project.run("dvc", "repro", status=255)
    dvc.kill()
    dvc.wait()
    stage.resume()
    until(lambda: not project.processes())
    stopped = re.search(r"Stopped and saved at step (\d+)", dvc.log.read_text())[1]

    flow = project.start("pipelines", "train")
    stage = paused_in_training(project, flow)
    assert "another run is at work" in project.run("make", "train", status=2)
    flow.terminate()
    until(lambda: asked_to_stop(stage))
    stage.resume()
    assert flow.wait(PATIENCE) == 1
    assert re.search(rf"Resuming run \w+ at step {stopped} .*Stopped and saved", flow.log.read_text(), re.DOTALL)
    assert "Traceback" not in flow.log.read_text()
    assert project.processes() == []

    dvc = project.start("dvc", "repro")
    stage = paused_in_training(project, dvc)
    project.set({"train.lr": 0.5})
    stage.resume()
    assert dvc.wait(PATIENCE) != 0
    assert 'params.yaml: "train" changed while stage train ran' in dvc.log.read_text()
    assert project.read("dvc.lock") == lock

    project.set({"train.lr": 0.001})
    assert "has finished already" in project.run("dvc", "repro", "train")
    project.run("sidmill", "fit", CATALOG, "--params", "params.yaml", "--out", tmp_path / "unbroken")
    resumed = project / "data/models/best-loss/tokenizer.safetensors"
    assert resumed.read_bytes() == (tmp_path / "unbroken/tokenizer.safetensors").read_bytes()
    store = Store(project.folder)
    run_id = store.find_run(project.read("data/models/run.json")["fingerprint"])
    with store.open() as client:
        assert {run.info.status for run in client.search_runs([store.experiment_id()])} == {"FINISHED"}
        steps = [point.step for point in client.get_metric_history(run_id, "eval/loss")]
    assert sorted(steps) == list(range(1, EPOCHS + 1))


def test_a_flow_that_is_killed_outright_leaves_no_process_not_even_its_server(longer, serverless):
    longer.use_real_python()
    lock = longer.read("dvc.lock")
    flow = longer.start("pipelines", "train")
    stage = paused_in_training(longer, flow)
    assert longer.processes("server start")
    flow.kill()
    flow.wait()
    stage.resume()
    until(lambda: not longer.processes())
    assert longer.read("dvc.lock") == lock
