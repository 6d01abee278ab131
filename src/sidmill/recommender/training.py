"""Train a model afresh, or fine-tune one on a new release and log."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from sidmill.catalog.log import Log
from sidmill.catalog.split import FOR_GOOD, TEST, Split, learnable, newest, protocol, roles
from sidmill.errors import InputError
from sidmill.recommender.candidates import priors
from sidmill.recommender.cases import next_orders
from sidmill.recommender.evaluation import held_out_cases, metrics_after, model_metrics
from sidmill.recommender.items import Items
from sidmill.recommender.model import Model, Provenance
from sidmill.recommender.ranker import Lesson, Ranker, lessons
from sidmill.recommender.sources import SOURCES, Source
from sidmill.recommender.trainer import Arrays, Trainer
from sidmill.release.lineage import rows_in
from sidmill.release.release import Release
from sidmill.release.scratch import has_seen, scratch_ids

log = logging.getLogger("sidmill")

MOST_RANKER_CASES = 24_000
FEWEST_CUTS, MOST_CUTS = 3, 6  # a tenth of the log apart. More of them teach the ranker more seasons.
HIDDEN = 0.1  # the share of items that the ranker meets as new ones
MOST_GROWTH = 2  # a model is fine-tuned until the log is this many times the one that its ranker learnt from
MOST_MOVED = 0.5  # and only while less than this share of its items has another ID


def fit(release: Release, interactions: Log | None, trainer: Trainer, previous: Model | None = None) -> Model:
    """The model to keep for `release`, with every source and with its `metrics`.

    It is measured at a cut, and then trained on to the end, unless `prepare.split` holds rows back for good.
    """
    if interactions is None:
        raise InputError("The recommender needs interactions. Give --interactions, or set data.interactions.")
    split, seed = trainer.params.prepare.split, trainer.params.seed
    learnt, items = interactions.filter(learnable(interactions, split)), Items.from_release(release)
    if not has_sequences(learnt):
        cause = f'prepare.split "{split}" leaves' if split in FOR_GOOD else "the log has"
        raise InputError(
            f"The recommender needs a user with two or more training interactions, but {cause} none. Give a longer log."
        )
    if previous and (reason := _why_not_fine_tune(previous, release, len(learnt), trainer)):
        log.warning(f"Training afresh, not from recommender {previous.name}, as {reason}.")
        previous = None

    role = roles(interactions, split)
    earlier = learnt if split in FOR_GOOD else interactions.filter(role < TEST)
    test, how = held_out_cases(interactions, role, split)
    seen = has_seen(release, interactions, role == TEST, how["split"])
    metrics = _metrics_since(previous, items, interactions, seed) if previous and split not in FOR_GOOD else None
    start = previous
    if not has_sequences(earlier):
        test = test[:0]
    if not metrics and len(test) and (seen or split not in FOR_GOOD):
        at_cut = train_to_cut(release, earlier, trainer, scratch=seen)
        metrics = model_metrics(at_cut, earlier, test, how | {"scratch_ids": seen}, seed)
        start = previous or (replace(at_cut, sources=()) if seen else at_cut)  # only the ranker outlives scratch IDs
    if previous:
        items = replace(items, new=_still_new(previous, items, learnt))
    model = train(items, learnt, trainer, SOURCES, Ranker, start)

    times = (
        model.provenance.newest,
        (release.manifest["behaviour"] or {}).get("newest"),
        previous.provenance.newest if previous else None,
    )
    facts = {
        "previous": previous.name if previous else None,
        "newest": None if times[0] is None else max(time for time in times if time is not None),
        "split": split if split in FOR_GOOD and not seen else "auto",
    }
    metrics = metrics or model_metrics(model, earlier, test, how, seed)
    return replace(model, provenance=model.provenance.model_copy(update=facts), metrics=metrics)


def train_to_cut(release: Release, earlier: Log, trainer: Trainer, *, scratch: bool) -> Model:
    """A fresh model to measure, which knows only `earlier`. Ask for `scratch` IDs if the release's know more.

    A retriever of scratch IDs is thrown away, so it gets half the epochs.
    """
    items, params = Items.from_release(release), trainer.params
    if scratch:
        items = replace(items, ids=scratch_ids(release, earlier))
        halved = params.recommender.model_copy(update={"epochs": math.ceil(params.recommender.epochs / 2)})
        params = params.model_copy(update={"recommender": halved})
    return train(items, earlier, replace(trainer, params=params, trackers=()), SOURCES, Ranker)


def _still_new(previous: Model, items: Items, interactions: Log) -> np.ndarray:
    """An item that was added since the last fresh training stays new until somebody has it."""
    rows = rows_in(items.table["key"], previous.items.table)
    return ((rows < 0) | previous.items.new[rows]) & (np.bincount(interactions.item, minlength=len(items)) == 0)


def _metrics_since(previous: Model, items: Items, interactions: Log, seed: int) -> dict[str, Any] | None:
    """The figures of the model to fine-tune on the orders after its newest. With none of those, the ones it has."""
    metrics = previous.metrics
    if previous.provenance.newest is not None and interactions.time is not None:
        rows = rows_in(items.table["key"], previous.items.table)
        ids = np.where(rows[:, None] >= 0, previous.items.ids[rows], items.ids)  # the release's have seen those orders
        found = metrics_after(
            previous.move(replace(items, ids=ids), rows), interactions, previous.provenance.newest, seed
        )
        metrics = found if found["model"] else metrics
    if not metrics or not metrics["model"]:
        return None
    return metrics | {"protocol": {"measured_for": previous.name, **metrics["protocol"]}}


def train(
    items: Items,
    interactions: Log,
    trainer: Trainer,
    sources: Sequence[type[Source]],
    ranker: type[Ranker] | None,
    previous: Model | None = None,
) -> Model:
    """A model of all of `interactions`.

    For a ranker, the sources first learn the log up to each of a few cuts, and the ranker learns the orders after it.
    The sources then learn all. With `previous`, its ranker is kept, and that last step is the only one. The trainer's
    trackers follow the last step.
    """
    if ranker is None and len(sources) != 1:
        raise ValueError(f"The candidates of {len(sources)} sources need a ranker.")
    trained, start = (previous.ranker, previous.arrays()) if previous else (None, {})
    if ranker and not previous:
        trained, start = _train_ranker(items, interactions, replace(trainer, trackers=()), sources, ranker)
    provenance = Provenance(
        trained_on=items.release,
        previous=previous.name if previous else None,
        interactions=len(interactions),
        ranker_interactions=previous.provenance.ranker_interactions if previous else len(interactions),
        newest=newest(interactions),
        reading=interactions.reading,
    )
    return Model(items, _learn(sources, items, interactions, trainer, start), trained, trainer.model_params, provenance)


def _train_ranker(
    items: Items, interactions: Log, trainer: Trainer, kinds: Sequence[type[Source]], ranker: type[Ranker]
) -> tuple[Ranker, dict[str, Arrays]]:
    """The ranker, and what the sources learnt on the way."""
    rng, cuts = np.random.default_rng([trainer.params.seed, 1]), _cuts(interactions, trainer.params.prepare.split)
    start: dict[str, Arrays] = {}
    taught: list[Lesson] = []
    for before, until in cuts:
        if not has_sequences(earlier := interactions.filter(before)):
            continue
        # Some items pass for new ones, so that the ranker learns what those are worth.
        sources = _learn(kinds, replace(items, new=rng.random(len(items)) < HIDDEN), earlier, trainer, start)
        start = {source.name: source.arrays for source in sources}
        later = next_orders(interactions.filter(until), ~before[until], every=True, most=MOST_RANKER_CASES // len(cuts))
        taught += lessons(sources, later)
    return ranker.learn(priors(kinds), taught, trainer), start


def _cuts(interactions: Log, split: Split) -> list[tuple[np.ndarray, np.ndarray]]:
    """For each cut, masks of the rows before it and of those before the next. The ranker learns the orders between.

    The cuts are in time, and go back until they have enough orders. If the log has no times, or the model is judged by
    leave-one-out, there is one, before each user's last order.
    """
    split = split if split == "leave-one-out" else "auto"
    if (times := interactions.time) is None or protocol(interactions, split) != "time":
        return [(roles(interactions, split) < TEST, np.ones(len(interactions), bool))]
    count = np.clip(10 * MOST_RANKER_CASES // interactions.order_starts.sum(), FEWEST_CUTS, MOST_CUTS)
    ends = np.unique(np.quantile(times, np.arange(10 - count, 11) / 10, method="lower"))
    return [(times <= cut, times <= end) for cut, end in pairwise(ends)]


def _learn(
    kinds: Sequence[type[Source]], items: Items, interactions: Log, trainer: Trainer, start: Mapping[str, Arrays]
) -> list[Source]:
    params = trainer.model_params
    return [kind(items, kind.learn(items, interactions, trainer, start.get(kind.name)), params) for kind in kinds]


def has_sequences(interactions: Log) -> bool:
    return interactions.events["user"].n_unique() < len(interactions)


def _why_not_fine_tune(previous: Model, release: Release, interactions: int, trainer: Trainer) -> str | None:
    before, now = previous.params, trainer.model_params
    if changed := [name for name in ("width", "layers") if getattr(before, name) != getattr(now, name)]:
        return f"recommender.{changed[0]} has changed"
    if (split := trainer.params.prepare.split) in FOR_GOOD and previous.provenance.split not in (split, None):
        return f'it may have learnt rows that prepare.split "{split}" holds back'
    if previous.ranker is None or set(previous.ranker.features) != set(priors(SOURCES)):
        return "its ranker learnt other features than this version has"
    if not previous.has_codebooks(release):
        return "the codebook sizes have changed"
    if previous.share_moved(release, rows_in(release.table("ids")["key"], previous.items.table)) >= MOST_MOVED:
        return "most items have another ID"
    if interactions > MOST_GROWTH * (then := previous.provenance.ranker_interactions):
        return f"the log has grown from {then:,} interactions to {interactions:,}"
    return None
