"""Which interactions are for training, and which are held out to judge by. No order is ever divided."""

from typing import Literal

import numpy as np

from sidmill.catalog.log import Log
from sidmill.errors import InputError

Split = Literal["auto", "leave-one-out", "time", "none"]
FOR_GOOD = ("leave-one-out", "time")  # the research splits. The others hold rows out only to measure.
TRAIN, VALIDATION, TEST = 0, 1, 2
FEWEST_TIMES = 10  # with no more, times are too coarse to cut by
SHORT = 3  # the orders of a history that cannot spare two


def learnable(interactions: Log, split: Split) -> np.ndarray:
    """A mask of the rows that the IDs and the kept model learn."""
    return roles(interactions, split) == TRAIN if split in FOR_GOOD else np.ones(len(interactions), bool)


def protocol(interactions: Log, split: Split) -> Split:
    """How `split` measures on this log: by "time" or by "leave-one-out"."""
    if split in FOR_GOOD:
        return split
    times = interactions.time
    timed = times is not None and len(np.unique(times)) > FEWEST_TIMES and _last_tenths(times)[1] < times.max()
    return "time" if timed else "leave-one-out"


def roles(interactions: Log, split: Split) -> np.ndarray:
    """TRAIN, VALIDATION or TEST for each row, to measure by.

    By time, the last tenth is for testing and the tenth before it for validation. Leave-one-out holds out each user's
    last two orders. Unless it was asked for by name, it takes them from only a fifth of the users where most histories
    are short, so that there is something left to learn.
    """
    if not len(interactions):
        return np.empty(0, int)
    if protocol(interactions, split) == "time":
        if (times := interactions.time) is None:
            raise InputError('prepare.split is "time", but the interactions have no times. Use "leave-one-out".')
        return np.searchsorted(_last_tenths(times), times, side="left")
    user, starts = interactions.user, interactions.order_starts
    orders = np.bincount(user[starts])
    role = np.maximum(TEST - (orders.cumsum()[user] - starts.cumsum()), TRAIN)
    if split not in FOR_GOOD and np.median(orders[orders > 0]) <= SHORT:
        role[interactions.users["hash"].to_numpy()[user] % 5 > 0] = TRAIN
    return role


def newest(interactions: Log) -> int | None:
    """The time of the newest row, if there are times."""
    times = interactions.time
    return int(times.max()) if times is not None and len(times) else None


def _last_tenths(times: np.ndarray) -> np.ndarray:
    return np.quantile(times, [0.8, 0.9], method="lower")
