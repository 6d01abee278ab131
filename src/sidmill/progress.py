"""How far long work has come, and the time left: a bar on a terminal, and otherwise a line in the log now and then."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm import tqdm

log = logging.getLogger("sidmill")

SECONDS_BETWEEN_LINES = 10, 600  # the least and the most; between them, a line falls due at each tenth of the work


class Pace:
    """When the next line is due, and the time left. Work that was `done` before the start does not count as speed."""

    def __init__(self, total: int, done: int = 0) -> None:
        self.total, self.first, self.logged = total, done, done
        self.started_at = self.logged_at = time.monotonic()

    def line_is_due(self, done: int) -> bool:
        """If it is, the caller must log it."""
        least, most = SECONDS_BETWEEN_LINES
        wait = least if 10 * done // self.total > 10 * self.logged // self.total else most
        if due := time.monotonic() - self.logged_at >= wait:
            self.logged, self.logged_at = done, time.monotonic()
        return due

    def left(self, done: int) -> str:
        seconds = (time.monotonic() - self.started_at) * (self.total - done) / max(done - self.first, 1)
        return f"{tqdm.format_interval(seconds)} left"


@contextmanager
def progress(name: str, total: int, unit: str, bar: bool = True, done: int = 0) -> Iterator[Callable[[int], object]]:
    """Yield the function to call with the size of each finished part. Short work shows nothing."""
    if bar and sys.stderr.isatty():
        with tqdm(total=total, initial=done, desc=name, unit=unit, unit_scale=total > 9999, delay=1) as shown:
            yield shown.update
        return
    pace = Pace(total, done)

    def advance(count: int) -> None:
        nonlocal done
        done += count
        if done < total and pace.line_is_due(done):
            log.info(f"{name}: {done:,} of {total:,} {unit}s, {pace.left(done)}")

    yield advance
