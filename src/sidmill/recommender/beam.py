"""The retriever's search: its network scores the steps of the beam search, from histories to the likeliest IDs."""

import numpy as np
import torch
from torch import Tensor

from sidmill.recommender.histories import Histories, in_rows, pack
from sidmill.recommender.network import HiddenState, Network
from sidmill.search.beam import Found, Step, beam_search
from sidmill.search.branches import Branches
from sidmill.search.trie import ROOT

SCORES_AT_ONCE = 2**21


def search(network: Network, histories: Histories, beam: int, filter_seen: bool) -> np.ndarray:
    """The best `beam` leaves of `network.trie` for each history, best first, and then -1 if there are fewer.

    With `filter_seen`, an ID is passed over if all of its items are in the history.
    """
    found, size = [], histories_at_once(network, beam)
    for start in range(0, len(histories), size):
        part = histories[start : start + size]
        seen = part.pairs(len(network.trie.order)) if filter_seen else np.empty(0, np.int64)
        found.append(generate(network, part, beam, seen).leaves.cpu().numpy())
    return np.concatenate(found)


def histories_at_once(network: Network, beam: int) -> int:
    return max(SCORES_AT_ONCE // (beam * max(network.sizes)), 1)


def hidden_states(network: Network, histories: Histories) -> HiddenState:
    """The hidden state at the end of each history."""
    device, histories = network.last_norm.weight.device, histories.latest()
    firsts, (owner, positions, items) = pack(histories.lengths), histories.flat()
    rows = (torch.from_numpy(in_rows(firsts[owner] + positions, values)).to(device) for values in (items, positions))
    return network.encode(*rows).select(torch.from_numpy(firsts + histories.lengths - 1).to(device))


@torch.inference_mode()
def generate(
    network: Network, histories: Histories, beam: int, exclude: np.ndarray, among: np.ndarray | None = None
) -> Found:
    """One batch's search. `exclude` holds distinct `history * items + item`, and `among` is a mask of the items."""
    hidden = hidden_states(network, histories)

    def scorer(step: Step) -> Tensor:
        asked, scores = network.decode(step.number, hidden, step.queries, step.nodes)
        table = torch.cat([scores, scores.new_zeros(1, scores.shape[1])])  # the last row serves every only child
        rows = torch.full_like(step.nodes, len(asked))
        rows[asked] = torch.arange(len(asked), device=asked.device)
        codes = network.tensors.code.index_select(0, step.children)
        return table.flatten().index_select(0, codes.add_(rows.index_select(0, step.beams), alpha=table.shape[1]))

    branches = Branches(network.tensors, np.divmod(exclude, len(network.trie.order)), among)
    return beam_search(scorer, branches, torch.full((len(histories),), ROOT, device=hidden.vectors.device), beam)
