"""Events or items that a record lists inside itself, as a row for each.

A session's `events: [{aid, ts}]` first become the columns `events[].aid` and `events[].ts`, here or in the reader of
JSON. `unnested` then names them `aid` and `ts`.
"""

import logging
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from sidmill.errors import InputError, listed, quoted
from sidmill.tables.names import plain
from sidmill.tables.table import LINE, Table

log = logging.getLogger("sidmill")

INSIDE = "[]."  # between the name of what is unrolled and that of one of its fields
OUTER = "record."  # before the name of a field that an inner one has too


def is_sought(parent: str, field: str, names: Collection[str]) -> bool:
    """Whether a field is one of the plain `names`, alone or after its parent's, as in `product: {id}`."""
    return plain(field) in names or plain(parent + field) in names


def unnested(table: Table, names: Collection[str]) -> Table:
    """The table with a row for each inner record that has one of the fields `names`, unless it has such a column."""
    if not any(plain(name) in names for name in table.columns if INSIDE not in name):
        while holders := [name for name, dtype in table.schema.items() if _holds(name, dtype, names)]:
            _check_one(table, holders)
            table = _unrolled(table, holders[0])
    paths = {name: name.split(INSIDE) for name in table.columns}
    sought = [name for name, path in paths.items() if len(path) > 1 and is_sought(path[-2], path[-1], names)]
    if not sought:
        return table
    _check_one(table, list(dict.fromkeys(name.rpartition(INSIDE)[0] for name in sought)))
    holder = sought[0].rpartition(INSIDE)[0]
    inner = [name for name in paths if name.startswith(holder + INSIDE)]
    loose = replace(table, lacking={})  # a file may have no inner record at all
    empty = loose.select(*inner).select(pl.all_horizontal(pl.all().is_null())).collect().to_series()
    if empty.all():
        raise InputError(f"{table.path}: every list of items is empty.")
    rest = f" Left out {empty.sum():,} record(s) that have none." if empty.any() else ""
    log.info(f"{table.path}: a row for each of the {(~empty).sum():,} records in {quoted(_shown(holder))}.{rest}")

    short: dict[str, str] = {}
    for name in sorted(paths, key=lambda name: -len(paths[name])):  # an event's own time wins over its session's
        if holder == name or holder.startswith(name + INSIDE):  # left by the records that have none
            continue
        field = ".".join(paths[name][-2:]) if name in sought and plain(paths[name][-1]) not in names else None
        field, taken = field or paths[name][-1], {*map(plain, short.values())}
        short[name] = field if plain(field) not in taken else _shown(name) if INSIDE in name else OUTER + name
    kept = [name for name in paths if name in short]
    frame = loose.select(*kept).rename({name: short[name] for name in kept})
    lacking = {short[name]: file for name, file in table.lacking.items() if name in short and name not in inner}
    table = replace(table, frame=frame, schema=frame.collect_schema(), lacking=lacking)
    return table.only(~empty) if empty.any() else table


def _shown(name: str) -> str:
    return name.replace(INSIDE, ".")


def _check_one(table: Table, holders: Sequence[str]) -> None:
    if len(holders) > 1:
        shown = [name.rpartition(INSIDE)[2] for name in holders]
        raise InputError(
            f"{table.path}: each of {listed(shown)} holds items. Choose with data.item_column, as in {shown[0]}.item_id"
        )


def _fields(dtype: pl.DataType) -> Iterator[tuple[str, pl.DataType]]:
    record = dtype.inner if isinstance(dtype, pl.List | pl.Array) else dtype
    return iter(record.to_schema().items() if isinstance(record, pl.Struct) else ())  # type: ignore[arg-type]


def _holds(name: str, dtype: pl.DataType, names: Collection[str]) -> bool:
    parent = name.rpartition(INSIDE)[2]
    return any(is_sought(parent, field, names) or _holds(field, inner, names) for field, inner in _fields(dtype))


def _unrolled(table: Table, holder: str) -> Table:
    """With a row for each record of the column `holder`, and a column for each field of it and of the other records."""
    frame = table.frame.collect().with_row_index(LINE)
    if not isinstance(table.schema[holder], pl.Struct):
        frame = frame.explode(holder, empty_as_null=True, keep_nulls=True)
    cells = []
    for column in frame.drop(LINE):
        if column.dtype != pl.Struct:
            cells.append(column)
            continue
        mark = INSIDE if column.name == holder else "."
        cells += [field.alias(column.name + mark + field.name) for field in column.struct.unnest()]
    flat = pl.DataFrame(cells)
    flat_rows, heights = frame[LINE].to_numpy(), [part.height for part in table.parts]
    starts = np.cumsum([0, *heights])
    counts = np.diff(np.searchsorted(flat_rows, starts))
    parts = (part._replace(height=int(count)) for part, count in zip(table.parts, counts, strict=True))
    within = pl.Series(flat_rows + 1 - (np.repeat(starts[:-1], counts) if heights else 0))
    lines = within if table.lines is None else table.lines.gather(flat_rows)
    return Table(table.path, flat.lazy(), flat.schema, len(flat), lines, parts=tuple(parts), unit="row")
