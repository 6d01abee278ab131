"""Recommenders that use no IDs. Each returns (cases, places) items, best first, and then -1 if it runs out."""

from collections.abc import Iterator

import numpy as np
from scipy import sparse

from sidmill.params.retriever import CUTOFFS
from sidmill.recommender.histories import Histories, spans

PLACES = max(CUTOFFS)
NEIGHBOURS = 100
SHRINK = 50.0  # added to each item's count, so that two rare items seen together once are not a perfect match
DECAY = 0.5  # the weight of an item in a history, relative to the one after it
ENTRIES_AT_ONCE = 2**22


def by_popularity(uses: np.ndarray, seed: int) -> np.ndarray:
    """The items, most used first. Ties go by lot, since item numbers may tell of the future."""
    return np.lexsort((np.random.default_rng(seed).random(len(uses)), -uses))


def popularity(popular: np.ndarray, cases: Histories, filter_seen: bool) -> np.ndarray:
    return item_knn(sparse.csr_array((len(popular), len(popular))), popular, cases, filter_seen)


def similarities(windows: Histories, popular: np.ndarray) -> sparse.csr_array:
    """Each item's nearest neighbours, by the shrunk cosine between the sets of windows that two items are in."""
    owner, _, items = windows.flat(with_targets=True)
    met = _incidence(items, owner, (len(popular), len(windows)))
    counts, standing = np.diff(met.indptr), np.argsort(popular)
    met.data /= np.sqrt(np.repeat(counts, counts) + SHRINK)
    others, blocks = met.T.tocsr(), []
    for part in _parts(counts * (int(windows.lengths.max()) + 1)):
        block = (met[part] @ others).tocoo()
        block.data[block.row + part.start == block.col] = 0
        block.eliminate_zeros()
        kept, _ = top_entries(block, standing, NEIGHBOURS)
        blocks.append(sparse.csr_array((block.data[kept], (block.row[kept], block.col[kept])), block.shape))
    return sparse.vstack(blocks, format="csr")


def item_knn(similar: sparse.csr_array, popular: np.ndarray, cases: Histories, filter_seen: bool) -> np.ndarray:
    """The items most similar to a history's latest, the newest weighing most. Popularity breaks ties and fills up."""
    ranked, standing = np.full((len(cases), PLACES), -1), np.argsort(popular)
    for part in _parts(cases.lengths + cases.latest().lengths * NEIGHBOURS):
        whole, latest = cases[part], cases[part].latest()
        shape = (len(whole), len(popular))
        owner, position, items = latest.flat()
        scores = sparse.csr_array((DECAY ** (latest.lengths[owner] - 1 - position), (owner, items)), shape) @ similar
        owner, place = spans(np.minimum(whole.lengths + PLACES, len(popular)))
        scores = scores + sparse.csr_array((np.full(len(owner), 1e-30), (owner, popular[place])), shape)
        if filter_seen:
            owner, _, items = whole.flat()
            scores = scores - scores.multiply(_incidence(owner, items, shape))
            scores.eliminate_zeros()
        entries = scores.tocoo()
        kept, place = top_entries(entries, standing, PLACES)
        ranked[part][entries.row[kept], place] = entries.col[kept]
    return ranked


def _incidence(rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> sparse.csr_array:
    matrix = sparse.csr_array((np.ones(len(rows)), (rows, columns)), shape)
    matrix.data[:] = 1  # repeats were summed
    return matrix


def top_entries(entries: sparse.coo_array, standing: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Which entries are among the `count` largest of their row, and their places. The lower `standing` wins a tie."""
    # The bits of a positive float sort as it does, and float32 hides the rounding that depends on the order of a sum.
    keys = (entries.row.astype(np.int64) << 32) - entries.data.astype(np.float32).view(np.int32)
    order = np.lexsort((standing[entries.col], keys))
    _, place = spans(np.bincount(entries.row))
    return order[place < count], place[place < count]


def _parts(costs: np.ndarray) -> Iterator[slice]:
    """Slices of about `ENTRIES_AT_ONCE` in cost."""
    edges = [0, *(np.flatnonzero(np.diff(costs.cumsum() // ENTRIES_AT_ONCE)) + 1).tolist(), len(costs)]
    return map(slice, edges, edges[1:])
