"""The IDs as a tree of tokens in flat tensors, so that a whole batch of beams steps through it at once."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

ROOT = 0


class TokenTree(nn.Module):
    """A node is a prefix of some ID. Nodes are numbered by level and then by prefix, so siblings lie side by side."""

    edges: Tensor  # of each node but the root: its parent * `width` + its token. They rise.
    token: Tensor  # of each node
    first: Tensor  # the children of node n are those from first[n] up to first[n + 1]

    def __init__(self, tokens: np.ndarray) -> None:
        """`tokens` has a row for each item: its ID, in the model's token numbers."""
        super().__init__()
        self.width, self.paths = int(tokens.max()) + 1, np.empty_like(tokens)  # the nodes of each item
        nodes, levels = np.full(len(tokens), ROOT), list[np.ndarray]()
        for level, column in enumerate(tokens.T):
            found, place = np.unique(nodes * self.width + column, return_inverse=True)
            self.paths[:, level] = nodes = 1 + sum(len(each) for each in levels) + place
            levels.append(found)
        edges = np.concatenate(levels)
        self.first_leaf, self.nowhere = 1 + len(edges) - len(tokens), 1 + len(edges)  # the last has no children
        self.items, self.sizes = np.argsort(nodes), np.bincount(self.paths.ravel())  # of each leaf; under each node
        first = 1 + np.searchsorted(edges // self.width, np.arange(self.nowhere + 2))
        for name, table in {"edges": edges, "token": np.append(0, edges % self.width), "first": first}.items():
            self.register_buffer(name, torch.from_numpy(table), persistent=False)

    def walk(self, nodes: Tensor, tokens: Tensor) -> Tensor:
        """Where each row of `tokens` leads from its node. Whatever follows a whole ID is passed over."""
        for column in tokens.T:
            edges = nodes * self.width + column
            place = torch.searchsorted(self.edges, edges).clamp_(max=len(self.edges) - 1)
            found = torch.where((self.edges[place] == edges) & (column < self.width), place + 1, self.nowhere)
            nodes = torch.where(nodes >= self.first_leaf, nodes, found)
        return nodes


class Branches(nn.Module):
    """The part of a tree that each prompt of a batch may enter: the nodes under which it has an item left."""

    limited: Tensor  # whether each prompt has a list of items to choose among
    # As prompt * `stride` + node, rising: the nodes that limited prompts may enter, and those that others may not.
    opened: Tensor
    closed: Tensor

    def __init__(self, tree: TokenTree, exclude: Sequence[np.ndarray], among: Sequence[np.ndarray | None]) -> None:
        """`exclude` and `among` hold each prompt's items, as distinct rows of the tree's."""
        super().__init__()
        self.tree, self.stride = tree, tree.nowhere + 1
        opened, closed = [np.empty(0, np.int64)], [np.empty(0, np.int64)]
        for prompt, (unwanted, wanted) in enumerate(zip(exclude, among, strict=True)):
            if wanted is None:
                nodes, counts = np.unique(tree.paths[unwanted], return_counts=True)
                closed.append(prompt * self.stride + nodes[counts == tree.sizes[nodes]])
            else:
                opened.append(prompt * self.stride + np.unique(tree.paths[np.setdiff1d(wanted, unwanted)]))
        limited = np.array([wanted is not None for wanted in among], bool)
        tables = {"limited": limited, "opened": np.concatenate(opened), "closed": np.concatenate(closed)}
        for name, table in tables.items():
            self.register_buffer(name, torch.from_numpy(table), persistent=False)

    def children_of(self, prompts: Tensor, nodes: Tensor) -> tuple[Tensor, Tensor]:
        """Every step that beams at `nodes` may take, for their `prompts`: the beam, and the node that it comes to."""
        first, stop, base = self.tree.first[nodes], self.tree.first[nodes + 1], prompts * self.stride

        def listed(table: Tensor) -> tuple[Tensor, Tensor]:
            beams, places = _ranges(torch.searchsorted(table, base + first), torch.searchsorted(table, base + stop))
            return beams, table[places] - base[beams]

        counts = (stop - first) * ~self.limited[prompts]
        beams, children = _ranges(first, first + counts)
        if len(self.closed) and len((barred := listed(self.closed))[0]):
            keep = torch.ones_like(beams, dtype=torch.bool)
            keep[(counts.cumsum(0) - counts - first)[barred[0]] + barred[1]] = False
            beams, children = beams[keep], children[keep]
        if len(self.opened):
            beams, children = map(torch.cat, zip((beams, children), listed(self.opened), strict=True))
        return beams, children


def _ranges(starts: Tensor, stops: Tensor) -> tuple[Tensor, Tensor]:
    """The starts [5, 0] and stops [7, 1] give the owners [0, 0, 1] and the values [5, 6, 0]."""
    counts = stops - starts
    owners = torch.repeat_interleave(counts)
    return owners, torch.arange(len(owners), device=owners.device) + (stops - counts.cumsum(0)).index_select(0, owners)
