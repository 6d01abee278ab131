"""`sidmill export`."""

from pathlib import Path
from typing import Annotated

import typer

from sidmill.cli.options import ParamsFile, ReleasePath, Settings
from sidmill.errors import InputError


def export(
    release: ReleasePath,
    name: Annotated[
        str, typer.Option("--format", metavar="NAME", help="Such as csv, lcrec or sft. Any other name lists them all.")
    ],
    out: Annotated[Path, typer.Option(metavar="PATH", help="The file to write, or for lcrec and sft the folder.")],
    interactions: Annotated[
        str | None, typer.Option(metavar="FILE", help="lcrec, sft: the log. By default, the release's own.")
    ] = None,
    queries: Annotated[str | None, typer.Option(metavar="FILE", help="sft: search queries and their items.")] = None,
    users: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="lcrec, sft: also write each user's number and key, outside the export."),
    ] = None,
    since: Annotated[
        Path | None, typer.Option(metavar="RELEASE", help="sft: only what a model of that release must learn again.")
    ] = None,
    history: Annotated[int | None, typer.Option(metavar="N", help="sft: the most items in a prompt (20).")] = None,
    rows: Annotated[
        int | None, typer.Option(metavar="N", help="ngrams: the most rows for each length of prefix (1048576).")
    ] = None,
    params: ParamsFile = None,
    settings: Settings = None,
) -> None:
    """Write a release for another tool, a language model or a ranking model."""
    from sidmill.commands.export import export
    from sidmill.params import gather

    if queries and name != "sft":
        raise InputError(f"--queries is for --format sft, not {name}. Leave it out.")
    given = gather(params, settings).over({"data.queries": queries} if queries else {})
    written = export(
        release,
        name,
        out,
        interactions=interactions,
        users=users,
        since=since,
        history=history,
        rows=rows,
        params=given,
    )
    for path in written:
        typer.echo(f"Wrote {path}.", err=True)
