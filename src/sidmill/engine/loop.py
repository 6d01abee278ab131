"""The training loop. It is the same on one process, under torchrun and on Ray."""

import math
from collections.abc import Callable, Iterable, Mapping

import torch

from sidmill.engine import ranks
from sidmill.engine.data import MicroBatch
from sidmill.engine.recipe import Progress
from sidmill.engine.recorder import Recorder
from sidmill.engine.rng import Stream, reseed
from sidmill.engine.state import State
from sidmill.engine.stopping import Interrupted
from sidmill.engine.update import can_defer_sync, rate_factor, update
from sidmill.errors import InputError
from sidmill.params.run import RunParams


def loop(
    state: State,
    steps: Iterable[list[MicroBatch]],
    recorder: Recorder,
    device: torch.device,
    must_stop: Callable[[], bool],
) -> None:
    """Train from `state.step` to the end. A checkpoint always falls between two iterations."""
    recipe, plan, params = state.recipe, recorder.plan, recorder.run.params
    train, rank, world = params.train, ranks.rank(), ranks.world_size()
    saved_names = set(recipe.state_dict())
    found_inf = torch.zeros((), device=device) if can_defer_sync(state, device) else None

    for micro_batches in steps:
        # Ranks must act together, so they first agree on whether to stop and on which batches are empty.
        stop, *empty = ranks.on_any_rank([must_stop(), *(batch.content is None for batch in micro_batches)])
        if stop or recorder.save_is_overdue():
            recorder.save({}, spare=True)
        if stop:
            raise Interrupted(
                f"Stopped and saved at step {state.step} of {plan.steps}. Run the same command to resume."
            )

        epoch, position = divmod(state.step, plan.steps_per_epoch)
        progress = Progress(epoch, state.step, plan.epochs, plan.steps)
        if position == 0:
            reseed(params.seed, Stream.EPOCH, epoch, device.type)
            with torch.no_grad():
                recipe.start_epoch(progress)
            ranks.broadcast_tensors(recipe.state_dict().values())

        reseed(params.seed, Stream.STEP, state.step * world + rank, device.type)
        rate = rate_factor(state.step, train, plan)
        kept = [batch for batch, skipped in zip(micro_batches, empty, strict=True) if not skipped]
        read_losses = update(state, kept, progress, train, rate, device, found_inf) if kept else None
        if world > 1:
            ranks.broadcast_tensors(buffer for name, buffer in recipe.named_buffers() if name in saved_names)
        state.step += 1
        if state.ema:
            state.ema.update(state.step)
        recorder.count_step(read_losses, sum(batch.size for batch in kept))

        final = state.step == plan.steps
        ends_epoch = final or position + 1 == plan.steps_per_epoch
        if train.eval_every_steps:
            on_schedule = _due(state.step, train.eval_every_steps)
        else:
            on_schedule = position + 1 == plan.steps_per_epoch and _due(epoch + 1, train.eval_every_epochs)
        evaluates = final or on_schedule
        logs = ends_epoch or evaluates or _due(state.step, train.log_every_steps)
        if logs:
            recorder.record_losses(rate)

        metrics = _evaluate(state, recorder, device) if evaluates else {}
        among_best = on_schedule and _rank_evaluation(state, metrics, params)
        final = final or state.stopped_early
        if logs:
            recorder.log_status(metrics, ends_epoch, final)
        periodic = _due(state.step, params.checkpoint.every_steps)
        if final or among_best or periodic or (ends_epoch and _due(epoch + 1, params.checkpoint.every_epochs)):
            recorder.save(metrics, final=final, off_schedule=evaluates and not on_schedule)
        if final:
            return


def _due(count: int, every: int | None) -> bool:
    return every is not None and count % every == 0


def _evaluate(state: State, recorder: Recorder, device: torch.device) -> dict[str, float]:
    """Run and record the recipe's evaluation. Returns rank 0's finite metrics."""
    recipe, plan = state.recipe, recorder.plan
    progress = Progress(recorder.epoch, state.step, plan.epochs, plan.steps)
    modes = [(module, module.training) for module in recipe.modules()]  # a recipe may keep a module in eval mode
    reseed(recorder.run.params.seed, Stream.EVALUATE, 0, device.type)  # the same draws each time, so figures compare
    recipe.eval()
    with torch.no_grad(), state.evaluated_weights():
        found = recipe.evaluate(progress)
        try:
            metrics = {name: float(value) for name, value in found.items()}
        except (AttributeError, TypeError, ValueError, RuntimeError):
            raise InputError(f'{type(recipe).__name__}.evaluate must return named numbers: {{"loss": 0.5}}.') from None
        if recorder.is_rank_zero:
            for name, image in recipe.pictures(progress).items():
                recorder.picture(name, image)
    for module, training in modes:
        module.training = training
    metrics = ranks.broadcast({name: value for name, value in metrics.items() if math.isfinite(value)})
    recorder.record("eval", metrics)
    return metrics


def _rank_evaluation(state: State, metrics: Mapping[str, float], params: RunParams) -> bool:
    """Update the best metrics and the early-stop counter. Returns whether this step is among the `keep_best`."""
    among_best, improved = False, []
    for name, watch in state.recipe.watch.items():
        if (cost := watch.cost(metrics)) is not None:
            lowest = state.best_costs.get(name, [])
            improved.append(not lowest or cost < lowest[0])
            among_best |= sum(other < cost for other in lowest) < params.checkpoint.keep_best
            state.best_costs[name] = sorted([*lowest, cost])[: params.checkpoint.keep_best]
    if improved:
        state.stale_evaluations = 0 if any(improved) else state.stale_evaluations + 1
    state.stopped_early = params.train.patience is not None and state.stale_evaluations >= params.train.patience
    return among_best
