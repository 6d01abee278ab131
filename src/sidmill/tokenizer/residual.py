"""The residual quantizer while it learns: its levels, the router that chooses the first code, and Sinkhorn."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from sidmill.hardware import linear
from sidmill.search.kmeans import count_codes, kmeans, means, sums_by_code

DEAD_BELOW = 0.03  # of an even share of the items


class Level(nn.Module):
    """One codebook, with the share of the items that each code has had of late."""

    vectors: Tensor
    shares: Tensor
    soft_shares: Tensor

    def __init__(self, size: int, width: int, by_gradient: bool) -> None:
        super().__init__()
        self.size = size
        vectors = torch.empty(size, width).uniform_(-1 / size, 1 / size)
        if by_gradient:
            self.vectors = nn.Parameter(vectors)
        else:
            self.register_buffer("vectors", vectors)
        self.register_buffer("shares", torch.full((size,), 1 / size))
        self.register_buffer("soft_shares", torch.full((size,), 1 / size))

    def start(self, residuals: Tensor, iterations: int, *, first: bool, cluster_on: Tensor | None = None) -> Tensor:
        """Set each code to the mean of a k-means cluster of `residuals`, or of their counterparts in `cluster_on`."""
        codes = kmeans(residuals if cluster_on is None else cluster_on, self.size, iterations, from_points=first)
        self.vectors.copy_(means(residuals, codes, self.size))
        self.shares.copy_(count_codes(codes, self.size).clamp(min=1) / len(codes))
        return codes

    def statistics(self, errors: Tensor, codes: Tensor) -> Tensor:
        """(size, width + 1): each code's summed errors and its count. Those of several batches add up."""
        return torch.cat([sums_by_code(errors, codes, self.size), count_codes(codes, self.size)[:, None]], 1)

    def count(self, counts: Tensor, rate: float) -> None:
        self.shares.lerp_(counts / counts.sum(), rate)

    def update(self, statistics: Tensor, rate: float) -> Tensor:
        """Move each code towards the mean of its items, as a running mean would. Returns the moves."""
        sums, counts = statistics[:, :-1], statistics[:, -1]
        self.count(counts, rate)
        moves = sums * (rate / (self.shares * counts.sum()).clamp(min=1e-9))[:, None]
        self.vectors += moves
        return moves

    def dead(self) -> Tensor:
        return self.shares < DEAD_BELOW / self.size

    def split(self, dead: Tensor, donors: Tensor, nudges: Tensor) -> None:
        """Put each dead code beside its donor, with which it will share the items."""
        self.vectors[dead] = self.vectors[donors] + nudges
        self.shares[dead] = self.soft_shares[dead] = 0.5 / self.size


class Router(nn.Module):
    """Scores for the first level: those of the nearest code, plus a linear correction that is learnt.

    The correction acts on an item's offset from the code, in units of the typical offset. So one learning rate suits
    data of any scale, width and tightness.
    """

    SHARPNESS = 12.0  # logits per half of the mean squared offset
    WEIGHT_GAIN = 900.0
    BIAS_GAIN = 60.0

    keys: Tensor
    offsets: Tensor
    anchors: Tensor
    error: Tensor

    def __init__(self, size: int, width: int) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.zeros(size, width)), nn.Parameter(torch.zeros(size))
        self.register_buffer("keys", torch.zeros(size, width))
        self.register_buffer("offsets", torch.zeros(size))
        self.register_buffer("anchors", torch.zeros(size, width))
        self.register_buffer("error", torch.ones(()))

    def start(self, codebook: Tensor, error: Tensor, learnt: Sequence[Tensor] = ()) -> None:
        """Choose the nearest code, or as the router `learnt` did. `error` is the mean squared offset from a code."""
        self.anchors.copy_(codebook)
        self.error.copy_(error)
        keys, offsets = learnt or (codebook, -0.5 * codebook.square().sum(1))
        self.keys.copy_(keys)
        self.offsets.copy_(offsets)
        self.weight.zero_()
        self.bias.zero_()

    def folded(self) -> tuple[Tensor, Tensor]:
        """The keys and biases, in the units of `distance_bias`."""
        weight = self.weight * (self.WEIGHT_GAIN / self.SHARPNESS * (self.error / self.weight.shape[1]).sqrt())
        bias = self.bias * (self.BIAS_GAIN / self.SHARPNESS * self.error)
        return self.keys + weight, self.offsets + bias - (weight * self.anchors).sum(1)

    def logits(self, latents: Tensor) -> Tensor:
        keys, biases = self.folded()
        sharpness = self.SHARPNESS / self.error
        return linear(latents, keys * sharpness, biases * sharpness)

    def place(self, codes: Tensor, anchors: Tensor, keys: Tensor, offsets: Tensor) -> None:
        """Start `codes` afresh."""
        self.anchors[codes], self.keys[codes], self.offsets[codes] = anchors, keys, offsets
        self.weight[codes] = self.bias[codes] = 0

    def split(self, dead: Tensor, donors: Tensor, nudges: Tensor) -> None:
        """Give each dead code the part of its donor's region that lies towards its nudge."""
        keys, biases = self.folded()
        anchors = self.anchors[donors]
        self.place(dead, anchors, keys[donors] + nudges, biases[donors] - (nudges * (anchors + nudges / 2)).sum(1))


def sinkhorn(scores: Tensor, epsilon: float, iterations: int) -> Tensor:
    """The log of a plan in which each row has mass 1 and every code gets an equal share, by Sinkhorn's algorithm.

    Scores are first spread over [-1, 1], as in LC-Rec, so that its values of `epsilon` mean the same here.
    """
    low, high = scores.aminmax()
    plan = (scores - (high + low) / 2) / ((high - low) / 2 + 1e-5) / epsilon
    per_code = math.log(scores.shape[0] / scores.shape[1])
    for _ in range(iterations):
        plan = plan - plan.logsumexp(0, keepdim=True) + per_code
        plan = plan - plan.logsumexp(1, keepdim=True)
    return plan
