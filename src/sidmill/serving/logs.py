"""The server's logs as JSON lines: its messages and requests, and the lists that it has served."""

import logging
from collections.abc import Mapping
from logging.handlers import WatchedFileHandler
from pathlib import Path
from typing import Any

from pythonjsonlogger.json import JsonFormatter

from sidmill.storage import check_outside

FORMAT_VERSION = 1

# Neither is written unless it is asked for. Neither holds a history, a text or a path.
request_log, list_log = logging.getLogger("sidmill-requests"), logging.getLogger("sidmill-lists")


def log_as_json() -> None:
    """One object a line on stderr, for each message of any library and for each request."""
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter("%(levelname)s %(process)s %(message)s", timestamp="time"))
    logging.captureWarnings(True)
    logging.getLogger().handlers = [handler]
    for logger in (logging.getLogger("sidmill"), request_log):
        _send(logger, handler)


def log_lists(path: Path) -> None:
    """Workers append whole lines to the one file, and open it again once it has been rotated."""
    check_outside(path)
    handler = WatchedFileHandler(path, encoding="utf-8")
    handler.setFormatter(JsonFormatter([], timestamp="time", static_fields={"format_version": FORMAT_VERSION}))
    _send(list_log, handler)


def note_lists(request_id: str, reply: Mapping[str, Any], slot: str) -> None:
    """A line for each list in a reply of `/recommend`."""
    facts = {"request": request_id, "release": reply["release"], "recommender": reply["recommender"], "slot": slot}
    for place, keys in enumerate(reply["recommendations"]):
        list_log.info("", extra=facts | {"history": place, "keys": keys})


def _send(logger: logging.Logger, handler: logging.Handler) -> None:
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(logging.INFO)
