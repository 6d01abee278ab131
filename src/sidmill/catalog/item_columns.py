"""A table of columns that change faster than models do, such as stock, and which items pass a request's `where`.

A request gives names and values alone. Nothing in it is parsed as an expression.
"""

import logging
import math
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl

from sidmill.catalog import columns
from sidmill.catalog.key_lists import as_keys, as_list
from sidmill.catalog.keys import find_rows, whole
from sidmill.errors import InputError, listed, quoted
from sidmill.params.data import DataParams
from sidmill.tables.amounts import DecimalMark, read_amounts
from sidmill.tables.formats import read_table
from sidmill.tables.names import plain
from sidmill.tables.table import Layout, Table, from_frame, is_empty, is_frame, readable

log = logging.getLogger("sidmill")

MOST_CONDITIONS = 32
NUMBERS = (int, float, np.integer, np.floating)
AMOUNT = r"^[-\p{Sc}\s]*\d[\d.,'\s]*\p{Sc}?$"  # such as $1,299.00 or 12,50
MARKS: tuple[DecimalMark, ...] = ("point", "comma")
TRUTH = dict.fromkeys(("true", "yes", "y", "t", "1"), True) | dict.fromkeys(("false", "no", "n", "f", "0"), False)


class ItemColumns:
    """An item passes if one of its rows meets every condition. One that the table lacks passes none."""

    def __init__(self, table: Table, key_columns: list[str], keys: pl.Series) -> None:
        """Of the `key_columns`, the one that names most of `keys` is used."""
        self._table, self._key_columns, self._size = table, key_columns, len(keys)
        found = [find_rows(_keys(table, name), keys) for name in key_columns]
        rows = max(found, key=lambda rows: rows.drop_nulls().n_unique())
        if not (known := rows.drop_nulls().n_unique()):
            raise InputError(
                f"{table.path}: {listed(key_columns)} holds no key of the release's, which look like "
                f'{quoted(keys[0])}. Give the keys in a column named "key".'
            )
        if known < len(keys):
            log.info(f"{table.path} lacks {len(keys) - known:,} of {len(keys):,} items, which pass no filter.")
        self._items = rows.cast(pl.Int64).fill_null(-1).to_numpy()
        self._columns: dict[str, _Column] = {}

    @classmethod
    def read(cls, given: Any, params: DataParams, keys: pl.Series) -> "ItemColumns":
        """From a file or a table. It is read whole, so the file may then be replaced."""
        named = [plain(name) for name in (params.key_column, params.item_column) if name]
        names = [*named, *columns.KEY, *columns.LOG_ITEM]
        if is_frame(given):
            table = from_frame(given, "catalog")
        elif isinstance(given, str | os.PathLike):
            layout = Layout(names, params.encoding, params.separator, params.columns, "data.columns", columns.USUAL)
            table = read_table(os.fspath(given), layout)
        else:
            raise InputError("catalog: give the path of a file, or a pandas, Polars or Arrow table.")
        with readable(table.path):
            frame = table.select(*(name for name in table.columns if _can_be_tested(table, name))).collect()
        if not (found := [name for name in frame.columns if plain(name) in names]):
            raise InputError(f'{table.path}: no key column among {listed(table.columns)}. Name it "key".')
        return cls(replace(table, frame=frame.lazy(), schema=frame.schema, shards=(), matrices={}), found, keys)

    def on(self, keys: pl.Series) -> "ItemColumns":
        """The same table, for the items of another release."""
        return ItemColumns(self._table, self._key_columns, keys)

    def passing(self, where: Mapping[str, Any]) -> np.ndarray:
        """A mask of the items. Each column's condition is a value, a list of values, or {"min": ..., "max": ...}."""
        if not isinstance(where, Mapping) or len(where) > MOST_CONDITIONS:
            raise InputError(f'where must map up to {MOST_CONDITIONS} columns to values, as in {{"market": "uk"}}.')
        rows = self._items >= 0
        for given, wanted in where.items():
            name = columns.named(self._table.columns, str(given)[:200], "a column in where", "The catalog")
            if name not in self._columns:
                self._columns[name] = _Column(self._table, name)
            rows &= self._columns[name].passing(wanted)
        mask = np.zeros(self._size, bool)
        mask[self._items[rows]] = True
        return mask


def allowed_items(
    rows: Mapping[str, int], catalog: ItemColumns | None, exclude: Any, among: Any, where: Mapping[str, Any] | None
) -> np.ndarray | None:
    """A mask of the items that pass a request's filters, or None if it has none. Keys that `rows` lacks are ignored."""
    if where is not None and where != {} and not catalog:
        raise InputError("where needs a table of the items' columns. Give one with --catalog or with_catalog.")
    if among is None and exclude is None and not where:
        return None
    allowed = np.full(len(rows), among is None)
    for name, keys in (("among", among), ("exclude", exclude)):
        if keys is not None:
            allowed[[rows[key] for key in as_keys(keys, name) if key in rows]] = name == "among"
    return allowed & catalog.passing(where) if where and catalog else allowed


