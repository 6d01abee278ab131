"""The `sidmill` command. Each command imports what it needs when it runs, so that `--help` is quick."""

from typing import Annotated

import typer

from sidmill.cli import (
    add,
    audit,
    diff,
    embed,
    encode,
    export,
    fit,
    import_,
    lookup,
    project,
    recommend,
    sample,
    serve,
    train,
)
from sidmill.errors import run_command_line
from sidmill.version import __version__

app = typer.Typer(
    help="Semantic IDs for a catalog: unique, good, reproducible and stable across retrains.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(sample.sample)
app.command()(fit.fit)
app.command()(add.add)
app.command()(diff.diff)
app.command()(train.train)
app.command()(lookup.lookup)
app.command()(audit.audit)
app.command()(export.export)
app.command("import")(import_.import_)
app.command()(serve.serve)
app.command()(recommend.recommend)
app.command()(embed.embed)
app.command()(encode.encode)
recommender = typer.Typer(
    help="Train a recommender to keep, and evaluate it.", no_args_is_help=True, rich_markup_mode=None
)
recommender.command()(recommend.fit)
recommender.command()(recommend.evaluate)
app.add_typer(recommender, name="recommender")
app.add_typer(project.commands)


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"sidmill {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Typer takes the options that come before a command from here."""


def main() -> None:
    run_command_line(app, "sidmill")
