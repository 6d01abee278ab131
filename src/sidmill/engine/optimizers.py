"""The optimizer, and its learning rate as a function of the step."""

import math
from typing import Any

import torch
from torch import nn

from sidmill.engine.data import Plan
from sidmill.errors import InputError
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
        case "adam":
            return torch.optim.Adam(groups, betas=train.betas, weight_decay=decay, fused=fused)
        case "adamw":
            return torch.optim.AdamW(groups, betas=train.betas, weight_decay=decay, fused=fused)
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
    spent = max(0, step - warmup) / max(1, plan.steps - warmup)
    match train.schedule:
        case "constant":
            return rise
        case "linear":
            return rise * (1 - spent)
        case "cosine":
            return rise * (1 + math.cos(math.pi * spent)) / 2
        case "milestones":
            now = step if train.steps else step // plan.steps_per_epoch
            return rise * train.milestone_factor ** sum(now >= milestone for milestone in train.milestones)
