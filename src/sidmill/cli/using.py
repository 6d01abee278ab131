"""Commands that put releases to use, and carry IDs to and from other tools."""

import json
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from sidmill.cli.options import AsJson, Out, ParamsFile, ReleasePath, Settings
from sidmill.errors import InputError

commands = typer.Typer()

LISTED_MOVES = 10


@commands.command()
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
    """Find an item's ID, the items under an ID, or those near a text."""
    if [item, tokens, text].count(None) != 2:
        raise InputError("lookup: give exactly one of --item, --id and --text.")
    from sidmill.commands.lookup import Finder, describe
    from sidmill.release.release import load

    finder = Finder(load(release))
    if item is not None:
        answer = finder.item(item)
    else:
        answer = finder.near(text or "", limit) if tokens is None else finder.under(tokens, limit)
    typer.echo(json.dumps(answer) if as_json else describe(answer))


@commands.command()
def audit(
    index: Annotated[Path, typer.Argument(metavar="INDEX_OR_RELEASE", help="A release, or any tool's index.")],
    embeddings: Annotated[str | None, typer.Option(metavar="FILE", help="The items' vectors or texts.")] = None,
    interactions: Annotated[str | None, typer.Option(metavar="FILE", help="Who used which item, and when.")] = None,
    recommend: Annotated[
        bool, typer.Option("--recommend", help="Also train a small retriever on the IDs, which takes minutes.")
    ] = False,
    params: ParamsFile = None,
    settings: Settings = None,
    as_json: AsJson = False,
) -> None:
    """Judge a set of semantic IDs, whichever tool made them."""
    from sidmill.commands import audit as auditing
    from sidmill.evaluate.audit import describe
    from sidmill.params import gather, parse, source_name

    parsed = parse(gather(params, settings or ()), source_name(params, settings))
    found = auditing.audit(index, embeddings, interactions, parsed, recommend)
    typer.echo(json.dumps(found) if as_json else describe(found))
    if recommend and not as_json:
        from sidmill.stages.recommend import table

        typer.echo(f"\n{table(found['recommendation'])}")


@commands.command()
def export(
    release: ReleasePath,
    name: Annotated[
        str, typer.Option("--format", metavar="NAME", help="lcrec, grid, openonerec, csv, hf-tokens, sft or ngrams.")
    ],
    out: Annotated[Path, typer.Option(metavar="PATH", help="The file to write, or for lcrec and sft the folder.")],
    interactions: Annotated[
        str | None, typer.Option(metavar="FILE", help="lcrec, sft: the log. By default, the release's own.")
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
    from sidmill.commands.export import export_values
    from sidmill.params import gather, source_name

    values, source = gather(params, settings or ()), source_name(params, settings)
    for path in export_values(release, name, out, interactions, since, history, rows, values, source):
        typer.echo(f"Wrote {path}.", err=True)


@commands.command("import")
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
    from sidmill.params import gather, source_name
    from sidmill.release.release import table_of

    values, source = gather(params, settings or ()), source_name(params, settings)
    release = import_checkpoint(checkpoint, embeddings, index, out, values, source)
    typer.echo(summary(release, release.metrics))
    if len(moved := table_of(release, "migration")):
        typer.echo(
            f"\n{len(moved):,} item(s) collided, and got IDs of their own. {out / 'migration.parquet'} lists all:"
        )
        for key, old, new, _ in moved.head(LISTED_MOVES).iter_rows():
            typer.echo(printable(f"  {key}: {old} → {new}"))
    typer.echo(f"\nThe release is in {out}.")


@commands.command()
def serve(
    release: Annotated[
        Path, typer.Argument(metavar="RELEASE", help="A folder, or a link or models:/NAME@champion to follow.")
    ],
    port: Annotated[int, typer.Option(metavar="N", min=0, max=65_535, help="0 is any free port.")] = 8000,
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="There is no TLS. Set SIDMILL_TOKEN.")] = "127.0.0.1",
    recommender: Annotated[Path | None, typer.Option(metavar="MODEL", help="A recommender, in the same forms.")] = None,
) -> None:
    """Answer look-ups, encode and recommend over HTTP."""
    if not all(map(find_spec, ["fastapi", "prometheus_client", "uvicorn"])):
        raise InputError('sidmill serve needs the serve extra: pip install "sidmill[serve]".')
    from sidmill.serving import server

    server.serve(release, host, port, recommender)
