"""The trie of the IDs that exist, as flat numpy arrays. It imports no torch."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from sidmill.ids import packed

ROOT = 0


class Trie:
    """A node is a prefix of some ID, and a leaf is a whole ID, which items may share.

    Nodes are numbered by length and then by prefix, so siblings lie side by side and the leaves come last. One more
    node, `nowhere`, stands for every prefix that no ID has. It has no children and no items.
    """

    order: np.ndarray  # the items, in order of ID
    # For each node:
    code: np.ndarray  # its last code
    start: np.ndarray  # where its items start in `order`
    size: np.ndarray  # how many items it has
    first_child: np.ndarray  # its children are the nodes from this one up to the next node's first child

    def __init__(self, ids: np.ndarray) -> None:
        """`ids` has a row of codes for each item."""
        items, self.levels = ids.shape
        self.order = np.argsort(packed(ids))
        codes, starts, sizes = [np.zeros(1, np.int64)], [np.zeros(1, np.int64)], [np.array([items])]
        first_children, nodes = [], 1
        starts_parent = np.arange(items) == 0
        for column in ids.take(self.order, axis=0).T:
            starts_node = starts_parent.copy()
            starts_node[1:] |= column[1:] != column[:-1]
            start = np.flatnonzero(starts_node)
            codes.append(column[start])
            starts.append(start)
            sizes.append(np.diff(start, append=items))
            first_children.append(nodes + np.flatnonzero(starts_parent[start]))
            starts_parent, nodes = starts_node, nodes + len(start)
        self.first_leaf, self.nowhere = nodes - len(starts[-1]), nodes
        self.code, self.start, self.size = (np.concatenate([*table, [0]]) for table in (codes, starts, sizes))
        self.first_child = np.concatenate([*first_children, np.full(len(starts[-1]) + 2, self.nowhere)])

    def find(self, prefix: Sequence[int]) -> int:
        """The node of `prefix`."""
        node = ROOT
        for code in prefix:
            first, stop = self.first_child[node : node + 2].tolist()
            node = first + int(self.code[first:stop].searchsorted(code))
            if node == stop or self.code[node] != code:
                return self.nowhere
        return node

    def rows(self, prefix: Sequence[int]) -> np.ndarray:
        """The items whose IDs start with `prefix`, in order of ID."""
        node = self.find(prefix)
        return self.order[self.start[node] : self.start[node] + self.size[node]]

    def next_codes(self, prefix: Sequence[int]) -> np.ndarray:
        """The codes that follow `prefix` in some ID, in rising order."""
        node = self.find(prefix)
        return self.code[self.first_child[node] : self.first_child[node + 1]]

    def first_items(self, nodes: np.ndarray) -> np.ndarray:
        """One item of each node, and -1 for the node -1. Where IDs are unique, it is a leaf's only item."""
        return np.where(nodes >= 0, self.order[self.start[nodes]], -1)

    def walk(self, nodes: np.ndarray, codes: np.ndarray) -> np.ndarray:
        """`find` for a batch: where each row of `codes` leads from its node. What follows a whole ID is passed over."""
        edges, width = self._edges
        for column in codes.T:
            wanted = nodes * width + column
            places = edges.searchsorted(wanted).clip(max=len(edges) - 1)
            exists = (edges[places] == wanted) & (column >= 0) & (column < width)
            nodes = np.where(nodes >= self.first_leaf, nodes, np.where(exists, places + 1, self.nowhere))
        return nodes

    @cached_property
    def parent(self) -> np.ndarray:
        """Of each node but `nowhere`. The root is its own."""
        return np.append(ROOT, np.repeat(np.arange(self.nowhere + 1), np.diff(self.first_child)))

    @cached_property
    def paths(self) -> np.ndarray:
        """(levels, items): each item's node at each level. The last row has the leaves."""
        paths = np.empty((self.levels, len(self.order)), np.int64)
        leaves = np.arange(self.first_leaf, self.nowhere)
        paths[-1, self.order] = np.repeat(leaves, self.size[leaves])
        for level in reversed(range(self.levels - 1)):
            paths[level] = self.parent[paths[level + 1]]
        return paths

    @cached_property
    def _edges(self) -> tuple[np.ndarray, int]:
        """`parent * width + code` for each node after the root, which rises, and that width."""
        width = int(self.code.max()) + 1
        return self.parent[1:] * width + self.code[1:-1], width
