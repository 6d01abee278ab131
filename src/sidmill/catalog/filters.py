"""`data.filter`: a SQL expression that keeps some rows of the catalog and of the log.

Polars parses it. Each condition between its ANDs applies to every input that has the condition's columns.
"""

import logging
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import islice, product

import polars as pl

from sidmill.catalog import columns
from sidmill.errors import InputError, listed, quoted
from sidmill.params.data import DataParams
from sidmill.tables.amounts import read_amounts
from sidmill.tables.names import plain
from sidmill.tables.table import Table, is_empty
from sidmill.tables.times import read_times

log = logging.getLogger("sidmill")

PARAM = "data.filter"
CATALOG, LOG = "catalog", "log"  # `log.type` names a column of that input alone
# Polars opens the file of a table function while it parses, so this is sought in the raw text, even inside quotes.
READS_FILES = r"(?i)read_(csv|ipc|json|ndjson|parquet)|\bread_\w+\W*\(|\(\s*select\b"
DATE = r"\d{4}-\d\d-\d\d([ T]\d\d:\d\d(:\d\d)?)?"
FAULTS = (pl.exceptions.PolarsError, pl.exceptions.PanicException)


def conditions(text: str | None) -> list[pl.Expr]:
    """The parts of a filter that AND joins."""
    if not text:
        return []
    if re.search(READS_FILES, text):
        raise InputError(f"{PARAM}: it may test a row's own columns, but may not hold a subquery or read a file.")
    try:
        whole = pl.sql_expr(text)
    except FAULTS as error:
        raise InputError(f"{PARAM}: not a SQL condition, such as price > 0 ({_cause(error)}).") from None
    if not whole.meta.eq(whole.meta.undo_aliases()):
        raise InputError(f"{PARAM}: {quoted(whole.meta.output_name())} at its end is no part of the condition.")

    def split(part: pl.Expr) -> list[pl.Expr]:
        both = _operands(part)
        return [*split(both[0]), *split(both[1])] if len(both) == 2 and part.meta.eq(both[0] & both[1]) else [part]

    return split(whole)


@dataclass(frozen=True)
class Filtered:
    """What the filter has met so far."""

    applied: frozenset[int] = frozenset()  # the places of the conditions that some input has the columns for
    columns: tuple[str, ...] = ()  # of those inputs
    inherited: bool = False  # a release has the same filter, so it holds no typo


def passing(table: Table, params: DataParams, inputs: Collection[str], met: Filtered) -> tuple[pl.Series, Filtered]:
    """Which rows pass the conditions that apply to `table`, which is the catalog, the log or both `inputs`."""
    kept, applied = pl.repeat(True, table.height, eager=True), set()
    gaps: set[tuple[str, str, int]] = set()
    for index, condition in enumerate(conditions(params.filter)):
        if None not in (found := _find(table, condition, inputs)).values():
            kept &= _passes(table, condition, found, params.time_format, gaps)
            applied.add(index)
    if not kept.any():
        raise InputError(
            f"{table.path}: no row passes {PARAM}. To test one input alone, write log.COLUMN or catalog.COLUMN."
        )
    if applied:
        blank = "".join(
            f" {count:,} row(s) have no {what} in {quoted(name)}, and pass only a test with NOT, <> or IS NULL."
            for name, what, count in sorted(gaps)
        )
        log.info(f"{table.path}: {PARAM} left out {(~kept).sum():,} of {table.height:,} rows.{blank}")
    return kept, replace(met, applied=met.applied | applied, columns=(*met.columns, *table.columns))


def check_applied(params: DataParams, met: Filtered, source: object, whole: bool) -> None:
    """Refuse a condition that applied to no input. Unless the `whole` input is here, an inherited one may."""
    for index, condition in enumerate(conditions(params.filter)):
        if index in met.applied:
            continue
        wanted = list(dict.fromkeys(".".join(filter(None, each)) for each in _named(condition)))
        if met.inherited and not whole:
            log.info(f"{source}: the test of {listed(wanted)} in {PARAM} does not apply, as it lacks such a column.")
            continue
        for _, name in _named(condition):
            columns.named(list(dict.fromkeys(met.columns)), name, f"a column in {PARAM}", source)
        raise InputError(f"{PARAM}: neither the catalog nor the log has all of {listed(wanted)}, as a condition needs.")


def _operands(part: pl.Expr) -> list[pl.Expr]:
    return part.meta.pop()[::-1]


def _cause(error: BaseException) -> str:
    return str(error).splitlines()[0]


def _named(part: pl.Expr) -> Iterator[tuple[str, str]]:
    """Each column that it names, after its input if that is named too."""
    if part.meta.is_column():
        yield "", part.meta.output_name()
        return
    inner, name = _operands(part), part.meta.output_name(raise_if_undetermined=False)
    if name and len(inner) == 1 and inner[0].meta.is_column() and part.meta.eq(inner[0].struct.field(name)):
        yield inner[0].meta.output_name(), name
        return
    for each in inner:
        yield from _named(each)


def _find(table: Table, condition: pl.Expr, inputs: Collection[str]) -> dict[tuple[str, str], str | None]:
    """The table's column for each that `condition` names."""
    found: dict[tuple[str, str], str | None] = {}
    for owner, name in _named(condition):
        if owner.lower() in (CATALOG, LOG) and owner.lower() not in inputs:
            found[owner, name] = None
            continue
        wanted = name if owner.lower() in ("", CATALOG, LOG) else f"{owner}.{name}"
        alike = [column for column in table.columns if plain(column) == plain(wanted)]
        found[owner, name] = wanted if wanted in alike else columns.usual(alike, [wanted], "its exact name", table.path)
    return found


