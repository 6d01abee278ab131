"""Anyone's index of semantic IDs: LC-Rec's JSON, GRID's tensor or OpenOneRec's Parquet."""

import json
import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

import numpy as np
import polars as pl

from sidmill.catalog.items import Catalog
from sidmill.errors import InputError, listed, quoted
from sidmill.ids import NONE
from sidmill.release.lineage import rows_in
from sidmill.tables import limits
from sidmill.tables.files import read_text
from sidmill.tables.table import first, readable
from sidmill.tables.vectors import read_matrix

log = logging.getLogger("sidmill")

MAX_TOKENS = 64  # in one ID
MAX_TOKEN_CHARACTERS = 256
EXAMPLE = '{"0": ["<a_12>", "<b_3>", "<c_250>"]}'


@dataclass(frozen=True)
class Index:
    """IDs that may collide or differ in length. A short ID is padded with the token "", which is a code like any."""

    keys: pl.Series
    codes: np.ndarray  # (items, levels): places in `tokens`
    tokens: Sequence[pl.Series]  # each level's distinct tokens

    def spelled(self, row: int) -> list[str]:
        return list(filter(None, (level[int(code)] for level, code in zip(self.tokens, self.codes[row], strict=True))))

    def numbers(self) -> np.ndarray | None:
        """(items, levels): the number in each token, and NONE for padding. None if some token holds no number."""
        columns = []
        for level, codes in zip(self.tokens, self.codes.T, strict=True):
            found = level.str.extract(r"^[^0-9]*([0-9]{1,9})[^0-9]*$").cast(pl.Int64)
            if (found.is_null() & (level != "")).any() or found.n_unique() < len(found):
                return None
            columns.append(found.fill_null(NONE).to_numpy()[codes])
        return np.stack(columns, 1)

    def take(self, rows: np.ndarray) -> "Index":
        return Index(self.keys.gather(rows), self.codes[rows], self.tokens)


def read_index(path: Path, encoding: str = "utf-8") -> Index:
    with readable(path):
        if not path.stat().st_size:
            raise InputError(f"{path}: the file is empty.")
        if path.suffix.lower() == ".pt":
            table = _from_grid(path)
        elif path.suffix.lower() == ".parquet":
            table = _from_openonerec(path)
        else:
            table = read_text(path, encoding, lambda text: _from_json(text, path))
    keys, ids = table["key"], table["id"]
    limits.check_count(path, len(table), limits.MAX_ITEMS, "items")
    if table.is_empty():
        raise InputError(f"{path}: the index has no items.")
    if (row := first(~keys.is_first_distinct())) is not None:
        raise InputError(f"{path}, entry {row + 1}: key {quoted(keys[row])} appears twice. Keys must be unique.")
    lengths = ids.list.len().fill_null(0)
    if (row := first((lengths == 0) | (lengths > MAX_TOKENS))) is not None:
        raise InputError(f"{path}: item {quoted(keys[row])} has {lengths[row]} tokens. An ID has 1 to {MAX_TOKENS}.")
    codes, tokens = [], []
    for depth in range(int(lengths.to_numpy().max())):
        column = ids.list.get(depth, null_on_oob=True).str.strip_chars()
        sound = column.str.len_chars().is_between(1, MAX_TOKEN_CHARACTERS).fill_null(False)
        if (row := first(~sound & (lengths > depth))) is not None:
            raise InputError(
                f"{path}: token {depth + 1} of item {quoted(keys[row])} is empty, or over the limit of "
                f"{MAX_TOKEN_CHARACTERS} characters. Fix or remove the item."
            )
        column = column.fill_null("")
        tokens.append(column.unique().sort())
        codes.append(rows_in(column, tokens[-1].to_frame("key")))
    return Index(keys, np.stack(codes, 1), tokens)


