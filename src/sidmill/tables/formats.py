"""Which reader takes which file. A new format is one reader function, and one row of `READERS`."""

import logging
from collections.abc import Callable, Collection
from dataclasses import replace
from itertools import groupby
from pathlib import Path

from sidmill.addresses import redacted
from sidmill.errors import InputError
from sidmill.tables.columnar import PARQUET, read_arrow, read_parquet, saved_files
from sidmill.tables.delimited import read_delimited, read_many
from sidmill.tables.files import Address, fetch, is_remote, suffix
from sidmill.tables.folders import is_glob, joined, list_files
from sidmill.tables.matrices import read_arrays
from sidmill.tables.names import plain
from sidmill.tables.records import read_json
from sidmill.tables.regular import Form
from sidmill.tables.table import Layout, Part, Table, readable
from sidmill.tables.workbooks import read_workbook

log = logging.getLogger("sidmill")

# It takes the file on this machine, what to call it in a message, and what is known of it.
Reader = Callable[[Path, Address, Layout], Table]

READERS: dict[tuple[str, ...], Reader] = {
    (".csv", ".tsv", ".tab", ".txt", ".dat", ".data"): read_delimited,
    (".base", ".test", ".vec", ".item", ".inter", ".itememb"): read_delimited,  # of MovieLens, word2vec and RecBole
    (".json", ".jsonl", ".ndjson"): read_json,
    (".xlsx",): read_workbook,
    PARQUET: read_parquet,
    (".arrow", ".feather", ".ipc"): read_arrow,
    (".npy", ".npz", ".pt", ".pth", ".safetensors", ".fvecs"): read_arrays,
}
KINDS = frozenset().union(*READERS)
PACKED = (".zip", ".bz2", ".xz", ".zst", ".7z", ".tar", ".tgz", ".xls")  # in a folder, these may hide a day's rows


def read_table(path: Address, layout: Layout, kinds: Collection[str] = KINDS) -> Table:
    """Read a table of at least one row: a file, or the files of those `kinds` in a folder or a glob."""
    kind, file = suffix(path), fetch(path)
    path = redacted(path) if isinstance(path, str) else path
    with readable(path):
        if file.is_dir() or is_glob(file):
            table = joined(_read_files(file, path, layout, kinds), path)
        else:
            file.stat()
            table = _reader(kind, path, layout)(file, path, layout)
    if not table.height:
        raise InputError(f"{path}: the file has no rows of data.")
    table.check_unpacked(16 * table.height)  # what one column of text takes
    return table


def _read_files(folder: Path, path: Address, layout: Layout, kinds: Collection[str]) -> list[Table]:
    root, names = list_files(folder)
    names = saved_files(folder, path) or _data_files(names, path, layout, kinds)
    start = f"{path}: " if is_remote(path) else f"{root}/"
    tables: list[Table] = []
    forms: dict[bytes, Form] = {}
    ended: dict[str, bool] = {}
    for read, group in groupby(names, lambda name: _reader(suffix(name), path, layout)):
        if read is read_delimited:
            tables += read_many(root, group, start, layout, forms, ended)
            continue
        for name in group:
            with readable(start + name):
                table = read(root / name, start + name, layout)
            part = Part(name, table.height, "row" if table.lines is None else table.unit)
            tables.append(replace(table, parts=(part,)))
    _check_ends(tables, ended, start)
    return tables


def _check_ends(tables: list[Table], ended: dict[str, bool], start: str) -> None:
    """A cut inside a file's last cell leaves a whole row. Only its missing line break shows it, if others have one."""
    if all(ended.values()) or 2 * sum(ended.values()) < len(ended):
        return
    headers = {frozenset(map(plain, table.columns)) for table in tables if table.height}
    bare = [table for table in tables if not table.height and frozenset(map(plain, table.columns)) in headers]
    whole = {table.parts[0].name for table in bare}
    if cut := [name for name in ended if not ended[name] and name not in whole]:
        raise InputError(
            f"{start}{cut[0]}: it looks cut off, as it does not end in a line break like the other files. "
            "Export it again or, if it is whole, add the line break."
        )


def _data_files(names: list[str], path: Address, layout: Layout, kinds: Collection[str]) -> list[str]:
    suffixes = {name: suffix(name) for name in names}
    found = [name for name in names if suffixes[name] in kinds]
    found = found or (names if layout.separator or layout.columns else [])
    if packed := [name for name in names if suffixes[name] in PACKED]:
        raise InputError(f"{path}: {packed[0]} cannot be read. Unpack it or save it as CSV, or move it away.")
    if twice := sorted({f"{name}.gz" for name in found} & {*found}):
        raise InputError(f"{path}: {twice[0]} is there both packed and unpacked, and would count twice. Remove one.")
    if not found:
        advice = "For text with other names, set data.separator." if names else "Check the path."
        raise InputError(f"{path}: no files of tables, such as .csv or .parquet, are there. {advice}")
    if others := sorted({*names} - {*found}):
        log.warning(f"{path}: passed over {len(others):,} file(s) of other kinds, first {others[0]}.")
    return found


def _reader(kind: str, path: Address, layout: Layout) -> Reader:
    for suffixes, reader in READERS.items():
        if kind in suffixes:
            return reader
    if layout.separator or layout.columns:
        return read_delimited
    if kind == ".zip":
        raise InputError(f"{path}: an archive. Unpack it, or name a file in it, as in zip://items.csv::{path}")
    raise InputError(
        f"{path}: unknown kind of file. Tables end in .csv, .tsv, .json, .jsonl (each also with .gz), "
        ".parquet, .arrow or .xlsx, and matrices in .npy, .npz, .pt, .safetensors or .fvecs. "
        "For text of another name, set data.separator."
    )
