"""Logs in which a cell lists many items, unrolled to a row for each interaction."""

import logging
from collections.abc import Sequence

import polars as pl

from sidmill.errors import InputError, quoted
from sidmill.tables.table import Table

log = logging.getLogger("sidmill")

LABEL = r"-[01]$"  # an impression log marks each item shown as clicked or not: N55-1 N72-0


def as_lists(cells: pl.Series) -> pl.Series:
    """Lists of keys, from a list column or from text such as `1 2 3`, `a|b` or `['a', 'b']`."""
    if isinstance(cells.dtype, pl.List | pl.Array):
        whole = cells.cast(pl.List(pl.Int64)) if cells.dtype.inner.is_float() else cells
        return whole.cast(pl.List(pl.String)).list.drop_nulls().fill_null([])
    cells = cells.cast(pl.String).fill_null("")
    mark = next((mark for mark in ",|;" if cells.str.contains(mark, literal=True).any()), None)
    edge = rf"""[^\s\[\]'"{mark or ""}]"""
    return cells.str.extract_all(rf"{edge}(?:[^{mark}]*{edge})?" if mark else f"{edge}+")


def _sample(table: Table, name: str) -> pl.Series | None:
    dtype = table.schema[name]
    inner = dtype.inner if isinstance(dtype, pl.List | pl.Array) else dtype
    return table.sample(name) if inner == pl.String or inner.is_integer() else None


def _share_known(values: pl.Series, keys: pl.Series) -> float:
    return int(values.str.strip_chars().is_in(keys.implode()).sum()) / max(len(values), 1)


def _share_listed(cells: pl.Series, keys: pl.Series) -> float:
    items = as_lists(cells).explode(empty_as_null=False)
    return max(_share_known(items, keys), _share_known(items.str.replace(LABEL, ""), keys))


def holds_items(table: Table, name: str, keys: pl.Series) -> bool:
    """Whether a good part of what a column starts with are keys, alone or in lists."""
    cells = _sample(table, name)
    if cells is None or cells.is_empty():
        return False
    if not cells.dtype.is_nested() and _share_known(cells.cast(pl.String), keys) > 0.25:
        return True
    return _share_listed(cells, keys) > 0.25


def holds_lists(table: Table, name: str, keys: pl.Series) -> bool:
    cells = _sample(table, name)
    if cells is None or cells.dtype.is_integer():
        return False
    if cells.dtype == pl.String:
        several = (as_lists(cells).list.len() > 1) | cells.str.starts_with("[")
        if not several.any() or _share_known(cells.filter(several), keys):  # a key may hold spaces or commas
            return False
        return _share_listed(cells.filter(several), keys) > 0.5
    return holds_items(table, name, keys) or table.lines is not None


def unrolled(table: Table, events: pl.DataFrame, names: Sequence[str], keys: pl.Series) -> pl.DataFrame:
    """`events`, which has a row for each of the table's, with a row for each item of its `item` and history columns.

    A history tells again what the user's earlier rows told, so each part of it is counted once. Its items have the
    time of their row, and a weight of 1.
    """
    if "item" in events.columns and events["item"].dtype == pl.String:
        events = events.with_columns(item=pl.concat_list("item"))
    elif "item" in events.columns:
        events = events.with_columns(item=_clicked(table, events["item"], keys))
    if not names:
        return events.explode("item", empty_as_null=False)
    lists = pl.DataFrame([as_lists(table.column(name)).alias(f"part {index}") for index, name in enumerate(names)])
    events = events.with_columns(history=lists.select(pl.concat_list(pl.all())).to_series())
    if "item" not in events.columns:
        told = pl.col("history").list.join("\0") + "\0"
        retold = told.shift(-1).over("user").str.starts_with(told).fill_null(False)
        events = events.sort("ticks", maintain_order=True).filter(~retold)
        return events.rename({"history": "item"}).explode("item", empty_as_null=False)

    # Some files list a user's longest history first, and past a certain length all are equally long.
    goes_on = (pl.col("history").list.last() == pl.col("item").list.last().shift()).over("user")
    events = events.with_row_index("row").with_columns(first_row=pl.col("row").min().over("user"))
    if events.reverse().select(goes_on.sum()).item() > events.select(goes_on.sum()).item():
        events = events.reverse()
    events = events.sort("first_row", "ticks", pl.col("history").list.len(), maintain_order=True)
    opening = pl.col("user").is_first_distinct()
    same = (pl.col("history").list.join("\0") == pl.col("history").list.join("\0").shift()).over("user")
    broken = events.filter(~(opening | goes_on.fill_null(False) | same.fill_null(False)))
    if len(broken) and events["ticks"].has_nulls():
        raise InputError(
            f"{table.path}, {table.place(broken['row'][0])}: the history in {quoted(names[0])} does not go on from the "
            "user's other rows, and no times give their order. Name the one column to read with data.item_column."
        )
    earlier = events.filter(opening).with_columns(item="history")
    if "weight" in events.columns:
        earlier = earlier.with_columns(weight=pl.lit(1, pl.Float32))
    events = pl.concat([earlier, events]).sort("first_row", maintain_order=True)
    return events.drop("history", "row", "first_row").explode("item", empty_as_null=False)


def _clicked(table: Table, lists: pl.Series, keys: pl.Series) -> pl.Series:
    some = lists.head(200).explode(empty_as_null=False)
    if some.is_empty() or not some.str.contains(LABEL).all() or _share_known(some, keys):
        return lists
    log.info(f"{table.path}: of the items shown, such as {quoted(some[0])}, those marked -1 count as clicked.")
    return lists.list.filter(pl.element().str.ends_with("-1")).list.eval(pl.element().str.head(-2))
