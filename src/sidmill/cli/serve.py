"""`sidmill serve`."""

import os
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from sidmill.errors import InputError
from sidmill.serving.allocators import prepare_for_workers
from sidmill.threads import divide_threads


def serve(
    release: Annotated[
        Path, typer.Argument(metavar="RELEASE", help="A folder, or a link or models:/NAME@champion to follow.")
    ],
    port: Annotated[int, typer.Option(metavar="N", min=0, max=65_535, help="0 is any free port.")] = 8000,
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="Off loopback, set SIDMILL_TOKEN.")] = "127.0.0.1",
    recommender: Annotated[Path | None, typer.Option(metavar="MODEL", help="A recommender, in the same forms.")] = None,
    catalog: Annotated[Path | None, typer.Option(metavar="FILE", help="Items' columns for where, to follow.")] = None,
    no_token: Annotated[bool, typer.Option("--no-token", help="Serve other machines with no SIDMILL_TOKEN.")] = False,
    workers: Annotated[int, typer.Option(metavar="N", min=1, max=256, help="Processes, up to one a core.")] = 1,
    log_json: Annotated[bool, typer.Option("--log-json", help="Log as JSON, with a line for each request.")] = False,
    log_lists: Annotated[Path | None, typer.Option(metavar="FILE", help="Append each list that is served.")] = None,
) -> None:
    """Answer look-ups, search, encode and recommend over HTTP."""
    if not all(map(find_spec, ["fastapi", "gunicorn", "prometheus_client", "pythonjsonlogger", "uvicorn"])):
        raise InputError('sidmill serve needs the serve extra: pip install "sidmill[serve]".')
    # These come before numpy, torch and Polars are imported.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # numpy's products are too small to share out
    if workers > 1:
        divide_threads(workers)
        prepare_for_workers()
    from sidmill.serving import logs, server
    from sidmill.serving.following import Follower

    if log_json:
        logs.log_as_json()
    if log_lists:
        logs.log_lists(log_lists)
    server.serve(partial(Follower, release, recommender, catalog=catalog), host, port, no_token, workers)
