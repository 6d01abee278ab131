"""How well IDs describe their items, judged from the IDs alone so that every tokenizer is judged alike."""

from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor
from torch.nn import functional

from sidmill.catalog.log import Log
from sidmill.hardware import as_tensor, linear
from sidmill.ids import groups, usage
from sidmill.progress import progress
from sidmill.search.scan import merge, top
from sidmill.tiles import in_parallel, tiles

NEIGHBOURS = 10
CANDIDATES = 100
QUERIES = 4000
FEWEST_QUERIES = 256
COMPARISONS = 4 * 10**8  # past this, the search for neighbours takes fewer queries
FITTED = 2**18  # items from which explained variance is found, to within 0.001
FITTED_PER_TOKEN = 128
STRETCH = 2**17  # items that one thread takes at a time
BLOCK = 2048
LARGE_SEARCH = 2**27  # comparisons from which `Search` repays the time that it takes to load
CPU = torch.device("cpu")


def score(
    vectors: np.ndarray,
    codes: np.ndarray,
    interactions: Log | None = None,
    device: torch.device = CPU,
    unseen: np.ndarray | None = None,
) -> dict[str, Any]:
    """Every figure for `codes`, which are integers from 0, one row per vector.

    If they have learnt the users' last orders, give `unseen`, codes that have not, to measure next-item recall with.
    """
    figures = usage(codes)
    figures["explained_variance"] = round(explained_variance(vectors, codes), 4)
    recalls = neighbour_recalls(vectors, codes, device=device)
    figures["neighbour_recall"] = round(float(recalls.mean()), 4)
    if 1 < len(recalls) < len(codes):  # the 95% margin of a sample
        variance = recalls.var(ddof=1) / len(recalls) * (1 - len(recalls) / len(codes))
        figures["neighbour_recall_margin"] = round(1.96 * float(variance) ** 0.5, 4)
    unseen = codes if unseen is None else unseen
    if interactions is not None and (recall := next_item_recall(interactions, unseen)) is not None:
        figures["next_item_recall"] = round(recall, 4)
    return figures


def explained_variance(vectors: np.ndarray, codes: np.ndarray) -> float:
    """The share of the vectors' variance that the best sum of one vector per token explains.

    A large catalog is sampled. A sample is easier to fit, so its figure is corrected for the degrees of freedom.
    """
    items, tokens = len(codes), int((codes.max(0) + 1).sum())
    if items <= (sampled := max(FITTED, FITTED_PER_TOKEN * tokens)):
        return _explained(vectors, np.arange(items), codes)
    rows = np.sort(np.random.default_rng(0).choice(items, sampled, replace=False))
    return 1 - (1 - _explained(vectors, rows, codes[rows])) * (1 - tokens / items) / (1 - tokens / sampled)


