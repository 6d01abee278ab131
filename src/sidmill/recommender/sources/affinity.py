"""The new items whose content goes with the history's, by what the log shows of which content follows which."""

from collections.abc import Mapping
from functools import cached_property, partial

import numpy as np

from sidmill.catalog.cooccurrence import cooccurrence
from sidmill.catalog.log import Log
from sidmill.recommender.items import Items
from sidmill.recommender.query import Corpus, Query
from sidmill.recommender.sources.contract import Features, Proposal, Source, unit
from sidmill.recommender.sources.corpus import searchable
from sidmill.recommender.trainer import Arrays, Trainer

CANDIDATES = 12
WINDOW = 3
RIDGE = 0.3  # as a share of the content's mean variance
DECAYS = {"recent": 0.5, "all": 0.95}
SAMPLE = 20_000  # items by which two releases' content is aligned


class Affinity(Source):
    """Two linear maps of content, which serve an item that nobody has had.

    With the unit vectors `a` and `b`, `a @ follows @ b` estimates how much more often than by chance `b` follows `a`,
    and `appeal @ b` how much `b` is used.
    """

    name = "affinity"
    features = (*DECAYS, "appeal")

    @classmethod
    def learn(cls, items: Items, interactions: Log, trainer: Trainer, previous: Arrays | None) -> Arrays:
        interactions = items.without_new(interactions)
        counts = cooccurrence(interactions, len(items), WINDOW, counted=trainer.supported(interactions)).sqrt()
        vectors, total = unit(items.content), max(counts.sum(), 1)
        shares = ((counts.sum(0) + counts.sum(1)) / (2 * total)).astype(np.float32)
        centred = vectors - shares @ vectors
        inverse = _ridge_inverse(centred.T @ (centred * shares[:, None]))
        follows = inverse @ ((counts @ centred).T @ centred / total) @ inverse

        known = vectors[~items.new] - vectors[~items.new].mean(0)
        uses = np.log1p(np.bincount(interactions.item, minlength=len(items))[~items.new], dtype=np.float32)
        appeal = _ridge_inverse(known.T @ known / len(known)) @ (uses @ known / len(known))
        return {"follows": follows.astype(np.float32), "appeal": appeal.astype(np.float32)}

    def moved_arrays(self, items: Items, rows: np.ndarray) -> Arrays:
        """A retrained release has other axes of content, which the items of both translate."""
        shared = np.flatnonzero(rows >= 0)
        shared = shared[:: len(shared) // SAMPLE + 1]
        now, before = items.content[shared], self.items.content[rows[shared]]
        if np.array_equal(now, before):
            return self.arrays
        turn = np.linalg.lstsq(unit(now), unit(before), rcond=1e-3)[0]
        return {"follows": turn @ self.arrays["follows"] @ turn.T, "appeal": turn @ self.arrays["appeal"]}

    def propose(self, query: Query, earlier: Mapping[str, Proposal]) -> Proposal:
        wanted, (new, corpus) = self._wanted(query), self._new
        return Proposal(*query.nearest(wanted.sum(1), corpus, CANDIDATES, new), partial(self._features, wanted))

    def _wanted(self, query: Query) -> np.ndarray:
        """(histories, features, dimensions)."""
        past = self.items.vectors(query.recent) * (query.recent >= 0)[:, :, None]
        means = np.stack([unit(query.decayed(decay) @ past) for decay in DECAYS.values()], 1)
        appeal = np.broadcast_to(self.arrays["appeal"], (len(query), 1, past.shape[2]))
        return np.concatenate([means @ self.arrays["follows"], appeal], 1)

    @cached_property
    def _new(self) -> tuple[np.ndarray, Corpus]:
        items, new = self.items, np.flatnonzero(self.items.new)
        return new, searchable(items.content[new], items.ids[new], lambda query: self._wanted(query).sum(1), items)

    def _features(self, wanted: np.ndarray, items: np.ndarray) -> Features:
        products = wanted @ self.items.vectors(items).swapaxes(1, 2)
        return dict(zip(self.features, np.arcsinh(products).swapaxes(0, 1), strict=True))


def _ridge_inverse(covariance: np.ndarray) -> np.ndarray:
    return np.linalg.inv(covariance + (RIDGE * covariance.diagonal().mean() + 1e-6) * np.eye(len(covariance)))
