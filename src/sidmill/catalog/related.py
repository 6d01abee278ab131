"""Which items belong together, by a file of search queries and their items, or by a file of related pairs."""

import logging
from collections.abc import Sequence

import numpy as np
import polars as pl

from sidmill.catalog import columns
from sidmill.catalog.hashes import combined, strong_hashes
from sidmill.catalog.histories import holds_items
from sidmill.catalog.interactions import catalog_rows
from sidmill.catalog.items import Catalog
from sidmill.catalog.log import Log
from sidmill.catalog.split import TEST, TRAIN, VALIDATION
from sidmill.errors import InputError, listed, quoted
from sidmill.params.data import DataParams
from sidmill.tables import limits
from sidmill.tables.formats import read_table
from sidmill.tables.names import find_column, plain
from sidmill.tables.table import Layout, Table, complete, first, readable
from sidmill.tables.text import clean

log = logging.getLogger("sidmill")

GRADE_WORDS = {
    **dict.fromkeys(["exact", "e", "relevant", "true", "yes"], 1.0),
    **dict.fromkeys(["substitute", "s", "partial"], 0.5),
    **dict.fromkeys(["complement", "c", "irrelevant", "i", "not relevant", "false", "no"], 0.0),
}
NUMBERS = (*columns.GRADE, *columns.COUNT, "column 3")  # the last is the third of a file with no header
RENAME = "Rename one."


def read_queries(params: DataParams, catalog: Catalog) -> pl.DataFrame | None:
    """Each `query` in lower case, with its `group` and `role`, and a row for each `item` and `weight` that answers it.

    One query in ten is for testing and one in twenty for validation. Its text alone decides that, so a query that is
    held out of one release is held out of every release, export and audit.
    """
    if params.queries is None:
        return None
    items = (*filter(None, [catalog.key_column]), *columns.LOG_ITEM, "docid", "key", "id")
    table = _read(params.queries, params, items)
    with readable(table.path):
        query, item = _column(table, columns.QUERY, "query"), _column(table, items, "item_id")
        table, weight = _complete(table, {query: "query", item: "item"}, params)
        rows = pl.DataFrame({"query": clean(table.column(query)).str.to_lowercase().replace("", None)})
        if blank := rows["query"].null_count():
            log.warning(f"{table.path}: left out {blank:,} row(s) whose query is nothing but markup.")
        rows = rows.with_columns(item=_items(table, item, catalog, params))
        rows = _weighted(table, rows, [query, item], weight)
    group = strong_hashes(rows["query"])
    role = np.select([group % 20 < 2, group % 20 == 2], [TEST, VALIDATION], TRAIN)
    return _shuffled(rows.with_columns(group=group, role=role), catalog.keys)


def read_related(params: DataParams, catalog: Catalog) -> pl.DataFrame | None:
    """Each pair as a `group` of two rows, with the `item` and the `weight`."""
    if params.related is None:
        return None
    table = _read(params.related, params, columns.LOG_ITEM)
    with readable(table.path):
        names = [name for name in table.columns if plain(name) not in map(plain, NUMBERS)]
        names = [name for name in names if len(names) == 2 or holds_items(table, name, catalog.keys)]
        if len(names) != 2 or pl.Series(names).is_in(catalog.keys.implode()).all():
            raise InputError(
                f"{table.path}: its columns are {listed(table.columns)}. Give it a header, two columns of the "
                'catalog\'s keys and at most one more, "weight".'
            )
        table, weight = _complete(table, dict.fromkeys(names, "item"), params)
        one, other = (_items(table, name, catalog, params) for name in names)
        rising = (one < other).fill_null(True)  # a pair has no direction
        rows = pl.DataFrame({"item": one.zip_with(rising, other), "other": other.zip_with(rising, one)})
        rows = _weighted(table, rows, names, weight)
    hashes = strong_hashes(catalog.keys)
    rows = rows.with_columns(group=hashes[rows["item"]] + hashes[rows["other"]])
    return _shuffled(pl.concat(rows.select("group", "weight", item=each) for each in ("item", "other")), catalog.keys)


