"""Checking what a predictor is given."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sidmill.errors import InputError


def has_shape(array: np.ndarray, shape: Sequence[int | str]) -> bool:
    """In `shape`, a number is a fixed length, and a word names an axis of any length but 0."""
    pairs = zip(array.shape, shape, strict=False)
    return array.ndim == len(shape) and all(found == size or (isinstance(size, str) and found) for found, size in pairs)


def given_shape(inputs: Any, name: str) -> tuple[int, ...]:
    """Empty if `inputs[name]` is not an array. `given` then says what is wrong."""
    try:
        return np.shape(inputs[name])
    except (LookupError, TypeError, ValueError):
        return ()


def refuse_others(inputs: Mapping[str, Any], *names: str) -> None:
    if unknown := [name for name in inputs if name not in names]:
        raise InputError(f'The model takes no "{unknown[0]}". Its inputs are {", ".join(names)}.')


def given(inputs: Any, name: str, *shape: int | str, nan_allowed: bool = False) -> Tensor:
    """`inputs[name]` in float32, checked by `has_shape`."""
    wanted = f"({', '.join(map(str, shape))})"
    if not isinstance(inputs, Mapping) or name not in inputs:
        raise InputError(f'The input needs "{name}", an array of shape {wanted}.')
    try:
        array = np.array(inputs[name], dtype=np.float32)
    except (TypeError, ValueError):
        raise InputError(f'"{name}" is not an array of numbers of shape {wanted}.') from None
    if not has_shape(array, shape):
        raise InputError(f'"{name}" has shape {array.shape}, but the model takes {wanted}.')
    if (np.isinf(array) if nan_allowed else ~np.isfinite(array)).any():
        raise InputError(f'"{name}" holds a value that is not a finite number.')
    return torch.from_numpy(array)
