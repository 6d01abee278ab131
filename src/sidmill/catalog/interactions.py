"""Who met which item, in what order, and how much it counts."""

import logging
import re
from dataclasses import dataclass
from datetime import date
from typing import Any

import polars as pl

from sidmill.catalog import columns, demo, histories, limits, tables
from sidmill.catalog.columns import listed, plain, quoted
from sidmill.catalog.histories import rows_of
from sidmill.catalog.items import Catalog
from sidmill.catalog.records import ENTRY_KEY, ENTRY_LIST
from sidmill.catalog.source import Layout
from sidmill.catalog.tables import Table, first, readable
from sidmill.catalog.times import choose_column, end_of_day, is_dated, read_times
from sidmill.errors import InputError
from sidmill.params.data import DEMO, DataParams

log = logging.getLogger("sidmill")

NAMES_PARAM = "data.interaction_columns"


@dataclass(frozen=True)
class _Roles:
    """Which column holds what. There is an `item` or a `history`, or both."""

    user: str | None  # None if each row is a user's whole history
    item: str | None = None  # an item, or a list of them
    history: tuple[str, ...] = ()  # a list of earlier items, or a column for each
    time: str | None = None
    weight: str | None = None


def read_interactions(
    params: DataParams, catalog: Catalog | pl.Series, given: Any = None, user_keys: bool = False
) -> pl.DataFrame | None:
    """The interactions with the items of `catalog`, or with those keys, by user and then oldest first.

    They are the table `given`, or the file that the params name, or None. `user` (UInt32) counts from 0 in order of
    first appearance. `item` (UInt32) is a row of the catalog. `time` (Int64) is in Unix seconds where the file gives
    dates, the file's own number where it does not, and null where it has only an order. Ties keep file order. `weight`
    (Float32, above 0) is there only if the params ask for it. With `user_keys`, `user_key` is the user as the file
    names them.
    """
    catalog = Catalog(catalog) if isinstance(catalog, pl.Series) else catalog
    if given is not None:
        if not tables.is_frame(given):
            raise InputError("interactions: give the path of a file, or a pandas, Polars or Arrow table.")
        table = tables.from_frame(given, "interactions")
    elif params.interactions is None:
        return None
    elif params.interactions == DEMO:
        if params.path is not None:
            raise InputError(
                f'data.interactions is "{DEMO}", the ratings of the demo catalog, but data.path is {params.path}. '
                "Set data.interactions to your own file, or to null."
            )
        events = demo.ratings(params.as_of).select("user", item="key", ticks="time")
        return _ordered("Demo ratings", events, 1, catalog.keys, None, user_keys)
    else:
        named = [params.user_column, params.item_column, params.time_column, params.history_column, params.key_column]
        names = {*columns.USER, *columns.ITEM, *columns.TIME, *columns.HISTORY, *map(plain, filter(None, named))}
        layout = Layout(names, params.encoding, params.separator, params.interaction_columns, NAMES_PARAM, True)
        table = tables.read_table(params.interactions, layout)
    limits.check_count(table.path, table.height, limits.MAX_INTERACTIONS, "interactions")
    with readable(table.path):
        events, per_second = _events(table, params, catalog)
    if catalog.positional and params.first_key is None:
        _check_counted_from_zero(table, events["item"], catalog.keys)
    return _ordered(str(table.path), events, per_second, catalog.keys, params.as_of, user_keys)