def as_log(groups: pl.DataFrame) -> Log:
    """Each group as a user with one order, numbered as they come."""
    number, weight = pl.col("group").rle_id(), pl.col("weight") / pl.col("weight").max()
    events = groups.select(user=number, item="item", order=number, weight=weight.clip(1e-9).cast(pl.Float32))
    return Log.from_events(events)


def _shuffled(rows: pl.DataFrame, keys: pl.Series) -> pl.DataFrame:
    """By group, and within it by a lot that the order of neither file can change."""
    return rows.sort("group", pl.Series(combined(rows["group"].to_numpy(), strong_hashes(keys)[rows["item"]])))


def _read(path: str, params: DataParams, items: Sequence[str]) -> Table:
    names = set(map(plain, (*columns.QUERY, *items, *columns.GRADE, *columns.COUNT)))
    table = read_table(path, Layout(names, params.encoding, params.separator, usual=columns.USUAL))
    limits.check_count(table.path, table.height, limits.MAX_INTERACTIONS, "rows")
    return table


def _column(table: Table, names: Sequence[str], wanted: str) -> str:
    if found := find_column(table.columns, names, table.path, RENAME):
        return found
    raise InputError(f"{table.path}: no column among {listed(table.columns)} is named like {wanted}. {RENAME}")


def _complete(table: Table, roles: dict[str, str], params: DataParams) -> tuple[Table, str | None]:
    """The rows that have all their cells, and the column of grades or counts, if there is one."""
    name = find_column([each for each in table.columns if each not in roles], NUMBERS, table.path, RENAME)
    return complete(table, roles | ({name: "weight"} if name else {}), params.incomplete_rows == "skip"), name


def _items(table: Table, name: str, catalog: Catalog, params: DataParams) -> pl.Series:
    advice = f"Put its keys in column {quoted(name)}."
    return catalog_rows(str(table.path), table.keys(name, "item"), catalog, params, "row", advice)["item"]


def _weighted(table: Table, rows: pl.DataFrame, read: list[str], name: str | None) -> pl.DataFrame:
    """`rows` once each, without those that hold a null or do not count. Counts add up, and grades average.

    Scales of grades start at 0 or at 1, and their low end says that the item is wrong. So a grade under half of the
    highest does not count: 0 on a scale of 0 to 2, and 1 on a scale of 0 to 3 or 1 to 3.
    """
    graded, weight = plain(name or "") in columns.GRADE, pl.col("weight")
    known = rows.with_columns(weight=_numbers(table, name) if name else 1.0).drop_nulls()
    merged = known.group_by(rows.columns).agg(weight.sort().mean() if graded else weight.sort().sum())
    least = known["weight"].to_numpy().max(initial=0) / 2 if graded else 0
    kept = merged.filter(weight > 0, weight >= least)
    low = f"a grade under {least:g}" if least else "a weight of 0"
    if kept.is_empty():
        raise InputError(f"{table.path}: every row has {low}, or an item that is not in the catalog.")
    weights = f"{'grades' if graded else 'weights'} from {quoted(name)}" if name else "no grades or weights"
    dropped = f" Left out {len(merged) - len(kept):,} with {low}." * (len(kept) < len(merged))
    log.info(f"{table.path}: {len(kept):,} distinct pairs of {listed(read)}, with {weights}.{dropped}")
    return kept


def _numbers(table: Table, name: str) -> pl.Series:
    """A comma is a decimal mark, unless it could as well mark thousands."""
    cells = clean(table.column(name))
    numbers = cells.str.replace(r"^(\d+),(\d\d?|\d{4,})$|^(0),(\d+)$", "$1$3.$2$4").cast(pl.Float64, strict=False)
    words = cells.str.to_lowercase().replace_strict(GRADE_WORDS, default=None, return_dtype=pl.Float64)
    numbers = numbers.fill_null(words)
    if (row := first(~(numbers.abs() <= limits.MAX_VALUE).fill_null(False))) is not None:
        fault = "is neither a number, such as 1234.5, nor exact, partial, relevant or irrelevant."
        raise table.error(row, f"{quoted(cells[row])} in column {quoted(name)} {fault}")
    return numbers
