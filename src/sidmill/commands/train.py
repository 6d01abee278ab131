"""`sidmill train`: one recipe, from params to weights and metrics, with no DVC, Prefect or MLflow."""

import difflib
import inspect
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sidmill.commands.out import is_main_process
from sidmill.engine import Headline, Recipe, Result
from sidmill.engine.checkpoint import Checkpoint
from sidmill.engine.classes import find_class
from sidmill.engine.code_hash import code_hash
from sidmill.engine.run import Description
from sidmill.engine.tracker import Tracker
from sidmill.errors import InputError
from sidmill.params import ParamsLike, gather
from sidmill.recipes import models
from sidmill.recipes.built_in import BuiltIn
from sidmill.stages import train as stage
from sidmill.stages.evaluate import EXAMPLE, evaluate_recipe, headline_json
from sidmill.stages.identity import path_hash
from sidmill.storage import atomic, check_folder, fingerprint, write_json
from sidmill.tracking.tensorboard import TensorBoardTracker

FORMAT_VERSION = 1


def train_recipe(
    recipe: str,
    out: str | Path,
    params: ParamsLike = None,
    *,
    trackers: Sequence[Tracker] = (),
) -> dict[str, Any]:
    """Train `recipe`, a built-in name or "my_package.module:MyRecipe", and return what it writes to `metrics.json`.

    `params` are nested values, laid over the recipe's defaults and over the preset that their key `preset` names.
    Under `out` it leaves `model.safetensors` (the main best, or else the last weights), `<name>.safetensors` for each
    named best, `last.safetensors`, `metrics.json`, `tensorboard/` and, with the checkpoints, `runs/<fingerprint>/`.
    Calling it again resumes.
    """
    given, kind, out = gather(params), find_recipe(recipe), Path(out)
    check_folder(out, replaces=["model"])
    if issubclass(kind, BuiltIn) and (out / "samples").exists() and not (out / "samples" / EXAMPLE).exists():
        raise InputError(f"{out / 'samples'} is not from an earlier run, and would be replaced. Give another --out.")
    parsed = models.parse(kind, given.values, given.source)
    prepared = _prepared(kind, parsed, out) if issubclass(kind, BuiltIn) else None
    board = [TensorBoardTracker(out / "tensorboard")] if parsed.tracking.tensorboard else []
    result = stage.train_recipe(kind, parsed, prepared, out / "runs", [*board, *trackers])
    if not is_main_process():
        return {}

    main = next(iter(result.best.values()), result.last)
    judges = kind.headline is not Recipe.headline
    headline = evaluate_recipe(kind, parsed, prepared, main.weights(), out / "samples") if judges else None
    metrics = {
        "format_version": FORMAT_VERSION,
        "recipe": recipe,
        "fingerprint": result.fingerprint,
        **headline_json(headline or _watched(result, main)),
        "best": {name: _checkpoint_json(each) for name, each in result.best.items()},
        "last": _checkpoint_json(result.last),
        "stopped_early": result.stopped_early,
    }
    for name, each in {**result.best, "last": result.last, "model": main}.items():
        with atomic(out / f"{name}.safetensors") as draft:
            shutil.copyfile(each.weights_path, draft)
    if recipe in models.CLASSES:
        models.save(out, recipe, parsed, main.weights_path)
    write_json(out / "metrics.json", metrics)
    return metrics


def find_recipe(name: str) -> type[Recipe]:
    if name in models.CLASSES:
        return models.built_in(name)
    module, _, attribute = name.partition(":")
    if not attribute.isidentifier() or not all(part.isidentifier() for part in module.split(".")):
        names = ["semantic_ids", *models.CLASSES]
        near = difflib.get_close_matches(name.lower(), names, n=1)
        hint = f'Did you mean "{near[0]}"?' if near else f"Give {', '.join(names)} or my_package.module:MyRecipe."
        raise InputError(f'Unknown recipe "{name}". {hint}')
    found = find_class(name, Recipe, f'Recipe "{name}"')  # type: ignore[type-abstract]
    if inspect.isabstract(found):
        raise InputError(f'Recipe "{name}" must define {" and ".join(sorted(found.__abstractmethods__))}.')
    return found


def _prepared(kind: type[BuiltIn], params: Any, out: Path) -> Path:
    """The file of prepared data, which is made unless an earlier attempt left it."""
    sources = [params.seed, params.data.model_dump(), [*map(path_hash, kind.inputs(params))], code_hash(kind)]
    path = out / "prepared" / f"{fingerprint(sources)}.safetensors"
    if not path.exists():
        kind.write_prepared(params, path)
    return path


def _watched(result: Result, main: Checkpoint) -> Headline | None:
    """The headline of a recipe that gives none."""
    for name in result.best:
        watch = Description.read(result.folder).watch[name]
        return Headline(watch.metric, watch.higher_is_better, main.metrics[watch.metric])
    losses = [record.metrics["train/loss"] for record in result.history if "train/loss" in record.metrics]
    return Headline("train/loss", False, losses[-1]) if losses else None


def _checkpoint_json(checkpoint: Checkpoint) -> dict[str, Any]:
    return {"step": checkpoint.step, "epoch": checkpoint.epoch, "metrics": dict(checkpoint.metrics)}
