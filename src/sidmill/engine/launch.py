"""`train`: find the run, lock it, and hand it to the launcher that the params name."""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from sidmill.engine import checkpoint
from sidmill.engine.continuing import start_from_shorter_run
from sidmill.engine.launchers.processes import join_torchrun, run_locally
from sidmill.engine.recipe import Recipe
from sidmill.engine.run import Description, Result, Run, Undescribed, lock_run
from sidmill.engine.stopping import GRACE_SECONDS
from sidmill.engine.tracker import Tracker, running_trackers
from sidmill.engine.worker import Job, explain_full_disk, run_worker
from sidmill.errors import InputError
from sidmill.hardware import choose_device
from sidmill.params.run import RunParams, RuntimeParams

log = logging.getLogger("sidmill")


def train(
    build: Callable[..., Recipe],
    params: RunParams,
    work: str | Path,
    *,
    identity: Mapping[str, Any] | None = None,
    trackers: Sequence[Tracker] = (),
) -> Result:
    """Train a recipe to the end, resuming if an earlier attempt was interrupted, and return its `Result`.

    `build(params)` makes the recipe: a `Recipe` subclass, or `functools.partial(MyRecipe, vectors=path)`. It is called
    in each worker once the generators are seeded, so with several workers it must be picklable. `identity` is any JSON
    that stands for the data and the code, such as their hashes. The run lives in `<work>/<fingerprint>/`; if it has
    finished already, nothing is built or trained, and the trackers only catch up.
    """
    _check_launcher(params.runtime)
    job = Job(build, Run.of(build, params, Path(work), identity or {}), tuple(trackers))
    if params.runtime.launcher == "torchrun":
        return join_torchrun(job, _train_locked)
    return _train_locked(job, lambda: _launch(job))


def _train_locked(job: Job, launch: Callable[[], None]) -> Result:
    """Lock the run from start to end, and call `launch` unless it has finished already."""
    run = job.run
    # `is_live` takes the lock for a moment, so wait a second for it.
    with explain_full_disk(run), lock_run(run.folder, "owner", 1):
        with lock_run(run.folder, "writer", GRACE_SECONDS):
            checkpoints = checkpoint.recover(run.checkpoints)
            if not checkpoints and (source := run.params.train.continue_from):
                start_from_shorter_run(run, Path(source).expanduser())
            run.stop_request.unlink(missing_ok=True)
        done = False
        with suppress(Undescribed):  # a worker then writes the description again
            done = bool(checkpoints and checkpoints[-1].final and Description.read(run.folder))
        if not done:
            launch()
            checkpoints = checkpoint.recover(run.checkpoints)
        watch = Description.read(run.folder).watch
        result = run.result(run.apply_retention(checkpoints, watch))
        if done:
            run.describe(watch)
            with running_trackers(job.trackers, run, result.history):
                log.info("Run %s has finished already.", run.fingerprint)
    for name in [name for name in watch if name not in result.best]:
        log.warning('There is no "%s": no kept evaluation has a finite "%s".', name, watch[name].metric)
    if result.stopped_early:
        log.info(
            "Stopped early at step %d: %s evaluations brought no gain.", result.last.step, run.params.train.patience
        )
    return result


def _launch(job: Job) -> None:
    runtime = job.run.params.runtime
    if runtime.launcher == "ray":
        from sidmill.engine.launchers.ray import run_on_ray

        run_on_ray(job)
    elif runtime.workers > 1:
        run_locally(job)
    else:
        run_worker(job, choose_device(job.run.params))


def _check_launcher(runtime: RuntimeParams) -> None:
    started = int(os.environ["WORLD_SIZE"]) if "TORCHELASTIC_RUN_ID" in os.environ else 0
    if runtime.launcher == "torchrun" and not started:
        raise InputError(
            f"runtime.launcher: put `torchrun --standalone --nproc-per-node {runtime.workers} --no-python` before "
            'this command, or set the launcher to "local" and sidmill starts the workers itself.'
        )
    if (started > 1 or runtime.launcher == "torchrun") and (runtime.launcher, runtime.workers) != ("torchrun", started):
        raise InputError(
            f"torchrun started {started} workers. Set runtime.launcher=torchrun and runtime.workers={started}."
        )
