"""Numbers that stand for users in an export. A user's key is often an e-mail address, and an export gets passed on."""

import numpy as np
import polars as pl

from sidmill.formats.ngrams import splitmix64


def renumbered(log: pl.DataFrame) -> pl.DataFrame:
    """`log` by `user` and then oldest first, with the users numbered from 0 in the order of a hash of their histories.

    A log is often sorted by user, so numbers in order of appearance would give away the order of the keys. These
    follow from nothing but what the export shows. Users with equal histories may come in any order, as it is the same.
    """
    users = log["user"].to_numpy()
    starts = np.flatnonzero(log["user"].is_first_distinct().to_numpy())
    steps = np.arange(len(log)) - starts[users]
    digests = np.zeros(len(log), np.uint64)
    for values in (steps, log["item"].to_numpy(), log["role"].to_numpy()):
        digests = splitmix64(digests + values.astype(np.uint64))
    numbers = np.argsort(np.argsort(np.add.reduceat(digests, starts), kind="stable"))
    return log.with_columns(user=numbers[users]).sort("user", maintain_order=True)
