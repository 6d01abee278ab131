"""Who met which item, and in what order."""

import logging
from datetime import date
from pathlib import Path

import polars as pl

from sidmill.catalog import columns, demo, limits
from sidmill.catalog.columns import listed, quoted
from sidmill.catalog.tables import Table, first, read_table, readable
from sidmill.catalog.times import Times, end_of_day, read_times
from sidmill.errors import InputError
from sidmill.params.data import DEMO, DataParams

log = logging.getLogger("sidmill")


def read_interactions(params: DataParams, keys: pl.Series, user_keys: bool = False) -> pl.DataFrame | None:
    """The interactions with items in `keys`, by user and then oldest first, or None if the params name none.

    `user` (UInt32) counts from 0 in order of first appearance. `item` (UInt32) is a row of `keys`. `time` (Int64) is
    in Unix seconds where the file gives dates, the file's own number where it does not, and null where it has only
    an order. Ties keep file order. With `user_keys`, `user_key` is the user as the file names them.
    """
    frame = _read(params, keys)
    return frame if frame is None or user_keys else frame.drop("user_key")


def _read(params: DataParams, keys: pl.Series) -> pl.DataFrame | None:
    if params.interactions is None:
        return None
    if params.interactions == DEMO:
        if params.path is not None:
            raise InputError(
                f'data.interactions is "{DEMO}", the ratings of the demo catalog, but data.path is {params.path}. '
                "Set data.interactions to your own file, or to null."
            )
        ratings = demo.ratings(params.as_of)
        return _histories("Demo ratings", ratings["user"], ratings["key"], Times(ratings["time"], 1), keys, None)

    given = filter(None, [params.user_column, params.item_column, params.time_column, params.key_column])
    names = {*columns.USER, *columns.ITEM, *columns.TIME, *map(columns.plain, given)}
    table = read_table(Path(params.interactions).expanduser(), params.encoding, names)
    limits.check_count(table.path, table.height, limits.MAX_INTERACTIONS, "interactions")
    user, item, time = _find_columns(table, params)
    with readable(table.path):
        users, items = table.keys(user, "user"), table.keys(item, "item")
        times = read_times(table, time, params.time_format) if time else None
    order = f"times from {quoted(time)}" if time else "oldest first as in the file"
    if times and not times.per_second:
        order += ", which are not Unix times and give only an order"
    log.info(
        f"{table.path}: {table.height:,} interactions, users from {quoted(user)}, items from {quoted(item)}, {order}."
    )
    if not time and (unused := [name for name in table.columns if name not in (user, item)]):
        log.warning(f"{table.path}: no time column. If it is among {listed(unused)}, name it with data.time_column.")
    return _histories(str(table.path), users, items, times, keys, params.as_of)


def _find_columns(table: Table, params: DataParams) -> tuple[str, str, str | None]:
    free = table.columns

    def take(given: str | None, names: tuple[str, ...], param: str) -> str | None:
        if given:
            given = columns.named(free, given, param, table.path)
        found = given or columns.usual(free, names, param, table.path)
        if found:
            free.remove(found)
        return found

    user = take(params.user_column, columns.USER, "data.user_column")
    if not user:
        raise columns.missing("user", table.columns, "data.user_column", table.path)
    as_in_catalog = columns.plain(params.key_column or "id")  # here a bare "id" names the interaction
    names = columns.ITEM if as_in_catalog == "id" else (as_in_catalog, *columns.ITEM)
    item = take(params.item_column, names, "data.item_column") or columns.only_id(free)
    if not item:
        raise columns.missing("item", table.columns, "data.item_column", table.path)
    left = set(map(columns.plain, free))
    if not params.time_column and {"date", "time"} <= left and "timestamp" not in left:
        raise InputError(f"{table.path}: it has a date and a time column. Join them, or choose with data.time_column.")
    return user, item, take(params.time_column, columns.TIME, "data.time_column")


def _histories(
    source: str, users: pl.Series, items: pl.Series, times: Times | None, keys: pl.Series, as_of: date | None
) -> pl.DataFrame:
    rows = _rows(items, keys)
    if (unknown := first(rows.is_null())) is not None:
        if rows.null_count() == len(rows):
            raise InputError(
                f"{source}: no item is in the catalog. Items here look like {quoted(items[0])}, and the catalog's "
                f"keys like {quoted(keys[0])}. Check data.item_column and data.key_column."
            )
        strangers = items.filter(rows.is_null()).n_unique()
        log.warning(
            f"{source}: left out {rows.null_count():,} of {len(rows):,} interactions, whose "
            f"{strangers:,} item(s) are not in the catalog, first {quoted(items[unknown])}."
        )
    frame = pl.DataFrame({"user": users.str.strip_chars(), "item": rows})
    frame = frame.with_columns(ticks=times.ticks if times else pl.lit(None, pl.Int64)).drop_nulls("item")
    frame = frame.with_columns(time=(pl.col("ticks") // ((times and times.per_second) or 1)).cast(pl.Int64))
    if as_of is not None:
        if not (times and times.per_second):
            raise InputError(
                f"{source}: data.as_of needs dates or Unix times, and this file has neither. "
                "Set data.time_column or data.time_format, or leave data.as_of out."
            )
        before = len(frame)
        frame = frame.filter(pl.col("time") < end_of_day(as_of))
        if frame.is_empty():
            raise InputError(f"{source}: every interaction is later than data.as_of, {as_of}.")
        log.info(f"{source}: left out {before - len(frame):,} interactions later than {as_of}.")
    frame = frame.with_columns(user_key="user", user=_rows(frame["user"], frame["user"].unique(maintain_order=True)))
    return frame.sort("user", "ticks", maintain_order=True).select("user", "item", "time", "user_key")


def _rows(values: pl.Series, keys: pl.Series) -> pl.Series:
    """The row of each value in `keys`, or null. Spaces at either end matter only where they tell two keys apart."""
    if not (bare := keys.str.strip_chars()).is_duplicated().any():
        values, keys = values.str.strip_chars(), bare
    index = keys.to_frame("key").with_row_index("row")
    return values.to_frame("key").join(index, on="key", how="left", maintain_order="left")["row"].cast(pl.UInt32)
