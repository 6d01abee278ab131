"""Semantic IDs for a catalog: unique, good, reproducible and stable across retrains.

Names load on first use, so that the command line starts quickly.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from sidmill.errors import InputError, SidmillError
from sidmill.threads import share_the_machine
from sidmill.version import __version__

if TYPE_CHECKING:
    from sidmill.commands.add import add
    from sidmill.commands.fit import fit
    from sidmill.commands.recommend import Recommender
    from sidmill.lm.trie import Trie
    from sidmill.release.release import Release, load

share_the_machine()

_HOMES = {
    "Recommender": "commands.recommend",
    "Release": "release.release",
    "Trie": "lm.trie",
    "add": "commands.add",
    "fit": "commands.fit",
    "load": "release.release",
}

__all__ = ["InputError", "Recommender", "Release", "SidmillError", "Trie", "__version__", "add", "fit", "load"]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
