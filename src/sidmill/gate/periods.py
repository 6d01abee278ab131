"""A log's figures for each day or longer period."""

from dataclasses import dataclass

import polars as pl

from sidmill.catalog.hashes import combined
from sidmill.catalog.log import Log
from sidmill.catalog.orders import DAY

COUNTS = ("rows", "users", "orders")
PAIRS = ("repeats", "chance_repeats", "sequels", "chance_sequels")


@dataclass(frozen=True)
class Periods:
    """Stretches of `length` seconds, numbered from 0 at `origin`. Only the seconds `first` to `last` of each count."""

    origin: int
    length: int
    first: int
    last: int

    def label(self, rows: pl.DataFrame) -> pl.DataFrame:
        age = pl.col("time") - self.origin
        return rows.filter((age % self.length).is_between(self.first, self.last)).with_columns(
            period=age // self.length
        )


def described(log: Log, start: int) -> pl.DataFrame:
    """The rows from `start` on, each with what the days before it had seen.

    In `repeats`, the user has had the item. In `sequels`, it has followed the user's previous item for somebody. With
    "chance_", they are the same once each day's items are permuted. `usual_size` is the logarithm of the rows in a day
    that the user's earlier days lead one to expect, and its `trust` grows with their number.
    """
    user, item = pl.col("user").cast(pl.Int64), pl.col("item").cast(pl.Int64)
    previous = pl.when(user == user.shift()).then(item.shift())
    events = log.events.select("user", "item", "order", "time", previous=previous, day=pl.col("time") // DAY)
    settled = pl.col("time") >= pl.col("time").quantile(0.25, "lower")  # at first, all users and items are new
    events = events.with_columns(
        pl.when(settled).then(pl.col("time").min().over(name)).alias(f"{name}_since") for name in ("user", "item")
    )
    rows = events.filter(pl.col("time") >= start)
    permuted = rows.with_columns(pl.col("item").shuffle(seed=0).over("day"))
    permuted = permuted.with_columns(previous=pl.when(user == user.shift()).then(item.shift()))

    def seen(key: pl.Expr, *tables: pl.DataFrame) -> list[pl.Series]:
        first = events.group_by(key.alias("key")).agg(first=pl.col("day").min())
        joined = (each.select("day", key=key).join(first, "key", "left", maintain_order="left") for each in tables)
        return [(each["first"] < each["day"]).fill_null(False) for each in joined]

    pairs = *seen(user * 2**32 + item, rows, permuted), *seen(pl.col("previous") * 2**32 + item, rows, permuted)
    visits = events.group_by("user", "day").agg(size=pl.len().log()).sort("day")
    size = pl.col("size") - pl.col("size").mean()  # a first day is expected to be like anybody's
    usual = pl.col("size").mean() + ((pl.col("own").cum_sum() - pl.col("own")) / pl.col("own").cum_count()).over("user")
    days = pl.col("day").cum_count().over("user")
    visits = visits.with_columns(own=size).select("user", "day", usual_size=usual, trust=days / (days + 2))
    return rows.join(visits, ["user", "day"], maintain_order="left").with_columns(
        **dict(zip(PAIRS, pairs, strict=True)),
        copy=~pl.Series(combined(*(rows[name].to_numpy() for name in ("user", "item", "time")))).is_first_distinct(),
    )


def figures(rows: pl.DataFrame, left_out: pl.DataFrame, periods: Periods) -> pl.DataFrame:
    """A row for each period that has any, the oldest first. `rows` are `described`, and reading dropped `left_out`.

    Most figures leave out a period's commonest item, since a sudden best-seller is no fault. A count is
    `expected_` to be as in the three periods before, which for days are those of the same weekday.
    """
    zero, why = periods.origin + pl.col("period") * periods.length, pl.col("why")
    rows = periods.label(rows).with_columns(
        new_user=pl.col("user_since") >= zero, new_item=pl.col("item_since") >= zero
    )
    read = rows.group_by("period").agg(read=pl.len(), copies=pl.col("copy").mean())
    causes = {"unknown": (why == "unknown").sum(), "crawled": (why == "crawler").sum()}
    dropped = periods.label(left_out).group_by("period").agg(**causes)
    top = rows.group_by("period", "item").len("top_item").sort("top_item", "item").group_by("period").last()
    rest = rows.join(top, ["period", "item"], "anti")
    by_user = rest.group_by("period", "user").len().group_by("period").agg(top_user=pl.col("len").max())
    # A visit is a user's day. It counts once, however many rows it has.
    visits = rest.group_by("period", "day", "user").agg(
        pl.col(*PAIRS, "new_user", "new_item", "usual_size", "trust").mean(),
        rows=pl.len(),
        orders=pl.col("order").n_unique(),
    )
    weight = pl.col("trust") / pl.col("trust").sum()
    by_visit = visits.group_by("period").agg(
        pl.col("rows", "orders").sum(),
        users=pl.len(),
        **{name: (pl.col(name).sum() + 1) / (pl.col(f"chance_{name}").sum() + 1) for name in PAIRS[::2]},
        new_users=pl.col("new_user").mean(),
        new_items=pl.col("new_item").mean(),
        most_orders=pl.col("orders").max(),
        size=(pl.col("rows") / pl.col("usual_size").exp()).clip(1 / 4, 2).log().dot(weight).exp(),
    )
    found = read.join(dropped, "period", "full", coalesce=True)
    for part in (top.drop("item"), by_user, by_visit):
        found = found.join(part, "period", "left")
    found = found.with_columns(pl.col("read", "unknown", "crawled", "rows", "users", "orders").fill_null(0))
    total = pl.col("read") + pl.col("unknown") + pl.col("crawled")
    shares = {"top_item": pl.col("read"), "top_user": pl.col("rows"), "unknown": total, "crawled": total}
    found = found.with_columns(*(pl.col(name) / among for name, among in shares.items()), total=total).sort("period")
    weekday = pl.col("period") % (7 if periods.length == DAY else 1)
    expected = pl.col(*COUNTS).shift().rolling_median(3, min_samples=1).over(weekday)
    return found.with_columns(expected.name.prefix("expected_"))
