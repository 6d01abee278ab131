"""The data that the benchmarks share: the public sets, and generated catalogs of any size."""

import os
import sys
from pathlib import Path

import numpy as np

TOPICS = 2000
RANK = 48
NEIGHBOURS = 32


def public(name):
    """A file of the public evaluation data."""
    if "SIDMILL_DATA" not in os.environ:
        sys.exit("This benchmark needs the public evaluation data: set SIDMILL_DATA to its folder.")
    return Path(os.environ["SIDMILL_DATA"]) / name


def public_vectors(name):
    return np.load(public(f"{name.lower()}/{name}.emb-minilm-td.npy")).astype(np.float32)


def generate(path, items, width, seed=0):
    """Unit vectors around topics of Zipf-distributed size, the largest with 12% of the items.

    Items vary most in a few directions, as embeddings do. One in twenty is a copy of one of a thousand, and the most
    copied of those makes up 0.7% of the catalog.
    """
    rng = np.random.default_rng(seed)
    basis = (rng.standard_normal((RANK, width)) / np.sqrt(np.arange(1, RANK + 1))[:, None]).astype(np.float32)
    topics = (rng.standard_normal((TOPICS, RANK)) @ basis + rng.standard_normal((TOPICS, width))).astype(np.float32)

    def zipf(count, size):
        shares = 1 / np.arange(1, count + 1)
        return rng.choice(count, size, p=shares / shares.sum())

    def draw(size):
        block = topics[zipf(TOPICS, size)] + 0.7 * rng.standard_normal((size, RANK), np.float32) @ basis
        block += 2.5 * (rng.random((size, width), np.float32) - 0.5)
        return block / np.linalg.norm(block, axis=1, keepdims=True)

    originals = draw(1000)
    vectors = np.lib.format.open_memmap(path, "w+", np.float32, (items, width))
    for start in range(0, items, 50_000):
        block = draw(min(50_000, items - start))
        copies = rng.random(len(block)) < 0.05
        block[copies] = originals[zipf(1000, copies.sum())]
        vectors[start : start + len(block)] = block
    vectors.flush()
    return path


def grown(real, items, seed=0):
    """Unit vectors with the structure of the `real` ones, and no clones.

    Each is a real vector, moved by the difference of two of its neighbours over √2. So two items from one real vector
    are about as far apart as two of its neighbours.
    """
    import torch

    from sidmill.search.neighbours import nearest_rows

    torch.manual_seed(seed)
    rng, near = np.random.default_rng(seed), nearest_rows(torch.from_numpy(real), NEIGHBOURS)[1].numpy()
    vectors = np.empty((items, real.shape[1]), np.float32)
    for block in np.array_split(vectors, items // 50_000 + 1):
        rows, first = rng.integers(len(real), size=len(block)), rng.integers(NEIGHBOURS, size=len(block))
        second = (first + rng.integers(1, NEIGHBOURS, len(block))) % NEIGHBOURS
        block[:] = real[rows] + (real[near[rows, first]] - real[near[rows, second]]) * 0.5**0.5
        block /= np.linalg.norm(block, axis=1, keepdims=True)
    return vectors


def real_vectors():
    """The products of four shops, by one encoder. Those of Home Depot are embedded once, into sidmill's cache."""
    import polars as pl

    from sidmill.embed.texts import embed
    from sidmill.params import Params
    from sidmill.storage import user_cache

    titles = pl.read_csv(public("home_depot/products.csv.gz"))["title"]
    shops = [embed(titles, Params().encoder, user_cache("embeddings"))]
    vectors = np.vstack(shops + [public_vectors(name) for name in ("Beauty", "Scientific", "Retail")], dtype=np.float32)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
