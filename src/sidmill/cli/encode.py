"""`sidmill encode`."""

from pathlib import Path
from typing import Annotated

import typer

from sidmill.cli.options import Out, ParamsFile, Settings, Shards


def encode(
    release: Annotated[Path, typer.Argument(metavar="RELEASE", help="The release whose tokenizer to use.")],
    shards: Shards,
    out: Out,
    params: ParamsFile = None,
    settings: Settings = None,
) -> None:
    """Turn shards of text or vectors into shards of nearest codes, here or on Ray. Run it again to resume."""
    from sidmill.params import gather

    parsed = gather(params, settings).parse()
    from sidmill.commands.shard import encode_shards

    typer.echo(f"The nearest codes of {encode_shards(parsed, release, shards, out):,} items are in {out}.")
