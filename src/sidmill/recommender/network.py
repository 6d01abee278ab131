"""The model: a causal transformer with one position per item, and a small head per level that decodes the next ID.

No weight belongs to an item. An item is the sum of its tokens' vectors, and the trie only says which codes may follow
a prefix. So the same weights serve any catalog whose IDs are in the same vocabulary.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from sidmill.hardware import linear
from sidmill.params.retriever import HEAD_WIDTH
from sidmill.recommender.histories import CONTEXT
from sidmill.recommender.trie import Level, levels_of

INPUT_DROPOUT = 0.25
DROPOUT = 0.125
ROWS_AT_ONCE = 64  # oneDNN compiles a kernel for each shape, so counts that vary are rounded up to a multiple of this


class Reading(NamedTuple):
    """What the decoder knows of each history."""

    state: Tensor  # (histories, width)
    recent: Tensor  # (histories, CONTEXT): the items, newest first, and then -1

    def select(self, rows: Tensor) -> "Reading":
        return Reading(self.state.index_select(0, rows), self.recent.index_select(0, rows))


class Network(nn.Module):
    def __init__(self, codes: np.ndarray, sizes: Sequence[int], width: int, layers: int) -> None:
        super().__init__()
        self.levels = levels_of(codes, sizes)
        self.heads = [Head(level, width, depth == 0) for depth, level in enumerate(self.levels)]
        self.by_level = nn.ModuleList(self.heads)
        self.blocks = nn.ModuleList(Block(width) for _ in range(layers))
        self.first_norm, self.last_norm = nn.LayerNorm(width), nn.LayerNorm(width)

    def read(self, items: Tensor, positions: Tensor) -> Reading:
        """A reading at every slot of (rows, CONTEXT) packed histories. `positions` counts from 0 in each history."""
        slots = torch.arange(CONTEXT, device=items.device)
        ages = slots[:, None] - slots  # (reader, read)
        hidden = (ages < 0) | (ages > positions[:, :, None])
        mask = torch.where(hidden, -torch.inf, 0.0)[:, None]  # (rows, heads, reader, read)
        flat = items.flatten()
        summed = sum(head.vectors(level.node[flat]) for head, level in zip(self.heads, self.levels, strict=True))
        state = dropout(self.first_norm(summed), INPUT_DROPOUT * self.training)
        for block in self.blocks:
            state = block(state, ages.clamp(min=0), mask)
        recent = items[:, ages.clamp(min=0)].masked_fill(slots > positions[:, :, None], -1)
        return Reading(self.last_norm(state), recent.flatten(0, 1))

    def choices(self, depth: int, reading: Reading, readers: Tensor, parents: Tensor) -> tuple[Tensor, Tensor]:
        """Log-probabilities over the codes of level `depth`, for history `readers[i]` after the prefix `parents[i]`.

        Most long prefixes have one child, which is certain, so not every `i` gets a row. Returns those that do, and
        their rows.
        """
        certain = self.levels[depth].fanout[parents] == 1
        count = -(-int((~certain).sum()) // ROWS_AT_ONCE) * ROWS_AT_ONCE
        asked = certain.byte().argsort(stable=True)[:count]
        nodes = parents = parents[asked]
        prefix: Tensor | int = 0
        for above in reversed(range(depth)):
            prefix, nodes = prefix + self.heads[above].vectors(nodes), self.levels[above].parent[nodes]
        return asked, self.heads[depth](reading.select(readers[asked]), parents, prefix)

    def surprise(self, reading: Reading, readers: Tensor, targets: Tensor) -> Tensor:
        """The negative log-probability of each target's code at each level, as (levels, targets)."""
        found = []
        for depth, level in enumerate(self.levels):
            nodes = level.node[targets]
            asked, scores = self.choices(depth, reading, readers, level.parent[nodes])
            own = scores.gather(1, level.code[nodes[asked], None])[:, 0]
            found.append(own.new_zeros(len(targets)).index_copy(0, asked, -own))
        return torch.stack(found)


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.query_key_value, self.merge = Linear(width, 3 * width), Linear(width, width)
        self.mlp = _mlp(width)
        slopes = 0.25 ** torch.arange(width // HEAD_WIDTH)
        self.age_bias = nn.Parameter(-slopes[:, None] * torch.arange(CONTEXT).log1p())  # all that it knows of order

    def forward(self, state: Tensor, ages: Tensor, mask: Tensor) -> Tensor:
        mixed = self.query_key_value(self.attention_norm(state)).view(len(mask), CONTEXT, 3, -1, HEAD_WIDTH)
        query, key, value = mixed.permute(2, 0, 3, 1, 4).contiguous()  # each (rows, heads, slots, HEAD_WIDTH)
        weights = (query @ key.mT * HEAD_WIDTH**-0.5 + (mask + self.age_bias[:, ages])).softmax(-1)
        attended = (weights @ value).transpose(1, 2).reshape(state.shape)
        state = state + dropout(self.merge(attended), DROPOUT * self.training)
        return state + dropout(self.mlp(self.mlp_norm(state)), DROPOUT * self.training)


class Head(nn.Module):
    """One level's token vectors, which serve as both input and output, and its choice among a prefix's children."""

    def __init__(self, level: Level, width: int, first: bool) -> None:
        super().__init__()
        self.level, self.first = level, first
        self.tokens = nn.Parameter(torch.randn(level.codes, width) * 0.05)
        self.copy = Linear(width, CONTEXT)
        if not first:
            self.prefix_norm, self.mlp = nn.LayerNorm(width), _mlp(width)

    def vectors(self, nodes: Tensor) -> Tensor:
        return self.tokens.index_select(0, self.level.code[nodes])

    def forward(self, reading: Reading, parents: Tensor, prefix: Tensor) -> Tensor:
        level, state = self.level, reading.state
        if not self.first:
            state = state + self.mlp(state + self.prefix_norm(prefix))
        state = dropout(state, DROPOUT * self.training)
        logits = _product(state, self.tokens).float()
        if self.first:
            logits = logits + logits.new_full((level.codes,), -1e9).index_fill_(0, level.code, 0)
        else:
            owner, children = level.children_of(parents)
            allowed = owner * level.codes + level.code.index_select(0, children)
            logits = logits + logits.new_full((logits.numel(),), -1e9).index_fill_(0, allowed, 0).view_as(logits)
        # Summing an item's tokens blurs them. This gives back what a token-by-token decoder gets from attention:
        # each item of the history that has this prefix votes for or against its own next code.
        nodes = level.node[reading.recent]
        voting = (reading.recent >= 0) & (level.parent[nodes] == parents[:, None])
        return logits.scatter_add(1, level.code[nodes], self.copy(state).float() * voting).log_softmax(1)


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return _product(input, self.weight, self.bias)


def _product(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return (functional.linear if torch.is_autocast_enabled("cpu") else linear)(rows, weight, bias)


def _mlp(width: int) -> nn.Module:
    return nn.Sequential(Linear(width, 2 * width), nn.ReLU(), Linear(2 * width, width))


def dropout(values: Tensor, rate: float) -> Tensor:
    """Dropout at a rate in 256ths. On a CPU, torch draws a number for each value, and this one for every eight."""
    if not rate or not values.is_cpu:
        return functional.dropout(values, rate)
    draws = torch.empty(values.numel() // 8, dtype=torch.int64).random_(-(2**63), None).view(torch.uint8)
    return values * draws.to(values.dtype).ge_(256 * rate).mul_(1 / (1 - rate)).view_as(values)
