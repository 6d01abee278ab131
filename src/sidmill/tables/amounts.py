"""A column of numbers as people write them, such as $1,299.00 and 1.299,00 €. One that reads two ways is refused."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from sidmill.errors import quoted
from sidmill.params.data import DecimalMark
from sidmill.tables import text
from sidmill.tables.table import Table, first

WITH_POINT = r"^[-+]?(\d*|[1-9]\d{0,2}(,\d{2,3})*,\d{3})(\.\d*)?([eE][-+]?\d+)?$"


def read_amounts(
    table: Table, column: str, name: str, mark: DecimalMark | None = None, quantiles: Sequence[float] = ()
) -> tuple[np.ndarray, DecimalMark | None]:
    """The numbers, with NaN for an empty cell, and their decimal mark if it is known by now.

    `name` is the source's. `mark` and `quantiles` are what the params or the release know of it already.
    """
    cells = text.clean(table.column(column))
    bare = (
        cells.str.replace_all(r"[\p{Sc}\s']", "").str.replace("−", "-").str.replace(r"(?i)^(nan|none|null|n/?a)$", "")
    )
    swapped = bare.str.replace_many([".", ","], [",", "."])
    spelt: dict[DecimalMark, pl.Series] = {"point": bare, "comma": swapped}
    readings = {each: _with_point(values) for each, values in spelt.items()}
    point, comma = readings["point"], readings["comma"]

    def refuse(rows: pl.Series, fault: str) -> None:
        if (row := first(rows)) is not None:
            raise table.error(row, f"{quoted(cells[row])} in column {quoted(column)} {fault}")

    param = f"data.sources.{name}"
    unread = point.is_null() & comma.is_null() & (bare != "")
    refuse(unread, f"is not a number. Empty the cell, or set {param}.kind to category.")
    if table.schema[column].is_numeric():
        return point.to_numpy(), None
    only: dict[DecimalMark, pl.Series] = {
        "point": point.is_not_null() & comma.is_null(),
        "comma": comma.is_not_null() & point.is_null(),
    }
    # Number cells of JSON and workbooks come as text with a point, however they were shown.
    if table.number_cells and not cells.str.contains(r"[^-+\d.eE]").any():
        if not only["comma"].any() and (mark != "comma" or only["point"].any()):
            return point.to_numpy(), None
        if not only["comma"].any():
            refuse(point != comma, f"may be a number cell, or text with a thousands point. {_plainly(param)}")

    why = "but this source is read with a decimal"
    doubtful = (point != comma).fill_null(False)
    if mark is None:
        shown = [each for each, rows in only.items() if rows.any()]
        mark = _as_fitted(readings, doubtful, quantiles, bool(shown))
        if mark is None and shown:
            mark = min(shown, key=lambda each: first(only[each]) or 0)
            why = f"but {quoted(cells[first(only[mark]) or 0])} on {table.place(first(only[mark]) or 0)} has a decimal"
    if mark is None:
        refuse(doubtful, f"reads two ways, with a decimal mark or a thousands mark. {_plainly(param)}")
        return point.to_numpy(), None
    other: DecimalMark = "comma" if mark == "point" else "point"
    advice = f"Write all its numbers so or, if the whole file has the other, set {param}.decimal_mark to {other}."
    refuse(only[other], f"is written for a decimal {other}, {why} {mark}. {advice}")
    return readings[mark].to_numpy(), mark


def _plainly(param: str) -> str:
    return f"Write it like 1234.5, or set {param}.decimal_mark to point or comma."


def _with_point(values: pl.Series) -> pl.Series:
    """The numbers if the decimal mark is a point, and null where a cell cannot be read so."""
    numbers = values.str.replace_all(",", "", literal=True).cast(pl.Float64, strict=False)
    return numbers.set(~(values.str.contains(WITH_POINT) & numbers.is_finite()).fill_null(False), None)


def _as_fitted(
    readings: dict[DecimalMark, pl.Series], doubtful: pl.Series, quantiles: Sequence[float], shown: bool
) -> DecimalMark | None:
    """For a release that stores no mark: the one by which cells such as 1.299 are like the numbers of its fit.

    If the file has `shown` a mark of its own, only a fit that took such cells for fractions speaks against it.
    """
    if not len(quantiles) or not doubtful.any():
        return None
    sizes = {mark: float(np.median(abs(numbers.filter(doubtful).to_numpy()))) for mark, numbers in readings.items()}
    fraction, thousands = sorted(sizes, key=lambda mark: sizes[mark])
    knots = np.array(quantiles)
    # Each of n + 1 quantiles lies a whole number of n-ths of the way from one value to the next.
    cents = 100 * (len(knots) - 1) * knots
    three_decimals, largest = not np.allclose(cents, cents.round(), rtol=1e-12, atol=1e-4), abs(knots).max()
    if three_decimals:
        return fraction if sizes[thousands] > largest else None
    if shown:
        return None
    return thousands if sizes[thousands] <= largest else fraction if sizes[thousands] > 10 * largest else None
