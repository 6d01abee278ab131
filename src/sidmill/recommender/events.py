"""Histories as a request gives them: bare keys, or events with a key and perhaps a time, a type and an order."""

import math
import re
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from functools import partial
from itertools import chain, count, repeat
from typing import Any, NamedTuple

import numpy as np

from sidmill.catalog.key_lists import as_keys, as_list
from sidmill.catalog.orders import DAY
from sidmill.catalog.returns import UNDONE
from sidmill.errors import InputError, quoted
from sidmill.recommender.histories import Histories, spans
from sidmill.tables.times import UNITS, UNIX_SECONDS

FIELDS = ("key", "time", "type", "order")


class Asked(NamedTuple):
    histories: Histories
    returned: list[list[int]]  # for each history
    unknown: list[str]  # the keys that are no item, once each


class _Events(NamedTuple):
    """The columns of all the histories, laid end to end."""

    keys: list[str]
    times: np.ndarray  # NaN in a history that has none
    weights: np.ndarray  # likewise, and 0 for a return
    orders: np.ndarray  # a number for each order that it names, and otherwise NaN


def read_histories(given: Any, rows: Mapping[str, int], event_weights: Mapping[str, float]) -> Asked:
    """`rows` has each key's item. The types of event count as they did in the log, by its `event_weights`."""
    weighing = {name.lower(): weight for name, weight in event_weights.items()}
    histories = [_entries(history) for history in as_list(given, "histories")]
    owner, _ = spans(np.array([*map(len, histories)], np.int64))
    keys, times, weights, orders = _events([*chain.from_iterable(histories)], owner, weighing)
    items = np.array([*map(rows.get, keys, repeat(-1))], np.int64)

    returned: list[list[int]] = [[] for _ in histories]
    for row in np.flatnonzero((items >= 0) & (weights == 0)):
        returned[owner[row]].append(int(items[row]))
    kept = np.flatnonzero((items >= 0) & (weights != 0))
    kept = kept[np.lexsort((times[kept], owner[kept]))]
    made = Histories.from_lengths(
        items[kept],
        np.bincount(owner[kept], minlength=len(histories)),
        orders=_opens_an_order(owner[kept], times[kept], orders[kept]).cumsum(),
        times=times[kept],
        weights=weights[kept],
    )
    return Asked(made, returned, list(dict.fromkeys(keys[row] for row in np.flatnonzero(items < 0))))


def as_seconds(text: str) -> float | None:
    """A date or a time, which is in UTC unless it has a zone, or a number. Unix times may be in finer units."""
    try:
        if not re.fullmatch(r"-?\d{1,19}(\.\d*)?(e\+1\d)?", text):
            moment = datetime.fromisoformat(text)
            return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
    except ValueError:
        return None
    number = float(text)
    return number / next((unit for unit in UNITS.values() if UNIX_SECONDS[0] <= number / unit <= UNIX_SECONDS[1]), 1)


def _entries(history: Any) -> list[Any]:
    return (as_keys if isinstance(history, np.ndarray) and history.ndim > 1 else as_list)(history, "Each history")


def _events(entries: list[Any], owner: np.ndarray, weighing: Mapping[str, float]) -> _Events:
    mappings = {kind for kind in set(map(type, entries)) if issubclass(kind, Mapping)}
    if not mappings:
        return _Events(as_keys(entries, "Each history"), *np.full((3, len(entries)), np.nan))
    entries = [entry if type(entry) in mappings else {"key": entry} for entry in entries]
    names = dict.fromkeys(chain.from_iterable(entries))
    if odd := [name for name in names if name not in FIELDS]:
        raise InputError(f"An event has a key, and perhaps a time, a type and an order, but no {quoted(str(odd[0]))}.")
    keys = as_keys([entry.get("key") for entry in entries], 'The "key" of each event')

    def column(name: str, read: Callable[[str], float]) -> np.ndarray:
        if name not in names:
            return np.full(len(entries), np.nan)
        texts = [None if (value := entry.get(name)) is None else str(value) for entry in entries]
        numbers = {text: math.nan if text is None else read(text) for text in dict.fromkeys(texts)}
        return np.array([numbers[text] for text in texts], float)

    numbering = count()
    times, weights = column("time", _time), column("type", partial(_weight, weights=weighing))

    def beside(marked: np.ndarray) -> np.ndarray:
        """For each event, whether its history has one of those `marked`."""
        return np.bincount(owner, marked)[owner] > 0

    weights[np.isnan(weights) & beside(weights > 0)] = 1
    if ((weights != 0) & np.isnan(times) & beside((weights != 0) & ~np.isnan(times))).any():
        raise InputError("In a history, give a time for every event or for none.")
    return _Events(keys, times, weights, column("order", lambda name: next(numbering) if name else math.nan))


def _time(given: str) -> float:
    if (seconds := as_seconds(given)) is None:
        raise InputError(f"An event's time is {quoted(given)}. Give a Unix time, or one like 2024-05-31T18:30.")
    return seconds


def _weight(given: str, weights: Mapping[str, float]) -> float:
    if (name := given.strip().lower()) in weights:
        return weights[name]
    if re.search(UNDONE, re.sub(r"[\W_]", "", name)):
        return 0
    if weights:
        raise InputError(f"An event's type is {quoted(name)}, but the recommender knows only {', '.join(weights)}.")
    return math.nan


def _opens_an_order(owner: np.ndarray, times: np.ndarray, named: np.ndarray) -> np.ndarray:
    """As in a log, events that name no order are one if they share a time that is finer than a day."""
    instants = np.where(np.isnan(named) & (times % DAY > 0), times, np.nan)
    same_history, same_name, same_instant = (np.diff(each, prepend=np.nan) == 0 for each in (owner, named, instants))
    return ~(same_history & (same_name | same_instant))