def catalog_rows(keys: pl.Series, catalog: Catalog, source: object) -> np.ndarray:
    """Where each of an index's `keys` is in `catalog`, which was read from `source`."""
    rows = rows_in(keys, catalog.keys.to_frame("key"))
    if (rows != NONE).all():
        if len(catalog) > len(keys):
            log.warning(
                f"{source}: left out {len(catalog) - len(keys):,} of its {len(catalog):,} items, which have no ID."
            )
        return rows
    if catalog.positional and len(catalog) == len(keys):
        numbers = keys.cast(pl.Int64, strict=False).drop_nulls().to_numpy()
        if np.array_equal(np.sort(numbers), np.arange(1, len(keys) + 1)):  # an index may list "10" before "2"
            log.info(f"{source}: the keys count from 1, so its first row is taken to be item 1.")
            return np.asarray(numbers - 1)
        log.warning(f"{source}: the keys are not its row numbers, so its rows are taken to be in the order of the IDs.")
        return np.arange(len(keys))
    raise InputError(
        f"{source}: {int((rows == NONE).sum()):,} of the {len(keys):,} items with an ID are not among its "
        f"{len(catalog):,}, first {quoted(keys[int((rows == NONE).argmax())])}. Give the vectors of the same items."
    )


class _Pairs(list[tuple[str, Any]]):
    """A JSON object with its repeated keys kept, which a dict would drop."""


def _from_json(text: TextIO, path: Path) -> pl.DataFrame:
    try:
        document = json.load(text, object_pairs_hook=_Pairs, parse_int=str)
    except json.JSONDecodeError as error:
        raise InputError(
            f"{path}, line {error.lineno}, column {error.colno}: not valid JSON ({error.msg.removesuffix(' at')}). "
            f"An index looks like {EXAMPLE}."
        ) from None
    except RecursionError:
        raise InputError(f"{path}: the JSON is nested too deeply. An index looks like {EXAMPLE}.") from None
    if not isinstance(document, _Pairs):
        raise InputError(f"{path}: not an index, which maps each item's key to its tokens: {EXAMPLE}.")
    tokens: list[str] = []
    lengths = []
    for number, (key, value) in enumerate(document, 1):
        if type(value) is str and re.fullmatch(r"(<[^<>]+>\s*)+", value):
            value = re.findall(r"<[^<>|]+>", value)  # which leaves out marks such as <|sid_begin|>
        if type(value) is not list or set(map(type, value)) != {str}:
            raise InputError(
                f"{path}, entry {number}: {quoted(key)} must hold a list of tokens or whole numbers, as in {EXAMPLE}."
            )
        tokens += value
        lengths.append(len(value))
    try:
        keys, flat = pl.Series("key", [key for key, _ in document], pl.String), pl.Series("id", tokens, pl.String)
    except (UnicodeEncodeError, TypeError):
        raise InputError(f"{path}: text holds half of a \\u surrogate pair. Write the index again.") from None
    rows = pl.Series("row", np.repeat(np.arange(len(keys)), lengths)).set_sorted()
    return pl.DataFrame([keys, pl.DataFrame([rows, flat]).group_by("row", maintain_order=True).agg("id")["id"]])


def _from_grid(path: Path) -> pl.DataFrame:
    matrix = read_matrix(path)
    if len(matrix) > MAX_TOKENS or (matrix < 0).any() or (matrix != matrix.round()).any():
        raise InputError(f"{path}: not GRID's tensor of whole numbers, with a row per level and a column per item.")
    keys = pl.int_range(matrix.shape[1], eager=True)
    return _from_numbers(keys, pl.Series(matrix.T.astype(np.int64, order="C")).arr.to_list())


def _from_openonerec(path: Path) -> pl.DataFrame:
    schema = pl.read_parquet_schema(path)
    codes = schema.get("codes")
    if "pid" not in schema or not isinstance(codes, pl.List | pl.Array) or not codes.inner.is_integer():
        raise InputError(
            f'{path}: an index in Parquet has "pid", and "codes" as lists of whole numbers, but this has '
            f"{listed(list(schema))}. For a release, give its folder."
        )
    scan = pl.scan_parquet(path, glob=False)
    limits.check_count(path, scan.select(pl.len()).collect().item(), limits.MAX_ITEMS, "items")
    table = scan.select("pid", "codes").collect()
    if (row := first(table["pid"].is_null())) is not None:
        raise InputError(f'{path}, row {row + 1}: "pid" is empty. Fix or remove the item.')
    return _from_numbers(table["pid"], table["codes"].cast(pl.List(pl.Int64)))


def _from_numbers(keys: pl.Series, codes: pl.Series) -> pl.DataFrame:
    return pl.DataFrame({"key": keys.cast(pl.String), "id": codes.cast(pl.List(pl.String))})
