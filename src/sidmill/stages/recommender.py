"""Recommender: train the model that is kept, or carry one on to a new release and log, and score it."""

import logging
import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

from sidmill import engine
from sidmill.catalog.split import TEST, TRAIN, VALIDATION, Split, roles
from sidmill.engine.rng import preserved
from sidmill.engine.tracker import Tracker
from sidmill.errors import InputError
from sidmill.params import Params
from sidmill.params.run import RunParams
from sidmill.recommender.histories import Histories, cases, windows
from sidmill.recommender.metrics import gains, means
from sidmill.recommender.model import Facts, Items, Model, Weights, sources_of, tensors_of
from sidmill.recommender.ranker import Choices, Ranker, Ranking
from sidmill.recommender.recipe import Examples
from sidmill.recommender.usage import Usage
from sidmill.release.lineage import rows_in
from sidmill.release.release import Release
from sidmill.stages.identity import array_hash, code_hash
from sidmill.stages.recommend import MOST_TEST_CASES, groups_of, shared_params, train_retriever

log = logging.getLogger("sidmill")

MOST_RANKER_CASES = 16_384
FEWEST_CHOICES = 32  # with fewer, the ranker keeps its prior
HIDDEN = 0.1  # the share of items that the ranker meets as new ones
CARRY_EPOCHS, CARRY_RATE = 0.2, 0.5  # as shares of `recommender.epochs` and `recommender.lr`
MOST_GROWTH = 2  # a model is carried until the log is this many times the one that its ranker learnt from
MOST_MOVED = 0.5  # and only while at least the rest of its items keep their IDs


def fit_recommender(
    release: Release,
    interactions: pl.DataFrame | None,
    params: Params,
    work: Path,
    trackers: Sequence[Tracker] = (),
    previous: Model | None = None,
) -> Model:
    """A model of the interactions that `prepare.split` leaves for training, whose items are rows of `release`.

    The retriever learns all but the latest of them. The ranker learns on those, which its sources have then not seen.
    Last, the retriever is carried on over all. With `previous`, that last step is the only one. Each is a run in
    `<work>/<fingerprint>/`, which resumes and is not repeated. `trackers` follow the last.
    """
    if interactions is None:
        raise InputError("The recommender needs interactions. Give --interactions, or set data.interactions.")
    training = interactions.filter(roles(interactions, params.prepare.split) == TRAIN)
    everything = windows(training, np.full(len(training), TRAIN))
    if not len(everything):
        raise InputError(
            "The recommender needs a user with two or more training interactions, but "
            f'prepare.split "{params.prepare.split}" leaves none. Give a longer log.'
        )
    items, sizes, settings = Items.of(release), tuple(release.manifest["codebook_sizes"]), params.recommender
    if previous and (reason := _why_not_carry(previous, items, sizes, len(training), params)):
        log.warning(f"Training afresh, not from recommender {previous.name}, as {reason}.")
        previous = None

    def learn(stretches: Histories, start: Weights | None, trackers: Sequence[Tracker] = ()) -> Weights:
        carried = {"epochs": math.ceil(settings.epochs * CARRY_EPOCHS), "lr": settings.lr * CARRY_RATE}
        examples = Examples(items.ids, sizes, stretches, stretches[:0], tensors_of(start) if start else None)
        chosen = settings.model_copy(update=carried) if start else settings
        return _weights(train_retriever(examples, chosen, params, work, trackers), "network.")

    if previous:
        start, ranker, ranker_interactions = previous.retriever, previous.ranker, previous.facts.ranker_interactions
    else:
        role = _latest(training, params.prepare.split)
        earlier = windows(training, role)
        start = learn(earlier if len(earlier) else everything, None)
        usage = _with_hidden_items(training.filter(role == TRAIN), len(release), params.seed)
        held_back, choices = cases(training, role, VALIDATION, MOST_RANKER_CASES), None
        if len(earlier) and len(held_back):
            choices = Choices.of(sources_of(items, sizes, usage, start, settings), held_back)
        ranker, ranker_interactions = _train_ranker(choices, params, work), len(training)
    facts = Facts(
        release=release.name,
        trained_on=release.name,
        previous=previous.name if previous else None,
        codebook_sizes=sizes,
        interactions=len(training),
        ranker_interactions=ranker_interactions,
        params=settings,
    )
    usage = Usage.count(training, len(release), params.seed)
    return Model(facts, items, usage, learn(everything, start, trackers), ranker)


