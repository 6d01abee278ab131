"""Any table, in a file or in memory, as one Polars frame that can say where each of its rows came from."""

import json
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from sidmill.catalog import grids, limits, records, source
from sidmill.catalog.columns import listed, quoted
from sidmill.catalog.source import Address, Layout, suffix
from sidmill.errors import InputError

log = logging.getLogger("sidmill")

DELIMITED = (".csv", ".tsv", ".tab", ".txt", ".dat", ".data", ".base", ".test", ".vec", ".item", ".inter", ".itememb")
JSON = (".json", ".jsonl", ".ndjson")
PARQUET = (".parquet", ".pq")
ARROW = (".arrow", ".feather", ".ipc")
INDEX = "(index)"  # the column for a pandas index of labels that has no name


@dataclass(frozen=True)
class Table:
    """Text formats give only String columns. Parquet keeps its types, and is read when a column is asked for."""

    path: Address
    frame: pl.LazyFrame
    schema: pl.Schema
    height: int
    lines: pl.Series | None = None
    shards: tuple[tuple[Path, int], ...] = ()  # each Parquet file and its number of rows
    folder: Path | None = None  # where those lie, if a folder was named
    matrices: Mapping[str, np.ndarray] = field(default_factory=dict)  # by column, for which the frame has row numbers
    kept: pl.Series | None = None  # which of the file's rows are left, if not all

    @property
    def columns(self) -> list[str]:
        return self.schema.names()

    @property
    def nameless(self) -> bool:
        """Whether the file has no header, and the params give no names either."""
        return self.columns == [f"column {index + 1}" for index in range(len(self.columns))] != []

    def place(self, row: int) -> str:
        """Where to look in the file, such as `line 812`."""
        row = row if self.kept is None else self.kept.arg_true()[row]
        if self.lines is not None:
            return source.place(self.lines[row], "row" if suffix(self.path) == ".xlsx" else "line")
        for shard, height in self.shards:
            if row < height:
                return f"row {row + 1}" + (f" of {shard.relative_to(self.folder)}" if self.folder else "")
            row -= height
        return f"row {row} (counting from 0)"

    def only(self, mask: pl.Series) -> "Table":
        """The rows at which `mask` is true."""
        kept = mask if self.kept is None else self.kept.clone().scatter(self.kept.arg_true(), mask)
        rows = self.frame.with_row_index(source.LINE).filter(pl.col(source.LINE).is_in(mask.arg_true().implode()))
        return replace(self, frame=rows.drop(source.LINE), height=int(mask.sum()), kept=kept)

    def sample(self, name: str, rows: int = 200) -> pl.Series:
        """The first values of a column that are not empty."""
        for block in self.blocks(name, 1_024):
            if len(filled := block.filter(~is_empty(block))):
                return filled.head(rows)
        return pl.Series(name, dtype=self.schema[name])

    def error(self, row: int, fault: str) -> InputError:
        return InputError(f"{self.path}, {self.place(row)}: {fault}")

    def select(self, name: str) -> pl.LazyFrame:
        return self.frame.select(pl.nth(self.columns.index(name)))  # pl.col would take some names for patterns

    def column(self, name: str) -> pl.Series:
        values = self.select(name).collect().to_series()
        self.check_unpacked(_text_bytes(values))
        return values

    def blocks(self, name: str, rows: int) -> Iterator[pl.Series]:
        """A column in blocks of at most `rows`, of which only one is in memory if the table is Parquet."""
        if not self.shards:
            yield from (block.to_series() for block in self.select(name).collect().iter_slices(rows))
        start = 0
        for shard, _ in self.shards:
            # Polars decodes a whole row group at once, and pandas writes a million rows to each.
            from pyarrow import ArrowException, parquet

            try:
                with parquet.ParquetFile(shard, buffer_size=2**20, pre_buffer=False) as file:
                    for batch in file.iter_batches(rows, columns=[name]):
                        block, start = pl.Series(batch.column(name)), start + len(batch)
                        yield block if self.kept is None else block.filter(self.kept[start - len(batch) : start])
            except (ArrowException, OSError) as error:
                raise InputError(f"{shard}: cannot be read ({str(error).splitlines()[0]}).") from None

    def check_unpacked(self, size: int) -> None:
        if self.shards:
            packed = sum(shard.stat().st_size for shard, _ in self.shards)
            limits.check_unpacked(self.path, packed, size, limits.ANY_PARQUET_EXPANSION_BYTES)

    def keys(self, name: str, what: str) -> pl.Series:
        """A column of identifiers, as the text that was typed. None may be empty."""
        values = self.column(name)
        if values.dtype.is_nested() or values.dtype == pl.Binary:
            raise InputError(f"{self.path}: column {quoted(name)} holds {values.dtype}, which cannot be a {what}.")
        if values.dtype.is_float():  # pandas makes floats of whole numbers
            values = values.fill_nan(None)
            exact = 2.0 ** {4: 24, 8: 53}.get(values.to_numpy().itemsize, 11)
            if (row := first((values != values.floor()) | (values.abs() >= exact))) is not None:
                raise self.error(row, f"{what} {values[row]} is a float, which may have lost digits. Save it as text.")
            values = values.cast(pl.Int64)
        values = values.cast(pl.String)
        if (row := first(is_empty(values))) is not None:
            raise self.error(row, f"the {what} in column {quoted(name)} is empty.")
        return values


