"""Who met which item, in what order, and how much it counts."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import polars as pl

from sidmill.catalog import columns, demo, filters, histories, orders, users
from sidmill.catalog.items import Catalog
from sidmill.catalog.keys import find_rows
from sidmill.catalog.log import Log
from sidmill.catalog.log_roles import CLOCK, NAMES_PARAM, Roles, find_roles
from sidmill.catalog.reading import read_as_before, reading
from sidmill.catalog.returns import returned
from sidmill.errors import InputError, listed, quoted
from sidmill.params.data import DEMO, DataParams
from sidmill.tables import limits
from sidmill.tables.formats import read_table
from sidmill.tables.names import plain
from sidmill.tables.nested import unnested
from sidmill.tables.table import Layout, Table, complete, first, from_frame, is_empty, is_frame, readable
from sidmill.tables.times import end_of_day, read_times

log = logging.getLogger("sidmill")


@dataclass(frozen=True)
class _Rows:
    """A log as its file has it."""

    events: pl.DataFrame  # `user`, `item`'s key, `ticks` and `returned`, and perhaps `weight`, `order` and `step`
    users: pl.DataFrame  # `key` and `guest`
    per_second: int | None  # the ticks in a second, if they are dates
    instants: bool
    by_time: bool  # a user's rows at one time are an order, which the items of a listed history are not
    reading: dict[str, Any] = field(default_factory=dict)


def read_interactions(
    params: DataParams,
    catalog: Catalog | pl.Series,
    given: Any = None,
    user_keys: bool = False,
    stored: Mapping[str, Any] | None = None,
    crawlers: bool = False,
) -> Log | None:
    """The interactions with the items of `catalog`, or with those keys.

    They are the table `given`, or the file that the params name, or None. With `user_keys`, the users have their keys.
    `stored` is the `reading` of an earlier log. With `crawlers`, no account is left out.
    """
    catalog = Catalog(catalog) if isinstance(catalog, pl.Series) else catalog
    met, whole = catalog.filtered or filters.Filtered(inherited=True), catalog.filtered is not None
    if given is None and params.interactions in (None, DEMO):
        filters.check_applied(params, met, catalog.name, whole=False)
        if params.interactions is None:
            return None
        if params.path is not None:
            raise InputError(
                f'data.interactions is "{DEMO}", the ratings of the demo catalog, but data.path is {params.path}. '
                "Set data.interactions to your own file, or to null."
            )
        events = demo.ratings(params.as_of).select("user", item="key", ticks="time")
        numbers, people = users.with_guests("Demo ratings", events["user"], [])
        rows = _Rows(events.with_columns(user=numbers, returned=False), people, 1, instants=True, by_time=True)
        return _as_log("Demo ratings", rows, catalog, params, user_keys, crawlers)
    table, params = read_as_before(params, stored or {}, lambda each: catalog.log_table or read_log_table(each, given))
    if stored and not whole:
        met = filters.Filtered(inherited=params.filter == stored["params"].get("filter"))
    with readable(table.path):
        if params.filter and not catalog.log_table:
            kept, met = filters.passing(table, params, [filters.LOG], met)
            table = table.only(kept)
        filters.check_applied(params, met, table.path, whole)
        rows = _events(table, params, catalog)
    return _as_log(str(table.path), rows, catalog, params, user_keys, crawlers)


def read_log_table(params: DataParams, given: Any = None) -> Table:
    """The table `given`, or else `params.interactions`, with a row for each event that is nested in a record."""
    item = params.item_column or params.key_column
    inner = {plain(params.item_column)} if params.item_column else {*columns.LOG_ITEM, plain(item or "id")} - {"id"}
    if given is None:
        named = [params.user_column, params.item_column, params.time_column, params.history_column, params.key_column]
        names = {
            *columns.USER,
            *columns.LOG_ITEM,
            *columns.ORDER,
            *columns.TIME,
            *columns.HISTORY,
            *map(plain, filter(None, named)),
        }
        layout = Layout(names, params.encoding, params.separator, params.interaction_columns, NAMES_PARAM)
        layout = replace(layout, usual=columns.USUAL, ragged=("user", "history"), list_names=columns.HISTORY)
        table = read_table(str(params.interactions), replace(layout, nested=inner))
    elif is_frame(given):
        table = from_frame(given, "interactions")
    else:
        raise InputError("interactions: give the path of a file, or a pandas, Polars or Arrow table.")
    with readable(table.path):
        table = unnested(table, inner)
    limits.check_count(table.path, table.height, limits.MAX_INTERACTIONS, "interactions")
    return table


def _events(table: Table, params: DataParams, catalog: Catalog) -> _Rows:
    roles = find_roles(table, params, catalog)
    lists = bool(roles.item and histories.holds_lists(table, roles.item, catalog.keys))
    user = None if roles.order or roles.session else roles.user  # with either, a row that has no user is a guest's
    needed = {user: "user", None if lists else roles.item: "item", roles.time: "time", roles.weight: "weight"}
    table = complete(table, {name: what for name, what in needed.items() if name}, params.incomplete_rows == "skip")
    times = read_times(table, roles.time, params.time_format) if roles.time else None
    events = pl.DataFrame(
        {"ticks": times.ticks if times else pl.repeat(None, table.height, dtype=pl.Int64, eager=True)}
    )
    per_second = times.per_second if times else None
    if orders.are_instants(events["ticks"], per_second):
        roles = replace(roles, step=None)
    if roles.item:
        items = histories.as_lists(table.column(roles.item)) if lists else _keys(table, roles.item, "item")
        events = events.with_columns(item=items.cast(pl.String) if roles.history and not lists else items)
    if roles.weight:
        events = events.with_columns(weight=_weights(table, roles, params))

    # A column that only a few files of a folder have was added, and is no fault of the others.
    optional = {roles.order, roles.session, roles.step, roles.quantity, *roles.states} & table.lacking.keys()
    whole = replace(table, lacking={})
    added = {name for name in optional if 2 * is_empty(whole.column(str(name))).sum() > table.height}
    table = replace(table, lacking={name: file for name, file in table.lacking.items() if name not in added})

    visits = {name: users.identities(_keys(table, name, "key")) for name in (roles.session, roles.order) if name}
    if roles.user:
        named = _keys(table, roles.user, "user")
    else:
        named = (
            pl.repeat(None, table.height, dtype=pl.Int64, eager=True)
            if visits
            else pl.int_range(table.height, eager=True)
        )
    numbers, people = users.with_guests(table.path, named, list(visits.values()))
    events = events.with_columns(user=numbers)
    if roles.step:
        events = _with_steps(table, roles.step, events, per_second)
        if roles.session and "step" in events.columns:  # steps count from the start of each session
            sessions = visits[roles.session][0]
            starts = pl.Series("start", np.unique(sessions, return_index=True)[1][sessions])
            events = events.with_columns(step=pl.struct(starts, "step"))
    instants = orders.are_instants(events["ticks"], per_second)
    if roles.order:
        events = events.with_columns(order=orders.order_numbers(*visits[roles.order], instants))
    events = events.with_columns(returned=returned(table, roles, events.get_column("order", default=None)))
    events = events.drop_nulls("user")
    if roles.history or lists:
        events = histories.unrolled(table, events, roles.history, catalog.keys)
    if events.is_empty():
        raise InputError(f"{table.path}: every list of items is empty.")
    rows = _Rows(events, people, per_second, instants, by_time=instants and not (roles.history or lists))
    _say(table, roles, rows, catalog.keys)
    key_column = (
        catalog.key_column if catalog.key_column and plain(catalog.key_column) == plain(roles.item or "") else None
    )
    used = {roles.user, roles.item, roles.time, roles.weight, params.order_column and roles.order, *roles.history}
    settings = params.model_copy(update={"key_column": key_column or params.key_column})
    return replace(rows, reading=reading(settings, filter(None, used)))


def _keys(table: Table, name: str, what: str) -> pl.Series:
    """As `Table.keys`, but a cell may be empty, and whole numbers stay numbers, which are quicker to match."""
    values = table.column(name)
    if values.dtype == pl.String or values.dtype.is_integer():
        return values
    filled = ~is_empty(values)
    keys = pl.repeat(None, len(values), dtype=pl.String, eager=True)
    return keys.scatter(filled.arg_true(), table.only(filled).keys(name, what)) if filled.any() else keys


def _with_steps(table: Table, name: str, events: pl.DataFrame, per_second: int | None) -> pl.DataFrame:
    """A time of day is added to its date. Any other number becomes the `step`."""
    cells = table.column(name).cast(pl.String).str.strip_chars()
    hours, minutes, seconds = cells.str.extract_groups(CLOCK).struct.unnest().cast(pl.Float64)
    clock = hours * 3600 + minutes * 60 + seconds.fill_null(0)
    steps = clock.fill_null(cells.cast(pl.Float64, strict=False))
    if (row := first(steps.is_null() & ~is_empty(cells))) is not None:
        raise table.error(row, f"{quoted(cells[row])} in column {quoted(name)} is not a number or a time of day.")
    if per_second and not clock.has_nulls():
        return events.with_columns(pl.col("ticks") + (clock * per_second).cast(pl.Int64))
    return events.with_columns(step=steps)


def _say(table: Table, roles: Roles, rows: _Rows, keys: pl.Series) -> None:
    """What was taken for what."""
    parts = [f"users from {quoted(roles.user)}" if roles.user else "no users' keys"]
    parts.append(f"items from {listed([*roles.history, *filter(None, [roles.item])])}")
    if roles.order or rows.by_time:
        parts.append(f"orders from {quoted(roles.order)}" if roles.order else "an order for each user and instant")
    parts.append(
        f"times from {listed([*filter(None, [roles.time, roles.step])])}"
        if roles.time
        else "oldest first as in the file"
    )
    parts += ["which are not Unix times and give only an order"] * bool(roles.time and not rows.per_second)
    parts += [f"weights from {quoted(roles.weight)}"] if roles.weight else []
    log.info(f"{table.path}: {len(rows.events):,} interactions, {', '.join(parts)}.")
    unused = [name for name in table.columns if name not in roles.columns]
    if not roles.time and unused:
        log.warning(f"{table.path}: no time column. If it is among {listed(unused)}, name it with data.time_column.")
    if more := [name for name in unused if histories.holds_lists(table, name, keys)]:
        log.warning(f"{table.path}: {listed(more)} lists items, and is not used. See data.history_column.")
    if not roles.weight and (kinds := [name for name in roles.states if plain(name) in columns.EVENT]):
        log.info(f"{table.path}: every {quoted(kinds[0])} counts alike, but for returns. See data.event_weights.")


def _weights(table: Table, roles: Roles, params: DataParams) -> pl.Series:
    name = str(roles.weight)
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
        weights = weights.clip(0) if name == roles.quantity else weights  # a negative one is a return
        fault = "is not a number from 0 up. For types of event, give each a weight in data.event_weights."
    if (row := first(~(weights.is_finite() & (weights >= 0)).fill_null(False))) is not None:
        raise table.error(row, f"{quoted(cells[row])} in column {quoted(name)} {fault}")
    return weights


def _check_counted_from_zero(source: str, items: pl.Series, keys: pl.Series) -> None:
    numbers = items.str.strip_chars().cast(pl.Int64, strict=False)
    if keys[0] == "0" and numbers.max() == len(keys) and numbers.min() != 0:
        raise InputError(
            f"{source}: its items count from 1, as none is 0 and the last is {len(keys):,}, but the rows of the "
            "vectors count from 0. Set data.first_key to 1 if the first row is item 1, or to 0 if it is item 0."
        )


def catalog_rows(
    source: str, items: pl.Series, catalog: Catalog, params: DataParams, unit: str, advice: str
) -> pl.DataFrame:
    """Each `item`'s row of the catalog, or null. It is then `unknown`, unless it was left out on purpose."""
    numbers, named = users.numbered(items)
    named = named.cast(pl.String)
    if catalog.positional and params.first_key is None:
        _check_counted_from_zero(source, named, catalog.keys)
    rows, counts = find_rows(named, catalog.keys), np.bincount(numbers)
    unknown = rows.is_null().to_numpy()
    if catalog.left_out is not None and len(catalog.left_out):  # on purpose
        gone = unknown & find_rows(named, catalog.left_out).is_not_null().to_numpy()
        if gone.all():
            raise InputError(f"{source}: every {unit} is with an item that data.filter leaves out.")
        if gone.any():
            log.info(f"{source}: left out {counts[gone].sum():,} {unit}s with items that were left out of the catalog.")
        unknown = unknown & ~gone
    if unknown.any():
        example = quoted(named[int(numbers[unknown[numbers].argmax()])])
        if rows.null_count() == len(rows):
            raise InputError(
                f"{source}: no item is in the catalog. Items here look like {example}, and the catalog's "
                f"keys like {quoted(catalog.keys[0])}. {advice}"
            )
        # A release does not list the items that its filter left out.
        (log.info if params.filter and catalog.filtered is None else log.warning)(
            f"{source}: left out {counts[unknown].sum():,} of {len(items):,} {unit}s, whose "
            f"{unknown.sum():,} item(s) are not in the catalog, first {example}."
        )
    return pl.DataFrame({"item": rows.gather(numbers), "unknown": unknown[numbers]})


