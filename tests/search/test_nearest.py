import weakref
from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

from sidmill import tiles
from sidmill.hardware import linear
from sidmill.search import neighbours
from sidmill.search.kmeans import FLAT_UP_TO, kmeans, principal_axes
from sidmill.search.nearest_int8 import Search, _raise, key_bits
from sidmill.tokenizer import frozen as tokenizing
from sidmill.tokenizer.frozen import Tokenizer
from sidmill.tokenizer.residual import sinkhorn

BITS = [bits for bits in (0, 7, 8) if bits <= key_bits()]


def random_tokenizer(width=48, layers=(40, 24), sizes=(32, 17, 64)):
    rng = np.random.default_rng(0)

    def normal(*shape):
        return rng.standard_normal(shape, np.float32)

    widths = [width, *layers]
    encoder = [(normal(b, a) / a**0.5, normal(b) / 4) for a, b in pairwise(widths)]
    decoder = [(weight.T.copy(), normal(weight.shape[1])) for weight, _ in encoder[::-1]]
    codebooks = [normal(size, widths[-1]) / (2 + level) for level, size in enumerate(sizes)]
    return Tokenizer(normal(width), np.array(1.7, "f4"), codebooks, encoder, decoder)


def every_way(tokenizer, vectors):
    """The codes by numpy, by torch as on a GPU, and by the search of large jobs."""
    found = [tokenizer.encode(vectors), tokenizer.to("cpu").encode(vectors)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tokenizing, "SMALL_JOB", 0)
        return [*found, tokenizer.encode(vectors)]


def by_hand(layers, rows):
    for number, (weight, bias) in enumerate(layers):
        rows = (np.maximum(rows, 0) if number else rows) @ weight.astype("f8").T + bias
    return rows


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.integers(1, 300), st.integers(1, 70), st.integers(1, 90), st.sampled_from([1e-4, 1e-2, 1.0]), st.floats(0, 9))
def test_the_search_finds_the_best_code_in_any_precision_however_close_the_codes(rows, size, width, spread, offset):
    rng = np.random.default_rng(rows)
    codebook, vectors = (np.float32(offset + spread * rng.standard_normal((n, width))) for n in (size, rows))
    bias = -0.5 * np.square(codebook, dtype="f8").sum(1)
    for bits in BITS:
        np.testing.assert_array_equal(Search(codebook, bias, bits).best(vectors), cdist(vectors, codebook).argmin(1))


@pytest.mark.parametrize("bits", BITS)
@pytest.mark.parametrize("kind", ["signs", "one large", "sparse", "rounded one way", "tiny", "huge"])
def test_no_bound_of_the_search_is_under_its_score(bits, kind):
    rng = np.random.default_rng(0)
    normal = rng.standard_normal((300, 256))
    rows = {
        "signs": np.sign(normal + rng.normal(0, 3, (300, 1))),
        "one large": normal * np.append(1000, np.ones(255)),
        "sparse": normal * (normal > 2.5),
        "rounded one way": np.column_stack([np.full(300, 127), rng.integers(0, 3, (300, 255)) + 0.49]),
        "tiny": normal * 1e-15,
        "huge": normal * 1e15,
    }[kind].astype("f4")
    vectors, keys = rows[:200], rows[150:]
    exact, search = vectors.astype("f8") @ keys.T, Search(keys, np.zeros(150), bits)
    _, upper, sizes = search._products(vectors)
    for row in range(len(vectors)):
        _raise(upper, sizes, search.bounds, row)
    assert (upper >= exact.astype("f4")).all()


@pytest.mark.parametrize("bits", BITS)
def test_the_first_of_equal_codes_wins(bits):
    codebook = np.tile(np.random.default_rng(0).standard_normal((5, 33), np.float32), (7, 1))
    search = Search(codebook, -0.5 * np.square(codebook).sum(1), bits)
    assert search.best(codebook).tolist() == list(range(5)) * 7


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(st.integers(1, 40), min_size=2, max_size=4), st.sampled_from([1e-4, 1e-2, 1.0]))
def test_later_levels_give_the_codes_of_their_residuals_however_small(sizes, fall):
    rng = np.random.default_rng(sum(sizes))
    codebooks = [rng.standard_normal((size, 40), np.float32) * (fall if n else 1) for n, size in enumerate(sizes)]
    vectors = codebooks[0][rng.integers(sizes[0], size=200)] + fall * rng.standard_normal((200, 40), np.float32)
    residual, expected = vectors.astype("f8"), []
    for codebook in codebooks:
        expected.append(cdist(residual, codebook).argmin(1))
        residual = residual - codebook[expected[-1]]
    for codes in every_way(Tokenizer(np.zeros(40, "f4"), np.ones((), "f4"), codebooks), vectors):
        np.testing.assert_array_equal(codes.T, expected)


