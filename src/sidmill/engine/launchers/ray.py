"""A connection to Ray, and the same loop under Ray Train.

A local cluster listens on loopback alone, and makes no network requests. Ray Train replaces dead workers, which resume
from the run's folder.
"""

import json
import logging
import os
import socket
import sys
import tempfile
import uuid
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist

from sidmill.engine.launchers.processes import LOOPBACK, redirect_log
from sidmill.engine.stopping import Interrupted, on_stop_signal
from sidmill.engine.update import Diverged
from sidmill.engine.worker import Job, backend_for, run_worker
from sidmill.errors import InputError, SidmillError
from sidmill.hardware import choose_device
from sidmill.params.run import RuntimeParams
from sidmill.storage import write_json

log = logging.getLogger("sidmill")

_QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_TRAIN_V2_ENABLED": "1"}
_LOCAL = {
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # one more process to start, and no node here is ever drained
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system: without it, Ray swaps 127.0.0.1 for a public address
    "GLOO_SOCKET_IFNAME": LOOPBACK,
    "NCCL_SOCKET_IFNAME": LOOPBACK,
}


@contextmanager
def cluster(runtime: RuntimeParams) -> Iterator[None]:
    """Be connected to Ray: the caller's connection if there is one, the given address, or a new local cluster."""
    if find_spec("ray") is None:
        raise InputError('runtime.launcher: Ray is not installed. Run `pip install "sidmill[ray]"`.')
    local = {**_LOCAL, "PYTHONPATH": os.pathsep.join(sys.path)}  # local workers import what we can
    with patch.dict(os.environ, _QUIET if runtime.ray_address else _QUIET | local):
        import ray

        if ray.is_initialized():
            yield
            return
        try:
            if runtime.ray_address:
                _connect(runtime.ray_address)
            else:
                _start_local(runtime.workers)
            yield
        finally:
            ray.shutdown()


def _connect(address: str) -> None:
    import ray

    try:
        host, _, port = address.rpartition(":")
        if port.isdigit() and "://" not in host:  # Ray itself keeps trying for minutes
            socket.create_connection((host.strip("[]"), int(port)), timeout=5).close()
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (OSError, ValueError) as error:
        raise SidmillError(f"runtime.ray_address: no Ray cluster at {address} ({error}).") from None


def _start_local(workers: int) -> None:
    import ray

    # Even with the dashboard and usage statistics off, Ray starts an API server whose one remaining job is to ask the
    # cloud providers' metadata addresses where it is running. There is no option for that, so it is not started.
    with (
        patch("ray._private.node.Node.start_api_server"),
        patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
    ):
        ray.init(
            "local",
            num_cpus=workers,
            resources={"TPU": 0},  # looking for TPUs may also ask a metadata address
            object_store_memory=100 * 2**20,  # data and checkpoints go through the file system
            include_dashboard=False,
            logging_level=logging.ERROR,
            log_to_driver=False,
            _node_ip_address="127.0.0.1",
        )


def uses_gpus(runtime: RuntimeParams) -> bool:
    """Whether each worker gets a GPU of the connected cluster."""
    import ray

    resources = ray.cluster_resources()
    use_gpu = runtime.device == "cuda" or (runtime.device == "auto" and resources.get("GPU", 0) > 0)
    if not runtime.ray_address and use_gpu and resources.get("GPU", 0) < runtime.workers:
        raise InputError(f"runtime.workers: each needs its own GPU, and Ray finds {resources.get('GPU', 0):g}.")
    return use_gpu


_ERRORS = {kind.__name__: kind for kind in (Diverged, InputError, Interrupted)}

# Files by which the workers report to the launcher, in a folder that lasts for one launch.
_ERROR = "error_file.json"  # a failure that restarting the workers would not cure
_LOG = "status.log"


def run_on_ray(job: Job) -> None:
    run, runtime = job.run, job.run.params.runtime
    run.folder.mkdir(parents=True, exist_ok=True)
    with cluster(runtime), tempfile.TemporaryDirectory(prefix=".ray-", dir=run.folder) as name:
        from ray.train import TrainingFailedError

        storage = Path(name)
        trainer = _trainer(job, storage)
        # In a thread, so that Ray leaves Ctrl-C to us: its own handler would end the workers without saving.
        with ThreadPoolExecutor(1) as pool, on_stop_signal(run.stop_request.touch):
            fitting = pool.submit(trainer.fit)
            _relay_log(storage / _LOG, fitting)
        run.stop_request.unlink(missing_ok=True)
        if (storage / _ERROR).exists():
            kind, message = json.loads((storage / _ERROR).read_bytes())
            raise _ERRORS.get(kind, SidmillError)(message)
        try:
            fitting.result()
        except TrainingFailedError as error:
            raise SidmillError(f"Ray gave up after {runtime.max_failures} restarts. {error}") from None


def _relay_log(path: Path, fitting: Future) -> None:
    path.touch()
    with path.open(encoding="utf-8", errors="replace") as file:
        while True:
            over = wait([fitting], timeout=0.5).done
            for line in file.readlines():
                level, _, message = line.rstrip().partition(" ")
                log.log(*((int(level), message) if level.isdigit() else (logging.INFO, line.rstrip())))
            if over:
                return


def _trainer(job: Job, storage: Path) -> Any:
    from ray.train import FailureConfig, RunConfig, ScalingConfig
    from ray.train.backend import Backend
    from ray.train.torch import TorchConfig, TorchTrainer

    class OwnGroup(TorchConfig):
        """Ray's rendezvous listens on every interface, so the workers meet through a file instead."""

        @property
        def backend_cls(self) -> type[Backend]:
            return type("OwnGroupBackend", (Backend,), {"share_cuda_visible_devices": True})

    runtime = job.run.params.runtime
    use_gpu = uses_gpus(runtime)
    return TorchTrainer(
        _worker_main,
        train_loop_config={"job": job, "storage": storage, "level": log.getEffectiveLevel()},
        torch_config=OwnGroup(),
        scaling_config=ScalingConfig(num_workers=runtime.workers, use_gpu=use_gpu),
        run_config=RunConfig(job.run.fingerprint, str(storage), failure_config=FailureConfig(runtime.max_failures)),
    )


def _worker_main(config: dict[str, Any]) -> None:
    from ray.train.torch import get_device

    job, storage = config["job"], config["storage"]
    if not storage.is_dir():
        raise RuntimeError(f"This worker cannot see {job.run.folder}. Put the work folder on shared storage.")
    error_file, handler = storage / _ERROR, logging.FileHandler(storage / _LOG, encoding="utf-8")
    handler.setFormatter(logging.Formatter("%(levelno)d %(message)s"))
    redirect_log(handler, config["level"])
    try:
        device = choose_device(job.run.params, get_device().index or 0)
        _form_group(device, storage)
        run_worker(job, device)
    except SidmillError as error:
        write_json(error_file, [type(error).__name__, str(error)])
    except Exception:
        if not error_file.exists():  # otherwise this is only the broken connection to the worker that wrote it
            raise
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()


def _form_group(device: torch.device, storage: Path) -> None:
    import ray.train
    from ray.train.collective import broadcast_from_rank_zero

    context = ray.train.get_context()
    rendezvous = storage / broadcast_from_rank_zero(f"group-{uuid.uuid4().hex}")  # a new one after each restart
    rank, count = context.get_world_rank(), context.get_world_size()
    dist.init_process_group(backend_for(device), rendezvous.as_uri(), rank=rank, world_size=count)
