"""Blend who uses what into the item vectors, so that items used together get like IDs.

The result lies in the content vectors' own space, with no basis fitted to the interactions. So an item that nobody has
used keeps its vector, `encode` works on content alone, and one release's vectors compare with the next one's.
"""

from collections.abc import Callable

import numpy as np
import polars as pl
from scipy import sparse

from sidmill.catalog.hashes import signatures
from sidmill.catalog.vectors import allocate

WINDOW = 5  # two interactions of one user count as together if they are at most this far apart
SIGNATURE_WEIGHT = 3.0  # how much it matters which items are used with an item, beside what those items are like
_BLOCK_FLOATS = 2**21


def blend(vectors: np.ndarray, key_hashes: np.ndarray, interactions: pl.DataFrame, weight: float) -> np.ndarray:
    """Turn each vector, about the catalog's mean, towards the items one and two steps from it in people's histories."""
    used, links = _links(interactions, len(vectors))
    if not len(used):
        return vectors
    width, size = vectors.shape[1], max(_BLOCK_FLOATS // vectors.shape[1], 1)
    mean = vectors.mean(0, dtype=np.float64).astype(np.float32)

    def filled(rows: int, make: Callable[[slice], np.ndarray]) -> np.ndarray:
        array = allocate(rows, width, np.float32)
        for start in range(0, rows, size):
            array[start : start + size] = make(slice(start, start + size))
        return array

    def step(traits: np.ndarray) -> np.ndarray:
        typical = links.mean(0).astype(np.float32) @ traits
        return filled(len(used), lambda part: _unit(links[part] @ traits - typical))

    near = step(
        filled(
            len(used),
            lambda part: (
                _unit(vectors[used[part]] - mean) + SIGNATURE_WEIGHT * signatures(key_hashes[used[part]], width)
            ),
        )
    )
    far = step(near)
    blended = filled(len(vectors), lambda part: vectors[part])
    for start in range(0, len(used), size):
        part = slice(start, start + size)
        own = vectors[used[part]] - mean
        direction = _unit((1 - weight) * _unit(own) + weight * _unit(near[part] + far[part]))
        blended[used[part]] = mean + np.linalg.norm(own, axis=1, keepdims=True) * direction
    return blended


def _links(interactions: pl.DataFrame, count: int) -> tuple[np.ndarray, sparse.csr_array]:
    """The items that were used with another, and among those, each one's share of each other. Rows sum to 1."""
    users, items = interactions["user"].to_numpy(), interactions["item"].to_numpy()
    links = sparse.csr_array((count, count), dtype=np.float32)
    for gap in range(1, WINDOW + 1):
        pairs = (users[gap:] == users[:-gap]) & (items[gap:] != items[:-gap])
        weights = np.full(pairs.sum(), gap**-0.5, np.float32)
        links = links + sparse.csr_array((weights, (items[gap:][pairs], items[:-gap][pairs])), shape=(count, count))
    links = links + links.T
    used = np.flatnonzero(np.diff(links.indptr))
    links = links[used][:, used]
    links.data *= links.sum(1)[links.indices] ** -0.3  # a best-seller says little about the items used with it
    links.data /= np.repeat(links.sum(1), np.diff(links.indptr))
    return used, links


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