@pytest.mark.parametrize("sizes", [(32, 17, 64), (32, 2100, 64)])
@pytest.mark.parametrize("layers", [(), (4,), (24,), (40, 24)])
def test_encoding_and_decoding_agree_with_plain_numpy(layers, sizes):
    tokenizer = random_tokenizer(layers=layers, sizes=sizes)
    vectors = np.random.default_rng(0).standard_normal((500, 48)).astype("f4")
    residual = latent = by_hand(tokenizer.encoder, (vectors - tokenizer.centre) / 1.7)
    expected = []
    for codebook in tokenizer.codebooks:
        halved = cdist(residual, codebook, "sqeuclidean") / 2
        costs = tokenizer.costs(vectors, np.array(expected, np.int64).reshape(-1, 500).T)
        np.testing.assert_allclose(costs - costs[:, :1], halved - halved[:, :1], atol=1e-3)
        expected.append(halved.argmin(1))
        residual = residual - codebook[expected[-1]]
    for codes in every_way(tokenizer, vectors):
        np.testing.assert_array_equal(codes.T, expected)
    rebuilt = by_hand(tokenizer.decoder, latent - residual) * 1.7 + tokenizer.centre
    np.testing.assert_allclose(tokenizer.errors(vectors, codes), np.square(rebuilt - vectors).sum(1), rtol=1e-4)


@pytest.mark.parametrize("sizes", [(32, 17, 64), (32, 2100, 64)])
def test_spare_codes_change_no_code_cost_most_and_decode_as_their_stored_rows(sizes):
    plain = random_tokenizer(sizes=sizes)
    stored = plain.with_sizes([40, 2200, 200]).tensors()
    loaded = Tokenizer.from_tensors(stored)
    every_row = Tokenizer.from_tensors({name: tensor for name, tensor in stored.items() if name != "spare"})
    assert (loaded.in_use, loaded.sizes, every_row.in_use) == (sizes, (40, 2200, 200), (40, 2200, 200))

    rng = np.random.default_rng(0)
    vectors, ids = rng.standard_normal((100, 48)).astype("f4"), rng.integers(loaded.sizes, size=(100, 3))
    np.testing.assert_array_equal(loaded.encode(vectors), plain.encode(vectors))
    torch.testing.assert_close(loaded.decode(ids), every_row.decode(ids))
    for level, used in enumerate(sizes):
        costs = loaded.costs(vectors, ids[:, :level])
        np.testing.assert_allclose(costs[:, :used], every_row.costs(vectors, ids[:, :level])[:, :used], atol=1e-3)
        assert (costs[:, used:] > np.maximum.accumulate(costs, 1)[:, used - 1 : -1]).all()


def test_codes_depend_on_neither_batch_nor_precision_even_on_a_border():
    tokenizer = random_tokenizer(width=384, layers=(), sizes=(256, 256))
    first = tokenizer.codebooks[0]
    vectors = (first + first[(cdist(first, first) + 99 * np.eye(256)).argmin(1)]) / 2 * 1.7 + tokenizer.centre
    whole, *others = every_way(tokenizer, vectors)
    np.testing.assert_array_equal(others, [whole, whole])
    np.testing.assert_array_equal(np.concatenate([tokenizer.encode(row[None]) for row in vectors[:60]]), whole[:60])


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_gpu_gives_the_codes_of_the_cpu():
    tokenizer, vectors = random_tokenizer(), np.random.default_rng(0).standard_normal((5000, 48)).astype("f4")
    np.testing.assert_array_equal(tokenizer.to(torch.device("cuda")).encode(vectors), tokenizer.encode(vectors))


