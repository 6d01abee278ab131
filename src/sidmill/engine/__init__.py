"""The one training loop. Write a `Recipe`, then call `train`.

Names load on first use, so that reading params does not import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from sidmill.params.run import RunParams, TrainParams

if TYPE_CHECKING:
    from sidmill.engine.data import Data, Rows
    from sidmill.engine.launch import train
    from sidmill.engine.pruning import prune
    from sidmill.engine.ranks import gather_over_ranks, rank_share, sum_over_ranks
    from sidmill.engine.recipe import Headline, Progress, Recipe
    from sidmill.engine.retention import Watch
    from sidmill.engine.run import Result

_HOMES = {
    "Data": "data",
    "Headline": "recipe",
    "Progress": "recipe",
    "Recipe": "recipe",
    "Result": "run",
    "Rows": "data",
    "Watch": "retention",
    "gather_over_ranks": "ranks",
    "prune": "pruning",
    "rank_share": "ranks",
    "sum_over_ranks": "ranks",
    "train": "launch",
}

__all__ = [
    "Data",
    "Headline",
    "Progress",
    "Recipe",
    "Result",
    "Rows",
    "RunParams",
    "TrainParams",
    "Watch",
    "gather_over_ranks",
    "prune",
    "rank_share",
    "sum_over_ranks",
    "train",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
