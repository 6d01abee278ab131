"""Whether each day of new rows is like the days before it.

What is usual is learnt from the log itself. The constants only say how far a figure must move to be worth a refusal.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from scipy import stats

from sidmill.catalog.log import Log
from sidmill.catalog.orders import DAY
from sidmill.gate.checks import TOO_FEW, Check
from sidmill.gate.old_rows import FEWEST_ROWS, date_text
from sidmill.gate.periods import COUNTS, Periods, described, figures

FEWEST_USERS, FEWEST_PERIODS = 10, 4
USUAL, WEEK = 28, 7  # the periods that tell what is usual, and the latest new ones, which have no say in that
LONGEST = 28 * DAY
FALSE_ALARMS, COUNT_ALARMS = 0.003, 0.00001  # of a range, if its figure were normal. Holidays give counts long tails.
FALL, RISE, SHRINK = 1.6, 5, 1.3  # the factors by which counts may always move, and a user's rows in a day
BUSIEST = 100, 4  # a crawler passes both a number of orders in a day and a multiple of the busiest account's

Row = dict[str, Any]


class Share(NamedTuple):
    column: str
    among: str  # the count that it is a share of
    rise: float  # how much of the way from its usual value to 100% it may always go
    what: str
    cause: str


SHARES = {
    "one item": Share("top_item", "read", 0.98, "rows have the same item", "one key had filled the item column"),
    "one user": Share("top_user", "rows", 0.6, "rows have the same user", "it stood for many, or were a crawler"),
    "crawlers": Share("crawled", "total", 0.999, "rows were left out as a crawler's", "one key stood for all users"),
    "unknown items": Share("unknown", "total", 0.3, "rows have an item that the catalog lacks", "keys were respelt"),
    "new items": Share("new_items", "users", 0.7, "users' items were never seen before", "item keys were respelt"),
    "new users": Share("new_users", "users", 0.9, "users were never seen before", "user keys were respelt"),
    "copies": Share("copies", "read", 0.3, "rows repeat another's user, item and time", "they were exported twice"),
}


def check_new_rows(log: Log, since: int) -> list[Check]:
    """The rows after `since`. A check fails on the first period that fails it, so good days cannot hide a bad one."""
    times = pl.concat([log.events["time"], log.left_out["time"]]).to_numpy()
    if not len(new := times[times > since]):
        return [Check("new rows", "not run", f"there are none after {date_text(since)}")]
    found: dict[str, list[Check]] = {}
    for check in _each_period(log, since, int(new.max())):
        found.setdefault(check.name, []).append(check)
    gravity = ["FAILED", "passed", TOO_FEW]
    return [min(checks, key=lambda check: gravity.index(check.verdict)) for checks in found.values()]


def _each_period(log: Log, since: int, end: int) -> Iterator[Check]:
    """Each day, and longer periods where days are thin. A part of one is held to the same part of earlier ones."""
    if not log.instants:  # a date stands for its whole day
        since, end = (time - time % DAY + DAY - 1 for time in (since, end))
    old = log.events.filter(pl.col("time") <= since)
    visits = old.group_by("user", day=pl.col("time") // DAY).agg(orders=pl.col("order").n_unique())
    days = visits.group_by("day").len().sort("day")
    grids = [(0, DAY)]
    if end - since > DAY and days["len"].tail(USUAL).sum() < USUAL * 2 * FEWEST_USERS:
        grids.append((since + 1, min(math.ceil((end - since) / DAY) * DAY, LONGEST)))
    rows = described(log, since - 2 * USUAL * grids[-1][1])
    table_of = cache(partial(figures, rows, log.left_out))
    for origin, length in grids:
        first = (since + 1 - origin) // length
        for period in range(first, (end - origin) // length + 1):
            zero = origin + period * length
            start, stop = max(since + 1, zero), min(end, zero + length - 1)
            table = table_of(Periods(origin, length, start - zero, stop - zero))
            usual = table.filter(pl.col("period") < max(first, period - WEEK)).tail(USUAL)
            when = f"on {date_text(start)}" if length == DAY else f"from {date_text(start)} to {date_text(stop)}"
            for now in table.filter(period=period).iter_rows(named=True):
                # A quiet day cannot be told from a missing file, and neither does lasting harm. So counts are judged
                # only while they are the newest.
                for check in _period(now, usual, visits["orders"], counts=stop > end - DAY // 2):
                    yield replace(check, finding=check.finding and f"{when}, {check.finding}")


def _period(now: Row, usual: pl.DataFrame, orders: pl.Series, counts: bool) -> Iterator[Check]:
    """The checks with the most telling causes come first. `orders` are those of each user's day in the old rows."""
    busy = usual.filter(pl.col("users") >= FEWEST_USERS)
    for name, share in SHARES.items():
        yield _share(name, share, now, usual)
    yield _busiest(now, busy, orders)
    yield (repeats := _repeats(now, busy))
    yield _size(now, busy)
    for name in COUNTS if counts else ():
        yield _count(name, now, busy, may_rise=repeats.verdict == "passed")


