"""One step: forward and backward over its batches, the guard against non-finite values, and the update."""

import math
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import cache, reduce

import torch
from torch import Tensor

from sidmill.engine import ranks
from sidmill.engine.data import Part, to_device
from sidmill.engine.recipe import Progress
from sidmill.engine.state import State
from sidmill.errors import InputError
from sidmill.hardware import autocast
from sidmill.params.run import TrainParams


class Diverged(InputError):
    """A loss or gradient is not finite. The same params would only meet it again."""


def runs_ahead(state: State, device: torch.device) -> bool:
    """Whether steps can be queued with no wait for the device. A fused optimizer can be told there to do nothing."""
    stoppable = state.optimizer is None or bool(state.optimizer.defaults.get("fused"))
    return device.type == "cuda" and stoppable and ranks.world_size() == 1 and not state.scaler.is_enabled()


def update(
    state: State,
    parts: list[Part],
    progress: Progress,
    train: TrainParams,
    rate: float,
    device: torch.device,
    halted: Tensor | None = None,
) -> Callable[[], dict[str, float]]:
    """Take a step over `parts` at `rate` times the base rates. The result gives each loss's mean over their items.

    With the flag `halted`, nothing is read from the device until the result is called, and only that raises `Diverged`.
    Until then the flag keeps this step and all later ones from the weights.
    """
    for parameter in state.trainable:
        parameter.grad = None
    losses = _accumulate(state, parts, progress, train, device)
    names, figures = list(losses), list(losses.values())
    if ranks.world_size() > 1:
        figures = list(ranks.sum_over_ranks(torch.stack(figures)))
        ranks.sum_gradients(state.trainable)
    moving = [parameter for parameter in state.trainable if parameter.grad is not None]
    gradients = [parameter.grad for parameter in moving if parameter.grad is not None]
    if state.optimizer and gradients:
        state.scaler.unscale_(state.optimizer)
        figures += torch._foreach_norm(gradients)
    stacked = torch.stack(figures)

    @cache
    def read() -> tuple[dict[str, float], float]:
        values = stacked.tolist()
        means, norms = dict(zip(names, values, strict=False)), values[len(names) :]
        if faults := [name for name, value in means.items() if not math.isfinite(value)]:
            term = next((name for name in faults if name != "loss"), "loss")  # a term says more than the total
            raise _diverged(f'loss "{term}" is {means[term]}', progress, train)
        # Under fp16, an overflow is how the scaler finds its scale: it skips the update and halves the scale.
        if not all(map(math.isfinite, norms)) and state.scaler.get_scale() <= 1:
            culprit = next(each for each, norm in zip(moving, norms, strict=True) if not math.isfinite(norm))
            name = next(name for name, each in state.recipe.named_parameters() if each is culprit)
            raise _diverged(f'the gradient of "{name}" is not finite', progress, train)
        return means, math.hypot(*norms)

    if halted is None:
        norm = read()[1]
        if gradients and train.clip and norm > train.clip:
            torch._foreach_mul_(gradients, train.clip / norm)
    else:
        halted.masked_fill_(~stacked.isfinite().all(), 1)
        if gradients and train.clip:
            torch._foreach_mul_(gradients, (train.clip / stacked[len(names) :].norm()).clamp(max=1))
        if state.optimizer:
            state.optimizer.found_inf = halted  # type: ignore[attr-defined]  # as torch's GradScaler sets it
    if state.optimizer and gradients:
        for group in state.optimizer.param_groups:
            group["lr"] = group["base_lr"] * rate
        state.scaler.step(state.optimizer)
        state.scaler.update()
    return lambda: read()[0]


def _accumulate(
    state: State, parts: list[Part], progress: Progress, train: TrainParams, device: torch.device
) -> dict[str, Tensor]:
    """Forward and backward. Each batch counts by its share of the step's items, so short ones are weighted rightly."""
    items = sum(count for count, _, _ in parts)
    scale = state.scaler.scale(torch.ones((), device=device)) if state.scaler.is_enabled() else None
    sums: dict[str, Tensor] = {}
    for _, mine, batch in parts:
        share = mine / items
        whole = share == 1 and scale is None  # the usual case, which is spared the multiplications
        scaled = progress if whole else replace(progress, loss_scale=share if scale is None else share * scale)
        with nullcontext() if train.precision == "fp32" else autocast(train.precision, device):
            losses = _checked(state.recipe.step(to_device(batch, device), scaled), state)
        if losses["loss"].requires_grad:
            (losses["loss"] if whole else losses["loss"] * scaled.loss_scale).backward()
        for name, loss in losses.items():
            value = loss.detach().to(device, torch.float32)
            sums[name] = value if whole else sums.get(name, 0) + share * value
    return sums


def _checked(losses: object, state: State) -> Mapping[str, Tensor]:
    """`losses`, with their sum as "loss" unless one has that name."""
    where = type(state.recipe).__name__
    if not isinstance(losses, Mapping) or not losses:
        raise InputError(f'{where}.step must return named losses, such as {{"loss": loss}}.')
    for name, loss in losses.items():
        if not isinstance(loss, Tensor) or loss.ndim:
            raise InputError(f'{where}.step: "{name}" must be a scalar tensor. Take its mean over the batch.')
    return losses if "loss" in losses else {"loss": reduce(torch.add, losses.values()), **losses}


def _diverged(what: str, progress: Progress, train: TrainParams) -> Diverged:
    return Diverged(
        f"Training stopped at step {progress.step + 1} (epoch {progress.epoch + 1}): {what}. That step was not applied "
        f"or saved. Lower train.lr (now {train.lr:g}), and check the data for NaN or huge values."
    )
