"""A built-in recipe by name, its params, and its trained model on disk: `model.json` and `model.safetensors`."""

import json
import os
import shutil
from collections.abc import Collection, Mapping
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError, safe_open

from sidmill.errors import InputError
from sidmill.migrate import models as migrate
from sidmill.params import overlay
from sidmill.params.run import InitParams
from sidmill.params.section import Section
from sidmill.storage import atomic, check_format, file_hash, write_json

if TYPE_CHECKING:
    from sidmill.engine import Recipe
    from sidmill.recipes.built_in import BuiltIn, Predictor

FORMAT_VERSION = 3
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
    init = params.train.init
    return over(migrate.preset(kind, preset, lambda: _tensor_names(init))) if init else params


def _tensor_names(init: InitParams) -> list[str]:
    from sidmill.engine.checkpoint import initial_weights_path

    with suppress(InputError, SafetensorError), safe_open(initial_weights_path(init), "numpy") as weights:
        return weights.keys()
    return []  # the engine says what is wrong with the file


def save(folder: Path, name: str, params: Any, weights: Path) -> None:
    with atomic(folder / WEIGHTS) as draft:
        shutil.copyfile(weights, draft)
    description = {"recipe": name, "params": params.decisive(), "weights": file_hash(weights)}
    write_json(folder / MODEL, {"format_version": FORMAT_VERSION, **description})


def load(folder: str | Path, *, allow: Collection[str] = ()) -> "Predictor":
    """The model that `sidmill train RECIPE --out folder` left, as a function from named arrays to named arrays.

    Of the classes in its `train.module_class`, none is imported unless `allow` or SIDMILL_ALLOW_CLASSES lists them all.
    """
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
    if isinstance(params, Mapping):
        params = overlay(migrate.implied_params(stored["recipe"], stored["format_version"]), params)
    parsed = kind.Params.parse(params, str(path))
    names = [*([allow] if isinstance(allow, str) else allow), *os.environ.get("SIDMILL_ALLOW_CLASSES", "").split(",")]
    allowed = {name.strip().replace(":", ".") for name in names}
    used = sorted({each.name for each in parsed.train.module_class.values()})
    if any(name.replace(":", ".") not in allowed for name in used):
        raise InputError(
            f"{path}: loading it would run the code of {', '.join(used)}. If you trust that, pass allow={used}, "
            f"or set SIDMILL_ALLOW_CLASSES={','.join(used)}."
        )
    return kind.predictor(parsed, read_tensors(weights))
