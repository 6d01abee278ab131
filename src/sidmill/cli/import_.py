"""`sidmill import`."""

from pathlib import Path
from typing import Annotated

import typer

from sidmill.cli.options import Out, ParamsFile, Settings

LISTED_MOVES = 10


def import_(
    checkpoint: Annotated[Path, typer.Argument(metavar="CHECKPOINT", help="An LC-Rec or LETTER .pth file.")],
    embeddings: Annotated[str, typer.Option(metavar="FILE", help="The vectors that it was trained on.")],
    out: Out,
    index: Annotated[Path | None, typer.Option(metavar="FILE", help="The index in use, whose IDs to keep.")] = None,
    params: ParamsFile = None,
    settings: Settings = None,
) -> None:
    """Make a release of an LC-Rec or LETTER model, keeping its IDs."""
    from sidmill.commands.import_ import import_checkpoint
    from sidmill.evaluate.summary import printable, summary
    from sidmill.params import gather

    given = gather(params, settings)
    release = import_checkpoint(checkpoint, embeddings, index, out, given)
    typer.echo(summary(release, release.metrics))
    if len(moved := release.table("migration")):
        typer.echo(
            f"\n{len(moved):,} item(s) collided, and got IDs of their own. {out / 'migration.parquet'} lists all:"
        )
        for key, old, new, _ in moved.head(LISTED_MOVES).iter_rows():
            typer.echo(printable(f"  {key}: {old} → {new}"))
    typer.echo(f"\nThe release is in {out}.")
