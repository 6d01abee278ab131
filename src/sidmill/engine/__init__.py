"""The one training loop. Write a `Recipe`, then call `train`.

Names load on first use, so that reading params does not import torch.
"""

# ruff: noqa: F401
from importlib import import_module
from typing import TYPE_CHECKING, Any

from sidmill.params.run import RunParams, TrainParams

if TYPE_CHECKING:
    from sidmill.engine.data import Data, Rows
    from sidmill.engine.files import FileLists
    from sidmill.engine.launch import train
    from sidmill.engine.pruning import prune
    from sidmill.engine.ranks import gather_over_ranks, rank_share, sum_over_ranks
    from sidmill.engine.recipe import Headline, Progress, Recipe
    from sidmill.engine.retention import Watch
    from sidmill.engine.run import Result

_MODULES = {
    "data": ("Data", "Rows"),
    "files": ("FileLists",),
    "launch": ("train",),
    "pruning": ("prune",),
    "ranks": ("gather_over_ranks", "rank_share", "sum_over_ranks"),
    "recipe": ("Headline", "Progress", "Recipe"),
    "retention": ("Watch",),
    "run": ("Result",),
}
_MODULE_OF = {name: module for module, names in _MODULES.items() for name in names}
__all__ = sorted([*_MODULE_OF, "RunParams", "TrainParams"])


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULE_OF[name]}"), name)
