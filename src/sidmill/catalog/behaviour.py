"""Blend who uses what into the item vectors, so that items used together get like IDs.

The result lies in the content vectors' own space, with no basis fitted to the interactions. So `encode` works on
content alone, and one release's vectors compare with the next one's. An item that nobody has used borrows the behaviour
of its kin: the much-used items with the most similar content.
"""

from collections.abc import Callable
from functools import reduce
from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from sidmill.catalog.hashes import signatures
from sidmill.catalog.vectors import allocate
from sidmill.quantize.tiles import tiles

if TYPE_CHECKING:
    import torch
    from scipy import sparse

WINDOW = 5  # two interactions of one user count as together if they are at most this far apart
SIGNATURE_WEIGHT = 3.0  # how much it matters which items are used with an item, beside what those items are like
KIN = 8
MUCH_USED = 4096  # the most items among which kin are sought
_BLOCK_FLOATS = 2**21


def blend(
    vectors: np.ndarray,
    key_hashes: np.ndarray,
    interactions: pl.DataFrame,
    weight: float,
    device: "torch.device | None" = None,
) -> np.ndarray:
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
        blended[used[part]] = _turned(vectors[used[part]], mean, near[part] + far[part], weight)

    uses = np.bincount(interactions["item"].to_numpy(), minlength=len(vectors))
    pool, unused = much_used(uses, np.argsort(key_hashes)), np.flatnonzero(uses == 0)
    content, behaviour = vectors[pool] - mean, blended[pool]
    for start in range(0, len(unused), size):
        rows = unused[start : start + size]
        blended[rows] = towards_kin(
            vectors[rows], mean, kin_of(vectors[rows] - mean, content, device), behaviour, weight
        )
    return blended


def much_used(uses: np.ndarray, order: np.ndarray) -> np.ndarray:
    """The more used half of the items that are used at all. `order` breaks ties."""
    return order[np.argsort(-uses[order], kind="stable")[: min(-(-np.count_nonzero(uses) // 2), MUCH_USED)]]


def kin_of(content: np.ndarray, pool: np.ndarray, device: "torch.device | None" = None) -> np.ndarray:
    """For each centred vector, the `KIN` rows of `pool` that are nearest by cosine. With no `device`, by numpy."""
    queries, corpus = (_unit(each.astype(np.float32)) for each in (content, pool))
    if device is None:
        count = min(KIN, len(pool))
        parts = tiles(len(queries), len(pool))
        return np.concatenate([np.argpartition(queries[part] @ corpus.T, -count)[:, -count:] for part in parts])
    import torch

    from sidmill.quantize.neighbours import closest

    outside = torch.full((len(queries),), -1, device=device)
    found = closest(torch.from_numpy(queries).to(device), torch.from_numpy(corpus).to(device), KIN, outside)[1]
    return found.cpu().numpy()


def towards_kin(vectors: np.ndarray, mean: np.ndarray, kin: np.ndarray, pool: np.ndarray, weight: float) -> np.ndarray:
    """Turn each vector towards its `kin`, which are rows of the blended vectors `pool`."""
    directions = _unit(pool - mean)
    return _turned(vectors, mean, reduce(np.add, (directions[column] for column in kin.T)), weight)


def _turned(vectors: np.ndarray, mean: np.ndarray, pull: np.ndarray, weight: float) -> np.ndarray:
    own = vectors - mean
    return mean + np.linalg.norm(own, axis=1, keepdims=True) * _unit((1 - weight) * _unit(own) + weight * _unit(pull))


def root_weights(interactions: pl.DataFrame) -> np.ndarray:
    """A pair of interactions counts the product of their two values, which is 1 unless the log has weights."""
    if "weight" not in interactions.columns:
        return np.ones(len(interactions), np.float32)
    weights = interactions["weight"].to_numpy()
    return np.sqrt(weights / weights.mean(), dtype=np.float32)


def _links(interactions: pl.DataFrame, count: int) -> tuple[np.ndarray, "sparse.csr_array"]:
    """The items that were used with another, and among those, each one's share of each other. Rows sum to 1."""
    from scipy import sparse

    users, items = interactions["user"].to_numpy(), interactions["item"].to_numpy()
    links, roots = sparse.csr_array((count, count), dtype=np.float32), root_weights(interactions)
    for gap in range(1, WINDOW + 1):
        pairs = (users[gap:] == users[:-gap]) & (items[gap:] != items[:-gap])
        weights = gap**-0.5 * roots[gap:][pairs] * roots[:-gap][pairs]
        links = links + sparse.csr_array((weights, (items[gap:][pairs], items[:-gap][pairs])), shape=(count, count))
    links = links + links.T
    used = np.flatnonzero(np.diff(links.indptr))
    links = links[used][:, used]
    links.data *= links.sum(1)[links.indices] ** -0.3  # a best-seller says little about the items used with it
    links.data /= np.repeat(links.sum(1), np.diff(links.indptr))
    return used, links


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
