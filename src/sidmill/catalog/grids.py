"""CSV and xlsx as rows of text, each with the line that it came from.

The standard library splits CSV, because Polars pads a short row without a word and knows no line numbers.
"""

import csv
import logging
import re
import warnings
import zipfile
import zlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import reduce
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

import polars as pl

from sidmill.catalog import limits
from sidmill.catalog.columns import HISTORY, USUAL, like_ids, plain, quoted
from sidmill.catalog.source import LINE, Address, Layout
from sidmill.errors import InputError

log = logging.getLogger("sidmill")

HEADER_WITHIN = 50
CHUNK_CELLS = 500_000
SEPARATORS = (",", "\t", ";", "|", "::")
STAND_IN = "\x1f"  # for a separator of several characters, which the csv module does not take

Row = tuple[int, Sequence[str]]


class QuoteError(InputError):
    """A cell opens with a quote and is not a well-formed quoted cell."""


def parse_delimited(text: TextIO, path: Address, layout: Layout) -> pl.DataFrame:
    csv.field_size_limit(max(csv.field_size_limit(), limits.MAX_CELL_CHARACTERS))
    head = [line[: 2**20] for line in islice(text, HEADER_WITHIN)]
    if "\0" in "".join(head[:1]):
        raise InputError(f"{path}: the header holds NUL bytes. If the file is UTF-16, set data.encoding to utf-16-le.")
    separator = _find_separator(head, layout)
    top = [_cells(line, separator) for line in head]
    start, names = _find_start(top, path, layout)
    first_row = top[start] if head else []
    spaced = separator == " " or any(cell.startswith(" ") for cell in first_row[1:])

    def rows(quoting: Any) -> Iterator[Row]:
        text.seek(0)
        reader = _reader(islice(text, start, None), separator, quoting=quoting, skipinitialspace=spaced, strict=True)
        return _numbered(reader, start, len(first_row), path)

    def parse(quoting: Any) -> pl.DataFrame:
        if names and layout.histories and (list_names := _history_lines(rows(quoting), layout)):
            kept = len(list_names) - 1
            joined = ((line, [*row[:kept], ", ".join(row[kept:])]) for line, row in rows(quoting))
            return _frame(joined, path, "line", list_names)
        return _frame(rows(quoting), path, "line", names)

    try:
        return parse(csv.QUOTE_MINIMAL)
    except QuoteError:
        if separator != "\t" and not (names and separator in ("|", "::")):
            raise
    # Many such files know no quoting, and in them "Weird Al" Live is just a title.
    log.warning(f"{path}: its quotes do not pair up as quoted cells, so all of them are kept as text.")
    return parse(csv.QUOTE_NONE)


def _reader(lines: Iterable[str], separator: str, **dialect: Any) -> Any:
    if separator == " ":
        lines, dialect = (line.strip() for line in lines), dialect | {"skipinitialspace": True}
    elif len(separator) > 1:
        lines, dialect = (line.replace(separator, STAND_IN) for line in lines), dialect | {"quoting": csv.QUOTE_NONE}
    return csv.reader(lines, delimiter=separator if len(separator) == 1 else STAND_IN, **dialect)


def _cells(line: str, separator: str) -> list[str]:
    return next(_reader([line], separator), [])[: limits.MAX_COLUMNS]


def _find_separator(head: Sequence[str], layout: Layout) -> str:
    """The one that shows the most known names in a line. Failing that, one that splits every line, and evenly."""
    if layout.separator and any(layout.separator in line for line in head):
        return layout.separator
    lines = [line for line in head if line.strip()]
    spaces = [" "] if lines and not any(mark in lines[0] for mark in SEPARATORS) else []
    split = {mark: [_cells(line, mark) for line in lines] for mark in [*SEPARATORS, *spaces]}
    widths = {mark: {len(row) for row in rows} for mark, rows in split.items()}
    scores = {mark: _find_header(split[mark], layout.names)[0] for mark in SEPARATORS}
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


def _find_start(rows: Sequence[Sequence[str]], path: Address, layout: Layout) -> tuple[int, list[str] | None]:
    """The index of the header and None, or else that of the first row of data and names for its columns."""
    top = next((index for index, row in enumerate(rows) if _filled(row)), None)
    if top is None:
        return 0, None
    start = _find_header(rows, layout.names)[1]
    if layout.columns:
        given = [plain(name) for name in layout.columns]
        if [plain(cell) for cell in rows[top][: len(given)]] == given:
            return top, None
        if not _is_data(rows[top:], layout.names) and any(plain(cell) in layout.names for cell in rows[top]):
            raise InputError(f"{path}: line {top + 1} is a header, and {layout.param} is for a file with none.")
    elif not _is_data(rows[start:], layout.names):
        if skipped := [" ".join(row).strip() for row in rows[:start] if _filled(row)]:
            log.warning(
                f"{path}: the header is on line {start + 1}. "
                f"Skipped {len(skipped)} line(s) above it, from {quoted(skipped[0])}."
            )
        return start, None
    elif not _is_data(rows[top:], layout.names) and len(rows[top]) == len(rows[start]):  # a title line is narrower
        return top, None
    names = list(layout.columns or ())
    return top, names + [f"column {index + 1}" for index in range(len(names), len(rows[top]))]


