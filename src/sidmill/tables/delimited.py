"""CSV and other text with a separator between its cells.

Polars pads a short row without a word and knows no line numbers, so it gets only text in which each line is a whole row
(see regular.py). The standard library splits the rest, and finds the line of a fault.
"""

import codecs
import csv
import io
import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

import polars as pl

from sidmill.errors import InputError
from sidmill.tables import limits
from sidmill.tables.files import Address, parse_text, read_bytes
from sidmill.tables.names import plain
from sidmill.tables.regular import BLOCK_BYTES, MAX_WIDTH, Form, split_files, whole_rows
from sidmill.tables.rows import HEADER_WITHIN, Row, count_filled, find_header, find_start, to_frame
from sidmill.tables.table import Layout, Part, Table, readable

log = logging.getLogger("sidmill")

SEPARATORS = (",", "\t", ";", "|", "::")
STAND_IN = "\x1f"  # for a separator of several characters, which the csv module does not take
BLANKS = ""  # as a separator: any run of spaces and tabs, with no quoting


class QuoteError(InputError):
    """A cell opens with a quote and is not a well-formed quoted cell."""


def read_delimited(file: Path, path: Address, layout: Layout) -> Table:
    return _read(read_bytes(file, path), path, layout)[0]


def read_many(
    root: Path, names: Iterable[str], start: str, layout: Layout, forms: dict[bytes, Form], ended: dict[str, bool]
) -> Iterator[Table]:
    """The files of a folder, which messages call `start` and their name. Those with one header are split together.

    `forms` gathers the headers seen, and `ended` whether each file ends in a line break.
    """

    def alone(name: str, data: bytes) -> Table:
        table, form = _read(data, start + name, layout)
        if form:
            forms[form.header] = form
        return replace(table, parts=(Part(name, table.height),))

    def together(files: dict[str, bytes], form: Form | None) -> Iterator[Table]:
        if form and (split := split_files([*files.values()], form)):
            parts = tuple(part for part in map(Part, files, split[1]) if part.height)
            yield Table.from_lines(split[0], start + parts[0].name, grid=True, parts=parts)
        else:
            for name, data in files.items():
                yield from together({name: data}, form) if form and len(files) > 1 else [alone(name, data)]

    batch: dict[str, bytes] = {}
    size, current = 0, None
    for name in names:
        with readable(start + name):
            data = read_bytes(root / name, start + name)
        ended[name] = data[-4:].rstrip(b"\0").endswith((b"\n", b"\r"))
        top = data[: data.find(b"\n") + 1]
        form = forms.get(top) if top else None
        if top and not form and b"" in forms and not top.startswith(codecs.BOM_UTF8):  # earlier ones have no header
            cells = top.decode(errors="replace").split(forms[b""].separator)
            form = None if any(plain(cell) in layout.names for cell in cells) else forms[b""]
        if form is not current or size + len(data) > BLOCK_BYTES:
            yield from together(batch, current)
            batch, size, current = {}, 0, form
        if form:
            batch[name], size = data, size + len(data)
        else:
            yield alone(name, data)
    yield from together(batch, current)


def _read(data: bytes, path: Address, layout: Layout) -> tuple[Table, Form | None]:
    frame, form = parse_text(data, layout.encoding, lambda text: _parse(text, data, path, layout), path)
    return Table.from_lines(frame, path, grid=True), form


def _parse(text: TextIO, data: bytes, path: Address, layout: Layout) -> tuple[pl.DataFrame, Form | None]:
    """The rows, and their form if Polars could split them."""
    head = [line[: 2**20] for line in islice(text, HEADER_WITHIN)]
    if "\0" in "".join(head[:1]):
        raise InputError(f"{path}: the header holds NUL bytes. If the file is UTF-16, set data.encoding to utf-16-le.")
    separator = _find_separator(head, layout)
    top = [split_line(line, separator) for line in head]
    start, names = find_start(top, path, layout)
    first_row = top[start] if head else []
    spaced = separator == " " or any(cell.startswith(" ") for cell in first_row[1:])

    lists = names and layout.ragged and layout.columns and _ragged_names(iter(()), layout)
    usual = not (start or spaced or lists) and len(separator) == 1 and separator.isascii()
    usual = usual and plain(layout.encoding) == "utf8" and 1 < len(first_row) <= MAX_WIDTH
    if usual and re.match(whole_rows(separator, len(first_row)), head[0]) and len(head[0]) < 2**20:
        columns = to_frame(iter([] if names else [(1, first_row)]), path, "line", names).columns[:-1]
        header = b"" if names else data[: data.find(b"\n") + 1]
        form = Form(header, separator, columns, first_row[0])
        fits = len(columns) == len(first_row) and (names or header) and b"\r" not in header[:-2]
        if fits and (split := split_files([data], form)):
            return split[0], form

    def parse(text: TextIO, quoting: Any) -> pl.DataFrame:
        def rows() -> Iterator[Row]:
            dialect = {"quoting": quoting, "skipinitialspace": spaced, "strict": True}
            return split_rows(text, start, separator, len(first_row), path, **dialect)

        if names and layout.ragged and (list_names := _ragged_names(rows(), layout)):
            kept = len(list_names) - 1
            joined = ((line, [*row[:kept], ", ".join(row[kept:])]) for line, row in rows())
            return to_frame(joined, path, "line", list_names)
        return to_frame(rows(), path, "line", names)

    try:
        return parse(text, csv.QUOTE_MINIMAL), None
    except InputError as error:
        if isinstance(error, QuoteError) and (separator == "\t" or (names and separator in ("|", "::"))):
            # Many such files know no quoting, and in them "Weird Al" Live is just a title.
            log.warning(f"{path}: its quotes do not pair up as quoted cells, so all of them are kept as text.")
            return parse(text, csv.QUOTE_NONE), None
        text.seek(0)
        if '\\"' not in (whole := text.read()):
            raise
        try:  # as MySQL, Spark and PHP write a quote inside a cell
            doubled = re.sub(r'\\([\\"])', lambda found: found[1].replace('"', '""'), whole)
            frame = parse(io.StringIO(doubled), csv.QUOTE_MINIMAL)
        except InputError as other:  # "C:\dir\" is a whole cell, but \" before a letter shows how the file is written
            raise (other if re.search(r'\\"\w', whole) else error) from None
    log.info(f'{path}: reading \\" inside a cell as a quote.')
    return frame, None


