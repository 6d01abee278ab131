"""Any table, in a file or in memory, as one Polars frame that can say where each of its rows came from."""

import logging
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from sidmill.errors import InputError, quoted
from sidmill.tables import limits
from sidmill.tables.files import Address

log = logging.getLogger("sidmill")

INDEX = "(index)"  # the column for a pandas index of labels that has no name
# The column in which a parser gives each row's line, or minus its entry in a JSON document. No header can clash.
LINE = "\0line"


@dataclass(frozen=True)
class Layout:
    """What is known of a table before it is read."""

    names: Collection[str] = ()  # the plain column names by which to know its header
    encoding: str = "utf-8"
    separator: str | None = None
    columns: tuple[str, ...] | None = None  # names for a file with no header
    param: str | None = None  # the param that gives those names
    usual: Collection[str] = ()  # more plain names, which make a row no data, though they do not make it the header
    ragged: tuple[str, ...] = ()  # names for the two columns of a file whose lines are a key and any number of values
    list_names: Collection[str] = ()  # if one of these ends `columns`, that column takes the rest of each line
    number_formats: bool = True  # a workbook's 7, shown as 007, is 007
    nested: Collection[str] = ()  # plain names: each record inside another that has such a field is a row


class Part(NamedTuple):
    """One of the files of a folder or a glob."""

    name: str  # from the folder on
    height: int
    unit: str = "line"


@dataclass(frozen=True)
class Table:
    """Text formats give only String columns. Parquet keeps its types, and is read when a column is asked for."""

    path: Address
    frame: pl.LazyFrame
    schema: pl.Schema
    height: int
    lines: pl.Series | None = None
    shards: tuple[tuple[Path, int], ...] = ()  # each Parquet file and its number of rows
    parts: tuple[Part, ...] = ()  # if a folder or a glob was named
    lacking: Mapping[str, str] = field(default_factory=dict)  # by column, a file without it. Reading it is refused.
    matrices: Mapping[str, np.ndarray] = field(default_factory=dict)  # by column, for which the frame has row numbers
    kept: pl.Series | None = None  # which of the file's rows are left, if not all
    unit: str = "line"  # what `lines` count
    grid: bool = False  # rows and columns as a spreadsheet shows them, so that a row need not be data
    number_cells: bool = False  # its numbers were stored as numbers, and have become text with a decimal point
    derived: Collection[str] = ()  # the columns that some shard does not store under that name

    @classmethod
    def from_lines(cls, frame: pl.DataFrame, path: Address, **traits: Any) -> "Table":
        """From a frame of text that has the column `LINE`."""
        cells = frame.drop(LINE)
        return cls(path, cells.lazy(), cells.schema, len(frame), frame[LINE], **traits)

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
        line = None if self.lines is None else self.lines[row]
        for part in self.parts:
            if row < part.height:
                return f"{place(line or row + 1, part.unit)} of {part.name}"
            row -= part.height
        if line is not None:
            return place(line, self.unit)
        return f"row {row + 1}" if self.shards else f"row {row} (counting from 0)"

    def only(self, mask: pl.Series) -> "Table":
        """The rows at which `mask` is true."""
        kept = mask if self.kept is None else self.kept.clone().scatter(self.kept.arg_true(), mask)
        rows = self.frame.with_row_index(LINE).filter(pl.col(LINE).is_in(mask.arg_true().implode()))
        return replace(self, frame=rows.drop(LINE), height=int(mask.sum()), kept=kept)

    def sample(self, name: str, rows: int = 200) -> pl.Series:
        """The first values of a column that are not empty."""
        for block in replace(self, lacking={}).blocks(name, 1_024):
            if len(filled := block.filter(~is_empty(block))):
                return filled.head(rows)
        return pl.Series(name, dtype=self.schema[name])

    def error(self, row: int, fault: str, kind: type[InputError] = InputError) -> InputError:
        return kind(f"{self.path}, {self.place(row)}: {fault}")

    def require(self, *names: str) -> None:
        """Refuse a file that lacks one of these columns, as its rows would pass for ones with empty cells."""
        for name in names:
            if name in self.lacking:
                raise InputError(
                    f"{self.path}: {self.lacking[name]} has no column {quoted(name)}, which other files have and "
                    "which is needed. Export that file again, or move it away."
                )

    def select(self, *names: str) -> pl.LazyFrame:
        self.require(*names)
        places = [self.columns.index(name) for name in names]  # pl.col would take some names for patterns
        return self.frame.select(pl.nth(places))

    def column(self, name: str) -> pl.Series:
        values = self.select(name).collect().to_series()
        self.check_unpacked(_text_bytes(values))
        return values

    def blocks(self, name: str, rows: int) -> Iterator[pl.Series]:
        """A column in blocks of at most `rows`, of which only one is in memory if the table is Parquet."""
        self.require(name)
        if not self.shards or name in self.derived:
            yield from (block.to_series() for block in self.select(name).collect().iter_slices(rows))
            return
        # Polars decodes a whole row group at once, and pandas writes a million rows to each.
        from pyarrow import ArrowException, parquet

        start = 0
        for shard, _ in self.shards:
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


def place(number: int, unit: str = "line") -> str:
    return f"{unit} {number}" if number > 0 else f"entry {-number}"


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
