"""Real processes. Starting them is slow, so each test asks several things of one launch."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
from toy import KillOnce, Line, files, params

from sidmill.engine import train
from sidmill.engine.checkpoint import read_tensors
from sidmill.engine.launchers import processes
from sidmill.errors import InputError, SidmillError

ENVIRONMENT = {
    **os.environ,
    "PYTHONPATH": str(Path(__file__).parent),
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
}


def noisy(**runtime):
    return params({"every_steps": 4}, {"workers": 2, **runtime}, accumulate=2, batch_size=5, ema={"decay": 0.9})


@pytest.fixture(scope="module")
def forked_workers(forkserver):
    """Local workers skip their import of torch. The last test's launcher is another process, and spawns them."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(processes, "multiprocessing", SimpleNamespace(get_context=lambda _: forkserver))
        yield


@pytest.fixture(scope="module")
def unbroken(forked_workers, tmp_path_factory):
    work = tmp_path_factory.mktemp("unbroken")
    return train(partial(KillOnce, marker=work), noisy(), work)  # the marker exists, so nothing is killed


def test_ranks_hold_identical_weights_and_buffers(unbroken):
    evaluations = [record.metrics for record in unbroken.history if "eval/apart" in record.metrics]
    assert [(each["eval/ranks"], each["eval/apart"]) for each in evaluations] == [(2, 0)] * 3


def test_a_killed_worker_is_reported_and_the_run_resumes_exactly(unbroken, tmp_path):
    recipe = partial(KillOnce, marker=tmp_path / "killed")
    with pytest.raises(SidmillError, match=r"Worker 1 died \(exit code -9\)"):
        train(recipe, noisy(), tmp_path)
    assert files(train(recipe, noisy(loader_workers=1), tmp_path).folder) == files(unbroken.folder)


def test_ray_replaces_a_killed_worker_by_itself_and_gives_the_same_bytes(unbroken, tmp_path):
    pytest.importorskip("ray")
    result = train(partial(KillOnce, marker=tmp_path / "killed"), noisy(launcher="ray"), tmp_path)
    assert (tmp_path / "killed").exists()
    assert files(result.folder) == files(unbroken.folder)


def test_a_ray_address_with_no_cluster_is_explained(tmp_path):
    pytest.importorskip("ray")
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(SidmillError, match=r"no Ray cluster at 127\.0\.0\.1"):
            train(Line, noisy(launcher="ray", ray_address=f"127.0.0.1:{unused.getsockname()[1]}"), tmp_path)


def test_two_workers_under_torchrun_match_one_process_and_count_each_item_once(tmp_path):
    # torchrun's own rendezvous listens on every interface and asks DNS, so it gets a network of its own.
    isolated = ["unshare", "--net", "--map-root-user", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    if not shutil.which("unshare") or subprocess.run([*isolated, "true"], capture_output=True).returncode:
        pytest.skip("needs a network namespace")
    options = {"batch_size": 9, "accumulate": 2, "optimizer": "sgd"}  # shares of 5 and 4, and a last batch of 3 and 2
    values = params(runtime={"workers": 2, "launcher": "torchrun"}, **options).model_dump()
    script = f"from sidmill.commands.train import train_recipe; train_recipe('toy:Line', 'out', {values!r})"
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--no-python"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    subprocess.run(
        [*isolated, *torchrun, *loopback, sys.executable, "-c", script], cwd=tmp_path, env=ENVIRONMENT, check=True
    )

    alone = train(Line, params(**options), tmp_path)
    torch.testing.assert_close(read_tensors(tmp_path / "out/last.safetensors"), alone.last.weights())
    metrics = json.loads((tmp_path / "out/metrics.json").read_text())["last"]["metrics"]
    assert metrics == pytest.approx({"loss": alone.last.metrics["loss"], "items": 49}, rel=1e-4)


def test_the_torchrun_launcher_says_how_to_start_it(tmp_path):
    with pytest.raises(InputError, match="torchrun --standalone --nproc-per-node 2"):
        train(Line, noisy(launcher="torchrun"), tmp_path)


@pytest.mark.parametrize(
    ("runtime", "stop"),
    [
        ({"loader_workers": 2}, lambda pid: os.killpg(pid, signal.SIGTERM)),
        ({"workers": 2, "loader_workers": 1}, lambda pid: os.kill(pid, signal.SIGKILL)),
    ],
    ids=["SIGTERM to the whole job", "SIGKILL to the launcher"],
)
def test_a_stopped_job_saves_and_leaves_no_process(runtime, stop, forkserver, tmp_path):
    script = f"""
import functools, os, pathlib, toy
from sidmill.engine import train
os.setsid()
os.chdir({str(tmp_path)!r})
chosen = toy.params({{"every_steps": None}}, {runtime}, epochs=10**6, eval_every_epochs=10**6)
train(functools.partial(toy.Endless, marker=pathlib.Path("started")), chosen, ".")
"""
    job = forkserver.Process(target=exec, args=(script, {}))
    job.start()
    while job.is_alive() and not (tmp_path / "started").exists():
        time.sleep(0.1)
    family = [psutil.Process(job.pid), *psutil.Process(job.pid).children(recursive=True)]
    stop(job.pid)
    try:
        for _ in range(600):
            if not any(map(is_alive, family)):
                break
            time.sleep(0.1)
        assert len(family) >= 3 and not any(map(is_alive, family))
    finally:
        for process in filter(is_alive, family):
            process.kill()
        job.join()
    (saved,) = tmp_path.glob("*/checkpoints/step-*")
    assert int(saved.name[5:]) >= 7


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
