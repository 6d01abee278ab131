import itertools
import math

import numpy as np
import polars as pl
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import linear_sum_assignment

from sidmill import InputError
from sidmill.catalog.hashes import text_hashes, vector_hashes
from sidmill.ids import collision_rate, groups
from sidmill.search.matching import matched
from sidmill.tokenizer import unique
from sidmill.tokenizer.frozen import Tokenizer
from sidmill.tokenizer.unique import check_capacity, make_unique


def plain(*codebooks):
    codebooks = [np.asarray(each, "f4") for each in codebooks]
    return Tokenizer(np.zeros(codebooks[0].shape[1], "f4"), np.ones((), "f4"), codebooks)


def tokenizer_with(sizes, width=4):
    torch.manual_seed(0)
    return plain(*(torch.randn(size, width).numpy() for size in sizes))


def assigned(tokenizer, vectors, taken=None):
    return make_unique(tokenizer, vectors, np.arange(len(vectors)), tokenizer.encode(vectors), taken)


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.lists(st.integers(1, 6), min_size=1, max_size=4), st.sampled_from([1, 3, 999]), st.booleans(), st.data())
def test_ids_are_distinct_and_avoid_taken_ones_up_to_the_last_free_id(sizes, distinct, exactly, data):
    capacity = math.prod(sizes)
    reserved = data.draw(st.integers(0, capacity - 1))
    items = data.draw(st.sampled_from([capacity - reserved, (capacity - reserved + 1) // 2]))
    rng = np.random.default_rng(items)
    taken = rng.permutation(list(itertools.product(*map(range, sizes))))[:reserved]
    vectors = rng.standard_normal((distinct, 4)).astype("f4")[rng.integers(distinct, size=items)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(unique, "MATCH_FLOATS", unique.MATCH_FLOATS if exactly else 0)
        patch.setattr(unique, "MATCH_ALL_UP_TO", data.draw(st.sampled_from([0, unique.MATCH_ALL_UP_TO])))
        ids = assigned(tokenizer_with(sizes), vectors, taken)
    assert ((ids >= 0) & (ids < sizes)).all()
    assert len({*map(tuple, ids), *map(tuple, taken)}) == items + reserved


def test_last_codes_are_shared_out_at_the_least_total_error():
    tokenizer = tokenizer_with([1, 6])
    vectors = 0.3 * np.random.default_rng(0).standard_normal((5, 4)).astype("f4")
    assert collision_rate(tokenizer.encode(vectors)) > 0
    totals = [
        tokenizer.errors(vectors, np.column_stack([np.zeros(5, int), last])).sum()
        for last in itertools.permutations(range(6), 5)
    ]
    assert tokenizer.errors(vectors, assigned(tokenizer, vectors)).sum() == pytest.approx(min(totals))


@settings(max_examples=100, deadline=None, derandomize=True)
@given(st.integers(1, 70), st.sampled_from([1, 3, 999]), st.sampled_from([1e-3, 1, 1e22]), st.integers(0, 99))
def test_the_matching_of_large_jobs_costs_what_scipys_does(size, distinct, scale, seed):
    rng = np.random.default_rng(seed)
    barred = np.append(rng.random((2, size - 1)) < 0.2, [[False]] * 2, 1)
    counts = np.array([(~barred[0]).sum(), rng.integers(1, (~barred[1]).sum() + 1)])
    costs = (scale * rng.standard_normal((distinct, size))).astype("f4")[rng.integers(distinct, size=counts.sum())]
    found = matched(costs, counts, barred)
    for own, columns, bars in zip(np.split(costs, counts[:1]), np.split(found, counts[:1]), barred, strict=True):
        own = np.where(bars, np.inf, own.astype(float) / scale)
        assert len(set(columns)) == len(own)
        assert own[range(len(own)), columns].sum() == pytest.approx(own[linear_sum_assignment(own)].sum(), abs=1e-4)


def test_an_overfull_prefix_sheds_the_items_nearest_to_the_next_one():
    tokenizer = plain([[0], [10]], [[-1], [1]])
    vectors = np.array([[4.0], [-1.0], [0.9]], "f4")
    assert assigned(tokenizer, vectors).tolist() == [[1, 0], [0, 0], [0, 1]]


def test_items_alone_in_their_prefix_keep_their_nearest_codes():
    tokenizer, vectors = tokenizer_with([8, 8, 64]), 2 * np.random.default_rng(0).standard_normal((90, 4)).astype("f4")
    nearest, ids = tokenizer.encode(vectors), assigned(tokenizer, vectors)
    prefix = groups(nearest[:, :2])
    alone = np.bincount(prefix)[prefix] == 1
    assert alone.any()
    np.testing.assert_array_equal(ids[alone], nearest[alone])
    np.testing.assert_array_equal(ids[:, :2], nearest[:, :2])


def test_too_many_items_are_refused_with_sizes_that_do():
    with pytest.raises(InputError, match=r"\[4, 4\] can name 16 items, but there are 17. Use \[16, 16\]"):
        check_capacity(17, [4, 4])


def test_ids_too_long_for_one_integer_are_still_told_apart():
    codes = np.full((3, 12), 4095)
    codes[1, 0] = 0
    assert groups(codes).tolist() == [1, 0, 1]


def test_stored_hashes_never_change():
    assert text_hashes(pl.Series(["a", "é"]), 1).tolist() == [2656405333342728092, 5322289141030843104]
    vectors = np.array([[0.5, -1, 2]])
    assert (
        vector_hashes(vectors.astype("f2")).tolist()
        == vector_hashes(vectors.astype("f4")).tolist()
        == [13815630292917944320]
    )
