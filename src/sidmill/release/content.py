"""The compact content vectors that a release keeps: a byte for each of the leading principal components."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
from safetensors.numpy import load, save

from sidmill.embed.behaviour import popular_items, towards_neighbours, used_neighbours
from sidmill.release.files import CONTENT, FORMAT_VERSION
from sidmill.release.release import Release
from sidmill.tables.matrices import allocate
from sidmill.tiles import in_parallel, product, tiles

if TYPE_CHECKING:
    import torch

DIMENSIONS = 128
POPULAR = "much_used"  # the name of `Content.popular` in the file
SAMPLE = 10_000  # items from which the components are found


@dataclass(frozen=True)
class Content:
    """An item's vector is about `centre + scales[n] * (vectors[n] * spreads) @ axes`.

    Dividing by `spreads` whitens the vectors. Their cosines then tell near neighbours apart better than those of the
    full vectors do, in which a few broad directions drown the rest.
    """

    centre: np.ndarray
    axes: np.ndarray  # (components, dimensions): orthonormal, the strongest first
    spreads: np.ndarray  # (components,)
    vectors: np.ndarray  # (items, components) int8
    scales: np.ndarray  # (items,)
    popular: np.ndarray  # the rows among which a new item's neighbours are sought; none without a blend

    @classmethod
    def fit(
        cls,
        vectors: np.ndarray,
        order: np.ndarray,
        counts: np.ndarray | None = None,
        device: "torch.device | None" = None,
    ) -> "Content":
        """`order` shuffles the rows. Give `counts` if the IDs were made of vectors that are blended with behaviour."""
        empty = _empty(vectors[order[:SAMPLE]])
        if counts is not None:
            empty = replace(empty, popular=popular_items(counts, order))
        return empty.extended(vectors, device)

    def extended(self, vectors: np.ndarray, device: "torch.device | None" = None) -> "Content":
        """With more items, on the same axes."""
        return self._with_items(len(vectors), vectors.__getitem__, device)

    def take(self, rows: np.ndarray, places: np.ndarray) -> "Content":
        """Only the items `rows`. `places` say where each of the first items is among those, or are -1."""
        used = places[self.popular]
        return replace(self, vectors=self.vectors[rows], scales=self.scales[rows], popular=used[used >= 0])

    def _with_items(
        self, count: int, vectors: Callable[[slice], np.ndarray], device: "torch.device | None"
    ) -> "Content":
        known = len(self.scales)
        compact, scales = np.empty((known + count, len(self.axes)), np.int8), np.empty(known + count, np.float32)
        compact[:known], scales[:known] = self.vectors, self.scales

        def fill(part: slice) -> None:
            block = self.whitened(vectors(part), device)
            scales[known:][part] = np.maximum(abs(block).max(1) / 127, np.float32(1e-30))
            block /= scales[known:][part, None]
            compact[known:][part] = np.rint(block, out=block)

        parts = tiles(count, len(self.centre), device)
        list(in_parallel(fill, parts, device) if device else map(fill, parts))
        return replace(self, vectors=compact, scales=scales)

    def whitened(self, vectors: np.ndarray, device: "torch.device | None" = None) -> np.ndarray:
        along = product(np.subtract(vectors, self.centre, dtype=np.float32), self.axes, device)
        along /= self.spreads
        return along

    def restored(self) -> np.ndarray:
        """The items' full vectors, as far as they are kept."""
        full = allocate(len(self.scales), len(self.centre), np.float32)
        for part in tiles(len(full), len(self.centre)):
            full[part] = self.centre + (self.vectors[part] * self.scales[part, None] * self.spreads) @ self.axes
        return full

    def similarities(self, vector: np.ndarray) -> np.ndarray:
        """The dot products of a full vector with the items', as far as those are kept."""
        along = (self.axes @ vector * self.spreads).astype(np.float32)
        return np.einsum("ij,j", self.vectors, along) * self.scales + self.centre @ vector  # with no copy as floats

    def to_bytes(self) -> bytes:
        tensors = {POPULAR if name == "popular" else name: values for name, values in vars(self).items()}
        return save(tensors, {"format_version": str(FORMAT_VERSION)})


def stored_content(release: Release) -> Content | None:
    """None for a release from before these were kept, and for one that `add` made of such a release."""
    if CONTENT not in release.manifest["files"]:
        return None
    tensors = load(release.file(CONTENT))
    return Content(popular=tensors.pop(POPULAR), **tensors)


def content_from_ids(release: Release) -> Content:
    """A stand-in for a release that keeps no content: what its IDs decode to."""
    tokenizer = release.tokenizer
    order = np.random.default_rng(0).permutation(len(release))[:SAMPLE]
    empty = _empty(tokenizer.decode(release.ids[order]))
    return empty._with_items(len(release), lambda part: tokenizer.decode(release.ids[part]), None)


def blend_new_items(
    release: Release, content: Content | None, vectors: np.ndarray, device: "torch.device | None"
) -> np.ndarray:
    """New items' vectors, turned towards what their neighbours' IDs decode to, as the blend turns unused items."""
    if not content or not len(pool := content.popular):
        return vectors
    neighbours = used_neighbours(content.whitened(vectors, device), content.vectors[pool], device)
    weight = release.manifest["params"]["prepare"]["collaborative_weight"]
    return towards_neighbours(vectors, content.centre, neighbours, release.tokenizer.decode(release.ids[pool]), weight)


def _empty(sample: np.ndarray) -> Content:
    """No items yet, on the axes of `sample`. Subspace iteration finds them at a cost linear in the dimensions."""
    sample = sample.astype(np.float64)
    centre = sample.mean(0)
    sample = sample - centre
    count = min(DIMENSIONS, *sample.shape)
    basis = np.random.default_rng(0).standard_normal((sample.shape[1], min(count + 32, sample.shape[1])))
    for _ in range(3):
        basis = np.linalg.qr(sample.T @ (sample @ basis))[0]
    along = sample @ basis
    variances, turns = np.linalg.eigh(along.T @ along / len(sample))
    axes = (basis @ turns[:, ::-1][:, :count]).T
    axes *= np.sign(axes[np.arange(count), abs(axes).argmax(1)])[:, None]  # an axis's sign is otherwise arbitrary
    # Weak components are mostly noise, so none is raised more than one of average strength would be.
    floor = np.square(sample).mean(0).sum() / min(sample.shape) or 1.0
    spreads = np.sqrt(np.maximum(variances[::-1][:count], floor))
    centre, axes, spreads = (each.astype(np.float32, order="C") for each in (centre, axes, spreads))
    return Content(centre, axes, spreads, np.empty((0, count), np.int8), np.empty(0, np.float32), np.empty(0, np.int64))
