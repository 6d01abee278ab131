"""Models in MLflow's registry, their aliases and their tags."""

import json
import re
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from importlib import import_module
from importlib.metadata import version as installed_version
from pathlib import Path
from typing import Any

from sidmill.errors import InputError
from sidmill.migrate import models as migrate
from sidmill.storage import file_hash, fingerprint
from sidmill.tracking.store import FINGERPRINT, Store, metric_key, transferring

FORMAT_VERSION = 1
CHAMPION = "champion"
_CONTENT = "sidmill.content"
_REPLACES = "sidmill.replaces"  # the number of the version that was champion before, or 0

# A model stores the name of its loader, so none of these names may go.
LOADERS = {"tokenizer": ("sidmill.release.release", "load_predictor"), "recipe": ("sidmill.recipes.models", "load")}
LOADERS |= {"recommender": ("sidmill.project.recommending", "load_predictor")}

# All the code that a model holds. MLflow runs it on loading, in place of unpickling an object.
_MODEL_CODE = """\
from mlflow.models import set_model

from sidmill.tracking.pyfunc import FolderModel

set_model(FolderModel())
"""


@dataclass(frozen=True)
class Model:
    """A folder to register. On loading, the function that `loader` names turns it into a predictor."""

    folder: Path
    loader: str
    packages: Sequence[str] = ("numpy", "safetensors", "torch")  # required, with sidmill and MLflow, as installed here
    metrics: Mapping[str, float] = field(default_factory=dict)
    step: int = 0
    tags: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Version:
    """One version of a registered model."""

    name: str
    number: int
    run_id: str | None
    tags: Mapping[str, str]
    created: float = 0  # in Unix seconds


def find_loader(name: str) -> Callable[[Path], Callable[[Any], Any]]:
    """One of `LOADERS`. A model can have nothing else imported."""
    if (name := migrate.loader(name)) not in LOADERS:
        raise InputError(f'Model loader "{name}" is not one that this sidmill has. Upgrade sidmill.')
    module, function = LOADERS[name]
    return getattr(import_module(module), function)


def propose_promotion(store: Store, run_id: str, model: Model, replaces: Version | None) -> None:
    """Register a successor to the champion `replaces`.

    MLflow cannot move an alias on a condition, but it does number versions in order. So of all the successors that are
    proposed for one champion, the first is the next champion, and everyone can see which that is.
    """
    tags = {**model.tags, _REPLACES: str(replaces.number if replaces else 0)}
    register(store, run_id, replace(model, tags=tags), CHAMPION)


def latest_promotion(store: Store) -> Version | None:
    """The champion, even if the alias has yet to be moved to it."""
    version = aliased(store, CHAMPION)
    while successors := _tagged(store, _REPLACES, str(version.number if version else 0)):
        version = min(successors, key=lambda each: each.number)
    return version


def move_champion(store: Store) -> Version | None:
    """Point the alias at the latest promotion. It is checked again, as another may have come meanwhile."""
    while (latest := latest_promotion(store)) and latest != aliased(store, CHAMPION):
        set_alias(store, CHAMPION, latest)
    return latest


def download(store: Store, version: Version, scratch: Path) -> Path:
    """The folder that was registered as `version`, fetched into `scratch`. None of the model's code is run."""
    with store.open() as client:
        from mlflow.artifacts import download_artifacts

        scratch.mkdir(parents=True, exist_ok=True)
        source = client.get_model_version_download_uri(version.name, str(version.number))
        with transferring():
            found = Path(download_artifacts(f"{source}/artifacts", dst_path=str(scratch), tracking_uri=store.uri))
        (folder,) = found.iterdir()
        return folder


