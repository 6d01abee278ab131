"""The catalog that a model recommends from. Everywhere in this package, an item is a row of it."""

import logging
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from sidmill.catalog.log import Log
from sidmill.ids import groups, without_gaps
from sidmill.release.content import DIMENSIONS, content_from_ids, stored_content
from sidmill.release.release import Release

log = logging.getLogger("sidmill")


@dataclass(frozen=True, eq=False)
class Items:
    """What a model holds of its release, so that it needs no other folder."""

    release: str
    table: pl.DataFrame  # key and title
    ids: np.ndarray
    codebook_sizes: tuple[int, ...]
    content: np.ndarray  # the release's compact vectors
    new: np.ndarray  # a mask of the items that were added after training

    @classmethod
    def from_release(cls, release: Release) -> "Items":
        if not (content := stored_content(release)):
            log.warning(
                f"Release {release.name} keeps no content vectors, so what its IDs decode to stands in, which "
                "recommends less well. `sidmill fit --previous` makes a release that keeps them."
            )
        table = release.table("ids").select("key").with_columns(release.table("items")["title"])
        sizes, vectors = tuple(release.manifest["codebook_sizes"]), (content or content_from_ids(release)).vectors
        return cls(release.name, table, release.ids, sizes, vectors, np.zeros(len(table), bool))

    @classmethod
    def from_codes(cls, codes: np.ndarray) -> "Items":
        """Items known by any tool's IDs alone, which they may share. Each level's codes are renumbered from 0."""
        ids, sizes = without_gaps(codes)
        return cls("", pl.DataFrame(), ids, tuple(sizes), _content_of_tokens(ids), np.zeros(len(ids), bool))

    def __len__(self) -> int:
        return len(self.ids)

    def vectors(self, items: np.ndarray) -> np.ndarray:
        """The content of an array of items, of length 1."""
        vectors = self.content.take(items, 0).astype(np.float32)  # `take` gathers rows thrice as fast as indexing does
        vectors /= self._lengths.take(items)[..., None]
        return vectors

    @cached_property
    def _lengths(self) -> np.ndarray:
        return np.sqrt(np.einsum("id,id->i", self.content, self.content, dtype=np.float32)).clip(1e-12)

    def without_new(self, interactions: Log) -> Log:
        return interactions.filter(~self.new[interactions.item])


def _content_of_tokens(ids: np.ndarray) -> np.ndarray:
    """A sum of random signs for each token and each proper prefix, so that a cosine tells how many two IDs share."""
    rng, content = np.random.default_rng(0), np.zeros((len(ids), DIMENSIONS), np.int8)
    for kinds in [*ids.T, *(groups(ids[:, :length]) for length in range(1, ids.shape[1]))][:127]:
        content += rng.choice(np.array([-1, 1], np.int8), (kinds.max() + 1, DIMENSIONS))[kinds]
    return content
