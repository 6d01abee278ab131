"""The same loop under Ray Train, which replaces dead workers. They resume from the run's folder."""

import json
import logging
import tempfile
import uuid
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from sidmill.engine.launchers.processes import send_status_lines
from sidmill.engine.launchers.ray_cluster import cluster, uses_gpus
from sidmill.engine.stopping import Interrupted, on_stop_signal
from sidmill.engine.update import Diverged
from sidmill.engine.worker import Job, backend_for, work
from sidmill.errors import InputError, SidmillError
from sidmill.hardware import choose_device
from sidmill.storage import write_json

log = logging.getLogger("sidmill")

_ERRORS = {kind.__name__: kind for kind in (Diverged, InputError, Interrupted)}

# Files by which the workers report to the launcher, in a folder that lasts for one launch.
_VERDICT = "verdict.json"  # a failure that a new worker would only meet again
_STATUS = "status.log"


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
            _relay_status_lines(storage / _STATUS, fitting)
        run.stop_request.unlink(missing_ok=True)
        if (storage / _VERDICT).exists():
            kind, message = json.loads((storage / _VERDICT).read_bytes())
            raise _ERRORS.get(kind, SidmillError)(message)
        try:
            fitting.result()
        except TrainingFailedError as error:
            raise SidmillError(f"Ray gave up after {runtime.max_failures} restarts. {error}") from None


def _relay_status_lines(path: Path, fitting: Future) -> None:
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
        _serve,
        train_loop_config={"job": job, "storage": storage, "level": log.getEffectiveLevel()},
        torch_config=OwnGroup(),
        scaling_config=ScalingConfig(num_workers=runtime.workers, use_gpu=use_gpu),
        run_config=RunConfig(job.run.fingerprint, str(storage), failure_config=FailureConfig(runtime.max_failures)),
    )


def _serve(config: dict[str, Any]) -> None:
    from ray.train.torch import get_device

    job, storage = config["job"], config["storage"]
    if not storage.is_dir():
        raise RuntimeError(f"This worker cannot see {job.run.folder}. Put the work folder on shared storage.")
    verdict, handler = storage / _VERDICT, logging.FileHandler(storage / _STATUS, encoding="utf-8")
    handler.setFormatter(logging.Formatter("%(levelno)d %(message)s"))
    send_status_lines(handler, config["level"])
    try:
        device = choose_device(job.run.params, get_device().index or 0)
        _form_group(device, storage)
        work(job, device)
    except SidmillError as error:
        write_json(verdict, [type(error).__name__, str(error)])
    except Exception:
        if not verdict.exists():  # otherwise this is only the broken connection to the worker that gave it
            raise
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()


def _form_group(device: torch.device, storage: Path) -> None:
    import ray.train
    from ray.train.collective import broadcast_from_rank_zero

    context = ray.train.get_context()
    meeting = storage / broadcast_from_rank_zero(f"group-{uuid.uuid4().hex}")  # a new one after each restart
    rank, count = context.get_world_rank(), context.get_world_size()
    dist.init_process_group(backend_for(device), meeting.as_uri(), rank=rank, world_size=count)
