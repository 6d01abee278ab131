"""DVC: reading its graph, running one of its stages, and handing it a folder. It appears nowhere else."""

import logging
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import copy_context
from pathlib import Path
from typing import IO, Any

import psutil

from sidmill.engine.stopping import GRACE_SECONDS
from sidmill.errors import InputError, SidmillError
from sidmill.project.guards import FAILURES, FORMAT_VERSION, OUTCOME, STAGE_LOG
from sidmill.project.layout import PARAMS
from sidmill.storage import atomic, read_json

os.environ.setdefault("DVC_NO_ANALYTICS", "1")


@contextmanager
def _repo() -> Iterator[Any]:
    from dvc.exceptions import DvcException, ReproductionError
    from dvc.lock import LockError
    from dvc.repo import Repo
    from dvc.stage.exceptions import StageCmdFailedError

    logging.getLogger("dvc").setLevel(logging.ERROR)  # it has advice after each stage, which the flows give once
    logging.getLogger("dvc.stage").setLevel(logging.INFO)
    try:
        with Repo() as repo:
            repo.scm_context.quiet = True
            yield repo
    except DvcException as error:
        cause = error.__cause__ if isinstance(error, ReproductionError) and error.__cause__ else error
        passing = isinstance(cause, LockError | StageCmdFailedError | OSError) and not isinstance(
            cause, FileNotFoundError
        )
        raise (SidmillError if passing else InputError)(f"DVC: {' '.join(str(cause).split())}") from None


def stages(file: Path) -> dict[str, list[str]]:
    """What `dvc repro FILE` would run, each with the stages that it waits for, and after them."""
    import networkx

    with _repo() as repo:
        graph = repo.index.graph  # an edge leads from a stage to one that it needs
        declared = list(repo.stage.collect(str(file)))
        ordered = [stage for last in declared for stage in networkx.dfs_postorder_nodes(graph, last)]
        return {stage.addressing: sorted(each.addressing for each in graph[stage]) for stage in ordered}


def reproduce(stage: str, say: Callable[[str], object]) -> bool:
    """Bring one stage up to date, and return whether it had to run. If it fails, the error is the stage's own."""
    os.environ["SIDMILL_PYTHON"] = sys.executable
    OUTCOME.unlink(missing_ok=True)
    try:
        with _repo() as repo, _relayed(say), _stopping_children():
            repo.reproduce([stage], single_item=True)
    except SidmillError:
        outcome = read_json(OUTCOME, FORMAT_VERSION) if OUTCOME.exists() else {"state": None}
        if outcome["state"] == "running":
            raise SidmillError(f"Stage {stage} was killed, perhaps for lack of memory.") from None
        if outcome["state"] in FAILURES:
            raise FAILURES[outcome["state"]](f"Stage {stage} failed: {outcome['message']}") from None
        raise
    return OUTCOME.exists()


@contextmanager
def _relayed(say: Callable[[str], object]) -> Iterator[None]:
    """Pass on each line that a stage logs while the block runs."""
    ended = threading.Event()

    def relay(lines: IO[str]) -> None:
        while True:
            last = ended.wait(1)
            for line in lines.readlines():
                say(line.rstrip("\n"))
            if last:
                return

    with STAGE_LOG.open("w+", encoding="utf-8", errors="replace") as lines:
        thread = threading.Thread(target=copy_context().run, args=(relay, lines))
        thread.start()
        try:
            yield
        finally:
            ended.set()
            thread.join()
            STAGE_LOG.unlink(missing_ok=True)


@contextmanager
def _stopping_children() -> Iterator[None]:
    """If the block is interrupted, DVC leaves its stage running. Ask it to save and end, and wait for that."""
    before = set(psutil.Process().children())
    try:
        yield
    finally:
        started = [child for child in psutil.Process().children() if child not in before]
        for child in started:
            with suppress(psutil.NoSuchProcess):
                child.terminate()
        psutil.wait_procs(started, GRACE_SECONDS)


def add(folder: Path) -> None:
    """`dvc add`, without touching the folder's own files."""
    with _repo() as repo:
        repo.add(str(folder), relink=False)


def set_param(section: str, key: str, value: Any) -> None:
    """Change one value in params.yaml, and keep its comments."""
    from dvc.utils.serialize import dumps_yaml, parse_yaml_for_update

    values = parse_yaml_for_update(PARAMS.read_text(encoding="utf-8"), PARAMS)
    if (values.get(section) or {}).get(key) != value:
        values[section] = values.get(section) or {}
        values[section][key] = value
        with atomic(PARAMS.resolve()) as draft:
            draft.write_text(dumps_yaml(values), encoding="utf-8")
