"""Blend who uses what into the item vectors, so that items used together get like IDs.

The result lies in the content vectors' own space, with no basis fitted to the interactions. So `encode` works on
content alone, and one release's vectors compare with the next one's. An item that nobody has used borrows the behaviour
of its neighbours: the popular items with the most similar content.

Search queries and related pairs are blended in by the same rule, before the log and however large that is.
"""

import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import TYPE_CHECKING

import numpy as np

from sidmill.catalog.cooccurrence import cooccurrence
from sidmill.catalog.hashes import signatures
from sidmill.catalog.log import Log
from sidmill.search.scan import scan
from sidmill.tables.matrices import allocate

if TYPE_CHECKING:
    import torch
    from scipy import sparse

WINDOW = 5  # two interactions of one user count as together if they are at most this far apart
SIGNATURE_WEIGHT = 3.0  # how much it matters which items are used with an item, beside what those items are like
NEIGHBOURS = 8
MAX_POPULAR = 4096  # the most items among which neighbours are sought
RELATED_SHARE = 0.75  # of the weight: queries and pairs say less of each item than a log does
_BLOCK_FLOATS = 2**21


def blend(
    vectors: np.ndarray,
    key_hashes: np.ndarray,
    interactions: Log,
    weight: float,
    device: "torch.device | None" = None,
) -> np.ndarray:
    """Turn each vector, about the catalog's mean, towards the items one and two steps from it in people's histories."""
    used, transitions = _transitions([interactions], len(vectors))
    if not len(used):
        return vectors
    width, mean = vectors.shape[1], vectors.mean(0, dtype=np.float64).astype(np.float32)
    pulls = _pulls(vectors, mean, key_hashes, used, transitions)
    blended = _filled(len(vectors), width, lambda part: vectors[part])
    for part in _parts(len(used), width):
        blended[used[part]] = _turned(vectors[used[part]], mean, pulls[part], weight)

    counts = np.bincount(interactions.item, minlength=len(vectors))
    pool, unused = popular_items(counts, np.argsort(key_hashes)), np.flatnonzero(counts == 0)
    content, behaviour = vectors[pool] - mean, blended[pool]
    for part in _parts(len(unused), width):
        rows = unused[part]
        blended[rows] = towards_neighbours(
            vectors[rows], mean, used_neighbours(vectors[rows] - mean, content, device), behaviour, weight
        )
    return blended


def blend_related(
    vectors: np.ndarray, key_hashes: np.ndarray, groups: Sequence[Log], texts: np.ndarray | None, weight: float
) -> np.ndarray:
    """Turn each vector towards the items that share a query or a pair with it, and as far towards its queries' texts.

    In `groups`, each query or pair is a user with one order. `texts` has a vector for each user of the first. An item
    that is in no group stays as it is: borrowing from its neighbours made queries find it less often.
    """
    from scipy import sparse

    width, mean = vectors.shape[1], vectors.mean(0, dtype=np.float64).astype(np.float32)
    pulls = _filled(len(vectors), width, lambda part: np.zeros_like(vectors[part]))
    used, transitions = _transitions(groups, len(vectors))
    if len(used):
        pulls[used] = _pulls(vectors, mean, key_hashes, used, transitions)
    if texts is not None:
        answers = sparse.csr_array((groups[0].weight, (groups[0].item, groups[0].user)), (len(vectors), len(texts)))
        directions = _filled(len(texts), width, lambda part: _unit(texts[part] - mean))
        for part in _parts(len(vectors), width):
            pulls[part] = _unit(pulls[part]) + _unit(answers[part] @ directions)
    return _filled(len(vectors), width, lambda part: _turned(vectors[part], mean, pulls[part], RELATED_SHARE * weight))


def popular_items(counts: np.ndarray, order: np.ndarray) -> np.ndarray:
    """The more used half of the items that are used at all. `order` breaks ties."""
    return order[np.argsort(-counts[order], kind="stable")[: min(-(-np.count_nonzero(counts) // 2), MAX_POPULAR)]]


def used_neighbours(content: np.ndarray, pool: np.ndarray, device: "torch.device | None" = None) -> np.ndarray:
    """For each centred vector, the `NEIGHBOURS` rows of `pool` nearest by cosine. With no `device`, by numpy."""
    queries, corpus = (_unit(each.astype(np.float32)) for each in (content, pool))
    if device is None:
        return scan(queries, corpus, NEIGHBOURS)[1]
    import torch

    return scan(torch.from_numpy(queries).to(device), torch.from_numpy(corpus).to(device), NEIGHBOURS)[1].cpu().numpy()


def towards_neighbours(
    vectors: np.ndarray, mean: np.ndarray, neighbours: np.ndarray, pool: np.ndarray, weight: float
) -> np.ndarray:
    """Turn each vector towards its `neighbours`, which are rows of the blended vectors `pool`."""
    directions = _unit(pool - mean)
    return _turned(vectors, mean, reduce(np.add, (directions[column] for column in neighbours.T)), weight)


def _turned(vectors: np.ndarray, mean: np.ndarray, pull: np.ndarray, weight: float) -> np.ndarray:
    own = vectors - mean
    return mean + np.linalg.norm(own, axis=1, keepdims=True) * _unit((1 - weight) * _unit(own) + weight * _unit(pull))


def _pulls(
    vectors: np.ndarray, mean: np.ndarray, key_hashes: np.ndarray, used: np.ndarray, transitions: "sparse.csr_array"
) -> np.ndarray:
    """For each of the items `used`, the direction of those one step from it plus that of those two steps from it."""
    width = vectors.shape[1]

    def own(part: slice) -> np.ndarray:
        return _unit(vectors[used[part]] - mean) + SIGNATURE_WEIGHT * signatures(key_hashes[used[part]], width)

    def step(traits: np.ndarray) -> np.ndarray:
        typical = transitions.mean(0).astype(np.float32) @ traits
        return _filled(len(used), width, lambda part: _unit(transitions[part] @ traits - typical))

    near = step(_filled(len(used), width, own))
    near += step(near)
    return near


def _transitions(logs: Sequence[Log], count: int) -> tuple[np.ndarray, "sparse.csr_array"]:
    """The items that were used with another, and among those, each one's share of each other. Rows sum to 1."""
    follows = reduce(operator.add, (cooccurrence(each, count, WINDOW) for each in logs))
    shares = follows + follows.T
    used = np.flatnonzero(np.diff(shares.indptr))
    shares = shares[used][:, used]
    shares.data *= shares.sum(1)[shares.indices] ** -0.3  # a best-seller says little about the items used with it
    shares.data /= np.repeat(shares.sum(1), np.diff(shares.indptr))
    return used, shares


def _parts(rows: int, width: int) -> list[slice]:
    size = max(_BLOCK_FLOATS // width, 1)
    return [slice(start, start + size) for start in range(0, rows, size)]


def _filled(rows: int, width: int, make: Callable[[slice], np.ndarray]) -> np.ndarray:
    array = allocate(rows, width, np.float32)
    for part in _parts(rows, width):
        array[part] = make(part)
    return array


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
