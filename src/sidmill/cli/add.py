"""`sidmill add`."""

from pathlib import Path
from typing import Annotated

import typer

from sidmill.cli.options import INPUT, Out, ParamsFile, Settings

KEYS = "A key, or @FILE with one on each line. May be repeated."


def add(
    release: Annotated[Path, typer.Argument(metavar="RELEASE", help="The release to add to. It is not changed.")],
    out: Out,
    catalog: Annotated[str | None, INPUT] = None,
    retire: Annotated[list[str] | None, typer.Option(metavar="KEY", help=f"An item that leaves. {KEYS}")] = None,
    reassign: Annotated[list[str] | None, typer.Option(metavar="KEY", help=f"An item to give a new ID. {KEYS}")] = None,
    params: ParamsFile = None,
    settings: Settings = None,
) -> None:
    """Add, edit, retire and reassign items, with no training. No other ID moves."""
    from sidmill.commands.add import add
    from sidmill.params import gather
    from sidmill.release.diff import describe, diff
    from sidmill.release.release import load
    from sidmill.tables.files import listed_keys

    given, parent = gather(params, settings), load(release)
    made = add(
        parent, catalog, out, retire=listed_keys(retire or ()), reassign=listed_keys(reassign or ()), params=given
    )
    typer.echo(describe(diff(parent, made)))
    typer.echo(f"\nThe release is in {out}.")
