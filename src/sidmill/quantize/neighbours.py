"""Nearest neighbours by cosine: exact for given queries, and close to linear in time for a whole graph."""

import torch
from torch import Tensor
from torch.nn import functional

from sidmill.hardware import linear
from sidmill.quantize.kmeans import kmeans, means
from sidmill.quantize.nearest import distance_bias
from sidmill.quantize.tiles import in_parallel, joined, tiles

EXACT_UP_TO = 20_000  # items; a larger graph is searched cell by cell
CELL_ITEMS = 512
CELLS_PER_ITEM = 4
CANDIDATES_PER_NEIGHBOUR = 3
HUB_PENALTY = 0.7
_GROUP = 32


def top(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`scores.topk(count)`, faster on wide rows: only the best `count` groups of columns can hold them."""
    rows, width = scores.shape
    if width < 4 * count * _GROUP:
        return scores.topk(min(count, width))
    whole = width // _GROUP * _GROUP
    groups = scores[:, :whole].unflatten(1, (-1, _GROUP)).amax(2).topk(count).indices
    columns = (groups[:, :, None] * _GROUP + torch.arange(_GROUP, device=scores.device)).flatten(1)
    columns = torch.cat([columns, torch.arange(whole, width, device=scores.device).expand(rows, -1)], 1)
    values, places = scores.gather(1, columns).topk(count)
    return values, columns.gather(1, places)


def closest(queries: Tensor, corpus: Tensor, count: int, own_rows: Tensor) -> tuple[Tensor, Tensor]:
    """The highest dot products of each query, and their rows in `corpus`, leaving out the query's own row.

    A query that is not in the corpus has any number outside it as its own row.
    """

    def search(part: slice) -> tuple[Tensor, Tensor]:
        scores = linear(queries[part], corpus)
        inside = ((own_rows[part] >= 0) & (own_rows[part] < len(corpus))).nonzero()[:, 0]
        scores[inside, own_rows[part][inside]] = -torch.inf
        return top(scores, count)

    values, rows = joined(in_parallel(search, tiles(len(queries), len(corpus)), queries.device), len(queries))
    return values, rows


def without_hubs(vectors: Tensor, count: int) -> Tensor:
    """(N, count): each vector's neighbours, with hubs marked down.

    A hub is near to a great many vectors, and would draw them all into one cluster. So of the nearest candidates,
    those are kept that are nearest for how crowded their own surroundings are.
    """
    scores, candidates = nearest_rows(vectors, CANDIDATES_PER_NEIGHBOUR * count)
    crowding = scores[:, :count].clamp(min=-1).mean(1)
    return candidates.gather(1, (scores - HUB_PENALTY * crowding[candidates]).topk(count).indices)


def nearest_rows(vectors: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The cosines and rows of each vector's nearest others. One with too few has itself in their place, at -9."""
    unit = functional.normalize(vectors)
    rows = torch.arange(len(unit), device=unit.device)
    scores, neighbours = unit.new_full((len(unit), count), -9.0), rows[:, None].repeat(1, count)

    def search(cell: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        queries, members = cell
        places = torch.searchsorted(members, queries).clamp(max=len(members) - 1)
        return closest(unit[queries], unit[members], count, torch.where(members[places] == queries, places, -1))

    cells = _cells(unit) if len(unit) > EXACT_UP_TO else [(rows, rows)]
    for (queries, members), (values, found) in zip(cells, in_parallel(search, cells, unit.device), strict=True):
        scores[queries], kept = torch.cat([scores[queries], values], 1).topk(count)
        neighbours[queries] = torch.cat([neighbours[queries], members[found]], 1).gather(1, kept)
    return scores, neighbours


def _cells(unit: Tensor) -> list[tuple[Tensor, Tensor]]:
    """For each k-means cell, the rows that search it and the rows that it holds, in rising order."""
    size = len(unit) // CELL_ITEMS
    some = unit[:: CELL_ITEMS // 64]
    centres = means(some, kmeans(some, size, 4), size)
    bias = distance_bias(centres)
    found = (linear(unit[part], centres, bias).topk(CELLS_PER_ITEM) for part in tiles(len(unit), size))
    near = joined(found, len(unit))[1]
    queries = near.flatten().argsort(stable=True).split(near.flatten().bincount(minlength=size).tolist())
    members = near[:, 0].argsort(stable=True).split(near[:, 0].bincount(minlength=size).tolist())
    # Only duplicates fill a cell past any use, and a few of them are as good as all.
    cells = zip(queries, members, strict=True)
    return [(places // CELLS_PER_ITEM, rows[: 8 * CELL_ITEMS]) for places, rows in cells if len(rows)]
