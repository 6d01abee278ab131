"""A catalog made from the log, for a shop whose product names are only in its orders."""

import logging
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import polars as pl

from sidmill.addresses import redacted
from sidmill.catalog import columns, filters, items
from sidmill.catalog.interactions import read_log_table
from sidmill.catalog.items import Catalog, ReadOptions
from sidmill.catalog.keys import restored
from sidmill.catalog.log_roles import Roles, find_roles
from sidmill.catalog.returns import returned
from sidmill.catalog.roles import has_content
from sidmill.catalog.sources import labels
from sidmill.catalog.users import identities
from sidmill.errors import InputError, listed, quoted
from sidmill.migrate.titles import with_ends
from sidmill.params.data import DataParams
from sidmill.tables import limits
from sidmill.tables.files import is_remote
from sidmill.tables.names import plain
from sidmill.tables.table import Table, complete, is_empty, is_frame, readable
from sidmill.tables.times import end_of_day, read_times

log = logging.getLogger("sidmill")

FROM_LOG = "log"  # among a release's `columns`, the log's item column if its catalog was made from the log
PRICE = ("unitprice", "price", "lineitemprice", "itemprice")
FREE = r"^\s*(\p{Sc}?\s*-.*|\D*0[^1-9]*)$"  # zero or less
LEAD = 2  # a release's own title gives way only to one that is more than this many times as common


@dataclass(frozen=True)
class _Items(Table):
    """Its rows are in no file. Its first column has their keys."""

    def place(self, row: int) -> str:
        return f"item {quoted(self.column(self.columns[0])[row])}"


def is_same_input(catalog: Any, interactions: Any) -> bool:
    """Whether the two are one table, or one file, folder or glob however it is spelt."""
    if is_frame(catalog) or is_frame(interactions):
        return catalog is interactions or (type(catalog) is type(interactions) and _equal(catalog, interactions))
    if not all(isinstance(each, str | os.PathLike) for each in (catalog, interactions)):
        return False
    paths = map(os.fspath, (catalog, interactions))
    return (
        len({redacted(path).rstrip("/") if is_remote(path) else Path(path).expanduser().resolve() for path in paths})
        == 1
    )


def _equal(one: Any, other: Any) -> bool:
    return hasattr(one, "equals") and bool(one.equals(other))


def read_log_items(params: DataParams, given: Any, options: ReadOptions, also_log: bool) -> Catalog | None:
    """An item for each key that was bought, in the order of the keys. `given` is a table, or None for `params.path`.

    Unless it is `also_log`, the input may as well be a plain catalog, and then the result is None.
    """
    if params.repeated_keys != "refuse" or not (also_log or FROM_LOG in options.columns):
        return None
    source = params.path if given is None else given
    if not (isinstance(source, str) or is_frame(source)):
        return None
    names = params.interaction_columns or params.columns or options.before.interaction_columns
    params = params.model_copy(update={"interactions": params.path, "interaction_columns": names})
    known = Catalog(pl.Series(dtype=pl.String), key_column=next(iter(options.columns.get(FROM_LOG, ())), None))
    try:
        table = read_log_table(params, given)
        with readable(table.path):
            roles = find_roles(table, params, known)
    except InputError:
        if also_log:
            raise
        return None
    # Shopify's "Name" is the order's.
    if titles := [name for name in table.columns if plain(name) == "lineitemname"]:
        options = replace(options, columns={"text": titles, **options.columns})
    with readable(table.path):
        if not roles.item:
            raise columns.missing("item", table.columns, "data.item_column", table.path, "data.interaction_columns")
        if not has_content(table, params, options.columns):
            raise InputError(
                f"{table.path}: it is both the catalog and the log, but has no column of the items' text among "
                f"{listed(table.columns)}. Name one with data.text_columns, or give a catalog of its own."
            )
        met = filters.Filtered(inherited=params.filter == options.before.filter)
        kept, met = filters.passing(table, params, [filters.CATALOG, filters.LOG], met)
        table = table if kept.all() else table.only(kept)
        rows = replace(table, grid=False)
        if params.incomplete_rows == "skip":
            rows = rows.only(~is_empty(rows.column(roles.item)))
        rows = complete(rows, {roles.item: "item"}, False)
        keys = _keys(rows, roles.item, params, options)
        bought = _bought(rows, roles) & _in_time(rows, roles.time, params)
    if not bought.any():
        when = f" by data.as_of, {params.as_of}" if params.as_of else ""
        raise InputError(f"{table.path}: no row is a purchase{when}, so there is no item.")

    def merge(table: Table, fields: list[str], used: list[str]) -> tuple[Table, pl.Series]:
        return _most_common(table, keys.filter(bought), fields, used, options)

    params = params.model_copy(update={"key_column": roles.item})
    catalog = items.from_table(rows.only(bought), params, options, source, merge)
    left_out = keys.filter(~bought & ~keys.is_in(catalog.keys.implode())).unique()
    rest = f" Left out {len(left_out):,} item(s) that nobody has bought." if len(left_out) else ""
    log.info(f"{table.path}: the catalog is made from the log, with each item's most common text in purchases.{rest}")
    catalog = replace(catalog, columns={**catalog.columns, FROM_LOG: [roles.item]})
    return replace(catalog, filtered=met, left_out=left_out, log_table=table if also_log else None)


