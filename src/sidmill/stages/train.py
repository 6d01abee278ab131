"""Train: from prepared vectors to the best-loss and best-collision tokenizers, or any other recipe from its data."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError

from sidmill import engine
from sidmill.engine import Recipe, RunParams
from sidmill.engine.checkpoint import initial_weights_path, read_tensors
from sidmill.engine.classes import module_classes
from sidmill.engine.code_hash import code_hash
from sidmill.engine.tracker import Tracker
from sidmill.errors import InputError
from sidmill.params import Params
from sidmill.params.model import (
    WIDEST_DEFAULT_LATENT,
    ModelParams,
    SemanticParams,
    codes_to_use,
    default_batch_size,
    default_epochs,
    default_examples,
)
from sidmill.recipes.built_in import build
from sidmill.release.lineage import Lineage, check_pinned, item_prefixes, pinned_mask
from sidmill.search.kmeans import EXACT_AXES_UP_TO
from sidmill.stages.choice import with_choices
from sidmill.stages.identity import path_hash
from sidmill.stages.prepare import Prepared
from sidmill.storage import array_hash
from sidmill.tokenizer.frozen import Tokenizer
from sidmill.tokenizer.inherit import Inheritance
from sidmill.tokenizer.network import FREE, tokenizer_from_weights
from sidmill.tokenizer.recipe import Examples, SemanticIds
from sidmill.tokenizer.stability import move_costs
from sidmill.tokenizer.unique import check_room

log = logging.getLogger("sidmill")

SAMPLE_FLOATS = 2**28  # the most that a sample may hold in memory, unless `sample_per_code` is null


@dataclass(frozen=True)
class Trained:
    tokenizers: Mapping[str, Tokenizer]  # "best-loss" and "best-collision"
    result: engine.Result


def train(
    params: Params, prepared: Prepared, work: Path, lineage: Lineage | None = None, trackers: Sequence[Tracker] = ()
) -> Trained:
    """Train in `<work>/<fingerprint>/`, or resume there, or only read the result if that run has finished."""
    asked, params = params.model, with_choices(params, prepared.items, lineage.parent if lineage else None)
    if not lineage:
        _say_choices(asked, params.model, len(prepared.items))
    sizes = params.model.codebook_sizes
    check_pinned(params.release.pinned, prepared.items["key"], lineage)
    prefixes = item_prefixes(prepared.items, lineage.parent if lineage else None)[0]
    if lineage:
        check_room(prefixes[lineage.new | lineage.forced], sizes, lineage.taken[:, : prefixes.shape[1]])
    else:
        check_room(prefixes, sizes, prefixes[:0])
    rows = prepared.train_rows
    if params.model.sample_per_code:
        rows = rows[: min(params.model.sample_per_code * max(sizes), SAMPLE_FLOATS // prepared.vectors.shape[1])]
        if not (params.train.epochs or params.train.steps):
            rows = rows[: default_examples(params.model, len(prepared.items))]
    examples = Examples(
        prepared.vectors[rows],
        prepared.vectors[prepared.heldout_rows[: max(len(rows) // 32, 1000)]],
        _inheritance(params, prepared, lineage, rows) if lineage else None,
        collaborative=prepared.vectors is not prepared.content,
    )
    resolved = _resolved(params, examples, len(prepared.items))
    identity = {"data": _data_hash(examples), "code": code_hash(SemanticIds), "parent": lineage and lineage.parent.name}
    result = engine.train(partial(SemanticIds, examples=examples), resolved, work, identity=identity, trackers=trackers)
    if not result.best:
        raise InputError(
            f"Training ended in epoch {result.last.epoch + 1}, before the last level was switched on. "
            "Raise train.epochs, or lower model.level_epochs."
        )
    _check_collapse(params, resolved.model.codebook_sizes, examples, result.best[params.release.select].metrics)
    if resolved.model.codebook_sizes != sizes:
        log.info(
            f"{len(prepared.items):,} items use {list(resolved.model.codebook_sizes)} of the {list(sizes)} codes. The "
            "rest are spare, for the catalog to grow into. A first fit with model.items_per_code=null uses them all."
        )
    tokenizers = {name: tokenizer_from_weights(resolved.model, best.weights()) for name, best in result.best.items()}
    return Trained({name: tokenizer.with_sizes(sizes) for name, tokenizer in tokenizers.items()}, result)


def train_recipe(
    kind: type[Recipe], params: RunParams, prepared: Path | None, work: Path, trackers: Sequence[Tracker]
) -> engine.Result:
    """A built-in recipe trains on its `prepared` file. A user's reads its own inputs."""
    data = [path_hash(Path(path)) for path in ([prepared] if prepared else kind.inputs(params))]
    identity = {"code": code_hash(kind, module_classes(params.train.module_class).values()), "data": data}
    return engine.train(build(kind, prepared), params, work, identity=identity, trackers=trackers)


