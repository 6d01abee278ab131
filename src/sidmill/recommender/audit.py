"""Judge any set of IDs by the model that knows nothing else: the retriever as its only source, and no ranker."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from sidmill.catalog.log import Log
from sidmill.catalog.split import TEST, TRAIN, VALIDATION, roles
from sidmill.engine.tracker import Tracker
from sidmill.errors import InputError
from sidmill.params import Params
from sidmill.params.recommender import RecommenderParams
from sidmill.recommender.cases import next_orders
from sidmill.recommender.evaluation import evaluate, held_out_cases
from sidmill.recommender.histories import windows
from sidmill.recommender.items import Items
from sidmill.recommender.model import Model
from sidmill.recommender.ranker import Ranker
from sidmill.recommender.sources import SOURCES, Retriever
from sidmill.recommender.trainer import Trainer
from sidmill.recommender.training import train
from sidmill.release.release import Release
from sidmill.release.scratch import fitted_split, has_seen, scratch_ids

MOST_VALIDATION_CASES = 8192


def audit_ids(
    ids: Release | np.ndarray, interactions: Log | None, params: Params, work: Path, trackers: Sequence[Tracker] = ()
) -> dict[str, Any]:
    """The evaluation of a release, or of one row of integers per item, as "retriever" and perhaps "random_ids".

    If a release's IDs have seen the test rows, scratch IDs stand in. `trackers` do not follow the run on random IDs.
    """
    if interactions is None:
        raise InputError("The retriever needs interactions. Give --interactions, or set data.interactions.")
    release, codes = (ids, ids.ids) if isinstance(ids, Release) else (None, ids)
    split = params.prepare.split
    if release and split == "auto":
        split = fitted_split(release)
    _check(codes, interactions)
    role = roles(interactions, split)
    training, (test, how) = interactions.filter(role == TRAIN), held_out_cases(interactions, role, split)
    if not len(windows(training)) or not len(test):
        need = "two early interactions, and one with a late one" if how["split"] == "time" else "four orders"
        raise InputError(f'The retriever needs a user with at least {need}, as the split is "{how["split"]}".')
    if release and has_seen(release, interactions, role == TEST, how["split"]):
        codes, how["scratch_ids"] = scratch_ids(release, training), True

    known = role < TEST  # each case's target is then the first line of the next order, which is drawn by lot
    validation = next_orders(
        interactions.filter(known), role[known] == VALIDATION, every=True, most=MOST_VALIDATION_CASES
    ).histories
    trainer = Trainer(params, work, trackers, auditing=True, validation=validation)
    models = {"retriever": distilled(codes, training, trainer)}
    if params.recommender.audit.random_ids:
        models["random_ids"] = distilled(random_ids(codes, params.seed), training, replace(trainer, trackers=()))
    return evaluate(models, training, test, how, seed=params.seed)


def distilled(codes: np.ndarray, training: Log, trainer: Trainer) -> Model:
    """The retriever, taught by the rest of the recommender. That has no content but the IDs, so any IDs compare."""
    items, others = Items.from_codes(codes), [kind for kind in SOURCES if kind is not Retriever]
    defaults = trainer.params.model_copy(update={"recommender": RecommenderParams()})  # one teacher for any `beam`
    teacher = train(items, training, replace(trainer, params=defaults, trackers=()), others, Ranker)
    taught = replace(trainer, teacher=partial(teacher.rank, filter_seen=False))
    return train(items, training, taught, [Retriever], ranker=None)


def random_ids(codes: np.ndarray, seed: int) -> np.ndarray:
    """The same IDs, dealt to the items by lot: the trie and the collisions stay, and only the meaning goes."""
    return np.random.default_rng(seed).permutation(codes)


def _check(codes: np.ndarray, interactions: Log) -> None:
    if codes.ndim != 2 or not codes.size or codes.dtype.kind not in "iu":
        raise InputError(f"The retriever needs a row of integer codes per item, not {codes.dtype} of {codes.shape}.")
    if (highest := int(interactions.item.max(initial=0))) >= len(codes):
        raise InputError(f"The interactions name item {highest:,}, but only {len(codes):,} items have an ID.")