def _share(name: str, share: Share, now: Row, usual: pl.DataFrame) -> Check:
    fewest, value = FEWEST_USERS if share.among == "users" else FEWEST_ROWS, now[share.column]
    values = usual.filter(pl.col(share.among) >= fewest)[share.column].drop_nulls().to_numpy()
    if now[share.among] < fewest or value is None or len(values) < FEWEST_PERIODS:
        return Check(name, TOO_FEW)
    middle, highest = np.median(values), values.max()
    by_chance = stats.binom.isf(COUNT_ALARMS, now[share.among], middle) / now[share.among]
    if max(highest, by_chance) > 0.98:
        return Check(name, TOO_FEW)
    limit = min(max(middle + share.rise * (1 - middle), highest + 2 * (highest - middle), by_chance), 0.999)
    return Check.of(name, value <= limit, f"{value:.0%} of the {share.what}, where {middle:.0%} is usual", share.cause)


def _busiest(now: Row, usual: pl.DataFrame, orders: pl.Series) -> Check:
    """A small shop's latest days say little of its busiest account, so it is held to all of its days."""
    if now["most_orders"] is None or len(orders) < FEWEST_PERIODS * FEWEST_USERS:
        return Check("busiest account", TOO_FEW)
    earlier = usual["most_orders"] if len(usual) >= FEWEST_PERIODS else orders
    value, highest = now["most_orders"], int(earlier.to_numpy().max())
    finding = f"one account has {value:,} orders or events in a day, where up to {highest:,} are usual"
    return Check.of("busiest account", value <= max(BUSIEST[0], BUSIEST[1] * highest), finding, "it were a crawler")


def _repeats(now: Row, usual: pl.DataFrame) -> Check:
    """Real rows repeat what their user has had, or a pair that somebody has, more often than permuted ones do."""
    if now["users"] < FEWEST_USERS or len(usual) < FEWEST_PERIODS:
        return Check("repeats", TOO_FEW)
    kinds = {"repeats": "users came back to their own items", "sequels": "known pairs of items came up again"}
    middles = {name: float(np.median(usual[name].to_numpy())) for name in kinds}
    lows = {name: _lowest(usual[name], max(middles[name], 1) ** 0.5, _thinness(now, usual)) for name in kinds}
    name = max(kinds, key=lambda name: lows[name])
    finding = f"{kinds[name]} {now[name]:.1f} times as often as by chance, where {middles[name]:.1f} is usual"
    if lows[name] < 1.05:  # shuffled rows would pass
        return Check("repeats", TOO_FEW)
    return Check.of("repeats", now[name] >= lows[name], finding, "the item or user column were shuffled")


def _size(now: Row, usual: pl.DataFrame) -> Check:
    if now["users"] < FEWEST_USERS or len(usual) < FEWEST_PERIODS:
        return Check("rows a user", TOO_FEW)
    finding = f"users have {now['size'] / np.median(usual['size'].to_numpy()):.0%} of their usual rows in a day"
    passed = now["size"] >= _lowest(usual["size"], SHRINK, _thinness(now, usual))
    sale = now["rows"] >= (now["expected_rows"] or math.inf)  # its small orders add rows, where a fault takes some away
    return Check.of("rows a user", passed or sale, finding, "some were missing")


def _count(name: str, now: Row, usual: pl.DataFrame, may_rise: bool) -> Check:
    """With `may_rise`, the rows look like real ones, so any number more is taken for a sale."""
    ratios = usual.filter(pl.col(f"expected_{name}") > 0).select(pl.col(name) / pl.col(f"expected_{name}")).to_series()
    if (now["expected_users"] or 0) < FEWEST_USERS or len(ratios) < FEWEST_PERIODS:
        return Check(name, TOO_FEW)
    expected = now[f"expected_{name}"]
    low = expected * _lowest(ratios, FALL, alarms=COUNT_ALARMS)
    high = expected / _lowest(1 / ratios, RISE, alarms=COUNT_ALARMS)
    finding = f"there are {now[name]:,} {name}, where {math.ceil(low):,} to {int(high):,} are usual"
    if now[name] < low:
        return Check.of(name, False, finding, "some were missing")
    return Check.of(name, may_rise or now[name] <= high, finding, "other rows were mixed in")


def _thinness(now: Row, usual: pl.DataFrame) -> float:
    """How many times noisier a mean is than usual, for having fewer users."""
    return math.sqrt(max(np.median(usual["users"].to_numpy()) / now["users"], 1))


def _lowest(values: pl.Series, factor: float, noise: float = 1, alarms: float = FALSE_ALARMS) -> float:
    """The least that the next of these positive `values` may be, which is at least `factor` below their median.

    The range is wider while they are few. It always takes in the last of them, so a change is accepted only once.
    """
    logs = np.log(values.to_numpy())
    deviation = np.quantile(np.abs(logs - np.median(logs)), 0.8) / 1.28  # a few odd periods do not move it
    width = max(stats.t.isf(alarms, len(logs) - 1) * deviation * noise, math.log(factor))
    return math.exp(min(np.median(logs) - width, logs[-1] - width / 2))
