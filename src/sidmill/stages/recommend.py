"""Recommend: train a generative retriever on a set of IDs, and score it beside baselines on held-out interactions."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import torch

from sidmill import engine
from sidmill.catalog.split import TEST, TRAIN, VALIDATION, roles
from sidmill.engine.rng import preserved
from sidmill.engine.tracker import Tracker
from sidmill.errors import InputError
from sidmill.hardware import fast_at_bfloat16, local_device
from sidmill.params import Params
from sidmill.params.retriever import NetworkParams, RetrieverRun
from sidmill.recommender import baselines
from sidmill.recommender.histories import CONTEXT, Histories, cases, windows
from sidmill.recommender.metrics import NAMES, gains, means
from sidmill.recommender.recipe import Examples, Retriever
from sidmill.recommender.trie import without_gaps
from sidmill.stages.identity import array_hash, code_hash

MOST_TEST_CASES = 50_000
MOST_VALIDATION_CASES = 8192
MOST_ROWS_PER_EPOCH = 50_000
ROWS_PER_BATCH = 64
EVALUATIONS = 4
METHODS = {"retriever": "retriever", "random_ids": "on random IDs", "item_knn": "item-kNN", "popularity": "popularity"}


def recommend(
    codes: np.ndarray, interactions: pl.DataFrame | None, params: Params, work: Path, trackers: Sequence[Tracker] = ()
) -> dict[str, Any]:
    """How well `codes`, one row of integers per item, recommend the test interactions of `prepare.split`.

    `interactions` is as `read_interactions` gives it. Training runs in `<work>/<fingerprint>/`, resumes there, and is
    not repeated once it has finished. `trackers` follow the run on `codes`, not the one on random IDs.

    The result has "retriever", "item_knn", "popularity" and, with `retriever.random_ids`, "random_ids". Each holds
    recall_5, recall_10, ndcg_5 and ndcg_10, and the same with "rare_" and "cold_" in front if there are such cases.
    "protocol" says what was measured.
    """
    split, settings = params.prepare.split, params.retriever
    if interactions is None:
        raise InputError("The retriever needs interactions. Give --interactions, or set data.interactions.")
    _check(codes, interactions, params)
    role = roles(interactions, split)
    train, test = windows(interactions, role), cases(interactions, role, TEST, MOST_TEST_CASES)
    if not len(train) or not len(test):
        need = "four interactions" if split == "leave-one-out" else "two early interactions, and one with a late one"
        raise InputError(f'The retriever needs a user with at least {need}, as prepare.split is "{split}".')
    validation = cases(interactions, role, VALIDATION, MOST_VALIDATION_CASES)
    uses = np.bincount(train.items, minlength=len(codes))
    groups, (codes, sizes) = groups_of(test, uses), without_gaps(codes)

    found = {"retriever": _retrieve(Examples(codes, sizes, train, validation), test, params, work, trackers)}
    if settings.random_ids:
        examples = Examples(random_ids(codes, params.seed), sizes, train, validation)
        found["random_ids"] = _retrieve(examples, test, params, work, ())
    popular = baselines.by_popularity(uses, params.seed)
    nearest = baselines.item_knn(baselines.similarities(train, popular), popular, test, settings.filter_seen)
    found["item_knn"] = gains(nearest, test.targets)
    found["popularity"] = gains(baselines.popularity(popular, test, settings.filter_seen), test.targets)
    protocol = {
        "split": split,
        "filter_seen": settings.filter_seen,
        "items": len(codes),
        "training_interactions": int((role == TRAIN).sum()),
        "cases": len(test),
        "repeat_cases": test.repeats(),
        "rare_cases": int(groups["rare"].sum()),
        "rare_uses": int(np.median(uses)),
        "cold_cases": int(groups["cold"].sum()),
    }
    return {name: means(by_case, groups) for name, by_case in found.items()} | {"protocol": protocol}


def groups_of(test: Histories, uses: np.ndarray) -> dict[str, np.ndarray]:
    """Rare cases are those whose item is used no more than the median one in training, and cold ones never."""
    return {"rare": uses[test.targets] <= int(np.median(uses)), "cold": uses[test.targets] == 0}


def table(result: Mapping[str, Any]) -> str:
    """The result of `recommend` as lines of text."""
    protocol, names = result["protocol"], [*NAMES, "rare_recall_10", "rare_ndcg_10", "cold_recall_10"]
    labels = [name.replace("_", " ", name.count("_") - 1).replace("_", "@").replace("ndcg", "NDCG") for name in names]
    lines = [
        f"Next item among {protocol['items']:,}: {protocol['cases']:,} test cases, {protocol['split']} split, "
        f"seen items {'filtered' if protocol['filter_seen'] else 'allowed'}",
        "",
        f"  {'':<13}  {'  '.join(labels)}",
    ]
    for method in filter(result.__contains__, METHODS):
        cells = (f"{result[method][name]:.4f}" if name in result[method] else "-" for name in names)
        lines.append(f"  {METHODS[method]:<13}  {'  '.join(map(str.rjust, cells, map(len, labels)))}")
    lines += [
        "",
        f"  Rare: {protocol['rare_cases']:,} cases whose item has at most {protocol['rare_uses']:,} training use(s).",
        f"  Cold: {protocol['cold_cases']:,} cases whose item has none, and is known by its ID alone.",
    ]
    if protocol["filter_seen"] and (repeats := protocol["repeat_cases"]):
        lines.append(f"  {repeats:,} cases repeat a seen item. Set retriever.filter_seen=false to let them be hit.")
    return "\n".join(lines)


def random_ids(codes: np.ndarray, seed: int) -> np.ndarray:
    """The same IDs, dealt to the items by lot: the trie and the collisions stay, and only the meaning goes."""
    return np.random.default_rng(seed).permutation(codes)


def _check(codes: np.ndarray, interactions: pl.DataFrame, params: Params) -> None:
    if codes.ndim != 2 or not codes.size or codes.dtype.kind not in "iu":
        raise InputError(f"The retriever needs a row of integer codes per item, not {codes.dtype} of {codes.shape}.")
    if (highest := int(interactions["item"].to_numpy().max(initial=0))) >= len(codes):
        raise InputError(f"The interactions name item {highest:,}, but only {len(codes):,} items have an ID.")
    if params.prepare.split == "none":
        raise InputError('prepare.split is "none", so nothing is held out to test the retriever. Use "leave-one-out".')


def _retrieve(
    examples: Examples, test: Histories, params: Params, work: Path, trackers: Sequence[Tracker]
) -> dict[str, np.ndarray]:
    result, device = train_retriever(examples, params.retriever, params, work, trackers), local_device(params)
    with preserved():
        retriever = Retriever(_run_params(params.retriever, params, examples, device), examples)
    retriever.load_state_dict(result.best.get("best", result.last).weights())
    return retriever.to(device).eval().judge(test, params.retriever.beam, params.retriever.filter_seen)


def train_retriever(
    examples: Examples, settings: NetworkParams, params: Params, work: Path, trackers: Sequence[Tracker]
) -> engine.Result:
    run = _run_params(settings, params, examples, local_device(params))
    identity = {"data": _data_hash(examples), "code": code_hash(Retriever)}
    return engine.train(partial(Retriever, examples=examples), run, work, identity=identity, trackers=trackers)


def shared_params(params: Params) -> dict[str, Any]:
    """What every run takes from the user's params."""
    return {name: getattr(params, name) for name in ("seed", "checkpoint", "runtime", "tracking")}


