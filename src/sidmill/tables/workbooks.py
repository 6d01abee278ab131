"""Excel workbooks."""

import logging
import re
import warnings
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import chain, islice
from pathlib import Path
from typing import Any

import polars as pl

from sidmill.errors import InputError, quoted
from sidmill.tables import limits
from sidmill.tables.files import Address
from sidmill.tables.names import plain
from sidmill.tables.rows import HEADER_WITHIN, find_header, find_start, to_frame
from sidmill.tables.table import Layout, Table

log = logging.getLogger("sidmill")


def read_workbook(file: Path, path: Address, layout: Layout) -> Table:
    """The sheet whose header shows the most known names."""
    import fastexcel

    def sheet_rows(name: str) -> pl.DataFrame:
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
        sheets = {name: sheet_rows(name) for name in book.sheet_names}
    except (zipfile.BadZipFile, zlib.error, fastexcel.FastExcelError):
        raise InputError(f"{path}: not a whole xlsx workbook, or it has a password. Save it again as xlsx.") from None
    scores = {name: find_header(sheet.head(HEADER_WITHIN).rows(), layout.names)[0] for name, sheet in sheets.items()}
    chosen = max(scores, key=lambda name: scores[name])
    headers = {name: _header_names(sheet, layout) for name, sheet in sheets.items() if scores[name][0]}
    if alike := [name for name in headers if name != chosen and headers[name] == headers[chosen]]:
        raise InputError(
            f"{path}: sheets {quoted(chosen)} and {quoted(alike[0])} have the same columns, so one may continue the "
            "other or be a copy of it. Keep all the rows in one sheet, and delete the other."
        )
    if sum(not sheet.is_empty() for sheet in sheets.values()) > 1:
        log.warning(f"{path}: reading only sheet {quoted(chosen)} of {len(sheets)}.")
    rows: Iterator[Sequence[str]] = sheets[chosen].iter_rows()
    if layout.number_formats and re.search(rb'formatCode="[^".#]*00[^".#]*"', styles):
        rows = _as_shown(rows, file, chosen)
    top = list(islice(rows, HEADER_WITHIN))
    start, names = find_start(top, path, layout)
    frame = to_frame(enumerate(chain(top[start:], rows), start + 1), path, "row", names)
    return Table.from_lines(frame, path, unit="row", grid=True, number_cells=True)


def _header_names(sheet: pl.DataFrame, layout: Layout) -> set[str]:
    rows = sheet.head(HEADER_WITHIN).rows()
    return {plain(cell) for cell in rows[find_header(rows, layout.names)[1]] if cell.strip()}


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
