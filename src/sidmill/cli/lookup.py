"""`sidmill lookup`."""

import json
from typing import Annotated

import typer

from sidmill.cli.filters import Among, CatalogFile, Exclude, Where, read_filters
from sidmill.cli.options import AsJson, ReleasePath
from sidmill.errors import InputError


def lookup(
    release: ReleasePath,
    item: Annotated[str | None, typer.Option(metavar="KEY", help="An item, to get its ID.")] = None,
    tokens: Annotated[
        str | None, typer.Option("--id", metavar="TOKENS", help='An ID or prefix, as "<a_12><b_3>" or 12,3.')
    ] = None,
    text: Annotated[str | None, typer.Option("--text", metavar="TEXT", help="Words to search for.")] = None,
    limit: Annotated[int, typer.Option(metavar="N", min=1, help="The most items to list.")] = 20,
    exclude: Exclude = None,
    among: Among = None,
    catalog: CatalogFile = None,
    where: Where = None,
    as_json: AsJson = False,
) -> None:
    """Find an item's ID and what happened to it, the items under an ID, or those that a search finds."""
    if [item, tokens, text].count(None) != 2:
        raise InputError("lookup: give exactly one of --item, --id and --text.")
    if text is None and (exclude or among or catalog or where):
        raise InputError("lookup: --exclude, --among, --catalog and --where go with --text.")
    filters = read_filters(exclude, among, where)
    from sidmill.commands.lookup import Finder, describe
    from sidmill.evaluate.summary import printable
    from sidmill.release.changes import told
    from sidmill.release.release import load

    finder = Finder(load(release))
    if item is not None:
        answer = finder.item(item) | {"changes": finder.changes(item)}
    elif text is not None:
        answer = (finder.with_catalog(catalog) if catalog else finder).near(text, limit, *filters)
    else:
        answer = finder.under(tokens or "", limit)
    if answer.get("matches") == [] and not as_json:
        typer.echo("No item matches.", err=True)
        return
    typer.echo(json.dumps(answer) if as_json else describe(answer))
    if answer.get("changes") and not as_json:
        typer.echo(printable(told(answer["changes"])), err=True)  # the output proper is one line for each item