@pytest.mark.parametrize("rows", [1024, 1001])
def test_a_large_product_and_its_gradients_are_those_of_matmul(rows):
    given = [torch.randn(shape, requires_grad=True) for shape in [(rows, 96), (80, 96), (80,)]]
    ours, theirs = linear(*given), given[0] @ given[1].T + given[2]
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)
    for a, b in zip(*(torch.autograd.grad(each.sin().sum(), given) for each in (ours, theirs)), strict=True):
        torch.testing.assert_close(a, b, atol=2e-3, rtol=1e-3)


def test_sinkhorn_balances_codes_at_an_epsilon_that_overflows_plain_exponentials():
    torch.manual_seed(0)
    scores = torch.randn(400, 8) + 3 * torch.eye(8)[0]
    plan = sinkhorn(scores, 0.001, 3000).exp()
    torch.testing.assert_close(plan.sum(1), torch.ones(400), atol=1e-3, rtol=0)
    torch.testing.assert_close(plan.sum(0), torch.full((8,), 50.0), atol=1, rtol=0)


def test_kmeans_ends_with_every_vector_at_its_nearest_mean(clustered):
    torch.manual_seed(0)
    vectors = clustered()
    codes = kmeans(torch.from_numpy(vectors), 6, 100).numpy()
    centres = [vectors[codes == code].mean(0) for code in range(6)]
    np.testing.assert_array_equal(cdist(vectors, centres).argmin(1), codes)


def test_kmeans_in_two_steps_gives_each_small_cluster_a_code_beside_a_large_one():
    torch.manual_seed(0)
    cluster = torch.cat([torch.zeros(6000, dtype=torch.int64), torch.arange(1, 401).repeat(5)])[torch.randperm(8000)]
    vectors = torch.randn(401, 32)[cluster] + 0.02 * torch.randn(8000, 32)
    codes = kmeans(vectors, FLAT_UP_TO + 200, 4)
    assert 0 <= codes.min() <= codes.max() < FLAT_UP_TO + 200
    mixed = len((codes * 401 + cluster).unique()) - len(codes.unique())
    assert mixed <= 20  # from random seeds, three quarters of the codes go to the large cluster, and 250 are mixed


@pytest.mark.parametrize("distinct", [1, 3, 600])
@pytest.mark.parametrize("from_points", [True, False])
def test_kmeans_in_two_steps_takes_fewer_distinct_vectors_than_codes(distinct, from_points):
    torch.manual_seed(0)
    vectors = torch.randn(distinct, 8).repeat(600 // distinct, 1)
    codes = kmeans(vectors, 1024, 2, from_points=from_points)
    assert 0 <= codes.min() <= codes.max() < 1024


@pytest.mark.parametrize("width", [16, 65_536])
def test_principal_axes_are_those_of_the_svd(clustered, width):
    vectors = clustered(40, width, clusters=4)
    vectors -= vectors.mean(0)
    expected = np.linalg.svd(vectors, full_matrices=False)[2][:3]
    cosines = principal_axes(torch.from_numpy(vectors), 3).numpy() @ expected.T
    np.testing.assert_allclose(np.abs(cosines), np.eye(3), atol=1e-3)


@pytest.mark.parametrize(("exact_up_to", "least"), [(10_000, 0.999), (100, 0.97)])
def test_the_neighbour_graph_is_that_of_brute_force(clustered, monkeypatch, exact_up_to, least):
    monkeypatch.setattr(neighbours, "EXACT_UP_TO", exact_up_to)
    torch.manual_seed(0)
    vectors = clustered(5003, clusters=40)
    expected = np.argpartition(cdist(vectors, vectors, "cosine") + 9 * np.eye(5003), 10)[:, :10]
    found = neighbours.nearest_rows(torch.from_numpy(vectors), 10)[1].numpy()
    assert (found[:, :, None] == expected[:, None]).any(2).mean() >= least


def test_joining_tiles_keeps_no_earlier_tiles_result():
    made = []

    def pieces():
        for part in tiles.tiles(1000, 2**20):
            assert not any(each() is not None for each in made[:-1])
            rows = torch.arange(1000)[part].clone()
            made.append(weakref.ref(rows))
            yield rows, rows[:, None] * torch.ones(2)

    rows, pairs = tiles.joined(pieces(), 1000)
    assert len(made) == 4
    assert rows.tolist() == pairs[:, 1].tolist() == list(range(1000))