def _is_data(rows: Sequence[Sequence[str]], names: Collection[str]) -> bool:
    """Whether the first row is like those below: N100 above N101 is data, and a word above numbers is a header."""
    cells, below = [cell.strip() for cell in rows[0]], [row for row in rows[1:] if _filled(row)]
    known = [plain(cell) in names for cell in cells]
    if any(known) and cells == [str(index) for index in range(len(cells))]:  # as pandas names unnamed columns
        return False
    numbered, alike = [], []
    for index, cell in enumerate(cells[:100]):
        under = [row[index].strip() for row in below if index < len(row) and row[index].strip()]
        shape, shapes = _shape(cell), list(map(_shape, under))
        if "9" not in shape and "a" in shape and shapes and all("9" in each and " " not in each for each in shapes):
            return False
        if known[index] and "9" in shape and len(cell) < 8:  # col1 above ab1 is a name
            shape, shapes = re.sub(r"\d+", "9", cell), [re.sub(r"\d+", "9", each) for each in under]
        alike.append(shape in shapes or (not below and cell.isdigit()))
        numbered.append("9" in shape and alike[-1] and (index == 0 or known[index] or not any(known)))
    # With no digits to go by: red-hat above blue-cap, beside a phrase, in a row with no usual name.
    unusual = not like_ids(cells) and not any(plain(cell) in USUAL for cell in cells)
    return any(numbered) or (
        unusual and len(cells) > 1 and "a-a" in _shape(cells[0]) and alike[0] and " " in "".join(cells)
    )


def _shape(cell: str) -> str:
    """`a9` for N100. A long mix of letters and digits, such as a hash, is `a9` too."""
    mixed = re.sub(r"\b(?=\w*\d)(?=\w*[^\W\d])\w{8,}", "a9", cell.strip()[:80])
    return re.sub(r"[^\W\d]+", "a", re.sub(r"\d+", "9", mixed))


def _history_lines(rows: Iterator[Row], layout: Layout) -> list[str] | None:
    """Column names for a file whose lines end in any number of items, or None if it is an ordinary table."""
    if layout.columns:
        return list(layout.columns) if plain(layout.columns[-1]) in HISTORY else None
    users, widths = set(), set()
    for _, row in rows:
        if _filled(row):
            if row[0] in users:
                return None
            users.add(row[0])
            widths.add(len(row))
    return ["user", "history"] if len(widths) > 1 else None


def _numbered(reader: Any, start: int, width: int, path: Address) -> Iterator[Row]:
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
    except csv.Error as error:
        if "field limit" in str(error):
            fault = f"a cell is over the limit of {limits.MAX_CELL_CHARACTERS:,} characters, or its quote never closes."
            raise InputError(f"{path}, line {line}: {fault}") from None
        fault = 'a quoted cell does not end at its closing quote. Close it, and write a quote inside it as "".'
        raise QuoteError(f"{path}, line {line}: {fault}") from None


def _could_be_rows(text: str, separator: str, width: int) -> bool:
    return width > 1 and all(line.count(separator) == width - 1 for line in text.split("\n"))


def _find_header(rows: Sequence[Sequence[str]], names: Collection[str]) -> tuple[tuple[int, int], int]:
    """How much the likeliest row looks like a header, and its index."""
    scores = [(sum(plain(cell) in names for cell in row), _filled(row)) for row in rows]
    if not scores:
        return (0, 0), 0
    best = max(scores)
    if not best[0]:
        best = max(scores, key=lambda score: min(score[1], 2))
    return best, scores.index(best)