def _passes(
    table: Table,
    part: pl.Expr,
    found: Mapping[tuple[str, str], str | None],
    time_format: str | None,
    gaps: set[tuple[str, str, int]],
) -> pl.Series:
    """Unlike in SQL, an empty cell is unequal to any value, so that `brand <> 'Acme'` keeps an item with no brand."""
    inner = _operands(part)
    if len(inner) == 1 and part.meta.eq(inner[0].not_()):
        return ~_passes(table, inner[0], found, time_format, gaps)
    if len(inner) == 2:
        if part.meta.eq(inner[0] != inner[1]):
            return ~_passes(table, inner[0] == inner[1], found, time_format, gaps)
        if (both := part.meta.eq(inner[0] & inner[1])) or part.meta.eq(inner[0] | inner[1]):
            left, right = (_passes(table, each, found, time_format, gaps) for each in inner)
            return left & right if both else left | right

    names, values = list(dict.fromkeys(_named(part))), list(_values(part))
    kinds = [_kinds(table, str(found[each]), values, len(names) > 1) for each in names]
    fault = None
    for choice in islice(product(*kinds), 256):  # the first types under which Polars can make the comparison
        frame: dict[str, pl.Series] = {}
        try:
            read = [_cells(table, str(found[n]), k, values, time_format) for n, k in zip(names, choice, strict=True)]
            for (owner, name), cells in zip(names, read, strict=True):
                fields = [*frame[owner].struct.unnest()] if owner in frame else []
                frame[owner or name] = pl.DataFrame([*fields, cells.alias(name)]).to_struct() if owner else cells
            result = pl.DataFrame(frame).select(part).to_series()
        except (*FAULTS, InputError) as error:
            fault = fault or _cause(error)
            continue
        if result.dtype == pl.Boolean and len(result) == table.height:
            for each, kind, cells in zip(names, choice, read, strict=True):
                if cells.has_nulls() and result.has_nulls():
                    gaps.add((str(found[each]), "number" if kind == "number" else "value", cells.null_count()))
            return result.fill_null(False)
    tested = listed([str(found[each]) for each in names]) or "no column"
    why = f" ({fault.rstrip('.')})" if fault else ""
    raise InputError(f"{table.path}: in {PARAM}, the test of {tested} is not true or false for each row{why}.")


def _values(part: pl.Expr) -> Iterator[pl.Series]:
    """The constants in it."""
    if part.meta.is_literal():
        value = pl.select(part).to_series()
        yield value.explode(empty_as_null=False) if value.dtype == pl.List else value
    for each in _operands(part):
        yield from _values(each)


def _date_text(values: list[pl.Series]) -> str | None:
    """The longest of the text constants, if they are all dates."""
    texts = [text for each in values if each.dtype == pl.String for text in each.drop_nulls()]
    return max(texts, key=len) if texts and all(re.fullmatch(DATE, text) for text in texts) else None


def _kinds(table: Table, name: str, values: list[pl.Series], several: bool) -> list[str]:
    """What a column may be read as, the likeliest first, to be compared with `values` or with other columns."""
    types = [each.dtype for each in values]
    if _date_text(values):
        return ["date text", "text"]
    if any(each.is_temporal() for each in types):
        return ["day" if pl.Date in types else "time"]
    if pl.Boolean in types:
        return ["truth"]
    if pl.String in types or not (several or types):
        return ["text", "number", "time", "truth"]
    if table.schema[name].is_temporal():
        return ["time"]
    return ["number", "time", "text"] if several else ["number", "text", "time"]


def _cells(table: Table, name: str, kind: str, values: list[pl.Series], time_format: str | None) -> pl.Series:
    """A column as `kind`, with a null for each empty cell."""
    cells = table.column(name)
    if cells.dtype.is_nested():
        return cells
    empty = is_empty(cells)
    if kind in ("date text", "day", "time"):
        if empty.all():
            return pl.repeat(None, len(cells), dtype=pl.Datetime, eager=True).cast(
                pl.String if " " in kind else pl.Date
            )
        times = read_times(table.only(~empty), name, time_format)
        if not times.per_second:
            raise InputError(f"column {quoted(name)} holds no dates")
        seconds = (times.ticks // times.per_second).cast(pl.Int64)
        stamps = pl.repeat(None, len(cells), dtype=pl.Int64, eager=True).scatter((~empty).arg_true(), seconds * 10**6)
        stamps = stamps.cast(pl.Datetime("us"))
        if like := _date_text(values):  # as precise as the constant, so that <= '2020-03-25' includes that day
            return stamps.dt.strftime(f"%F{like[10:11] or ' '}%T").str.head(len(like))
        return stamps.dt.date() if kind == "day" else stamps
    text = cells.cast(pl.String).str.strip_chars().set(empty, None)
    if kind == "text":
        return text.str.replace(r"^(-?\d+)\.0$", "${1}")  # pandas makes floats of whole numbers
    if kind == "truth":
        words = dict.fromkeys(("true", "1", "yes"), True) | dict.fromkeys(("false", "0", "no"), False)
        return text.str.to_lowercase().replace_strict(words, return_dtype=pl.Boolean)
    if (whole := text.cast(pl.Int64, strict=False)).null_count() == text.null_count():
        return whole  # a float would lose the last digits of a long key
    numbers = text.cast(pl.Float64, strict=False).fill_nan(None)
    if numbers.null_count() > text.null_count():
        try:
            return pl.Series(read_amounts(table, name, name)[0]).fill_nan(None)  # $1,299.00 or 12,50
        except InputError:  # such as keys, of which only some are numbers
            if numbers.null_count() == len(numbers):
                raise InputError(f"{quoted(text.drop_nulls()[0])} in column {quoted(name)} is not a number") from None
    return numbers
