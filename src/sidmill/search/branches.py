"""The trie on a torch device, and the branches of it that each query of a batch may enter."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn

from sidmill.search.trie import Trie


class TrieTensors(nn.Module):
    """The arrays of `trie` as tensors, which move with a model and are not saved with it. On a CPU they are no copy."""

    code: Tensor
    parent: Tensor
    first_child: Tensor
    start: Tensor
    size: Tensor
    paths: Tensor

    def __init__(self, trie: Trie) -> None:
        super().__init__()
        self.trie = trie
        for name in ("code", "parent", "first_child", "start", "size", "paths"):
            self.register_buffer(name, torch.from_numpy(getattr(trie, name)), persistent=False)

    def child_range(self, nodes: Tensor) -> tuple[Tensor, Tensor]:
        """The first child of each node, and one past its last."""
        return self.first_child.index_select(0, nodes), self.first_child[1:].index_select(0, nodes)

    def expand(self, nodes: Tensor) -> tuple[Tensor, Tensor]:
        """Every child of `nodes`, in order: the place of its parent in `nodes`, and the child."""
        return _ranges(*self.child_range(nodes))


class Branches(nn.Module):
    """For each query, the nodes under which it has an item left. A search then spends no beam on any other."""

    _with_shortlist: Tensor  # the queries that have one
    _among_before: Tensor | None  # for each place in the trie's order of items, how many before it `among` has
    # These two hold `query * stride + node`, and rise.
    _shortlisted: Tensor  # the nodes that queries with a shortlist may enter
    _exhausted: Tensor  # the nodes all of whose items a query excludes

    def __init__(
        self,
        tensors: TrieTensors,
        exclude: tuple[np.ndarray, np.ndarray] | None = None,
        among: np.ndarray | None = None,
        shortlists: Mapping[int, np.ndarray] | None = None,
    ) -> None:
        """As in `scan`, `exclude` holds distinct pairs to leave out, as an array of queries and one of items, and
        `among` is a mask of the items that any query may get. A query that has a shortlist gets only items on it.
        """
        super().__init__()
        trie = tensors.trie
        self.tensors, self._stride = tensors, trie.nowhere + 1
        queries, items = exclude or np.empty((2, 0), np.int64)
        shortlists, before = shortlists or {}, None
        if among is not None:
            queries, items = queries[among[items]], items[among[items]]
            shortlists = {query: listed[among[listed]] for query, listed in shortlists.items()}
            before = np.zeros(len(among) + 1, np.int32)
            np.cumsum(among.take(trie.order), out=before[1:])

        touched, counts = np.unique(queries * self._stride + trie.paths[:, items], return_counts=True)
        starts, sizes = trie.start[touched % self._stride], trie.size[touched % self._stride]
        exhausted = touched[counts == (sizes if before is None else before[starts + sizes] - before[starts])]
        shortlisted = [np.empty(0, np.int64)]
        for query, listed in sorted(shortlists.items()):
            left = np.setdiff1d(listed, items[queries == query])
            shortlisted.append(query * self._stride + np.unique(trie.paths[:, left]))

        tables = {
            "_with_shortlist": np.array(list(shortlists), np.int64),
            "_among_before": before,
            "_shortlisted": np.concatenate(shortlisted),
            "_exhausted": exhausted,
        }
        for name, table in tables.items():
            self.register_buffer(name, None if table is None else torch.as_tensor(table, device=tensors.code.device))

    def expand(self, queries: Tensor, nodes: Tensor) -> tuple[Tensor, Tensor]:
        """The children of `nodes` that their `queries` may enter, as `TrieTensors.expand` gives them."""
        first, stop = self.tensors.child_range(nodes)
        offsets = queries * self._stride

        def children_in(table: Tensor) -> tuple[Tensor, Tensor]:
            parents, places = _ranges(*(torch.searchsorted(table, offsets + bound) for bound in (first, stop)))
            return parents, table[places] - offsets[parents]

        # A query with no shortlist starts from all the children, and loses some.
        counts = stop - first
        if len(self._with_shortlist):
            counts *= ~torch.isin(queries, self._with_shortlist)
        parents, children = _ranges(first, first + counts)
        closed_parents, closed = children_in(self._exhausted)
        if len(closed) or self._among_before is not None:
            keep = torch.ones_like(children, dtype=torch.bool)
            if (before := self._among_before) is not None:
                starts, sizes = (each.index_select(0, children) for each in (self.tensors.start, self.tensors.size))
                keep = before.index_select(0, starts + sizes) > before.index_select(0, starts)
            places = (counts.cumsum(0) - counts - first)[closed_parents] + closed
            keep[places[counts[closed_parents] > 0]] = False
            kept = keep.nonzero()[:, 0]
            parents, children = parents.index_select(0, kept), children.index_select(0, kept)

        # A query with a shortlist reads its children from that, however many others there are.
        if len(self._shortlisted):
            more_parents, more = children_in(self._shortlisted)
            parents, order = torch.cat([parents, more_parents]).sort(stable=True)
            children = torch.cat([children, more])[order]
        return parents, children


def _ranges(starts: Tensor, stops: Tensor) -> tuple[Tensor, Tensor]:
    """The starts [5, 0] and stops [7, 1] give the owners [0, 0, 1] and the values [5, 6, 0]."""
    counts = stops - starts
    owners = torch.repeat_interleave(counts)
    return owners, torch.arange(len(owners), device=owners.device) + (stops - counts.cumsum(0)).index_select(0, owners)
