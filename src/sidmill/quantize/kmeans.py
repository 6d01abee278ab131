"""k-means and principal axes, for starting codebooks."""

import torch
from torch import Tensor

from sidmill.hardware import linear
from sidmill.quantize.nearest import rough_nearest

EXACT_AXES_UP_TO = 4096  # dimensions; the covariance matrix grows with their square


def sums_by_code(vectors: Tensor, codes: Tensor, size: int) -> Tensor:
    """The sum of the vectors that have each code, the same on every run."""
    sums = vectors.new_zeros(size, vectors.shape[1])
    if vectors.is_cuda:  # there, index_add_ sums in whatever order its threads finish
        return sums.index_put_((codes,), vectors, accumulate=True)
    return sums.index_add_(0, codes, vectors)


def count_codes(codes: Tensor, size: int) -> Tensor:
    """Like bincount, but in floats and with no wait for the device."""
    ones = torch.ones(len(codes), device=codes.device)
    return ones.new_zeros(size).index_add_(0, codes, ones)


def means(vectors: Tensor, codes: Tensor, size: int) -> Tensor:
    """The mean vector of each code. A code with none gets a random one of `vectors`."""
    counts = count_codes(codes, size)[:, None]
    spares = vectors[torch.randint(len(vectors), (size,)).to(vectors.device)]
    return torch.where(counts > 0, sums_by_code(vectors, codes, size) / counts.clamp(min=1), spares)


def kmeans(vectors: Tensor, size: int, iterations: int, *, from_points: bool = True) -> Tensor:
    """Each vector's cluster after Lloyd's algorithm, which stops early once no vector moves.

    Start `from_points` where there are clusters to find. Residuals have few, and there a centre that starts on a point
    keeps that point alone, so they start from a random partition instead.
    """
    order = torch.randperm(len(vectors)).to(vectors.device)
    codes = rough_nearest(vectors, vectors[order[:size]]) if from_points else order % size
    for _ in range(iterations):
        before, codes = codes, rough_nearest(vectors, means(vectors, codes, size))
        if torch.equal(before, codes):
            break
    return codes


def principal_axes(vectors: Tensor, count: int) -> Tensor:
    """(count, d): the orthonormal directions that hold most of the centred `vectors`, padded with rows of zeros."""
    if vectors.shape[1] <= EXACT_AXES_UP_TO:
        columns = vectors.T.contiguous()
        axes = torch.linalg.eigh(linear(columns, columns).cpu() / len(vectors)).eigenvectors.flip(1)[:, :count].T
    else:
        axes = torch.svd_lowrank(vectors.cpu(), min(count + 16, *vectors.shape))[2][:, :count].T
    return torch.cat([axes, axes.new_zeros(count - len(axes), axes.shape[1])]).to(vectors.device)
