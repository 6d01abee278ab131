"""The plug-in contract: what a recipe gives the engine, and what it is told in return."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from sidmill.engine.data import Data
from sidmill.engine.retention import Watch
from sidmill.params.run import RunParams


@dataclass(frozen=True, slots=True)
class Progress:
    """Where the run stands."""

    epoch: int  # the current one, from 0
    step: int  # steps finished so far
    epochs: int
    steps: int
    loss_scale: float | Tensor = 1.0  # this batch's share of its step, times the fp16 scale

    def backward(self, loss: Tensor) -> None:
        """Run backward from inside `Recipe.step`, scaled as the engine would scale it."""
        (loss * self.loss_scale).backward()


@dataclass(frozen=True)
class Headline:
    """The one figure by which a trained recipe is judged, beside the same figure for its baselines."""

    metric: str
    higher_is_better: bool
    model: float
    baselines: Mapping[str, float] = field(default_factory=dict)
    details: Mapping[str, float] = field(default_factory=dict)  # any other figures of the same test


class Recipe(nn.Module, ABC):
    """A model with its data, its losses and its evaluation. Only `data` and `step` are required.

    A recipe is a torch module, and its `state_dict` is all that the engine saves of it. Assign its modules as
    attributes, and keep whatever else changes during training (code counts, the state of a loss, which levels are on)
    in buffers of a fixed shape. With no trainable parameter there is no optimizer, and `step` updates buffers itself.

    The global generators of torch, numpy and `random` are seeded anew before the constructor and before every hook
    and step, from the seed and the place in the run. Draw from those, and a resumed run is exact.
    """

    Params: ClassVar[type[RunParams]] = RunParams
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {}  # name → params, chosen by the param `preset`
    watch: Mapping[str, Watch] = {}  # such as {"best-loss": Watch("loss")}; the best checkpoint by each is kept
    rate_param: str | None = None  # what to lower if training diverges, where the user does not set `train.lr`

    def __init__(self, params: Any) -> None:
        """Build the modules, on the CPU. The engine then moves the recipe to its device."""
        super().__init__()
        self.params = params

    @abstractmethod
    def data(self) -> Data:
        """The training data."""

    @abstractmethod
    def step(self, batch: Any, progress: Progress) -> Mapping[str, Tensor]:
        """Named scalar losses, each a mean over `batch`, whose tensors are already on the device.

        The engine logs them all and minimises the one named "loss", or their sum if none has that name.
        To run backward yourself, call `progress.backward` and return detached values.
        """

    def evaluate(self, progress: Progress) -> Mapping[str, float | Tensor]:
        """Named metrics. Runs on every rank, in eval mode, without gradients, with the EMA weights if there are any.

        A watched metric that is NaN or absent counts neither for the best checkpoint nor for early stopping.
        Split the work with `rank_share`, `sum_over_ranks` and `gather_over_ranks`, or let every rank do all of it.
        """
        return {}

    def pictures(self, progress: Progress) -> Mapping[str, np.ndarray | Tensor]:
        """Named images, (height, width) or (height, width, 3), in uint8 or 0 to 1. Runs on rank 0 after `evaluate`."""
        return {}

    def initialize(self) -> None:
        """Set weights from the data, such as by k-means. Runs once per run, on the device, without gradients.

        Every rank runs it with the same seed, and then takes rank 0's weights and buffers.
        """

    def start_epoch(self, progress: Progress) -> None:
        """Runs exactly once before each epoch's first step, across resumes too, in the same way as `initialize`."""

    def headline(self) -> Headline | None:
        """The test result, computed with the best weights by the first watch. By default, that watch's metric."""
        return None

    @classmethod
    def inputs(cls, params: Any) -> Sequence[Path]:
        """The files and folders that the recipe reads. `sidmill train` starts a new run when their content changes."""
        return ()

    @property
    def device(self) -> torch.device:
        """Where the recipe's tensors are."""
        return next(chain(self.parameters(), self.buffers()), torch.empty(0)).device
