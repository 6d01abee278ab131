"""What a recommender is tested on: a user's history, and the order that came next."""

from dataclasses import dataclass

import numpy as np

from sidmill.catalog.log import Log
from sidmill.recommender.histories import Histories

MOST_CASES = 50_000


@dataclass(frozen=True)
class Cases:
    histories: Histories  # all of the user's earlier orders
    orders: Histories  # the items to predict, as a set
    users: np.ndarray

    def __len__(self) -> int:
        return len(self.users)

    def __getitem__(self, chosen: slice | np.ndarray) -> "Cases":
        return Cases(self.histories[chosen], self.orders[chosen], self.users[chosen])


def cases_after(interactions: Log, time: int) -> Cases:
    """Each user's next order after `time`. Give a model's `provenance.newest` for what it has not learnt."""
    assert interactions.time is not None
    return next_orders(interactions, interactions.time > time)


def next_orders(interactions: Log, held_out: np.ndarray, *, every: bool = False, most: int = MOST_CASES) -> Cases:
    """Each user's first order in the mask `held_out`, or `every` one there. A user's very first has no history.

    Where most of those users have no earlier order, as with sessions, each of them is asked for their last one. Past
    `most`, it is a sample, the same for every seed and every set of IDs.
    """
    starts = np.flatnonzero(interactions.order_starts)
    stops, users, held = np.append(starts[1:], len(interactions)), interactions.user[starts], held_out[starts]
    firsts = np.searchsorted(users, users)
    asked = held & (firsts < np.arange(len(starts)))
    if not every:
        returning = asked & ~np.roll(held, 1)
        newcomers = asked & held[firsts] & (np.diff(users, append=-1) != 0)
        asked = returning | newcomers if newcomers.sum() > returning.sum() else returning
    chosen = np.flatnonzero(asked)
    if len(chosen) > most:
        chosen = np.sort(np.random.default_rng(0).choice(chosen, most, replace=False))
    histories = Histories.from_log(interactions, starts[firsts[chosen]], starts[chosen])
    return Cases(histories, Histories.from_log(interactions, starts[chosen], stops[chosen]), users[chosen])
