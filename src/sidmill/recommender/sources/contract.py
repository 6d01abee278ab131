"""What a source of candidates must do. `tests/recommender/test_sources.py` holds every source to it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import ClassVar, NamedTuple, Self

import numpy as np

from sidmill.catalog.log import Log
from sidmill.params.recommender import ModelParams
from sidmill.recommender.items import Items
from sidmill.recommender.query import Query
from sidmill.recommender.trainer import Arrays, Trainer

FLOOR = -20.0  # no feature is lower

Features = dict[str, np.ndarray]  # each is (histories, places), or (histories, 1) if it describes the history


class Proposal(NamedTuple):
    items: np.ndarray  # (histories, places): eligible, distinct and best first, with -1 in empty places
    scores: np.ndarray  # the source's own, which rank the items if there is no ranker. -inf in empty places
    features: Callable[[np.ndarray], Features]  # of any (histories, places) items, whichever source proposed them


class Source(ABC):
    """Proposes candidates for histories, and describes every candidate to the ranker.

    `arrays` are all that it has learnt, and are saved as `<name>.safetensors`. No feature may name an item or a
    direction of the content's space, so that a ranker outlives the catalog that it learnt on.
    """

    name: ClassVar[str]
    features: ClassVar[tuple[str, ...]]
    prior: ClassVar[Mapping[str, float]] = {}  # the weights of some features before the ranker has learnt anything

    def __init__(self, items: Items, arrays: Arrays, params: ModelParams) -> None:
        self.items, self.arrays, self.params = items, arrays, params

    @classmethod
    @abstractmethod
    def learn(cls, items: Items, interactions: Log, trainer: Trainer, previous: Arrays | None) -> Arrays:
        """The arrays for a log. `previous` are those of an earlier model, of any catalog, which it may fine-tune.

        The log may name items that are marked as new. Nothing that it says of them may show in a proposal.
        """

    @abstractmethod
    def propose(self, query: Query, earlier: Mapping[str, Proposal]) -> Proposal:
        """`earlier` holds the proposals of the sources before this one, by name."""

    @abstractmethod
    def moved_arrays(self, items: Items, rows: np.ndarray) -> Arrays:
        """The arrays for another catalog, whose item `n` is `rows[n]` here, or is new where that is -1."""

    def move(self, items: Items, rows: np.ndarray) -> Self:
        return type(self)(items, self.moved_arrays(items, rows), self.params)

    @property
    def histories_at_once(self) -> int:
        """The most in one query."""
        return 128


def highest(values: np.ndarray, items: np.ndarray) -> np.ndarray:
    """A feature of each history: the highest of `values` among its candidates."""
    return values.max(1, keepdims=True, where=items >= 0, initial=FLOOR)


def unit(vectors: np.ndarray) -> np.ndarray:
    vectors = vectors.astype(np.float32)
    vectors /= np.sqrt(np.einsum("...d,...d->...", vectors, vectors)).clip(1e-12)[..., None]
    return vectors