def _events(table: Table, params: DataParams, catalog: Catalog) -> tuple[pl.DataFrame, int | None]:
    """A row of `user`, `item`, `ticks` and perhaps `weight` for each interaction, and the ticks in a second."""
    roles = _told_by_content(table, params, catalog.keys) if table.nameless else _by_name(table, params, catalog)
    lists = bool(roles.item and histories.holds_lists(table, roles.item, catalog.keys))
    needed = {roles.user: "user", None if lists else roles.item: "item", roles.time: "time", roles.weight: "weight"}
    needed.pop(None, None)
    table = tables.complete(table, needed, params.incomplete_rows == "skip")  # type: ignore[arg-type]
    times = read_times(table, roles.time, params.time_format) if roles.time else None
    users = table.keys(roles.user, "user") if roles.user else pl.int_range(table.height, eager=True).cast(pl.String)
    events = (
        users.str.strip_chars().to_frame("user").with_columns(ticks=times.ticks if times else pl.lit(None, pl.Int64))
    )
    if roles.weight:
        events = events.with_columns(weight=_weights(table, roles.weight, params))
    if roles.item:
        items = histories.as_lists(table.column(roles.item)) if lists else table.keys(roles.item, "item")
        events = events.with_columns(item=items)
    if roles.history or lists:
        events = histories.unrolled(table, events, roles.history, catalog.keys)

    sources = listed([*roles.history, *filter(None, [roles.item])])
    order = f"times from {quoted(roles.time)}" if roles.time else "oldest first as in the file"
    if times and not times.per_second:
        order += ", which are not Unix times and give only an order"
    order += f", weights from {quoted(roles.weight)}" if roles.weight else ""
    who = f"users from {quoted(roles.user)}" if roles.user else "a user to each row"
    log.info(f"{table.path}: {len(events):,} interactions, {who}, items from {sources}, {order}.")
    used = {roles.user, roles.item, roles.time, roles.weight, *roles.history}
    unused = [name for name in table.columns if name not in used]
    if not roles.time and unused:
        log.warning(f"{table.path}: no time column. If it is among {listed(unused)}, name it with data.time_column.")
    if more := [name for name in unused if histories.holds_lists(table, name, catalog.keys)]:
        log.warning(f"{table.path}: {listed(more)} lists items, and is not used. See data.history_column.")
    if not roles.weight and (kinds := [name for name in unused if plain(name) in columns.EVENT]):
        log.info(f"{table.path}: every {quoted(kinds[0])} counts alike. To weigh them, set data.event_weights.")
    if events.is_empty():
        raise InputError(f"{table.path}: every list of items is empty.")
    return events, times.per_second if times else None


def _by_name(table: Table, params: DataParams, catalog: Catalog) -> _Roles:
    free = table.columns
    if free == [ENTRY_KEY, ENTRY_LIST] and not (params.weight_column or params.event_weights):
        return _Roles(ENTRY_KEY, ENTRY_LIST)

    def take(given: str | None, names: tuple[str, ...], param: str) -> str | None:
        found = (
            columns.named(free, given, param, table.path) if given else columns.usual(free, names, param, table.path)
        )
        if found:
            free.remove(found)
        return found

    user = take(params.user_column, (*columns.USER, plain(ENTRY_KEY)), "data.user_column")
    gaps = user and not params.user_column and "username" in map(plain, free)
    if gaps and user and tables.is_empty(table.column(user)).any():  # some users have only a name
        user = take(None, ("username",), "data.user_column")
    # Here a bare "id" names the interaction.
    as_in_catalog = {plain(catalog.key_column or params.key_column or "id")} - {"id", "uuid", plain(ENTRY_KEY)}
    item = take(params.item_column, (*as_in_catalog, *columns.ITEM), "data.item_column")
    history = take(params.history_column, (), "data.history_column")
    listing = [name for name in free if histories.holds_lists(table, name, catalog.keys)]
    if not history and not params.item_column:
        usual = [
            name for name in free if plain(name) in columns.HISTORY and histories.holds_items(table, name, catalog.keys)
        ]
        found = usual or [name for name in listing if re.search(r"(?i)hist|prev|past|seq", name)]
        history = take(found[0], (), "data.history_column") if len(found) == 1 else None
    if not item:
        found = [name for name in listing if name != history] or ([] if history else columns.like_ids(free))
        if len(found) > 1:
            found = [name for name in found if histories.holds_items(table, name, catalog.keys)]
        item = take(found[0] if len(found) == 1 else None, columns.TARGET if history else (), "data.item_column")
    if not user and (not history or columns.like_ids(free)):
        raise columns.missing("user", table.columns, "data.user_column", table.path, NAMES_PARAM)
    if not item and not history:
        raise columns.missing("item", table.columns, "data.item_column", table.path, NAMES_PARAM)
    weight = take(params.weight_column, columns.EVENT if params.event_weights else (), "data.weight_column")
    if params.event_weights and not weight:
        raise columns.missing("event type", table.columns, "data.weight_column", table.path, NAMES_PARAM)

    time = take(params.time_column, (), "data.time_column")
    timely = [each for name in columns.TIME if not time and (each := take(None, (name,), "data.time_column"))]
    # A bare "time" is as often a duration.
    doubtful = [plain(name) for name in timely] == ["time"] and not is_dated(table, timely[0], params.time_format)
    if doubtful and (dated := [name for name in free if not columns.like_ids([name]) and is_dated(table, name, None)]):
        raise InputError(f"{table.path}: any of {listed(timely + dated)} could be the time. Set data.time_column.")
    if timely:
        time = choose_column(table, timely, params.time_format) if len(timely) > 1 else timely[0]
    return _Roles(user, item, (history,) if history else (), time, weight)