def _as_log(source: str, rows: _Rows, catalog: Catalog, params: DataParams, user_keys: bool, crawlers: bool) -> Log:
    advice = "Check data.item_column and data.key_column."
    events = rows.events.with_columns(
        *catalog_rows(source, rows.events["item"], catalog, params, "interaction", advice)
    )
    apart = pl.col("returned") | (pl.col("weight") == 0 if "weight" in events.columns else False)
    events, returns = events.filter(~apart).drop("returned"), events.filter(apart).drop_nulls("item")
    left_out = events.filter("unknown").select("ticks", why=pl.lit("unknown"))
    events = orders.at_one_time(events.drop("unknown")).drop_nulls("item")
    for count, which in [
        (returns["returned"].sum(), "that are returns or cancellations"),
        ((~returns["returned"]).sum(), "of weight 0"),
    ]:
        if count and events.is_empty():
            raise InputError(f"{source}: every interaction is {which.replace('that are', 'among the')}.")
        if count:
            log.info(f"{source}: left out {count:,} interactions {which}. Their items still count as seen.")
    if params.as_of is not None:
        if not rows.per_second:
            raise InputError(
                f"{source}: data.as_of needs dates or Unix times, and this file has neither. "
                "Set data.time_column or data.time_format, or leave data.as_of out."
            )
        early, which = (
            pl.col("ticks") // rows.per_second < end_of_day(params.as_of),
            f"later than data.as_of, {params.as_of}",
        )
        count, events, returns = len(events), events.filter(early), returns.filter(early)
        left_out = left_out.filter(early)
        if events.is_empty():
            raise InputError(f"{source}: every interaction is {which}.")
        if count > len(events):
            log.info(f"{source}: left out {count - len(events):,} interactions {which}.")
    per_day = orders.DAY * rows.per_second if rows.per_second and rows.by_time else None
    if not crawlers and len(found := users.crawlers(source, events, rows.users["key"], per_day)):
        left_out = left_out.vstack(events.filter(np.isin(events["user"], found)).select("ticks", why=pl.lit("crawler")))
        events, returns = (each.filter(~np.isin(each["user"], found)) for each in (events, returns))
    made = orders.as_log(events, returns, rows.users, catalog.keys, rows.per_second, rows.by_time)
    time = (pl.col("ticks") // (rows.per_second or 1)).cast(pl.Int64).alias("time")
    made = replace(made, left_out=left_out.select(time, "why").sort("time", "why"))
    people = made.users if user_keys else made.users.drop("key")
    return replace(made, users=people, dated=bool(rows.per_second), instants=rows.instants, reading=rows.reading)
