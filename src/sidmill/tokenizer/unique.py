"""Give every item an ID of its own, with no extra token and at little cost in error.

Going down the levels, a prefix that holds more items than it has IDs sheds the ones that lose least by moving to a
sibling. Then the items in each last prefix share out its last codes at the least total cost.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from sidmill.errors import InputError
from sidmill.ids import PreviousIds, groups
from sidmill.tokenizer.frozen import Tokenizer

MATCH_FLOATS = 2**22  # the largest cost matrix to match exactly; past it, items choose in order of regret
MATCH_ALL_UP_TO = 2**17  # items in crowded prefixes; past it, one whose last code nobody else wants just keeps it


def check_capacity(items: int, sizes: Sequence[int], reserved: int = 0, where: str = "") -> None:
    """Refuse more items than the codebooks can name, with sizes that would do."""
    if items + reserved <= (capacity := math.prod(sizes)):
        return
    size = 2 ** math.ceil(math.log2(4 * (items + reserved)) / len(sizes))
    besides = f" and {reserved:,} reserved IDs" if reserved else ""
    raise InputError(
        f"model.codebook_sizes: {list(sizes)} can name {capacity:,} items, but there are {items:,}{besides}{where}. "
        f"{'Fit anew with' if reserved else 'Use'} {[size] * len(sizes)}, or add a level."
    )


def check_room(prefixes: np.ndarray, sizes: Sequence[int], taken: np.ndarray) -> None:
    """`check_capacity` under the fullest of the items' `prefixes`. `taken` are those of the reserved IDs."""
    group = groups(np.concatenate([prefixes, taken]))
    fullest = group == np.bincount(group, minlength=1).argmax()
    where = " under one prefix" if prefixes.shape[1] else ""
    check_capacity(int(fullest[: len(prefixes)].sum()), sizes, int(fullest[len(prefixes) :].sum()), where)


def make_unique(
    tokenizer: Tokenizer,
    vectors: np.ndarray,
    rows: np.ndarray,
    codes: np.ndarray,
    taken: np.ndarray | None = None,
    advance: Callable[[int], object] = int,
) -> np.ndarray:
    """Distinct IDs for `vectors[rows]`, whose nearest codes are `codes`. None is among the distinct IDs `taken`.

    Ties go to whichever item comes first in `rows`. Codes before the tokenizer's own are a prefix, which stays.
    """
    given = codes.shape[1] - len(tokenizer.sizes)
    sizes = [*[1] * given, *tokenizer.sizes]
    taken = np.empty((0, len(sizes)), np.int64) if taken is None else taken
    check_room(codes[:, :given], tokenizer.sizes, taken[:, :given])
    ids = codes.copy()
    for level in range(given, len(sizes)):
        taken = taken[np.isin(taken[:, level - 1], ids[:, level - 1])] if level else taken
        job = _Level(tokenizer, vectors, rows, ids, taken, level)
        if level + 1 < len(sizes):
            job.descend(job.shed(math.prod(sizes[level + 1 :])))
        else:
            job.match(advance)
    return ids


def take_back(
    previous: PreviousIds,
    tokenizer: Tokenizer,
    vectors: np.ndarray,
    places: np.ndarray,
    rows: np.ndarray,
    ids: np.ndarray,
) -> np.ndarray:
    """The new `ids` of the items `rows`, whose vectors are `vectors[places]`, or their own former IDs where those fit.

    A former ID fits if it has the same values in any prefix columns, and no greater error.
    """
    entry = np.full(len(previous.old), -1)
    entry[rows] = np.arange(len(rows))
    entry, depth = entry[previous.former_rows], ids.shape[1] - len(tokenizer.sizes)
    former, entry = previous.former[entry >= 0], entry[entry >= 0]
    near = (former[:, :depth] == ids[entry, :depth]).all(1)
    if not near.any():
        return ids
    former, entry = former[near], entry[near]
    own = vectors[places[entry]]
    excess = tokenizer.errors(own, former) - tokenizer.errors(own, ids[entry])
    order = np.argsort(excess, kind="stable")
    best = order[(rank_within(entry[order]) == 0) & (excess[order] <= 0)]
    ids = ids.copy()
    ids[entry[best]] = former[best]
    return ids


