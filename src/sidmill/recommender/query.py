"""A batch of histories, and which items may be recommended for each.

An item of one history among many is written as the pair `history * catalog_size + item`.
"""

from functools import cached_property, partial
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np

from sidmill.recommender.histories import CONTEXT, Histories, spans
from sidmill.search.scan import best_places, rising_order, scan

if TYPE_CHECKING:
    from sidmill.search.index import Index

REPEAT_CANDIDATES = 80  # or k, if that is more

Corpus: TypeAlias = "np.ndarray | Index"  # importing the second takes long, so only a large catalog does


class Lines(NamedTuple):
    """Every line of every history, oldest first."""

    history: np.ndarray
    row: np.ndarray  # of the histories' arrays
    pair: np.ndarray  # its place in `Query.seen`
    order: np.ndarray  # rises by one with each order of the batch
    lines_back: np.ndarray  # 0 for a history's last line
    orders_back: np.ndarray  # 0 for the lines of its last order


class Query:
    """No history is empty. An item is eligible if the mask `allowed` has it, and it is not barred or filtered."""

    def __init__(
        self,
        histories: Histories,
        catalog_size: int,
        filter_seen: bool,
        allowed: np.ndarray | None = None,
        k: int = 1,
        barred: Histories | None = None,
    ) -> None:
        self.histories, self.catalog_size, self.allowed, self.k = histories, catalog_size, allowed, k
        history, position = spans(histories.lengths)
        row, ends = histories.starts[history] + position, histories.lengths.cumsum()
        self.first_lines, self.last_lines = ends - histories.lengths, ends - 1
        self.seen, pair = distinct(history * catalog_size + histories.items[row])
        labels = row if histories.orders is None else histories.orders[row]
        order = ((np.diff(labels, prepend=0) != 0) | (position == 0)).cumsum()
        lines_back = histories.lengths[history] - 1 - position
        self.lines = Lines(history, row, pair, order, lines_back, order[self.last_lines][history] - order)
        self.barred = self.seen[:0] if barred is None else barred.pairs(catalog_size)
        unseen = self.barred[places_in(self.seen, self.barred) < 0]
        self.excluded = np.concatenate([self.seen, unseen]) if filter_seen else self.barred
        self.ages = np.arange(min(CONTEXT, histories.lengths.max()))
        latest = histories.items[(histories.stops[:, None] - 1 - self.ages).clip(0)]
        self.recent = np.where(self.ages < histories.lengths[:, None], latest, -1)  # (histories, ages), newest first

    def __len__(self) -> int:
        return len(self.histories)

    def decayed(self, decay: float) -> np.ndarray:
        """A weight for each column of `recent`, which falls by `decay` with each step back."""
        return np.float32(decay) ** self.ages.astype(np.float32)

    def pairs(self, items: np.ndarray) -> np.ndarray:
        """The pair of each of (histories, places) items."""
        return np.arange(len(self))[:, None] * self.catalog_size + items

    def summed(self, values: np.ndarray | None = None) -> np.ndarray:
        """For each of `seen`, the sum of its lines' `values`, or their number."""
        return np.bincount(self.lines.pair, values).astype(np.float32)

    def best(self, pairs: np.ndarray, scores: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Of rising pairs, each history's `count` best eligible items and their scores, and then -1 and -inf."""
        return self._best(pairs, scores, count, self.excluded)

    def nearest(
        self, wanted: np.ndarray, corpus: Corpus, count: int, items: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """As `best`, by the products of each history's vector of `wanted` with the rows of `corpus`.

        Those are of the whole catalog, or of the rising `items`.
        """
        search = partial(scan, wanted, corpus) if isinstance(corpus, np.ndarray) else partial(corpus.scan, wanted)
        history, excluded = np.divmod(self.excluded, self.catalog_size)
        if items is None:
            return search(count, exclude=(history, excluded), among=self.allowed)[::-1]
        if not len(items):
            return np.empty((len(self), 0), int), np.empty((len(self), 0), np.float32)
        places, among = places_in(items, excluded), None if self.allowed is None else self.allowed[items]
        scores, places = search(count, exclude=(history[places >= 0], places[places >= 0]), among=among)
        return np.where(places >= 0, items[places], -1), scores

    @cached_property
    def most_had(self) -> tuple[np.ndarray, np.ndarray]:
        """As `best`, the items that each history has most often and most lately, even where those are filtered."""
        scores = self.summed((1 + self.lines.lines_back / CONTEXT) ** -0.5)
        return self._best(self.seen, scores, max(REPEAT_CANDIDATES, self.k), self.barred)

    def _best(
        self, pairs: np.ndarray, scores: np.ndarray, count: int, excluded: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        owner = pairs // self.catalog_size
        items = pairs - owner * self.catalog_size  # five times as fast as `divmod`
        scores = scores.copy() if self.allowed is None else np.where(self.allowed[items], scores, -np.inf)
        places = places_in(pairs, excluded)
        scores[places[places >= 0]] = -np.inf
        places = best_places(owner, scores, len(self), count)
        return np.append(items, -1)[places], np.append(scores, np.float32(-np.inf))[places]


def distinct(pairs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`np.unique(pairs, return_inverse=True)`, in half the time."""
    order, places = rising_order(pairs), np.empty_like(pairs)
    firsts = np.diff(rising := pairs[order], prepend=-1) > 0
    places[order] = firsts.cumsum() - 1
    return rising[firsts], places


def places_in(rising: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """The place of each of `wanted` in `rising`, or -1."""
    if not len(rising):
        return np.full_like(wanted, -1)
    places = np.searchsorted(rising, wanted).clip(max=len(rising) - 1)
    return np.where(rising[places] == wanted, places, -1)