def _explained(vectors: np.ndarray, rows: np.ndarray, codes: np.ndarray) -> float:
    items, levels = codes.shape
    offsets = np.cumsum([0, *(codes.max(0) + 1)])
    tokens = codes + offsets[:-1]
    origin = as_tensor(vectors[rows[:: -(-items // 1000)]]).mean(0)  # near the mean, so that float32 sums stay precise

    def summed(first: int) -> tuple[Tensor, float]:
        sums, squares = torch.zeros(offsets[-1], vectors.shape[1]), 0.0
        for part in tiles(min(STRETCH, items - first), vectors.shape[1]):
            block = torch.from_numpy(vectors[rows[first:][part]]).float().sub_(origin)
            squares += float(torch.linalg.vector_norm(block, dim=1).double().square().sum())
            for column in torch.from_numpy(tokens[first:][part].T.copy()):
                sums.index_add_(0, column, block)
        return sums, squares

    sums, squares = torch.zeros(offsets[-1], vectors.shape[1]), 0.0
    for more_sums, more_squares in in_parallel(summed, range(0, items, STRETCH)):
        sums, squares = sums + more_sums, squares + more_squares
    one_hot = sparse.csr_array((np.ones(tokens.size, np.float32), tokens.ravel(), np.arange(items + 1) * levels))
    counts = torch.from_numpy(np.bincount(tokens.ravel())).double()[:, None]
    mean = sums[: offsets[1]].double().sum(0) / items
    variance = squares - items * float(mean.square().sum())
    if variance <= 0:
        return 1.0
    return _best_fit((one_hot.T @ one_hot).tocsr(), counts, sums.double() - counts * mean) / variance


def _best_fit(gram: sparse.csr_array, counts: Tensor, moments: Tensor) -> float:
    """The sum of squares that a least-squares fit explains, by conjugate gradients on the normal equations."""
    columns, starts = torch.from_numpy(gram.indices).long(), torch.from_numpy(gram.indptr[:-1]).long()
    weights, counts, left = torch.from_numpy(gram.data), counts.clamp(min=1).float(), moments.float()
    direction, explained, before = torch.zeros_like(left), 0.0, 1.0
    for _ in range(500):
        steepest = left / counts
        if (size := float((left * steepest).sum())) <= 2e-6 * explained:
            break
        direction = steepest.add_(direction, alpha=size / before)
        bent = functional.embedding_bag(columns, direction, starts, mode="sum", per_sample_weights=weights)
        step = size / float((direction * bent).sum())
        explained, before = explained + step * size, size
        left.sub_(bent, alpha=step)
    return explained


def neighbour_recalls(
    vectors: np.ndarray, codes: np.ndarray, queries: np.ndarray | None = None, device: torch.device = CPU
) -> np.ndarray:
    """For each query, the share of its 10 nearest neighbours, by cosine, among the 100 items with the most like IDs."""
    if len(vectors) < 2:
        return np.ones(1)
    if queries is None:
        count = int(np.clip(COMPARISONS // len(vectors), FEWEST_QUERIES, QUERIES))
        queries = np.random.default_rng(0).permutation(len(vectors))[:count]
    return chances(codes, *neighbour_pairs(vectors, queries, device)).reshape(len(queries), -1).mean(1)


def neighbour_pairs(vectors: np.ndarray, queries: np.ndarray, device: torch.device = CPU) -> np.ndarray:
    """(2, pairs): the row of each of `queries`, with that of each of its nearest neighbours.

    This is `scan` turned round, for a few queries and vectors that may not fit in memory: each block is read once.
    """
    count = min(NEIGHBOURS, len(vectors) - 1)
    asking, search = functional.normalize(as_tensor(vectors[queries], device)), None
    if device == CPU and len(queries) * len(vectors) >= LARGE_SEARCH:
        from sidmill.search.nearest_int8 import Search

        search = Search(asking.numpy(), np.zeros(len(queries)))

    def best_from(first: int) -> tuple[Tensor, Tensor]:
        """The best in one stretch of items. Once a query has some, few blocks hold anything better."""
        scores = asking.new_full((len(queries), count), -2.0)
        rows = torch.zeros_like(scores, dtype=torch.int64)
        for start in range(first, min(first + STRETCH, len(vectors)), BLOCK):
            if search:
                search.keep_nearest(vectors[start : start + BLOCK], start, queries, scores.numpy(), rows.numpy())
                continue
            block = as_tensor(vectors[start : start + BLOCK], device)
            block /= torch.linalg.vector_norm(block, dim=1, keepdim=True).clamp(min=1e-12)
            cosines = linear(block, asking)
            inside = np.flatnonzero((queries >= start) & (queries < start + len(block)))
            cosines[queries[inside] - start, inside] = -torch.inf
            better = (cosines.amax(0) > scores[:, -1]).nonzero()[:, 0]
            values, found = top(cosines.index_select(1, better).T.contiguous(), count)
            scores[better], rows[better] = merge([(scores[better], rows[better]), (values, found + start)], count)
        return scores, rows

    bests = []
    with progress("Scoring", len(vectors), "item", bar=False) as advance:
        for best in in_parallel(best_from, range(0, len(vectors), STRETCH), device):
            bests.append(best)
            advance(STRETCH)
    neighbours = merge(bests, count)[1]
    return np.stack([np.repeat(queries, count), neighbours.cpu().numpy().ravel()])


def next_item_recall(interactions: Log, codes: np.ndarray) -> float | None:
    """The same recall for an item of each user's last order, looked up from one of the order before.

    None if no user has two orders.
    """
    pairs = next_pairs(interactions)
    return prefix_recall(codes, *pairs) if pairs.size else None


def next_pairs(interactions: Log) -> np.ndarray:
    """(2, users): an item of each of a user's last two orders, where they differ."""
    user, item = interactions.user, interactions.item.astype(np.int64)
    starts = np.flatnonzero(interactions.order_starts)
    last = starts[np.diff(user[starts], append=-1) != 0]
    last = last[(last > 0) & (user[last - 1] == user[last]) & (item[last - 1] != item[last])]
    return np.stack([item[last - 1], item[last]])


def prefix_recall(codes: np.ndarray, queries: np.ndarray, targets: np.ndarray) -> float:
    """The chance that a target is among the 100 items that share the longest prefix with its query, ties by lot."""
    return float(chances(codes, queries, targets).mean())


def chances(codes: np.ndarray, queries: np.ndarray, targets: np.ndarray, items: int | None = None) -> np.ndarray:
    """For each of `queries`, that of `prefix_recall`. With `items`, the rows of `codes` after those are no items."""
    items = items or len(codes)
    own = queries < items
    as_near = items - own  # other items at least as near to the query as its target
    nearer = np.zeros(len(queries))
    together = np.ones(len(queries), bool)
    for length in range(1, codes.shape[1] + 1):
        group = groups(codes[:, :length])
        others = np.bincount(group[:items], minlength=group.max() + 1)[group[queries]] - own
        still = group[queries] == group[targets]
        as_near, nearer = np.where(still, others, as_near), np.where(together & ~still, others, nearer)
        together = still
    return np.clip((CANDIDATES - nearer) / np.maximum(as_near - nearer, 1), 0, 1)
