"""What a catalog's own vectors and histories allow, which is what the verdict holds its IDs to.

The IDs and the baselines are scored on the same items. A large catalog is sampled, so the cost stops growing with it.
"""

from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch.nn import functional

from sidmill.catalog.log import Log
from sidmill.catalog.split import TEST, roles
from sidmill.evaluate.quality import CANDIDATES, neighbour_pairs, next_pairs, prefix_recall
from sidmill.hardware import as_tensor
from sidmill.search.kmeans import kmeans

ITEMS = 16_384
QUERIES = 2000
PAIRS = 4000
FEWEST_PAIRS = 100  # with fewer users, next-item recall is mostly luck
CLUSTER_ITEMS = 80
WINDOW = 5  # two interactions of one user count as together if they are at most this far apart


def baselines(
    vectors: np.ndarray | None, codes: np.ndarray, interactions: Log | None, unseen: np.ndarray | None = None
) -> dict[str, Any]:
    """The two recalls of the IDs, of plain k-means on the vectors, and of counting which items are used together.

    `unseen` is as in `quality.score`.
    """
    random = np.random.default_rng(0)
    pairs = np.empty((2, 0), np.int64) if interactions is None else next_pairs(interactions)
    pairs = pairs[:, random.permutation(pairs.shape[1])[:PAIRS]]
    rows = np.concatenate([pairs.ravel(), random.choice(len(codes), min(len(codes), ITEMS), replace=False)])
    rows = np.sort(rows[np.sort(np.unique(rows, return_index=True)[1])[:ITEMS]])

    found: dict[str, Any] = {"items": len(rows)}
    rivals = {"ids": codes[rows]}
    if vectors is not None and len(rows) > 1:
        sample = np.asarray(vectors[rows])
        rivals["kmeans"] = _clusters(sample)
        neighbours = neighbour_pairs(sample, random.permutation(len(rows))[:QUERIES])
        found["neighbour_recall"] = {name: round(prefix_recall(each, *neighbours), 4) for name, each in rivals.items()}
    if interactions is not None and pairs.shape[1] >= FEWEST_PAIRS:
        before, after = np.searchsorted(rows, pairs)
        rivals["ids"] = (codes if unseen is None else unseen)[rows]
        recalls = {name: prefix_recall(each, before, after) for name, each in rivals.items()}
        recalls["histories"] = _counted_recall(_used_together(interactions, rows, len(codes)), before, after)
        found["next_item_recall"] = {name: round(recall, 4) for name, recall in recalls.items()}
        found["history_shift"] = _shift(vectors, codes, np.unique(pairs, axis=1))
    return found


def _clusters(vectors: np.ndarray) -> np.ndarray:
    """IDs of one code, by k-means."""
    points = as_tensor(vectors)
    points /= points.abs().max().clamp(min=1e-30)
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        return kmeans(points.sub_(points.mean(0)), max(len(points) // CLUSTER_ITEMS, 2), 8).numpy()[:, None]


def _used_together(interactions: Log, rows: np.ndarray, items: int) -> sparse.csr_array:
    """How often each two of `rows` are near each other in a history. No last order counts: it is the answer."""
    places = np.full(items, -1, np.int32)
    places[rows] = np.arange(len(rows))
    users, used = interactions.user, places[interactions.item]
    used[roles(interactions, "leave-one-out") == TEST] = -1
    counts = sparse.csr_array((len(rows), len(rows)), dtype=np.float32)
    for gap in range(1, WINDOW + 1):
        first, second = used[:-gap], used[gap:]
        together = (users[:-gap] == users[gap:]) & (first >= 0) & (second >= 0) & (first != second)
        counts += sparse.csr_array(
            (np.ones(together.sum(), np.float32), (first[together], second[together])), counts.shape
        )
    return (counts + counts.T).tocsr()


def _counted_recall(counts: sparse.csr_array, queries: np.ndarray, targets: np.ndarray) -> float:
    """The chance that a target is among the 100 items most often used with its query, ties by lot."""
    chances = []
    for query, own in zip(queries, counts[queries, targets], strict=True):
        row = counts.data[counts.indptr[query] : counts.indptr[query + 1]]
        tied = np.count_nonzero(row == own) if own else counts.shape[0] - 1 - len(row)
        chances.append((CANDIDATES - np.count_nonzero(row > own)) / tied)
    return float(np.clip(chances, 0, 1).mean())


def _shift(vectors: np.ndarray | None, codes: np.ndarray, pairs: np.ndarray) -> int:
    """1 or -1 if items used together are far more alike once each is moved by that many rows, and otherwise 0.

    That is what histories look like whose items are counted from 1 while the rows are counted from 0, or the reverse.
    """

    def likeness(shift: int) -> np.ndarray:
        rows = (pairs + shift) % len(codes)
        if vectors is None:
            return (codes[rows[0], 0] == codes[rows[1], 0]).astype(float)
        both = as_tensor(vectors[rows.ravel()])
        before, after = functional.normalize(both - both.mean(0)).chunk(2)
        return (before * after).sum(1).numpy()

    given = likeness(0)
    for shift in (1, -1):
        gain = likeness(shift) - given
        if gain.mean() > max(abs(given.mean()), 5 * gain.std() / len(gain) ** 0.5):
            return shift
    return 0
