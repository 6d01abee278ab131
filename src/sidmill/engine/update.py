"""The optimizer, its learning rate, and one step: forward, backward, the check for NaN, and the update."""

import math
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import cache, reduce
from typing import Any

import torch
from torch import Tensor, nn

from sidmill.engine import ranks
from sidmill.engine.data import MicroBatch, Plan, to_device
from sidmill.engine.recipe import Progress
from sidmill.engine.state import State
from sidmill.errors import InputError
from sidmill.hardware import autocast
from sidmill.params.run import TrainParams


def build_optimizer(recipe: nn.Module, train: TrainParams, device: torch.device) -> torch.optim.Optimizer | None:
    """One group of parameters per rate, with that rate as "base_lr". None if there is nothing to optimise."""
    trainable = {name: parameter for name, parameter in recipe.named_parameters() if parameter.requires_grad}
    for module in train.module_lr:
        if not any(f"{name}.".startswith(f"{module}.") for name in trainable):
            known = ", ".join(dict.fromkeys(name.split(".")[0] for name in trainable)) or "none"
            raise InputError(f'train.module_lr: the recipe has no trainable "{module}". It has {known}.')
    by_rate: dict[float, list[nn.Parameter]] = {}
    for name, parameter in trainable.items():
        owners = [module for module in train.module_lr if f"{name}.".startswith(f"{module}.")]
        by_rate.setdefault(train.module_lr[max(owners, key=len)] if owners else train.lr, []).append(parameter)
    if not by_rate:
        return None

    groups: list[dict[str, Any]] = [{"params": group, "lr": rate, "base_lr": rate} for rate, group in by_rate.items()]
    decay, fused = train.weight_decay, all(parameter.is_floating_point() for parameter in trainable.values())
    match train.optimizer:
        case "adam" | "adamw":
            kind = torch.optim.Adam if train.optimizer == "adam" else torch.optim.AdamW
            return kind(groups, betas=train.betas, weight_decay=decay, fused=fused)
        case "sgd":  # the fused kernel fails when a parameter gets its first gradient later than the others
            return torch.optim.SGD(
                groups, momentum=train.momentum, weight_decay=decay, fused=fused and not train.momentum
            )
        case "adagrad":
            return torch.optim.Adagrad(groups, weight_decay=decay, fused=fused and device.type == "cpu")
        case "rmsprop":
            return torch.optim.RMSprop(groups, momentum=train.momentum, weight_decay=decay)


def rate_factor(step: int, train: TrainParams, plan: Plan) -> float:
    """What the base rates are multiplied by once `step` steps are finished. Having no state, it needs no saving."""
    step -= step % train.schedule_every
    warmup = max(train.warmup_steps, round(train.warmup_epochs * plan.steps_per_epoch))
    rise = min(1.0, (step + 1) / warmup) if warmup else 1.0
    decayed = max(0, step - warmup) / max(1, plan.steps - warmup)
    match train.schedule:
        case "constant":
            return rise
        case "linear":
            return rise * (1 - decayed)
        case "cosine":
            return rise * (1 + math.cos(math.pi * decayed)) / 2
        case "milestones":
            now = step if train.steps else step // plan.steps_per_epoch
            return rise * train.milestone_factor ** sum(now >= milestone for milestone in train.milestones)


# Gives each loss's mean over a step's items. Calling it may wait for the device.
ReadLosses = Callable[[], dict[str, float]]


class Diverged(InputError):
    """A loss or gradient is not finite. A retry with the same params would fail again."""


def can_defer_sync(state: State, device: torch.device) -> bool:
    """Whether steps can be queued without waiting for the device. It needs an optimizer that takes `found_inf`."""
    can_skip = state.optimizer is None or bool(state.optimizer.defaults.get("fused"))
    return device.type == "cuda" and can_skip and ranks.world_size() == 1 and not state.scaler.is_enabled()


def update(
    state: State,
    micro_batches: list[MicroBatch],
    progress: Progress,
    train: TrainParams,
    rate: float,
    device: torch.device,
    found_inf: Tensor | None = None,
) -> ReadLosses:
    """Take a step over `micro_batches` at `rate` times the base rates.

    Given the flag `found_inf`, nothing is read from the device here, and calling the result raises `Diverged`.
    A non-finite value sets the flag, which makes the fused optimizer skip this step and all later ones.
    """
    for parameter in state.trainable:
        parameter.grad = None
    losses = _accumulate(state, micro_batches, progress, train, device)
    names, figures = list(losses), list(losses.values())
    if ranks.world_size() > 1:
        figures = list(ranks.sum_over_ranks(torch.stack(figures)))
        ranks.sum_gradients(state.trainable)
    with_grad = [parameter for parameter in state.trainable if parameter.grad is not None]
    gradients = [parameter.grad for parameter in with_grad if parameter.grad is not None]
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
            raise _diverged(f'loss "{term}" is {means[term]}', state, progress, train)
        # Under fp16, an overflow is how the scaler finds its scale: it skips the update and halves the scale.
        if not all(map(math.isfinite, norms)) and state.scaler.get_scale() <= 1:
            first_bad = next(each for each, norm in zip(with_grad, norms, strict=True) if not math.isfinite(norm))
            name = next(name for name, each in state.recipe.named_parameters() if each is first_bad)
            raise _diverged(f'the gradient of "{name}" is not finite', state, progress, train)
        return means, math.hypot(*norms)

    if found_inf is None:
        norm = read()[1]
        if gradients and train.clip and norm > train.clip:
            torch._foreach_mul_(gradients, train.clip / norm)
    else:
        found_inf.masked_fill_(~stacked.isfinite().all(), 1)
        if gradients and train.clip:
            torch._foreach_mul_(gradients, (train.clip / stacked[len(names) :].norm()).clamp(max=1))
        if state.optimizer:
            state.optimizer.found_inf = found_inf  # type: ignore[attr-defined]  # as torch's GradScaler sets it
    if state.optimizer and gradients:
        for group in state.optimizer.param_groups:
            group["lr"] = group["base_lr"] * rate
        state.scaler.step(state.optimizer)
        state.scaler.update()
    return lambda: read()[0]


def _accumulate(
    state: State, micro_batches: list[MicroBatch], progress: Progress, train: TrainParams, device: torch.device
) -> dict[str, Tensor]:
    """Forward and backward. Each batch is weighted by its share of the step's items."""
    items = sum(batch.size for batch in micro_batches)
    scale = state.scaler.scale(torch.ones((), device=device)) if state.scaler.is_enabled() else None
    sums: dict[str, Tensor] = {}
    for _, local, batch in micro_batches:
        share = local / items
        whole = share == 1 and scale is None  # the usual case, which needs no multiplication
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


def _diverged(what: str, state: State, progress: Progress, train: TrainParams) -> Diverged:
    rates = f"train.lr (now {train.lr:g}){' and train.module_lr' if train.module_lr else ''}"
    return Diverged(
        f"Training stopped at step {progress.step + 1} (epoch {progress.epoch + 1}): {what}. That step was not applied "
        f"or saved. Lower {state.recipe.rate_param or rates}, and check the data for NaN or huge values."
    )