def _say_choices(asked: ModelParams, chosen: ModelParams, items: int) -> None:
    if chosen.kind != asked.kind:
        log.info(f"For {items:,} items, model.kind is {chosen.kind}, which is faster and about as good at this size.")
    if chosen.codebook_sizes != asked.codebook_sizes:
        log.info(f"For {items:,} items, model.codebook_sizes is {list(chosen.codebook_sizes)}, to leave IDs free.")


def _resolved(params: Params, examples: Examples, items: int) -> SemanticParams:
    """Only what training reads, so that no other param names the run, with the defaults that depend on the data."""
    model, (rows, dimensions) = params.model, examples.train.shape
    sizes = codes_to_use(model, items)
    routed = not model.router_up_to or items <= model.router_up_to * sizes[0]
    if params.train.init and (sizes != model.codebook_sizes or not routed):  # take the shape that those weights have
        with suppress(SafetensorError, KeyError):  # the engine says what is wrong with the file
            stored = read_tensors(initial_weights_path(params.train.init))
            routed |= any(name.startswith("network.router.") for name in stored)
            if sizes != model.codebook_sizes:
                found = [len(stored[f"network.quantizer.{level}.vectors"]) for level in range(len(sizes))]
                sizes = tuple(map(min, found, model.codebook_sizes))
    if examples.inheritance:
        routed |= examples.inheritance.tokenizer.router is not None
        model, sizes = _continued(model, examples.inheritance.tokenizer), examples.inheritance.codes_to_use(sizes)
    elif dimensions > EXACT_AXES_UP_TO and not model.latent_size:  # such vectors get no more axes than there are rows
        model = model.model_copy(update={"latent_size": min(rows, WIDEST_DEFAULT_LATENT)})
    model = model.model_copy(update={"codebook_sizes": sizes})
    if model.routed and not routed:
        log.info(f"No router is trained: a first code has over {model.router_up_to:,} items (model.router_up_to).")
        model = model.model_copy(update={"neighbour_weight": 0.0})
    train: dict[str, Any] = {"epochs": params.train.epochs or default_epochs(model, items, rows)}
    train["batch_size"] = params.train.batch_size or default_batch_size(model, rows)
    as_published = params.preset == "lcrec" and model.layers and not examples.inheritance  # with its long warm-up
    if model.kind == "rqvae" and not as_published:
        # These start out right, and a full rate would only unsettle the codes: the more so, the more units they have.
        gentle = dict.fromkeys(
            ["network.encoder", "network.decoder"], params.train.lr / max(40, sum(model.layers) / 16)
        )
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
    costs = move_costs(prepared.counts, pinned | ~lineage.surviving)[~lineage.new]
    sizes = params.model.codebook_sizes
    codes = lineage.old[:, -len(sizes) :]  # without the prefix
    old = codes[~lineage.new]
    return Inheritance(
        lineage.parent.tokenizer,
        np.where(lineage.edited[rows, None], FREE, codes[rows]),
        [np.bincount(column, minlength=size) for column, size in zip(old.T, sizes, strict=True)],
        np.bincount(old[:, 0], costs, sizes[0]),
        lineage.budget(params.release.max_churn),
    )


def _check_collapse(params: Params, sizes: Sequence[int], examples: Examples, metrics: Mapping[str, float]) -> None:
    """Refuse a model that got worse, or that leaves nearly all of a codebook unused though the items could fill it."""
    if metrics["train_error_rise"] > 0.25:  # of the variance
        raise InputError(
            "Training diverged: the model fits its items far worse than when it started, so nothing is released. "
            f"Lower train.lr (now {params.train.lr:g}){' and train.module_lr' if params.train.module_lr else ''}."
        )
    distinct = len({vector.tobytes() for vector in examples.train[:20_000]})
    for number, size in enumerate(sizes, 1):
        if (used := metrics[f"codes_used_{number}"]) < min(size, distinct) / 10:
            raise InputError(
                f"Training collapsed: level {number} uses {used:.0f} of its {size} codes, so nothing is released. "
                + _collapse_advice(params)
            )
        distinct //= size  # a level that has told the items apart leaves the next one nothing to do


def _collapse_advice(params: Params) -> str:
    """The settings that can starve codes, where they differ from the defaults."""
    model, train = params.model, params.train
    remedies = {
        "set model.kmeans_init=true": not model.kmeans_init,
        "set model.revive=true": not model.revive,
        "set model.codebook_update=mean": model.codebook_update != "mean",
        f"lower train.lr (now {train.lr:g})": model.kind == "rqvae" and train.lr > SemanticParams().train.lr,
        "leave train.module_lr unset": bool(train.module_lr),
    }
    steps = ", and ".join(remedy for remedy, applies in remedies.items() if applies)
    return f"To keep codes in use, {steps or 'train for more epochs, or lower model.codebook_sizes'}."


def _data_hash(examples: Examples) -> str:
    arrays: list[Any] = [examples.train, examples.heldout]
    if given := examples.inheritance:
        arrays += [given.fixed, *given.items_by_code, given.move_costs, np.array([given.budget])]
    return array_hash(*arrays)[:12]
