"""The filters that `sidmill recommend` and `sidmill lookup --text` share."""

import re
from typing import Annotated, Any

import typer

from sidmill.cli.add import KEYS
from sidmill.errors import InputError, quoted

Exclude = Annotated[list[str] | None, typer.Option(metavar="KEY", help=f"An item to leave out. {KEYS}")]
Among = Annotated[list[str] | None, typer.Option(metavar="KEY", help=f"An item to choose from. {KEYS}")]
CatalogFile = Annotated[str | None, typer.Option(metavar="FILE", help="The items' columns, for --where.")]
Where = Annotated[
    list[str] | None, typer.Option(metavar="COLUMN=VALUE", help="Or COLUMN>=N or COLUMN<=N. May be repeated.")
]


def read_filters(
    exclude: list[str] | None, among: list[str] | None, where: list[str] | None
) -> tuple[list[str] | None, list[str] | None, dict[str, Any]]:
    """The same three, as a request has them."""
    conditions = _conditions(where or [])
    from sidmill.tables.files import listed_keys

    return listed_keys(exclude) if exclude else None, listed_keys(among) if among else None, conditions


def _conditions(given: list[str]) -> dict[str, Any]:
    """Several values of one column are alternatives."""
    conditions: dict[str, Any] = {}
    for text in given:
        if not (parts := re.fullmatch(r"([^<>=!]+)(=|[<>]=)(?!=)(.+)", text)):
            raise InputError(f"--where {quoted(text)}: write COLUMN=VALUE, COLUMN>=N or COLUMN<=N.")
        name, test, value = map(str.strip, parts.groups())
        condition = conditions.setdefault(name, [] if test == "=" else {})
        if isinstance(condition, list) != (test == "="):
            raise InputError(f"--where: give {quoted(name)} either values or a range.")
        if test == "=":
            condition.append(value)
            continue
        try:
            condition["min" if test == ">=" else "max"] = float(value)
        except ValueError:
            raise InputError(f"--where {quoted(text)}: {test} needs a number.") from None
    return conditions