def score_recommender(model: Model, interactions: pl.DataFrame, split: Split, role: int = TEST) -> dict[str, float]:
    """Recall and NDCG on the held-out interactions of `role`, as `metrics.means` names them, and the number of "cases".

    The items of `interactions` are rows of the model's release. It is empty if `split` holds out no such case.
    """
    found = roles(interactions, split)
    if not len(held_out := cases(interactions, found, role, MOST_TEST_CASES)):
        return {}
    uses = np.bincount(interactions["item"].to_numpy()[found == TRAIN], minlength=len(model.items.ids))
    by_case = gains(model.rank(held_out, 10), held_out.targets)
    return means(by_case, groups_of(held_out, uses)) | {"cases": len(held_out)}


def _why_not_carry(previous: Model, items: Items, sizes: tuple[int, ...], count: int, params: Params) -> str | None:
    before, now = previous.facts.params, params.recommender
    if changed := [name for name in ("width", "layers", "filter_seen") if getattr(before, name) != getattr(now, name)]:
        return f"recommender.{changed[0]} has changed"
    if sizes != previous.facts.codebook_sizes:
        return "the codebook sizes have changed"
    rows = rows_in(items.table["key"], previous.items.table)
    if (items.ids[rows >= 0] != previous.items.ids[rows[rows >= 0]]).any(1).sum() >= MOST_MOVED * (rows >= 0).sum():
        return "most items have another ID"
    if count > MOST_GROWTH * previous.facts.ranker_interactions:
        return f"the log has grown from {previous.facts.ranker_interactions:,} interactions to {count:,}"
    return None


def _latest(training: pl.DataFrame, split: Split) -> np.ndarray:
    """VALIDATION for the rows that the ranker learns on, and TRAIN for the rest.

    They are the last tenth by time, or each user's last if that is how the model is judged or there are no times.
    """
    timed = split != "leave-one-out" and not training["time"].has_nulls() and training["time"].n_unique() > 10
    return np.where(roles(training, "time" if timed else "leave-one-out") == TEST, VALIDATION, TRAIN)


def _with_hidden_items(earlier: pl.DataFrame, items: int, seed: int) -> Usage:
    """Counts in which some items have only just been added, so that the ranker learns what new items are worth."""
    hidden = np.random.default_rng([seed, 1]).random(items) < HIDDEN
    usage = Usage.count(earlier.filter(~hidden[earlier["item"].to_numpy()]), items, seed)
    return usage.take(np.where(hidden, -1, np.arange(items)))


def _train_ranker(choices: Choices | None, params: Params, work: Path) -> Weights:
    if choices is None or len(choices.chosen) < max(FEWEST_CHOICES, params.runtime.workers):
        log.warning("The log is too short to learn a ranking from, so candidates are ranked by a fixed score.")
        with preserved():
            untrained = Ranker().state_dict()
        return {name: tensor.numpy() * (not name.startswith("hidden")) for name, tensor in untrained.items()}
    batch_size = max(64, params.runtime.workers)
    train = engine.TrainParams(epochs=10, batch_size=batch_size, lr=1e-2, weight_decay=0.1, schedule="linear")
    identity = {"data": array_hash(*vars(choices).values())[:12], "code": code_hash(Ranking)}
    run = RunParams(**shared_params(params), train=train)
    return _weights(engine.train(partial(Ranking, choices=choices), run, work, identity=identity), "ranker.")


def _weights(result: engine.Result, prefix: str) -> Weights:
    return {name.removeprefix(prefix): tensor.numpy().copy() for name, tensor in result.last.weights().items()}
