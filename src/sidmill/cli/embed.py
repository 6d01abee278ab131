"""`sidmill embed`."""

import typer

from sidmill.cli.options import Out, ParamsFile, Settings, Shards


def embed(shards: Shards, out: Out, params: ParamsFile = None, settings: Settings = None) -> None:
    """Turn shards of text into shards of vectors, here or on Ray. Run it again to resume."""
    from sidmill.params import gather

    parsed = gather(params, settings).parse()
    from sidmill.commands.shard import embed_shards

    typer.echo(f"The vectors of {embed_shards(parsed, shards, out):,} items are in {out}.")
