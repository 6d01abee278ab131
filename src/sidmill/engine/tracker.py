"""The interface through which the engine reports a run, such as to TensorBoard or MLflow."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from sidmill.engine.run import Record, Run
from sidmill.engine.stopping import Interrupted

Outcome = Literal["finished", "interrupted", "failed"]


class Tracker:
    """Follows one attempt at a run, on rank 0. With several workers it is pickled before `start`.

    The run's folder is the source of truth, and a tracker is a copy of it that may have fallen behind or run ahead.
    """

    def start(self, run: Run, history: Sequence[Record]) -> None:
        """Synchronise with `history` and the run's pictures, which are complete up to the resumed step."""

    def log(self, record: Record) -> None:
        """A new record. A crash before the next `commit` takes it back."""

    def picture(self, name: str, step: int, path: Path) -> None:
        """A new PNG file. A crash before the next `commit` takes it back."""

    def commit(self) -> None:
        """All that was logged is now in a checkpoint."""

    def finish(self, outcome: Outcome) -> None:
        """This attempt is over."""


@contextmanager
def running_trackers(trackers: Sequence[Tracker], run: Run, history: Sequence[Record]) -> Iterator[None]:
    """Start the trackers, and tell them how the attempt ends."""
    outcome: Outcome = "failed"
    started = []
    try:
        for tracker in trackers:
            tracker.start(run, history)
            started.append(tracker)
        yield
        outcome = "finished"
    except (Interrupted, KeyboardInterrupt):
        outcome = "interrupted"
        raise
    finally:
        for tracker in started:
            tracker.finish(outcome)
