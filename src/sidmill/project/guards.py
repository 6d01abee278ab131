"""What keeps `dvc.lock` true: one run at a time, no stage that outlives DVC, and no inputs edited under a stage."""

import logging
import os
import signal
import sys
from collections import ChainMap
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import reduce
from pathlib import Path
from typing import Any, NoReturn

from filelock import FileLock, Timeout
from ruamel.yaml import YAML

from sidmill.engine.run import Busy
from sidmill.engine.stopping import GRACE_SECONDS, Interrupted, stop_with_parent
from sidmill.errors import InputError, SidmillError, explained
from sidmill.params import read_file
from sidmill.project.layout import PARAMS, home
from sidmill.storage import write_json

FORMAT_VERSION = 1
LOCKS = Path(".dvc/tmp")
OUTCOME = LOCKS / "sidmill-outcome.json"  # of the latest stage: "running", "done" or one of FAILURES
STAGE_LOG = LOCKS / "sidmill-stage.log"
FAILURES = {"bad input": InputError, "stopped": Interrupted, "failed": SidmillError}


@contextmanager
def _locked(name: str, patience: float, refusal: str) -> Iterator[None]:
    """The system frees the lock if its process dies. The holder may take it again."""
    LOCKS.mkdir(parents=True, exist_ok=True)
    lock = FileLock((LOCKS / f"sidmill-{name}.lock").resolve(), is_singleton=True)
    try:
        lock.acquire(timeout=patience)
    except Timeout:
        raise Busy(refusal) from None
    try:
        yield
    finally:
        lock.release()


@contextmanager
def exclusive() -> Iterator[None]:
    """Be the only flow or rollback in this project."""
    with _locked("flow", 0, f"{Path.cwd()}: another run is at work here. Wait for it to end, or stop it."):
        yield


def child_command(module: str, *arguments: str) -> list[str]:
    """The command for `python -m module arguments`, which gets SIGTERM once this process has died."""
    code = (
        f"import runpy, sidmill.engine.stopping as stopping; stopping.stop_with_parent({os.getpid()}); "
        f"runpy.run_module({module!r}, run_name='__main__', alter_sys=True)"
    )
    return [sys.executable, "-c", code, *arguments]


@contextmanager
def supervised(stage: str) -> Iterator[None]:
    """Wait for any earlier attempt that is still saving, stop when DVC dies, and leave the log and outcome in files."""

    def stop(*_: object) -> NoReturn:
        raise Interrupted(f"Stage {stage} was stopped. Run the same command again to go on.")

    def note(state: str, message: str = "") -> None:
        write_json(
            home() / OUTCOME, {"format_version": FORMAT_VERSION, "stage": stage, "state": state, "message": message}
        )

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, stop)
    stop_with_parent()
    with _locked(stage, GRACE_SECONDS, f"Stage {stage} is running already. Wait for it to end, or stop it."):
        note("running")
        if STAGE_LOG.exists():  # a flow is reading it
            logging.getLogger("sidmill").addHandler(logging.FileHandler(STAGE_LOG, encoding="utf-8"))
        try:
            yield
        except Exception as error:
            failure = explained(error)
            state = next((name for name, kind in FAILURES.items() if isinstance(failure, kind)), "failed")
            note(state, str(failure) if failure else repr(error))
            raise
        note("done")


@contextmanager
def unedited(stage: str, values: Mapping[str, Any], graphs: list[Path], params: Path) -> Iterator[None]:
    """Fail if the stage's params or dependencies change meanwhile: DVC records them as they are when the stage ends."""
    declared = ChainMap(*(YAML(typ="safe").load(graph)["stages"] for graph in graphs)).get(stage, {})
    declared = declared.get("do", declared)
    before = _state(declared, values, params)
    yield
    after = _state(declared, read_file(params), params)
    if edited := [name for name in before if before[name] != after[name]]:
        raise InputError(
            f"{edited[0]} changed while stage {stage} ran, so its result is not recorded. Run it again. "
            "What was trained stays in work/."
        )


def _state(declared: Mapping[str, Any], values: Mapping[str, Any], file: Path) -> dict[str, Any]:
    state: dict[str, Any] = {}
    for entry in declared.get("params", ()):
        # An entry is a key of the project's params.yaml, or another file with its keys: all of them, if it names none.
        keys = entry.get(file.as_posix(), ()) if isinstance(entry, Mapping) else [entry] if file == PARAMS else ()
        if keys is None:
            state[str(file)] = values
        state |= {f'{file}: "{key}"': reduce(_inside, key.split("."), values) for key in keys or ()}
    return state | {path: _stamps(Path(path)) for path in declared.get("deps", ())}


def _inside(section: Any, key: str) -> Any:
    return section.get(key) if isinstance(section, Mapping) else None


def _stamps(path: Path) -> dict[Path, tuple[int, int]]:
    files = [each for each in (path, *path.rglob("*")) if each.is_file() and "__pycache__" not in each.parts]
    return {file: (file.stat().st_size, file.stat().st_mtime_ns) for file in files}