def _filled(cells: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _frame(rows: Iterator[Row], path: Address, unit: str, given: Sequence[str] | None) -> pl.DataFrame:
    """Without `given` names, the first row is the header. Blank rows are no data, and any other must be as wide."""
    header_line, header = next(chain([(0, given)] if given else [], rows), (0, []))
    if not _filled(header):
        raise InputError(f"{path}: the file is empty.")
    limits.check_count(path, len(header), limits.MAX_COLUMNS, "columns")
    names = [name.strip() for name in header]
    while not names[-1]:
        names.pop()
    width, seen = len(names), set()
    for index, name in enumerate(names):
        if name in seen:
            raise InputError(f"{path}, {unit} {header_line}: column {quoted(name)} appears twice. Rename one.")
        names[index] = name or f"column {index + 1}"
        seen.add(names[index])

    def chunk() -> pl.DataFrame:
        columns = {name: pl.Series(cells[index::width], dtype=pl.String) for index, name in enumerate(names)}
        return pl.DataFrame({**columns, LINE: pl.Series(lines, dtype=pl.Int64)})

    chunks: list[pl.DataFrame] = []
    cells: list[str] = []
    lines: list[int] = []
    for line, row in rows:
        if not (row and row[0].strip()) and not _filled(row):
            continue
        if len(row) != width:
            if len(row) < width or len(row) > len(header) + 1 or _filled(row[width:]):
                raise InputError(
                    f"{path}, {unit} {line}: {len(row)} cell(s), but the {'table' if given else 'header'} has {width}. "
                    "Every row needs every cell, and a cell that holds the separator needs quotes."
                )
            row = row[:width]
        if row == header:
            log.warning(f"{path}, {unit} {line}: skipped a repeat of the header.")
            continue
        cells += row
        lines.append(line)
        if len(cells) >= CHUNK_CELLS:
            chunks.append(chunk())
            cells, lines = [], []
    return pl.concat([*chunks, chunk()])


def read_workbook(file: Path, path: Address, layout: Layout) -> pl.DataFrame:
    """The sheet whose header shows the most known names."""
    import fastexcel

    def rows_of(name: str) -> pl.DataFrame:
        return book.load_sheet(name, header_row=None, skip_rows=0, dtypes="string").to_polars().fill_null("")

    try:
        with zipfile.ZipFile(file) as archive:
            size = sum(member.file_size for member in archive.infolist())
            limits.check_unpacked(path, file.stat().st_size, size)
            limits.check_text_size(path, size)
            for member in archive.namelist():
                if "worksheets/" in member:
                    _check_extent(path, archive.read(member))
            styles = b"".join(archive.read(member) for member in archive.namelist() if member.endswith("styles.xml"))
        book = fastexcel.read_excel(file)
        sheets = {name: rows_of(name) for name in book.sheet_names}
    except (zipfile.BadZipFile, zlib.error, fastexcel.FastExcelError):
        raise InputError(f"{path}: not a whole xlsx workbook, or it has a password. Save it again as xlsx.") from None
    scores = {name: _find_header(sheet.head(HEADER_WITHIN).rows(), layout.names)[0] for name, sheet in sheets.items()}
    chosen = max(scores, key=lambda name: scores[name])
    if sum(not sheet.is_empty() for sheet in sheets.values()) > 1:
        log.warning(f"{path}: reading only sheet {quoted(chosen)} of {len(sheets)}.")
    rows: Iterator[Sequence[str]] = sheets[chosen].iter_rows()
    if layout.number_formats and re.search(rb'formatCode="[^".#]*00[^".#]*"', styles):
        rows = _as_shown(rows, file, chosen)
    top = list(islice(rows, HEADER_WITHIN))
    start, names = _find_start(top, path, layout)
    return _frame(enumerate(chain(top[start:], rows), start + 1), path, "row", names)


def _as_shown(rows: Iterator[Sequence[str]], file: Path, sheet: str) -> Iterator[Sequence[str]]:
    """Whole numbers as a format such as 00000 or "SKU-"000 shows them. The quick reader knows no formats."""
    import openpyxl

    with warnings.catch_warnings(action="ignore"):
        book = openpyxl.load_workbook(file, read_only=True, data_only=True)
    book[sheet].reset_dimensions()
    for row, cells in zip(rows, book[sheet].iter_rows(), strict=False):
        # The quick reader leaves out empty columns at the left, so cells are matched by their values.
        shown: dict[str, list[str]] = {}
        for cell in cells:
            shown.setdefault(str(cell.value), []).append(_formatted(cell.value, cell.number_format or ""))
        yield [shown[text].pop(0) if shown.get(text) else text for text in row]
    yield from rows
    book.close()


def _formatted(value: Any, code: str) -> str:
    parts = re.findall(r'"([^"]*)"|\\(.)|([- ()/])|(.)', code)
    if type(value) is not int or value < 0 or {digit for *_, digit in parts} - {""} != {"0"} or code.count("0") < 2:
        return str(value)
    places = sum(bool(digit) for *_, digit in parts)
    padded = str(value).zfill(places)
    digits = iter([padded[: len(padded) - places + 1], *padded[len(padded) - places + 1 :]])
    return "".join(next(digits) if digit else "".join(literals) for *literals, digit in parts)


def _check_extent(path: Address, sheet: bytes) -> None:
    rows = max(map(int, re.findall(rb'<c r="[A-Z]+(\d{1,9})"[^>/]*>', sheet)), default=0)
    letters = set(re.findall(rb'<c r="([A-Z]{1,9})\d+"[^>/]*>', sheet))
    width = max((reduce(lambda number, letter: 26 * number + letter - 64, name, 0) for name in letters), default=0)
    limits.check_count(path, rows * width, limits.MAX_SHEET_CELLS, "cells from A1 to a sheet's farthest value")
