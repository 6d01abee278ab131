"""The recommender in a project. Each promoted release has at most one, which lies beside it and moves with it."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import polars as pl

from sidmill.errors import InputError
from sidmill.params import Params
from sidmill.project import layout
from sidmill.project.reports import RELEASE_TAG
from sidmill.release.release import Release
from sidmill.tracking import registry
from sidmill.tracking.store import Store

if TYPE_CHECKING:
    from sidmill.recommender.model import Model

LINK = layout.RELEASES / "recommender"


def folder_of(release: str) -> Path:
    return layout.RELEASES / f"{release}.recommender"


def has_recommender(release: str) -> bool:
    return (layout.home() / f"{folder_of(release)}.dvc").exists()


def stored(release: Release | None) -> "Model | None":
    """The recommender that was promoted with `release`, if one was."""
    if release is None or not has_recommender(release.name):
        return None
    folder = layout.home() / folder_of(release.name)
    if not folder.exists():
        raise InputError(f"{folder_of(release.name)} is not in this copy yet. Run `dvc pull`.")
    from sidmill.recommender.model import Model

    return Model.load(folder)


def carry(params: Params, release: Release, interactions: pl.DataFrame | None, parent: Release | None) -> "Model":
    """A recommender for `release`, continued from its parent's if that has one."""
    from sidmill.stages.recommender import fit_recommender

    trackers = layout.trackers_of(params, {"sidmill.recommends": release.name})
    return fit_recommender(release, interactions, params, layout.work(), trackers, stored(parent))


def score(params: Params, model: "Model", interactions: pl.DataFrame | None) -> dict[str, float]:
    """Empty if `prepare.split` holds nothing out."""
    from sidmill.stages.recommender import score_recommender

    return {} if interactions is None else score_recommender(model, interactions, params.prepare.split)


def registry_of(store: Store) -> Store:
    return store.with_model(f"{store.model}-recommender")


def register(store: Store, run_id: str, folder: Path, release: str, figures: Mapping[str, float]) -> registry.Version:
    packages = ["numpy", "polars", "safetensors", "scipy", "torch"]
    model = registry.Model(folder, "recommender", packages, figures, tags={RELEASE_TAG: release})
    return registry.register(registry_of(store), run_id, model, "recommender")


def load_predictor(folder: Path) -> Callable[[Any], list[list[str]]]:
    """For MLflow: the function from histories, or from the arguments of `recommend` by name, to recommended keys."""
    from sidmill.commands.recommend import Recommender

    recommend = Recommender.load(folder).recommend

    def predict(given: Any) -> list[list[str]]:
        if isinstance(given, Mapping):  # `mlflow models serve` makes an array of each value
            return recommend(**{k: value.tolist() if hasattr(value, "tolist") else value for k, value in given.items()})
        return recommend(given.iloc[:, 0] if hasattr(given, "iloc") else given)

    return predict
