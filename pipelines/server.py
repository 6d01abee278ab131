"""The user's Prefect server, or else one on loopback that, unlike Prefect's own, ends even if its starter is killed."""

import os
import re
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sidmill.project import InputError, SidmillError, child_command

HOST = "127.0.0.1"
START_SECONDS = 300
STOP_SECONDS = 30


def own_server() -> str | None:
    """The address of the server that the user's environment, profile or Cloud login names, once it has answered."""
    from prefect.settings import get_current_settings

    if not (settings := get_current_settings()).api.url:
        return None
    from prefect import get_client
    from prefect.exceptions import PrefectHTTPStatusError

    address = re.sub(r"://[^/@]+@", "://", settings.ui_url or settings.api.url)
    with get_client(sync_client=True) as client:
        failure = client.api_healthcheck()
        try:
            if not failure:
                client.hello()  # unlike the health check, it needs the login
        except PrefectHTTPStatusError as error:
            failure = error
    if isinstance(failure, PrefectHTTPStatusError) and (status := failure.response.status_code) in (401, 403):
        raise InputError(
            f"The Prefect server at {address} refused the login ({status}). "
            "Set PREFECT_API_AUTH_STRING, or PREFECT_API_KEY for Prefect Cloud."
        )
    if failure:
        raise SidmillError(f"The Prefect server at {address} does not answer: {' '.join(str(failure).split())}")
    print(f"This run is recorded in Prefect at {address}", file=sys.stderr)
    return address


@contextmanager
def server(port: int | None = None) -> Iterator[str]:
    """Point Prefect at the user's server or at a new one, and yield its address.

    Given a `port`, a new server also has its UI and runs schedules.
    """
    if address := own_server():
        yield address
        return
    from prefect.settings import PREFECT_API_URL, temporary_settings

    home = Path(os.environ.get("PREFECT_HOME") or ".prefect").resolve()
    home.mkdir(parents=True, exist_ok=True)
    options = [] if port else ["--no-ui", "--no-scheduler", "--no-late-runs"]
    port = _free(port or 0)
    command = child_command(
        "prefect", "server", "start", "--host", HOST, "--port", str(port), "--analytics-off", *options
    )
    api = f"http://{HOST}:{port}/api"
    os.environ["no_proxy"] = ",".join(filter(None, [os.environ.get("no_proxy", os.environ.get("NO_PROXY")), HOST]))
    settings = {"PREFECT_UI_STATIC_DIRECTORY": str(home / "ui"), "PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL": "WARNING"}
    # The server reads PREFECT_API_URL once, as it starts, for its UI and for the links in its notifications.
    settings |= {"PREFECT_HOME": str(home), "PREFECT_API_URL": api}
    with (home / "server.log").open("ab") as log:
        # In a session of its own, so that after Ctrl-C it is still there to record how the flow ended.
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=os.environ | settings, start_new_session=True
        )
    try:
        _wait(process, port, home / "server.log")
        with temporary_settings({PREFECT_API_URL: api}):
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
