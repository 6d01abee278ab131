"""A catalog file or table as keys, with the text or the vector of each item."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from os import PathLike
from typing import Any

import numpy as np
import polars as pl

from sidmill.catalog import columns, demo, filters, roles
from sidmill.catalog.image_roots import ImageRoots
from sidmill.catalog.keys import restored
from sidmill.catalog.rules import CURRENT, Rules
from sidmill.catalog.sources import TEXT, Source, labels, read_source, text_source
from sidmill.catalog.totals import without_totals
from sidmill.errors import InputError, listed, quoted
from sidmill.params.data import DataParams
from sidmill.tables import limits, matrices, text, vectors
from sidmill.tables.formats import read_table
from sidmill.tables.names import plain
from sidmill.tables.records import ENTRY_KEY
from sidmill.tables.table import Layout, Table, complete, first, from_frame, is_empty, is_frame, readable

log = logging.getLogger("sidmill")

TITLE_CHARACTERS = 1000  # more than a title has. It cuts only a description that stands in for one
EXACT_KEYS = "If it is a key of its own, set data.exact_keys to true."

# From a table, its text columns and all the columns in use, to a table with one row for each key, and the keys.
Merge = Callable[[Table, list[str], list[str]], tuple[Table, pl.Series]]


@dataclass(frozen=True)
class Catalog:
    """Items in file order. Exactly one of `texts`, `vectors` and `sources` is there, and no series holds a null."""

    keys: pl.Series  # String, unique
    texts: pl.Series | None = None  # what to embed
    titles: pl.Series | None = None  # for display
    vectors: np.ndarray | None = None  # N × d, float16 or float32, finite; may be mapped and read-only
    sources: tuple[Source, ...] = ()
    prefixes: tuple[pl.Series, ...] = ()  # each item's value in each prefix column
    positional: bool = False  # the keys are the row numbers of a bare matrix
    key_column: str | None = None
    columns: roles.Columns = field(default_factory=dict)  # the names of those read as "key", "text" and "vector"
    name: str = "the demo catalog"  # in messages
    filtered: filters.Filtered | None = None  # None if only its keys are known
    left_out: pl.Series | None = None  # the keys of items that were read and not kept
    log_table: Table | None = None  # the rows that pass the filter, if it was made from the log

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
class ReadOptions:
    """What the model, and the release that a catalog is to follow, ask of it."""

    prefix_columns: Sequence[str] = ()
    rules: Rules = CURRENT
    before: DataParams = DataParams()  # noqa: RUF009  # the columns named here are taken where the file has them
    sources: Sequence[Mapping[str, Any]] = ()  # as `fuse` described them
    columns: roles.Columns = field(default_factory=dict)  # as `Catalog.columns`: these are not sought again
    # The release's keys, retired ones too, or none for a first fit. None only passes keys on, as they are typed.
    stored_keys: pl.Series | None = None
    stored_items: pl.DataFrame | None = None  # each one's `key`, `title` and prefix columns, if it was made from a log


def read_catalog(
    params: DataParams, given: Any = None, keys: Any = None, options: ReadOptions | None = None
) -> Catalog:
    """The catalog at `params.path`, or the demo catalog, or the one `given`: a table, or a matrix and its `keys`."""
    options = options or ReadOptions()
    if given is None and params.path is None:
        given = demo.films(params.as_of)
        if not (params.sources or options.prefix_columns or params.filter):
            return _from_text(given["key"], [text.clean(given["title"]), text.clean(given["genres"])])
    elif params.as_of and not params.interactions and given is None:
        log.warning("data.as_of has no effect: it cuts only the demo catalog and interactions.")
    given = params.path if given is None else given
    table = _table(params, given, keys, options)
    if table.nameless and options.before.columns:
        table = _table(params.model_copy(update={"columns": options.before.columns}), given, keys, options)
    limits.check_count(table.path, table.height, limits.MAX_ITEMS, "items")
    return from_table(table, params, options, given)


def from_table(
    table: Table, params: DataParams, options: ReadOptions, given: Any, merge: Merge | None = None
) -> Catalog:
    """The items of a `table` that was read from `given`. With `merge`, its rows are filtered already."""
    file = str(given) if isinstance(given, str | PathLike) else None
    roots = ImageRoots.around(file, [*params.image_roots, *options.before.image_roots], options.before.path)
    with readable(table.path):
        return _from_table(table, _as_before(table, params, options.before), options, roots, merge)


def _as_before(table: Table, params: DataParams, before: DataParams) -> DataParams:
    for group in [{"key_column"}, {"text_columns", "vector_column"}]:
        old = before.model_dump(include=group, exclude_none=True)
        there = {*map(plain, roles.named(DataParams(**old)))} <= {*map(plain, table.columns)}
        if there and not params.model_dump(include=group, exclude_none=True):
            params = params.model_copy(update=old)
    return params


def _table(params: DataParams, given: Any, keys: Any, options: ReadOptions) -> Table:
    if keys is not None:
        if isinstance(given, str | PathLike | Mapping) or isinstance(keys, str | set) or not hasattr(keys, "__len__"):
            raise InputError("keys: give a list with a key for each row of a matrix. A table has a key column.")
        arrays = {
            "keys": matrices.as_column(keys, "keys", "vectors"),
            matrices.BARE: matrices.checked(given, "vectors"),
        }
        return matrices.from_arrays(arrays, "vectors")
    if is_frame(given):
        return from_frame(given, "catalog")
    if not isinstance(given, str | PathLike):
        return matrices.from_arrays(given, "vectors")
    named = [*roles.named(params), *roles.named(options.before), *chain(*options.columns.values())]
    names = {*columns.KEY, *columns.TITLE, *columns.DETAILS, *columns.VECTOR, *map(plain, named)}
    layout = Layout(names, params.encoding, params.separator, params.columns, "data.columns", columns.USUAL)
    return read_table(str(given), replace(layout, number_formats=options.rules.number_formats))


def _from_text(keys: pl.Series, fields: list[pl.Series]) -> Catalog:
    texts = text.join(fields)
    return Catalog(keys, texts, _short(fields[0].zip_with(fields[0] != "", texts)))


def _short(titles: pl.Series) -> pl.Series:
    return titles.str.slice(0, TITLE_CHARACTERS).alias("title")


def _from_table(
    table: Table, params: DataParams, options: ReadOptions, roots: ImageRoots, merge: Merge | None
) -> Catalog:
    if table.nameless:
        roles.check_nameless(table, params)
    key = roles.key_column(table, params, options.rules, options.columns)
    table = without_totals(table, key, options.stored_keys) if key else table
    numbers = pl.int_range(table.height, eager=True) + (params.first_key or 0)
    filtered, left_out = filters.Filtered(inherited=params.filter == options.before.filter), None
    if params.filter and not merge:
        kept, filtered = filters.passing(table, params, [filters.CATALOG], filtered)
        left_out = (table.column(key) if key else numbers).filter(~kept).cast(pl.String).drop_nulls().unique()
        table, numbers = table.only(kept), numbers.filter(kept)
    prefixes = [
        columns.named(table.columns, name, "model.prefix_columns", table.path) for name in options.prefix_columns
    ]
    sources = {
        name: columns.named(table.columns, name, "data.sources", table.path)
        for name in params.sources or ()
        if name != TEXT
    }
    vector: list[str] = []
    if params.sources:
        fields = roles.fields_beside(table, params, key, [*sources.values()], options.columns)
    else:
        fields, vector = roles.content_columns(table, params, key, options.rules, prefixes, options.columns)
    embedded = TEXT in params.sources if params.sources else not vector  # otherwise the text gives only titles
    used = [*(fields if embedded else ()), *vector, *sources.values(), *prefixes]
    if key is None:
        keys = numbers.cast(pl.String).alias("key")
    elif merge:
        table, keys = merge(table, fields, list(dict.fromkeys([*used, *fields[:1]])))
    else:
        table = complete(table, {key: "key"}, params.incomplete_rows == "skip")
        table, keys = _one_row_each(table, key, fields if embedded else used, used, params, options.stored_keys)

    words = [table.column(name) for name in (fields if embedded else fields[:1])]
    words = [text.clean(text.unprinted(values) if options.rules.printed_lists else values) for values in words]
    words = [text.without_cut_tag(values) if options.rules.cut_tags else values for values in words]
    catalog, content = _from_text(keys, words) if words else Catalog(keys), f"text from {listed(fields)}"
    if params.sources:
        plans = {plan["name"]: plan for plan in options.sources}
        found = tuple(
            read_source(table, name, sources[name], each, plans.get(name, {}), roots, options.rules)
            if name != TEXT
            else text_source(name, "text", each.weight, text.join(words))
            for name, each in params.sources.items()
        )
        catalog = replace(catalog, texts=None, sources=found)
        content = ", ".join(source.described(listed(fields)) for source in found)
    elif vector:
        spread = len(vector) > 1 or (key is None and not table.matrices)
        matrix = vectors.read_spread(table, vector) if spread else vectors.read_column(table, vector[0])[0]
        span = quoted(vector[0]) + (f" to {quoted(vector[-1])}" if len(vector) > 1 else "")
        catalog = replace(catalog, texts=None, vectors=matrix)
        content = f"vectors of {matrix.shape[1]} dimensions" + ("" if vector == [matrices.BARE] else f" from {span}")

    values = (labels(table, column).alias(name) for column, name in zip(prefixes, options.prefix_columns, strict=True))
    catalog = replace(catalog, prefixes=tuple(values), positional=key is None, key_column=key, name=str(table.path))
    read = {"key": [key] if key else [], "text": fields, "vector": vector}
    catalog = replace(catalog, columns={role: names for role, names in read.items() if names})
    catalog = replace(catalog, filtered=filtered, left_out=left_out)
    rest = f" Prefixes from {listed(prefixes)}." if prefixes else ""
    if not merge and (unused := [name for name in table.columns if name not in {key, *used}]):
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


def _one_row_each(
    table: Table, name: str, main: list[str], used: list[str], params: DataParams, stored: pl.Series | None
) -> tuple[Table, pl.Series]:
    """The table with one row for each key, and the keys.

    A repeat is dropped if its `used` cells are another row's, or if the `main` ones, with which those start, are empty.
    """
    keys, repeats = table.keys(name, "key").alias("key"), params.repeated_keys
    if (row := first(keys.str.len_chars() > limits.MAX_KEY_CHARACTERS)) is not None:
        raise table.error(row, f"the key is over the limit of {limits.MAX_KEY_CHARACTERS:,} characters.")
    typed = keys
    if stored is not None and not params.exact_keys:
        keys = restored(keys, stored, lambda row: f"{table.path}, {table.place(row)}", EXACT_KEYS)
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
        before, now = first(keys == versions["key"][row]) or 0, versions["row"][row]
        earlier = table.place(before) + (f", as {quoted(typed[before])}" if typed[before] != typed[now] else "")
        raise table.error(
            now,
            f"key {quoted(typed[now])} also appears on {earlier}. Keys must be unique. "
            "To keep one row of each, set data.repeated_keys to first or last.",
        )
    chosen = filled.unique("key", keep="last" if repeats == "last" else "first")["row"]
    kept = (~repeated).scatter(chosen.sort(), True)
    how = "that repeat a key and add nothing to its item" if len(versions) == len(chosen) else "that repeat a key"
    log.warning(f"{table.path}: skipped {(~kept).sum():,} row(s) {how}, first on {table.place(first(~kept) or 0)}.")
    return table.only(kept), keys.filter(kept)
