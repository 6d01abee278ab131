"""From rows of text, each with its line, to a frame: where the header is, and whether each row fits it."""

import logging
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain

import polars as pl

from sidmill.errors import InputError, quoted
from sidmill.tables import limits
from sidmill.tables.files import Address
from sidmill.tables.names import like_ids, plain
from sidmill.tables.table import LINE, Layout

log = logging.getLogger("sidmill")

HEADER_WITHIN = 50
CHUNK_CELLS = 500_000

Row = tuple[int, Sequence[str]]


def find_start(rows: Sequence[Sequence[str]], path: Address, layout: Layout) -> tuple[int, list[str] | None]:
    """The index of the header and None, or else that of the first row of data and names for its columns."""
    top = next((index for index, row in enumerate(rows) if count_filled(row)), None)
    if top is None:
        return 0, None
    start = find_header(rows, layout.names)[1]
    if layout.columns:
        given = [plain(name) for name in layout.columns]
        if [plain(cell) for cell in rows[top][: len(given)]] == given:
            return top, None
        if not _is_data(rows[top:], layout) and any(plain(cell) in layout.names for cell in rows[top]):
            raise InputError(f"{path}: line {top + 1} is a header, and {layout.param} is for a file with none.")
    elif not _is_data(rows[start:], layout):
        if skipped := [" ".join(row).strip() for row in rows[:start] if count_filled(row)]:
            log.warning(
                f"{path}: the header is on line {start + 1}. "
                f"Skipped {len(skipped)} line(s) above it, from {quoted(skipped[0])}."
            )
        return start, None
    elif not _is_data(rows[top:], layout) and len(rows[top]) == len(rows[start]):  # a title line is narrower
        return top, None
    names = list(layout.columns or ())
    return top, names + [f"column {index + 1}" for index in range(len(names), len(rows[top]))]


def _is_data(rows: Sequence[Sequence[str]], layout: Layout) -> bool:
    """Whether the first row is like those below: N100 above N101 is data, and a word above numbers is a header."""
    cells, below = [cell.strip() for cell in rows[0]], [row for row in rows[1:] if count_filled(row)]
    known = [plain(cell) in layout.names for cell in cells]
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
    unusual = not like_ids(cells) and not any(plain(cell) in layout.usual for cell in cells)
    return any(numbered) or (
        unusual and len(cells) > 1 and "a-a" in _shape(cells[0]) and alike[0] and " " in "".join(cells)
    )


def _shape(cell: str) -> str:
    """`a9` for N100. A long mix of letters and digits, such as a hash, is `a9` too."""
    mixed = re.sub(r"\b(?=\w*\d)(?=\w*[^\W\d])\w{8,}", "a9", cell.strip()[:80])
    return re.sub(r"[^\W\d]+", "a", re.sub(r"\d+", "9", mixed))


def find_header(rows: Sequence[Sequence[str]], names: Collection[str]) -> tuple[tuple[int, int], int]:
    """How much the likeliest row looks like a header, and its index."""
    scores = [(sum(plain(cell) in names for cell in row), count_filled(row)) for row in rows]
    if not scores:
        return (0, 0), 0
    best = max(scores)
    if not best[0]:
        best = max(scores, key=lambda score: min(score[1], 2))
    return best, scores.index(best)


def count_filled(cells: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def to_frame(rows: Iterator[Row], path: Address, unit: str, given: Sequence[str] | None) -> pl.DataFrame:
    """Without `given` names, the first row is the header."""
    header_line, header = next(chain([(0, given)] if given else [], rows), (0, []))
    if not count_filled(header):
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
    shape = Shape(width, len(header) + 1, header, "the table" if given else "the header")
    return pl.concat(to_blocks(rows, {name: index for index, name in enumerate(names)}, shape, path, unit))


@dataclass(frozen=True)
class Shape:
    """What every row of a file is held to."""

    width: int
    widest: int  # with empty cells at its end
    header: Sequence[str]  # a row that repeats it is skipped
    origin: str  # what sets the width, for a message


def to_blocks(
    rows: Iterator[Row], columns: Mapping[str, int], shape: Shape, path: Address, unit: str = "line"
) -> Iterator[pl.DataFrame]:
    """Frames of `LINE` and of the cells at the places that `columns` gives. Blank rows are no data."""
    width, header = shape.width, shape.header

    def block() -> pl.DataFrame:
        kept = {name: pl.Series(cells[index::width], dtype=pl.String) for name, index in columns.items()}
        return pl.DataFrame({**kept, LINE: pl.Series(lines, dtype=pl.Int64)})

    cells: list[str] = []
    lines: list[int] = []
    for line, row in rows:
        if not (row and row[0].strip()) and not count_filled(row):
            continue
        if len(row) != width:
            if len(row) < width or len(row) > shape.widest or count_filled(row[width:]):
                raise InputError(
                    f"{path}, {unit} {line}: {len(row)} cell(s), but {shape.origin} has {width}. "
                    "Every row needs every cell, and a cell that holds the separator needs quotes."
                )
            row = row[:width]
        if row == header:
            log.warning(f"{path}, {unit} {line}: skipped a repeat of the header.")
            continue
        cells += row
        lines.append(line)
        if len(cells) >= CHUNK_CELLS:
            yield block()
            cells, lines = [], []
    yield block()
