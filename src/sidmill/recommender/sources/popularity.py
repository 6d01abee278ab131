"""The items with the most interactions, with the latest counting most."""

from collections.abc import Mapping
from functools import cached_property, partial

import numpy as np

from sidmill.catalog.log import Log
from sidmill.recommender.histories import spans
from sidmill.recommender.items import Items
from sidmill.recommender.query import Query
from sidmill.recommender.sources.contract import Features, Proposal, Source
from sidmill.recommender.trainer import Arrays, Trainer

CANDIDATES = 16
# Each counts in this latest share of the log.
SHARES = {"count": 1, "recent_count": 0.25, "latest_count": 0.05, "newest_count": 0.01}
SHORTEST_SPELL = 500  # rows
WEIGHTS = [1 / share for share in SHARES.values()]


class Popularity(Source):
    """Its arrays are "counts", (items, SHARES), and for a long log with times "rising", which `_rising` describes."""

    name = "popularity"
    features = (*SHARES, "last_item_count")
    prior = {"count": 0.2}  # noqa: RUF012

    @classmethod
    def learn(cls, items: Items, interactions: Log, trainer: Trainer, previous: Arrays | None) -> Arrays:
        interactions = items.without_new(interactions)
        item, times = interactions.item, _times(interactions)
        starts = [np.quantile(times, 1 - share) if len(times) else 0 for share in SHARES.values()]
        counts = [np.bincount(item[times >= start], minlength=len(items)) for start in starts]
        return {"counts": np.stack(counts, 1).astype(np.int32)} | _rising(interactions, len(items))

    def moved_arrays(self, items: Items, rows: np.ndarray) -> Arrays:
        return {name: np.where(rows[:, None] >= 0, array[rows], 0) for name, array in self.arrays.items()}

    def propose(self, query: Query, earlier: Mapping[str, Proposal]) -> Proposal:
        popular = self.most_popular(query.histories.lengths.max() + CANDIDATES, query.allowed)
        owner, place = spans(np.minimum(query.histories.lengths + CANDIDATES, len(popular)))
        pairs = owner * len(self.items) + popular[place]
        order = np.argsort(pairs)
        items, _ = query.best(pairs[order], -place[order].astype(np.float32), CANDIDATES)
        return Proposal(items, np.where(items >= 0, self.scores[items], -np.inf), partial(self._features, query))

    def most_popular(self, count: int, allowed: np.ndarray | None) -> np.ndarray:
        """It reads little more of the mask `allowed` than it takes to find `count` items."""
        read, found = count, self._order[:count]
        while allowed is not None and len(found := found[allowed[found]]) < count and read < len(self._order):
            read *= 8
            found = self._order[:read]
        return found[:count]

    @cached_property
    def scores(self) -> np.ndarray:
        return np.log1p(self._popularity, dtype=np.float32)

    @cached_property
    def _order(self) -> np.ndarray:
        return by_popularity(self._popularity, 0)

    @cached_property
    def _popularity(self) -> np.ndarray:
        steady = self.arrays["counts"] @ WEIGHTS
        return np.maximum(steady, len(SHARES) * self.arrays["rising"][:, 0]) if "rising" in self.arrays else steady

    def _features(self, query: Query, items: np.ndarray) -> Features:
        counts, last = (self.arrays["counts"].take(each, 0) for each in (items, query.recent[:, 0]))
        counts, last = np.log1p(counts, dtype=np.float32), np.log1p(last, dtype=np.float32)
        return dict(zip(SHARES, np.moveaxis(counts, 2, 0), strict=True)) | {"last_item_count": last[:, :1]}


def by_popularity(counts: np.ndarray, seed: int) -> np.ndarray:
    """The items, from the highest count down. Ties go by lot, since item numbers may tell of the future."""
    return np.lexsort((np.random.default_rng(seed).random(len(counts)), -counts))


def _rising(interactions: Log, items: int) -> dict[str, np.ndarray]:
    """(items, 1): the count that each would have, had the whole log been like its best spell among the latest rows.

    The spells get ever shorter, so yesterday's best-seller shows however old the log is. Each counts users, less two
    standard deviations, so that neither luck nor one busy user makes an item rise.
    """
    share, rates = min(SHARES.values()) / 4, []
    while (times := interactions.time) is not None and share * len(times) >= SHORTEST_SPELL:
        spell = interactions.events.filter(times >= np.quantile(times, 1 - share))
        users = np.bincount(spell.select("user", "item").unique()["item"].to_numpy(), minlength=items)
        rates.append((users - 2 * np.sqrt(users)) * len(times) / len(spell))
        share /= 4
    return {"rising": np.max(rates, 0).astype(np.float32)[:, None]} if rates else {}


def _times(interactions: Log) -> np.ndarray:
    """In a log without times, how far along its user's history a row is stands in."""
    if (times := interactions.time) is not None:
        return times
    lengths = np.bincount(interactions.user)
    user, position = spans(lengths)
    return (position + 0.5) / lengths[user]
