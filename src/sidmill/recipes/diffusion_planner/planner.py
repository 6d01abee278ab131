"""The planner: a diffusion model of the coming states, and the inverse dynamics that turn a plan into a bid.

A window is (windows, history + horizon, 16) scaled states. Its first `history` are known, and the last of those is the
current one. The U-Net works on each state's difference from the current one, so it need not learn to copy.
Sequences are (windows, steps, channels) throughout.
"""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from sidmill.recipes.diffusion_planner.episodes import BIDS, STATE, Episodes
from sidmill.recipes.diffusion_planner.params import ModelParams, PlanParams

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


class Scale(nn.Module):
    """Standardises each column after asinh, which compresses long tails as a logarithm does and allows zeros."""

    unit: Tensor
    centre: Tensor
    spread: Tensor

    def __init__(self, columns: int) -> None:
        super().__init__()
        for name in ("unit", "centre", "spread"):
            self.register_buffer(name, torch.ones(columns))

    def fit(self, rows: Tensor) -> None:
        size = rows.abs().mean(0)
        self.unit.copy_(size.where(size > 0, 1))
        compressed = torch.asinh(rows / self.unit)
        self.centre.copy_(compressed.mean(0))
        self.spread.copy_(compressed.std(0, correction=0).clamp_min(0.05))  # a column may be constant

    def forward(self, values: Tensor) -> Tensor:
        return (torch.asinh(values / self.unit) - self.centre) / self.spread

    def undo(self, scaled: Tensor) -> Tensor:
        return torch.sinh((scaled * self.spread + self.centre).clamp(-20, 20)) * self.unit


PLANS_AT_ONCE = 128


