"""The trie as the arrays that STATIC (youtube/static-constraint-decoding) decodes with."""

import numpy as np

from sidmill.errors import InputError
from sidmill.search.trie import ROOT, Trie

MOST_DENSE_CODES = 4096  # up to here, a table of every pair of codes takes under 100 MB


def static_arrays(ids: np.ndarray, codes: int) -> dict[str, np.ndarray]:
    """Named as the arguments of its `sparse_transition_torch`. All levels share the vocabulary of `codes` codes."""
    trie = Trie(ids)
    if trie.levels < 2:
        raise InputError("STATIC needs IDs of at least two tokens, and this release's have one.")
    # A first code c is in the state c + 1, longer prefixes are numbered on from `codes` + 1, and a whole ID is 0.
    first_codes, second = trie.next_codes(()), int(trie.first_child[ROOT + 1])
    states = codes + 1 + trie.first_leaf - second
    state = np.zeros(trie.nowhere, np.int32)
    state[ROOT + 1 : second], state[second : trie.first_leaf] = first_codes + 1, np.arange(codes + 1, states)

    transitions = np.column_stack([trie.code[second : trie.nowhere], state[second:]])
    padding = np.tile([codes, 0], (codes, 1))  # a last row of the matrix, so that a read of fixed length never overruns
    row_lengths = np.bincount(state[trie.parent[second:]], minlength=states)

    dense_levels = 2 if trie.levels > 2 and codes <= MOST_DENSE_CODES else 1
    dense_states = np.zeros((codes,) * dense_levels, np.int32)
    dense_states[tuple(ids[:, :dense_levels].T)] = state[trie.paths[dense_levels - 1]]
    children = np.diff(trie.first_child)
    return {
        "vocab_size": np.array(codes),
        "max_sample_len": np.array(trie.levels),
        "d_dense": np.array(dense_levels),
        "max_branch_factors": np.array([len(first_codes), *(children[nodes].max() for nodes in trie.paths[:-1])]),
        "packed_csr": np.concatenate([transitions, padding]).astype(np.int32),
        "csr_indptr": np.cumsum(np.r_[0, row_lengths, codes]).astype(np.int32),
        "start_mask": np.isin(np.arange(codes), first_codes),
        "dense_mask": dense_states > 0,
        "dense_states": dense_states,
    }
