"""One process's part in a run: build the recipe, restore or initialise its state, and enter the loop."""

import errno
import logging
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from sidmill.engine import checkpoint, ranks
from sidmill.engine.checkpoint import Checkpoint
from sidmill.engine.classes import replace_modules
from sidmill.engine.data import Plan, batches
from sidmill.engine.initial_weights import initial_weights
from sidmill.engine.loop import loop
from sidmill.engine.recipe import Recipe
from sidmill.engine.recorder import Recorder
from sidmill.engine.retention import Watch
from sidmill.engine.rng import Stream, preserved, reseed
from sidmill.engine.run import Run, lock_run, pictures_in
from sidmill.engine.state import Ema, State
from sidmill.engine.stopping import GRACE_SECONDS, on_stop_signal
from sidmill.engine.tracker import Tracker, running_trackers
from sidmill.engine.update import build_optimizer
from sidmill.errors import InputError, SidmillError
from sidmill.hardware import repeatable
from sidmill.params.run import RunParams

log = logging.getLogger("sidmill")


@dataclass(frozen=True)
class Job:
    """All that a launcher hands to each worker."""

    build: Callable[..., Recipe]
    run: Run
    trackers: Sequence[Tracker]


def backend_for(device: torch.device) -> str:
    """Flags are exchanged on the CPU even when gradients are not, so that they cost no wait for the GPU."""
    return "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"


@contextmanager
def explain_full_disk(run: Run) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise SidmillError(
            f"{run.folder}: cannot write ({error.strerror}). Earlier checkpoints are intact. "
            "Free some space and run the same command to resume."
        ) from None


def run_worker(job: Job, device: torch.device) -> None:
    """Take the run from its newest intact checkpoint to its end. Every rank calls this, once they form a group."""
    run, is_rank_zero = job.run, ranks.rank() == 0
    with explain_full_disk(run), preserved(), repeatable(device), torch.enable_grad(), ExitStack() as stack:
        if is_rank_zero:
            stack.enter_context(lock_run(run.folder, "writer", GRACE_SECONDS))
        checkpoints = ranks.broadcast(checkpoint.recover(run.checkpoints) if is_rank_zero else [])
        newest = checkpoints[-1] if checkpoints else None
        state = _state_at(newest, job, device)
        data = state.recipe.data()
        plan = Plan.of(len(data), run.params.train)
        if is_rank_zero:
            run.describe(state.recipe.watch)
            for _, step, path in pictures_in(run.folder):
                if step > state.step:
                    path.unlink()
            if newest:
                log.info("Resuming run %s at step %d of %d.", run.fingerprint, state.step, plan.steps)

        signalled, launched = threading.Event(), is_rank_zero and run.params.runtime.launcher == "ray"
        trackers = job.trackers if is_rank_zero else ()
        stack.enter_context(on_stop_signal(signalled.set))
        stack.enter_context(running_trackers(trackers, run, state.history))
        if newest and newest.final:  # a worker died between the last save and its exit
            return
        recorder = Recorder(run, state, plan, checkpoints, trackers)
        stack.enter_context(recorder.bar)
        steps = stack.enter_context(closing(batches(data, run.params, plan, state.step, device)))
        loop(state, steps, recorder, device, lambda: signalled.is_set() or (launched and run.stop_request.exists()))


def _state_at(newest: Checkpoint | None, job: Job, device: torch.device) -> State:
    params = job.run.params
    reseed(params.seed, Stream.BUILD, 0, device.type)
    recipe = job.build(params)
    _check(recipe, job.run)
    replace_modules(recipe, params.train.module_class)
    recipe.to(device)
    if newest is None:
        _initialize(recipe, params, device)
    optimizer = build_optimizer(recipe, params.train, device)
    scaler = torch.amp.GradScaler(device.type, enabled=params.train.precision == "fp16")
    state = State(recipe, optimizer, scaler, Ema(recipe, params.train.ema) if params.train.ema else None)
    if newest:
        try:
            state.restore(newest)
        except RuntimeError as error:
            detail = " ".join(str(error).split())[:300]
            raise InputError(
                f"{newest.folder} does not fit {job.run.recipe}: {detail} If the recipe has changed, delete the run."
            ) from None
    return state


def _check(recipe: Recipe, run: Run) -> None:
    if not isinstance(recipe, Recipe):
        raise InputError(f"{run.recipe} must give a sidmill.engine.Recipe, not a {type(recipe).__name__}.")
    if not isinstance(recipe.watch, Mapping) or not all(isinstance(each, Watch) for each in recipe.watch.values()):
        raise InputError(f'{run.recipe}.watch must be a dict such as {{"best-loss": Watch("loss")}}.')
    if run.params.train.patience and not recipe.watch:
        raise InputError(f"train.patience: {run.recipe} watches no metric, so it cannot stop early.")
    for name, value in recipe.state_dict().items():
        if not isinstance(value, Tensor):
            raise InputError(f'{run.recipe}: "{name}" is not a tensor, so it cannot be saved. Keep it in a buffer.')


@torch.no_grad()
def _initialize(recipe: Recipe, params: RunParams, device: torch.device) -> None:
    # Given weights go in before `initialize`, which may read them, and again after it, since they must win.
    given = initial_weights(recipe, params.train)
    recipe.load_state_dict(given, strict=False)
    if not given or len(given) < len(recipe.state_dict()):
        reseed(params.seed, Stream.INITIALIZE, 0, device.type)
        recipe.initialize()
        recipe.load_state_dict(given, strict=False)
    ranks.broadcast_tensors(recipe.state_dict().values())
