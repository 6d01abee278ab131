"""What a promoted release keeps for the gate: a digest of its log, and the figures of each night up to it."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl

from sidmill.catalog.hashes import combined, strong_hashes
from sidmill.catalog.log import Log
from sidmill.catalog.orders import DAY
from sidmill.catalog.split import newest
from sidmill.release.builder import amended
from sidmill.release.files import parquet_bytes
from sidmill.release.release import Release
from sidmill.storage import check_format, json_bytes

FORMAT_VERSION = 1
NIGHTS, DIGEST = "nights.json", "log_digest.parquet"
MOST_NIGHTS = 1000
GROUPS = 256  # of users. A row's hash takes only its user's group, so it cannot confirm a guess at a key.
SAMPLE, UNDATED_SAMPLE = 48, 2048  # the rows kept of each day, or of a whole log with no dates

Night = dict[str, float]  # "time" is that of its newest row. Scores are named like "champion/recall_10".


@dataclass(frozen=True)
class Record:
    # Each `day`'s lowest `hash`es, with their user's `group`, their `item`'s hash and their number of `rows`, and
    # the day's totals. A log with no dates is all day 0.
    digest: pl.DataFrame
    newest: int | None  # the time of the log's newest row
    dated: bool
    nights: list[Night]


def make_record(log: Log, keys: pl.Series, before: Record | None = None, figures: Night | None = None) -> Record:
    """Of `log`, whose items are `keys`. Its rows since the record `before` are one more night, with these `figures`."""
    rows, last, nights = hashed_rows(log, keys), newest(log), before.nights if before else []
    distinct = rows.group_by("day", "hash", "group", "item").agg(rows=pl.len()).sort(pl.all())
    sample = distinct.filter(pl.int_range(pl.len()).over("day") < (SAMPLE if log.dated else UNDATED_SAMPLE))
    if before and before.newest is not None and last is not None and last > before.newest:
        new = log.events.filter(pl.col("time") > before.newest)
        counts = {"new_rows": len(new), "users": new["user"].n_unique(), "orders": new["order"].n_unique()}
        nights = [*nights, {"time": last, **counts, **(figures or {})}][-MOST_NIGHTS:]
    return Record(sample.join(day_totals(rows), "day", maintain_order="left"), last, log.dated, nights)


def hashed_rows(log: Log, keys: pl.Series) -> pl.DataFrame:
    """Each row as a digest knows it. Times that are no dates are ignored, as an export may number them anew."""
    time = log.time if log.dated and log.time is not None else np.zeros(len(log), np.int64)
    group, item = (log.users["hash"].to_numpy() % GROUPS).astype(np.uint8)[log.user], item_hashes(keys)[log.item]
    rows = pl.DataFrame({"time": time, "day": time // DAY, "group": group, "item": item})
    first = pl.Series(combined(log.user, item, time)).is_first_distinct()
    return rows.with_columns(hash=combined(group, item, time).astype(np.uint32), copy=~first)


def item_hashes(keys: pl.Series) -> np.ndarray:
    return strong_hashes(keys).astype(np.uint32)


def day_totals(rows: pl.DataFrame) -> pl.DataFrame:
    """`day_copies` is the share of rows that have another's user, item and time."""
    return rows.group_by("day").agg(day_rows=pl.len().cast(pl.Int64), day_copies=pl.col("copy").mean())


def with_record(release: Release, record: Record) -> Release:
    """The same release, with the record among its files."""
    facts = {"format_version": FORMAT_VERSION, "newest": record.newest, "dated": record.dated, "nights": record.nights}
    return amended(release, release.metrics, {NIGHTS: json_bytes(facts), DIGEST: parquet_bytes(record.digest)})


def record_of(release: Release | None) -> Record | None:
    """Only a release that the flow promoted with a log has one."""
    if release is None or NIGHTS not in release.manifest["files"]:
        return None
    facts = json.loads(release.file(NIGHTS))
    check_format(facts.pop("format_version"), FORMAT_VERSION, Path(release.name, NIGHTS))
    return Record(pl.read_parquet(release.file(DIGEST)), **facts)


def nights_of(release: Release) -> list[Night]:
    """The oldest first."""
    return record.nights if (record := record_of(release)) else []
