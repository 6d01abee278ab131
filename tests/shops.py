"""A small shop's orders, day by day, for the tests of the gate."""

import numpy as np
import polars as pl

from sidmill.catalog.interactions import read_interactions
from sidmill.catalog.orders import DAY
from sidmill.params.data import DataParams

START = 18_500 * DAY  # 2020-08-26
KEYS = pl.Series([f"item-{n}" for n in range(400)])
USER, ITEM, TIME = map(pl.col, ("user", "item", "time"))
ON = (TIME - START) // DAY


def orders(days, seed=0, users=40):
    """Each day, some of 200 users order a few of their 12 favourites, which lie around one of 12 centres."""
    rng, rows = np.random.default_rng(seed), []
    tastes = [user % 12 + 12 * rng.choice(33, 12, replace=False) for user in range(200)]
    for day in range(days):
        for user in rng.choice(200, min(rng.poisson(users), 200), replace=False):
            time = START + day * DAY + int(rng.integers(8 * 3600, 18 * 3600))
            rows += [
                (f"u{user}", KEYS[int(item)], time) for item in rng.choice(tastes[user], rng.integers(4, 8), False)
            ]
    return pl.DataFrame(rows, ["user", "item", "time"], orient="row")


def read(rows, keys=KEYS):
    return read_interactions(DataParams(), keys, rows)


def broken_on(rows, day, breaking):
    return pl.concat([rows.filter(day != ON), breaking(rows.filter(day == ON))])


def shuffled(rows):
    return rows.with_columns(ITEM.shuffle(0))
