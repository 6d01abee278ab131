"""The files of a folder or a glob, and their tables as one."""

import glob
import logging
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import polars as pl

from sidmill.errors import InputError, listed, quoted
from sidmill.tables.files import Address, is_passed_over
from sidmill.tables.matrices import allocate, checked
from sidmill.tables.names import plain
from sidmill.tables.table import Table

log = logging.getLogger("sidmill")


def is_glob(path: Path) -> bool:
    return glob.has_magic(str(path)) and not path.exists()


def list_files(path: Path) -> tuple[Path, list[str]]:
    """The folder in which a folder or a glob starts, and the names of its files from there, day2 before day10."""
    root = path
    while is_glob(root):
        root = root.parent

    def walk(name: str) -> Iterator[str]:
        if name != "." and is_passed_over(name):
            return
        if not os.path.isdir(full := f"{root}/{name}"):  # noqa: PTH112  # pathlib is slow for thousands of files
            yield name
            return
        for inner in os.listdir(full):  # noqa: PTH208
            yield from walk(f"{name}/{inner}".removeprefix("./"))

    def natural(name: str) -> list[str | int]:
        return [int(part) if at % 2 else part for at, part in enumerate(re.split(r"([0-9]+)", name))]

    found = glob.glob(str(path.relative_to(root)), root_dir=root, recursive=True)  # noqa: PTH207
    return root, sorted(sorted({*chain(*(walk(name.rstrip("/")) for name in found))}), key=natural)


def local_files(path: Path) -> list[Path]:
    """The files that a file's path, a folder or a glob stands for."""
    if not (path.is_dir() or is_glob(path)):
        return [path] if path.is_file() else []
    root, names = list_files(path)
    return [root / name for name in names]


def joined(tables: Sequence[Table], path: Address) -> Table:
    """One table of the rows of all `tables`, each of which has its `parts`. Columns are matched by name."""
    stored = [set(table.columns) for table in tables if table.height]
    tables = [_with_partitions(table) for table in tables if table.height]
    if not tables:
        raise InputError(f"{path}: the files have no rows of data.")
    names: dict[str, str] = {}  # as the first file that has a column spells it
    own = [_matched(table.columns, names) for table in tables]
    files = Counter[str]()
    for table, columns in zip(tables, own, strict=True):
        files.update(dict.fromkeys(columns, len(table.parts)))
    parts = tuple(chain(*(table.parts for table in tables)))
    lacking = {
        name: next(table.parts[0].name for table, columns in zip(tables, own, strict=True) if name not in columns)
        for name in files
        if files[name] < len(parts)
    }
    if added := [name for name in lacking if name not in own[0] and 2 * files[name] < len(parts)]:
        log.info(f"{path}: not reading {listed(added)}, which {lacking[added[0]]} and most other files lack.")
    types: dict[str, set[pl.DataType]] = {name: set() for name in files if name not in added}
    for table, columns in zip(tables, own, strict=True):
        for name in types.keys() & columns.keys():
            types[name].add(table.schema.dtypes()[columns[name]])

    def aligned(table: Table, columns: dict[str, int]) -> pl.LazyFrame:
        def column(name: str) -> pl.Expr:
            if name not in columns:
                return pl.repeat(None, table.height)
            values = pl.nth(columns[name])
            return _as_text(values, table, columns[name]) if pl.String() in types[name] else values

        return table.frame.select(column(name).alias(name) for name in types)

    frame = pl.concat(map(aligned, tables, own), how="vertical_relaxed", rechunk=False)
    shards = tuple(chain(*(table.shards for table in tables))) if all(table.shards for table in tables) else ()
    stacked = dict.fromkeys(name for table in tables for name in table.matrices if name in types)
    matrices = {name: _stacked(tables, name, path) for name in stacked}
    frame = frame.with_columns(pl.int_range(pl.len(), dtype=pl.UInt32).alias(name) for name in matrices)
    frame = frame if shards else frame.collect().lazy()
    lines = None
    if any(table.lines is not None for table in tables):
        lines = pl.concat(
            pl.int_range(1, table.height + 1, eager=True) if table.lines is None else table.lines for table in tables
        )
    return Table(
        path,
        frame,
        frame.collect_schema(),
        sum(part.height for part in parts),
        lines,
        shards,
        parts,
        {name: file for name, file in lacking.items() if name in types},
        matrices,
        grid=all(table.grid for table in tables),
        number_cells=all(table.number_cells for table in tables),
        derived=types.keys() - set.intersection(*stored),
    )


def _matched(columns: Sequence[str], names: dict[str, str]) -> dict[str, int]:
    """The place of each column, by its name in the whole table. Two that differ only in case keep their own names."""
    bare = [plain(name) for name in columns]
    alike = Counter(bare)
    return {names.setdefault(bare[at], name) if alike[bare[at]] == 1 else name: at for at, name in enumerate(columns)}


def _with_partitions(table: Table) -> Table:
    """With a column for each folder such as hour=3, unless the files have one of that name or have no header."""
    found = [dict(re.findall(r"([^/=]+)=([^/]*)/", part.name)) for part in table.parts]
    taken = set(map(plain, table.columns))
    names = [name for name in dict.fromkeys(chain(*found)) if plain(unquote(name)) not in taken]
    if not names or table.nameless:
        return table
    rows = np.repeat(np.arange(len(found), dtype=np.uint32), [part.height for part in table.parts])
    values = pl.DataFrame({unquote(name): [unquote(each.get(name, "")) for each in found] for name in names})
    frame = table.frame.with_columns(each.replace("__HIVE_DEFAULT_PARTITION__", "")[rows] for each in values)
    return replace(table, frame=frame, schema=frame.collect_schema())


def _as_text(values: pl.Expr, table: Table, at: int) -> pl.Expr:
    """A typed column as it would be in a text file, for a folder that has both."""
    dtype = table.schema.dtypes()[at]
    if isinstance(dtype, pl.List | pl.Array):
        return values.cast(pl.List(pl.String)).list.join(", ")
    if dtype.is_float():  # pandas makes floats of whole numbers
        text = values.fill_nan(None).cast(pl.String)
        return pl.when(values.abs() < 2.0**53).then(text.str.strip_suffix(".0")).otherwise(text)
    return values.cast(pl.String)


def _stacked(tables: Sequence[Table], name: str, path: Address) -> np.ndarray:
    blocks: list[np.ndarray] = []
    for table in tables:
        if name not in table.matrices:
            raise InputError(f"{table.path}: it has no matrix {quoted(name)}, as other files of {path} have.")
        blocks.append(checked(table.matrices[name], str(table.path)))
        if (width := blocks[-1].shape[1]) != blocks[0].shape[1]:
            raise InputError(f"{table.path}: {width} dimensions, but {tables[0].path} has {blocks[0].shape[1]}.")
    return np.concatenate(blocks, out=allocate(sum(map(len, blocks)), width, np.result_type(*blocks)))
