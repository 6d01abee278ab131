"""How a log was read. A release and a recommender store it, so that any later log of those columns is read alike."""

import logging
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

from sidmill.catalog import columns
from sidmill.errors import InputError, listed
from sidmill.params.data import DataParams
from sidmill.tables.names import plain
from sidmill.tables.table import Table

log = logging.getLogger("sidmill")

OF_THE_FILE = ("encoding", "separator", "interaction_columns")
OF_THE_COLUMNS = (
    *("key_column", "user_column", "item_column", "history_column", "order_column", "time_column", "time_format"),
    *("weight_column", "event_weights", "incomplete_rows", "filter"),
)


def reading(params: DataParams, used: Iterable[str]) -> dict[str, Any]:
    """What to store: the columns that were `used`, and the params that say how, but for those at their defaults."""
    settings = params.model_dump(mode="json", include={*OF_THE_FILE, *OF_THE_COLUMNS}, exclude_defaults=True)
    return {"columns": sorted(used), "params": settings}


def read_as_before(
    params: DataParams, stored: Mapping[str, Any], read: Callable[[DataParams], Table]
) -> tuple[Table, DataParams]:
    """The table, and `params` with the `stored` ones that the user has not set, if the table has the stored columns."""
    defaults = DataParams().model_dump(mode="json")
    kept = {
        name: value
        for name, value in stored.get("params", {}).items()
        if name in (*OF_THE_FILE, *OF_THE_COLUMNS) and name not in params.model_fields_set and value != defaults[name]
    }
    if not kept:
        return read(params), params

    def merged(names: Iterable[str]) -> DataParams:
        return DataParams.parse(params.model_dump() | {name: kept[name] for name in names}, "the stored reading")

    def fits(table: Table) -> bool:
        names = set(map(plain, table.columns))
        typed = "event_weights" not in kept or merged(kept).weight_column or not names.isdisjoint(columns.EVENT)
        return bool(typed) and names.issuperset(map(plain, stored["columns"]))

    table = None
    if kept.keys() & OF_THE_FILE:
        with suppress(InputError):  # it may be another kind of file with the same columns
            table = read(merged(kept))
    if table is None or not fits(table):
        table = read(params)
        if not fits(table):
            log.warning(
                f"{table.path}: its columns are not those of the earlier log, so it is read without "
                f"{listed([f'data.{name}' for name in kept])}."
            )
            return table, params
        kept = {name: value for name, value in kept.items() if name in OF_THE_COLUMNS}
    if said := [f"data.{name}" for name in kept if name != "key_column"]:
        log.info(f"{table.path}: read as the earlier log was, by its {listed(said)}.")
    return table, merged(kept)
