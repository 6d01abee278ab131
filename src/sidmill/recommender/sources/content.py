"""The items whose content is like the history's, and like that of the retriever's candidates."""

from collections.abc import Mapping
from functools import cached_property, partial

import numpy as np

from sidmill.catalog.log import Log
from sidmill.recommender.items import Items
from sidmill.recommender.query import Corpus, Query
from sidmill.recommender.sources.contract import Features, Proposal, Source, highest, unit
from sidmill.recommender.sources.corpus import searchable
from sidmill.recommender.trainer import Arrays, Trainer

CANDIDATES = 32  # or k, if that is more
SCANNED_DIMENSIONS = 64  # content is proposed by its leading dimensions, and ranked by all
FAST, SLOW = 0.5, 0.85  # two weights of an item in a history, relative to the one after it
BEHAVIOURAL = ("retriever", "cooccurrence")  # a new item gains by being like the candidates of these sources


class Content(Source):
    """It finds an item the moment that it is added, and a narrow filter still leaves k candidates.

    It learns nothing. Each feature is a cosine.
    """

    name = "content"
    features = ("last", "recent", "all", "nearest", "nearest_recent", *BEHAVIOURAL, "coherence", "highest_recent")
    prior = {"recent": 2.0}  # noqa: RUF012

    @classmethod
    def learn(cls, items: Items, interactions: Log, trainer: Trainer, previous: Arrays | None) -> Arrays:
        return {}

    def moved_arrays(self, items: Items, rows: np.ndarray) -> Arrays:
        return {}

    def propose(self, query: Query, earlier: Mapping[str, Proposal]) -> Proposal:
        past, means, wanted = self._described(query, {name: each.items for name, each in earlier.items()})
        found = query.nearest(wanted, self.corpus, max(CANDIDATES, query.k))
        return Proposal(*found, partial(self._features, query, past, means))

    @cached_property
    def corpus(self) -> Corpus:
        def wanted(query: Query) -> np.ndarray:
            return self._described(query, {"retriever": query.recent[::-1]})[2]  # as if it proposed at random

        return searchable(self.items.content[:, :SCANNED_DIMENSIONS], self.items.ids, wanted, self.items)

    def _described(
        self, query: Query, proposed: Mapping[str, np.ndarray]
    ) -> tuple[np.ndarray, dict[str, np.ndarray], np.ndarray]:
        """The content of each history's items, some means of content, and the vector that is sought."""
        past = self.items.vectors(query.recent) * (query.recent >= 0)[:, :, None]
        means = {"recent": unit(query.decayed(FAST) @ past), "all": unit(past.sum(1))}
        for name in BEHAVIOURAL:
            means[name] = self._mean(proposed[name]) if name in proposed else np.zeros_like(means["all"])
        wanted = means["recent"] + unit(query.decayed(SLOW) @ past) + means["retriever"]
        return past, means, np.ascontiguousarray(wanted[:, :SCANNED_DIMENSIONS])

    def _mean(self, ranked: np.ndarray) -> np.ndarray:
        """The content of another source's best candidates, with the first weighing most."""
        ranked = ranked[:, : self.params.beam]
        weights = ((ranked >= 0) / (np.arange(ranked.shape[1]) + 3)).astype(np.float32)
        return unit((weights[:, None] @ self.items.vectors(ranked))[:, 0])

    def _features(self, query: Query, past: np.ndarray, means: dict[str, np.ndarray], items: np.ndarray) -> Features:
        vectors = self.items.vectors(items).swapaxes(1, 2)  # (histories, dimensions, places)
        cosines = np.concatenate([np.stack(list(means.values()), 1), past], 1) @ vectors
        found = dict(zip(means, cosines.swapaxes(0, 1), strict=False))
        each = cosines[:, len(means) :]  # (histories, ages, places)
        return found | {
            "last": each[:, 0],
            "nearest": each.max(1, initial=0),
            "nearest_recent": (each * query.decayed(SLOW)[:, None]).max(1, initial=0),
            "coherence": (past[:, 0] * means["all"]).sum(1, keepdims=True),
            "highest_recent": highest(found["recent"], items),
        }
