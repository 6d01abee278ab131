"""The kind of tokenizer and its levels, where the params leave them open. docs/method.md gives the reasons."""

import math
from collections.abc import Sequence

import numpy as np
import polars as pl

from sidmill.ids import groups
from sidmill.params import Params
from sidmill.params.model import FOR_RQVAE, ModelParams
from sidmill.release.lineage import item_prefixes
from sidmill.release.release import Release, prefix_levels

RQVAE_UP_TO = 250_000  # items
RQVAE_UP_TO_WITH_MANY_CODES = 100_000
MANY_CODES = 1024  # in one level
IDS_PER_ITEM = 16  # with fewer, too many items must take an ID far from their nearest codes


def with_choices(params: Params, items: pl.DataFrame, parent: Release | None) -> Params:
    """`params` with `model.kind` and `model.codebook_sizes` as given, as the parent's, or by the catalog's size."""
    if parent:
        return like_parent(params, parent)
    return _unless_given(params, kind_for(params, len(items)), sizes_for(params, _fullest_prefix(items)))


def like_parent(params: Params, parent: Release) -> Params:
    sizes = parent.manifest["codebook_sizes"][prefix_levels(parent) :]
    return _unless_given(params, parent.manifest["params"]["model"]["kind"], sizes)


def kind_for(params: Params, items: int) -> str:
    model, train = params.model, params.train
    tuned = FOR_RQVAE & model.model_dump(exclude_defaults=True).keys()
    if tuned or params.preset or train.init or train.module_init or train.module_lr:
        return "rqvae"
    most = RQVAE_UP_TO_WITH_MANY_CODES if max(model.codebook_sizes) > MANY_CODES else RQVAE_UP_TO
    return "rqvae" if items <= most else "rqkmeans"


def sizes_for(params: Params, items: int) -> tuple[int, ...]:
    """The default levels, and as many more as `items` need. Starting weights and `level_epochs` fix their number."""
    sizes = ModelParams().codebook_sizes
    if params.train.init or params.model.level_epochs:
        return sizes
    while math.prod(sizes) < IDS_PER_ITEM * items:
        sizes += sizes[-1:]
    return sizes


def _unless_given(params: Params, kind: str, sizes: Sequence[int]) -> Params:
    values = {"kind": kind, "codebook_sizes": sizes} | params.model.model_dump(exclude_unset=True)
    return params.model_copy(update={"model": ModelParams.parse(values, "model")})


def _fullest_prefix(items: pl.DataFrame) -> int:
    """The most items that the codebooks must tell apart: all of them, unless there are prefix columns."""
    return int(np.bincount(groups(item_prefixes(items, None)[0])).max())
