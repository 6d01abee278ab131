"""A log in daily CSV files: `read_interactions`, beside Polars' own scan and sort of the same files.

    python -m benchmarks.log_files [ROWS]...

Each side runs in a process of its own. Polars checks nothing, and leaves users and items as they are written.
"""

import sys
import time
from datetime import UTC, datetime
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import polars as pl

from benchmarks.measuring import call
from sidmill.catalog.interactions import read_interactions
from sidmill.params.data import DataParams

SIZES, ROWS_A_DAY, ITEMS = (1_000_000, 10_000_000), 2_740, 50_000
FORMAT = "%Y-%m-%d %H:%M:%S"
START = int(datetime(2015, 1, 1, tzinfo=UTC).timestamp())


def write_days(folder, rows):
    rng = np.random.default_rng(0)
    for day, start in enumerate(range(0, rows, ROWS_A_DAY)):
        count = min(ROWS_A_DAY, rows - start)
        seconds = START + 86_400 * day + np.sort(rng.integers(86_400, size=count))
        pl.select(
            user_id="U" + pl.Series(rng.integers(rows // 20, size=count)).cast(pl.String),
            item_id="P" + pl.Series(rng.integers(ITEMS, size=count)).cast(pl.String),
            timestamp=pl.from_epoch(pl.Series(seconds)).dt.to_string(FORMAT),
        ).write_csv(folder / f"day{day}.csv")


def with_polars(folder):
    """It is told the types, as guessing at dates in each file would take it several times as long."""
    schema = {"user_id": pl.String, "item_id": pl.String, "timestamp": pl.String}
    scan = pl.scan_csv(folder / "*.csv", schema=schema).with_columns(pl.col("timestamp").str.to_datetime(FORMAT))
    return scan.sort("user_id", "timestamp").collect()


def with_sidmill(folder):
    keys = "P" + pl.int_range(ITEMS, eager=True).cast(pl.String)
    return read_interactions(DataParams(interactions=str(folder)), keys)


def timed(read, folder):
    start, cpu = time.perf_counter(), time.process_time()
    rows = len(read(folder))
    return time.perf_counter() - start, time.process_time() - cpu, rows


def main():
    print("| rows | files | Polars, s | sidmill, s | × Polars | × its CPU time | Polars, GiB | sidmill, GiB |")
    print("|---" * 8 + "|")
    for rows in map(int, sys.argv[1:] or SIZES):
        with TemporaryDirectory() as scratch:
            write_days(folder := Path(scratch), rows)
            (base, base_peak), (own, peak) = (call(timed, read, folder) for read in (with_polars, with_sidmill))
            assert base[2] == own[2] == rows
            print(
                f"| {rows:,} | {len([*folder.iterdir()]):,} | {base[0]:.1f} | {own[0]:.1f} | {own[0] / base[0]:.2f} "
                f"| {own[1] / base[1]:.2f} | {base_peak / 2**30:.2f} | {peak / 2**30:.2f} |"
            )


if __name__ == "__main__":
    main()
