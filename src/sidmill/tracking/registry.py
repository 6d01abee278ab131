"""Models in MLflow's registry, their aliases and their tags."""

import re
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from importlib.metadata import version as installed_version
from pathlib import Path
from typing import Any

from sidmill.errors import InputError
from sidmill.storage import file_hash, fingerprint
from sidmill.tracking.store import FINGERPRINT, Store

FORMAT_VERSION = 1
_CONTENT = "sidmill.content"

# A model stores the name of its loader, so none of these names may go. The first models stored a module path.
LOADERS = {"tokenizer": ("sidmill.release.release", "load_predictor"), "recipe": ("sidmill.recipes.models", "load")}
LOADERS |= {"sidmill.pipeline.models:predictor": LOADERS["tokenizer"], "sidmill.recipes.models:load": LOADERS["recipe"]}

# All the code that a model holds. MLflow runs it on loading, in place of unpickling an object.
_MODEL_CODE = """\
from mlflow.models import set_model

from sidmill.tracking.pyfunc import FolderModel

set_model(FolderModel())
"""


@dataclass(frozen=True)
class Version:
    """One version of a registered model."""

    name: str
    number: int
    run_id: str | None
    tags: Mapping[str, str]

    @property
    def uri(self) -> str:
        """What `mlflow.pyfunc.load_model` takes."""
        return f"models:/{self.name}/{self.number}"


def find_loader(name: str) -> Callable[[Path], Callable[[Any], Any]]:
    """One of `LOADERS`. A model can have nothing else imported."""
    if name not in LOADERS:
        raise InputError(f'Model loader "{name}" is not one that this sidmill has. Upgrade sidmill.')
    module, function = LOADERS[name]
    return getattr(import_module(module), function)


def register(
    store: Store,
    run_id: str,
    folder: Path,
    *,
    name: str,
    loader: str,
    alias: str | None = None,
    packages: Sequence[str] = ("numpy", "safetensors", "torch"),
    tags: Mapping[str, Any] | None = None,
) -> Version:
    """Register a copy of `folder` as a pyfunc model of the run, and point `alias` at it.

    On loading, `loader(folder)` must return the function that predicts. The model requires sidmill, MLflow and
    `packages` at their installed versions. The same content from the same run is registered only once.
    """
    find_loader(loader)
    files = {path.relative_to(folder).as_posix(): file_hash(path) for path in folder.rglob("*") if path.is_file()}
    if not files:
        raise InputError(f"{folder}: no files to register as a model.")
    content, experiment = fingerprint([run_id, loader, files]), store.experiment_id()
    with store.open() as client, store.lock():
        if _registered(client, name) is None:
            client.create_registered_model(name)
        same = [each for each in client.search_model_versions(f"tags.`{_CONTENT}` = '{content}'") if each.name == name]
        if same:
            number = int(same[0].version)
        else:
            model = client.create_logged_model(experiment, re.sub(r"[^\w-]", "_", alias or name), source_run_id=run_id)
            with tempfile.TemporaryDirectory() as scratch:
                saved = _save(Path(scratch), folder, loader, packages, run_id, model.model_id)
                client.log_model_artifacts(model.model_id, str(saved))
            client.finalize_logged_model(model.model_id, "READY")
            _link(client, run_id, model.model_id)
            marks = {_CONTENT: content, FINGERPRINT: client.get_run(run_id).data.tags.get(FINGERPRINT, "")}
            created = client.create_model_version(name, model.artifact_location, run_id, marks, model_id=model.model_id)
            number = int(created.version)
    tag_version(store, name, number, tags or {})
    if alias:
        set_alias(store, name, alias, number)
    with store.open() as client:
        return _version(client.get_model_version(name, str(number)))


def _save(scratch: Path, folder: Path, loader: str, packages: Sequence[str], run_id: str, model_id: str) -> Path:
    from mlflow.models import Model
    from mlflow.pyfunc import save_model

    (scratch / "model.py").write_text(_MODEL_CODE)
    # A local suffix such as "+cpu" names a build that the package index does not have.
    pins = [f"{each}=={installed_version(each).partition('+')[0]}" for each in sorted({"sidmill", "mlflow", *packages})]
    save_model(
        scratch / "model",
        python_model=str(scratch / "model.py"),
        artifacts={"folder": str(folder.resolve())},
        model_config={"format_version": FORMAT_VERSION, "loader": loader},
        pip_requirements=pins,
        mlflow_model=Model(run_id=run_id, model_id=model_id),
    )
    return scratch / "model"


def _link(client: Any, run_id: str, model_id: str) -> None:
    from mlflow.entities import LoggedModelOutput

    client.log_outputs(run_id, [LoggedModelOutput(model_id, 0)])


def aliased(store: Store, name: str, alias: str) -> Version | None:
    """The version that `alias` points at, if there is one."""
    with store.open() as client:
        model = _registered(client, name)
        if model is None or alias not in model.aliases:
            return None
        return _version(client.get_model_version(name, str(model.aliases[alias])))


def set_alias(store: Store, name: str, alias: str, number: int) -> None:
    with store.open() as client:
        client.set_registered_model_alias(name, alias, str(number))


def tag_version(store: Store, name: str, number: int, tags: Mapping[str, Any]) -> None:
    with store.open() as client:
        for key, value in tags.items():
            client.set_model_version_tag(name, str(number), key, str(value))


def aliased_runs(store: Store, name: str) -> set[str]:
    """The fingerprints of the runs behind the model's aliases. Protect them from `prune`."""
    with store.open() as client:
        model = _registered(client, name)
        versions = [client.get_model_version(name, str(number)) for number in (model.aliases.values() if model else ())]
    return {version.tags[FINGERPRINT] for version in versions if version.tags.get(FINGERPRINT)}


def _registered(client: Any, name: str) -> Any:
    from mlflow.exceptions import MlflowException

    try:
        return client.get_registered_model(name)
    except MlflowException as error:
        if error.error_code == "RESOURCE_DOES_NOT_EXIST":
            return None
        raise


def _version(found: Any) -> Version:
    return Version(found.name, int(found.version), found.run_id, dict(found.tags))
