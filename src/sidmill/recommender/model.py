"""The model: sources and a ranker over one catalog. It ranks histories, and moves to another release."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from sidmill.errors import InputError
from sidmill.params.recommender import ModelParams
from sidmill.params.section import Section
from sidmill.recommender.candidates import batches, gather
from sidmill.recommender.histories import Histories
from sidmill.recommender.items import Items
from sidmill.recommender.query import Query
from sidmill.recommender.ranker import Ranker
from sidmill.recommender.sources import Popularity, Repeats, Source
from sidmill.recommender.trainer import Arrays
from sidmill.release.lineage import rows_in
from sidmill.release.release import Release, prefix_levels
from sidmill.search.scan import top
from sidmill.storage import array_hash, fingerprint
from sidmill.tiles import in_parallel

log = logging.getLogger("sidmill")

MANY_MOVED = 0.25  # of the items that two releases share
UNRELATED = 0.9  # two fits from scratch give nearly every item another ID, and retraining moves few


class Provenance(Section):
    trained_on: str  # the release that the sources last learnt
    previous: str | None  # the model that it was fine-tuned from
    interactions: int  # that it learnt from
    ranker_interactions: int  # in the log when the ranker was trained
    newest: int | None = None  # the time of the newest interaction that it has learnt, where that is known
    split: str | None = None  # "auto" if it or its IDs have learnt every row, or else the one that held some back
    reading: dict[str, Any] = {}  # how that log was read  # noqa: RUF012


class Ranked(NamedTuple):
    items: np.ndarray  # (histories, k): best first, and then -1 if too few are eligible
    scores: np.ndarray  # higher is better, within one history. -inf in empty places


@dataclass(frozen=True, eq=False)
class Model:
    """With no ranker it has one source, whose own scores rank its candidates."""

    items: Items
    sources: Sequence[Source]
    ranker: Ranker | None
    params: ModelParams
    provenance: Provenance
    stored_name: str | None = None
    metrics: dict[str, Any] | None = None  # what its training measured. They are no part of its name.

    @cached_property
    def name(self) -> str:
        """A hash of its description and of all that it has learnt, or the name that it was stored under."""
        if self.stored_name:
            return self.stored_name
        arrays = [part[name] for part in self.arrays().values() for name in sorted(part)]
        return fingerprint([self.description(), array_hash(self.items.new, *arrays)])

    def description(self) -> dict[str, Any]:
        return {
            "release": self.items.release,
            **self.provenance.model_dump(),
            "codebook_sizes": self.items.codebook_sizes,
            "sources": [source.name for source in self.sources],
            "params": self.params.model_dump(),
        }

    def arrays(self) -> dict[str, Arrays]:
        """What each source and the ranker have learnt."""
        learnt = {source.name: source.arrays for source in self.sources}
        return learnt | ({"ranker": self.ranker.arrays} if self.ranker else {})

    def rank(
        self,
        histories: Histories,
        k: int,
        allowed: np.ndarray | None = None,
        *,
        filter_seen: bool | None = None,
        only_seen: bool = False,
        excluded: Histories | None = None,
    ) -> Ranked:
        """The best `k` items of the mask `allowed` for each history, but for those that `excluded` holds for it.

        `filter_seen` leaves out a history's own items, and is the model's param unless given. `only_seen` leaves out
        all others. An empty history gets the most popular.
        """
        filter_seen = not only_seen and (self.params.filter_seen if filter_seen is None else filter_seen)
        ranked = Ranked(np.full((len(histories), k), -1), np.full((len(histories), k), -np.inf, np.float32))
        empty, asking = np.flatnonzero(histories.lengths == 0), np.flatnonzero(histories.lengths)
        barred = (
            Histories.from_lengths(np.empty(0, int), np.zeros(len(histories), int)) if excluded is None else excluded
        )
        for source in self.sources:
            if isinstance(source, Popularity) and len(empty) and not only_seen:
                popular = source.most_popular(k + barred.lengths[empty].max(), allowed)
                for row, start, stop in zip(empty, barred.starts[empty], barred.stops[empty], strict=True):
                    left = popular[~np.isin(popular, barred.items[start:stop])][:k]
                    ranked.items[row, : len(left)], ranked.scores[row, : len(left)] = left, source.scores[left]

        has_repeats = any(isinstance(source, Repeats) for source in self.sources)  # the others leave seen items to it

        def best(rows: np.ndarray) -> Ranked:
            query = Query(histories[rows], len(self.items), filter_seen or has_repeats, allowed, k, barred[rows])
            items, scores = self._score(query, filter_seen, only_seen)
            scores, places = top(scores, k)
            return Ranked(np.where(places >= 0, np.take_along_axis(items, places, 1), -1), scores)

        parts = [asking[part] for part in batches(self.sources, len(asking), k)]
        for rows, found in zip(parts, in_parallel(best, parts), strict=True):
            width = found.items.shape[1]
            ranked.items[rows, :width], ranked.scores[rows, :width] = found
        return ranked

    def _score(self, query: Query, filter_seen: bool, only_seen: bool) -> tuple[np.ndarray, np.ndarray]:
        """The candidates and their scores, in any order."""
        if self.ranker is None:
            (source,) = self.sources
            proposal = source.propose(query, {})
            return proposal.items, proposal.scores
        candidates = gather(self.sources, query, only_seen)
        seen = candidates.features["item.seen"]
        wanted = (candidates.items >= 0) & np.where(seen, not filter_seen, not only_seen)
        return candidates.items, np.where(wanted, self.ranker.score(candidates), -np.inf)

    def on(self, release: Release) -> "Model":
        """The same weights and counts, for the items and IDs of another release."""
        if release.name == self.items.release:
            return self
        rows = rows_in(release.table("ids")["key"], self.items.table)
        self._check_related(release, rows)
        return self.move(Items.from_release(release), rows)

    def move(self, items: Items, rows: np.ndarray) -> "Model":
        """For another catalog, whose item `n` is `rows[n]` here, or is new where that is -1."""
        items = replace(items, new=(rows < 0) | self.items.new[rows])
        sources = [source.move(items, rows) for source in self.sources]
        return replace(self, items=items, sources=sources, stored_name=None)

    def has_codebooks(self, release: Release) -> bool:
        """Whether the codebook sizes are those of `release`, but for prefix levels, which grow with their values."""
        levels = prefix_levels(release)
        return tuple(release.manifest["codebook_sizes"][levels:]) == self.items.codebook_sizes[levels:]

    def share_moved(self, release: Release, rows: np.ndarray) -> float:
        """Of the items that `release` shares with the model, at `rows` here, how many have another ID. 1 if none."""
        known = rows >= 0
        return float((release.ids[known] != self.items.ids[rows[known]]).any(1).mean()) if known.any() else 1.0

    def _check_related(self, release: Release, rows: np.ndarray) -> None:
        if not self.has_codebooks(release):
            raise InputError(
                f"Release {release.name} has codebooks {list(release.manifest['codebook_sizes'])}, but the recommender "
                f"knows {list(self.items.codebook_sizes)}. Fit a new recommender."
            )
        if (rows < 0).all():
            raise InputError(
                f"Release {release.name} has none of the items of the recommender's release, {self.items.release}. "
                "Fit a new recommender."
            )
        moved = self.share_moved(release, rows)
        if moved > UNRELATED and release.manifest["parent"] != self.items.release:
            raise InputError(
                f"Release {release.name} gives {moved:.0%} of the recommender's items another ID, so it does not "
                f"follow from the recommender's release, {self.items.release}. Fit a new recommender."
            )
        if moved > MANY_MOVED:
            log.warning(
                f"Release {release.name} gives {moved:.0%} of the recommender's items another ID, so it will "
                "recommend less well. Fit it again on this release."
            )
