"""`python -m pipelines`: run a flow, with no server to start first. Exit statuses are those of `sidmill`."""

import os
import signal
import subprocess
from contextlib import suppress
from typing import Annotated, NoReturn

import typer

from pipelines.server import own_server, server
from sidmill import project

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


@app.command()
def train(recipe: str = "semantic_ids") -> None:
    """Run every stage that is out of date."""
    pipeline = project.open_pipeline(recipe)  # a fault in the params is reported before the server is waited for
    with project.exclusive():
        if pipeline.is_current():  # Prefect takes longer to start than this takes to find out
            typer.echo("Every stage is up to date.")
        else:
            with project.warming_up(), server():
                from pipelines.train import train

                train(recipe)
    typer.echo(f"\n{pipeline.summary()}")
    _advise_commit(recipe)


@app.command()
def retrain(
    force: Annotated[bool, typer.Option("--force", help="Train even if nothing has changed.")] = False,
    accept: Annotated[bool, typer.Option("--accept", help="Take an unusual log to be right.")] = False,
) -> None:
    """If the data changed: append or retrain, gate, promote, prune."""
    project.open_pipeline()
    with project.exclusive(), project.noting_outcome():
        if not force and (message := project.nothing_to_retrain()):
            typer.echo(message)
        else:
            with project.warming_up(), server():
                from pipelines.retrain import retrain

                retrain(force, accept=accept)
    _advise_commit()


@app.command()
def schedule(port: Annotated[int, typer.Option(min=1, max=65535)] = 4200) -> None:
    """Run retrain in this folder, on the cron in params.yaml."""
    pipeline = project.open_pipeline()
    project.serve_status()
    with server(port) as address:
        from pipelines.deploy import serve

        serve(pipeline, address)


@app.command()
def deploy(pool: str = "sidmill") -> None:
    """Register the flows with your Prefect server, for the workers of a work pool."""
    pipeline = project.open_pipeline()
    if not own_server():
        raise project.InputError("Set PREFECT_API_URL to your team's Prefect server, or log in to Prefect Cloud.")
    if not pipeline.store.shared:
        raise project.InputError("Set MLFLOW_TRACKING_URI to your team's MLflow server, here and on each worker.")
    from pipelines.deploy import deploy

    deploy(pipeline, pool)


@app.command()
def worker(pool: str = "sidmill") -> None:
    """Run the deployed flows on this machine, until stopped."""
    project.serve_status()
    command = project.child_command("prefect", "worker", "start", "--type", "process", "--pool", pool)
    shown = {"PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL": "INFO"}  # a worker has no other output
    with subprocess.Popen(command, env=os.environ | shown) as process:
        signal.signal(signal.SIGTERM, lambda *_: process.terminate())
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches it by itself
    raise typer.Exit(process.returncode)


def _advise_commit(recipe: str = "semantic_ids") -> None:
    paths = (
        ["dvc.lock", "params.yaml", "data/raw", "releases", "recipes"]
        if recipe == "semantic_ids"
        else [f"recipes/{recipe}"]
    )
    with suppress(OSError):
        status = [subprocess.run(["git", "status", "--porcelain", path], capture_output=True).stdout for path in paths]
        if changed := [path for path, found in zip(paths, status, strict=True) if found]:
            typer.echo(f"To version this result: git add {' '.join(changed)} && git commit")


def _stop(*_: object) -> NoReturn:
    raise project.Interrupted("Stopped. Run the same command again to resume.")


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, _stop)
    project.run_command_line(app, "python -m pipelines")
