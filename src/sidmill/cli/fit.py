"""`sidmill fit`."""

from pathlib import Path
from typing import Annotated

import typer

from sidmill.cli.options import INPUT, Out, ParamsFile, Queries, Settings


def fit(
    catalog: Annotated[str, INPUT],
    out: Out,
    interactions: Annotated[str | None, typer.Option(metavar="FILE", help="Who used which item, and when.")] = None,
    queries: Queries = None,
    related: Annotated[str | None, typer.Option(metavar="FILE", help="Pairs of items that belong together.")] = None,
    previous: Annotated[Path | None, typer.Option(metavar="RELEASE", help="A release whose IDs to keep.")] = None,
    params: ParamsFile = None,
    settings: Settings = None,
) -> None:
    """Give every item of a catalog a semantic ID. Run it again to resume."""
    from sidmill.commands.fit import fit_catalog
    from sidmill.commands.out import is_main_process
    from sidmill.evaluate.summary import summary
    from sidmill.params import gather

    files = {name: path for name, path in [("data.queries", queries), ("data.related", related)] if path}
    release = fit_catalog(gather(params, settings).over(files), out, catalog, None, interactions, previous)
    if is_main_process():
        typer.echo(summary(release, release.metrics))
        typer.echo(f"\nThe release is in {out}. Checkpoints and curves are in {out}.work, which you may delete.")
