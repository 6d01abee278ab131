"""`sidmill lookup`."""

import json
from typing import Annotated

import typer

from sidmill.cli.options import AsJson, ReleasePath
from sidmill.errors import InputError


def lookup(
    release: ReleasePath,
    item: Annotated[str | None, typer.Option(metavar="KEY", help="An item, to get its ID.")] = None,
    tokens: Annotated[
        str | None, typer.Option("--id", metavar="TOKENS", help='An ID or prefix, as "<a_12><b_3>" or 12,3.')
    ] = None,
    text: Annotated[
        str | None, typer.Option("--text", metavar="TEXT", help="Any text, to get the nearest IDs.")
    ] = None,
    limit: Annotated[int, typer.Option(metavar="N", min=1, help="The most items to list.")] = 20,
    as_json: AsJson = False,
) -> None:
    """Find an item's ID and what happened to it, the items under an ID, or those near a text."""
    if [item, tokens, text].count(None) != 2:
        raise InputError("lookup: give exactly one of --item, --id and --text.")
    from sidmill.commands.lookup import Finder, describe
    from sidmill.evaluate.summary import printable
    from sidmill.release.changes import told
    from sidmill.release.release import load

    finder = Finder(load(release))
    if item is not None:
        answer = finder.item(item) | {"changes": finder.changes(item)}
    else:
        answer = finder.near(text or "", limit) if tokens is None else finder.under(tokens, limit)
    typer.echo(json.dumps(answer) if as_json else describe(answer))
    if answer.get("changes") and not as_json:
        typer.echo(printable(told(answer["changes"])), err=True)  # the output proper is one line for each item
