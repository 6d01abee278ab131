"""From a recipe's data to the batches of each step, in an order that depends only on the seed."""

import math
import os
import signal
import sys
from collections.abc import Generator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from sidmill.engine import ranks
from sidmill.engine.rng import Stream, generator, reseed
from sidmill.engine.stopping import GRACE_SECONDS, stop_with_parent
from sidmill.errors import InputError
from sidmill.params.run import RunParams, TrainParams


class Data(Protocol):
    """Items that are fetched a whole batch at a time, perhaps in a loader process."""

    def __len__(self) -> int: ...

    def batch(self, indices: np.ndarray, rng: np.random.Generator) -> Any:
        """The items at `indices` as a tensor, or as tensors in a dict, tuple or list. None skips the batch.

        Draw any randomness from `rng`, which is seeded by the run's seed, the epoch and the position in it.
        """


class Rows:
    """`Data` from arrays or tensors of one length. `Rows(x=x, y=y)` gives batches `{"x": ..., "y": ...}`."""

    def __init__(self, **columns: np.ndarray | Tensor) -> None:
        lengths = {name: len(column) for name, column in columns.items()}
        if len(set(lengths.values())) != 1:
            raise InputError(f"Rows needs one or more arrays of the same length, not lengths {lengths}.")
        self.columns = columns

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def batch(self, indices: np.ndarray, rng: np.random.Generator) -> dict[str, Tensor]:
        return {name: torch.as_tensor(column[indices]) for name, column in self.columns.items()}


@dataclass(frozen=True)
class Plan:
    """The length of a run."""

    items_per_epoch: int
    steps_per_epoch: int
    steps: int
    epochs: int

    @classmethod
    def of(cls, items: int, train: TrainParams) -> "Plan":
        if items == 0:
            raise InputError("The recipe's training data has no items.")
        items = min(items, train.items_per_epoch or items)
        if min(items, train.batch_size) < ranks.world_size():
            raise InputError(
                f"runtime.workers: {ranks.world_size()} is more than the {min(items, train.batch_size)} items "
                "in a batch. Use fewer workers or a larger train.batch_size."
            )
        steps_per_epoch = math.ceil(items / (train.batch_size * train.accumulate))
        steps = train.steps or train.epochs * steps_per_epoch
        return cls(items, steps_per_epoch, steps, math.ceil(steps / steps_per_epoch))


class MicroBatch(NamedTuple):
    """One of the `train.accumulate` batches of a step."""

    size: int  # over all ranks
    local_size: int
    content: Any  # this rank's items, or None to skip the batch


class _Steps(Dataset):
    """This rank's batches, by step."""

    def __init__(self, data: Data, params: RunParams, plan: Plan) -> None:
        self.data, self.seed, self.train, self.plan = data, params.seed, params.train, plan
        self.rank, self.world = ranks.rank(), ranks.world_size()
        # `Rows` draws nothing, and seeding for it would take a twentieth of a small model's step.
        self.unused_rng = np.random.default_rng(0) if type(data) is Rows else None
        self.epoch, self.order = -1, np.empty(0, dtype=np.int64)

    def __getitem__(self, step: int) -> list[MicroBatch]:
        epoch, position = divmod(step, self.plan.steps_per_epoch)
        if epoch != self.epoch:
            self.epoch, self.order = epoch, self._order(epoch)
        if self.unused_rng is None:
            reseed(self.seed, Stream.LOADER, step * self.world + self.rank)  # for transforms that ignore `rng`
        size = self.train.batch_size
        first = position * size * self.train.accumulate
        micro_batches = []
        for start in range(first, min(first + size * self.train.accumulate, len(self.order)), size):
            indices = self.order[start : start + size]
            local = indices[self.rank :: self.world].copy()
            rng = self.unused_rng or generator(self.seed, Stream.BATCH, epoch, start, self.rank)
            content = self.data.batch(local, rng) if len(local) else None
            micro_batches.append(MicroBatch(len(indices), len(local), content))
        return micro_batches

    def _order(self, epoch: int) -> np.ndarray:
        order = generator(self.seed, Stream.ORDER, epoch).choice(len(self.data), self.plan.items_per_epoch, False)
        return order if self.train.shuffle else np.sort(order)


def batches(
    data: Data, params: RunParams, plan: Plan, first: int, device: torch.device
) -> Generator[list[MicroBatch], None, None]:
    """The batches of each step from `first` on. They are the same with and without loader processes."""
    steps, remaining = _Steps(data, params, plan), range(first, plan.steps)
    if not params.runtime.loader_workers:
        yield from map(steps.__getitem__, remaining)
        return
    yield from DataLoader(
        steps,
        batch_size=None,
        sampler=remaining,
        collate_fn=list,
        num_workers=params.runtime.loader_workers,
        worker_init_fn=partial(_start_loader, os.getpid()),
        multiprocessing_context="fork" if sys.platform == "linux" else "spawn",  # fork shares memory maps
        pin_memory=device.type == "cuda",
    )


def _start_loader(trainer: int, _number: int) -> None:
    # A signal sent to the whole job must not kill the loaders before the trainer has saved.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: signal.alarm(GRACE_SECONDS))
    stop_with_parent(trainer, signal.SIGKILL)


def to_device(batch: Any, device: torch.device) -> Any:
    if isinstance(batch, Tensor):
        return batch.to(device, non_blocking=device.type == "cuda")
    if isinstance(batch, Mapping):
        return {name: to_device(value, device) for name, value in batch.items()}
    if isinstance(batch, tuple | list):
        values = [to_device(value, device) for value in batch]
        return type(batch)(*values) if hasattr(batch, "_fields") else type(batch)(values)
    return batch
