"""All the sections of `params.yaml` as one model, and the small sections that need no file of their own."""

import logging
from collections.abc import Mapping
from copy import deepcopy
from typing import Any, Literal

from pydantic import Field, NonNegativeFloat, PositiveInt

from sidmill.migrate.params import FORMAT_VERSION, current
from sidmill.params.data import DataParams, EncoderParams
from sidmill.params.model import LCREC, STAGED, SemanticParams
from sidmill.params.reading import overlay
from sidmill.params.recommender import RecommenderParams
from sidmill.params.section import Section

log = logging.getLogger("sidmill")

PRESETS = {"lcrec": LCREC, "staged": STAGED}

SWEEP = {"model": {"kind": ["rqvae", "rqkmeans"], "codebook_sizes": [[64, 64, 64], [256, 256, 256]]}}

Gated = Literal["explained_variance", "neighbour_recall", "next_item_recall", "recall_10", "ndcg_10"]
TOLERANCES: dict[Gated, float] = {"explained_variance": 0.01, "neighbour_recall": 0.01}


class PrepareParams(Section):
    holdout: float = Field(default=0.02, ge=0, le=0.9)  # the share of items that training never sees
    split: Literal["auto", "leave-one-out", "time", "none"] = "auto"  # the middle two hold interactions back for good
    collaborative_weight: float = Field(default=0.6, ge=0, le=1)  # how far interactions turn a vector from its content


class ReleaseParams(Section):
    select: Literal["best-loss", "best-collision"] = "best-loss"
    previous: str | None = None  # the release whose IDs to keep
    max_churn: float = Field(default=0.05, ge=0, le=1)  # the share of surviving items whose ID may change
    max_retired: float = Field(default=0.25, ge=0, le=1)  # the share of the parent's items that a catalog may lack
    pinned: tuple[str, ...] | None = None  # keys whose ID may not change; None keeps the parent's
    reserve: tuple[str, ...] | None = None  # other releases that were in use, whose IDs no other item may get
    reassign_edited: bool = False  # an edit that changes an item's first code gives it a new ID, beyond max_churn


class PruneParams(Section):
    keep_runs: PositiveInt = 3  # a run is superseded once this many finished runs were used more recently
    keep_releases: PositiveInt | None = 30  # the earlier champions that stay for rollbacks; None keeps all


class RetrainParams(Section):
    cron: str = "0 3 * * *"  # in UTC
    max_drift: NonNegativeFloat = 0.01  # the share of the vectors' variance that may be lost before a retrain
    notify: str | None = None  # the Prefect block, as "slack-webhook/ml", that hears of a refusal or failure
    # Past these shares of the champion's items and interactions, the data is taken to be broken.
    max_added: NonNegativeFloat = 1.0
    max_emptied: NonNegativeFloat = 0.05
    max_lost_interactions: NonNegativeFloat = 0.2
    max_recall_loss: float = 0.005  # of Recall@10, by a new recommender against the champion's on today's data
    # How far below the champion a retrained release may score. Less than 0 demands a gain.
    tolerances: dict[Gated, float] = Field(default_factory=TOLERANCES.copy)


class Params(SemanticParams):
    format_version: int = FORMAT_VERSION
    preset: Literal["lcrec", "staged"] | None = None
    data: DataParams = DataParams()
    encoder: EncoderParams = EncoderParams()
    prepare: PrepareParams = PrepareParams()
    release: ReleaseParams = ReleaseParams()
    recommender: RecommenderParams = RecommenderParams()
    prune: PruneParams = PruneParams()
    retrain: RetrainParams = RetrainParams()
    sweep: dict[str, Any] = Field(default_factory=lambda: deepcopy(SWEEP))  # like the params, but with lists of values


def parse(values: Mapping[str, Any], source: str = "params", inherited: Mapping[str, Any] | None = None) -> Params:
    """`values` over the preset that they name, over `inherited`, over the defaults."""
    values = current(overlay({}, values), source)
    preset = PRESETS.get(str(values.get("preset")), {})
    if beaten := [name for name, value in _leaves(preset).items() if _leaves(values).get(name, value) != value]:
        log.info(f"{source} sets {', '.join(beaten)} in place of the preset's.")
    return Params.parse(overlay(overlay(current(inherited or {}), preset), values), source)


def _leaves(values: Mapping[str, Any]) -> dict[str, Any]:
    sections = {name: section for name, section in values.items() if isinstance(section, Mapping)}
    return {f"{name}.{key}": value for name, section in sections.items() for key, value in section.items()}
