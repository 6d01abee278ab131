"""Failures that a user can act on. The command line prints each as one line and exits with its status."""

import atexit
import gc
import logging
import os
import re
import sys
from collections.abc import Callable, Sequence

from sidmill.addresses import redacted_text


class SidmillError(Exception):
    """The job could not be done. The message says what, where, and what to do."""

    exit_status = 1

    def __init__(self, message: object = "") -> None:
        super().__init__(redacted_text(str(message)))


class InputError(SidmillError, ValueError):
    """A file, param or argument is at fault, so trying again unchanged cannot help."""

    exit_status = 2


class GateError(SidmillError):
    """A quality gate refused a candidate release."""

    exit_status = 3


def _redact(record: logging.LogRecord) -> bool:
    record.msg, record.args = redacted_text(record.getMessage()), ()
    return True


logging.getLogger("sidmill").addFilter(_redact)  # here, so that it holds for a program's own handlers too


def quoted(value: object) -> str:
    """A value from a file, made fit for a one-line message."""
    text = str(value)
    shown = "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text[:60])
    return f'"{shown}{"…" if len(text) > 60 else ""}"'


def listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - 12} more" if len(names) > 12 else ""
    return ", ".join(map(quoted, names[:12])) + more or "none"


def explained(error: BaseException) -> SidmillError | None:
    """`error` as one line and an exit status, or None if it is a bug, which deserves its traceback."""
    if isinstance(error, SidmillError):
        return error
    if isinstance(error, OSError):
        kind = (
            InputError
            if isinstance(error, FileNotFoundError | IsADirectoryError | NotADirectoryError)
            else SidmillError
        )
        return kind(f"{error.filename or 'sidmill'}: {os.strerror(error.errno) if error.errno else error}.")
    # torch raises RuntimeError, on the CPU and on a GPU.
    from_torch = isinstance(error, RuntimeError) and re.search("allocate memory|out of memory", str(error))
    if isinstance(error, MemoryError) or from_torch:
        return SidmillError(
            "Out of memory. Use a smaller train.batch_size or model.sample_per_code, or a machine with more memory."
        )
    return None


def run_command_line(commands: Callable[..., object], name: str) -> None:
    """Run a typer app, with sidmill's log on stderr."""
    gc.set_threshold(20_000)  # at the default of 700, the collector slows the large imports
    atexit.register(gc.freeze)  # or it spends a second on their objects as Python ends
    log = logging.getLogger("sidmill")
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    log.propagate = False
    try:
        commands(prog_name=name)
    except Exception as error:
        if not (failure := explained(error)):
            raise
        print(failure, file=sys.stderr)
        sys.exit(failure.exit_status)
