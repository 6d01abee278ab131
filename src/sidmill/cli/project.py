"""`sidmill init` and `upgrade`, and the hidden commands that a project's Makefile and dvc.yaml call."""

import os
from pathlib import Path
from typing import Annotated

import typer

commands = typer.Typer()
internal = typer.Typer(help="What a project's Makefile and dvc.yaml call.")
commands.add_typer(internal, name="project", hidden=True)


@commands.command()
def init(folder: Annotated[Path, typer.Argument(metavar="DIR", help="The project's folder.")]) -> None:
    """Start a DVC + Prefect + MLflow project."""
    import shlex

    from sidmill.project.scaffold import create

    create(folder)
    typer.echo(f"The project is in {folder}. It runs on a demo catalog until params.yaml names yours in data.path.\n")
    typer.echo(f"  cd {shlex.quote(str(folder))}\n  make train")


@commands.command()
def upgrade(folder: Annotated[Path, typer.Argument(metavar="DIR", help="The project's folder.")] = Path()) -> None:
    """Bring a project that an earlier `init` made to this version. Files that you edited are kept."""
    from sidmill.project import scaffold

    lines = scaffold.upgrade(folder)
    typer.echo("\n".join([*lines, "\nThe next `make` installs this version."]) if lines else "It is up to date.")


@internal.command()
def stage(name: str, seed: int | None = None, recipe: str = "semantic_ids") -> None:
    """Run one stage of dvc.yaml, or of a recipe's."""
    from sidmill.project import open_pipeline

    pipeline = open_pipeline(recipe)
    if seed is not None:
        pipeline.params = pipeline.params.model_copy(update={"seed": seed})
    pipeline.run(name)


@internal.command()
def prune(dry_run: Annotated[bool, typer.Option("--dry-run")] = False, recipe: str = "semantic_ids") -> None:
    """Delete superseded runs."""
    from sidmill.project import open_pipeline

    open_pipeline(recipe).prune(dry_run)


@internal.command()
def rollback(name: Annotated[str | None, typer.Argument()] = None) -> None:
    """Make an earlier release the champion."""
    from sidmill.project import champion, exclusive, layout

    layout.read_params()
    with exclusive():
        typer.echo(f"Release {champion.roll_back(name).name} is the champion.")


@internal.command()
def ui(port: Annotated[int, typer.Option(min=1, max=65535)] = 5000) -> None:
    """Serve MLflow's UI."""
    from sidmill.project import open_pipeline

    store = open_pipeline().store
    command, environment = store.ui_command(port)
    runs = f"experiments/{store.experiment_id()}/runs?workflowType=machine_learning"
    typer.echo(f"MLflow's UI: http://127.0.0.1:{port}/#/{runs}")
    os.execve(command[0], command, environment)


@internal.command()
def sweep() -> None:
    """Run the grid in params.yaml as DVC experiments."""
    from sidmill.project import SemanticIdsPipeline, exclusive
    from sidmill.project.sweep import sweep

    pipeline = SemanticIdsPipeline()
    with exclusive():
        typer.echo(sweep(pipeline))


@internal.command()
def replay() -> None:
    """Replay the demo catalog year by year."""
    from sidmill.project import layout
    from sidmill.project.replay import replay

    typer.echo(replay(layout.read_params(), layout.work() / "demo-retrain"))
