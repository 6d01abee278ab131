"""A built-in recipe by name, its params, and its trained model on disk: `model.json` and `model.safetensors`."""

import json
import shutil
from collections.abc import Mapping
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError, safe_open

from sidmill.errors import InputError
from sidmill.params import overlay
from sidmill.params.run import InitParams
from sidmill.params.section import Section
from sidmill.storage import atomic, check_format, file_hash, write_json

if TYPE_CHECKING:
    from sidmill.engine import Recipe
    from sidmill.recipes.built_in import BuiltIn, Predictor

FORMAT_VERSION = 2
MODEL = "model.json"
WEIGHTS = "model.safetensors"

CLASSES = {
    "body_vae": "BodyVae",
    "dense_descriptors": "DenseDescriptors",
    "diffusion_planner": "DiffusionPlanner",
    "trajectory": "Trajectory",
}


def built_in(name: str) -> type["BuiltIn"]:
    return getattr(import_module(f"sidmill.recipes.{name}.recipe"), CLASSES[name])


def parse(kind: type["Recipe"], values: Mapping[str, Any], source: str) -> Any:
    """`values` over the preset that their key `preset` names, over the recipe's defaults."""
    values = overlay({}, values)
    preset = values.pop("preset", None)
    if preset is not None and preset not in list(kind.presets):
        known = ", ".join(kind.presets) or "none"
        raise InputError(f'{source}, preset: {kind.__name__} has no preset "{preset}". It has {known}.')
    if isinstance(train := values.get("train"), Mapping) and "epochs" in train:
        values["train"] = {"steps": None, **train}  # or a default in steps would take the place of these epochs
    # Defaults given as an instance, `train: TrainParams = TrainParams(lr=0.1)`, must survive `train.epochs=5`.
    defaults = {
        name: field.default.model_dump(exclude_unset=True)
        for name, field in kind.Params.model_fields.items()
        if isinstance(field.default, Section)
    }
    given = {name: value for name, value in values.items() if value is not None or name not in defaults}

    def over(preset: str | None) -> Any:
        return kind.Params.parse(overlay(overlay(defaults, kind.presets.get(preset or "", {})), given), source)

    params = over(preset)
    if params.train.init and preset in (None, "small") and (older := _format_1_preset(kind, params.train.init)):
        return over(older)
    return params


def _format_1_preset(kind: Any, init: InitParams) -> str | None:
    """The preset that keeps a params file working whose `train.init` names a model of format 1."""
    from sidmill.engine.checkpoint import initial_weights_path

    if not hasattr(kind, "format_1_preset"):
        return None
    with suppress(InputError, SafetensorError), safe_open(initial_weights_path(init), "numpy") as weights:
        return kind.format_1_preset(weights.keys())
    return None  # the engine says what is wrong with the file


def save(folder: Path, name: str, params: Any, weights: Path) -> None:
    with atomic(folder / WEIGHTS) as draft:
        shutil.copyfile(weights, draft)
    description = {"recipe": name, "params": params.decisive(), "weights": file_hash(weights)}
    write_json(folder / MODEL, {"format_version": FORMAT_VERSION, **description})


def load(folder: str | Path) -> "Predictor":
    """The model that `sidmill train RECIPE --out folder` left, as a function from named arrays to named arrays."""
    from sidmill.engine.checkpoint import read_tensors

    path, weights = Path(folder) / MODEL, Path(folder) / WEIGHTS
    try:
        stored = dict(json.loads(path.read_bytes()))
        found = file_hash(weights)
    except (OSError, TypeError, ValueError):
        raise InputError(f"{folder} has no readable {MODEL} and {WEIGHTS}. Give the --out of a recipe.") from None
    check_format(stored.get("format_version"), FORMAT_VERSION, path)
    if stored.get("recipe") not in list(CLASSES):
        raise InputError(f"{path}: {stored.get('recipe')!r} is not one of the recipes {', '.join(CLASSES)}.")
    if stored.get("weights") != found:
        raise InputError(f"{weights} is damaged, or from another run than {MODEL}. Run the training command again.")
    kind = built_in(stored["recipe"])
    params = stored.get("params", {})
    if stored["format_version"] == 1 and isinstance(params, Mapping):
        params = overlay(kind.format_1_params, params)
    return kind.predictor(kind.Params.parse(params, str(path)), read_tensors(weights))
