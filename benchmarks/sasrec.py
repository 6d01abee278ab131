"""SASRec (Kang and McAuley, 2018) with a softmax over the whole catalog: the baseline that knows items by number.

It learns from the same windows as sidmill's retriever, and is asked about the same cases.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from sidmill.recommender.histories import CONTEXT, in_rows, pack
from sidmill.recommender.network import dropout
from sidmill.recommender.recipe import PackedWindows

PLACES = 10
ROWS_PER_BATCH = 32
TARGETS_AT_ONCE = 128  # so that their scores stay in the processor's cache


class Settings(NamedTuple):
    width: int = 64
    layers: int = 2
    dropout: float = 0.5
    lr: float = 1e-2
    weight_decay: float = 0.3
    epochs: int = 16


class Block(nn.Module):
    def __init__(self, width, rate):
        super().__init__()
        self.rate, self.attention_norm, self.mlp_norm = rate, nn.LayerNorm(width), nn.LayerNorm(width)
        self.query_key_value, self.merge = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 2 * width), nn.ReLU(), nn.Linear(2 * width, width))

    def forward(self, state, visible):
        mixed = self.query_key_value(self.attention_norm(state)).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(*mixed, visible).transpose(1, 2).flatten(2)
        state = state + dropout(self.merge(attended), self.rate * self.training)
        return state + dropout(self.mlp(self.mlp_norm(state)), self.rate * self.training)


class SASRec(nn.Module):
    def __init__(self, items, settings):
        super().__init__()
        width, self.rate = settings.width, settings.dropout
        self.items = nn.Parameter(torch.randn(items, width) * 0.02)
        self.positions = nn.Parameter(torch.randn(CONTEXT, width) * 0.02)
        self.blocks = nn.ModuleList(Block(width, self.rate) for _ in range(settings.layers))
        self.first_norm, self.last_norm = nn.LayerNorm(width), nn.LayerNorm(width)

    def forward(self, items, positions):
        """The state at every slot of packed rows."""
        ages = torch.arange(CONTEXT)[:, None] - torch.arange(CONTEXT)
        visible = ((ages >= 0) & (ages <= positions[:, :, None]))[:, None]
        state = functional.embedding(items, self.items) + functional.embedding(positions, self.positions)
        state = dropout(self.first_norm(state), self.rate * self.training)
        for block in self.blocks:
            state = block(state, visible)
        return self.last_norm(state).flatten(0, 1)

    def backward(self, states, targets):
        """The gradient of the cross-entropy, written out so that no (targets, items) matrix is kept."""
        with torch.no_grad():
            self.items.grad, slopes = torch.zeros_like(self.items), []
            scores = torch.empty(TARGETS_AT_ONCE, len(self.items))
            for part, wanted in zip(states.split(TARGETS_AT_ONCE), targets.split(TARGETS_AT_ONCE), strict=True):
                errors = scores[: len(part)]
                np.matmul(part.detach().numpy(), self.items.detach().numpy().T, out=errors.numpy())  # twice MKL's speed
                torch.softmax(errors, 1, out=errors)
                errors[torch.arange(len(part)), wanted] -= 1
                self.items.grad.addmm_(errors.T, part, alpha=1 / len(targets))
                slopes.append(errors @ self.items / len(targets))
        states.backward(torch.cat(slopes))

    @torch.no_grad()
    def rank(self, cases, filter_seen):
        """(cases, PLACES) items, best first."""
        ranked = []
        for start in range(0, len(cases), 512):
            whole = cases[start : start + 512]
            latest = whole.latest()
            firsts, (owner, positions, items) = pack(latest.lengths), latest.flat()
            rows = (torch.from_numpy(in_rows(firsts[owner] + positions, values)) for values in (items, positions))
            scores = self(*rows)[firsts + latest.lengths - 1] @ self.items.T
            if filter_seen:
                owner, _, items = whole.flat()
                scores[owner, items] = -torch.inf
            ranked.append(scores.topk(PLACES).indices.numpy())
        return np.concatenate(ranked)


def train(windows, items, settings, seed):
    """AdamW, at a rate that warms up and then falls linearly to nothing."""
    torch.manual_seed(seed)
    torch.set_flush_denormal(True)  # the softmax gives many, and they are slow
    model, data, rng = SASRec(items, settings), PackedWindows(windows), np.random.default_rng(seed)
    batches = -(-len(data) // ROWS_PER_BATCH)
    steps = settings.epochs * batches
    optimizer = torch.optim.AdamW(
        model.parameters(), settings.lr, (0.9, 0.98), weight_decay=settings.weight_decay, fused=True
    )
    rate = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(20 * (step + 1) / steps, 1 - step / steps))
    for _ in range(settings.epochs):
        for rows in np.array_split(rng.permutation(len(data)), batches):
            batch = data.batch(rows, rng)
            targets = batch["targets"].flatten()
            optimizer.zero_grad()
            model.backward(model(batch["items"], batch["positions"])[targets >= 0], targets[targets >= 0])
            optimizer.step()
            rate.step()
    torch.set_flush_denormal(False)
    return model.eval()