def _run_params(settings: NetworkParams, params: Params, examples: Examples, device: torch.device) -> RetrieverRun:
    rows = math.ceil(examples.windows.lengths.sum() / CONTEXT)
    train = engine.TrainParams(
        epochs=settings.epochs,
        batch_size=max(min(rows // 32, ROWS_PER_BATCH), 4, params.runtime.workers),  # many steps on a small log
        items_per_epoch=MOST_ROWS_PER_EPOCH,
        lr=settings.lr,
        weight_decay=0.1,
        betas=(0.9, 0.98),
        clip=1.0,
        precision="bf16" if fast_at_bfloat16(device) else "fp32",
        schedule="linear",
        warmup_epochs=settings.epochs / 20,
        eval_every_epochs=math.ceil(settings.epochs / EVALUATIONS),
    )
    return RetrieverRun(**shared_params(params), train=train, width=settings.width, layers=settings.layers)


def _data_hash(examples: Examples) -> str:
    arrays = [examples.codes, np.array(examples.sizes), *vars(examples.windows).values()]
    arrays = [each.astype(np.int64) for each in (*arrays, *vars(examples.validation).values())]
    arrays += [tensor.numpy() for _, tensor in sorted((examples.start or {}).items())]
    return array_hash(np.array([each.size for each in arrays]), *arrays)[:12]