def _keys(table: Table, name: str, params: DataParams, options: ReadOptions) -> pl.Series:
    """Each row's key, as the release spells it."""
    keys = table.keys(name, "item").alias("key")
    rows = keys.arg_unique()
    typed = keys.gather(rows)
    if len(long := rows.filter(typed.str.len_chars() > limits.MAX_KEY_CHARACTERS)):
        raise table.error(long[0], f"the key is over the limit of {limits.MAX_KEY_CHARACTERS:,} characters.")
    if options.stored_keys is None or params.exact_keys:
        return keys

    def place(row: int) -> str:
        return f"{table.path}, {table.place(rows[row])}"

    clean = restored(typed, options.stored_keys, place, items.EXACT_KEYS, cased=True)
    return keys if clean.equals(typed) else keys.replace(typed, clean)


def _bought(table: Table, roles: Roles) -> pl.Series:
    """Which rows are purchases: neither returns, nor stock adjustments, which have no price and no user."""
    table = replace(table, lacking={})  # the log says which of these columns every file needs

    def known(name: str | None) -> pl.Series:
        if name is None:
            return pl.repeat(False, table.height, eager=True)
        rows, _, nobody = identities(table.column(name))
        return pl.Series(~nobody[rows])

    orders = table.column(roles.order).cast(pl.String).set(~known(roles.order), None) if roles.order else None
    bought = ~returned(table, roles, orders)
    if price := next((name for usual in PRICE for name in table.columns if plain(name) == usual), None):
        free = table.select(price).select(pl.all().cast(pl.String, strict=False).str.contains(FREE)).collect()
        if not (unpaid := free.to_series().fill_null(False)).all():
            bought &= ~unpaid | known(roles.user)
    return bought


def _in_time(table: Table, time: str | None, params: DataParams) -> pl.Series:
    if params.as_of is None:
        return pl.repeat(True, table.height, eager=True)
    if time:
        dated = ~is_empty(table.column(time))
        times = read_times(table.only(dated), time, params.time_format)
        if times.per_second:
            return dated.scatter(dated.arg_true(), times.ticks // times.per_second < end_of_day(params.as_of))
    raise InputError(f"{table.path}: data.as_of needs dates or Unix times. Set data.time_column or data.time_format.")


def _most_common(
    table: Table, keys: pl.Series, fields: list[str], used: list[str], options: ReadOptions
) -> tuple[Table, pl.Series]:
    """For each key, its most common value in each `used` column. Of values that tie, the first in sorted order wins."""
    stored = options.stored_items
    merged = keys.unique().sort().to_frame("key")
    limits.check_count(table.path, len(merged), limits.MAX_ITEMS, "items")
    chosen = []
    for name in used:
        cells = table.column(name)
        counts = pl.DataFrame({"key": keys, "cell": cells}).filter(~is_empty(cells)).group_by("key", "cell").len()
        if cells.dtype == pl.String or not (cells.dtype.is_nested() or cells.dtype == pl.Binary):
            # Cells that differ only in spaces or HTML are one text.
            texts = labels(Table("", counts.lazy(), counts.schema, len(counts)), "cell")
            counts = counts.group_by("key", texts.alias("label")).agg(pl.min("cell"), pl.sum("len"))
        else:
            counts = counts.with_columns(label="cell")
        votes, label = pl.col("len").cast(pl.Float64), pl.col("label")
        held = (
            "title" if name in fields[:1] else next((p for p in options.prefix_columns if plain(p) == plain(name)), "")
        )
        if stored is not None and held in stored.columns and counts["label"].dtype == pl.String:
            counts = counts.join(stored.select("key", held=held), "key", how="left")
            title = label.str.head(items.TITLE_CHARACTERS)
            same = title == with_ends(pl.col("held"), title) if name in fields[:1] else label == pl.col("held")
            votes = pl.when(same).then(votes * LEAD + 0.5).otherwise(votes)
        best = counts.sort(-votes, "label").unique("key", keep="first").select("key", "cell")
        chosen.append(merged.join(best, "key", how="left", maintain_order="left")["cell"].alias(name))
    frame = pl.DataFrame([merged["key"].alias("\0key"), *chosen])
    found = _Items(table.path, frame.lazy(), frame.schema, len(frame), number_cells=table.number_cells)
    return found, merged["key"]
