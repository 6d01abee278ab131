"""A catalog file as keys, with the text or the vector of each item."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from sidmill.catalog import columns, demo, limits, text, vectors
from sidmill.catalog.columns import listed, quoted
from sidmill.catalog.records import ENTRY_KEY
from sidmill.catalog.tables import Table, first, read_table, readable
from sidmill.errors import InputError
from sidmill.params.data import DataParams

log = logging.getLogger("sidmill")

TITLE_CHARACTERS = 120


@dataclass(frozen=True)
class Catalog:
    """Items in file order. Exactly one of `texts` and `vectors` is there, and no series holds a null."""

    keys: pl.Series  # String, unique
    texts: pl.Series | None = None  # what to embed
    titles: pl.Series | None = None  # short, for display
    vectors: np.ndarray | None = None  # N × d, float16 or float32, finite; may be mapped and read-only
    positional: bool = False  # the keys are the row numbers of a bare matrix

    def __len__(self) -> int:
        return len(self.keys)


def read_catalog(params: DataParams) -> Catalog:
    """The catalog at `params.path`, or the demo catalog."""
    if params.path is None:
        films = demo.films(params.as_of)
        return _from_text(films["key"], [text.clean(films["title"]), text.clean(films["genres"])])
    path = Path(params.path).expanduser()
    if params.as_of and not params.interactions:
        log.warning("data.as_of has no effect: it cuts only the demo catalog and interactions.")
    if path.suffix.lower() in vectors.MATRICES:
        matrix = vectors.read_matrix(path)
        log.info(f"{path}: {len(matrix):,} vectors of {matrix.shape[1]} dimensions. Keys are row numbers from 0.")
        return _from_matrix(matrix)
    given = filter(None, [params.key_column, params.vector_column, *(params.text_columns or ())])
    names = {*columns.KEY, *columns.TITLE, *columns.DETAILS, *columns.VECTOR, *map(columns.plain, given)}
    with readable(path):
        return _from_table(read_table(path, params.encoding, names), params)


def from_vectors(array: Any) -> Catalog:
    """A catalog of the rows of a numpy array or torch tensor."""
    return _from_matrix(vectors.checked(array, "vectors"))


def _from_matrix(matrix: np.ndarray) -> Catalog:
    keys = pl.int_range(len(matrix), eager=True).cast(pl.String).alias("key")
    return Catalog(keys, vectors=matrix, positional=True)


def _from_text(keys: pl.Series, fields: list[pl.Series]) -> Catalog:
    texts = text.join(fields)
    return Catalog(keys, texts, _short(fields[0].zip_with(fields[0] != "", texts)))


def _short(titles: pl.Series) -> pl.Series:
    return titles.str.slice(0, TITLE_CHARACTERS).alias("title")


def _from_table(table: Table, params: DataParams) -> Catalog:
    limits.check_count(table.path, table.height, limits.MAX_ITEMS, "items")
    key = _key_column(table, params)
    fields, vector = _content_columns(table, params, key)
    keys = _unique_keys(table, key)
    if vector:
        fields = fields[:1]
        titles = _short(text.clean(table.column(fields[0]))) if fields else None
        catalog = Catalog(keys, titles=titles, vectors=vectors.read_column(table, vector))
    else:
        catalog = _from_text(keys, [text.clean(table.column(name)) for name in fields])

    content = f"vectors from {quoted(vector)}" if vector else f"text from {listed(fields)}"
    unused = [name for name in table.columns if name not in (key, vector, *fields)]
    rest = f" Not used: {listed(unused)}." if unused else ""
    source = "the entries' names" if key == ENTRY_KEY else quoted(key)
    log.info(f"{table.path}: {table.height:,} items, keys from {source}, {content}.{rest}")
    if catalog.texts is not None and (row := first(empty := catalog.texts == "")) is not None:
        if empty.all():
            raise InputError(f"{table.path}: no item has any {content}. Name other columns with data.text_columns.")
        log.warning(
            f"{table.path}: {empty.sum():,} item(s) have no text, first on {table.place(row)}. "
            "They get IDs, which say nothing about them."
        )
    return catalog


def _key_column(table: Table, params: DataParams) -> str:
    param = "data.key_column"
    if params.key_column:
        return columns.named(table.columns, params.key_column, param, table.path)
    if ENTRY_KEY in table.columns:
        return ENTRY_KEY
    if found := columns.usual(table.columns, columns.KEY, param, table.path) or columns.only_id(table.columns):
        return found
    raise columns.missing("key", table.columns, param, table.path)


def _content_columns(table: Table, params: DataParams, key: str) -> tuple[list[str], str | None]:
    """The text columns, and the vector column if it is to be used. What the params name wins over what is found."""
    text_param, vector_param = "data.text_columns", "data.vector_column"
    vector = None
    if params.vector_column:
        vector = columns.named(table.columns, params.vector_column, vector_param, table.path)
    if params.text_columns:
        return [columns.named(table.columns, name, text_param, table.path) for name in params.text_columns], vector

    vector = vector or columns.usual(table.columns, columns.VECTOR, vector_param, table.path)
    groups = [columns.TITLE, *([name] for name in columns.DETAILS)]
    found = [name for group in groups if (name := columns.usual(table.columns, group, text_param, table.path))]
    fields = [name for name in found if name != vector and not vectors.holds_vectors(table, name)]
    if fields or vector:
        return fields, vector

    others = [name for name in table.columns if name != key]
    lists = [name for name in others if vectors.holds_vectors(table, name)]
    if len(lists) > 1:
        raise InputError(f"{table.path}: any of {listed(lists)} could be the vectors. Choose with {vector_param}.")
    if lists:
        return [], lists[0]
    if len(others) == 1 and text.clean(table.column(others[0])).str.contains(r"\p{L}{2}").any():  # words, not a price
        return others, None
    raise columns.missing("text or vector", table.columns, f"{text_param} or {vector_param}", table.path)


def _unique_keys(table: Table, name: str) -> pl.Series:
    keys = table.keys(name, "key").alias("key")
    if (row := first(keys.str.len_chars() > limits.MAX_KEY_CHARACTERS)) is not None:
        raise table.error(row, f"the key is over the limit of {limits.MAX_KEY_CHARACTERS:,} characters.")
    if (row := first(~keys.is_first_distinct())) is not None:
        earlier = table.place(first(keys == keys[row]) or 0)
        raise table.error(row, f"key {quoted(keys[row])} also appears on {earlier}. Keys must be unique.")
    if (row := first(padded := keys != keys.str.strip_chars())) is not None:
        log.warning(
            f"{table.path}: {padded.sum():,} key(s) start or end with a space, first {quoted(keys[row])} on "
            f"{table.place(row)}. Keys are kept as typed, spaces included."
        )
    return keys
