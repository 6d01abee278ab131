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
    typer.echo(
        f"  cd {shlex.quote(str(folder))}\n  make train\n\nIts README.md leads on to serving and a nightly schedule."
    )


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
    """Delete superseded runs and releases."""
    from sidmill.project import Busy, champion, exclusive, open_pipeline, pruning

    (pipeline := open_pipeline(recipe)).prune(dry_run)
    if recipe == "semantic_ids":
        try:
            with exclusive():
                pruning.prune_releases(pipeline.params, champion.promoted(), dry_run)
        except Busy:
            typer.echo("Another run is at work, so the releases are left to it.")


@internal.command()
def check_removed(customer: str) -> None:
    """Refuse if the log has rows of this customer."""
    from sidmill.project import erasing, layout

    erasing.check_removed(layout.read_params(), customer)


@internal.command()
def delete_the_past() -> None:
    """Delete all but the champion and today's data."""
    from sidmill.project import erasing, exclusive, layout

    params = layout.read_params()
    with exclusive():
        erasing.delete_the_past(params)


@internal.command()
def rollback(name: Annotated[str | None, typer.Argument()] = None) -> None:
    """Make an earlier release the champion."""
    from sidmill.project import champion, exclusive, layout

    layout.read_params()
    with exclusive():
        typer.echo(f"Release {champion.roll_back(name).name} is the champion.")


@internal.command()
def grant(users: list[str], recipe: str = "semantic_ids") -> None:
    """Let users of the team's MLflow write to this project's experiment and models."""
    from sidmill.project import open_pipeline, recommending
    from sidmill.tracking import access

    store = open_pipeline(recipe).store
    stores = [store, recommending.model_registry(store)] if recipe == "semantic_ids" else [store]
    access.grant(stores, users)
    models = " and ".join(each.model for each in stores)
    typer.echo(f"{', '.join(users)} can now log to the experiment {store.experiment}, and register {models}.")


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
