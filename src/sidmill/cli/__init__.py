"""The `sidmill` command. Each command imports what it needs when it runs, so that `--help` is quick."""

import typer

from sidmill.cli import bulk, making, project, recommending, using
from sidmill.errors import run_command_line

app = typer.Typer(
    help="Semantic IDs for a catalog: unique, good, reproducible and stable across retrains.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for group in (making, using, recommending, bulk, project):
    app.add_typer(group.commands)


def main() -> None:
    run_command_line(app, "sidmill")
