"""The nearest codes in training, where a near tie is harmless and nothing may wait for the device.

A code's score for a vector is `vector · key + bias`, and the highest score wins. With a codebook's vectors as the keys
and `distance_bias` as the bias, that is the nearest code.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from sidmill.hardware import linear
from sidmill.tiles import in_parallel, joined, tiles

LARGE_JOB = 2**24  # items × codes; from here on, `Search` repays the time that it takes to load


def distance_bias(codebook: Tensor) -> Tensor:
    return -0.5 * torch.linalg.vector_norm(codebook, dim=1).square()


def highest(scores: Tensor) -> Tensor:
    """The column of each row's highest score, the first if several tie."""
    if type(scores) is Tensor and scores.is_cpu:  # numpy's is vectorised, and seven times as fast as torch's
        return torch.from_numpy(scores.detach().numpy().argmax(1))
    return scores.argmax(1)


def nearest(vectors: Tensor, codebook: Tensor, items: int = 0) -> Tensor:
    return searcher(codebook, distance_bias(codebook), max(items, len(vectors)))(vectors)


def searcher(keys: Tensor, bias: Tensor, items: int) -> Callable[[Tensor], Tensor]:
    """The function from vectors to their best codes. `items` is the size of the job that the search is part of."""
    keys, bias, search = keys.detach(), bias.detach(), None
    if items * len(keys) >= LARGE_JOB and type(keys) is Tensor and keys.is_cpu:
        from sidmill.search.nearest_int8 import Search

        search = Search(keys.numpy(), bias.numpy())

    def best(vectors: Tensor) -> Tensor:
        vectors = vectors.detach()
        parts = tiles(len(vectors), len(keys) if vectors.is_cpu else max(len(keys) // 128, 1))
        if not search:
            return joined(([highest(linear(vectors[part], keys, bias))] for part in parts), len(vectors))[0]
        found = in_parallel(lambda part: [torch.from_numpy(search.best(vectors[part].numpy()))], parts)
        return joined(found, len(vectors))[0]

    return best
