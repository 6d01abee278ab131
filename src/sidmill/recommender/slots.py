"""A shop's slots: what each one ranks, the places that it keeps for new items, and its variety."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from sidmill.errors import InputError
from sidmill.ids import groups
from sidmill.recommender.histories import Histories
from sidmill.recommender.model import Model, Ranked
from sidmill.recommender.query import Corpus, Query
from sidmill.recommender.sources import Cooccurrence
from sidmill.recommender.sources.contract import unit
from sidmill.recommender.sources.corpus import searchable

# Whether each leaves out the history's own items. The first follows the request, or else the model.
SLOTS = {"next": None, "new": True, "again": False, "basket": True, "similar": True}
MOST_RECOMMENDED = 1000
DEPTH = 5  # under a cap, this many times k items are ranked at a time

Rank = Callable[[slice, int, np.ndarray | None], Ranked]  # for some of the histories, the best k of a mask


@dataclass(frozen=True)
class Slot:
    name: str = "next"
    k: int = 10
    filter_seen: bool | None = None
    per_prefix: tuple[int, ...] = ()  # the most items that may share their first code, their first two, and so on
    new_items: int = 0

    @classmethod
    def parse(cls, name: Any, k: Any, filter_seen: Any = None, per_prefix: Any = None, new_items: Any = 0) -> "Slot":
        if not isinstance(name, str) or name not in SLOTS:
            raise InputError(f"slot is {name!r}. Choose one of {', '.join(SLOTS)}.")
        if not _is_whole(k, 1, MOST_RECOMMENDED):
            raise InputError(f"k is {k!r}. Ask for 1 to {MOST_RECOMMENDED:,} items.")
        if filter_seen not in ((None, True, False) if name == "next" else (None, SLOTS[name])):
            raise InputError(f'filter_seen is {filter_seen!r}, which the slot "{name}" cannot follow. Leave it out.')
        caps = () if per_prefix is None else per_prefix if isinstance(per_prefix, list | tuple) else (per_prefix,)
        if not all(_is_whole(cap, 1, MOST_RECOMMENDED) for cap in caps):
            raise InputError(f"per_prefix takes 1 to {MOST_RECOMMENDED:,} items, or such a cap for each level.")
        if not _is_whole(new_items, 0, k):
            raise InputError(f"new_items is {new_items!r}. Reserve 0 to {k} of the {k} places.")
        seen = SLOTS[name] if filter_seen is None else bool(filter_seen)
        return cls(name, int(k), seen, tuple(map(int, caps)), int(new_items))


class Slots:
    """Fills slots from one model."""

    def __init__(self, model: Model) -> None:
        self.model = model

    def fill(self, slot: Slot, histories: Histories, excluded: Histories, allowed: np.ndarray | None) -> Ranked:
        """Items of the mask `allowed`, without those that `excluded` holds for each history."""
        if len(slot.per_prefix) > (levels := self.model.items.ids.shape[1]):
            raise InputError(f"per_prefix has {len(slot.per_prefix)} caps, but an ID has only {levels} levels.")

        def rank(rows: slice, k: int, among: np.ndarray | None) -> Ranked:
            return self._rank(slot, histories[rows], excluded[rows], k, among)

        if not slot.per_prefix and not slot.new_items:
            return rank(slice(None), slot.k, allowed)
        allowed = np.ones(len(self.model.items), bool) if allowed is None else allowed
        lists: list[dict[int, float]] = [{} for _ in range(len(histories))]
        if slot.new_items:
            self._extend(lists, slot.new_items, rank, allowed & self.new, slot.per_prefix)
        self._extend(lists, slot.k, rank, allowed, slot.per_prefix)
        return _as_ranked(lists, slot.k)

    @cached_property
    def new(self) -> np.ndarray:
        """A mask of the items of which the model has learnt no interaction."""
        return self.model.items.new | (self.model.arrays()["popularity"]["counts"][:, 0] == 0)

    @cached_property
    def together(self) -> sparse.csr_array:
        return next(source for source in self.model.sources if isinstance(source, Cooccurrence)).together

    def _rank(self, slot: Slot, histories: Histories, excluded: Histories, k: int, among: np.ndarray | None) -> Ranked:
        model = self.model
        if slot.name not in ("basket", "similar"):
            only_seen = slot.name == "again"
            return model.rank(histories, k, among, filter_seen=slot.filter_seen, only_seen=only_seen, excluded=excluded)
        ranked, empty = _as_ranked([{}] * len(histories), k), histories.lengths == 0
        if empty.any():
            ranked.items[empty], ranked.scores[empty] = model.rank(histories[empty], k, among, excluded=excluded[empty])
        if not empty.all():
            query = Query(histories[~empty], len(model.items), True, among, k, excluded[~empty])
            found = self._basket(query) if slot.name == "basket" else self._similar(query)
            ranked.items[~empty], ranked.scores[~empty] = found
        return ranked

    def _similar(self, query: Query) -> Ranked:
        """By the cosine with the mean content of the history, over the whole catalog."""
        items, scores = query.nearest(self._means(query), self._corpus, query.k)
        missing = (0, 0), (0, query.k - items.shape[1])
        return Ranked(np.pad(items, missing, constant_values=-1), np.pad(scores, missing, constant_values=-np.inf))

    def _means(self, query: Query) -> np.ndarray:
        owner, held = np.divmod(query.seen, query.catalog_size)
        return unit(np.add.reduceat(self.model.items.vectors(held), np.searchsorted(owner, np.arange(len(query)))))

    def _basket(self, query: Query) -> Ranked:
        """By summed co-occurrence with the basket's items. Similar items fill up, with scores below 0."""
        held = np.divmod(query.seen, query.catalog_size)
        sums = sparse.csr_array((np.ones(len(query.seen), np.float32), held), (len(query), query.catalog_size))
        sums = (sums @ self.together).sorted_indices().tocoo()
        items, scores = query.best(sums.row.astype(np.int64) * query.catalog_size + sums.col, sums.data, query.k)
        lists = [_as_dict(*each) for each in zip(items, scores, strict=True)]
        if any(len(each) < query.k for each in lists):
            similar = self._similar(query)
            lists = [_as_dict(found, cosines - 1) | own for own, found, cosines in zip(lists, *similar, strict=True)]
        return _as_ranked(lists, query.k)

    def _extend(
        self, lists: list[dict[int, float]], size: int, rank: Rank, allowed: np.ndarray, caps: Sequence[int]
    ) -> None:
        """Add the best items until each list has `size`, or no item is left that the caps let in."""
        depth, prefixes = DEPTH * size if caps else size, self._prefixes[: len(caps)]
        ranked = rank(slice(None), depth, None if allowed.all() else allowed)  # a mask costs a pass over the catalog
        for row, (items, scores) in enumerate(zip(*ranked, strict=True)):
            chosen = lists[row]
            counts = [Counter(prefix[list(chosen)].tolist()) for prefix in prefixes]
            levels = list(zip(prefixes, counts, caps, strict=True))
            while True:
                for item, score in _as_dict(items, scores).items():
                    if len(chosen) == size:
                        break
                    if item not in chosen and all(count[prefix[item]] < cap for prefix, count, cap in levels):
                        chosen[item] = score
                        for prefix, count, _ in levels:
                            count[prefix[item]] += 1
                if len(chosen) == size or items[-1] < 0:
                    break
                left = allowed.copy()  # ask again, without the prefixes that are full
                left[list(chosen)] = False
                for prefix, count, cap in levels:
                    left &= ~np.isin(prefix, [group for group in count if count[group] >= cap])
                (items,), (scores,) = rank(slice(row, row + 1), depth, left)

    @cached_property
    def _prefixes(self) -> list[np.ndarray]:
        """For each length of prefix, a number that the items with one prefix share."""
        ids = self.model.items.ids
        return [groups(ids[:, : level + 1]) for level in range(ids.shape[1])]

    @cached_property
    def _corpus(self) -> Corpus:
        items = self.model.items
        return searchable(items.content, items.ids, self._means, items)


def _as_dict(items: np.ndarray, scores: np.ndarray) -> dict[int, float]:
    return {item: score for item, score in zip(items.tolist(), scores.tolist(), strict=True) if item >= 0}


def _as_ranked(lists: list[dict[int, float]], k: int) -> Ranked:
    ranked = Ranked(np.full((len(lists), k), -1), np.full((len(lists), k), -np.inf, np.float32))
    for items, scores, chosen in zip(*ranked, lists, strict=True):
        best = sorted(chosen, key=chosen.__getitem__, reverse=True)[:k]
        items[: len(best)], scores[: len(best)] = best, [chosen[item] for item in best]
    return ranked


def _is_whole(number: Any, least: int, most: int) -> bool:
    return isinstance(number, int | np.integer) and not isinstance(number, bool) and bool(least <= number <= most)
