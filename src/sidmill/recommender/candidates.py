"""The candidates of all the sources together, each with the features of all."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sidmill.recommender.query import Query, places_in
from sidmill.recommender.sources.contract import Features, Proposal, Source

CANDIDATES_AT_ONCE = 2**15
USUAL_CANDIDATES = 200  # for each history, besides the beam and k
SHARED_FEATURES = ("item.new", "item.seen", "history.length")  # of no one source


class Candidates(NamedTuple):
    items: np.ndarray  # (histories, places), with -1 in empty places
    features: Features  # a source's are named "<source>.<feature>"

    def matrix(self, names: Sequence[str]) -> np.ndarray:
        """(histories, places, names)."""
        columns = np.empty((len(names), *self.items.shape), np.float32)
        for column, name in zip(columns, names, strict=True):
            column[:] = self.features[name]
        return np.moveaxis(columns, 0, 2)


def gather(sources: Sequence[Source], query: Query, only_seen: bool = False) -> Candidates:
    proposals: dict[str, Proposal] = {}
    for source in sources:
        proposals[source.name] = source.propose(query, proposals)
    proposed = [proposal.items for proposal in proposals.values()] + ([query.most_had[0]] if only_seen else [])
    items = np.sort(np.concatenate(proposed, 1), 1)
    items[:, 1:][items[:, 1:] == items[:, :-1]] = -1
    items = np.sort(items, 1)[:, -max((items >= 0).sum(1).max(), 1) :]

    features = {
        "item.new": sources[0].items.new[items],
        "item.seen": places_in(query.seen, query.pairs(items)) >= 0,
        "history.length": np.log(query.histories.lengths)[:, None],
    }
    for name, proposal in proposals.items():
        features |= {f"{name}.{feature}": values for feature, values in proposal.features(items).items()}
    return Candidates(items, features)


def priors(sources: Sequence[Source] | Sequence[type[Source]]) -> dict[str, float]:
    """Every feature that `gather` gives, and its weight before any training."""
    own = {f"{source.name}.{name}": source.prior.get(name, 0.0) for source in sources for name in source.features}
    return dict.fromkeys(SHARED_FEATURES, 0.0) | own


def batches(sources: Sequence[Source], histories: int, k: int = 1) -> list[slice]:
    """Slices of the histories that are small enough for one query."""
    places = USUAL_CANDIDATES + sources[0].params.beam + k
    size = min(CANDIDATES_AT_ONCE // places, *(source.histories_at_once for source in sources))
    return [slice(start, start + size) for start in range(0, histories, size)]
