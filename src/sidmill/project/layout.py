"""Where a project keeps things, and the links by which DVC notices input files that lie elsewhere."""

import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sidmill.engine.tracker import Tracker
from sidmill.errors import InputError
from sidmill.params import Params, parse, read_file
from sidmill.params.run import RunParams
from sidmill.recipes.models import CLASSES
from sidmill.tracking.mlflow_tracker import MlflowTracker
from sidmill.tracking.store import Store
from sidmill.tracking.tensorboard import TensorBoardTracker

PARAMS = Path("params.yaml")
GRAPH = Path("dvc.yaml")
VENDOR = Path("vendor")
RAW = Path("data/raw")

# The outputs that dvc.yaml declares, besides the models and reports that every recipe has.
PREPARED = Path("data/prepared")
ASSIGNED = Path("data/assigned")
RELEASE = Path("data/release")
RECOMMEND = Path("data/recommend")
RECOMMENDER = Path("data/recommender")

RELEASES = Path("releases")
CHAMPION = RELEASES / "champion"


def home() -> Path:
    """The project itself, even from the copy of it in which DVC runs a queued experiment."""
    return Path(os.environ.get("DVC_ROOT") or ".").resolve()


def work() -> Path:
    return home() / "work"


def check_project() -> None:
    if not GRAPH.exists():
        raise InputError(f"{Path.cwd()} has no {GRAPH}. Run this in a project, or make one with `sidmill init DIR`.")


def read_params() -> Params:
    check_project()
    return parse(read_file(PARAMS), str(PARAMS))


def open_store(params: RunParams) -> Store:
    """On a shared server, the project's name takes the place of a default one, which other projects would have too."""
    store, project = Store(home(), params.tracking.experiment), read_params().tracking.project
    if store.shared and project and store.experiment in ("sidmill", *CLASSES):
        return Store(home(), project if store.experiment == "sidmill" else f"{project}-{store.experiment}")
    return store


def open_trackers(params: RunParams, tags: Mapping[str, Any]) -> list[Tracker]:
    boards = [TensorBoardTracker(work() / "tensorboard")] if params.tracking.tensorboard else []
    return [MlflowTracker(open_store(params), tags), *boards]


def link_files(folder: Path, targets: Mapping[str, Path]) -> None:
    """Fill `folder` with a link to each file of `targets`, under its name there.

    dvc.yaml cannot depend on a param that may be null, so prepare depends on these links. DVC does not follow a link to
    a folder, so each file in one gets its own.
    """
    shutil.rmtree(folder, ignore_errors=True)
    for name, target in targets.items():
        for file in filter(Path.is_file, [target, *target.rglob("*")]):
            link = folder / name / file.relative_to(target)
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(file.absolute())
