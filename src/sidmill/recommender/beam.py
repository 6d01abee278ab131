"""Beam search over the trie: from histories to the likeliest IDs that exist."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sidmill.recommender.histories import Histories, in_rows, pack
from sidmill.recommender.network import Network, Reading

SCORES_AT_ONCE = 2**21


class Search(NamedTuple):
    leaves: np.ndarray  # (histories, beam): best first, and then -1 if there are fewer
    # For each level, every prefix that was scored, kept or not: `history * nodes + node`, rising, and its
    # log-probability.
    scored: list[tuple[np.ndarray, np.ndarray]]


def search(network: Network, histories: Histories, beam: int, filter_seen: bool) -> np.ndarray:
    """The best `beam` leaves for each history, best first, and then -1 if there are fewer.

    With `filter_seen`, an ID is passed over if all of its items are in the history.
    """
    found, size = [], histories_at_once(network, beam)
    for start in range(0, len(histories), size):
        part = histories[start : start + size]
        seen = part.pairs(len(network.levels[0].node)) if filter_seen else np.empty(0, np.int64)
        found.append(generate(network, part, beam, seen).leaves)
    return np.concatenate(found)


def histories_at_once(network: Network, beam: int) -> int:
    return max(SCORES_AT_ONCE // (beam * max(level.codes for level in network.levels)), 1)


def read(network: Network, histories: Histories) -> Reading:
    """The reading at the end of each history."""
    device, histories = network.last_norm.weight.device, histories.latest()
    firsts, (owner, positions, items) = pack(histories.lengths), histories.flat()
    rows = (torch.from_numpy(in_rows(firsts[owner] + positions, values)).to(device) for values in (items, positions))
    return network.read(*rows).select(torch.from_numpy(firsts + histories.lengths - 1).to(device))


@torch.inference_mode()
def generate(
    network: Network, histories: Histories, beam: int, seen: np.ndarray, allowed: np.ndarray | None = None
) -> Search:
    """One search, which spends no beam on a prefix that has nothing to offer.

    An item is on offer if the mask `allowed` has it, unless `seen` holds `history * items + item`.
    """
    reading = read(network, histories)
    device, count, catalog = reading.state.device, len(histories), len(network.levels[0].node)
    seen = seen if allowed is None else seen[allowed[seen % catalog]]
    seers, items = (torch.from_numpy(values).to(device) for values in np.divmod(seen, catalog))
    offered = None if allowed is None else torch.from_numpy(np.flatnonzero(allowed)).to(device)

    # The live beams of all the histories are kept in one flat list, by history.
    readers = torch.arange(count, device=device)
    nodes, scores = torch.zeros_like(readers), torch.zeros(count, device=device)
    scored = []
    for depth, level in enumerate(network.levels):
        asked, choices = network.choices(depth, reading, readers, nodes)
        table = torch.cat([choices, choices.new_zeros(1, level.codes)])  # the last row serves every only child
        rows = torch.full_like(nodes, len(asked)).index_copy_(0, asked, torch.arange(len(asked), device=device))
        parent, nodes = level.children_of(nodes)
        scores = scores[parent] + table[rows[parent], level.code[nodes]]
        readers = readers[parent]
        pairs = readers * len(level.size) + nodes
        scored.append((pairs.cpu().numpy(), scores.cpu().numpy()))
        sizes = level.size
        if offered is not None:
            sizes = torch.bincount(level.node[offered], minlength=len(sizes))
            scores = scores.masked_fill(sizes[nodes] == 0, -torch.inf)
        scores = scores.index_fill(0, _exhausted(seers * len(sizes) + level.node[items], sizes, pairs), -torch.inf)
        best = best_places(readers, scores, count, beam)
        kept = best[best >= 0].sort().values
        leaves = torch.where(best >= 0, nodes[best], -1)
        readers, nodes, scores = readers[kept], nodes[kept], scores[kept]
        if not len(kept):
            break
    return Search(leaves.cpu().numpy(), scored)


def _exhausted(seen: Tensor, sizes: Tensor, pairs: Tensor) -> Tensor:
    """The places in `pairs` of the nodes under which the reader has seen all the `sizes[node]` items on offer."""
    seen, counts = seen.unique(return_counts=True)
    seen = seen[counts == sizes[seen % len(sizes)]]
    places = torch.searchsorted(pairs, seen).clamp(max=len(pairs) - 1)
    return places[pairs[places] == seen]


def best_places(readers: Tensor, scores: Tensor, count: int, beam: int) -> Tensor:
    """The places of each reader's `beam` highest finite scores, best first, and then -1."""
    sizes = torch.bincount(readers, minlength=count)
    firsts, width = sizes.cumsum(0) - sizes, max(int(sizes.max()), beam)
    filled = torch.arange(width, device=sizes.device) < sizes[:, None]
    values, columns = scores.new_full(filled.shape, -torch.inf).masked_scatter_(filled, scores).topk(beam)
    return torch.where(values.isfinite(), firsts[:, None] + columns, -1)
