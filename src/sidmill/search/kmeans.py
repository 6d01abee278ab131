"""k-means and principal axes, for starting codebooks."""

import math
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from sidmill.hardware import linear
from sidmill.search.nearest import distance_bias, highest, nearest

EXACT_AXES_UP_TO = 4096  # dimensions; the covariance matrix grows with their square
SEED_ROUNDS = 8
FLAT_UP_TO = 512  # clusters; more are found in two steps
COARSE_PER_CLUSTER = 256  # vectors from which the first step's clusters are found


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
    if size > FLAT_UP_TO:
        return _in_two_steps(vectors, size, iterations, from_points)
    order = torch.randperm(len(vectors)).to(vectors.device)
    return _lloyd(vectors, nearest(vectors, vectors[order[:size]]) if from_points else order % size, size, iterations)


def _lloyd(vectors: Tensor, codes: Tensor, size: int, iterations: int) -> Tensor:
    for _ in range(iterations):
        before, codes = codes, nearest(vectors, means(vectors, codes, size))
        if torch.equal(before, codes):
            break
    return codes


def _in_two_steps(vectors: Tensor, size: int, iterations: int, from_points: bool) -> Tensor:
    """k-means within each of some coarse clusters, which share out the codes in proportion to their squared errors."""
    count = math.isqrt(size) // 2
    some = vectors[: COARSE_PER_CLUSTER * count]
    centres = means(some, kmeans(some, count, 4, from_points=from_points), count)
    coarse = nearest(vectors, centres)
    cells = [cell for cell in coarse.argsort(stable=True).split(coarse.bincount().tolist()) if len(cell)]
    errors = np.array([_squared_error(vectors[cell]) for cell in cells]) + 1e-30
    ends = np.rint(errors.cumsum() / errors.sum() * (size - len(cells))).astype(int) + np.arange(len(cells)) + 1
    codes = torch.empty_like(coarse)
    for cell, (start, end) in zip(cells, pairwise([0, *ends.tolist()]), strict=True):
        members, share = vectors[cell], end - start
        first = _spread_out(members, share) if from_points else torch.randperm(len(cell)).to(cell.device) % share
        codes[cell] = start + _lloyd(members, first, share, iterations + 1)
    return codes


def _squared_error(vectors: Tensor) -> float:
    return float(torch.linalg.vector_norm(vectors - vectors.mean(0))) ** 2


def _spread_out(vectors: Tensor, size: int) -> Tensor:
    """Each vector's nearest of `size` seeds. As in k-means++, but a few at a time, the far ones are likelier seeds."""
    squares = torch.linalg.vector_norm(vectors, dim=1).square()
    distances, codes = torch.full_like(squares, torch.inf), torch.zeros_like(squares, dtype=torch.int64)
    for numbers in filter(len, torch.arange(size, device=vectors.device).tensor_split(SEED_ROUNDS)):
        chances = distances.clamp(0, 4 * float(squares.max())).square() + 1e-30
        seeds = vectors[torch.multinomial(chances, len(numbers), replacement=len(numbers) > len(vectors))]
        places = highest(scores := torch.addmm(distance_bias(seeds), vectors, seeds.T))
        found = squares - 2 * scores.gather(1, places[:, None])[:, 0]
        codes, distances = torch.where(found < distances, numbers[places], codes), torch.minimum(found, distances)
    return codes


def principal_axes(vectors: Tensor, count: int) -> Tensor:
    """(count, d): the orthonormal directions that hold most of the centred `vectors`, padded with rows of zeros."""
    if vectors.shape[1] <= EXACT_AXES_UP_TO:
        columns = vectors.T.contiguous()
        axes = torch.linalg.eigh(linear(columns, columns).cpu() / len(vectors)).eigenvectors.flip(1)[:, :count].T
    else:
        axes = torch.svd_lowrank(vectors.cpu(), min(count + 16, *vectors.shape))[2][:, :count].T
    return torch.cat([axes, axes.new_zeros(count - len(axes), axes.shape[1])]).to(vectors.device)