def _text_bytes(values: pl.Series) -> int:
    """The size of a column's text once every repeat of a value is written out."""
    if isinstance(values.dtype, pl.List | pl.Array):
        return _text_bytes(values.explode(empty_as_null=False))
    if isinstance(values.dtype, pl.Struct):
        return sum(map(_text_bytes, values.struct.unnest()))
    if isinstance(values.dtype, pl.Categorical | pl.Enum):
        return int(values.cat.len_bytes().cast(pl.Int64).sum())
    return int(values.str.len_bytes().cast(pl.Int64).sum()) if values.dtype == pl.String else 0


def first(mask: pl.Series) -> int | None:
    """The first row at which `mask` is true."""
    return int(mask.arg_true()[0]) if mask.any() else None


def is_empty(values: pl.Series) -> pl.Series:
    if values.dtype == pl.String:
        return values.str.strip_chars().fill_null("") == ""
    if values.dtype == pl.List:
        return values.list.len().fill_null(0) == 0
    return (values.fill_nan(None) if values.dtype.is_float() else values).is_null()


def complete(table: Table, roles: Mapping[str, str], skip: bool) -> Table:
    """The table without the rows that lack a value in a column of `roles`, which says what each column is."""
    for name, what in roles.items():
        if (row := first(empty := is_empty(table.column(name)))) is None:
            continue
        fault = f"the {what} in column {quoted(name)} is empty"
        if empty.all():
            raise InputError(f"{table.path}: {fault} on every row.")
        if not skip:
            advice = f"Fill it, or set data.incomplete_rows to skip, which leaves out {empty.sum():,} such row(s)."
            raise table.error(row, f"{fault}. {advice}")
        log.warning(f"{table.path}: left out {empty.sum():,} row(s) in which {fault}, first {table.place(row)}.")
        table = table.only(~empty)
    return table


@contextmanager
def readable(path: Address) -> Iterator[None]:
    """Turn a failure to open or decode `path` into one line."""
    try:
        yield
    except FileNotFoundError:
        raise InputError(f"{path}: no such file.") from None
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror or error}).") from None
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
        raise InputError(f"{path}: cannot be read ({str(error).splitlines()[0]}).") from None


def read_table(path: Address, layout: Layout) -> Table:
    """Read a table of at least one row."""
    kind, file = suffix(path), source.fetch(path)
    with readable(path):
        file.stat()
        if file.is_dir() or kind in (*PARQUET, *ARROW):
            files = shard_files(file, path)
            table = _scan_parquet(files, file, path) if suffix(files[0]) in PARQUET else _read_arrow(files, path)
        else:
            if kind in JSON:
                parse = lambda text: records.parse_json(text, path, layout.names)  # noqa: E731
                frame = source.read_text(file, layout.encoding, parse, path)
            elif kind == ".xlsx":
                frame = grids.read_workbook(file, path, layout)
            elif kind in DELIMITED or layout.separator or layout.columns:
                frame = source.read_text(file, layout.encoding, lambda t: grids.parse_delimited(t, path, layout), path)
            elif kind == ".zip":
                raise InputError(f"{path}: an archive. Unpack it, or name a file in it, as in zip://items.csv::{path}")
            else:
                raise InputError(
                    f"{path}: unknown kind of file. Tables end in .csv, .tsv, .json, .jsonl (each also with .gz), "
                    ".parquet, .arrow or .xlsx, and matrices in .npy, .npz, .pt, .safetensors or .fvecs. "
                    "For text of another name, set data.separator."
                )
            lines = frame.drop_in_place(source.LINE)
            table = Table(path, frame.lazy(), frame.schema, len(lines), lines)
    if not table.height:
        raise InputError(f"{path}: the file has no rows of data.")
    table.check_unpacked(16 * table.height)  # what one column of text takes
    return table


