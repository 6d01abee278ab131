"""What counting tells of a log: how much each item is used, and which items are used together."""

from dataclasses import dataclass

import numpy as np
import polars as pl
from scipy import sparse

from sidmill.catalog.behaviour import root_weights
from sidmill.recommender.baselines import by_popularity, top_entries
from sidmill.recommender.histories import spans

WINDOW = 10  # two interactions of one user are linked if they are at most this far apart
LINKS = 64  # kept for each item
SHRINK = 20.0  # added to each item's count, so that one chance meeting of two rare items is not a strong link
RECENT = (0.25, 0.05)  # the latest shares of the log in which uses are counted again


@dataclass(frozen=True)
class Usage:
    uses: np.ndarray  # (items, 3): in the whole log, and in its `RECENT` shares. -1 for an item that came after it
    links: np.ndarray  # (items,): how many rows of the next two each item has, in order of item
    linked: np.ndarray  # the other item of each link
    strengths: np.ndarray  # (links, 2): how much the two go together, and how often the other one follows

    @classmethod
    def count(cls, interactions: pl.DataFrame, items: int, seed: int) -> "Usage":
        users, used = interactions["user"].to_numpy(), interactions["item"].to_numpy().astype(np.int32)
        late = lateness(interactions)
        latest = [late >= (np.quantile(late, 1 - share) if len(late) else 0) for share in RECENT]
        uses = np.stack([np.bincount(part, minlength=items) for part in (used, *(used[rows] for rows in latest))], 1)

        follows, roots = sparse.csr_array((items, items), dtype=np.float32), root_weights(interactions)
        for gap in range(1, WINDOW + 1):
            pairs = (users[gap:] == users[:-gap]) & (used[gap:] != used[:-gap])
            weights = gap**-0.5 * roots[gap:][pairs] * roots[:-gap][pairs]
            follows = follows + sparse.csr_array((weights, (used[:-gap][pairs], used[gap:][pairs])), follows.shape)
        together, scale = (follows + follows.T).tocoo(), (uses[:, 0] + SHRINK).astype(np.float32)
        # The lot breaks ties, here and in every later ranking, since item numbers may tell of the future.
        lot = 1 + 1e-4 * np.random.default_rng(seed).random(items, np.float32)
        together.data *= (scale**-0.5)[together.row] * (lot * scale**-0.5)[together.col]
        kept, _ = top_entries(together, lot, LINKS)
        rows, linked = together.row[kept], together.col[kept]
        forward = follows[rows, linked] if len(kept) else np.empty(0, np.float32)
        strengths = np.stack([together.data[kept], forward / scale[rows]], 1)
        return cls(uses.astype(np.int32), np.bincount(rows, minlength=items), linked.astype(np.int32), strengths)

    def take(self, rows: np.ndarray) -> "Usage":
        """The same counts for another catalog, whose item `n` is `rows[n]` here, or is new where that is -1."""
        known = rows >= 0
        places = np.full(len(self.uses), -1, np.int32)
        places[rows[known]] = np.flatnonzero(known)
        owner, place = spans(np.where(known, self.links[rows], 0))
        entries = (self.links.cumsum() - self.links)[rows][owner] + place
        kept = places[self.linked[entries]] >= 0
        links, entries = np.bincount(owner[kept], minlength=len(rows)), entries[kept]
        uses = np.where(known[:, None], self.uses[rows], -1)
        return Usage(uses, links, places[self.linked[entries]], self.strengths[entries])

    def popular(self) -> np.ndarray:
        """The items, from the most to the least used, with late uses counted again."""
        return by_popularity(self.uses.clip(0) @ [1, *(1 / share for share in RECENT)], 0)


def lateness(interactions: pl.DataFrame) -> np.ndarray:
    """A number that rises with time. In a log without times, it is how far along its user's history a row is."""
    if not interactions["time"].has_nulls():
        return interactions["time"].to_numpy()
    lengths = np.bincount(interactions["user"].to_numpy())
    user, position = spans(lengths)
    return (position + 0.5) / lengths[user]
