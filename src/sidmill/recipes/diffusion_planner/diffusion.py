"""Denoising diffusion of sequences (windows, steps, channels): the schedule, guided sampling and a temporal U-Net."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

# Noisy sequences (windows, steps, features) and their noise step → the noise in them, with and without the return.
Denoiser = Callable[[Tensor, int], tuple[Tensor, Tensor]]


def cosine_schedule(steps: int) -> Tensor:
    """The share of the variance that is still signal after each noise step, ᾱ (Nichol and Dhariwal, 2021)."""
    curve = torch.cos((torch.linspace(0, 1, steps + 1, dtype=torch.float64) + 0.008) / 1.008 * math.pi / 2) ** 2
    return (curve[1:] / curve[:-1]).clamp_min(0.001).cumprod(0).float()


def noised(clean: Tensor, noise: Tensor, signal: Tensor) -> Tensor:
    return signal.sqrt() * clean + (1 - signal).sqrt() * noise


def sample(denoiser: Denoiser, known: Tensor, start: Tensor, schedule: Tensor, passes: int, guidance: float) -> Tensor:
    """Turn the noise `start` into sequences that begin with `known`, by evenly spaced, deterministic DDIM steps."""

    def clamped(sequence: Tensor) -> Tensor:
        return torch.cat([known, sequence[:, known.shape[1] :]], 1)

    visited = [part * len(schedule) // passes - 1 for part in range(passes, 0, -1)]
    signals = [*schedule[visited], schedule.new_ones(())]
    sequence = clamped(start)
    for step, signal, following in zip(visited, signals, signals[1:], strict=False):
        conditional, unconditional = denoiser(sequence, step)
        noise = unconditional + guidance * (conditional - unconditional)
        clean = (sequence - (1 - signal).sqrt() * noise) / signal.sqrt()
        sequence = clamped(noised(clean, noise, following))
    return sequence


def mlp(inputs: int, width: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(inputs, width), nn.SiLU(), nn.Linear(width, width), nn.SiLU(), nn.Linear(width, outputs)
    )


class Convolution(nn.Linear):
    """Over three steps. As one matrix product it is faster than `Conv1d` on sequences this short."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(3 * inputs, outputs)

    def forward(self, sequence: Tensor) -> Tensor:
        padded = functional.pad(sequence, (0, 0, 1, 1))
        return super().forward(torch.cat([padded[:, :-2], sequence, padded[:, 2:]], 2))


class Block(nn.Module):
    """It has no normalisation, which would make a plan depend on how much noise it starts from."""

    def __init__(self, width: int, condition: int) -> None:
        super().__init__()
        self.first, self.second = Convolution(width, width), Convolution(width, width)
        self.shift = nn.Linear(condition, width)

    def forward(self, hidden: Tensor, condition: Tensor) -> Tensor:
        return hidden + self.second(functional.silu(self.first(hidden) + self.shift(condition)[:, None]))


class Stage(nn.ModuleList):
    def __init__(self, width: int, condition: int, blocks: int) -> None:
        super().__init__(Block(width, condition) for _ in range(blocks))

    def forward(self, hidden: Tensor, condition: Tensor) -> Tensor:
        for block in self:
            hidden = block(hidden, condition)
        return hidden


class UNet(nn.Module):
    """Each level down joins pairs of steps, and each level up splits them again."""

    def __init__(self, steps: int, features: int, widths: Sequence[int], blocks: int, condition: int) -> None:
        super().__init__()
        pairs = list(pairwise(widths))
        self.enter = Convolution(features, widths[0])
        self.place = nn.Linear(condition, steps * widths[0])  # a position embedding that depends on the condition
        self.down = nn.ModuleList(Stage(fine, condition, blocks) for fine, _ in pairs)
        self.join = nn.ModuleList(nn.Linear(2 * fine, coarse) for fine, coarse in pairs)
        self.middle = Stage(widths[-1], condition, blocks)
        self.split = nn.ModuleList(nn.Linear(coarse, 2 * fine) for fine, coarse in reversed(pairs))
        self.up = nn.ModuleList(Stage(fine, condition, blocks) for fine, _ in reversed(pairs))
        self.leave = nn.Linear(widths[0], features)

    def forward(self, sequence: Tensor, condition: Tensor) -> Tensor:
        count, steps, _ = sequence.shape
        hidden, skips = self.enter(sequence) + self.place(condition).view(count, steps, -1), []
        for stage, join in zip(self.down, self.join, strict=True):
            skips.append(stage(hidden, condition))
            hidden = join(skips[-1].reshape(count, hidden.shape[1] // 2, -1))
        hidden = self.middle(hidden, condition)
        for split, stage, skip in zip(self.split, self.up, reversed(skips), strict=True):
            hidden = stage(split(hidden).view_as(skip) + skip, condition)
        return self.leave(hidden)
