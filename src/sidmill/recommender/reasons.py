"""A recommended item as a page shows it. Its reason is the plainest true link to the history, not the ranker's sum."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from sidmill.recommender.histories import Histories
from sidmill.recommender.model import Ranked
from sidmill.recommender.slots import Slot, Slots

SIMILAR = 0.3  # outside that slot, an item is called similar from this cosine, which about one pair in 100 reaches
LATEST = 500  # the events of a history that a reason may name


class Recommendation(NamedTuple):
    key: str
    score: float
    title: str | None
    reason: str
    because: str | None  # the key of the history's item that the reason names


def described(slots: Slots, slot: Slot, histories: Histories, ranked: Ranked) -> list[list[Recommendation]]:
    keys, titles = slots.model.items.table["key"], slots.model.items.table["title"]

    def one(item: int, score: float, reason: tuple[str, int | None]) -> Recommendation:
        words, cause = reason
        named, because = ("", None) if cause is None else (f" {titles[cause] or keys[cause]}", keys[cause])
        return Recommendation(keys[item], score, titles[item] or None, words + named, because)

    lists = []
    for start, stop, items, scores in zip(histories.starts, histories.stops, *ranked, strict=True):
        reasons = _reasons(slots, slot, histories.items[start:stop], items[items >= 0])
        lists.append(list(map(one, items.tolist(), scores.tolist(), reasons)))
    return lists


def _reasons(slots: Slots, slot: Slot, history: np.ndarray, items: np.ndarray) -> list[tuple[str, int | None]]:
    """For each item, the words and the item that they end with."""
    if not len(history):
        return [("new" if slots.new[item] else "popular", None) for item in items]
    times, held = Counter(history.tolist()), np.unique(history[-LATEST:])
    vectors = slots.model.items.vectors
    together, alike = slots.together[held][:, items].toarray().T, vectors(items) @ vectors(held).T

    def reason(item: int, together: np.ndarray, alike: np.ndarray) -> tuple[str, int | None]:
        if item in times:
            return "chosen before" if times[item] == 1 else f"chosen {times[item]} times before", None
        if slot.name != "similar" and together.max() > 0:
            return "goes with", int(held[together.argmax()])
        if slot.name == "similar" or alike.max() >= SIMILAR:
            return "new, and similar to" if slots.new[item] else "similar to", int(held[alike.argmax()])
        return "new" if slots.new[item] else "chosen by others", None

    return list(map(reason, items.tolist(), together, alike))