def _told_by_content(table: Table, params: DataParams, keys: pl.Series) -> _Roles:
    """For a file with no header: a user and an item come first, in either order, or a user and all of a history."""
    advice = f'Name its columns in order with {NAMES_PARAM}, such as "[user, item, rating, timestamp]".'
    names = table.columns
    named = [params.user_column, params.item_column, params.history_column, params.time_column, params.weight_column]
    known = [histories.holds_items(table, name, keys) for name in names[:50]]
    lists = any(histories.holds_lists(table, name, keys) for name in names[2:50])
    if params.event_weights or any(named) or len(names) < 2 or not any(known[:2]) or lists:
        if params.user_column and plain(params.user_column) in map(plain, names):
            return _by_name(table, params, Catalog(keys))
        raise InputError(f"{table.path}: it has no header, as {table.place(0)} is data like the rest. {advice}")
    log.warning(f"{table.path}: it has no header, so its columns are told by what they hold. {advice}")
    if len(names) > 2 and all(known[1:]) and table.column(names[0]).is_unique().all():
        return _Roles(names[0], history=tuple(names[1:]))
    dated = [name for name in names[2:] if is_dated(table, name, params.time_format)]
    if len(dated) > 1:
        raise InputError(f"{table.path}: it has no header, and any of {listed(dated)} could be the time. {advice}")
    user, item = names[:2] if known[1] else names[1::-1]
    return _Roles(user, item, time=dated[0] if dated else None)


def _weights(table: Table, name: str, params: DataParams) -> pl.Series:
    cells = table.column(name)
    if cells.dtype.is_nested():
        raise InputError(f"{table.path}: column {quoted(name)} holds {cells.dtype}, which cannot be a weight.")
    if cells.dtype == pl.Boolean and not params.event_weights:
        return cells.cast(pl.Float32)
    cells = cells.cast(pl.String).str.strip_chars()
    if params.event_weights:
        known = {event.lower(): weight for event, weight in params.event_weights.items()}
        weights = cells.str.to_lowercase().replace_strict(known, default=None, return_dtype=pl.Float32)
        fault = "has no weight in data.event_weights. Give it one, or 0 to leave it out."
    else:
        weights = cells.cast(pl.Float32, strict=False)
        fault = "is not a number from 0 up. For types of event, give each a weight in data.event_weights."
    if (row := first(~(weights.is_finite() & (weights >= 0)).fill_null(False))) is not None:
        raise table.error(row, f"{quoted(cells[row])} in column {quoted(name)} {fault}")
    return weights


def _check_counted_from_zero(table: Table, items: pl.Series, keys: pl.Series) -> None:
    numbers = items.str.strip_chars().cast(pl.Int64, strict=False)
    if keys[0] == "0" and numbers.max() == len(keys) and numbers.min() != 0:
        raise InputError(
            f"{table.path}: its items count from 1, as none is 0 and the last is {len(keys):,}, but the rows of the "
            "vectors count from 0. Set data.first_key to 1 if the first row is item 1, or to 0 if it is item 0."
        )


def _ordered(
    source: str, events: pl.DataFrame, per_second: int | None, keys: pl.Series, as_of: date | None, user_keys: bool
) -> pl.DataFrame:
    items = events["item"]
    rows = rows_of(items, keys)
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
    frame = events.with_columns(item=rows, time=(pl.col("ticks") // (per_second or 1)).cast(pl.Int64)).drop_nulls(
        "item"
    )

    def cut(keep: pl.Expr, which: str) -> pl.DataFrame:
        if (left := frame.filter(keep)).is_empty():
            raise InputError(f"{source}: every interaction is {which}.")
        if len(left) < len(frame):
            log.info(f"{source}: left out {len(frame) - len(left):,} interactions {which}.")
        return left

    if "weight" in frame.columns:
        frame = cut(pl.col("weight") > 0, "of weight 0")
    if as_of is not None:
        if not per_second:
            raise InputError(
                f"{source}: data.as_of needs dates or Unix times, and this file has neither. "
                "Set data.time_column or data.time_format, or leave data.as_of out."
            )
        frame = cut(pl.col("time") < end_of_day(as_of), f"later than data.as_of, {as_of}")
    frame = frame.with_columns(user_key="user", user=rows_of(frame["user"], frame["user"].unique(maintain_order=True)))
    return frame.sort("user", "ticks", maintain_order=True).select(
        "user", "item", "time", pl.col("^weight$"), *["user_key"] * user_keys
    )
