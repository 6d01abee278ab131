import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from sidmill.search.trie import ROOT, Trie

codes = st.integers(0, 3)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.tuples(codes, codes, codes), min_size=1), st.lists(st.integers(0, 5), max_size=3))
def test_a_branch_holds_the_items_whose_ids_start_with_its_prefix(ids, prefix):
    trie, length = Trie(np.array(ids)), len(prefix)
    under = [row for row, each in enumerate(ids) if list(each[:length]) == prefix]
    assert sorted(trie.rows(prefix)) == under
    assert [ids[row] for row in trie.rows(prefix)] == sorted(ids[row] for row in under)
    assert trie.next_codes(prefix).tolist() == sorted({ids[row][length] for row in under if length < 3})

    node = trie.find(prefix)
    assert (node == trie.nowhere) == (not under)
    assert trie.walk(np.array([ROOT]), np.array([prefix], int)).tolist() == [node]
    if prefix:
        assert np.flatnonzero(trie.paths[length - 1] == node).tolist() == under


def test_a_walk_passes_over_what_follows_a_whole_id():
    trie = Trie(np.array([[1, 0], [0, 2]]))
    leaves = trie.walk(np.full(2, ROOT), np.array([[0, 2, 9], [1, 0, 0]]))
    assert trie.first_items(np.append(leaves, -1)).tolist() == [1, 0, -1]
