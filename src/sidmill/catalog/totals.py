"""The rows of totals that a spreadsheet or a report puts under its items."""

import logging

import numpy as np
import polars as pl

from sidmill.errors import InputError, quoted
from sidmill.tables.amounts import read_amounts
from sidmill.tables.table import Table, is_empty

log = logging.getLogger("sidmill")

LABEL = (
    r"(?i)^\W*((grand|sub|overall)[ -]?)?(totals?|sum|summe|gesamt(summe|ergebnis)?|totaal|totale|合计|总计|合計)"
    r"( (general|général|result))?(\W+\d[\d,.]* \p{L}+)?\W*$"
)
FIGURE = r"(?i)^(\P{L}*|[\d,.]+ (items|products|rows|records)|[\d.]+e[-+]?\d+)$"  # what else such a row holds
FOOT = 5  # the last rows, among which one of totals may have any key


def without_totals(table: Table, key: str, stored: pl.Series | None) -> Table:
    """A CSV file or a sheet without its rows of totals. A key that a release has `stored` is always an item's."""
    if not table.grid or table.height < 2:
        return table
    keys, rows = table.column(key), pl.int_range(table.height, eager=True)
    suspect = (keys.str.contains(LABEL) | (rows >= table.height - FOOT)) & (rows > 0)
    if stored is not None:
        suspect &= ~keys.is_in(stored.implode())
    cells = table.only(suspect).frame.collect()
    kept = pl.repeat(True, table.height, eager=True)
    for row, values in zip(suspect.arg_true(), cells.iter_rows(), strict=True):
        line = pl.Series(values, dtype=pl.String).fill_null("").str.strip_chars()
        labels = line.str.contains(LABEL)
        if labels.any() and (labels | line.str.contains(FIGURE)).all():
            above = table.only(kept & (rows < row))
            if _is_totals(above, table.only(rows == row), key, line, labels):
                log.warning(
                    f"{table.path}, {table.place(row)}: skipped a row of totals, {quoted(line.filter(labels)[0])}."
                )
                kept = kept.scatter(row, False)
    return table if kept.all() else table.only(kept)


def _is_totals(above: Table, row: Table, key: str, line: pl.Series, labels: pl.Series) -> bool:
    """Whether a `line` of nothing but figures and a label is no item called Total, which has a key of its own."""
    at = row.columns.index(key)
    if not line[at]:
        return True
    if not labels[at]:
        return _adds_up(above, row, key)
    # The word is the key. An item of that name would be filled in as the others are.
    gaps = [name for name, cell in zip(row.columns, line, strict=True) if not cell]
    if labels.sum() == 1 and any(is_empty(above.column(name)).mean() < 0.5 for name in gaps):  # type: ignore[operator]
        return True
    counted = line.filter(~labels).str.contains(r"^[\d,.]+ \p{L}").any()
    return counted or any(_adds_up(above, row, name) for name in row.columns)


def _adds_up(above: Table, row: Table, name: str) -> bool:
    try:
        terms, mark = read_amounts(above, name, name)
        total = read_amounts(row, name, name, mark)[0][0]
    except InputError:
        return False
    return bool(np.count_nonzero(terms > 0) > 2 and np.isclose(np.nansum(terms), total, rtol=0, atol=0.006))
