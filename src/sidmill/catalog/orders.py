"""Rows to a `Log`: which of them are one order, and the sequence of users, orders and lines.

Where a log has orders, that sequence follows from keys and times alone, so it is the same however the rows are shuffled
or split over files. Where it has none, the file's sequence is all that is known, and it is kept.
"""

import numpy as np
import polars as pl

from sidmill.catalog.hashes import combined, strong_hashes
from sidmill.catalog.log import Log

DAY = 86_400


def are_instants(ticks: pl.Series, per_second: int | None) -> bool:
    """Whether times are finer than days. A date is midnight in some zone, which may have a summer time."""
    if not per_second:
        return False
    clocks = ticks.gather_every(len(ticks) // 100_000 + 1) % (DAY * per_second)
    return clocks.n_unique() > 2 or bool((clocks % (900 * per_second) != 0).any())


def order_numbers(rows: np.ndarray, keys: pl.Series, blank: np.ndarray, instants: bool) -> pl.Series:
    """From the `identities` of a column of orders, numbers from 1 that break ties in time. Null is no order.

    They follow the keys, as invoice numbers rise. If neither times nor keys tell the sequence, they follow the file.
    """
    table = pl.DataFrame({"key": keys, "length": keys.str.len_bytes()})
    if instants or keys.filter(~blank).str.contains(r"^\D*\d+$").all():
        sequence = table.select(pl.arg_sort_by("length", "key")).to_series()
    else:
        sequence = pl.Series(rows).unique(maintain_order=True)
    numbers = pl.zeros(len(keys), pl.UInt32, eager=True).scatter(sequence, np.arange(1, len(keys) + 1))
    return numbers.scatter(np.flatnonzero(blank), None).gather(rows)


def at_one_time(events: pl.DataFrame) -> pl.DataFrame:
    """Each line gets the time of its order's first."""
    if "order" not in events.columns:
        return events
    order = pl.col("user").cast(pl.UInt64) * 2**32 + pl.col("order")
    return events.with_columns(
        ticks=pl.when(order.is_null()).then("ticks").otherwise(pl.col("ticks").min().over(order))
    )


def as_log(
    events: pl.DataFrame,
    returns: pl.DataFrame,
    users: pl.DataFrame,
    keys: pl.Series,
    per_second: int | None,
    by_time: bool,
) -> Log:
    """`events` and `returns` have `user`, `item` and `ticks`. The events may have `weight`, and `order` or `step`.

    With `by_time`, those of a user's rows at one time that have no `order` are one order.
    """
    has_orders = by_time or "order" in events.columns
    events = events.with_row_index("row")
    firsts = events.group_by("user").agg(first_row=pl.col("row").min())
    returns = returns.filter(~users["guest"].gather(returns["user"]) | returns["user"].is_in(firsts["user"].implode()))
    present = firsts.join(returns.select("user").unique(), "user", how="full", coalesce=True)
    present = present.hstack(users[present["user"]])
    present = present.with_columns(hash=strong_hashes(present["key"]))
    present = present.sort(pl.col("first_row").is_null(), *["first_row"] * (not has_orders), "hash")
    numbers = pl.zeros(len(users), pl.UInt32, eager=True).scatter(present["user"], np.arange(len(present)))
    events, returns = (each.with_columns(user=numbers.gather(each["user"])) for each in (events, returns))

    if has_orders:
        events = _by_order(events, present["hash"].to_numpy(), strong_hashes(keys), by_time)
    else:
        events = events.sort("user", "ticks", *{"step"} & {*events.columns}, maintain_order=True)
        events = events.with_columns(order=pl.int_range(pl.len(), dtype=pl.UInt32))
    time = (pl.col("ticks") // (per_second or 1)).cast(pl.Int64).alias("time")
    return Log(
        events.select("user", "item", time, "order", pl.col("^weight$")),
        returns.select("user", "item", time).sort("user", "time", "item"),
        present.select("hash", "guest", "first_row", "key"),
    )


def _by_order(events: pl.DataFrame, users: np.ndarray, items: np.ndarray, by_time: bool) -> pl.DataFrame:
    """`users` and `items` are hashes. Each order draws its own lot, so no item is always beside the same others."""
    same = ["user", "ticks"]
    if "order" in events.columns:
        same.append("order")
        alone = 0 if by_time else pl.col("row").cast(pl.Int64) + 2**32
        events = events.with_columns(pl.col("order").fill_null(alone))
    user, item = events["user"].to_numpy(), events["item"].to_numpy()
    opens = pl.any_horizontal(pl.col(name).ne_missing(pl.col(name).shift()) for name in same)
    lot = combined(users[user], items[item], events["ticks"].fill_null(0).cast(pl.Int64).to_numpy())
    # A sort is slow where its first key has many ties, so that key is the user and the rough time in one number.
    since = (pl.col("ticks") - pl.col("ticks").min()).cast(pl.Float64)
    rough = (since / since.max() * 2**31).fill_nan(0).fill_null(0).cast(pl.UInt64)
    first = pl.col("user").cast(pl.UInt64) * 2**32 + rough
    events = events.drop("row").with_columns(lot=lot).sort(first, *same[1:], "lot", *{"weight"} & {*events.columns})
    return events.with_columns(order=opens.cum_sum() - 1)
