"""The tree of the IDs that exist. A node is a prefix, and a leaf is a whole ID, which items may share."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from sidmill.ids.prefixes import groups


class Level(nn.Module):
    """The nodes of one level, in the order of their prefixes, so that siblings lie side by side."""

    node: Tensor  # of each item
    code: Tensor  # of each node
    parent: Tensor  # of each node
    size: Tensor  # how many items are under each node
    fanout: Tensor  # how many children each node of the level above has
    first: Tensor  # and the first of them

    def __init__(self, parents: np.ndarray, codes: np.ndarray, codebook_size: int) -> None:
        super().__init__()
        node = groups(np.stack([parents, codes], 1))
        _, member, size = np.unique(node, return_index=True, return_counts=True)
        fanout = np.bincount(parents[member])
        self.codes = codebook_size
        tables = {"node": node, "code": codes[member], "parent": parents[member], "size": size, "fanout": fanout}
        for name, table in (tables | {"first": fanout.cumsum() - fanout}).items():
            self.register_buffer(name, torch.as_tensor(table, dtype=torch.int64), persistent=False)

    def children_of(self, parents: Tensor) -> tuple[Tensor, Tensor]:
        """Every child of `parents`, in order: the place of its parent in `parents`, and its node."""
        counts = self.fanout[parents]
        owner = torch.repeat_interleave(counts)
        shift = self.first[parents] - (counts.cumsum(0) - counts)
        return owner, torch.arange(len(owner), device=owner.device) + shift.index_select(0, owner)


def levels_of(codes: np.ndarray, sizes: Sequence[int]) -> list[Level]:
    """The trie of `codes`, one row per item. The root is node 0 above the first level."""
    levels, parents = [], np.zeros(len(codes), np.int64)
    for column, size in zip(codes.T, sizes, strict=True):
        levels.append(Level(parents, column, size))
        parents = levels[-1].node.numpy()
    return levels


def without_gaps(codes: np.ndarray) -> tuple[np.ndarray, list[int]]:
    """Any tool's codes, renumbered from 0 at each level, and how many each level then has."""
    codes = np.stack([np.unique(column, return_inverse=True)[1] for column in codes.T], 1)
    return codes, (codes.max(0) + 1).tolist()
