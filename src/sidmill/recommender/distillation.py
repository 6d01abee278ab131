"""Targets for the retriever that a teacher draws, beside the one item that came next.

A log shows one next item for each history, which a network soon learns by heart. A teacher that has counted the whole
log knows all the likely ones.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from sidmill.recommender.histories import Histories
from sidmill.recommender.query import places_in

DRAWS, TAUGHT = 32, 24  # the targets of each history, and how many are the teacher's. The others are the true one.
CANDIDATES = 32  # the teacher's best, among which it draws
TEMPERATURE = 0.7
MOST_HISTORIES = 2**19  # that the teacher is asked about
HISTORIES_AT_ONCE = 2**13

# For each history, the best k items and their log-odds, and then -1 and -inf.
Teacher = Callable[[Histories, int], tuple[np.ndarray, np.ndarray]]


class Draws(NamedTuple):
    rows: np.ndarray  # rising: where each history's next item lies in the windows' `items`
    items: np.ndarray  # (rows, DRAWS)

    def targets(self, rows: np.ndarray, true: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """The draws of `rows`, from any one of them on. Where the teacher was not asked, they are the `true` item."""
        places = places_in(self.rows, rows)[..., None]
        columns = (np.arange(DRAWS) + rng.integers(DRAWS, size=places.shape)) % DRAWS
        return np.where(places >= 0, self.items[places, columns], true[..., None])


def draw(teacher: Teacher, windows: Histories, seed: int) -> Draws:
    """Ask the teacher about each beginning of each window. It sees what the retriever sees: the bare items."""
    rng, (owner, position, _) = np.random.default_rng([seed, 2]), windows.flat()
    histories = Histories(windows.items, windows.starts[owner], windows.starts[owner] + position + 1)
    histories = histories[rng.permutation(len(histories))[:MOST_HISTORIES]]
    histories = histories[np.argsort(histories.stops)]
    drawn = histories.targets.astype(np.int32)[:, None].repeat(DRAWS, 1)
    for start in range(0, len(histories), HISTORIES_AT_ONCE):
        part = slice(start, start + HISTORIES_AT_ONCE)
        items, scores = teacher(histories[part], CANDIDATES)
        chances = np.exp((scores - scores.max(1, keepdims=True, initial=-1e9)) / TEMPERATURE).cumsum(1)
        evenly = (np.arange(TAUGHT) + rng.random((len(items), 1))) / TAUGHT * chances[:, -1:]
        items = np.take_along_axis(items, (chances[:, None] < evenly[:, :, None]).sum(2), 1)
        np.copyto(drawn[part, :TAUGHT], items, where=items >= 0)
    return Draws(histories.stops, drawn)
