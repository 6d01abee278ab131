"""`sidmill sample`."""

from pathlib import Path
from typing import Annotated

import typer


def sample(folder: Annotated[Path, typer.Argument(metavar="DIR", help="Where to write the files.")]) -> None:
    """Write an invented shop's catalog and log, to try sidmill on."""
    from sidmill.commands.sample import write_sample

    for name, rows in write_sample(folder).items():
        typer.echo(f"{folder / name}: {rows:,} rows")
