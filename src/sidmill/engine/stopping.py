"""Requests to stop. A signal only sets a flag, which the loop reads between steps."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from sidmill.errors import SidmillError

GRACE_SECONDS = 120  # how long a process that was asked to stop may take to save


class Interrupted(SidmillError):
    """Training saved its state and stopped, because it was asked to."""


@contextmanager
def on_stop_signal(callback: Callable[[], object]) -> Iterator[None]:
    """Call `callback` on SIGTERM or Ctrl-C instead of dying. A second Ctrl-C does not wait."""
    if threading.current_thread() is not threading.main_thread():  # only the main thread may handle signals
        yield
        return

    def handle(number: int, _frame: object) -> None:
        if number == signal.SIGINT:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        callback()

    numbers = [n for n in (signal.SIGTERM, signal.SIGINT) if signal.getsignal(n) not in (signal.SIG_IGN, None)]
    before = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def stop_with_parent(parent: int | None = None, number: int = signal.SIGTERM) -> None:
    """Send this process the signal `number` once `parent`, by default its present parent, has died."""
    parent = os.getppid() if parent is None else parent

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os.kill(os.getpid(), number)

    threading.Thread(target=watch, daemon=True).start()
