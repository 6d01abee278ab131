"""Parquet and Arrow files, which keep their columns' types."""

import json
from dataclasses import replace
from pathlib import Path

import polars as pl

from sidmill.errors import InputError, listed
from sidmill.tables.files import Address
from sidmill.tables.table import Layout, Table, from_frame

PARQUET = (".parquet", ".pq")


def read_parquet(file: Path, path: Address, layout: Layout) -> Table:
    scan = pl.scan_parquet(file.resolve(), glob=False, hive_partitioning=False)
    schema, height = scan.collect_schema(), scan.select(pl.len()).collect().item()
    return Table(path, scan, schema, height, shards=((file, height),))


def read_arrow(file: Path, path: Address, layout: Layout) -> Table:
    import pyarrow

    try:
        mapped = pyarrow.memory_map(str(file))
        opener = pyarrow.ipc.open_file if mapped.read_at(6, 0) == b"ARROW1" else pyarrow.ipc.open_stream
        (table := opener(mapped).read_all()).validate(full=True)
    except pyarrow.ArrowException as error:
        raise InputError(f"{path}: not whole Arrow data ({str(error).splitlines()[0]}).") from None
    if not len(table):
        return Table(path, pl.LazyFrame(), pl.Schema(), 0)
    return replace(from_frame(table, str(path)), path=path)


def saved_files(folder: Path, path: Address) -> list[str]:
    """The names of the data files if the folder is from Hugging Face's `save_to_disk`, or else none."""
    states = [*folder.glob("state.json")] or [*folder.glob("*/state.json")]
    if not (states and any(states[0].parent.glob("*.arrow"))):
        return []
    if len(states) > 1:
        splits = sorted(state.parent.name for state in states)
        raise InputError(f"{path}: it holds the splits {listed(splits)}. Name one, as in {path}/{splits[-1]}")
    try:
        entries = json.loads(states[0].read_bytes())["_data_files"]
        return [str(states[0].with_name(entry["filename"]).relative_to(folder)) for entry in [entries[0], *entries[1:]]]
    except (ValueError, LookupError, TypeError):
        raise InputError(f"{path}: its state.json lists no data files. Save the data set again.") from None
