"""Whether tonight's log still holds the champion's rows, once each."""

import time

import numpy as np
import polars as pl

from sidmill.catalog.log import Log
from sidmill.catalog.orders import DAY
from sidmill.gate.checks import Check
from sidmill.gate.record import Record, day_totals, hashed_rows, item_hashes

YEAR = 365 * DAY
FEW_USERS = 8  # so many may be erased, whatever their rows
MOST_LOST = 0.05  # of the champion's rows, once more users than that have lost some
MOST_OF_A_DAY = 0.3  # that may be lost or copied
MOST_LATE = 0.5  # rows that arrive for the champion's days, for each that it had
FEWEST_ROWS = 20


def date_text(seconds: int) -> str:
    return str(np.datetime64(int(seconds) // DAY, "D"))


def check_times(before: Record, log: Log) -> Check:
    """Whether the log is dated as the champion's was. The other checks mean nothing if it is not."""
    cause = "times were in another unit or format"
    if not before.dated or before.newest is None:
        return Check("times", "not run", "the champion's log has no dates")
    if not log.dated or (times := log.time) is None:
        return Check.of("times", False, "the log's times are no longer dates", cause)
    older = times[times < (first := before.digest["day"][0] * DAY)]
    if len(older) and older.max() < first - 5 * YEAR:
        finding = f"{len(older):,} rows are dated {date_text(older.max())} or earlier, years before the champion's"
        return Check.of("times", False, finding, cause)
    plausible = times.max() < max(time.time(), before.newest) + YEAR
    return Check.of("times", plausible, f"the newest row is dated {date_text(times.max())}", cause)


def check_old_rows(before: Record, old_keys: pl.Series, log: Log, keys: pl.Series, most_lost: float) -> list[Check]:
    """Items that joined or left the catalog do not count. With `most_lost` above the usual, whole days may be lost."""
    if before.dated != log.dated:
        return [Check("old rows", "not run", "the champion's log has no dates")]
    rows = hashed_rows(log, keys)
    sample = _unexpired(before.digest, int(rows["day"].to_numpy().min()))
    if sample.is_empty():
        return [Check("old rows", "not run", "all of the champion's days have expired")]
    rows = rows.filter(pl.col("item").is_in(item_hashes(old_keys)))
    rows = rows.filter(pl.col("time") <= before.newest) if before.dated else rows
    sample = sample.join(rows.group_by("day", "hash").len("found"), ["day", "hash"], "left")
    missing = (pl.col("rows").cast(pl.Int64) - pl.col("found").fill_null(0)).clip(0)
    sample = sample.with_columns(lost=missing * pl.col("item").is_in(item_hashes(keys)))

    losers = pl.col("group").filter(pl.col("lost") > 0).n_unique()
    days = sample.group_by("day", "day_rows", "day_copies").agg(
        lost=pl.col("lost").sum() / pl.col("rows").sum(), losers=losers
    )
    days = days.join(day_totals(rows), "day", "left", suffix="_now").fill_null(0).sort("day")
    many_users = sample.select(losers).item() > min(FEW_USERS, sample["group"].n_unique() // 4)
    return [_kept(days, many_users, most_lost), _once(days, before.dated)]


def _unexpired(digest: pl.DataFrame, first_day: int) -> pl.DataFrame:
    """The days before the log's first have expired. So may a part of that one, unless it is the champion's last."""
    in_part = digest["day"][0] < first_day < digest["day"][-1]
    return digest.filter(pl.col("day") >= first_day + in_part)


def _kept(days: pl.DataFrame, many_users: bool, most_lost: float) -> Check:
    had, has = int(days["day_rows"].sum()), int(days["day_rows_now"].sum())
    lost = float((days["lost"] * days["day_rows"]).sum()) / had
    if lost > most_lost and many_users:
        if has < had * (1 - lost / 2):
            return Check.of("old rows", False, f"{lost:.0%} of the champion's rows are missing")
        finding = f"{lost:.0%} of the champion's rows have changed"
        return Check.of("old rows", False, finding, "keys were respelt, times shifted or columns shuffled")
    holes = days.filter(pl.col("lost") > MOST_OF_A_DAY, pl.col("losers") > FEW_USERS)
    if len(holes) and most_lost <= MOST_LOST:
        return Check.of("old rows", False, f"the champion's rows are missing or changed on {_days_text(holes)}")
    return Check.of("old rows", True, f"{lost:.1%} of the champion's rows are missing")


def _once(days: pl.DataFrame, dated: bool) -> Check:
    name, had, has = "old rows once", int(days["day_rows"].sum()), int(days["day_rows_now"].sum())
    gained = pl.col("day_copies_now") - pl.col("day_copies")
    doubled = days.filter(
        gained > MOST_OF_A_DAY * (1 - pl.col("day_copies")), gained * pl.col("day_rows_now") >= FEWEST_ROWS
    )
    if len(doubled):
        where = f" on {_days_text(doubled)}" if dated else ""
        return Check.of(name, False, f"the champion's rows are there twice{where}", "a file were copied")
    if not dated:
        return Check.of(name, True, "the log has gained few copies")
    finding = f"the champion's days had {had:,} rows, and now have {has:,}"
    return Check.of(name, has - had <= max(MOST_LATE * had, FEWEST_ROWS), finding, "two exports were joined")


def _days_text(days: pl.DataFrame) -> str:
    return f"{len(days):,} day(s), first {date_text(days['day'][0] * DAY)}"
