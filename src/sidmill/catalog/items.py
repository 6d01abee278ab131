"""A catalog file or table as keys, with the text or the vector of each item."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from typing import Any

import numpy as np
import polars as pl

from sidmill.catalog import columns, demo, limits, roles, tables, text, vectors
from sidmill.catalog.columns import listed, plain, quoted
from sidmill.catalog.records import ENTRY_KEY
from sidmill.catalog.source import Layout, suffix
from sidmill.catalog.sources import TEXT, Source, labels, of_texts, read_source
from sidmill.catalog.tables import Table, first, is_empty, readable
from sidmill.errors import InputError
from sidmill.params.data import DataParams

log = logging.getLogger("sidmill")

TITLE_CHARACTERS = 120


@dataclass(frozen=True)
class Catalog:
    """Items in file order. Exactly one of `texts`, `vectors` and `sources` is there, and no series holds a null."""

    keys: pl.Series  # String, unique
    texts: pl.Series | None = None  # what to embed
    titles: pl.Series | None = None  # short, for display
    vectors: np.ndarray | None = None  # N × d, float16 or float32, finite; may be mapped and read-only
    sources: tuple[Source, ...] = ()
    prefixes: tuple[pl.Series, ...] = ()  # each item's value in each prefix column
    positional: bool = False  # the keys are the row numbers of a bare matrix
    key_column: str | None = None
    name: str = "the demo catalog"  # in messages

    def __len__(self) -> int:
        return len(self.keys)

    def take(self, rows: np.ndarray) -> "Catalog":
        parts = {name: getattr(self, name) for name in ("keys", "texts", "titles", "vectors")}
        return replace(
            self,
            **{name: values[rows] for name, values in parts.items() if values is not None},
            sources=tuple(source.take(rows) for source in self.sources),
            prefixes=tuple(values.gather(rows) for values in self.prefixes),
        )


@dataclass(frozen=True)
class Reading:
    """What the model, and the release that a catalog is to follow, ask of it."""

    prefix_columns: Sequence[str] = ()
    legacy: bool = False  # find keys and text as for the first releases, whose items would otherwise look edited
    before: DataParams = DataParams()  # noqa: RUF009  # the columns named here are taken where the file has them


def read_catalog(params: DataParams, given: Any = None, keys: Any = None, reading: Reading | None = None) -> Catalog:
    """The catalog at `params.path`, or the demo catalog, or the one `given`: a table, or a matrix and its `keys`."""
    reading = reading or Reading()
    if given is None and params.path is None:
        given = demo.films(params.as_of)
        if not (params.sources or reading.prefix_columns):
            return _from_text(given["key"], [text.clean(given["title"]), text.clean(given["genres"])])
    elif params.as_of and not params.interactions and given is None:
        log.warning("data.as_of has no effect: it cuts only the demo catalog and interactions.")
    given = params.path if given is None else given
    table = _table(params, given, keys, reading)
    if table.nameless and reading.before.columns:
        table = _table(params.model_copy(update={"columns": reading.before.columns}), given, keys, reading)
    limits.check_count(table.path, table.height, limits.MAX_ITEMS, "items")
    with readable(table.path):
        return _from_table(table, _as_before(table, params, reading.before), reading)


def _as_before(table: Table, params: DataParams, before: DataParams) -> DataParams:
    for group in [{"key_column"}, {"text_columns", "vector_column"}]:
        old = before.model_dump(include=group, exclude_none=True)
        there = {*map(plain, roles.named(DataParams(**old)))} <= {*map(plain, table.columns)}
        if there and not params.model_dump(include=group, exclude_none=True):
            params = params.model_copy(update=old)
    return params


def _table(params: DataParams, given: Any, keys: Any, reading: Reading) -> Table:
    if keys is not None:
        if isinstance(given, str | PathLike | Mapping) or isinstance(keys, str | set) or not hasattr(keys, "__len__"):
            raise InputError("keys: give a list with a key for each row of a matrix. A table has a key column.")
        arrays = {"keys": vectors.as_column(keys, "keys", "vectors"), vectors.BARE: vectors.checked(given, "vectors")}
        return vectors.from_arrays(arrays, "vectors")
    if tables.is_frame(given):
        return tables.from_frame(given, "catalog")
    if not isinstance(given, str | PathLike):
        return vectors.from_arrays(given, "vectors")
    if suffix(str(given)) in vectors.MATRICES:
        return vectors.read_arrays(str(given))
    named = [*roles.named(params), *roles.named(reading.before)]
    names = {*columns.KEY, *columns.TITLE, *columns.DETAILS, *columns.VECTOR, *map(plain, named)}
    layout = Layout(names, params.encoding, params.separator, params.columns, "data.columns", False, not reading.legacy)
    return tables.read_table(str(given), layout)


def _from_text(keys: pl.Series, fields: list[pl.Series]) -> Catalog:
    texts = text.join(fields)
    return Catalog(keys, texts, _short(fields[0].zip_with(fields[0] != "", texts)))


def _short(titles: pl.Series) -> pl.Series:
    return titles.str.slice(0, TITLE_CHARACTERS).alias("title")


def _from_table(table: Table, params: DataParams, reading: Reading) -> Catalog:
    if table.nameless:
        roles.check_nameless(table, params)
    key = roles.key_column(table, params, reading.legacy)
    prefixes = [
        columns.named(table.columns, name, "model.prefix_columns", table.path) for name in reading.prefix_columns
    ]
    sources = {
        name: columns.named(table.columns, name, "data.sources", table.path)
        for name in params.sources or ()
        if name != TEXT
    }
    vector: list[str] = []
    if params.sources:
        fields = roles.fields_beside(table, params, key, [*sources.values()])
    else:
        fields, vector = roles.content_columns(table, params, key, reading.legacy, prefixes)
    embedded = TEXT in params.sources if params.sources else not vector  # otherwise the text gives only titles
    used = [*(fields if embedded else ()), *vector, *sources.values(), *prefixes]
    if key is None:
        keys = (pl.int_range(table.height, eager=True) + (params.first_key or 0)).cast(pl.String).alias("key")
    else:
        table = tables.complete(table, {key: "key"}, params.incomplete_rows == "skip")
        table, keys = _one_row_each(table, key, fields if embedded else used, used, params.repeated_keys)

    words = [table.column(name) for name in (fields if embedded else fields[:1])]
    words = [text.clean(values if reading.legacy else text.unprinted(values)) for values in words]
    catalog, content = _from_text(keys, words) if words else Catalog(keys), f"text from {listed(fields)}"
    if params.sources:
        found = tuple(
            read_source(table, name, sources[name], each)
            if name != TEXT
            else of_texts(name, "text", each.weight, text.join(words))
            for name, each in params.sources.items()
        )
        catalog = replace(catalog, texts=None, sources=found)
        content = ", ".join(source.described(listed(fields)) for source in found)
    elif vector:
        spread = len(vector) > 1 or (key is None and not table.matrices)
        matrix = vectors.read_spread(table, vector) if spread else vectors.read_column(table, vector[0])[0]
        span = quoted(vector[0]) + (f" to {quoted(vector[-1])}" if len(vector) > 1 else "")
        catalog = replace(catalog, texts=None, vectors=matrix)
        content = f"vectors of {matrix.shape[1]} dimensions" + ("" if vector == [vectors.BARE] else f" from {span}")

    values = (labels(table, column).alias(name) for column, name in zip(prefixes, reading.prefix_columns, strict=True))
    catalog = replace(catalog, prefixes=tuple(values), positional=key is None, key_column=key, name=str(table.path))
    rest = f" Prefixes from {listed(prefixes)}." if prefixes else ""
    if unused := [name for name in table.columns if name not in {key, *used}]:
        rest += f" Not used: {listed(unused)}." + (
            " To use the text too, set data.sources." if vector and fields else ""
        )
    _report(table, catalog, content, rest)
    return catalog


def _report(table: Table, catalog: Catalog, content: str, rest: str) -> None:
    """Say what was read, and which items have no content."""
    origins = {None: f"row numbers from {catalog.keys[0]}", ENTRY_KEY: "the entries' names"}
    origin = origins.get(catalog.key_column) or quoted(catalog.key_column)
    log.info(f"{table.path}: {table.height:,} items, keys from {origin}, {content}.{rest}")
    if catalog.vectors is not None:
        return
    present = [source.present for source in catalog.sources] if catalog.texts is None else [catalog.texts != ""]
    if (lacking := ~np.any([np.asarray(each) for each in present], 0)).all():
        raise InputError(f"{table.path}: no item has any {content}. Name other columns with data.text_columns.")
    if lacking.any():
        log.warning(
            f"{table.path}: {lacking.sum():,} item(s) have no {'source' if catalog.sources else 'text'}, first on "
            f"{table.place(int(lacking.argmax()))}. They get IDs, which say nothing about them."
        )


def _one_row_each(table: Table, name: str, main: list[str], used: list[str], repeats: str) -> tuple[Table, pl.Series]:
    """The table with one row for each key, and the keys.

    A repeat is dropped if its `used` cells are another row's, or if the `main` ones, with which those start, are empty.
    """
    keys = table.keys(name, "key").alias("key")
    if (row := first(keys.str.len_chars() > limits.MAX_KEY_CHARACTERS)) is not None:
        raise table.error(row, f"the key is over the limit of {limits.MAX_KEY_CHARACTERS:,} characters.")
    doubts = {
        "start or end with a space": (r"^\s|\s$", "Keys are kept as typed, spaces included."),
        "look rounded by a spreadsheet": (r"^\d([.,]\d+)?E\+\d\d$", "Format the column as text, and export it again."),
    }
    for doubt, (pattern, advice) in doubts.items():
        if (row := first(odd := keys.str.contains(pattern))) is not None:
            where = f"first {quoted(keys[row])} on {table.place(row)}"
            log.warning(f"{table.path}: {odd.sum():,} key(s) {doubt}, {where}. {advice}")
    if not (repeated := keys.is_duplicated()).any():
        return table, keys

    twins = table.only(repeated)
    cells = [twins.column(column).alias(f"cell {index}") for index, column in enumerate(used)]
    rows = pl.DataFrame([keys.filter(repeated), *cells]).with_columns(
        row=repeated.arg_true(), blank=pl.all_horizontal(*map(is_empty, cells[: len(main)]), True)
    )
    filled = rows.filter(~pl.col("blank") | pl.col("blank").all().over("key") & pl.col("key").is_first_distinct())
    versions = filled.unique(pl.exclude("row"), keep="first", maintain_order=True)
    if repeats == "refuse" and (row := first(~versions["key"].is_first_distinct())) is not None:
        earlier = table.place(first(keys == versions["key"][row]) or 0)
        raise table.error(
            versions["row"][row],
            f"key {quoted(versions['key'][row])} also appears on {earlier}. Keys must be unique. "
            "To keep one row of each, set data.repeated_keys to first or last.",
        )
    chosen = filled.unique("key", keep="last" if repeats == "last" else "first")["row"]
    kept = (~repeated).scatter(chosen.sort(), True)
    how = "that repeat a key and add nothing to its item" if len(versions) == len(chosen) else "that repeat a key"
    log.warning(f"{table.path}: skipped {(~kept).sum():,} row(s) {how}, first on {table.place(first(~kept) or 0)}.")
    return table.only(kept), keys.filter(kept)
