"""`scan` for a large corpus, with the tree of IDs as an inverted file. The rows that share a prefix are a cell.

A query scores each cell by its centroid, and then the rows of the best cells. The centroids come from the vectors and
not from a codebook, so any IDs serve. Those that say little about the vectors cost time, and not recall.

Importing this takes a second, and some more the first time, when Numba compiles it.
"""

import numpy as np
import torch
from torch.nn.functional import normalize

from sidmill.ids import groups
from sidmill.search.kmeans import sums_by_code
from sidmill.search.nearest import searcher
from sidmill.search.nearest_int8 import compiled
from sidmill.search.scan import rising_order, scan
from sidmill.tiles import tiles

CELL_ROWS, MOST_CELLS = 2, 2**17  # the cells are the longest prefixes that are so full on average, and so few
SIBLINGS, STEPS = 256, 2  # the most cells among which a row may move, and how often
RECALL, NEIGHBOURS = 0.975, 32  # the budget reaches this share of the trials' best rows, which are so many for each
FEWEST = 2**10  # rows in a budget
SAMPLE = 2**12  # rows, by whose cells a query finds how far its budget lasts


class Index:
    """Scores are products with the rows of `vectors`, which are bytes, each scaled to length 1.

    `budget` is about how many rows a query scores. It is measured on `trials`, which should be as hard as any queries.
    """

    def __init__(self, vectors: np.ndarray, ids: np.ndarray, trials: np.ndarray) -> None:
        cells, self.centroids = _cells(vectors, ids)
        # A place is a position in `rows`, `vectors` and `scales`, which are in order of cell.
        self.rows, self.starts = rising_order(cells), np.bincount(cells + 1, minlength=len(self.centroids) + 1).cumsum()
        self.vectors = vectors[self.rows]
        self.scales = np.einsum("rd,rd->r", self.vectors, self.vectors, dtype=np.float32).clip(1e-12) ** -0.5
        self.stride = len(cells) // SAMPLE + 1
        self.sample = self.rows[:: self.stride]
        self.sample_cells = cells[self.sample]

        best = self.rows[scan(trials, self.vectors, NEIGHBOURS, scales=self.scales)[1]]
        needed = [
            self.stride * (nearness[self.sample_cells] >= nearness[own, None]).sum(1)
            for nearness, own in zip(trials @ self.centroids.T, cells[best], strict=True)
        ]
        self.budget = max(int(np.quantile(needed, RECALL)), FEWEST)

    def scan(
        self,
        queries: np.ndarray,
        count: int,
        *,
        exclude: tuple[np.ndarray, np.ndarray] | None = None,
        among: np.ndarray | None = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        """As `scan`. Only rows of `among` count towards the budget, so under a narrow mask the result is exact."""
        askers, rows = exclude or np.empty((2, 0), np.int64)
        excluded = np.append(np.sort(askers * len(self.rows) + rows), np.iinfo(np.int64).max)
        sample = self.sample_cells if among is None else self.sample_cells[among[self.sample]]
        among, count = np.array([] if among is None else among, bool), min(count, len(self.rows))
        reach = int(self.budget * max(count / NEIGHBOURS, 1) ** 0.5 / self.stride)  # in rows of the sample
        scores, found = np.empty((len(queries), count), np.float32), np.empty((len(queries), count), np.int64)

        def search(asked: np.ndarray, everywhere: bool) -> None:
            chosen, floors = queries[asked].astype(np.float32, order="C"), np.full(len(asked), -np.inf, np.float32)
            nearness = self.centroids @ chosen.T
            if not everywhere:
                floors[:] = np.partition(nearness.take(sample, 0).T.copy(), -reach - 1)[:, -reach - 1]
            corpus = self.starts, self.rows, self.vectors, self.scales
            scores[asked], found[asked] = _best(chosen, asked, nearness, floors, *corpus, among, excluded, count)

        for part in tiles(len(queries), len(self.centroids)):
            search(asked := np.arange(part.start, part.stop), everywhere=reach >= len(sample))
            if reach < len(sample) and len(short := asked[found[part, -1] < 0]):
                search(short, everywhere=True)
        return scores, found


def _cells(vectors: np.ndarray, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row's cell, and the cells' centroids, of length 1.

    Making IDs unique, or blending in behaviour, leaves rows far from their prefix's centroid. So rows move among
    sibling cells, by a few steps of k-means. That more than halves the budget.
    """
    length, most = 1, min(len(ids) / CELL_ROWS, MOST_CELLS)
    while length < ids.shape[1] and groups(ids[:, : length + 1]).max() < most:
        length += 1
    prefixes = ids[:, :length].astype(np.int64)
    cells = groups(prefixes)
    prefixes[:, -1] //= SIBLINGS
    families, centroids = groups(prefixes), []
    for rows in np.split(rising_order(families), np.bincount(families).cumsum()[:-1]):
        first, unit = cells[rows].min(), normalize(torch.from_numpy(vectors[rows]).float())
        own = torch.from_numpy(cells[rows] - first)
        size = int(own.max()) + 1
        for _ in range(STEPS):
            own = searcher(normalize(sums_by_code(unit, own, size)), torch.zeros(size), 0)(unit)
        cells[rows] = first + own.numpy()
        centroids.append(normalize(sums_by_code(unit, own, size)).numpy())
    return cells, np.concatenate(centroids)


@compiled
def _best(
    queries: np.ndarray,
    askers: np.ndarray,
    nearness: np.ndarray,
    floors: np.ndarray,
    starts: np.ndarray,
    rows: np.ndarray,
    vectors: np.ndarray,
    scales: np.ndarray,
    among: np.ndarray,
    excluded: np.ndarray,
    count: int,
) -> tuple[np.ndarray, np.ndarray]:
    """The best rows of the cells whose `nearness`, which is (cells, queries), reaches each query's floor.

    An empty `among` allows all. It goes cell by cell, so that a batch reads each once. The indices of its inner loop
    are unsigned, which Numba need not check.
    """
    scores, found = np.full((len(queries), count), -np.inf, np.float32), np.full((len(queries), count), -1, np.int64)
    probing, places = np.empty(len(queries), np.uint32), np.empty(np.diff(starts).max(), np.uint32)
    for cell in range(len(nearness)):
        probes = size = 0
        for n in range(len(queries)):
            if nearness[cell, n] >= floors[n]:
                probing[probes] = n
                probes += 1
        for place in range(starts[cell], starts[cell + 1] if probes else 0):
            places[size] = place
            size += not len(among) or among[rows[place]]
        for probe in range(probes):
            query = probing[probe]
            worst = scores[query, -1]
            for member in range(size):
                place, score = places[member], np.float32(0)
                for i in range(queries.shape[1]):
                    score += queries[query, i] * np.float32(vectors[place, i])
                if (score := score * scales[place]) >= worst:
                    pair = askers[query] * len(rows) + rows[place]
                    if excluded[np.searchsorted(excluded, pair)] != pair:
                        _insert(scores[query], found[query], score, rows[place])
                        worst = scores[query, -1]
    return scores, found


@compiled
def _insert(scores: np.ndarray, rows: np.ndarray, score: float, row: int) -> None:
    """Into a list that is best first, and loses its last. Ties go to the first row."""
    rank = len(scores) - 1
    while rank >= 0 and (score, -row) > (scores[rank], -rows[rank]):
        if rank + 1 < len(scores):
            scores[rank + 1], rows[rank + 1] = scores[rank], rows[rank]
        scores[rank], rows[rank] = score, row
        rank -= 1
