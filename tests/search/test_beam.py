import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sidmill.search.beam import beam_search
from sidmill.search.branches import Branches, TrieTensors
from sidmill.search.trie import ROOT, Trie

codes = st.integers(0, 2)
items = st.sets(st.integers(0, 11))
# For each query, the score of each prefix's last code. A prefix is padded with 3.
SCORES = -np.random.default_rng(0).random((4, 4, 4, 4), np.float32)


def total(query, prefix):
    return sum(SCORES[(query, *prefix[:length], 3, 3)[:4]] for length in range(1, len(prefix) + 1))


class Scorer:
    """Like a model with a cache, it knows each beam's prefix only by following `origins`."""

    def __init__(self, trie, queries):
        self.trie, self.prefixes = trie, [()] * queries

    def __call__(self, step):
        if step.number:
            grown = zip(step.origins, step.nodes, strict=True)
            self.prefixes = [(*self.prefixes[origin], self.trie.code[node]) for origin, node in grown]
        places = [
            (int(step.queries[beam]), *self.prefixes[beam], self.trie.code[child], 3, 3)[:4]
            for beam, child in zip(step.beams, step.children, strict=True)
        ]
        return torch.tensor([SCORES[place] for place in places])


@settings(max_examples=100, derandomize=True, deadline=None)
@given(
    st.lists(st.tuples(codes, codes, codes), min_size=1, max_size=12),  # items may share an ID
    st.lists(st.tuples(items, st.none() | items), min_size=1, max_size=4),
    st.none() | items,
    st.sampled_from([1, 2, 12]),
)
def test_each_step_keeps_the_best_prefixes_under_which_a_query_has_an_item_left(ids, queries, left_out, width):
    trie, everything = Trie(np.array(ids)), set(range(len(ids)))
    pairs = [(query, item) for query, (exclude, _) in enumerate(queries) for item in exclude & everything]
    among = None if left_out is None else np.array([item not in left_out for item in range(len(ids))])
    shortlists = {
        query: np.array(list(listed & everything), int)
        for query, (_, listed) in enumerate(queries)
        if listed is not None
    }
    branches = Branches(TrieTensors(trie), tuple(np.array(pairs, int).reshape(-1, 2).T), among, shortlists)

    found = beam_search(Scorer(trie, len(queries)), branches, torch.full((len(queries),), ROOT), width)

    for query, (exclude, listed) in enumerate(queries):
        left, kept = (everything if listed is None else listed & everything) - exclude - (left_out or set()), [()]
        for length in (1, 2, 3):
            grown = {
                ids[item][:length]: total(query, ids[item][:length]) for item in left if ids[item][: length - 1] in kept
            }
            kept = sorted(grown, key=grown.get, reverse=True)[:width]
        missing = width - len(kept)
        assert found.leaves[query].tolist() == [trie.find(each) for each in kept] + [-1] * missing
        assert found.scores[query].tolist() == pytest.approx([grown[each] for each in kept] + [-np.inf] * missing)
    for scored in found.scored:
        assert ((scored.queries * trie.nowhere + scored.nodes).diff() > 0).all()
