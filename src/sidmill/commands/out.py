"""What `--out` means to a command that trains: where the checkpoints go, and which worker saves the result."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Protocol, TypeVar

from sidmill.errors import InputError
from sidmill.params.run import RunParams

if TYPE_CHECKING:
    from sidmill.engine.tracker import Tracker


class Saved(Protocol):
    def save(self, path: Path, /) -> object: ...


T = TypeVar("T", bound=Saved)


def train_into(out: Path | None, params: RunParams, train: Callable[[Path, Sequence["Tracker"]], T]) -> T:
    """Call `train` with a folder for its checkpoints and with its trackers, and save what it returns in `out`.

    `out` is written whole, so the checkpoints lie beside it, in `<out>.work`, where the same call resumes from them.
    """
    from sidmill.tracking.tensorboard import TensorBoardTracker

    if out is None:
        if params.runtime.launcher == "torchrun":
            raise InputError("Under torchrun, give fit an `out` folder that all the workers can reach.")
        with TemporaryDirectory(prefix="sidmill-") as scratch:
            return train(Path(scratch), ())
    work = out.resolve().with_name(out.resolve().name + ".work")
    trained = train(work, [TensorBoardTracker(work / "tensorboard")] if params.tracking.tensorboard else [])
    if is_main_process():
        trained.save(out)
    return trained


def is_main_process() -> bool:
    """Under torchrun every worker runs the whole command, and only rank 0 writes and prints."""
    return "TORCHELASTIC_RUN_ID" not in os.environ or os.environ["RANK"] == "0"
