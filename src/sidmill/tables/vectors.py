"""A column of vectors, as lists or as text, or a column for each dimension, as a checked N × d array."""

import re
from collections.abc import Sequence

import numpy as np
import polars as pl

from sidmill.errors import InputError, quoted
from sidmill.tables import limits, matrices
from sidmill.tables.files import Address
from sidmill.tables.formats import read_table
from sidmill.tables.matrices import allocate, checked, first_not_finite, only_matrix
from sidmill.tables.table import Layout, Table, first

# What numpy and torch print around the numbers.
WRAPPING = r"\b(?:tensor|array|np\.(?:float|int)\d+)\(|\b(?:dtype|device|grad_fn|requires_grad)=[^,)]*"


def read_matrix(path: Address) -> np.ndarray:
    table = read_table(path, Layout())
    return read_column(table, only_matrix(table))[0]


def holds_vectors(table: Table, name: str) -> bool:
    """Whether a column is a matrix or lists of floats, or starts with text that spells lists of numbers."""
    dtype = table.schema[name]
    if name in table.matrices or (isinstance(dtype, pl.List | pl.Array) and dtype.inner.is_float()):
        return True
    if not (dtype == pl.String or isinstance(dtype, pl.List | pl.Array)) or dtype == pl.List(pl.Null):
        return False
    cells = table.sample(name, 20)
    if cells.is_empty() or (dtype != pl.String and cells.dtype.inner.is_nested()):  # type: ignore[attr-defined]
        return False
    lists = _as_lists(cells)
    lengths, numbers = lists.list.len(), lists.explode(empty_as_null=False)
    if 2 * numbers.null_count() >= len(numbers) or lengths.min() < 2:  # type: ignore[operator]
        return False
    fractions = (numbers != numbers.floor()).any()
    return bool(fractions and (lengths >= 3).all() and numbers.null_count() < len(numbers) / 4) or (
        not numbers.null_count() and lengths.n_unique() == 1 and (lengths[0] >= 8 or bool(fractions))
    )


def spread_columns(table: Table, names: Sequence[str]) -> list[str]:
    """The columns of a vector that has a column for each dimension, such as `emb_0`, `emb_1` and `emb_2`."""
    stems: dict[str, list[str]] = {}
    for name in names:
        if numbered := re.fullmatch(r"(\D*)\d+", name):
            stems.setdefault(numbered[1], []).append(name)
    found = max(stems.values(), key=len, default=[])
    if len(found) < 3 or any(table.schema[name].is_nested() for name in found):
        return []
    head = table.select(*found).head(20).collect()
    numbers = head.cast(pl.String).select(pl.all().str.strip_chars().cast(pl.Float64, strict=False)).to_numpy()
    return found if not np.isnan(numbers).any() and (numbers % 1).any() else []


def read_spread(table: Table, names: Sequence[str]) -> np.ndarray:
    frame = table.select(*names).collect()
    frame = frame.with_columns(pl.col(pl.String).str.strip_chars()).cast(pl.Float32, strict=False)
    if (row := first_not_finite(matrix := frame.to_numpy(order="c"))) is not None:
        raise table.error(row, "the vector holds NaN, infinity or something that is not a number.")
    return matrix


def read_column(table: Table, name: str, optional: bool = False) -> tuple[np.ndarray, np.ndarray]:
    """A column of lists, or of text such as `[0.1, 0.2]`, read a block at a time, and which rows have a vector.

    If it is `optional`, a row may have none, and gets zeros.
    """
    present = np.ones(table.height, bool)
    if name in table.matrices:
        matrix = checked(table.matrices[name], str(table.path))
        return matrix if table.kept is None else matrix[table.column(name).to_numpy()], present
    dtype = table.schema[name]
    if dtype != pl.String and not (isinstance(dtype, pl.List | pl.Array) and not dtype.inner.is_nested()):
        raise InputError(f"{table.path}: column {quoted(name)} holds {dtype}, but a vector is a list of numbers.")
    head = table.sample(name, 20)
    if not (width := next(filter(None, _as_lists(head).list.len()), 0)):
        raise table.error(0, f"the vector in column {quoted(name)} is empty.")
    if dtype == pl.String:
        _check_spelling(table, name, head)
    limits.check_count(table.path, width, limits.MAX_DIMENSIONS, "dimensions")
    table.check_unpacked(4 * table.height * width)
    vectors, start = allocate(table.height, width, np.float32), 0
    for lists in map(_as_lists, table.blocks(name, max(1, matrices.BLOCK_VALUES // width))):
        lengths, rows = lists.list.len().fill_null(0), slice(start, start + len(lists))
        if (row := first((lengths != width) & ((lengths != 0) | (not optional)))) is not None:
            raise table.error(start + row, f"the vector has {lengths[row]} numbers, but the first has {width}.")
        present[rows] = (lengths != 0).to_numpy()
        block = lists.filter(lengths != 0).explode(empty_as_null=False).to_numpy().reshape(-1, width)
        if (row := first_not_finite(block)) is not None:
            fault = f"holds NaN, infinity or something that is not a number of at most {limits.MAX_VALUE:g}."
            row = start + int(np.flatnonzero(present[rows])[row])
            raise table.error(row, f"the vector in column {quoted(name)} {fault}")
        vectors[rows][present[rows]], vectors[rows][~present[rows]] = block, 0
        start += len(lists)
    return vectors, present


def _check_spelling(table: Table, name: str, cells: pl.Series) -> None:
    """Refuse what would pass for a list of numbers, and is another list than it seems."""
    faults = {
        r"[\])]\s*,?\s*\[|\d\s*,\s*\[|\d:-?\d|indices": "sparse or nested vectors. Write each as one full list",
        r"^[^.]*,(-0|-?0\d+),[^.]*$": "commas both in numbers and between them. Write the numbers with points",
    }
    for pattern, fault in faults.items():
        if (row := first(cells.str.replace_all(WRAPPING, "").str.contains(pattern))) is not None:
            raise InputError(f"{table.path}: column {quoted(name)} holds {fault}, not as {quoted(cells[row])}.")


def _as_lists(cells: pl.Series) -> pl.Series:
    if cells.dtype == pl.String:
        if cells.str.contains("(", literal=True).any():
            cells = cells.str.replace_all(WRAPPING, " ")
        # Numbers that spaces or semicolons part can only hold commas as decimal marks.
        commas = cells.str.contains(r"^[^.]*$") & cells.str.contains(r"\d[\s;]+-?\d") & ~cells.str.contains(r",\s")
        if commas.any():
            cells = cells.str.replace_all(",", ".", literal=True).zip_with(commas.fill_null(False), cells)
        cells = cells.str.replace_all(r",\s*,", ",null,").str.extract_all(r"[^\s,;\[\]{}()]+")
    return cells.cast(pl.List(pl.Float32), strict=False)
