"""Beam search over the IDs that exist, for any model that can score the next code.

The beams of all the queries of a batch lie in one flat list, in order of query and then of node. So a query keeps no
more beams than it has prefixes, and only codes that can follow are ranked.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from sidmill.search.branches import Branches
from sidmill.search.scan import best_places


class Step(NamedTuple):
    """What a scorer is asked: how likely is each child, after the prefix of its beam?"""

    number: int  # from 0
    # For each beam:
    queries: Tensor
    nodes: Tensor
    origins: Tensor  # the beam of the step before that it grew from, by which a model reorders its cache
    # For each child:
    beams: Tensor
    children: Tensor


class Prefixes(NamedTuple):
    """All that one step scored, kept or not, in order of query and then of node."""

    queries: Tensor
    nodes: Tensor
    scores: Tensor


class Found(NamedTuple):
    leaves: Tensor  # (queries, width): the best first, and then -1 if there are fewer
    scores: Tensor  # their log-probabilities, and then -inf
    scored: list[Prefixes]  # of each step


def beam_search(scorer: Callable[[Step], Tensor], branches: Branches, starts: Tensor, width: int) -> Found:
    """The best `width` leaves under each query's node in `starts`. Those nodes are all at one level.

    `scorer` returns each child's log-probability. A leaf that items share is found while one of them is left.
    """
    count, first_leaf = len(starts), branches.tensors.trie.first_leaf
    queries = origins = torch.arange(count, device=starts.device)
    nodes, totals, scored = starts, torch.zeros(count, device=starts.device), list[Prefixes]()
    while True:
        beams, children = branches.expand(queries, nodes)
        if not len(children):
            return Found(starts.new_full((count, width), -1), totals.new_full((count, width), -torch.inf), scored)
        scores = scorer(Step(len(scored), queries, nodes, origins, beams, children))
        queries, totals = queries.index_select(0, beams), totals.index_select(0, beams) + scores
        scored.append(Prefixes(queries, children, totals))
        best = best_places(queries, totals, count, width)
        if children[0] >= first_leaf:
            return Found(children[best].where(best >= 0, -1), totals[best].where(best >= 0, -torch.inf), scored)
        kept = best[best >= 0].sort().values
        queries, nodes, origins, totals = queries[kept], children[kept], beams[kept], totals[kept]