def register(store: Store, run_id: str, model: Model, label: str) -> Version:
    """Log and register a copy of the model. The same content is one version, unless promoted again."""
    find_loader(model.loader)
    folder = model.folder
    files = {path.relative_to(folder).as_posix(): file_hash(path) for path in folder.rglob("*") if path.is_file()}
    if not files:
        raise InputError(f"{folder}: no files to register as a model.")
    promotion = [model.tags] if _REPLACES in model.tags else []
    content, experiment = fingerprint([run_id, model.loader, files, *promotion]), store.experiment_id()
    with store.open() as client, store.lock():
        from mlflow.entities import LoggedModelOutput, Metric

        if same := _tagged(store, _CONTENT, content):
            return same[0]
        if _registered(client, store.model) is None:
            client.create_registered_model(store.model)
        logged = client.create_logged_model(experiment, re.sub(r"[^\w-]", "_", label), run_id, dict(model.tags))
        with tempfile.TemporaryDirectory() as scratch, transferring():
            client.log_model_artifacts(logged.model_id, str(_save(Path(scratch), model, run_id, logged.model_id)))
        client.finalize_logged_model(logged.model_id, "READY")
        client.log_outputs(run_id, [LoggedModelOutput(logged.model_id, model.step)])
        now = int(1000 * time.time())
        run = client.get_run(run_id)
        datasets = [each.dataset for each in run.inputs.dataset_inputs]
        # A model's page shows a data set only if one of its metrics names it.
        figures = [(name, value, next(iter(datasets), None)) for name, value in model.metrics.items()]
        for each in datasets:
            if rows := json.loads(each.profile or "{}").get("num_rows"):
                figures.append((f"rows of {each.name}", rows, each))
        metrics = [
            Metric(metric_key(f"{label}/{name}"), float(value), now, model.step, logged.model_id, *_naming(dataset))
            for name, value, dataset in figures
        ]
        client.log_batch(run_id, metrics)

        tags = {**model.tags, "step": str(model.step), _CONTENT: content}
        tags[FINGERPRINT] = run.data.tags.get(FINGERPRINT, "")
        if datasets:
            tags["datasets"] = ", ".join(f"{each.name} ({each.digest})" for each in datasets)
        made = client.create_model_version(
            store.model, logged.artifact_location, run_id, tags, model_id=logged.model_id
        )
        link = json.dumps([{"name": store.model, "version": int(made.version)}])
        client.set_logged_model_tags(logged.model_id, {"mlflow.modelVersions": link})  # which the UI follows
        return _version(client.get_model_version(store.model, made.version))


def _naming(dataset: Any) -> tuple[str, ...]:
    return (dataset.name, dataset.digest) if dataset else ()


def _save(scratch: Path, model: Model, run_id: str, model_id: str) -> Path:
    from mlflow.models import Model as Flavors
    from mlflow.pyfunc import save_model

    (scratch / "model.py").write_text(_MODEL_CODE)
    # A local suffix such as "+cpu" names a build that the package index does not have.
    pins = [
        f"{each}=={installed_version(each).partition('+')[0]}"
        for each in sorted({"sidmill", "mlflow", *model.packages})
    ]
    save_model(
        scratch / "model",
        python_model=str(scratch / "model.py"),
        artifacts={"folder": str(model.folder.resolve())},
        model_config={"format_version": FORMAT_VERSION, "loader": model.loader},
        pip_requirements=pins,
        mlflow_model=Flavors(run_id=run_id, model_id=model_id),
    )
    return scratch / "model"


def aliased(store: Store, alias: str) -> Version | None:
    """The version that `alias` points at, if there is one."""
    with store.open() as client:
        model = _registered(client, store.model)
        if model is None or alias not in model.aliases:
            return None
        return _version(client.get_model_version(store.model, str(model.aliases[alias])))


def set_alias(store: Store, alias: str, version: Version) -> None:
    with store.open() as client:
        client.set_registered_model_alias(store.model, alias, str(version.number))


def aliased_runs(store: Store) -> set[str]:
    """The fingerprints of the runs behind the model's aliases. Protect them from `prune`."""
    with store.open() as client:
        model = _registered(client, store.model)
        numbers = model.aliases.values() if model else ()
        versions = [client.get_model_version(store.model, str(number)) for number in numbers]
    return {version.tags[FINGERPRINT] for version in versions if version.tags.get(FINGERPRINT)}


def delete_versions(store: Store, unwanted: Callable[[Version], bool], even_aliased: bool = False) -> None:
    """Delete the `unwanted` versions, with their files. One that has an alias stays, unless `even_aliased`."""
    with store.open() as client:
        from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

        if (model := _registered(client, store.model)) is None:
            return
        spared = set() if even_aliased else set(map(int, model.aliases.values()))
        for found in client.search_model_versions(f"name = '{store.model}'"):
            if int(found.version) not in spared and unwanted(_version(found)):
                get_artifact_repository(found.source).delete_artifacts()
                client.delete_model_version(store.model, found.version)


def _tagged(store: Store, tag: str, value: str) -> list[Version]:
    with store.open() as client:
        found = client.search_model_versions(f"tags.`{tag}` = '{value}'")
    return [_version(each) for each in found if each.name == store.model]


def _registered(client: Any, name: str) -> Any:
    from mlflow.exceptions import MlflowException

    try:
        return client.get_registered_model(name)
    except MlflowException as error:
        if error.error_code == "RESOURCE_DOES_NOT_EXIST":
            return None
        raise


def _version(found: Any) -> Version:
    return Version(found.name, int(found.version), found.run_id, dict(found.tags), found.creation_timestamp / 1000)
