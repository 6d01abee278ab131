"""The exact search for codes, whose answer depends on neither the batch, the precision nor the device."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from sidmill.hardware import fast_at_bfloat16, linear
from sidmill.quantize.nearest import highest

TIE = 2.0**-44  # scores that differ by less than this share of their size are equal, and the first code wins

warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta", module=__name__)


def fastest_dtype(device: torch.device) -> torch.dtype:
    """bfloat16 on a CPU that multiplies it natively, else float32."""
    return torch.bfloat16 if device.type == "cpu" and fast_at_bfloat16(device) else torch.float32


@dataclass(frozen=True)
class Scorer:
    """One level, in float64. A code's score is `vector · key`, plus one row of `table` for each earlier level.

    Such a row is what taking the earlier code's vector from the vector does to the scores, so no residual is ever
    formed. The first level's rows hold the bias too. With no earlier level, the bias is the table's only row.
    """

    keys: Tensor
    table: Tensor

    @classmethod
    def of(cls, keys: Tensor, bias: Tensor, earlier: Sequence[Tensor] = ()) -> "Scorer":
        keys, bias = keys.double(), bias.double()
        rows = [-codebook.double() @ keys.T for codebook in earlier] or [torch.zeros_like(bias[None])]
        return cls(keys, torch.cat([rows[0] + bias, *rows[1:]]))


class Search:
    """The best codes of consecutive levels, from one matrix product.

    The product is in `dtype`. Every code whose score lies within the worst possible rounding error of a row's best is
    scored again in float64.
    """

    def __init__(self, scorers: Sequence[Scorer], dtype: torch.dtype) -> None:
        self.scorers, self.sizes = scorers, [len(scorer.keys) for scorer in scorers]
        keys = torch.cat([scorer.keys for scorer in scorers])
        self.rounded = keys.to(dtype)
        self.keys = keys.float().split(self.sizes)
        self.tables = [scorer.table.float() for scorer in scorers]
        self.offsets = torch.tensor([0, *np.cumsum(self.sizes[:-1])], device=keys.device)
        # CUDA may multiply float32 as TF32, with ten bits, if the program has asked for that.
        roundoff = 2.0**-8 if dtype == torch.bfloat16 else 2.0**-10 if keys.is_cuda else 0.0
        summing = (keys.shape[1] + 8) * 2.0**-24
        lengths = keys.norm(dim=1)
        keys_errors = (keys - self.rounded).norm(dim=1) + (roundoff * lengths if dtype == torch.float32 else 0)
        # A score's error is at most the vector's length times the code's slope, plus its level's floor. The three
        # roundings are of the vector, of the product, and of the key.
        slopes = ((2 * roundoff + summing) * lengths + keys_errors) * (1 + 4 * roundoff)
        self.slopes = slopes.float().split(self.sizes)
        self.fine = not roundoff  # then errors are so small that the steepest slope can stand for all
        self.longest = float(lengths.max())
        self.largest = [max(level, 1) * float(table.abs().max()) for level, table in enumerate(self.tables)]

    def __call__(self, vectors: Tensor) -> Tensor:
        """(N, levels)."""
        products = linear(vectors.to(self.rounded.dtype), self.rounded).float().split(self.sizes, 1)
        lengths = torch.linalg.vector_norm(vectors, dim=1, keepdim=True)
        codes = torch.empty(len(vectors), len(self.sizes), dtype=torch.int64, device=vectors.device)
        for level, (product, slopes) in enumerate(zip(products, self.slopes, strict=True)):
            added = self._added(codes[:, :level])
            if self.fine:
                upper = added.add_(product) if level else product + added
            else:
                upper = torch.addcmul(product, lengths, slopes).add_(added)  # the most that each score can be
            codes[:, level] = best = highest(upper)
            floor = (level + 8) * 2.0**-24 * self.largest[level]
            slope = slopes.max() if self.fine else slopes[best, None]
            cutoff = upper.gather(1, best[:, None]) - 2 * (lengths * slope + floor)
            others = upper.scatter_(1, best[:, None], -torch.inf)
            if len(close := (others.amax(1) >= cutoff[:, 0]).nonzero()[:, 0]):
                candidates = others.index_select(0, close).scatter_(1, best[close, None], torch.inf)
                places = _places_of_at_least(candidates, cutoff[close])
                codes[close, level] = self._exact_best(vectors.index_select(0, close), codes[close, :level], places)
        return codes

    def scores(self, vectors: Tensor, prefixes: Tensor) -> Tensor:
        """(N, codes) in plain float32, for the level after `prefixes`."""
        return linear(vectors, self.keys[prefixes.shape[1]]).add_(self._added(prefixes))

    def _added(self, prefixes: Tensor) -> Tensor:
        level = prefixes.shape[1]
        if not level:
            return self.tables[0]
        return functional.embedding_bag(prefixes + self.offsets[:level], self.tables[level], mode="sum")

    def _exact_best(self, vectors: Tensor, prefixes: Tensor, candidates: Tensor) -> Tensor:
        """Each row's best in float64 among its `candidates`, which are places in the flat scores."""
        count, level = prefixes.shape
        scorer, size, vectors = self.scorers[level], self.sizes[level], vectors.double()
        rows, columns = candidates // size, candidates % size
        earlier = prefixes[rows] + self.offsets[:level] if level else torch.zeros_like(rows[:, None])
        added = scorer.table[earlier, columns[:, None]].sum(1)
        starts = functional.pad(rows.bincount(minlength=count).cumsum(0), (1, 0))
        pairs = torch.sparse_csr_tensor(starts, columns, added, (count, size), check_invariants=False)
        exact = torch.sparse.sampled_addmm(pairs, vectors, scorer.keys.T).values()
        best = exact.new_empty(count).scatter_reduce_(0, rows, exact, "amax", include_self=False)
        best -= TIE * (torch.linalg.vector_norm(vectors, dim=1) * self.longest + self.largest[level])
        tied = torch.where(exact >= best[rows], columns, size - 1)
        return rows.new_empty(count).scatter_reduce_(0, rows, tied, "amin", include_self=False)


def _places_of_at_least(scores: Tensor, least: Tensor) -> Tensor:
    if scores.is_cpu:  # numpy's comparison and scan are vectorised
        return torch.from_numpy(np.flatnonzero(scores.numpy() >= least.numpy()))
    return (scores >= least).flatten().nonzero()[:, 0]
