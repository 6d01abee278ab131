"""The recommender in a project. Each promoted release has at most one, which lies beside it and moves with it."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from sidmill.catalog.key_lists import as_list
from sidmill.catalog.log import Log
from sidmill.errors import InputError
from sidmill.params import Params
from sidmill.project import layout
from sidmill.project.reports import RELEASE_TAG
from sidmill.release.release import Release
from sidmill.tracking import registry
from sidmill.tracking.store import Store

if TYPE_CHECKING:
    from sidmill.recommender.model import Model
    from sidmill.recommender.trainer import Trainer

LINK = layout.RELEASES / "recommender"


def model_folder(release: str) -> Path:
    return layout.RELEASES / f"{release}.recommender"


def has_recommender(release: str) -> bool:
    return (layout.home() / f"{model_folder(release)}.dvc").exists()


def stored(release: Release | None) -> "Model | None":
    """The recommender that was promoted with `release`, if one was."""
    if release is None or not has_recommender(release.name):
        return None
    folder = layout.home() / model_folder(release.name)
    if not folder.exists():
        raise InputError(f"{model_folder(release.name)} is not in this copy yet. Run `dvc pull`.")
    from sidmill.recommender.files import load_model

    return load_model(folder)


def trainer(params: Params, release: Release) -> "Trainer":
    from sidmill.recommender.trainer import Trainer

    return Trainer(params, layout.work(), layout.open_trackers(params, {"sidmill.recommends": release.name}))


def fit(params: Params, release: Release, interactions: Log | None, parent: Release | None) -> "Model":
    """A recommender for `release`, fine-tuned from its parent's if that has one."""
    from sidmill.recommender import training

    return training.fit(release, interactions, trainer(params, release), stored(parent))


def figures(model: "Model") -> dict[str, float]:
    """What its training measured, and the number of "cases". Empty if there were none."""
    metrics = model.metrics
    return metrics["model"] | {"cases": metrics["protocol"]["cases"]} if metrics and metrics["model"] else {}


def model_registry(store: Store) -> Store:
    return store.with_model(f"{store.model}-recommender")


def register(store: Store, run_id: str, folder: Path, release: str, metrics: Mapping[str, float]) -> registry.Version:
    packages = ["numpy", "polars", "safetensors", "scipy", "torch"]
    model = registry.Model(folder, "recommender", packages, metrics, tags={RELEASE_TAG: release})
    return registry.register(model_registry(store), run_id, model, "recommender")


def load_predictor(folder: Path) -> Callable[[Any], list[list[Any]]]:
    """For MLflow: the function from histories, or from the arguments of `recommend` by name, to recommended keys."""
    from sidmill.commands.recommend import Recommender

    recommend = Recommender.load(folder).recommend
    options = ("k", "exclude", "among", "slot", "filter_seen", "per_prefix", "new_items", "details")

    def predict(given: Any) -> list[list[Any]]:
        if not isinstance(given, Mapping):
            return recommend(given)
        if "histories" not in given or given.keys() - {"histories", *options}:
            raise InputError(f"Give histories, and optionally {', '.join(options)}, not {list(given)}.")
        # `mlflow models serve` makes an array of each value, even of a number. A column of keys stays one.
        rows = len(histories := as_list(given["histories"], "histories"))
        asked: dict[str, Any] = {
            name: each.tolist() if isinstance(each, np.ndarray) and (each.ndim < 2 or len(each) == rows) else each
            for name, each in given.items()
        }
        asked.update(histories=histories, among=given.get("among"))
        found = recommend(**asked)
        return [[each._asdict() for each in items] for items in found] if asked.get("details") else found

    return predict
