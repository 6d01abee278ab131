"""A column of times, however they are spelled, as numbers that sort. Dates that read two ways are refused."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date

import polars as pl

from sidmill.errors import InputError, listed, quoted
from sidmill.tables.names import plain
from sidmill.tables.table import Table, first, is_empty

# Unix times from 1973 to 2100. The range spans less than 1,000 times, so a number's size gives its unit.
UNIX_SECONDS = (10**8, 41 * 10**8)
UNITS = {"seconds": 1, "milliseconds": 10**3, "microseconds": 10**6, "nanoseconds": 10**9}
EXCEL_DAYS = (25_569, 73_051)  # 1970 to 2100
DAY_NUMBERS = {"the form 20200325": (19_700_101, 21_001_231), "Excel's day numbers": EXCEL_DAYS}
SAMPLE = 5_000  # rows by which a column's kind is judged

# Each of these is tried after "-", "/", "." and "," between the parts of a date have become one space.
PLAIN_DAYS = ("%Y %m %d", "%d %B %Y", "%B %d %Y", "%d %B %y", "%B %d %y", "%Y %B %d")
DAY_FIRST = ("%d %m %Y", "%d %m %y")
MONTH_FIRST = ("%m %d %Y", "%m %d %y")
YEAR_FIRST = ("%y %m %d",)
CLOCKS = ("", " %H:%M:%S%.f", " %H:%M", " %I:%M:%S%.f %p", " %I:%M %p", " %H:%M:%S%.f%#z", " %H:%M%#z")
ISO = ("%Y-%m-%d %H:%M:%S", "%Y-%m-%dT%H:%M:%S", "%Y-%m-%dT%H:%M:%S%.fZ", "%Y-%m-%d")
PARTS = r"^(\w+)[-/., ]+(\w+)[-/., ]+(\d+|[A-Z]{3,})(?:[T, ]+(?:AT )?|\.?$)"


class AmbiguousTimes(InputError):
    """The values are times, but their unit or the order of their parts is in doubt."""


@dataclass(frozen=True)
class Times:
    ticks: pl.Series  # as fine as the file's own times, for sorting
    per_second: int | None  # None where the numbers give an order but no date


def end_of_day(day: date) -> int:
    """The first Unix second after `day`, in UTC."""
    return ((day - date(1970, 1, 1)).days + 1) * 86_400


def read_times(table: Table, name: str, time_format: str | None) -> Times:
    """The column must have no empty cell."""
    values = table.column(name)
    if values.dtype.is_nested():
        raise InputError(f"{table.path}: column {quoted(name)} holds lists of times. Give a row to each interaction.")
    if values.dtype not in (pl.Date, pl.Datetime) and (time_format or not values.dtype.is_numeric()):
        values = values.cast(pl.String).str.strip_chars()
    if values.dtype == pl.String:
        values = _with_format(table, values, time_format) if time_format else _parse(table, values)
    if values.dtype.is_numeric():
        if values.dtype != pl.Int64 and (row := first(~(values.cast(pl.Float64).abs() < 2.0**63))) is not None:
            raise table.error(row, f"{values[row]} is not a time.")
        if (dates := _as_dates(values)) is None:
            return Times(values, _unit(table, values))
        values = dates
    return Times(values.dt.epoch("us"), 10**6)


def _as_dates(numbers: pl.Series) -> pl.Series | None:
    """The dates, if the numbers are their digits, as in 202003251504, or Excel's days with a time of day.

    Excel's whole days cannot be told from a count.
    """
    if numbers.dtype.is_float() and (numbers % 1 != 0).any():
        if not numbers.is_between(*EXCEL_DAYS).all():
            return None
        seconds = ((numbers.cast(pl.Float64) - EXCEL_DAYS[0]) * 86_400).round()
        return pl.from_epoch(seconds.cast(pl.Int64))
    whole = numbers.cast(pl.Int64)
    if (length := len(str(whole.max()))) not in (8, 10, 12, 14):
        return None
    for part in (whole[:SAMPLE], whole):  # most columns fail on their first rows
        dates = _read((part * 10 ** (14 - length)).cast(pl.String), "%Y%m%d%H%M%S")
        if not dates.dt.year().is_between(1900, 2099).fill_null(False).all():
            return None
    return dates


def _unit(table: Table, numbers: pl.Series) -> int | None:
    """How many of these numbers make a second, or None if they are not Unix times."""
    spaced = numbers.gather_every(len(numbers) // SAMPLE + 1).cast(pl.Int64).cast(pl.String)
    if any(_spells(spaced.str.zfill(8), form) for form in ("%d%m%Y", "%m%d%Y")):
        advice = 'Give their order in data.time_format, such as "%d%m%Y".'
        raise table.error(0, f"times such as {numbers[0]} look like dates that end in the year. {advice}")
    sizes = numbers.cast(pl.Float64)
    spans = {name: (UNIX_SECONDS[0] * unit, UNIX_SECONDS[1] * unit) for name, unit in UNITS.items()} | DAY_NUMBERS
    within = {name: sizes.is_between(*span) for name, span in spans.items()}
    usual, other, *_ = sorted(spans, key=lambda name: -within[name].sum())
    covered = sum(map(pl.Series.sum, within.values())) > 0.95 * len(numbers)
    if covered and (row := first(within[other])) is not None:
        fault = f"time {numbers[row]} is in {other}, but others are in {usual}. Give them all one unit."
        raise table.error(row, fault, AmbiguousTimes)
    return UNITS.get(usual) if 2 * within[usual].sum() >= len(numbers) else None


def _spells(digits: pl.Series, form: str) -> bool:
    if not (digits.str.len_bytes() == 8).all():
        return False
    return bool(digits.str.to_datetime(form, strict=False).dt.year().is_between(1900, 2099).fill_null(False).all())


def _sample(table: Table, names: Sequence[str]) -> Table:
    """Rows from all over the table that have a value in each of these columns, unless it has none at all."""
    table = replace(table, lacking={})  # a look at a column is no use of it
    sample = table.only(pl.int_range(table.height, eager=True) % (table.height // SAMPLE + 1) == 0)
    frame = sample.select(*names).collect()
    sample = replace(sample, frame=frame.lazy(), schema=frame.schema)
    for name in names:
        if (filled := ~is_empty(sample.column(name))).any():
            sample = sample.only(filled)
    return sample


def is_dated(table: Table, name: str, time_format: str | None) -> bool:
    """Whether a column holds dates or Unix times, though perhaps in an order that is in doubt."""
    sample = _sample(table, [name])
    try:
        return not is_empty(sample.column(name)).any() and bool(read_times(sample, name, time_format).per_second)
    except InputError as error:
        return isinstance(error, AmbiguousTimes)


def choose_column(table: Table, names: Sequence[str], time_format: str | None) -> str:
    """Of several columns named like times, in order of preference, the finest of those that agree with the dates."""
    sample = _sample(table, names)
    read = {}
    for name in names:
        with suppress(InputError):
            if not is_empty(sample.column(name)).any():
                read[name] = read_times(sample, name, time_format)
    dates = {name: times.ticks / times.per_second for name, times in read.items() if times.per_second}
    whole = {*map(plain, dates), *({"timestamp"} & set(map(plain, names)))} - {"date"}
    if {"date", "time"} <= set(map(plain, names)) and not whole:
        raise InputError(f"{table.path}: it has a date and a time column. Join them, or choose with data.time_column.")
    if not dates or (names[0] not in read and not time_format):
        return names[0]
    (lead, seconds), *others = dates.items()
    for name, other in others:
        if ((seconds - other).abs() > 2 * 86_400).mean() > 0.01:  # type: ignore[operator]
            if plain(lead) == "eventtime":  # which says whose time it is
                return lead
            raise InputError(
                f"{table.path}: columns {listed([lead, name])} hold different times. Choose with data.time_column."
            )
    in_step = [
        name for name in read if pl.DataFrame({"a": read[name].ticks, "b": seconds}).sort("a", "b")["b"].is_sorted()
    ]
    return max([*dates, *in_step], key=lambda name: read[name].ticks.n_unique())


def _with_format(table: Table, values: pl.Series, time_format: str) -> pl.Series:
    try:
        parsed = values.str.to_datetime(time_format, time_unit="us", strict=False)
    except pl.exceptions.PolarsError as error:
        raise InputError(f"data.time_format: {quoted(time_format)}: {str(error).splitlines()[0]}") from None
    if (row := first(parsed.is_null())) is not None:
        raise table.error(row, f"time {quoted(values[row])} does not fit data.time_format {quoted(time_format)}.")
    return parsed


def _parse(table: Table, values: pl.Series) -> pl.Series:
    for spelling in ISO:  # the quick way
        if _read(values[:1], spelling)[0] is not None and not (parsed := _read(values, spelling)).has_nulls():
            return parsed
    if (whole := values.cast(pl.Int64, strict=False)).null_count() == 0:
        return whole
    numbers = values.cast(pl.Float64, strict=False)
    if numbers.null_count() == 0:
        if (rounded := values.str.contains(r"^\d(\.\d{1,5})?E\+\d\d$")).any():
            row = first(rounded) or 0
            raise table.error(row, f"time {quoted(values[row])} was rounded by a spreadsheet. Export every digit.")
        return numbers
    if 2 * numbers.null_count() < len(values):
        row = first(numbers.is_null()) or 0
        raise table.error(row, f"time {quoted(values[row])} is not a plain number, as the others are.")
    distinct = values.is_first_distinct()
    spelt = values.filter(distinct)
    return values.replace_strict(spelt, _parse_dates(table.only(distinct), spelt))


def _parse_dates(table: Table, values: pl.Series) -> pl.Series:
    tidy = (
        values.str.to_uppercase()
        .str.replace_all(r"\s+", " ")
        .str.replace(r"^(MON|TUE|WED|THU|FRI|SAT|SUN)[A-Z]*[,.]? ", "")
        .str.replace(r"(\d)(ST|ND|RD|TH)\b", "${1}")
        .str.replace(r"\bSEPT\b", "SEP")
        .str.replace(PARTS, "${1} ${2} ${3} ")
        .str.replace(r" ?(Z|UTC|GMT)$", "")
        .str.replace(r" ([+-]\d\d(:?\d\d)?)$", "${1}")
        .str.strip_chars()
    )
    # What 3/25/2020 shows of the order says nothing of 01.02.2020, so each mark is settled by itself.
    marks = values.str.extract(r"^\d\d?([-/. ])\d").fill_null("")
    parsed = pl.Series([None], dtype=pl.Datetime("us")).new_from_index(0, len(values))
    for mark in marks.unique(maintain_order=True):
        rows = (marks == mark).arg_true()
        orders: list[tuple[str, ...]] = [DAY_FIRST, MONTH_FIRST] if mark else [DAY_FIRST]
        if mark != "." and values.gather(rows).str.contains(r"^\d\d[-/ ]\d\d?[-/ ]\d\d?\b").any():
            orders.append(YEAR_FIRST)
        readings = [_parse_as(tidy.gather(rows), PLAIN_DAYS + order) for order in orders]
        whole = [reading for reading in readings if not reading.null_count()]
        if not whole:
            row = rows[max(first(reading.is_null()) or 0 for reading in readings)]
            raise table.error(
                row,
                f"time {quoted(values[row])} is not a number or a date spelled like the others. "
                'Fix it, or give the spelling in data.time_format, such as "%d/%m/%Y %H:%M".',
            )
        year = "%y" if YEAR_FIRST in orders else "%Y"
        other_order = mark.join(["%y", "%m", "%d"] if YEAR_FIRST in orders else ["%m", "%d", "%Y %H:%M"])
        for other in whole[1:]:
            if (differs := first(whole[0] != other)) is not None:
                raise table.error(
                    rows[differs],
                    f"date {quoted(values[rows[differs]])} reads two ways. Give the order of its parts in "
                    f'data.time_format, such as "%d{mark}%m{mark}{year}" or "{other_order}".',
                    AmbiguousTimes,
                )
        parsed = whole[0] if len(rows) == len(values) else parsed.scatter(rows, whole[0])
    return parsed


def _parse_as(values: pl.Series, days: tuple[str, ...]) -> pl.Series:
    """Take up the spelling of the first value still unread, until all are read or one fits no spelling."""
    spellings = [day + clock for day in days for clock in CLOCKS]
    parsed = pl.Series([None], dtype=pl.Datetime("us")).new_from_index(0, len(values))
    while (row := first(parsed.is_null())) is not None:
        fitting = next((form for form in spellings if _read(values[row : row + 1], form)[0] is not None), None)
        if fitting is None:
            break
        spellings.remove(fitting)
        parsed = parsed.fill_null(_read(values, fitting))
    return parsed


def _read(values: pl.Series, spelling: str) -> pl.Series:
    parsed = values.str.to_datetime(spelling, time_unit="us", strict=False).dt.replace_time_zone(None)
    return parsed.set((parsed.dt.year() < 1000).fill_null(False), None)  # %Y would read "24" as the year 24
