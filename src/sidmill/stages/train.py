"""Train: from prepared vectors to the best-loss and best-collision tokenizers, or any other recipe from its data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from sidmill import engine
from sidmill.engine import Recipe, RunParams
from sidmill.engine.tracker import Tracker
from sidmill.errors import InputError
from sidmill.ids.stability import move_costs
from sidmill.ids.unique import check_capacity
from sidmill.params import Params
from sidmill.params.model import ModelParams, SemanticParams, default_epochs
from sidmill.quantize.tokenizer import Tokenizer
from sidmill.recipes.built_in import build
from sidmill.recipes.semantic_ids.inherit import FREE, Inheritance
from sidmill.recipes.semantic_ids.recipe import Examples, SemanticIds, tokenizer_of
from sidmill.release.lineage import Lineage, pinned_mask
from sidmill.release.release import tokenizer_of as tokenizer_of_release
from sidmill.stages.identity import array_hash, code_hash, path_hash
from sidmill.stages.prepare import Prepared

SAMPLE_FLOATS = 2**28  # the most that a sample may hold in memory, unless `sample_per_code` is null


@dataclass(frozen=True)
class Trained:
    tokenizers: Mapping[str, Tokenizer]  # "best-loss" and "best-collision"
    result: engine.Result


def train(
    params: Params, prepared: Prepared, work: Path, lineage: Lineage | None = None, trackers: Sequence[Tracker] = ()
) -> Trained:
    """Train in `<work>/<fingerprint>/`, or resume there, or only read the result if that run has finished."""
    sizes = params.model.codebook_sizes
    if lineage:
        check_capacity(int(lineage.new.sum()), sizes, len(lineage.reserved))
    else:
        check_capacity(len(prepared.items), sizes)
    rows = prepared.train_rows
    if params.model.sample_per_code:
        rows = rows[: min(params.model.sample_per_code * max(sizes), SAMPLE_FLOATS // prepared.vectors.shape[1])]
    examples = Examples(
        prepared.vectors[rows],
        prepared.vectors[prepared.heldout_rows[: max(len(rows) // 32, 1000)]],
        _inheritance(params, prepared, lineage, rows) if lineage else None,
        collaborative=prepared.vectors is not prepared.content,
    )
    resolved = _resolved(params, examples)
    identity = {"data": _data_hash(examples), "code": code_hash(SemanticIds), "parent": lineage and lineage.parent.name}
    result = engine.train(partial(SemanticIds, examples=examples), resolved, work, identity=identity, trackers=trackers)
    if not result.best:
        raise InputError(
            f"Training ended in epoch {result.last.epoch + 1}, before the last level was switched on. "
            "Raise train.epochs, or lower model.level_epochs."
        )
    _check_collapse(params, examples, result.best[params.release.select].metrics)
    return Trained({name: tokenizer_of(resolved, best.weights()) for name, best in result.best.items()}, result)


def train_recipe(
    kind: type[Recipe], params: RunParams, prepared: Path | None, work: Path, trackers: Sequence[Tracker]
) -> engine.Result:
    """A built-in recipe trains on its `prepared` file. A user's reads its own inputs."""
    data = [path_hash(Path(path)) for path in ([prepared] if prepared else kind.inputs(params))]
    identity = {"code": code_hash(kind), "data": data}
    return engine.train(build(kind, prepared), params, work, identity=identity, trackers=trackers)


def _resolved(params: Params, examples: Examples) -> SemanticParams:
    """Only what training reads, so that no other param names the run, with the defaults that depend on the data."""
    model = params.model
    if examples.inheritance:
        model = _continued(model, examples.inheritance.tokenizer)
    train: dict[str, Any] = {"epochs": params.train.epochs or default_epochs(model, len(examples.train))}
    if model.kind == "rqvae" and (examples.inheritance or not model.layers):
        # These start out right, as principal axes or as the parent's, and a full rate would only unsettle them.
        gentle = dict.fromkeys(["network.encoder", "network.decoder"], params.train.lr / 40)
        train["module_lr"] = gentle | params.train.module_lr
    values = {name: getattr(params, name) for name in SemanticParams.model_fields}
    return SemanticParams.model_validate(values | {"model": model, "train": params.train.model_copy(update=train)})


def _continued(model: ModelParams, parent: Tokenizer) -> ModelParams:
    """The parent's shape, with nothing that would start a codebook afresh."""
    shape = {"layers": tuple(len(bias) for _, bias in parent.encoder[:-1]), "latent_size": parent.codebooks[0].shape[1]}
    return model.model_copy(update=shape | {"batch_norm": False, "level_epochs": (), "reinit_every": None})


def _inheritance(params: Params, prepared: Prepared, lineage: Lineage, rows: np.ndarray) -> Inheritance:
    pinned = pinned_mask(lineage, prepared.items["key"], params.release.pinned)
    # A returning item must get its own ID again, so it is as good as pinned.
    costs = move_costs(prepared.items["uses"].to_numpy(), pinned | ~lineage.surviving)[~lineage.new]
    old, sizes = lineage.old[~lineage.new], params.model.codebook_sizes
    return Inheritance(
        tokenizer_of_release(lineage.parent),
        np.where(lineage.edited[rows, None], FREE, lineage.old[rows]),
        [np.bincount(column, minlength=size) for column, size in zip(old.T, sizes, strict=True)],
        np.bincount(old[:, 0], costs, sizes[0]),
        lineage.budget(params.release.max_churn),
    )


def _check_collapse(params: Params, examples: Examples, metrics: Mapping[str, float]) -> None:
    """Refuse a model that got worse, or that leaves nearly all of a codebook unused though the items could fill it."""
    if metrics["train_error_rise"] > 0.25:  # of the variance
        raise InputError(
            "Training diverged: the model fits its items far worse than when it started, so nothing is released. "
            f"Lower train.lr (now {params.train.lr:g})."
        )
    distinct = len({vector.tobytes() for vector in examples.train[:20_000]})
    for number, size in enumerate(params.model.codebook_sizes, 1):
        if (used := metrics[f"codes_used_{number}"]) < min(size, distinct) / 10:
            raise InputError(
                f"Training collapsed: level {number} uses {used:.0f} of its {size} codes, so nothing is released. "
                f"Lower train.lr (now {params.train.lr:g}), or train for more epochs with model.revive on."
            )
        distinct //= size  # a level that has told the items apart leaves the next one nothing to do


def _data_hash(examples: Examples) -> str:
    arrays: list[Any] = [examples.train, examples.heldout]
    if given := examples.inheritance:
        arrays += [given.held, *given.items_by_code, given.move_costs, np.array([given.budget])]
    return array_hash(*arrays)[:12]