class Planner(nn.Module):
    schedule: Tensor
    loss_weights: Tensor
    largest_action: Tensor

    def __init__(self, model: ModelParams, plan: PlanParams) -> None:
        super().__init__()
        self.model, self.sampling, self.history, self.horizon = model, plan, model.history, model.horizon
        self.state_scale, self.campaign_scale, self.action_scale = Scale(len(STATE)), Scale(2), Scale(1)
        self.register_buffer("largest_action", torch.zeros(()))
        self.register_buffer("schedule", cosine_schedule(model.noise_steps), persistent=False)
        self.register_buffer("loss_weights", loss_weights(model.horizon), persistent=False)
        self.context_size = model.history * len(STATE) + 2
        self.condition = mlp(self.context_size + 4, 4 * model.width, 2 * model.width)
        widths = [model.width * multiple for multiple in model.levels]
        self.unet = UNet(model.history + model.horizon, len(STATE), widths, model.blocks, 2 * model.width)
        self.inverse = mlp(2 * len(STATE), 4 * model.width, 1)

    def fit_scales(self, log: Episodes) -> None:
        self.state_scale.fit(log.states[torch.arange(log.states.shape[1]) < log.length[:, None]])
        self.campaign_scale.fit(torch.stack([log.budget, log.target_cpa], 1))
        self.action_scale.fit(log.actions[log.live][:, None])
        self.largest_action.copy_(log.actions[log.live].max())

    def scaled(self, states: Tensor, budget: Tensor, target_cpa: Tensor) -> tuple[Tensor, Tensor]:
        """The states, and the campaign."""
        return self.state_scale(states), self.campaign_scale(torch.stack([budget, target_cpa], 1))

    def seen(self, states: Tensor, budget: Tensor, target_cpa: Tensor) -> tuple[Tensor, Tensor]:
        """As `scaled`, for the last `history` states. Early in the day, the first is repeated."""
        count = states.shape[1]
        return self.scaled(states[:, torch.arange(count - self.history, count).clamp_min(0)], budget, target_cpa)

    def context(self, window: Tensor, campaign: Tensor) -> Tensor:
        """All that is known when a bid is due."""
        return torch.cat([window[:, : self.history].flatten(1), campaign], 1)

    def noise(self, sequence: Tensor, step: Tensor, context: Tensor, returns: Tensor) -> Tensor:
        """The noise in `sequence` after the noise step `step`. A return of NaN is a dropped one."""
        signal = self.schedule[step]
        given = [signal.sqrt(), (1 - signal).sqrt(), (4 * returns - 2).nan_to_num(), returns.isnan().float()]
        condition, signal = self.condition(torch.column_stack([context, *given])), signal[:, None, None]
        # Where there is little signal the answer is nearly the input, so a skip connection bypasses the U-Net.
        known, future = sequence.split([self.history, self.horizon], 1)
        output = self.unet(torch.cat([known, signal.sqrt() * future], 1), condition)
        return noised(output.float(), sequence, signal)

    def noise_loss(self, window: Tensor, campaign: Tensor, returns: Tensor) -> Tensor:
        """The known states stay clean, as they are in sampling, and take no part in the loss."""
        count, device = len(window), window.device
        known, future = (window - window[:, self.history - 1, None]).split([self.history, self.horizon], 1)
        noise, step = torch.randn_like(future), torch.randint(len(self.schedule), (count,), device=device)
        signal = self.schedule[step, None, None]
        returns = returns.masked_fill(torch.rand(count, device=device) < self.model.return_dropout, torch.nan)
        sequence = torch.cat([known, noised(future, noise, signal)], 1)
        errors = (self.noise(sequence, step, self.context(window, campaign), returns)[:, self.history :] - noise) ** 2
        # The noisiest steps decide a plan, but their unweighted error is near 0 for any network.
        return (errors * self.loss_weights / signal if self.model.weighted_loss else errors).mean()

    def action(self, window: Tensor) -> Tensor:
        """Inverse dynamics: the scaled action that leads from the current state to the next."""
        return self.inverse(window[:, self.history - 1 : self.history + 1].flatten(1))[:, 0].float()

    def multiplier(self, action: Tensor) -> Tensor:
        """A scaled action in the log's units, and no higher than any in the log."""
        return self.action_scale.undo(action).clamp_min(0).minimum(self.largest_action)

    def forward(self, states: Tensor, budget: Tensor, target_cpa: Tensor, returns: Tensor) -> tuple[Tensor, Tensor]:
        """From the states so far: the next multiplier, and the next `horizon` states as planned."""
        # The draw depends on the time of day alone, so a bid does not depend on the call or on the rest of the batch.
        generator = torch.Generator().manual_seed(states.shape[1])
        noise = torch.randn(self.history + self.horizon, len(STATE), generator=generator).to(states.device)
        parts = zip(*(x.split(PLANS_AT_ONCE) for x in (*self.seen(states, budget, target_cpa), returns)), strict=True)
        plans = torch.cat([self._plan(self.sampling.temperature * noise, *part) for part in parts])
        return self.multiplier(self.action(plans)), self.state_scale.undo(plans[:, self.history :])

    def _plan(self, start: Tensor, seen: Tensor, campaign: Tensor, returns: Tensor) -> Tensor:
        count, now = len(seen), seen[:, -1:]
        context = self.context(seen, campaign).repeat(2, 1)
        returns = functional.pad(returns, (0, count), value=torch.nan)  # both sides of the guidance in one batch

        def denoiser(sequence: Tensor, step: int) -> tuple[Tensor, Tensor]:
            steps = torch.full((2 * count,), step, device=sequence.device)
            both = self.noise(sequence.repeat(2, 1, 1), steps, context, returns)
            return both[:count], both[count:]

        start = start.expand(count, -1, -1)
        return now + sample(denoiser, seen - now, start, self.schedule, self.sampling.passes, self.sampling.guidance)


def loss_weights(horizon: int) -> Tensor:
    """Weights with a mean of 1. The next state has half, and bids have half of each state, as those set the action."""
    weights = torch.ones(horizon, len(STATE))
    weights[0] *= max(1, horizon - 1)
    weights[:, BIDS] *= len(STATE) / len(BIDS) - 1
    return weights / weights.mean()


class Windows:
    """The training data, one window for each logged bid. Past either end of an episode, the end state is repeated."""

    def __init__(self, log: Episodes, returns: Tensor, planner: Planner) -> None:
        device = planner.schedule.device
        given = (each.to(device) for each in (log.states, log.budget, log.target_cpa))
        self.states, self.campaign = (each.cpu() for each in planner.scaled(*given))
        self.actions = planner.action_scale(log.actions.to(device)).cpu()
        self.returns, self.last = returns, log.length - 1
        self.bids = log.live.nonzero()
        self.offsets = torch.arange(1 - planner.history, 1 + planner.horizon)

    def __len__(self) -> int:
        return len(self.bids)

    def batch(self, indices: np.ndarray, rng: np.random.Generator) -> dict[str, Tensor]:
        episode, step = self.bids[indices].T
        steps = (step[:, None] + self.offsets).clamp_min(0).minimum(self.last[episode, None])
        return {
            "window": self.states[episode[:, None], steps],
            "campaign": self.campaign[episode],
            "return": self.returns[episode],
            "action": self.actions[episode, step],
        }
