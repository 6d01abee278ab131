"""Lists of keys as Python callers give them: a list, a set, a column, an array, or a table of one column."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import polars as pl

from sidmill.errors import InputError


def as_keys(given: Any, name: str) -> list[str]:
    """`name` is what a refusal calls the argument."""
    if isinstance(given, np.ndarray) and given.shape[1:] == (1,):
        given = given[:, 0]
    keys = as_list(given, name)
    for kind in set(map(type, keys)):
        # 7.0 would silently match no "7", and a mask of booleans no key at all.
        if kind is bool or not issubclass(kind, str | int | np.integer):
            found = "a missing value" if kind is type(None) else f"a {kind.__name__}"
            raise InputError(f"{name} must hold keys, as strings or integers, not {found}.")
    return list(map(str, keys))


def as_list(given: Any, name: str) -> list[Any]:
    """Its values. To iterate over a table would give its columns, or their names."""
    if isinstance(given, pl.LazyFrame):
        given = given.collect()
    if hasattr(given, "columns"):  # pandas, Polars or Arrow
        names = list(getattr(given, "column_names", given.columns))
        if len(names) != 1:
            raise InputError(f"{name} is a table of {len(names)} columns. Give just the one to use.")
        given = given[names[0]]
    for method in ("to_pylist", "to_list", "tolist"):
        if hasattr(given, method):
            given = getattr(given, method)()
    if isinstance(given, str | bytes | Mapping) or not isinstance(given, Iterable):
        raise InputError(f"{name} must be a list, not a {type(given).__name__}. Put it in square brackets.")
    return list(given)
