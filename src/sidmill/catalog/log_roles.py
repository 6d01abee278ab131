"""Which column of a log is what."""

import logging
import re
from dataclasses import dataclass

import polars as pl

from sidmill.catalog import columns, histories
from sidmill.catalog.items import Catalog
from sidmill.errors import InputError, listed
from sidmill.params.data import DataParams
from sidmill.tables.names import like_ids, plain
from sidmill.tables.records import ENTRY_KEY, ENTRY_LIST
from sidmill.tables.table import Table, is_empty
from sidmill.tables.times import choose_column, is_dated

log = logging.getLogger("sidmill")

NAMES_PARAM = "data.interaction_columns"
CLOCK = r"^(\d\d?):(\d\d)(?::(\d\d(?:\.\d+)?))?$"


@dataclass(frozen=True)
class Roles:
    """Which column holds what. There is an `item` or a `history`, or both."""

    user: str | None  # None if each row is a user's whole history, or each order is a guest's
    item: str | None = None  # an item, or a list of them
    history: tuple[str, ...] = ()  # a list of earlier items, or a column for each
    time: str | None = None
    weight: str | None = None
    order: str | None = None
    session: str | None = None  # which tells guests apart
    step: str | None = None  # numbers or times of day, which order the events of one date
    quantity: str | None = None
    states: tuple[str, ...] = ()  # types of event and states of an order, which may say that it is no purchase

    @property
    def columns(self) -> set[str]:
        single = (self.user, self.item, self.time, self.weight, self.order, self.session, self.step, self.quantity)
        return {*filter(None, single), *self.history, *self.states}


def find_roles(table: Table, params: DataParams, catalog: Catalog) -> Roles:
    return _told_by_content(table, params, catalog.keys) if table.nameless else _by_name(table, params, catalog)


def _by_name(table: Table, params: DataParams, catalog: Catalog) -> Roles:
    free = table.columns
    if free == [ENTRY_KEY, ENTRY_LIST] and not (params.weight_column or params.event_weights):
        return Roles(ENTRY_KEY, ENTRY_LIST)

    def take(given: str | None, names: tuple[str, ...], param: str) -> str | None:
        found = (
            columns.named(free, given, param, table.path) if given else columns.usual(free, names, param, table.path)
        )
        if found:
            free.remove(found)
        return found

    user = take(params.user_column, (*columns.USER, plain(ENTRY_KEY)), "data.user_column")
    gaps = user and not params.user_column and "username" in map(plain, free)
    if gaps and user and is_empty(table.column(user)).any():  # some users have only a name
        user = take(None, ("username",), "data.user_column")
    shopify = ("name",) if "lineitemsku" in map(plain, free) else ()
    order = take(params.order_column, (*shopify, *columns.ORDER), "data.order_column")
    session = take(None, columns.SESSION, "data.user_column")
    # Here a bare "id" names the interaction.
    as_in_catalog = {plain(catalog.key_column or params.key_column or "id")} - {"id", "uuid", plain(ENTRY_KEY)}
    item = take(params.item_column, (*as_in_catalog, *columns.LOG_ITEM), "data.item_column")
    history = take(params.history_column, (), "data.history_column")
    listing = [name for name in free if histories.holds_lists(table, name, catalog.keys)]
    if not history and not params.item_column:
        usual = [
            name for name in free if plain(name) in columns.HISTORY and histories.holds_items(table, name, catalog.keys)
        ]
        found = usual or [name for name in listing if re.search(r"(?i)hist|prev|past|seq", name)]
        history = take(found[0], (), "data.history_column") if len(found) == 1 else None
    if not item:
        found = [name for name in listing if name != history] or ([] if history else like_ids(free))
        if len(found) > 1:
            found = [name for name in found if histories.holds_items(table, name, catalog.keys)]
        item = take(found[0] if len(found) == 1 else None, columns.TARGET if history else (), "data.item_column")
    if not (user or session) and (not (history or order) or like_ids(free)):
        raise columns.missing("user", table.columns, "data.user_column", table.path, NAMES_PARAM)
    if not item and not history:
        raise columns.missing("item", table.columns, "data.item_column", table.path, NAMES_PARAM)
    weight = take(params.weight_column, columns.EVENT if params.event_weights else (), "data.weight_column")
    if params.event_weights and not weight:
        raise columns.missing("event type", table.columns, "data.weight_column", table.path, NAMES_PARAM)

    time = take(params.time_column, (), "data.time_column")
    timely = [each for name in columns.TIME if not time and (each := take(None, (name,), "data.time_column"))]
    step = next((name for name in [*timely, *free] if _is_step(table, name)), None) if timely or time else None
    if step in timely and len(timely) > 1:
        timely.remove(step)
    # A bare "time" is as often a duration.
    doubtful = [plain(name) for name in timely] == ["time"] and not is_dated(table, timely[0], params.time_format)
    if doubtful and (dated := [name for name in free if not like_ids([name]) and is_dated(table, name, None)]):
        raise InputError(f"{table.path}: any of {listed(timely + dated)} could be the time. Set data.time_column.")
    if timely:
        time = choose_column(table, timely, params.time_format) if len(timely) > 1 else timely[0]
    quantity = columns.usual([*free, *filter(None, [weight])], columns.QUANTITY, "its name", table.path)
    states = tuple(name for name in free if plain(name) in (*columns.EVENT, *columns.STATUS, *columns.CANCELLED))
    return Roles(user, item, (history,) if history else (), time, weight, order, session, step, quantity, states)


def _is_step(table: Table, name: str) -> bool:
    if plain(name) not in (*columns.STEP, "time") or table.schema[name].is_nested():
        return False
    cells = table.sample(name).cast(pl.String).str.strip_chars()
    numbers = plain(name) != "time" and not cells.cast(pl.Float64, strict=False).has_nulls()
    return len(cells) > 0 and (numbers or cells.str.contains(CLOCK).all())


def _told_by_content(table: Table, params: DataParams, keys: pl.Series) -> Roles:
    """For a file with no header: a user and an item come first, in either order, or a user and all of a history."""
    advice = f'Name its columns in order with {NAMES_PARAM}, such as "[user, item, rating, timestamp]".'
    names = table.columns
    named = [params.user_column, params.item_column, params.history_column, params.time_column, params.weight_column]
    named.append(params.order_column)
    known = [histories.holds_items(table, name, keys) for name in names[:50]]
    if len(names) > 2 and known[2] and not known[1]:
        dated = [name for name in names[1:50] if is_dated(table, name, params.time_format)]
        if dated == names[1:2]:  # the time stands between the user and the item
            names, known = [names[0], *names[2:], names[1]], [known[0], *known[2:], False]
    lists = any(histories.holds_lists(table, name, keys) for name in names[2:50])
    if params.event_weights or any(named) or len(names) < 2 or not any(known[:2]) or lists:
        if params.user_column and plain(params.user_column) in map(plain, names):
            return _by_name(table, params, Catalog(keys))
        raise InputError(f"{table.path}: it has no header, as {table.place(0)} is data like the rest. {advice}")
    log.warning(f"{table.path}: it has no header, so its columns are told by what they hold. {advice}")
    if len(names) > 2 and all(known[1:]) and table.column(names[0]).is_unique().all():
        return Roles(names[0], history=tuple(names[1:]))
    dated = [name for name in names[2:] if is_dated(table, name, params.time_format)]
    if len(dated) > 1:
        raise InputError(f"{table.path}: it has no header, and any of {listed(dated)} could be the time. {advice}")
    user, item = names[:2] if known[1] else names[1::-1]
    return Roles(user, item, time=dated[0] if dated else None)
