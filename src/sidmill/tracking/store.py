"""An MLflow store, in which a run is found by its fingerprint. Doing anything here twice is the same as once."""

import getpass
import json
import logging
import os
import re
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
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "3",  # with waits of 0, 2 and 4 s, or as long as a 429 asks
    "MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR": "1",
    "MLFLOW_LOGGING_LEVEL": "WARNING",
    "MLFLOW_DISABLE_AGENT_HINT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_RECORD_ENV_VARS_IN_MODEL_LOGGING": "false",
    "MLFLOW_UV_AUTO_DETECT": "false",
}
TRANSFER_SECONDS = 600  # of silence. The server answers an upload only once it has passed the file on to its store.

# Patterns in an error, with what to tell the user. MLflow keeps the HTTP status of some errors in their text alone.
_REFUSALS = {
    "Invalid Host header": "the server does not accept this host name (403). Add it to the server's --allowed-hosts.",
    r"UNAUTHENTICATED|UNAUTHORIZED|Unauthorized|\b401 Client Error": (
        "the login is missing or wrong (401). Set MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD, "
        "or MLFLOW_TRACKING_TOKEN."
    ),
    "AccessDenied|InvalidAccessKeyId|SignatureDoesNotMatch|ExpiredToken|Unable to locate credentials": (
        "its artifact store refused this machine's keys. Check the AWS_* variables or profile."
    ),
    r"PERMISSION_DENIED|Forbidden|\b403 Client Error": (
        'this user lacks a permission for "{name}" (403). The server\'s admin gives it with `make grant TO=user`.'
    ),
    "password authentication failed|Access denied for user": "the database refused the login in MLFLOW_TRACKING_URI.",
    "not in a valid JSON format": "the answer may be a proxy's login page. Check the address and the login.",
}


class TrackingError(SidmillError):
    """MLflow could not be reached, or failed. It may work later."""


class AccessError(InputError):
    """MLflow, or what stands in front of it, turned this user away. That is no outage: waiting cannot help."""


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
        # The name of its registered model. An experiment may be a path, as on Databricks, but a model may not.
        self.model = re.sub(r"[^\w.-]+", "-", experiment).strip("-") if re.search("[/:]", experiment) else experiment
        self.local_uri = database.database_uri(self.project / database.DATABASE)
        self.uri = os.environ.get("MLFLOW_TRACKING_URI") or self.local_uri

    @property
    def shared(self) -> bool:
        return self.uri != self.local_uri

    def with_model(self, name: str) -> "Store":
        """The same store and experiment, for another registered model."""
        other = Store(self.project, self.experiment)
        other.model = name
        return other

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_client"}

    @contextmanager
    def open(self) -> Iterator["MlflowClient"]:
        """MLflow's client, with its failures turned into one-line `AccessError`s and `TrackingError`s."""
        if find_spec("mlflow") is None:
            raise InputError('MLflow is not installed. Run `pip install "sidmill[pipeline]"`.')
        for name, value in ENVIRONMENT.items():
            os.environ.setdefault(name, value)
        import mlflow  # noqa: F401  # it sets up its loggers

        logging.getLogger("mlflow.store.db.utils").setLevel(logging.CRITICAL)  # it logs a traceback, then raises
        try:
            yield self._client
        except SidmillError:
            raise
        except Exception as error:  # each database and artifact store has errors of its own, even a missing package
            raise self._explained(error) from None

    def _explained(self, error: Exception) -> SidmillError:
        causes = " ".join(str(error).split())
        coded = f"{getattr(error, 'error_code', '')} {causes}"
        refusal = next((advice for pattern, advice in _REFUSALS.items() if re.search(pattern, coded)), None)
        known = re.search(r"Connection refused|timed out|Failed to resolve|database or disk is full", causes)
        why = refusal.format(name=self.model) if refusal else f"{known[0] if known else causes[:300].rstrip('.')}."
        message = re.sub(r"://[^/@\s]+@", "://", f"MLflow at {self.uri}: {why}")  # without any password
        return AccessError(message) if refusal else TrackingError(message)

    @cached_property
    def _client(self) -> "MlflowClient":
        from mlflow import MlflowClient

        if not self.shared:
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
                return client.create_experiment(self.experiment, None if self.shared else local, tags)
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
            texts = {metric_key(key): str(value)[:6000] for key, value in flatten(params).items()}
            client.log_batch(run_id, params=[Param(k, text) for k, text in texts.items() if k not in known.params])
        changed = [k for k, text in texts.items() if known.tags.get(f"now.{k}", known.params.get(k, text)) != text]
        self.set_tags(run_id, {f"now.{key}": texts[key] for key in changed})

    def set_tags(self, run_id: str, tags: Mapping[str, Any]) -> None:
        """Tag a run, for instance with the hashes of its data. Nested keys are joined by dots."""
        with self.open() as client:
            from mlflow.entities import RunTag

            client.log_batch(
                run_id, tags=[RunTag(metric_key(k), str(value)[:5000]) for k, value in flatten(tags).items()]
            )

    def log_metrics(self, run_id: str, metrics: Mapping[str, Any]) -> None:
        """Log the numbers among nested final figures. One that has changed since the last call gets the next step."""
        numbers = {
            metric_key(name): float(value) for name, value in flatten(metrics).items() if type(value) in (int, float)
        }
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
            metrics = [Metric(metric_key(p.name), p.value, int(1000 * (p.time or now)), p.step) for p in points]
            client.log_batch(run_id, [metric for metric in metrics if (metric.key, metric.step) not in logged])

    def log_dataset(self, run_id: str, name: str, source: str, digest: str, profile: Mapping[str, Any]) -> None:
        """Name the data that the run was trained on."""
        with self.open() as client:
            from mlflow.entities import Dataset, DatasetInput, InputTag

            dataset = Dataset(name[:500], digest, "local", json.dumps({"uri": source}), profile=json.dumps(profile))
            client.log_inputs(run_id, [DatasetInput(dataset, [InputTag("mlflow.data.context", "training")])])

    def log_artifact(self, run_id: str, path: Path, folder: str | None = None) -> None:
        """Copy a file, or the content of a folder, into the run's artifacts or a `folder` of them."""
        with self.open() as client:
            client.get_run(run_id)
            with transferring():
                (client.log_artifacts if path.is_dir() else client.log_artifact)(run_id, str(path), folder)

    def delete_artifacts(self, fingerprint: str) -> None:
        """Those of the run with this fingerprint, if there is one. Its params and metrics stay."""
        if run_id := self.find_run(fingerprint):
            with self.open() as client:
                from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

                get_artifact_repository(client.get_run(run_id).info.artifact_uri).delete_artifacts()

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
def transferring() -> Iterator[None]:
    """Give uploads and downloads their time. Ask the server something first, so that one that is down fails fast.

    MLflow has one timeout for all requests to its server, which it reads from the environment at each.
    """
    name = "MLFLOW_HTTP_REQUEST_TIMEOUT"
    usual = os.environ[name]
    os.environ[name] = os.environ.get("MLFLOW_ARTIFACT_UPLOAD_DOWNLOAD_TIMEOUT", str(max(int(usual), TRANSFER_SECONDS)))
    try:
        yield
    finally:
        os.environ[name] = usual


@contextmanager
def tolerating_outage(consequence: str) -> Iterator[None]:
    """Turn a `TrackingError` into a warning that ends with `consequence`. An `AccessError` goes through."""
    try:
        yield
    except TrackingError as error:
        log.warning("%s %s", error, consequence)


def metric_key(name: str) -> str:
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
