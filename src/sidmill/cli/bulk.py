"""Commands that go through Parquet shards one by one, on as many machines as there are."""

from pathlib import Path
from typing import Annotated

import typer

from sidmill.cli.options import Out, ParamsFile, Settings

commands = typer.Typer()

Shards = Annotated[Path, typer.Argument(metavar="SHARDS", help="A folder of Parquet files, or one file.")]


@commands.command()
def embed(shards: Shards, out: Out, params: ParamsFile = None, settings: Settings = None) -> None:
    """Turn shards of text into shards of vectors, here or on Ray. Run it again to resume."""
    from sidmill.params import gather, parse, source_name

    parsed = parse(gather(params, settings or ()), source_name(params, settings))
    from sidmill.commands.shard import embed_shards

    typer.echo(f"The vectors of {embed_shards(parsed, shards, out):,} items are in {out}.")


@commands.command()
def encode(
    release: Annotated[Path, typer.Argument(metavar="RELEASE", help="The release whose tokenizer to use.")],
    shards: Shards,
    out: Out,
    params: ParamsFile = None,
    settings: Settings = None,
) -> None:
    """Turn shards of text or vectors into shards of nearest codes, here or on Ray. Run it again to resume."""
    from sidmill.params import gather, parse, source_name

    parsed = parse(gather(params, settings or ()), source_name(params, settings))
    from sidmill.commands.shard import encode_shards

    typer.echo(f"The nearest codes of {encode_shards(parsed, release, shards, out):,} items are in {out}.")
