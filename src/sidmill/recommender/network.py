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
from sidmill.params.recommender import HEAD_WIDTH
from sidmill.recommender.histories import CONTEXT
from sidmill.search.branches import TrieTensors
from sidmill.search.trie import Trie

INPUT_DROPOUT = 0.25
DROPOUT = 0.125
ROWS_AT_ONCE = 64  # oneDNN compiles a kernel for each shape, so counts that vary are rounded up to a multiple of this


class HiddenState(NamedTuple):
    """What the decoder knows of each history."""

    vectors: Tensor  # (histories, width)
    recent: Tensor  # (histories, CONTEXT): the items, newest first, and then -1

    def select(self, rows: Tensor) -> "HiddenState":
        return HiddenState(self.vectors.index_select(0, rows), self.recent.index_select(0, rows))


class Network(nn.Module):
    def __init__(self, codes: np.ndarray, sizes: Sequence[int], width: int, layers: int) -> None:
        super().__init__()
        self.sizes, self.trie = sizes, Trie(codes)
        self.tensors = TrieTensors(self.trie)
        self.heads = [Head(self.tensors, level, size, width) for level, size in enumerate(sizes)]
        self.by_level = nn.ModuleList(self.heads)
        self.blocks = nn.ModuleList(Block(width) for _ in range(layers))
        self.first_norm, self.last_norm = nn.LayerNorm(width), nn.LayerNorm(width)

    def encode(self, items: Tensor, positions: Tensor) -> HiddenState:
        """The hidden state at every slot of (rows, CONTEXT) packed histories. `positions` start at 0 in each one."""
        slots = torch.arange(CONTEXT, device=items.device)
        ages = slots[:, None] - slots  # (query, key)
        unseen = (ages < 0) | (ages > positions[:, :, None])
        mask = torch.where(unseen, -torch.inf, 0.0)[:, None]  # (rows, heads, query, key)
        paths = self.tensors.paths[:, items.flatten()]
        summed = sum(head.embed(nodes) for head, nodes in zip(self.heads, paths, strict=True))
        state = dropout(self.first_norm(summed), INPUT_DROPOUT * self.training)
        for block in self.blocks:
            state = block(state, ages.clamp(min=0), mask)
        recent = items[:, ages.clamp(min=0)].masked_fill(slots > positions[:, :, None], -1)
        return HiddenState(self.last_norm(state), recent.flatten(0, 1))

    def decode(self, level: int, hidden: HiddenState, histories: Tensor, parents: Tensor) -> tuple[Tensor, Tensor]:
        """Log-probabilities over the codes of `level`, for the history `histories[i]` after the prefix `parents[i]`.

        Most long prefixes have one child, which is certain, so not every `i` gets a row. Returns those that do, and
        their rows.
        """
        first, stop = self.tensors.child_range(parents)
        certain = stop - first == 1
        count = -(-int((~certain).sum()) // ROWS_AT_ONCE) * ROWS_AT_ONCE
        asked = certain.byte().argsort(stable=True)[:count]
        nodes = parents = parents[asked]
        prefix: Tensor | int = 0
        for above in reversed(range(level)):
            prefix, nodes = prefix + self.heads[above].embed(nodes), self.tensors.parent[nodes]
        return asked, self.heads[level](hidden.select(histories[asked]), parents, prefix)

    def losses(self, hidden: HiddenState, histories: Tensor, targets: Tensor) -> Tensor:
        """The negative log-probability of each level's code, as (levels, histories). `targets` are (histories, draws).

        Only the first draw's path is decoded. The other draws count at each level that they reach by the same prefix.
        """
        found = []
        for level, nodes in enumerate(self.tensors.paths[:, targets]):
            parents = self.tensors.parent[nodes]
            asked, scores = self.decode(level, hidden, histories, parents[:, 0])
            on_path = (parents == parents[:, :1])[asked]
            own = (scores.gather(1, self.tensors.code[nodes[asked]]) * on_path).sum(1) / on_path.sum(1)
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

    def __init__(self, tensors: TrieTensors, level: int, size: int, width: int) -> None:
        super().__init__()
        self.tensors, self.level, self.size = tensors, level, size
        self.tokens = nn.Parameter(torch.randn(size, width) * 0.05)
        self.copy = Linear(width, CONTEXT)
        if level:
            self.prefix_norm, self.mlp = nn.LayerNorm(width), _mlp(width)

    def embed(self, nodes: Tensor) -> Tensor:
        return self.tokens.index_select(0, self.tensors.code[nodes])

    def forward(self, hidden: HiddenState, parents: Tensor, prefix: Tensor) -> Tensor:
        trie, state = self.tensors, hidden.vectors
        if self.level:
            state = state + self.mlp(state + self.prefix_norm(prefix))
        state = dropout(state, DROPOUT * self.training)
        logits = _product(state, self.tokens).float()
        logits += self._mask(parents if self.level else parents[:1])  # the first level's are all the root
        # Summing an item's tokens blurs them. This gives back what a token-by-token decoder gets from attention:
        # each item of the history that has this prefix votes for or against its own next code.
        nodes = trie.paths[self.level][hidden.recent]
        voting = (hidden.recent >= 0) & (trie.parent[nodes] == parents[:, None])
        return logits.scatter_add_(1, trie.code[nodes], self.copy(state).float() * voting).log_softmax(1)

    def _mask(self, parents: Tensor) -> Tensor:
        """(parents, codes): 0 for a code that follows the parent in some ID, and -1e9 for any other."""
        rows, children = self.tensors.expand(parents)
        allowed = rows * self.size + self.tensors.code.index_select(0, children)
        mask = torch.full((len(parents) * self.size,), -1e9, device=parents.device)
        return mask.index_fill_(0, allowed, 0).view(-1, self.size)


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
