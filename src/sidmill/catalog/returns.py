"""Which rows of a log are returns or cancellations, and so no purchases."""

import polars as pl

from sidmill.catalog import columns
from sidmill.catalog.log_roles import Roles
from sidmill.catalog.users import PLACEHOLDERS, numbered
from sidmill.tables.names import plain
from sidmill.tables.table import Table

UNDONE = r"^(wc|order|item|product)?(return(ed)?|refund(ed)?|cancell?(ed|ation)?|void(ed)?|failed)$"
NEGATIVE = r"^\s*[-(−][0.,]*[1-9]|[1-9][\d.,]* ?[-−]\s*$"  # -2, and (2) or 2- as accounting programs write it
NO = (*PLACEHOLDERS, "0", "0.0", "false", "no", "n", "f", "nat")


def returned(table: Table, roles: Roles, orders: pl.Series | None) -> pl.Series:
    """A mask. `orders` has each row's order, whose first line alone may give the state of all."""
    found = pl.repeat(False, table.height, eager=True)
    if roles.quantity and not table.schema[roles.quantity].is_nested():
        cells = table.column(roles.quantity)
        negative = cells < 0 if cells.dtype.is_numeric() else cells.cast(pl.String).str.contains(NEGATIVE)
        found |= negative.fill_null(False)
    for name in roles.states:
        if table.schema[name].is_nested() or table.schema[name] == pl.Binary:
            continue
        rows, values = numbered(table.column(name))
        words = values.cast(pl.String).fill_null("").str.strip_chars().str.to_lowercase()
        if plain(name) in columns.CANCELLED:
            says = ~words.is_in(NO)
        else:
            says = words.str.replace_all(r"[\W_]", "").str.contains(UNDONE)
        found |= says.gather(rows)
        if orders is not None and says.any() and (words == "").any() and plain(name) in columns.OF_THE_ORDER:
            found |= (words == "").gather(rows) & orders.is_in(orders.filter(says.gather(rows)).implode()).fill_null(
                False
            )
    return found
