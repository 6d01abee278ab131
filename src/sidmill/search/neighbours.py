"""The graph of each vector's nearest neighbours by cosine, in close to linear time."""

import torch
from torch import Tensor
from torch.nn import functional

from sidmill.hardware import linear
from sidmill.search.kmeans import kmeans, means
from sidmill.search.nearest import distance_bias
from sidmill.search.scan import merge, scan
from sidmill.tiles import in_parallel, joined, tiles

EXACT_UP_TO = 20_000  # items; a larger graph is searched cell by cell
CELL_ITEMS = 512
CELLS_PER_ITEM = 4
CANDIDATES_PER_NEIGHBOUR = 3
HUB_PENALTY = 0.7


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
        inside = (members[places] == queries).nonzero()[:, 0]
        return scan(unit[queries], unit[members], count, exclude=(inside, places[inside]))

    cells = _cells(unit) if len(unit) > EXACT_UP_TO else [(rows, rows)]
    for (queries, members), (values, found) in zip(cells, in_parallel(search, cells, unit.device), strict=True):
        so_far = scores[queries], neighbours[queries]
        scores[queries], neighbours[queries] = merge([so_far, (values, members[found])], count)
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
