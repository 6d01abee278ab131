"""One MLflow run per sidmill run, however often it is resumed and whenever the server is down."""

import logging
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from sidmill.engine import checkpoint
from sidmill.engine.run import Description, Record, Run, Undescribed, is_live, pictures_in
from sidmill.engine.tracker import Outcome, Tracker
from sidmill.tracking.store import AccessError, Point, Store, TrackingError, tolerating_outage

log = logging.getLogger("sidmill")

_UNSENT = "mlflow-unsent"  # an empty file in a run's folder, for as long as MLflow may be behind it
_STATUS = {"finished": "FINISHED", "interrupted": "KILLED", "failed": "FAILED"}
_SECONDS_BETWEEN_SENDS = 5
_SECONDS_BETWEEN_RETRIES = 300


class MlflowTracker(Tracker):
    """Sends params, identity (as tags), curves and pictures to `store`, along with any more `tags`.

    MLflow cannot take a step back, so only what is already in a checkpoint is sent. If it turns the user away at the
    start, the run does not begin. No other failure of it stops training.
    """

    def __init__(self, store: Store, tags: Mapping[str, Any] | None = None) -> None:
        self.store, self.tags = store, dict(tags or {})

    def start(self, run: Run, history: Sequence[Record]) -> None:
        self.folder = run.folder
        self.points, self.pictures = _points(history), pictures_in(run.folder)  # not sent yet
        self.run_id: str | None = None  # None until MLflow's own view of the run has been read
        self.warned = False
        (self.folder / _UNSENT).touch()
        self.next_send, self.started = 0.0, False
        self.commit()
        self.started = True

    def log(self, record: Record) -> None:
        self.points += _points([record], time.time())

    def picture(self, name: str, step: int, path: Path) -> None:
        self.pictures.append((name, step, path))

    def commit(self) -> None:
        self.safe_step = max([point.step for point in self.points[-1:]] + [step for _, step, _ in self.pictures] + [0])
        if time.monotonic() >= self.next_send:
            self._send("RUNNING")

    def finish(self, outcome: Outcome) -> None:
        if self._send(_STATUS[outcome]):
            (self.folder / _UNSENT).unlink(missing_ok=True)
            with tolerating_outage("Earlier runs will be sent later."):
                send_unsent(self.store, self.folder.parent)

    def _send(self, status: str) -> bool:
        try:
            if self.run_id is None:
                run_id = _introduce(self.store, self.folder, self.tags)
                self.logged = self.store.logged_steps(run_id)  # may be ahead of us, if a checkpoint was damaged
                self.pictures = _missing_pictures(self.store, run_id, self.pictures)
                self.run_id = run_id
            self.store.append(
                self.run_id, [point for point in self.points if point.step <= self.safe_step], self.logged
            )
            self.points = [point for point in self.points if point.step > self.safe_step]
            _upload(self.store, self.run_id, [picture for picture in self.pictures if picture[1] <= self.safe_step])
            self.pictures = [picture for picture in self.pictures if picture[1] > self.safe_step]
            _set_status(self.store, self.run_id, status)
        except (TrackingError, AccessError) as error:
            if isinstance(error, AccessError) and not self.started:
                raise
            if not self.warned:
                log.warning("%s The metrics are kept with the run, and will be sent later.", error)
            self.run_id, self.warned = None, True  # a request that timed out may still have arrived
            self.next_send = time.monotonic() + _SECONDS_BETWEEN_RETRIES
            return False
        self.next_send = time.monotonic() + _SECONDS_BETWEEN_SENDS
        return True


def unsent_runs(work: Path) -> list[str]:
    """The fingerprints of the runs under `work` that MLflow may not have in full. Protect them from `prune`."""
    return sorted(path.parent.name for path in work.glob(f"[!.]*/{_UNSENT}"))


def send_unsent(store: Store, work: Path) -> list[str]:
    """Bring MLflow up to date with the runs that it missed or that were killed, and return their fingerprints."""
    folders = [work / fingerprint for fingerprint in unsent_runs(work) if not is_live(work / fingerprint)]
    sent = []
    for folder in folders:
        with suppress(Undescribed):
            send_run(store, folder)
            sent.append(folder.name)
    return sent


def send_run(store: Store, folder: Path) -> str:
    """Send a run that is not training, from its folder alone. Returns the id of its MLflow run."""
    run_id = _introduce(store, folder, {})
    saved = checkpoint.scan(folder / "checkpoints")[0]
    if saved:
        history = [Record(*row) for row in saved[-1].progress()["history"]]
        pictures = [picture for picture in pictures_in(folder) if picture[1] <= saved[-1].step]
        store.append(run_id, _points(history), store.logged_steps(run_id))
        _upload(store, run_id, _missing_pictures(store, run_id, pictures))
    _set_status(store, run_id, "FINISHED" if saved and saved[-1].final else "KILLED")
    (folder / _UNSENT).unlink(missing_ok=True)
    return run_id


def _introduce(store: Store, folder: Path, tags: Mapping[str, Any]) -> str:
    description = Description.read(folder)
    run_id = store.ensure_run(folder.name, description.name)
    store.log_params(run_id, description.params)
    store.set_tags(run_id, {"sidmill.recipe": description.recipe, "identity": description.identity, **tags})
    return run_id


def _points(records: Iterable[Record], when: float | None = None) -> list[Point]:
    return [Point(name, record.step, value, when) for record in records for name, value in record.metrics.items()]


Picture = tuple[str, int, Path]


def _missing_pictures(store: Store, run_id: str, pictures: list[Picture]) -> list[Picture]:
    with store.open() as client:
        folders = {f"pictures/{name}" for name, _, _ in pictures}
        sizes = {file.path: file.file_size for folder in folders for file in client.list_artifacts(run_id, folder)}
        # By size, because a kill can cut a copy short.
        return [
            (n, step, path)
            for n, step, path in pictures
            if sizes.get(f"pictures/{n}/{path.name}") != path.stat().st_size
        ]


def _upload(store: Store, run_id: str, pictures: list[Picture]) -> None:
    for name, _, path in pictures:
        store.log_artifact(run_id, path, f"pictures/{name}")


def _set_status(store: Store, run_id: str, status: str) -> None:
    with store.open() as client:
        (client.update_run if status == "RUNNING" else client.set_terminated)(run_id, status)