class _Column:
    """Each distinct value is tested once. A cell that lists several passes if one of them does."""

    def __init__(self, table: Table, name: str) -> None:
        self.table, self.name = table, name
        cells = table.column(name).to_frame("cell").with_row_index("row")
        cells = cells.explode("cell", empty_as_null=False) if cells["cell"].dtype.is_nested() else cells
        cells = cells.with_columns(_text(cells["cell"])).filter(pl.col("cell") != "")
        self.texts = cells["cell"].unique().sort()
        self._has_amounts = self.texts.str.contains(AMOUNT).any()
        self._is_flag = self.texts.is_in(list(TRUTH)).all()  # only there is "no" the same as "0" and "false"
        self.rows, self.values = cells["row"].to_numpy(), find_rows(cells["cell"], self.texts).to_numpy()

    def passing(self, wanted: Any) -> np.ndarray:
        """A mask of the table's rows."""
        passes = self._between(wanted) if isinstance(wanted, Mapping) else self._among(wanted)
        mask = np.zeros(self.table.height, bool)
        mask[self.rows[passes[self.values]]] = True
        return mask

    def _among(self, wanted: Any) -> np.ndarray:
        values = as_list(wanted, "where") if hasattr(wanted, "__len__") and not isinstance(wanted, str) else [wanted]
        if not all(isinstance(value, (str, np.bool_, *NUMBERS)) for value in values):
            raise self._fault('give a text, a number, true or false, a list of those, or {"min": ..., "max": ...}')
        texts = _text(pl.Series([str(value).encode(errors="replace").decode() for value in values], dtype=pl.String))
        passes = self.texts.is_in(texts.implode()).to_numpy(writable=True)
        for text in set(texts) & (TRUTH.keys() if self._is_flag else {"true", "false"}):
            passes |= self._test(self._numbers > 0 if TRUTH[text] else self._numbers <= 0)
        numbers = [value for value in values if _is_number(value) and abs(value) < 2**53]
        if numbers and self._has_amounts:
            passes |= self._test(np.isin(self._numbers, numbers))
        return passes

    def _between(self, wanted: Mapping[str, Any]) -> np.ndarray:
        if not wanted or wanted.keys() - {"min", "max"} or not all(map(_is_number, wanted.values())):
            raise self._fault('a range has a number for "min", for "max" or for both')
        least, most = wanted.get("min", -math.inf), wanted.get("max", math.inf)
        return self._test((self._numbers >= least) & (self._numbers <= most))

    def _test(self, passes: np.ndarray) -> np.ndarray:
        """The result of a test of `_numbers`, which must not depend on the decimal mark."""
        if (doubt := np.flatnonzero(passes[0] != passes[-1])).size:
            raise self._fault(f"{quoted(self.texts[int(doubt[0])])} reads two ways. Write it with no thousands mark")
        return passes[0]

    @cached_property
    def _numbers(self) -> np.ndarray:
        """(readings, values), with NaN for a word, and 1 for true. 1,500 may leave two readings."""
        truth = self.texts.replace_strict(TRUTH, default=None, return_dtype=pl.Boolean).cast(pl.Float64)
        numbers = self.texts.cast(pl.Float64, strict=False).fill_null(truth).to_numpy(writable=True)[None]
        if self._has_amounts and not self.table.schema[self.name].is_numeric():
            amounts = self.texts.str.contains(AMOUNT)
            cells, readings = from_frame(self.texts.filter(amounts).to_frame(), self.name), []
            for mark in MARKS:
                with suppress(InputError):
                    readings.append(read_amounts(cells, "cell", self.name, mark)[0])
            if readings:
                numbers = numbers.repeat(len(readings), 0)
                numbers[:, amounts.to_numpy()] = readings
        if numbers.size and np.isnan(numbers).all():
            raise self._fault(f"its values, such as {quoted(self.texts[0])}, are neither numbers nor true or false")
        return numbers

    def _fault(self, why: str) -> InputError:
        return InputError(f"where, column {quoted(self.name)}: {why}.")


def _text(cells: pl.Series) -> pl.Series:
    return whole(cells.cast(pl.String).str.normalize("NFKC").str.strip_chars().str.to_lowercase())


def _is_number(value: Any) -> bool:
    return type(value) is not bool and isinstance(value, NUMBERS) and bool(-1e300 < value < 1e300)


def _keys(table: Table, name: str) -> pl.Series:
    """With an empty text for an empty cell."""
    keys, filled = pl.repeat("", table.height, eager=True), ~is_empty(table.column(name))
    if table.schema[name].is_nested() or not filled.any():
        return keys
    return keys.scatter(filled.arg_true(), table.only(filled).keys(name, "key"))


def _can_be_tested(table: Table, name: str) -> bool:
    """Vectors and images stay in the file."""
    kind = table.schema[name]
    if isinstance(kind, pl.List):
        return kind.inner == pl.String or kind.inner.is_integer()
    return not (kind.is_nested() or kind in (pl.Binary, pl.Duration) or name in table.matrices)
