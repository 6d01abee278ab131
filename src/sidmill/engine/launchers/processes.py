"""Several workers without Ray: started here on this machine, or already started by torchrun."""

import logging
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from pathlib import Path

import torch
import torch.distributed as dist

from sidmill.engine import ranks
from sidmill.engine.run import Result
from sidmill.engine.stopping import GRACE_SECONDS, Interrupted, on_stop_signal, stop_with_parent
from sidmill.engine.worker import Job, backend_for, run_worker
from sidmill.errors import InputError, SidmillError
from sidmill.hardware import choose_device
from sidmill.storage import atomic

log = logging.getLogger("sidmill")

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


def join_torchrun(job: Job, train_locked: Callable[[Job, Callable[[], None]], Result]) -> Result:
    """Be one of torchrun's workers. Rank 0 owns the run, and tells the others whether to train and how it ended."""
    device = choose_device(job.run.params)
    starts_group = not dist.is_initialized()
    if starts_group:
        dist.init_process_group(backend_for(device))

    def launch() -> None:
        ranks.broadcast(None)
        run_worker(job, device)

    try:
        if ranks.rank() == 0:
            return ranks.broadcast(train_locked(job, launch))
        while (result := ranks.broadcast(None)) is None:
            run_worker(job, device)
        return result
    finally:
        if starts_group:
            dist.destroy_process_group()


def run_locally(job: Job) -> None:
    """Start the workers, pass on a request to stop, and raise what the first to fail raised."""
    count = job.run.params.runtime.workers
    try:
        pickled = pickle.dumps(job)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise InputError(
            f"runtime.workers: the recipe cannot be sent to them ({error}). Define it in a module."
        ) from None
    threads, level = max(1, torch.get_num_threads() // count), log.getEffectiveLevel()
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory(prefix="sidmill-") as name:
        scratch = Path(name)
        (scratch / "job").write_bytes(pickled)
        workers: list[BaseProcess] = [
            context.Process(target=_worker_main, args=(scratch, rank, threads, level)) for rank in range(count)
        ]
        stop_requested = threading.Event()

        def forward_signal() -> None:
            stop_requested.set()
            for worker in workers:
                if worker.pid:
                    worker.terminate()

        try:
            with on_stop_signal(forward_signal):
                for worker in workers:
                    worker.start()
                first = _wait_for_workers(list(workers))
        finally:
            for worker in workers:
                if worker.is_alive():
                    worker.kill()
                    worker.join()
        if first is None:
            return
        reports = sorted(scratch.glob("error-*"), key=lambda path: path.stat().st_mtime_ns)
        errors = [pickle.loads(path.read_bytes()) for path in reports]
    # One worker's failure breaks the others' connections, so prefer an error with a message of sidmill's.
    if explained := [error for error in errors if isinstance(error, SidmillError)]:
        raise explained[0]
    if stop_requested.is_set():
        raise Interrupted("Stopped before training began. Run the same command to resume.")
    if errors and first.exitcode == 1:
        raise errors[0]
    raise SidmillError(
        f"Worker {workers.index(first)} died (exit code {first.exitcode}). Run the same command to resume."
    )


def _wait_for_workers(running: list[BaseProcess]) -> BaseProcess | None:
    """Wait for all to end, and return the first that failed. After a failure, the rest get SIGTERM and time to save."""
    failed = None
    while running and (ready := wait([worker.sentinel for worker in running], GRACE_SECONDS if failed else None)):
        for worker in [worker for worker in running if worker.sentinel in ready]:
            worker.join()
            running.remove(worker)
            if worker.exitcode and not failed:
                failed = worker
                for other in running:
                    other.terminate()
    return failed


def redirect_log(handler: logging.Handler, level: int) -> None:
    """In a worker process, log through `handler` alone, at the launcher's level."""
    log.handlers, log.propagate = [handler], False
    log.setLevel(level)


def _worker_main(scratch: Path, rank: int, threads: int, level: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the launcher passes Ctrl-C on as SIGTERM
    stop_with_parent()
    if (launcher := multiprocessing.parent_process()) and not launcher.is_alive():  # it died as this process started
        return
    os.environ.update(GLOO_SOCKET_IFNAME=LOOPBACK, NCCL_SOCKET_IFNAME=LOOPBACK)
    torch.set_num_threads(threads)
    redirect_log(logging.StreamHandler(), level)
    try:
        job = pickle.loads((scratch / "job").read_bytes())
        device = choose_device(job.run.params, rank)
        count = job.run.params.runtime.workers
        dist.init_process_group(backend_for(device), (scratch / "group").as_uri(), rank=rank, world_size=count)
        run_worker(job, device)
        dist.barrier()
        dist.destroy_process_group()
    except Exception as error:
        report = error if isinstance(error, SidmillError) else RuntimeError(f"worker {rank}: {traceback.format_exc()}")
        with atomic(scratch / f"error-{rank}") as draft:
            draft.write_bytes(pickle.dumps(report))
        sys.exit(1)
