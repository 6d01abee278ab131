"""The items whose content is like the history's, and like that of the retriever's candidates."""

from collections.abc import Mapping
from functools import cached_property, partial

import numpy as np

from sidmill.catalog.log import Log
from sidmill.recommender.items import Items
from sidmill.recommender.query import Query
from sidmill.recommender.sources.contract import Features, Proposal, Source, highest, unit
from sidmill.recommender.trainer import Arrays, Trainer
from sidmill.search.scan import scan

CANDIDATES = 32  # or k, if that is more
SCANNED_DIMENSIONS = 64  # content is proposed by its leading dimensions, and ranked by all
FAST, SLOW = 0.5, 0.85  # two weights of an item in a history, relative to the one after it
BEHAVIOURAL = ("retriever", "cooccurrence")  # a new item gains by being like the candidates of these sources


class Content(Source):
    """An exact scan, so that an item is found the moment it is added, and a narrow filter still leaves k candidates.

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
        past = unit(self.items.content[query.recent]) * (query.recent >= 0)[:, :, None]
        means = {"recent": unit(query.decayed(FAST) @ past), "all": unit(past.sum(1))}
        for name in BEHAVIOURAL:
            means[name] = self._mean(earlier[name].items) if name in earlier else np.zeros_like(means["all"])
        wanted = means["recent"] + unit(query.decayed(SLOW) @ past) + means["retriever"]
        scores, items = scan(
            np.ascontiguousarray(wanted[:, :SCANNED_DIMENSIONS]),
            self._scanned,
            max(CANDIDATES, query.k),
            exclude=np.divmod(query.excluded, len(self.items)),
            among=query.allowed,
        )
        return Proposal(items, scores, partial(self._features, query, past, means))

    @cached_property
    def _scanned(self) -> np.ndarray:
        return np.asfortranarray(unit(self.items.content[:, :SCANNED_DIMENSIONS]))  # quicker for one history

    def _mean(self, ranked: np.ndarray) -> np.ndarray:
        """The content of another source's best candidates, with the first weighing most."""
        ranked = ranked[:, : self.params.beam]
        weights = ((ranked >= 0) / (np.arange(ranked.shape[1]) + 3)).astype(np.float32)
        return unit((weights[:, None] @ unit(self.items.content[ranked]))[:, 0])

    def _features(self, query: Query, past: np.ndarray, means: dict[str, np.ndarray], items: np.ndarray) -> Features:
        vectors = unit(self.items.content[items]).swapaxes(1, 2)  # (histories, dimensions, places)
        found = dict(zip(means, (np.stack(list(means.values()), 1) @ vectors).swapaxes(0, 1), strict=True))
        each = past @ vectors  # (histories, ages, places)
        return found | {
            "last": each[:, 0],
            "nearest": each.max(1, initial=0),
            "nearest_recent": (each * query.decayed(SLOW)[:, None]).max(1, initial=0),
            "coherence": (past[:, 0] * means["all"]).sum(1, keepdims=True),
            "highest_recent": highest(found["recent"], items),
        }
