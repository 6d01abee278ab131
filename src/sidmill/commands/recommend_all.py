"""`sidmill recommend --interactions`: a list for every user of a log, written a block of users at a time."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from pyarrow import parquet

from sidmill.catalog.interactions import read_interactions
from sidmill.catalog.keys import find_rows
from sidmill.catalog.log import Log
from sidmill.commands.recommend import Keys, Recommender
from sidmill.params.data import DataParams
from sidmill.recommender.histories import Histories
from sidmill.recommender.reasons import described
from sidmill.recommender.slots import Slot, Slots
from sidmill.storage import atomic

FORMAT_VERSION = 1
USERS_AT_ONCE, ROWS_AT_ONCE = 8192, 2**18
DETAILS = ("title", "reason", "because")


def recommend_all(
    recommender: Recommender,
    data: DataParams,
    slot: Slot,
    out: Path,
    exclude: Keys | None = None,
    among: Keys | None = None,
    where: Mapping[str, Any] | None = None,
    details: bool = False,
    exclude_by_user: str | None = None,
) -> tuple[int, int]:
    """Write the table for `data.interactions`. Returns the number of users, and of those with a short list."""
    model, slots, allowed = recommender._model, recommender._slots, recommender._allowed(exclude, among, where)
    keys = model.items.table["key"]
    used = read_interactions(data, keys, user_keys=True, stored=model.provenance.reading, crawlers=True)
    assert used is not None
    blocks = _blocks(slots, slot, used, _excluded(used, exclude_by_user, data, keys), allowed, details)
    first = next(blocks).to_arrow()
    with atomic(out) as draft:
        with parquet.ParquetWriter(draft, first.schema, compression="zstd") as writer:
            writer.add_key_value_metadata({"format_version": str(FORMAT_VERSION), "recommender": model.name})
            writer.write_table(first)
            for block in blocks:
                writer.write_table(block.to_arrow())
        full = pl.scan_parquet(draft, glob=False).select((pl.col("rank") == slot.k).sum()).collect(engine="streaming")
    return len(used.users), len(used.users) - full.item()


def _excluded(used: Log, path: str | None, data: DataParams, keys: pl.Series) -> Histories:
    """For each user, what they returned and what the table at `path` pairs them with."""
    pairs = used.returns.select("user", "item").cast(pl.Int64)
    if path:
        reading = DataParams(interactions=path, encoding=data.encoding)
        listed = read_interactions(reading, keys, user_keys=True, crawlers=True)
        assert listed is not None
        users = find_rows(listed.users["key"].cast(pl.String), used.users["key"].cast(pl.String))
        for rows in (listed.events, listed.returns):
            pairs = pairs.vstack(rows.select(user=users.gather(rows["user"]), item="item").cast(pl.Int64))
    user, item = pairs.drop_nulls().sort("user").to_numpy().T
    return Histories.from_lengths(item, np.bincount(user, minlength=len(used.users)))


def _blocks(
    slots: Slots, slot: Slot, used: Log, excluded: Histories, allowed: np.ndarray | None, details: bool
) -> Iterator[pl.DataFrame]:
    lengths = np.bincount(used.user, minlength=len(used.users))
    everyone = Histories.from_log(used, lengths.cumsum() - lengths, lengths.cumsum())
    step = min(USERS_AT_ONCE, ROWS_AT_ONCE // slot.k)
    for start in range(0, len(everyone), step):
        histories = everyone[start : start + step]
        ranked = slots.fill(slot, histories, excluded[start : start + step], allowed)
        user, place = np.nonzero(ranked.items >= 0)
        block = {
            "user": used.users["key"].gather(start + user),
            "rank": pl.Series(place + 1),
            "key": slots.model.items.table["key"].gather(ranked.items[user, place]),
            "score": pl.Series(ranked.scores[user, place]),
        }
        if details:
            found = [each for one_list in described(slots, slot, histories, ranked) for each in one_list]
            block |= {name: pl.Series([getattr(each, name) for each in found], dtype=pl.String) for name in DETAILS}
        yield pl.DataFrame(block)
