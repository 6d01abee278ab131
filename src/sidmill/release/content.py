"""The compact content vectors that a release keeps: a byte for each of the leading principal components."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
from safetensors.numpy import load, save

from sidmill.catalog.behaviour import kin_of, much_used, towards_kin
from sidmill.quantize.tiles import in_parallel, product, tiles
from sidmill.release.files import CONTENT, FORMAT_VERSION
from sidmill.release.release import Release, file_of, tokenizer_of

if TYPE_CHECKING:
    import torch

DIMENSIONS = 128
SAMPLE = 10_000  # items from which the components are found


@dataclass(frozen=True)
class Content:
    """An item's vector is about `centre + scales[n] * (vectors[n] * spreads) @ axes`.

    Dividing by `spreads` whitens the vectors. Their cosines then tell near kin apart better than those of the full
    vectors do, in which a few broad directions drown the rest.
    """

    centre: np.ndarray
    axes: np.ndarray  # (components, dimensions): orthonormal, the strongest first
    spreads: np.ndarray  # (components,)
    vectors: np.ndarray  # (items, components) int8
    scales: np.ndarray  # (items,)
    much_used: np.ndarray  # the rows among which a new item's kin are sought; none if no behaviour was blended in

    @classmethod
    def of(
        cls,
        vectors: np.ndarray,
        order: np.ndarray,
        uses: np.ndarray | None = None,
        device: "torch.device | None" = None,
    ) -> "Content":
        """`order` shuffles the rows. Give `uses` if the IDs were made of vectors that are blended with behaviour."""
        empty = _empty(vectors[order[:SAMPLE]])
        return (empty if uses is None else replace(empty, much_used=much_used(uses, order))).extended(vectors, device)

    def extended(self, vectors: np.ndarray, device: "torch.device | None" = None) -> "Content":
        """With more items, on the same axes."""
        return self._with_items(len(vectors), vectors.__getitem__, device)

    def take(self, rows: np.ndarray, places: np.ndarray) -> "Content":
        """Only the items `rows`. `places` say where each of the first items is among those, or are -1."""
        used = places[self.much_used]
        return replace(self, vectors=self.vectors[rows], scales=self.scales[rows], much_used=used[used >= 0])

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

    def products(self, vector: np.ndarray) -> np.ndarray:
        """The dot product of a full vector with each item's, as far as it is kept."""
        along = self.axes @ vector * self.spreads
        return self.centre @ vector + self.scales * np.einsum("nc,c->n", self.vectors, along)

    def to_bytes(self) -> bytes:
        return save(vars(self), {"format_version": str(FORMAT_VERSION)})


def stored_content(release: Release) -> Content | None:
    """None for a release from before these were kept, and for one that `add` made of such a release."""
    return Content(**load(file_of(release, CONTENT))) if CONTENT in release.manifest["files"] else None


def content_from_ids(release: Release) -> Content:
    """A stand-in for a release that keeps no content: what its IDs decode to."""
    tokenizer = tokenizer_of(release)
    order = np.random.default_rng(0).permutation(len(release))[:SAMPLE]
    empty = _empty(tokenizer.decode(release.ids[order]))
    return empty._with_items(len(release), lambda part: tokenizer.decode(release.ids[part]), None)


def among_kin(
    release: Release, content: Content | None, vectors: np.ndarray, device: "torch.device | None"
) -> np.ndarray:
    """New items' vectors, turned as the blend turns those of unused items. What their kin's IDs decode to leads."""
    if not content or not len(pool := content.much_used):
        return vectors
    kin = kin_of(content.whitened(vectors, device), content.vectors[pool], device)
    weight = release.manifest["params"]["prepare"]["collaborative_weight"]
    return towards_kin(vectors, content.centre, kin, tokenizer_of(release).decode(release.ids[pool]), weight)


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