def split_rows(text: TextIO, start: int, separator: str, width: int, path: Address, **dialect: Any) -> Iterator[Row]:
    """The rows after the first `start` lines, one at a time. `dialect` holds options of the csv module."""
    text.seek(0)
    reader = _reader(islice(text, start, None), separator, **dialect)
    line, separator, warned = start + 1, reader.dialect.delimiter, False
    try:
        for cells in reader:
            last = start + reader.line_num
            # Two stray quotes make one well-formed cell of all the rows between them.
            if last > line and not warned and _could_be_rows(separator.join(cells), separator, width):
                doubt = f"{path}, line {line}: a quoted cell runs to line {last}, over lines that look like rows."
                if separator == "\t":
                    raise QuoteError(doubt)
                log.warning(f"{doubt} They are read as one row. If that is wrong, look for a stray quote.")
                warned = True
            yield line, cells
            line = last + 1
    except csv.Error:  # it has one class for both faults, so the row's length tells them apart
        text.seek(0)
        if sum(map(len, islice(text, line - 1, start + reader.line_num))) > limits.MAX_CELL_CHARACTERS:
            fault = f"a cell is over the limit of {limits.MAX_CELL_CHARACTERS:,} characters, or its quote never closes."
            raise InputError(f"{path}, line {line}: {fault}") from None
        fault = 'a quoted cell does not end at its closing quote. Close it, and write a quote inside it as "".'
        raise QuoteError(f"{path}, line {line}: {fault}") from None


def _reader(lines: Iterable[str], separator: str, **dialect: Any) -> Any:
    csv.field_size_limit(max(csv.field_size_limit(), limits.MAX_CELL_CHARACTERS))
    if separator == BLANKS:
        lines = (line.replace("\t", " ").replace("\xa0", " ") for line in lines)
        separator, dialect = " ", dialect | {"quoting": csv.QUOTE_NONE}
    if separator == " ":
        lines, dialect = (line.strip() for line in lines), dialect | {"skipinitialspace": True}
    elif len(separator) > 1:
        lines, dialect = (line.replace(separator, STAND_IN) for line in lines), dialect | {"quoting": csv.QUOTE_NONE}
    return csv.reader(lines, delimiter=separator if len(separator) == 1 else STAND_IN, **dialect)


def split_line(line: str, separator: str, **dialect: Any) -> list[str]:
    return next(_reader([line], separator, **dialect), [])[: limits.MAX_COLUMNS]


def _find_separator(head: Sequence[str], layout: Layout) -> str:
    """The one that shows the most known names in a line. Failing that, one that splits every line, and evenly."""
    if layout.separator and any(layout.separator in line for line in head):
        return layout.separator
    lines = [line for line in head if line.strip()]
    spaces = [" "] if lines and not any(mark in lines[0] for mark in SEPARATORS) else []
    split = {mark: [split_line(line, mark) for line in lines] for mark in [*SEPARATORS, *spaces]}
    widths = {mark: {len(row) for row in rows} for mark, rows in split.items()}
    scores = {mark: find_header(split[mark], layout.names)[0] for mark in SEPARATORS}
    likeliest = max(scores, key=lambda mark: scores[mark])
    known, filled = scores[likeliest]
    # One known name may be chance, as in a title that holds ", author,".
    everywhere = [mark for mark in split if min(widths[mark], default=0) > 1]
    if even := [mark for mark in everywhere if len(widths[mark]) == 1]:
        everywhere = [] if known > 1 or (known and likeliest in even) else even
    elif known and filled > 1:
        everywhere = []
    if everywhere:
        return max(everywhere, key=lambda mark: (mark in ("\t", "::"), min(widths[mark])))
    return " " if spaces and not known and filled < 2 else likeliest


def _ragged_names(rows: Iterator[Row], layout: Layout) -> list[str] | None:
    """Column names for a file whose lines end in any number of values, or None if it is an ordinary table."""
    if layout.columns:
        return list(layout.columns) if plain(layout.columns[-1]) in layout.list_names else None
    keys, widths = set(), set()
    for _, row in rows:
        if count_filled(row):
            if row[0] in keys:
                return None
            keys.add(row[0])
            widths.add(len(row))
    return list(layout.ragged) if len(widths) > 1 else None


def _could_be_rows(text: str, separator: str, width: int) -> bool:
    return width > 1 and all(line.count(separator) == width - 1 for line in text.split("\n"))
