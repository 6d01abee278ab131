"""A Prefect server on loopback. Unlike Prefect's own temporary one, it ends even if its starter is killed."""

import os
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sidmill.project import InputError, SidmillError, child_command

HOST = "127.0.0.1"
START_SECONDS = 300
STOP_SECONDS = 30


@contextmanager
def server(port: int | None = None) -> Iterator[str]:
    """Point Prefect at a new server, or at the user's PREFECT_API_URL, and yield its address.

    Enter this before Prefect is imported. Given a `port`, the server also has its UI and runs schedules.
    """
    if address := os.environ.get("PREFECT_API_URL"):
        yield address.rstrip("/").removesuffix("/api")
        return
    home = Path(os.environ["PREFECT_HOME"])
    home.mkdir(exist_ok=True)
    options = [] if port else ["--no-ui", "--no-scheduler", "--no-late-runs"]
    port = _free(port or 0)
    command = child_command(
        "prefect", "server", "start", "--host", HOST, "--port", str(port), "--analytics-off", *options
    )
    os.environ["PREFECT_API_URL"] = f"http://{HOST}:{port}/api"
    os.environ["no_proxy"] = ",".join(filter(None, [os.environ.get("no_proxy", os.environ.get("NO_PROXY")), HOST]))
    settings = {"PREFECT_UI_STATIC_DIRECTORY": str(home / "ui"), "PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL": "WARNING"}
    with (home / "server.log").open("ab") as log:
        # In a session of its own, so that after Ctrl-C it is still there to record how the flow ended.
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=os.environ | settings, start_new_session=True
        )
    try:
        _wait(process, port, home / "server.log")
        yield f"http://{HOST}:{port}"
        _flush()
    except SidmillError:
        _flush()
        raise
    finally:
        process.terminate()
        try:
            process.wait(STOP_SECONDS)
        except subprocess.TimeoutExpired:
            process.kill()


def _free(port: int) -> int:
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((HOST, port))
        except OSError as error:
            raise InputError(f"Port {port}: {error.strerror}. Choose another with PORT=number.") from None
        return probe.getsockname()[1]


def _wait(process: subprocess.Popen, port: int, log: Path) -> None:
    import prefect.flow_engine  # noqa: F401  # takes seconds, which pass while the server starts

    deadline = time.monotonic() + START_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with socket.socket() as probe:
            if probe.connect_ex((HOST, port)) == 0:
                return
        time.sleep(0.1)
    raise SidmillError(f"The Prefect server did not start. {log} says why.")


def _flush() -> None:
    """Prefect sends logs and task states in the background."""
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker

    APILogWorker.drain_all(STOP_SECONDS)
    EventsWorker.drain_all(STOP_SECONDS)