class _Level:
    """The choice of one level's codes, among the items that share all earlier ones. It edits `ids` in place."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        vectors: np.ndarray,
        rows: np.ndarray,
        ids: np.ndarray,
        taken: np.ndarray,
        level: int,
    ) -> None:
        self.tokenizer, self.vectors, self.rows, self.ids, self.level = tokenizer, vectors, rows, ids, level
        self.given = ids.shape[1] - len(tokenizer.sizes)
        self.size = tokenizer.sizes[level - self.given]
        everyone = np.concatenate([ids, taken])
        self.parent, self.code = groups(everyone[:, :level]), everyone[:, level]
        self._sort(np.ones(len(ids), bool))

    def _sort(self, movable: np.ndarray) -> None:
        """Group everyone by parent. Within one, the `movable` items come first, and all other codes count as taken."""
        fixed = np.concatenate([~movable, np.ones(len(self.parent) - len(movable), bool)])
        places = np.arange(len(fixed))
        self.order = np.sort((2 * self.parent + fixed) << 32 | places) & 2**32 - 1  # a stable argsort, but vectorised
        self.starts = np.concatenate([[0], np.bincount(self.parent).cumsum()])
        self.items = np.bincount(self.parent[~fixed], minlength=len(self.starts) - 1)

    def crowded(self, room: int) -> np.ndarray:
        """The parents in which some code has more than `room` items."""
        children, counts = np.unique(self.parent * self.size + self.code, return_counts=True)
        return np.unique(children[counts > room] // self.size)

    def family(self, parent: int) -> tuple[np.ndarray, np.ndarray]:
        """A parent's items, and its taken IDs' codes."""
        start, split = self.starts[parent], self.starts[parent] + self.items[parent]
        return self.order[start:split], self.code[self.order[split : self.starts[parent + 1]]]

    def costs(self, items: np.ndarray, level: int | None = None) -> np.ndarray:
        prefixes = self.ids[items, self.given : self.level if level is None else level]
        return self.tokenizer.costs(self.vectors[self.rows[items]], prefixes)

    def parts(self, items: np.ndarray) -> list[np.ndarray]:
        return [items[part] for part in self.tokenizer.tiles(len(items))]

    def shed(self, capacity: int) -> np.ndarray:
        """Bring every code down to `capacity` items. Returns the items that moved."""
        if capacity >= len(self.code):
            return np.empty(0, np.int64)
        families = [self.family(parent) for parent in self.crowded(capacity)]
        moved = self.tokenizer.each(lambda family: self._shed(family[0], family[1], capacity), families)
        return np.concatenate([np.empty(0, np.int64), *moved])

    def _shed(self, items: np.ndarray, taken: np.ndarray, capacity: int) -> np.ndarray:
        codes = self.ids[items, self.level]
        room = capacity - np.bincount(taken, minlength=self.size) - np.bincount(codes, minlength=self.size)
        items = items[room[codes] < 0]
        barred = np.where(room > 0, 0, np.inf).astype(np.float32)

        def regret(part: np.ndarray) -> np.ndarray:
            costs = self.costs(part)
            return (costs + barred).min(1) - costs[np.arange(len(part)), self.ids[part, self.level]]

        regrets = list(self.tokenizer.each(regret, self.parts(items)))
        # Of equals, the later item moves.
        items = items[::-1][np.argsort(np.concatenate(regrets)[::-1], kind="stable")]
        movers = items[rank_within(self.ids[items, self.level]) < -room[self.ids[items, self.level]]][::-1]
        room = np.maximum(room, 0)
        for part in self.parts(movers):
            self.ids[part, self.level] = _place(self.costs(part), room)
        return movers

    def descend(self, moved: np.ndarray) -> None:
        """Choose the later codes anew for items whose code at this level changed."""

        def descend(part: np.ndarray) -> None:
            for level in range(self.level + 1, self.ids.shape[1]):
                self.ids[part, level] = self.costs(part, level).argmin(1)

        list(self.tokenizer.each(descend, self.parts(moved)))

    def match(self, advance: Callable[[int], object]) -> None:
        """Share out the last codes inside each prefix in which two items want the same one."""
        parents = self.crowded(1)
        share_out = _at_least_cost
        if self.items[parents].sum() > MATCH_ALL_UP_TO:
            from sidmill.search.matching import matched  # the same, but it takes a second to load

            share_out = matched
            child = groups(np.column_stack([self.parent, self.code]))
            self._sort(np.bincount(child)[child[: len(self.ids)]] > 1)
        advance(len(self.ids) - int(self.items[parents].sum()))
        large = self.items[parents] * self.size > MATCH_FLOATS
        for parent in parents[large]:
            self._shed(*self.family(parent), 1)
            advance(int(self.items[parent]))
        parents = parents[~large]
        parents = parents[np.argsort(self.items[parents], kind="stable")]
        batch = np.cumsum(self.items[parents]) // (MATCH_FLOATS // (2 * self.size) + 1)
        batches = np.split(parents, np.flatnonzero(np.diff(batch)) + 1) if len(parents) else []
        for done in self.tokenizer.each(lambda some: self._match(some, share_out), batches):
            advance(done)

    def _match(self, parents: np.ndarray, share_out: Callable[..., np.ndarray]) -> int:
        families = [self.family(parent) for parent in parents]
        items = np.concatenate([items for items, _ in families])
        costs = np.concatenate([self.costs(part) for part in self.parts(items)])
        barred = np.zeros((len(parents), self.size), bool)
        for row, (_, taken) in zip(barred, families, strict=True):
            row[taken] = True
        self.ids[items, self.level] = share_out(costs, self.items[parents], barred)
        return len(items)


def _at_least_cost(costs: np.ndarray, counts: np.ndarray, barred: np.ndarray) -> np.ndarray:
    """Distinct codes within each family. Each has `counts` consecutive rows of `costs`, and one row of `barred`."""
    family, starts = np.repeat(np.arange(len(counts)), counts), counts.cumsum() - counts
    costs[barred[family]] = np.inf
    codes = costs.argmin(1)
    wishes = np.sort(family * costs.shape[1] + codes)
    for torn in np.unique(wishes[1:][wishes[1:] == wishes[:-1]] // costs.shape[1]):
        rows = slice(starts[torn], starts[torn] + counts[torn])
        codes[rows] = _matched(costs[rows])
    return codes


def _matched(costs: np.ndarray) -> np.ndarray:
    """A code of its own for each row, at the least total cost."""
    if (costs == costs[0]).all():  # copies of one vector are the Hungarian method's worst case
        return np.argsort(costs[0], kind="stable")[: len(costs)]
    from scipy.optimize import linear_sum_assignment  # takes half a second, which most small jobs are spared

    return linear_sum_assignment(costs)[1]


def rank_within(labels: np.ndarray) -> np.ndarray:
    """How many earlier entries have the same label."""
    order = np.argsort(labels, kind="stable")
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(order)) - np.searchsorted(labels[order], labels[order])
    return ranks


def _place(costs: np.ndarray, room: np.ndarray) -> np.ndarray:
    """Each row's cheapest code that still has room, with earlier rows served first. Uses up `room`."""
    if room.max() == 1:
        codes = _matched(np.where(room > 0, costs, np.inf))
        room[codes] = 0
        return codes
    codes, waiting = np.empty(len(costs), np.int64), np.arange(len(costs))
    while len(waiting):
        wishes = np.where(room > 0, costs[waiting], np.inf).argmin(1)
        granted = rank_within(wishes) < room[wishes]
        codes[waiting[granted]] = wishes[granted]
        room -= np.bincount(wishes[granted], minlength=len(room))
        waiting = waiting[~granted]
    return codes
