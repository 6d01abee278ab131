"""The items that other users had near those of the history."""

from collections.abc import Mapping
from functools import cached_property, partial

import numpy as np
from scipy import sparse

from sidmill.catalog.cooccurrence import cooccurrence
from sidmill.catalog.log import Log
from sidmill.recommender.histories import spans
from sidmill.recommender.items import Items
from sidmill.recommender.query import Query, distinct, places_in
from sidmill.recommender.sources.contract import Features, Proposal, Source, highest
from sidmill.recommender.trainer import Arrays, Trainer

CANDIDATES = 48
WINDOW = 10  # two interactions of one user co-occur if they are at most this far apart
NEIGHBOURS = 64  # kept for each item
SHRINK = 20.0  # added to each item's count, so that two rare items that met once are not close neighbours
DECAY = 0.5  # the weight of an item in a history, relative to the one after it
UNIT = 0.01  # features are on a logarithmic scale above this strength
SUMS = ("last", "recent", "all", "follows_last", "follows_recent", "history_items")


class Cooccurrence(Source):
    """Its arrays are a sparse matrix. In order of item, each has `sizes[item]` rows of the other two.

    "neighbours" holds the other item. "strengths" holds how much the two go together, and how often the other follows.
    """

    name = "cooccurrence"
    features = (*SUMS, "highest_recent")
    prior = {"recent": 0.5}  # noqa: RUF012

    @classmethod
    def learn(cls, items: Items, interactions: Log, trainer: Trainer, previous: Arrays | None) -> Arrays:
        interactions = items.without_new(interactions)
        follows = cooccurrence(interactions, len(items), WINDOW, counted=trainer.supported(interactions))
        scale = (np.bincount(interactions.item, minlength=len(items)) + SHRINK).astype(np.float32)
        # The lot breaks ties, here and in every later ranking, since item numbers may tell of the future.
        lot = 1 + 1e-4 * np.random.default_rng(trainer.params.seed).random(len(items), np.float32)
        together = (follows + follows.T).tocoo()
        together.data *= (scale**-0.5)[together.row] * (lot * scale**-0.5)[together.col]
        kept, _ = top_entries(together, lot, NEIGHBOURS)
        rows, neighbours = together.row[kept], together.col[kept]
        forward = follows[neighbours, rows] if len(kept) else np.empty(0, np.float32)
        return {
            "sizes": np.bincount(rows, minlength=len(items)),
            "neighbours": neighbours.astype(np.int32),
            "strengths": np.stack([together.data[kept], forward / scale[rows]], 1),
        }

    def moved_arrays(self, items: Items, rows: np.ndarray) -> Arrays:
        known = np.flatnonzero(rows >= 0)
        places = np.full(len(self.items), -1, np.int32)
        places[rows[known]] = known
        owner, entries = self._entries(rows[known])
        neighbours = places[self.arrays["neighbours"][entries]]
        kept = neighbours >= 0
        return {
            "sizes": np.bincount(known[owner[kept]], minlength=len(items)),
            "neighbours": neighbours[kept],
            "strengths": self.arrays["strengths"][entries[kept]],
        }

    def propose(self, query: Query, earlier: Mapping[str, Proposal]) -> Proposal:
        history, age = np.nonzero(query.recent >= 0)
        owner, entries = self._entries(query.recent[history, age])
        pairs = history[owner] * len(self.items) + self.arrays["neighbours"][entries]
        pairs, pair = distinct(pairs)
        together, follows = self.arrays["strengths"].take(entries, 0).T
        last, recent, every = (query.decayed(decay)[age][owner] for decay in (0, DECAY, 1))
        terms = (together * last, together * recent, together, follows * last, follows * recent, UNIT * every)
        # One more column, of zeros, is for the items that co-occur with nothing in the history.
        sums = np.stack([np.bincount(pair, term, len(pairs) + 1) for term in terms], dtype=np.float32)
        scores = sums[SUMS.index("recent"), :-1] + 0.2 * sums[SUMS.index("all"), :-1]
        return Proposal(*query.best(pairs, scores, CANDIDATES), partial(_features, query, pairs, sums))

    @cached_property
    def together(self) -> sparse.csr_array:
        """(items, items): how much each item's neighbours go with it."""
        entries = self.arrays["strengths"][:, 0], self.arrays["neighbours"], np.append(0, self.arrays["sizes"].cumsum())
        return sparse.csr_array(entries, (len(self.items), len(self.items)), copy=True)

    def _entries(self, items: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For every neighbour of `items`: the place of its item in `items`, and its row of the arrays."""
        owner, place = spans(self.arrays["sizes"][items])
        return owner, self._starts[items][owner] + place

    @cached_property
    def _starts(self) -> np.ndarray:
        return self.arrays["sizes"].cumsum() - self.arrays["sizes"]


def _features(query: Query, pairs: np.ndarray, sums: np.ndarray, items: np.ndarray) -> Features:
    found = dict(zip(SUMS, np.log1p(sums.take(places_in(pairs, query.pairs(items)), 1) / UNIT), strict=True))
    return found | {"highest_recent": highest(found["recent"], items)}


def top_entries(entries: sparse.coo_array, standing: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Which entries are among the `count` largest of their row, and their places. The lower `standing` wins a tie."""
    # The bits of a positive float sort as it does, and float32 hides the rounding that depends on the order of a sum.
    keys = (entries.row.astype(np.int64) << 32) - entries.data.astype(np.float32).view(np.int32)
    order = np.lexsort((standing[entries.col], keys))
    _, place = spans(np.bincount(entries.row))
    return order[place < count], place[place < count]
