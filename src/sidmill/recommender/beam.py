"""Beam search over the trie: from histories to the likeliest IDs that exist."""

import numpy as np
import torch
from torch import Tensor

from sidmill.recommender.histories import Histories, in_rows, pack
from sidmill.recommender.network import Network, Reading
from sidmill.recommender.trie import Level

SCORES_AT_ONCE = 2**21


@torch.no_grad()
def search(network: Network, histories: Histories, beam: int, filter_seen: bool) -> np.ndarray:
    """The best `beam` leaves for each history, best first, and then -1 if there are fewer.

    With `filter_seen`, an ID is passed over if all of its items are in the history.
    """
    size = max(SCORES_AT_ONCE // (beam * max(level.codes for level in network.levels)), 1)
    parts = (histories[start : start + size] for start in range(0, len(histories), size))
    return np.concatenate([_search(network, part, beam, filter_seen) for part in parts])


def read(network: Network, histories: Histories) -> Reading:
    """The reading at the end of each history."""
    device, histories = network.last_norm.weight.device, histories.latest()
    firsts, (owner, positions, items) = pack(histories.lengths), histories.flat()
    rows = (torch.from_numpy(in_rows(firsts[owner] + positions, values)).to(device) for values in (items, positions))
    return network.read(*rows).select(torch.from_numpy(firsts + histories.lengths - 1).to(device))


def _search(network: Network, histories: Histories, beam: int, filter_seen: bool) -> np.ndarray:
    reading = read(network, histories)
    device, count = reading.state.device, len(histories)
    owner, _, items = histories.flat()
    catalog = len(network.levels[0].node)
    seen = torch.from_numpy(np.unique(owner * catalog + items)).to(device)

    # The live beams of all the histories are kept in one flat list, by history.
    readers = torch.arange(count, device=device)
    nodes, scores = torch.zeros_like(readers), torch.zeros(count, device=device)
    for depth, level in enumerate(network.levels):
        asked, choices = network.choices(depth, reading, readers, nodes)
        table = torch.cat([choices, choices.new_zeros(1, level.codes)])  # the last row serves every only child
        rows = torch.full_like(nodes, len(asked)).index_copy_(0, asked, torch.arange(len(asked), device=device))
        parent, nodes = level.children_of(nodes)
        scores = scores.take(parent) + table.take(rows.take(parent) * level.codes + level.code.take(nodes))
        readers = readers.take(parent)
        if filter_seen:
            scores[_exhausted(level, seen // catalog, seen % catalog, readers, nodes)] = -torch.inf
        best = _best(readers, scores, count, beam)
        kept = best[best >= 0].sort().values
        leaves = torch.cat([nodes, nodes.new_full((1,), -1)])[best]
        readers, nodes, scores = readers[kept], nodes[kept], scores[kept]
        if not len(kept):
            break
    return leaves.cpu().numpy()


def _exhausted(level: Level, seers: Tensor, seen: Tensor, readers: Tensor, nodes: Tensor) -> Tensor:
    """The places of the candidates, sorted by reader and then node, under which the reader has seen every item."""
    width = len(level.size)
    pairs, counts = (seers * width + level.node[seen]).unique(return_counts=True)
    pairs, candidates = pairs[counts == level.size[pairs % width]], readers * width + nodes
    places = torch.searchsorted(candidates, pairs).clamp(max=len(candidates) - 1)
    return places[candidates[places] == pairs]


def _best(readers: Tensor, scores: Tensor, count: int, beam: int) -> Tensor:
    """The places of each reader's `beam` highest finite scores, best first, and then -1."""
    sizes = torch.bincount(readers, minlength=count)
    firsts, width = sizes.cumsum(0) - sizes, max(int(sizes.max()), beam)
    filled = torch.arange(width, device=sizes.device) < sizes[:, None]
    values, columns = scores.new_full(filled.shape, -torch.inf).masked_scatter_(filled, scores).topk(beam)
    return torch.where(values.isfinite(), firsts[:, None] + columns, -1)
