"""Evaluate a saved model on the part of a log that it has not learnt."""

from typing import Any

import numpy as np

from sidmill.catalog.log import Log
from sidmill.catalog.split import TRAIN, roles
from sidmill.errors import InputError
from sidmill.recommender.evaluation import held_out_cases, metrics_after, model_metrics
from sidmill.recommender.model import Model
from sidmill.recommender.table import instant


def on_unlearnt(model: Model, interactions: Log, after: int | None, seed: int) -> dict[str, Any]:
    """Its metrics on what leave-one-out held back, if that is how it learnt this very log, or else on later orders."""
    name, newest, dated = f"Recommender {model.name}", model.provenance.newest, interactions.dated
    if after is None and model.provenance.split in (None, "leave-one-out"):
        role = roles(interactions, "leave-one-out")
        training = interactions.filter(role == TRAIN)
        counts = model.arrays()["popularity"]["counts"][:, 0]
        if np.array_equal(np.bincount(training.item, minlength=len(counts)), counts):
            return model_metrics(model, training, *held_out_cases(interactions, role, "leave-one-out"), seed)
    if interactions.time is None:
        raise InputError(
            "The interactions have no times, so nothing tells which of them the recommender has learnt. Give a log "
            "with times, or see the figures that `recommender fit` wrote to its metrics.json."
        )
    if (cut := newest if after is None else after) is None:
        raise InputError(f"{name} does not record its newest interaction. Give that one's date with --after.")
    if newest is not None and cut < newest:
        raise InputError(f"{name} has learnt up to {instant(newest, dated)}. Give a later --after, or none.")
    if interactions.time.min() > cut:
        raise InputError(
            f"The interactions all come after {instant(cut, dated)}. Give the whole log: its earlier rows are the "
            "users' histories, and what the baselines learn."
        )
    if not (metrics := metrics_after(model, interactions, cut, seed))["model"]:
        raise InputError(
            f"No user with a history has an order after {instant(cut, dated)}, so there is nothing to test that the "
            "recommender has not learnt. Give a later log."
        )
    return metrics