def is_frame(value: Any) -> bool:
    """Whether `value` is a pandas, Polars or Arrow table, or a Hugging Face data set."""
    return hasattr(type(value), "columns") or hasattr(value, "column_names")


def from_frame(frame: Any, name: str) -> Table:
    """A table in memory. Messages call it `name`."""
    import pyarrow

    try:
        if hasattr(frame, "reset_index"):  # pandas, whose index holds keys if it has a name or is not numbers
            if any(frame.index.names) or frame.index.dtype.kind not in "iu":
                labels = [label or INDEX for label in frame.index.names]
                frame = frame.reset_index(names=labels, drop=set(labels) <= set(frame.columns))
            frame = pyarrow.Table.from_pandas(frame.rename(columns=str), preserve_index=False)
        elif hasattr(frame, "with_format"):
            frame = frame.with_format("arrow")[:]
        frame = frame.collect() if isinstance(frame, pl.LazyFrame) else pl.DataFrame(frame)
    except (pyarrow.ArrowException, pl.exceptions.PolarsError, TypeError, ValueError, OverflowError) as error:
        cause = str(error.args[-1]).splitlines()[0]
        raise InputError(f"{name}: each column needs a name of its own and values of one type ({cause}).") from None
    if frame.is_empty():
        raise InputError(f"{name}: the table has no rows.")
    return Table(name, frame.lazy(), frame.schema, len(frame))


def shard_files(folder: Path, path: Address) -> list[Path]:
    """The one file, or the files of a folder of Parquet shards or of a Hugging Face `save_to_disk`."""
    if not folder.is_dir():
        return [folder]
    states = [*folder.glob("state.json")] or [*folder.glob("*/state.json")]
    if states and any(states[0].parent.glob("*.arrow")):
        if len(states) > 1:
            splits = sorted(state.parent.name for state in states)
            raise InputError(f"{path}: it holds the splits {listed(splits)}. Name one, as in {path}/{splits[-1]}")
        try:
            entries = json.loads(states[0].read_bytes())["_data_files"]
            return [states[0].with_name(entry["filename"]) for entry in [entries[0], *entries[1:]]]
        except (ValueError, LookupError, TypeError):
            raise InputError(f"{path}: its state.json lists no data files. Save the data set again.") from None
    # Spark and Hive keep markers and unfinished work under names that start with _ or a dot.
    files = sorted(
        file
        for file in folder.rglob("*")
        if file.suffix.lower() in PARQUET
        and file.is_file()
        and not any(part[0] in "._" for part in file.relative_to(folder).parts)
    )
    if not files:
        raise InputError(
            f"{path}: the folder holds no .parquet files. Name a file, a folder of Parquet shards, "
            "or a folder made by Hugging Face's save_to_disk."
        )
    return files


def _read_arrow(files: list[Path], path: Address) -> Table:
    import pyarrow

    def read(file: Path) -> Any:
        mapped = pyarrow.memory_map(str(file))
        opener = pyarrow.ipc.open_file if mapped.read_at(6, 0) == b"ARROW1" else pyarrow.ipc.open_stream
        (table := opener(mapped).read_all()).validate(full=True)
        return table

    try:
        return replace(from_frame(pyarrow.concat_tables(map(read, files)), str(path)), path=path)
    except pyarrow.ArrowException as error:
        raise InputError(f"{path}: not whole Arrow data ({str(error).splitlines()[0]}).") from None


def _scan_parquet(files: list[Path], root: Path, path: Address) -> Table:
    scans: list[pl.LazyFrame] = []
    shards = []
    for file in files:
        with readable(file):
            scan = pl.scan_parquet(file.resolve(), glob=False, hive_partitioning=False)
            schema = scan.collect_schema()
            shards.append((file, scan.select(pl.len()).collect().item()))
        if not scans:
            columns = schema.names()
        elif odd := sorted(set(columns) ^ set(schema.names())):
            raise InputError(f"{file}: column {quoted(odd[0])} is in only one of this shard and {files[0].name}.")
        scans.append(scan.select(pl.nth([schema.names().index(name) for name in columns])))
    frame = pl.concat(scans, how="vertical_relaxed")
    height, folder = sum(height for _, height in shards), root if root.is_dir() else None
    return Table(path, frame, frame.collect_schema(), height, shards=tuple(shards), folder=folder)
