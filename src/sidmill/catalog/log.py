"""The one type that holds a log."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from sidmill.catalog.hashes import strong_hashes
from sidmill.migrate import log as migrate
from sidmill.storage import read_json, write_json

FORMAT_VERSION = 1
FACTS, TABLES = "log.json", ("events", "returns", "users", "left_out")
LEFT_OUT = {"time": pl.Int64, "why": pl.String}


@dataclass(frozen=True, eq=False)
class Log:
    """Who had which item, and when. Its length and arrays are those of `events`, which are by user and oldest first.

    An order's lines lie together and have one time. Their sequence is drawn by lot, and means nothing.
    """

    # `user` is a row of `users`, and `item` a row of the catalog. `order` rises along the rows. `time` is null where
    # the log has none. `weight`, above 0, is there only if the params ask for it.
    events: pl.DataFrame
    # `user`, `item` and `time` of what was returned, cancelled or of weight 0. It counts as seen, but not as bought.
    returns: pl.DataFrame
    # `hash` is of the user's key, so it is the same in every log. A `guest` is one order or session of an unknown
    # person. `first_row` tells who came first in the file. `key` is there only on request, and is never saved.
    users: pl.DataFrame
    dated: bool = False  # times are Unix seconds, and not numbers that give only a sequence
    instants: bool = False  # and they are finer than days
    reading: dict[str, Any] = field(default_factory=dict)  # how it was read, for a release or a recommender to store
    # The `time` of each row that reading dropped, and `why`: its item is "unknown", or its user is a "crawler".
    left_out: pl.DataFrame = field(default_factory=lambda: pl.DataFrame(schema=LEFT_OUT))

    @classmethod
    def from_events(cls, events: pl.DataFrame) -> "Log":
        """From numbers that are sorted as `events` are. With no `order`, each row is its own."""
        absent = {"time": pl.lit(None, pl.Int64), "order": pl.int_range(pl.len(), dtype=pl.UInt32)}
        events = events.with_columns(**{name: value for name, value in absent.items() if name not in events.columns})
        numbers = pl.int_range(events["user"].to_numpy().max() + 1 if len(events) else 0, dtype=pl.UInt32, eager=True)
        users = pl.DataFrame({"hash": strong_hashes(numbers.cast(pl.String)), "guest": False, "first_row": numbers})
        return cls(events, events.select("user", "item", "time").clear(), users)

    def __len__(self) -> int:
        return len(self.events)

    @property
    def user(self) -> np.ndarray:
        return self.events["user"].to_numpy()

    @property
    def item(self) -> np.ndarray:
        return self.events["item"].to_numpy()

    @property
    def order(self) -> np.ndarray:
        return self.events["order"].to_numpy()

    @property
    def time(self) -> np.ndarray | None:
        return None if self.events["time"].has_nulls() else self.events["time"].to_numpy()

    @property
    def weight(self) -> np.ndarray | None:
        return self.events["weight"].to_numpy() if "weight" in self.events.columns else None

    @property
    def order_starts(self) -> np.ndarray:
        """A mask of the rows at which an order begins."""
        return np.diff(self.order, prepend=-1) != 0

    def filter(self, mask: np.ndarray) -> "Log":
        """The events at which `mask` is true. Users and orders keep their numbers, and all returns stay."""
        return replace(self, events=self.events.filter(mask))

    def before(self, time: int) -> "Log":
        """The log as it was just before `time`, which never falls inside an order."""
        timed = self.events, self.returns, self.left_out
        events, returns, left_out = (table.filter(pl.col("time") < time) for table in timed)
        return replace(self, events=events, returns=returns, left_out=left_out)

    def save(self, folder: Path) -> None:
        for name in TABLES:
            getattr(self, name).drop("key", strict=False).write_parquet(folder / f"{name}.parquet")
        facts = {"dated": self.dated, "instants": self.instants, "reading": self.reading}
        write_json(folder / FACTS, {"format_version": FORMAT_VERSION, **facts})

    @classmethod
    def load(cls, folder: Path) -> "Log | None":
        """The log that was saved in `folder`, if any."""
        if not (folder / FACTS).exists():
            events = migrate.events(folder)
            return None if events is None else cls.from_events(events)
        tables: dict[str, Any] = {name: pl.read_parquet(folder / f"{name}.parquet") for name in TABLES}
        return cls(**read_json(folder / FACTS, FORMAT_VERSION), **tables)
