"""Everything that changes during training. A checkpoint is this state, and nothing else.

The data position, the learning rate, the EMA's counter and every random generator follow from `step`.
"""

import json
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field

import torch
from torch import nn

from sidmill.engine import checkpoint
from sidmill.engine.checkpoint import Checkpoint
from sidmill.engine.recipe import Recipe
from sidmill.engine.run import Record
from sidmill.params.run import EmaParams


class Ema:
    """An exponential moving average of a recipe's parameters. Buffers are not averaged."""

    def __init__(self, recipe: nn.Module, params: EmaParams) -> None:
        self.params = params
        self.live = {name: parameter for name, parameter in recipe.named_parameters() if parameter.requires_grad}
        self.average = {name: parameter.detach().clone() for name, parameter in self.live.items()}

    @torch.no_grad()
    def update(self, step: int) -> None:
        """Take in the weights as they are after `step` steps."""
        if not self.live:
            return
        if step < self.params.start:
            torch._foreach_copy_(list(self.average.values()), list(self.live.values()))
        elif step % self.params.every == 0:
            torch._foreach_lerp_(list(self.average.values()), list(self.live.values()), 1 - self.params.decay)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Inside this context, the recipe has the averaged parameters."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    @torch.no_grad()
    def _swap(self) -> None:
        for name, live in self.live.items():
            held = live.clone()
            live.copy_(self.average[name])
            self.average[name].copy_(held)


@dataclass
class State:
    recipe: Recipe
    optimizer: torch.optim.Optimizer | None
    scaler: torch.amp.GradScaler
    ema: Ema | None
    step: int = 0
    history: list[Record] = field(default_factory=list)
    # [sum, count] of each loss since the last "record", and over the epoch's "first" and "last" tenth.
    loss_sums: dict[str, dict[str, list[float]]] = field(default_factory=dict)
    best_costs: dict[str, list[float]] = field(default_factory=dict)  # per watch, the lowest so far, in order
    stale_evaluations: int = 0
    stopped_early: bool = False

    def __post_init__(self) -> None:
        groups = self.optimizer.param_groups if self.optimizer else []
        self.trainable: list[torch.nn.Parameter] = [parameter for group in groups for parameter in group["params"]]

    def evaluated_weights(self) -> AbstractContextManager[None]:
        return self.ema.applied() if self.ema else nullcontext()

    def files(self) -> dict[str, bytes]:
        progress = {
            "format_version": checkpoint.FORMAT_VERSION,
            "scaler": self.scaler.state_dict(),
            "tallies": self.loss_sums,
            "best_costs": self.best_costs,
            "stale_evaluations": self.stale_evaluations,
            "stopped_early": self.stopped_early,
            "history": [(record.step, record.epoch, record.metrics) for record in self.history],
        }
        files = {
            checkpoint.PROGRESS: json.dumps(progress).encode(),
            checkpoint.WEIGHTS: checkpoint.encode_tensors(self.recipe.state_dict()),
        }
        if self.optimizer:
            slots = self.optimizer.state_dict()["state"]
            flat = {f"{i}.{name}": value for i in slots for name, value in slots[i].items() if value is not None}
            files[checkpoint.OPTIMIZER] = checkpoint.encode_tensors(flat)
        if self.ema:
            with self.ema.applied():
                files[checkpoint.EMA] = checkpoint.encode_tensors(self.recipe.state_dict())
        return files

    def restore(self, saved: Checkpoint) -> None:
        progress = saved.progress()
        self.step = saved.step
        self.history = [Record(*row) for row in progress["history"]]
        self.loss_sums, self.best_costs = progress["tallies"], progress["best_costs"]
        self.stale_evaluations, self.stopped_early = progress["stale_evaluations"], progress["stopped_early"]
        self.scaler.load_state_dict(progress["scaler"])
        if self.ema:
            with self.ema.applied():
                self.recipe.load_state_dict(checkpoint.read_tensors(saved.folder / checkpoint.EMA))
        self.recipe.load_state_dict(checkpoint.read_tensors(saved.folder / checkpoint.WEIGHTS))
        if self.optimizer:
            slots: dict[int, dict[str, torch.Tensor]] = {}
            for key, value in checkpoint.read_tensors(saved.folder / checkpoint.OPTIMIZER).items():
                index, name = key.split(".", 1)
                parameter = self.trainable[int(index)]
                # Fused kernels need each slot laid out in memory as its parameter is.
                like = parameter if name != "step" and value.shape == parameter.shape else value
                slots.setdefault(int(index), {})[name] = torch.empty_like(like).copy_(value)
            self.optimizer.load_state_dict({**self.optimizer.state_dict(), "state": slots})
