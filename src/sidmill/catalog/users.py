"""Whose each row of a log is: a user's, a guest's or a crawler's."""

import logging

import numpy as np
import polars as pl

from sidmill.catalog.keys import trimmed, whole
from sidmill.errors import InputError, listed

log = logging.getLogger("sidmill")

GUEST = "guest:"  # a guest's key is this and the key of their session or order
PLACEHOLDERS = (
    *("", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "nil", "\\n", "undefined", "unknown", "(not set)", "-"),
    *("?", "-1", "anonymous", "anon", "guest", "(none)", "not set", "00000000-0000-0000-0000-000000000000"),
)
ZERO_ROWS, ZERO_VISITS, ZERO_RATIO = 30, 5, 3  # 0 is a placeholder with this many, and this many times anyone else's

# An account is large past both a number of rows and a multiple of what 95% of the accounts stay within.
LARGE, HUGE = (1_000, 20), (20_000, 100)
MOST_ORDERS_A_DAY = 500


def numbered(values: pl.Series) -> tuple[np.ndarray, pl.Series]:
    """A number for each row, and the distinct values that the numbers stand for. An empty cell is a value too."""
    values = values if values.dtype.is_numeric() else values.cast(pl.String)
    encoded = values.to_arrow().dictionary_encode(null_encoding="encode")  # twice as quick as a join in Polars
    return encoded.indices.to_numpy().view(np.uint32), pl.Series("value", encoded.dictionary)


def identities(values: pl.Series, visits: np.ndarray | None = None) -> tuple[np.ndarray, pl.Series, np.ndarray]:
    """As `numbered`, with `17850.0` read as `17850`, and a mask of the keys that stand for nobody in particular."""
    rows, keys = numbered(values)
    if keys.dtype == pl.String:
        merged, keys = numbered(whole(trimmed(keys.fill_null(""))))
        rows = merged[rows]
    keys = keys.cast(pl.String).fill_null("")
    blank = keys.str.to_lowercase().is_in(PLACEHOLDERS).to_numpy(writable=True)
    if (zero := keys.index_of("0")) is not None:

        def stands_out(owners: np.ndarray, fewest: int) -> bool:
            counts = np.bincount(owners, minlength=len(keys))
            others = counts[~blank & (np.arange(len(keys)) != zero)]
            return len(others) > 0 and counts[zero] >= max(fewest, ZERO_RATIO * others.max())

        visitors = (
            rows[:0] if visits is None else pl.DataFrame({"key": rows, "visit": visits}).unique()["key"].to_numpy()
        )
        blank[zero] = stands_out(rows, ZERO_ROWS) or stands_out(visitors, ZERO_VISITS)
    return rows, keys, blank


def with_guests(
    source: object, users: pl.Series, visits: list[tuple[np.ndarray, pl.Series, np.ndarray]]
) -> tuple[pl.Series, pl.DataFrame]:
    """Each row's user, and each user's `key` and whether they are a `guest`.

    A row with no user goes to the first of `visits` that it has, which are the `identities` of sessions and of orders.
    With none, its user is null.
    """
    rows, keys, blank = identities(users, visits[0][0] if visits else None)
    table = keys.to_frame("key").with_columns(guest=False)
    if not blank.any():
        return pl.Series(rows), table
    rows, unknown = rows.copy(), np.flatnonzero(blank[rows])
    count, which = len(unknown), f"whose user is {listed(sorted(keys.filter(blank)))}".replace('""', "empty")
    for numbers, names, no_name in visits:
        has_one = ~no_name[numbers[unknown]]
        found, guests = numbered(pl.Series(numbers[unknown[has_one]]))
        rows[unknown[has_one]] = len(table) + found
        table = pl.concat([table, (GUEST + names.gather(guests)).to_frame("key").with_columns(guest=True)])
        unknown = unknown[~has_one]
    if len(unknown) == len(rows):
        raise InputError(f"{source}: it has only rows {which}. Name the users' column with data.user_column.")
    if count > len(unknown):
        log.info(
            f"{source}: {count - len(unknown):,} rows {which} are guests'. "
            f"Each of their {len(table) - len(keys):,} sessions or orders is a history of its own."
        )
    if len(unknown):
        log.warning(f"{source}: left out {len(unknown):,} rows {which}, as no session or order tells them apart.")
    return pl.Series(rows).scatter(unknown, None), table


def crawlers(source: object, events: pl.DataFrame, keys: pl.Series, per_day: int | None) -> np.ndarray:
    """The users who have far more rows than the others, and more than any buyer or at a machine's pace.

    A wholesaler has many lines, but in few orders. `per_day` is the `ticks` in a day, if they are instants.
    """
    counts = np.bincount(events["user"].to_numpy())
    usual = int(np.quantile(counts[counts > 0], 0.95, method="lower"))
    large, huge = (counts > max(rows, times * usual) for rows, times in (LARGE, HUGE))
    if per_day and large.any():
        pace = pl.col("ticks").n_unique() / (pl.col("ticks") // per_day).n_unique()
        paces = events.filter(large[events["user"].to_numpy()]).group_by("user").agg(pace=pace)
        huge[paces.filter(pl.col("pace") > MOST_ORDERS_A_DAY)["user"].to_numpy()] = True
    if len(found := np.flatnonzero(huge)):
        log.warning(
            f"{source}: left out {counts[found].sum():,} interactions of {len(found):,} account(s) taken for crawlers, "
            f"{listed(sorted(keys.gather(found)))}. 95% of the accounts have at most {usual:,}."
        )
    return found
