import weakref
from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

from sidmill.hardware import linear
from sidmill.quantize import nearest, neighbours
from sidmill.quantize.kmeans import kmeans, principal_axes
from sidmill.quantize.nearest import distance_bias
from sidmill.quantize.residual import sinkhorn
from sidmill.quantize.search import Scorer, Search
from sidmill.quantize.tokenizer import Tokenizer

DTYPES = [torch.float32, torch.bfloat16]


def random_tokenizer(width=48, layers=(40, 24), sizes=(32, 17, 64)):
    torch.manual_seed(0)
    widths = [width, *layers]
    encoder = [(torch.randn(b, a) / a**0.5, torch.randn(b) / 4) for a, b in pairwise(widths)]
    decoder = [(weight.T.contiguous(), torch.randn(weight.shape[1])) for weight, _ in encoder[::-1]]
    codebooks = [torch.randn(size, widths[-1]) / (2 + level) for level, size in enumerate(sizes)]
    return Tokenizer(torch.randn(width), torch.tensor(1.7), codebooks, encoder, decoder)


def by_hand(layers, rows):
    for number, (weight, bias) in enumerate(layers):
        rows = (np.maximum(rows, 0) if number else rows) @ weight.double().numpy().T + bias.numpy()
    return rows


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.integers(1, 300), st.integers(1, 70), st.integers(1, 90), st.sampled_from([1e-4, 1e-2, 1.0]), st.floats(0, 9))
def test_the_search_finds_the_best_code_in_any_precision_however_close_the_codes(rows, size, width, spread, offset):
    torch.manual_seed(rows)
    codebook, vectors = offset + spread * torch.randn(size, width), offset + spread * torch.randn(rows, width)
    bias = distance_bias(codebook)
    expected = (vectors.double() @ codebook.double().T + bias).argmax(1)
    for dtype in DTYPES:
        assert torch.equal(Search([Scorer.of(codebook, bias)], dtype)(vectors)[:, 0], expected)


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_first_of_equal_codes_wins(dtype):
    codebook = torch.randn(5, 33).repeat(7, 1)
    search = Search([Scorer.of(codebook, distance_bias(codebook))], dtype)
    assert search(codebook)[:, 0].tolist() == list(range(5)) * 7


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    st.lists(st.integers(1, 40), min_size=2, max_size=4), st.sampled_from([1e-4, 1e-2, 1.0]), st.sampled_from(DTYPES)
)
def test_levels_searched_together_give_the_codes_of_their_residuals_however_small(sizes, fall, dtype):
    torch.manual_seed(sum(sizes))
    codebooks = [torch.randn(size, 24) * (fall if level else 1) for level, size in enumerate(sizes)]
    vectors = codebooks[0][torch.randint(sizes[0], (200,))] + fall * torch.randn(200, 24)
    residual, expected = vectors.double().numpy(), []
    for codebook in codebooks:
        expected.append(cdist(residual, codebook).argmin(1))
        residual = residual - codebook.numpy()[expected[-1]]
    codes = Tokenizer(torch.zeros(24), torch.tensor(1.0), codebooks).encode(vectors.numpy(), dtype=dtype)
    np.testing.assert_array_equal(codes.T, expected)


@pytest.mark.parametrize("sizes", [(32, 17, 64), (32, 2100, 64)])
@pytest.mark.parametrize("layers", [(), (4,), (24,), (40, 24)])
def test_encoding_and_decoding_agree_with_plain_numpy(layers, sizes):
    tokenizer = random_tokenizer(layers=layers, sizes=sizes)
    vectors = np.random.default_rng(0).standard_normal((500, 48)).astype("f4")
    residual = latent = by_hand(tokenizer.encoder, (vectors - tokenizer.centre.numpy()) / 1.7)
    expected = []
    for codebook in tokenizer.codebooks:
        halved = cdist(residual, codebook, "sqeuclidean") / 2
        costs = tokenizer.costs(vectors, np.array(expected, np.int64).reshape(-1, 500).T)
        np.testing.assert_allclose(costs - costs[:, :1], halved - halved[:, :1], atol=1e-3)
        expected.append(halved.argmin(1))
        residual = residual - codebook.numpy()[expected[-1]]
    codes = tokenizer.encode(vectors)
    np.testing.assert_array_equal(codes.T, expected)
    rebuilt = by_hand(tokenizer.decoder, latent - residual) * 1.7 + tokenizer.centre.numpy()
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
    borders = (first + first[torch.cdist(first, first).fill_diagonal_(99).argmin(1)]) / 2 * 1.7 + tokenizer.centre
    vectors = borders.numpy()
    whole = tokenizer.encode(vectors, dtype=torch.float32)
    np.testing.assert_array_equal(tokenizer.encode(vectors, dtype=torch.bfloat16), whole)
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
        for part in nearest.tiles(1000, 2**20):
            assert not any(each() is not None for each in made[:-1])
            rows = torch.arange(1000)[part].clone()
            made.append(weakref.ref(rows))
            yield rows, rows[:, None] * torch.ones(2)

    rows, pairs = nearest.joined(pieces(), 1000)
    assert len(made) == 4
    assert rows.tolist() == pairs[:, 1].tolist() == list(range(1000))
