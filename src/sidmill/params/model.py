"""The `model:` and `train:` sections for semantic IDs. Importing them does not import torch."""

import math
from itertools import dropwhile
from typing import Annotated, Any, Literal

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from sidmill.params.run import Fraction, RunParams, TrainParams
from sidmill.params.section import Section

MAX_LEVELS = 26  # one letter each
MAX_CODES = 65_536
MAX_WIDTH = 16_384
WIDEST_DEFAULT_LATENT = 384
IDS_PER_ITEM = 4  # the least that the codes in use should offer, so that an item finds a free ID near its own

Width = Annotated[int, Field(ge=1, le=MAX_WIDTH)]


class ModelParams(Section):
    """A list with one entry per level may stop short: the levels after it get 0."""

    # Unless these two are given, a large catalog or a parent release changes them: see stages/choice.py.
    kind: Literal["rqvae", "rqkmeans"] = "rqvae"
    codebook_sizes: tuple[Annotated[int, Field(ge=1, le=MAX_CODES)], ...] = Field(
        default=(256, 256, 256), min_length=1, max_length=MAX_LEVELS
    )
    items_per_code: PositiveInt | None = 16  # with fewer, some codes stay spare: see `codes_to_use`
    prefix_columns: tuple[str, ...] = ()  # each gives a leading token, before those of the codebooks
    sample_per_code: PositiveInt | None = 256  # train on at most this many items per code of the largest level
    kmeans_init: bool = True
    kmeans_iterations: PositiveInt | None = None  # if unset, a few: training goes on from there
    level_epochs: tuple[NonNegativeInt, ...] = ()  # the epoch at which each level is switched on
    reinit_every: PositiveInt | None = None  # epochs between k-means restarts of the first codebook
    sinkhorn_epsilons: tuple[NonNegativeFloat, ...] = ()
    sinkhorn_iterations: PositiveInt = 50
    revive: bool = True
    anneal: Fraction = 0.85  # the share of training in which later codebooks get noise, ever less

    # The rest, from `layers` on, is for rqvae alone.
    layers: tuple[Width, ...] = ()  # the encoder's hidden widths; the decoder mirrors them
    latent_size: Width | None = None  # if unset, the vectors' size, up to 384
    dropout: Fraction = 0.0
    batch_norm: bool = False
    loss: Literal["mse", "l1"] = "mse"
    codebook_update: Literal["mean", "gradient"] = "mean"
    quantization_weight: NonNegativeFloat = 1.0
    beta: NonNegativeFloat = 0.25
    neighbour_weight: NonNegativeFloat = 1.0  # 0 takes the nearest first code, with no router
    router_up_to: PositiveInt | None = 1024  # items per first code; with more, a router keeps no more neighbours
    kl_weights: tuple[NonNegativeFloat, ...] = (0.08,)

    @field_validator("prefix_columns", mode="before")
    @classmethod
    def _one_name_is_a_list(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value or ()

    @model_validator(mode="after")
    def _fits_the_levels(self) -> "ModelParams":
        if len(self.prefix_columns) + len(self.codebook_sizes) > MAX_LEVELS:
            raise ValueError(f"prefix_columns and codebook_sizes together may have {MAX_LEVELS} entries.")
        if len(set(self.prefix_columns)) < len(self.prefix_columns):
            raise ValueError("prefix_columns names a column twice.")
        for name in ("level_epochs", "sinkhorn_epsilons", "kl_weights"):
            if len(getattr(self, name)) > len(self.codebook_sizes):
                raise ValueError(f"{name} has more entries than there are levels ({len(self.codebook_sizes)}).")
        starts = self.level_epochs
        if starts and (len(starts) < len(self.codebook_sizes) or starts[0] or list(starts) != sorted(starts)):
            raise ValueError("level_epochs must give an epoch for every level, from 0 and never falling.")
        return self

    @property
    def routed(self) -> bool:
        return self.kind == "rqvae" and self.neighbour_weight > 0


FOR_RQVAE = frozenset(dropwhile(lambda name: name != "layers", ModelParams.model_fields))


class SemanticTrainParams(TrainParams):
    epochs: PositiveInt | None = None  # type: ignore[assignment]  # if unset, see `default_epochs`
    batch_size: PositiveInt | None = None  # type: ignore[assignment]  # if unset, see `default_batch_size`
    lr: PositiveFloat = 1e-3
    clip: PositiveFloat | None = 1.0
    schedule: Literal["constant", "linear", "cosine", "milestones"] = "linear"

    @model_validator(mode="after")
    def _no_own_classes(self) -> "SemanticTrainParams":
        if self.module_class:
            raise ValueError("module_class is for other recipes, since a release must load anywhere. Remove it.")
        return self


class SemanticParams(RunParams):
    model: ModelParams = ModelParams()
    train: SemanticTrainParams = SemanticTrainParams()


def codes_to_use(model: ModelParams, items: int) -> tuple[int, ...]:
    """How many of each level's codes a catalog can fill. The rest stay spare until it grows."""
    sizes = model.codebook_sizes
    if not model.items_per_code:
        return sizes
    filled = items / model.items_per_code
    # Only the first code keeps similar items together, and in a sparse catalog they lie far apart. So the emptier its
    # codebook would be, the more items a first code gets, up to four times as many.
    wanted = [filled * max(filled / sizes[0], 1 / 4), *[filled] * (len(sizes) - 1)]
    used = [min(math.ceil(count), size) for count, size in zip(wanted, sizes, strict=True)]
    while math.prod(used) < min(IDS_PER_ITEM * items, math.prod(sizes)):
        used[min((level for level, size in enumerate(sizes) if used[level] < size), key=used.__getitem__)] += 1
    return tuple(used)


def default_examples(model: ModelParams, items: int) -> int:
    """How many items training sees in all, counting repeats. docs/method.md has a table.

    Each code sees a fixed number while that is cheap. An example costs in proportion to the codes, so with more of them
    the work stays fixed, until codes would see too few. A large catalog can afford a third of a pass more.
    """
    size, factor = max(model.codebook_sizes), 2 if model.kind == "rqvae" else 1
    plenty = min((2000 if model.kind == "rqvae" else 750) * size, factor * 2**29 // size)
    return max(plenty, factor * 24 * size, min(items // 3, 64 * size))


def default_epochs(model: ModelParams, items: int, sampled: int) -> int:
    return max(model.level_epochs, default=0) + min(max(round(default_examples(model, items) / sampled), 1), 100)


def default_batch_size(model: ModelParams, sampled: int) -> int:
    """Every step works through the whole codebooks, which a large batch repays. Gradients need many steps instead."""
    size = max(model.codebook_sizes)
    return max(1024, size // 2 if model.kind == "rqvae" else min(sampled // 16, max(4096, 2 * size)))


LCREC: dict[str, Any] = {
    "model": {
        "codebook_sizes": [256, 256, 256, 256],
        "items_per_code": None,
        "sample_per_code": None,
        "kmeans_iterations": 100,
        "sinkhorn_epsilons": [0, 0, 0, 0.003],
        "anneal": 0,
        "layers": [2048, 1024, 512, 256, 128, 64],
        "latent_size": 32,
        "codebook_update": "gradient",
        "neighbour_weight": 0,
        "kl_weights": [],
    },
    "train": {"epochs": 10_000, "batch_size": 1024, "weight_decay": 1e-4, "warmup_epochs": 50, "eval_every_epochs": 50},
    "checkpoint": {"keep_newest": 5, "keep_best": 5},
}

STAGED: dict[str, Any] = {
    "model": {"codebook_sizes": [256, 256, 256, 256], "level_epochs": [0, 5, 10, 15], "reinit_every": 17},
}
