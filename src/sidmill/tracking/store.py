"""An MLflow store, in which a run is found by its fingerprint. Doing anything here twice is the same as once."""

import getpass
import logging
import os
import re
import sqlite3
import subprocess
import sys
import time
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock

from sidmill.engine.run import flatten
from sidmill.errors import InputError, SidmillError
from sidmill.tracking import database

if TYPE_CHECKING:
    from mlflow import MlflowClient

log = logging.getLogger("sidmill")

FINGERPRINT = "sidmill.fingerprint"

# Defaults that the user's own environment overrides.
ENVIRONMENT = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "DO_NOT_TRACK": "1",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "10",  # as it comes, MLflow waits four minutes for a server that is down
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    "MLFLOW_LOGGING_LEVEL": "WARNING",
    "MLFLOW_DISABLE_AGENT_HINT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_RECORD_ENV_VARS_IN_MODEL_LOGGING": "false",
    "MLFLOW_UV_AUTO_DETECT": "false",
}


class TrackingError(SidmillError):
    """MLflow could not be reached, or refused."""


@dataclass(frozen=True)
class Point:
    name: str
    step: int
    value: float
    time: float | None = None  # now, if it is not known


class Store:
    """The server at MLFLOW_TRACKING_URI, or else SQLite in `project`. Nothing is opened before it is first needed."""

    def __init__(self, project: Path, experiment: str = "sidmill") -> None:
        self.project, self.experiment = project.resolve(), experiment
        self.model = experiment  # the name under which its models are registered
        self.local_uri = database.database_uri(self.project / database.DATABASE)
        self.uri = os.environ.get("MLFLOW_TRACKING_URI") or self.local_uri

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_client"}

    @contextmanager
    def open(self) -> Iterator["MlflowClient"]:
        """MLflow's client, with its failures turned into one-line `TrackingError`s."""
        if find_spec("mlflow") is None:
            raise InputError('MLflow is not installed. Run `pip install "sidmill[pipeline]"`.')
        for name, value in ENVIRONMENT.items():
            os.environ.setdefault(name, value)
        from mlflow.exceptions import MlflowException
        from sqlalchemy.exc import SQLAlchemyError

        logging.getLogger("mlflow.store.db.utils").setLevel(logging.CRITICAL)  # it logs a traceback, then raises
        try:
            yield self._client
        except (MlflowException, SQLAlchemyError, sqlite3.Error, OSError) as error:
            causes = " ".join(str(error).split())
            known = re.search(r"Connection refused|timed out|Failed to resolve|database or disk is full", causes)
            message = f"MLflow at {self.uri}: {known[0] if known else causes[:300].rstrip('.')}."
            raise TrackingError(re.sub(r"://[^/@\s]+@", "://", message)) from None  # without any password

    @cached_property
    def _client(self) -> "MlflowClient":
        from mlflow import MlflowClient

        if self.uri == self.local_uri:
            with self.lock():
                if not (self.project / database.DATABASE).exists():
                    database.create(self.project)
                database.repair_paths(self.project)
        return MlflowClient(self.uri, os.environ.get("MLFLOW_REGISTRY_URI") or self.uri)

    def lock(self) -> FileLock:
        """Keeps this project's processes from creating the same thing twice."""
        folder = self.project / database.ARTIFACTS
        folder.mkdir(parents=True, exist_ok=True)
        return FileLock(folder / ".lock")

    def experiment_id(self) -> str:
        with self.open() as client, self.lock():
            found = client.get_experiment_by_name(self.experiment)
            if found is None:
                local = database.artifact_location(self.project, self.experiment)
                tags = {"mlflow.experimentKind": "custom_model_development"}  # opens the UI on runs, not on traces
                return client.create_experiment(self.experiment, local if self.uri == self.local_uri else None, tags)
        if found.lifecycle_stage != "active":
            raise TrackingError(f'MLflow experiment "{self.experiment}" is deleted. Restore it, or name another.')
        return found.experiment_id

    def find_run(self, fingerprint: str) -> str | None:
        """The id of the MLflow run that has this fingerprint."""
        return self._search(self.experiment_id(), fingerprint)

    def ensure_run(self, fingerprint: str, name: str | None = None) -> str:
        """As `find_run`, but makes the run if there is none, as when DVC has restored outputs without training."""
        experiment = self.experiment_id()
        with self.open() as client, self.lock():
            if found := self._search(experiment, fingerprint):
                return found
            tags = {FINGERPRINT: fingerprint, "mlflow.source.name": "sidmill", **_origin(self.project)}
            run_id = client.create_run(experiment, tags=tags, run_name=name or fingerprint).info.run_id
            client.set_terminated(run_id)  # only a tracker that is following the run marks it as running
            return run_id

    def _search(self, experiment: str, fingerprint: str) -> str | None:
        with self.open() as client:
            runs = client.search_runs([experiment], f"tags.`{FINGERPRINT}` = '{fingerprint}'", order_by=["start_time"])
        return runs[0].info.run_id if runs else None

    def log_params(self, run_id: str, params: Mapping[str, Any]) -> None:
        """Log nested params under dotted keys. MLflow cannot change one, so a new value becomes the tag `now.<key>`."""
        with self.open() as client:
            from mlflow.entities import Param

            known = client.get_run(run_id).data
            texts = {_key(key): str(value)[:6000] for key, value in flatten(params).items()}
            client.log_batch(run_id, params=[Param(k, text) for k, text in texts.items() if k not in known.params])
        changed = [k for k, text in texts.items() if known.tags.get(f"now.{k}", known.params.get(k, text)) != text]
        self.set_tags(run_id, {f"now.{key}": texts[key] for key in changed})

    def set_tags(self, run_id: str, tags: Mapping[str, Any]) -> None:
        """Tag a run, for instance with the hashes of its data. Nested keys are joined by dots."""
        with self.open() as client:
            from mlflow.entities import RunTag

            client.log_batch(run_id, tags=[RunTag(_key(k), str(value)[:5000]) for k, value in flatten(tags).items()])

    def log_metrics(self, run_id: str, metrics: Mapping[str, Any]) -> None:
        """Log the numbers among nested final figures. One that has changed since the last call gets the next step."""
        numbers = {_key(name): float(value) for name, value in flatten(metrics).items() if type(value) in (int, float)}
        with self.open() as client:
            latest = client.get_run(run_id).data.metrics
            fresh = {name: value for name, value in numbers.items() if repr(latest.get(name)) != repr(value)}
            steps = {name: len(client.get_metric_history(run_id, name)) for name in fresh if name in latest}
        self.append(run_id, [Point(name, steps.get(name, 0), value) for name, value in fresh.items()])

    def logged_steps(self, run_id: str) -> set[tuple[str, int]]:
        """Every name and step that the run has a value for."""
        with self.open() as client:
            names = client.get_run(run_id).data.metrics
            return {(name, metric.step) for name in names for metric in client.get_metric_history(run_id, name)}

    def append(self, run_id: str, points: Iterable[Point], logged: Container[tuple[str, int]] = ()) -> None:
        """Log the points that are not among the `logged` steps."""
        with self.open() as client:
            from mlflow.entities import Metric

            now = time.time()
            metrics = [Metric(_key(p.name), p.value, int(1000 * (p.time or now)), p.step) for p in points]
            client.log_batch(run_id, [metric for metric in metrics if (metric.key, metric.step) not in logged])

    def log_artifact(self, run_id: str, path: Path, folder: str | None = None) -> None:
        """Copy a file, or the content of a folder, into the run's artifacts or a `folder` of them."""
        with self.open() as client:
            (client.log_artifacts if path.is_dir() else client.log_artifact)(run_id, str(path), folder)

    def ui_command(self, port: int = 5000) -> tuple[list[str], dict[str, str]]:
        """The command and the whole environment that serve MLflow's UI for this store on loopback."""
        if self.uri.startswith(("http://", "https://")):
            raise InputError("MLFLOW_TRACKING_URI names a server, which has its own UI. Open that address.")
        with self.open():  # creates the database, or repairs its paths
            artifacts = (self.project / database.ARTIFACTS).as_uri()
        command = [sys.executable, "-m", "mlflow", "server", "--backend-store-uri", self.uri]
        command += ["--artifacts-destination", artifacts, "--host", "127.0.0.1", "--port", str(port), "--workers", "1"]
        return command, {**ENVIRONMENT, "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", **os.environ}


@contextmanager
def tolerating_outage(consequence: str) -> Iterator[None]:
    """Turn a `TrackingError` into a warning that ends with `consequence`."""
    try:
        yield
    except TrackingError as error:
        log.warning("%s %s", error, consequence)


def _key(name: str) -> str:
    return re.sub(r"[^\w\-. /]", "_", name.replace("@", "_at_"))[:250]


def _origin(project: Path) -> dict[str, str]:
    """Tags for who ran this, and from which commit."""

    def git(*arguments: str) -> str:
        return subprocess.run(["git", *arguments], cwd=project, capture_output=True, text=True, check=True).stdout

    tags = {}
    with suppress(OSError, KeyError):
        tags["mlflow.user"] = getpass.getuser()
    with suppress(OSError, subprocess.CalledProcessError):  # no git, or no commit yet
        tags["mlflow.source.git.commit"] = git("rev-parse", "HEAD").strip()
        tags["mlflow.source.git.dirty"] = str(bool(git("--no-optional-locks", "status", "--porcelain", "-uno"))).lower()
    return tags
