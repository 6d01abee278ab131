"""A run: its name, its folder `<work>/<fingerprint>/`, its lock, and the result that can be read from it."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from sidmill.engine.checkpoint import Checkpoint, initial_weights_path, remove
from sidmill.engine.initial_weights import sources
from sidmill.engine.retention import Watch, ranked, retained
from sidmill.errors import SidmillError
from sidmill.params.run import CheckpointParams, RunParams
from sidmill.storage import check_format, file_hash, fingerprint, write_json

FORMAT_VERSION = 1
DESCRIPTION = "run.json"


class Undescribed(SidmillError):
    """A run's run.json is missing or unreadable. Its next attempt writes it again."""


class Busy(SidmillError):
    """Another process holds the run."""


@dataclass(frozen=True)
class Record:
    """One row of a run's history: "train/<loss>" and "train/lr", or "eval/<metric>". Only finite values are kept."""

    step: int
    epoch: int
    metrics: Mapping[str, float]


@dataclass(frozen=True)
class Result:
    """A finished run. Each checkpoint has `step`, `epoch`, `metrics`, `weights()` and `weights_path`."""

    fingerprint: str
    folder: Path
    last: Checkpoint
    best: Mapping[str, Checkpoint]  # by name; a watch whose metric was never finite is left out
    history: list[Record]
    stopped_early: bool


@dataclass(frozen=True)
class Run:
    """One recipe with one set of params on one set of data, however many attempts it takes."""

    folder: Path
    recipe: str
    params: RunParams
    identity: Mapping[str, Any]

    @classmethod
    def of(cls, build: Callable[..., Any], params: RunParams, work: Path, identity: Mapping[str, Any]) -> "Run":
        while isinstance(build, partial):
            build = build.func
        recipe = getattr(build, "__name__", type(build).__name__)
        for param, _, init in sources(params.train):
            identity = {**identity, param.removeprefix("train."): file_hash(initial_weights_path(init, param))}
        name = fingerprint([FORMAT_VERSION, recipe, params.decisive(), identity])
        return cls(work.resolve() / name, recipe, params, identity)

    @property
    def fingerprint(self) -> str:
        return self.folder.name

    @property
    def name(self) -> str:
        """For people: the recipe, the first params that differ from its defaults, and the fingerprint's start."""
        if self.params.tracking.run_name:
            return self.params.tracking.run_name
        usual = flatten(type(self.params).model_construct().model_dump(mode="json", warnings=False))
        chosen = {key: value for key, value in flatten(self.params.decisive()).items() if value != usual.get(key)}
        keys = sorted((key for key in chosen if key.count(".") < 2), key=lambda key: key.startswith("train."))
        words = [f"{key.rpartition('.')[2]}={chosen[key]}".replace(" ", "") for key in keys]
        return " ".join([self.recipe, *[word for word in words if len(word) <= 32][:4], self.fingerprint[:6]])

    @property
    def checkpoints(self) -> Path:
        return self.folder / "checkpoints"

    @property
    def stop_request(self) -> Path:
        """A file by which the launcher asks workers to stop, wherever they are."""
        return self.folder / "stop"

    def picture(self, name: str, step: int) -> Path:
        return self.folder / "pictures" / name / f"{step:09d}.png"

    def describe(self, watch: Mapping[str, Watch]) -> None:
        """Write down what `prune` and a later reader need to know without the recipe's code."""
        description = {
            "format_version": FORMAT_VERSION,
            "recipe": self.recipe,
            "name": self.name,
            "params": self.params.decisive(),
            "identity": json.loads(json.dumps(self.identity, default=str)),
            "watch": {name: asdict(each) for name, each in watch.items()},
            "checkpoint": self.params.checkpoint.model_dump(),
        }
        write_json(self.folder / DESCRIPTION, description)

    def apply_retention(self, checkpoints: list[Checkpoint], watch: Mapping[str, Watch]) -> list[Checkpoint]:
        """Delete the checkpoints that the rule does not keep, and return the others."""
        policy = self.params.checkpoint
        keep = retained(checkpoints, watch.values(), policy.keep_newest, policy.keep_best)
        for each in checkpoints:
            if each.step not in keep:
                remove(each.folder)
        return [each for each in checkpoints if each.step in keep]

    def result(self, checkpoints: list[Checkpoint]) -> Result:
        """The result, given the intact checkpoints of the finished run."""
        last, watch = checkpoints[-1], Description.read(self.folder).watch
        best = {name: order[0] for name, each in watch.items() if (order := ranked(checkpoints, each))}
        progress = last.progress()
        history = [Record(*row) for row in progress["history"]]
        return Result(self.fingerprint, self.folder, last, best, history, progress["stopped_early"])


@dataclass(frozen=True)
class Description:
    """What `Run.describe` wrote."""

    recipe: str
    name: str
    params: Mapping[str, Any]
    identity: Mapping[str, Any]
    watch: Mapping[str, Watch]
    checkpoint: CheckpointParams

    @classmethod
    def read(cls, folder: Path) -> "Description":
        path = folder / DESCRIPTION
        try:
            stored = json.loads(path.read_bytes())
        except (FileNotFoundError, ValueError):
            raise Undescribed(f"{path} is missing or unreadable. Run the training command again.") from None
        check_format(stored.get("format_version"), FORMAT_VERSION, path)
        watch = {name: Watch(**each) for name, each in stored["watch"].items()}
        policy = CheckpointParams.parse(stored["checkpoint"], str(path))
        return cls(stored["recipe"], stored["name"], stored["params"], stored["identity"], watch, policy)


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested params under dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
    return flat


def pictures_in(folder: Path) -> list[tuple[str, int, Path]]:
    """The name, step and file of each of a run's pictures, in order of step."""
    root = folder / "pictures"
    found = [(path.parent.relative_to(root).as_posix(), int(path.stem), path) for path in root.rglob("[0-9]*.png")]
    return sorted(found, key=lambda picture: (picture[1], picture[0]))


@contextmanager
def lock_run(folder: Path, role: str, timeout: float) -> Iterator[None]:
    """Hold one of a run's two locks. The system frees it if the process dies.

    The "owner" is the process that called `train`, and the "writer" is rank 0, which may outlive a killed owner for as
    long as it takes to save. The lock files lie outside the folder so that `prune` can hold them while deleting it.
    """
    path = folder.parent / ".locks" / f"{folder.name}.{role}"
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(path).acquire(timeout=timeout)
    except Timeout:
        raise Busy(f"{folder}: another process is training this run. Wait for it to end, or stop it.") from None
    with held:
        yield


def is_live(folder: Path) -> bool:
    try:
        with lock_run(folder, "owner", 0), lock_run(folder, "writer", 0):
            return False
    except Busy:
        return True
