"""An exponential moving average of a recipe's parameters. Buffers are not averaged."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from sidmill.params.run import EmaParams


class Ema:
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
        """Put the average in the recipe for a while."""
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
