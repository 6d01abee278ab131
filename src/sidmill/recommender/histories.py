"""From interactions to what a recommender trains on and is asked, and from there to rows with next to no padding."""

from dataclasses import dataclass, replace

import numpy as np

from sidmill.catalog.log import Log

CONTEXT = 20  # how many items of a history the retriever reads, and the length of a row


@dataclass(frozen=True)
class Histories:
    """Stretches of `items`, oldest first. A history is `items[start:stop]`, and `items[stop]` is what came next."""

    items: np.ndarray
    starts: np.ndarray
    stops: np.ndarray
    # Each of these has a value for each of `items`. In a history, either all times or weights are NaN, or none.
    orders: np.ndarray | None = None  # equal along the lines of one order. With None, each item is its own order.
    times: np.ndarray | None = None  # in the units of the log that the model learnt
    weights: np.ndarray | None = None  # likewise

    @classmethod
    def from_lengths(cls, items: np.ndarray, lengths: np.ndarray, **columns: np.ndarray | None) -> "Histories":
        """Histories that lie end to end in `items`. The `columns` are any of `orders`, `times` and `weights`."""
        return cls(items, lengths.cumsum() - lengths, lengths.cumsum(), **columns)

    @classmethod
    def from_log(cls, interactions: Log, starts: np.ndarray, stops: np.ndarray) -> "Histories":
        """Stretches of the log's rows, with all that it knows of them."""
        columns = interactions.order, interactions.time, interactions.weight
        return cls(interactions.item.astype(np.int64), starts, stops, *columns)

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, chosen: slice | np.ndarray) -> "Histories":
        return replace(self, starts=self.starts[chosen], stops=self.stops[chosen])

    @property
    def lengths(self) -> np.ndarray:
        return self.stops - self.starts

    @property
    def targets(self) -> np.ndarray:
        return self.items[self.stops]

    def latest(self) -> "Histories":
        """The last `CONTEXT` items of each."""
        return replace(self, starts=np.maximum(self.starts, self.stops - CONTEXT))

    def repeats(self) -> int:
        """How many targets are in their own history."""
        return sum(
            self.items[stop] in self.items[start:stop] for start, stop in zip(self.starts, self.stops, strict=True)
        )

    def pairs(self, items: int) -> np.ndarray:
        """`history * items + item` for all that each history holds, once each and rising."""
        owner, _, held = self.flat()
        return np.unique(owner * items + held)

    def flat(self, *, with_targets: bool = False) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For every item of every history: the history's number, the position in it, and the item."""
        owner, position = spans(self.lengths + with_targets)
        return owner, position, self.items[self.starts[owner] + position]


def spans(lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Lengths [2, 1] give the owners [0, 0, 1] and the positions [0, 1, 0]."""
    owner = np.repeat(np.arange(len(lengths)), lengths)
    return owner, np.arange(len(owner)) - (lengths.cumsum() - lengths)[owner]


def windows(interactions: Log) -> Histories:
    """The interactions, cut so that each but a user's first is a target in exactly one window."""
    items = interactions.item.astype(np.int64)
    _, firsts, counts = np.unique(interactions.user, return_index=True, return_counts=True)
    user, back = spans(-(-(counts - 1) // CONTEXT))
    return Histories(items, firsts[user], (firsts + counts - 1)[user] - back * CONTEXT).latest()


def pack(lengths: np.ndarray) -> np.ndarray:
    """Fit histories into rows of `CONTEXT` slots, longest first, each in the fullest row that has room for it.

    Returns each history's first slot, counted through all the rows.
    """
    slots, rows = np.empty(len(lengths), np.int64), 0
    free: list[list[int]] = [[] for _ in range(CONTEXT + 1)]  # by the room left in a row, its next slot
    order = np.argsort(-lengths, kind="stable")
    for history, length in zip(order.tolist(), lengths[order].tolist(), strict=True):
        room = next((room for room in range(length, CONTEXT) if free[room]), CONTEXT)
        if room == CONTEXT:
            free[room].append(rows * CONTEXT)
            rows += 1
        slots[history] = slot = free[room].pop()
        free[room - length].append(slot + length)
    return slots


def in_rows(slots: np.ndarray, values: np.ndarray, padding: int = 0) -> np.ndarray:
    rows = np.full((slots.max() // CONTEXT + 1, CONTEXT), padding)
    rows.ravel()[slots] = values
    return rows
