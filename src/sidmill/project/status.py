"""How the last night ended, and a `/metrics` from which Prometheus learns that, and that the scheduler is alive."""

import logging
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from sidmill.errors import GateError, InputError
from sidmill.project import layout
from sidmill.storage import read_json, write_json

log = logging.getLogger("sidmill")

FORMAT_VERSION = 1
STATUS = "status.json"
ADDRESS, DEFAULT_ADDRESS = "SIDMILL_METRICS", "127.0.0.1:4300"
FILE = "SIDMILL_STATUS"  # tells a run in a worker's fresh clone where the worker's file is


@contextmanager
def noting_outcome() -> Iterator[None]:
    """Note when the block ended, and whether it was refused or failed."""
    outcome = "failed"
    try:
        yield
        outcome = "passed"
    except GateError:
        outcome = "refused"
        raise
    finally:
        _note(outcome)


def serve_status() -> None:
    """Answer Prometheus for as long as this process lives."""
    from prometheus_client import CollectorRegistry, Gauge, start_http_server

    address = os.environ.get(ADDRESS) or DEFAULT_ADDRESS
    host, _, port = address.rpartition(":")
    if not host or not port.isdecimal() or int(port) > 65_535:
        raise InputError(f'{ADDRESS} is "{address}". Give a host and a port, such as {DEFAULT_ADDRESS}.')
    os.environ[FILE] = str(_file())
    registry = CollectorRegistry()
    for name, text, value in [
        ("age_seconds", "Since the last retrain ended", lambda: time.time() - _last_night()["time"]),
        ("refused", "1 if the gate refused it", lambda: _last_night()["outcome"] == "refused"),
        ("failed", "1 if it failed in another way", lambda: _last_night()["outcome"] == "failed"),
    ]:
        Gauge(f"sidmill_night_{name}", text, registry=registry).set_function(value)
    try:
        server, _ = start_http_server(int(port), host.strip("[]"), registry)
    except OSError as error:  # as when the machine has another project's scheduler. The nights matter more
        log.warning(f"Prometheus cannot watch this process at {address}: {error.strerror}. Set {ADDRESS} to another.")
    else:
        log.info(f"Prometheus can watch this process at http://{host}:{server.server_port}/metrics")


def _last_night() -> dict[str, Any]:
    if not _file().exists():
        _note("none")  # so that a first night that never comes is noticed too
    return read_json(_file(), FORMAT_VERSION)


def _file() -> Path:
    return Path(os.environ.get(FILE) or layout.work() / STATUS)


def _note(outcome: str) -> None:
    write_json(_file(), {"format_version": FORMAT_VERSION, "time": round(time.time()), "outcome": outcome})
