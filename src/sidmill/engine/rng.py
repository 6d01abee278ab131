"""Random generators, seeded from the run's seed and the current step.

No generator's state is ever saved. Each step and hook starts from its own seed, so neither an evaluation, nor a loader
process, nor a resume can shift what a later step draws.
"""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from functools import cache

import numpy as np
import torch


class Stream(IntEnum):
    """Independent uses of one seed. Changing a number changes every result."""

    BUILD = 0
    INITIALIZE = 1
    ORDER = 2
    BATCH = 3
    EPOCH = 4
    STEP = 5
    EVALUATE = 6
    LOADER = 7


def generator(seed: int, stream: Stream, *place: int) -> np.random.Generator:
    return np.random.default_rng([seed, stream, *place])


@cache
def _origin(seed: int, stream: Stream) -> int:
    return int(generator(seed, stream).integers(2**32))


def reseed(seed: int, stream: Stream, index: int = 0, device: str = "cpu") -> None:
    """Seed the global generators. They keep only 32 bits, so counting up avoids the repeats that hashing would give."""
    value = (_origin(seed, stream) + index) % 2**32
    random.seed(value)
    np.random.seed(value ^ 0x9E3779B9)  # numpy and torch share an algorithm, and must not share a sequence
    torch.default_generator.manual_seed(value)
    if device == "cuda":
        torch.cuda.manual_seed(value)
    elif device == "mps":
        torch.mps.manual_seed(value)


@contextmanager
def preserved() -> Iterator[None]:
    """Restore the global CPU generators on exit."""
    python, numpy, tensors = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(tensors)
