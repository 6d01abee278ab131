"""The planner: a diffusion model of the coming states, and the inverse dynamics that turn a plan into a bid.

A window is (windows, history + horizon, 16) scaled states. Its first `history` are known, and the last of those is the
current one. The U-Net works on each state's difference from the current one, so it need not learn to copy. Each
difference is in units of its own spread, or the plans for one state would all be alike.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from sidmill.recipes.diffusion_planner.critic import Critic
from sidmill.recipes.diffusion_planner.diffusion import UNet, cosine_schedule, mlp, noised, sample
from sidmill.recipes.diffusion_planner.episodes import BIDS, STATE, TRAFFIC, Episodes
from sidmill.recipes.diffusion_planner.params import ModelParams, PlanParams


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
MAX_FITTED = 20_000  # windows from which the spread of the differences is taken
WINDOWS_PER_DAY = 4  # a batch has one whole episode for the critic to this many windows


class Planner(nn.Module):
    schedule: Tensor
    loss_weights: Tensor
    largest_action: Tensor
    change_scale: Tensor

    def __init__(self, model: ModelParams, plan: PlanParams) -> None:
        super().__init__()
        self.model, self.sampling, self.history, self.horizon = model, plan, model.history, model.horizon
        self.state_scale, self.campaign_scale, self.action_scale = Scale(len(STATE)), Scale(2), Scale(1)
        self.register_buffer("largest_action", torch.zeros(()))
        self.register_buffer("change_scale", torch.ones(model.history + model.horizon, len(STATE)))
        self.register_buffer("schedule", cosine_schedule(model.noise_steps), persistent=False)
        self.register_buffer("loss_weights", loss_weights(model.horizon), persistent=False)
        self.context_size = model.history * len(STATE) + 2
        self.condition = mlp(self.context_size + 4, 4 * model.width, 2 * model.width)
        self.constraint = nn.Parameter(torch.zeros(2 * model.width))
        widths = [model.width * multiple for multiple in model.levels]
        self.unet = UNet(model.history + model.horizon, len(STATE), widths, model.blocks, 2 * model.width)
        self.inverse = mlp(2 * len(STATE), 4 * model.width, 1)
        self.critic = Critic()

    def fit_scales(self, log: Episodes) -> None:
        self.state_scale.fit(log.states[torch.arange(log.states.shape[1]) < log.length[:, None]])
        self.campaign_scale.fit(torch.stack([log.budget, log.target_cpa], 1))
        self.action_scale.fit(log.actions[log.live][:, None])
        self.largest_action.copy_(log.actions[log.live].max())
        self.critic.fit_scales(log)
        bids = log.live.nonzero()
        episode, step = bids[:: 1 + len(bids) // MAX_FITTED].T
        window = self.state_scale(log.around(episode, step, self.history, self.horizon))
        changes = window - window[:, self.history - 1, None]
        self.change_scale.copy_(changes.square().mean(0).sqrt().clamp_min(0.02))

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

    def noise(self, sequence: Tensor, step: Tensor, context: Tensor, wanted: Tensor) -> Tensor:
        """The noise in `sequence` after the noise step `step`.

        `wanted` is (windows, 2): the return, and 1 to keep the target CPA or 0 to exceed it. NaN leaves either open.
        """
        signal, (returns, keeps) = self.schedule[step], wanted.T
        given = [signal.sqrt(), (1 - signal).sqrt(), (4 * returns - 2).nan_to_num(), returns.isnan().float()]
        condition, signal = self.condition(torch.column_stack([context, *given])), signal[:, None, None]
        condition = condition + (2 * keeps[:, None] - 1).nan_to_num() * self.constraint
        # Where there is little signal the answer is nearly the input, so a skip connection bypasses the U-Net.
        known, future = sequence.split([self.history, self.horizon], 1)
        output = self.unet(torch.cat([known, signal.sqrt() * future], 1), condition)
        return noised(output.float(), sequence, signal)

    def noise_loss(self, window: Tensor, campaign: Tensor, wanted: Tensor) -> Tensor:
        """The known states stay clean, as they are in sampling, and take no part in the loss."""
        count, device = len(window), window.device
        changes = (window - window[:, self.history - 1, None]) / self.change_scale
        known, future = changes.split([self.history, self.horizon], 1)
        noise, step = torch.randn_like(future), torch.randint(len(self.schedule), (count,), device=device)
        signal = self.schedule[step, None, None]
        dropped = torch.rand(count, 2, device=device) < self.model.return_dropout
        wanted = wanted.masked_fill(dropped | dropped[:, :1], torch.nan)  # with the return goes the constraint
        sequence = torch.cat([known, noised(future, noise, signal)], 1)
        errors = (self.noise(sequence, step, self.context(window, campaign), wanted)[:, self.history :] - noise) ** 2
        # The noisiest steps decide a plan, but their unweighted error is near 0 for any network.
        return (errors * self.loss_weights / signal if self.model.weighted_loss else errors).mean()

    def action(self, window: Tensor) -> Tensor:
        """Inverse dynamics: the scaled action that leads from the current state to the next."""
        return self.inverse(window[:, self.history - 1 : self.history + 1].flatten(1))[:, 0].float()

    def multiplier(self, action: Tensor) -> Tensor:
        """A scaled action in the log's units, and no higher than any in the log."""
        return self.action_scale.undo(action).clamp_min(0).minimum(self.largest_action)

    def forward(self, states: Tensor, budget: Tensor, target_cpa: Tensor, returns: Tensor) -> tuple[Tensor, Tensor]:
        """From the states so far: the next multiplier, and the next `horizon` states of the plan that it comes from.

        Every other candidate is asked to keep the target CPA. The rest may exceed it, which can be worth the penalty.
        """
        count = self.sampling.candidates
        # The draw depends on the time of day alone, so a bid does not depend on the call or on the rest of the batch.
        generator = torch.Generator().manual_seed(states.shape[1])
        noise = torch.randn(count, *self.change_scale.shape, generator=generator)
        noise[count - count // 2 :] = -noise[: count // 2]  # so that the bids fall on both sides of the likeliest
        keeps = returns.new_tensor([1, torch.nan]).repeat(count)[:count]
        wanted = torch.stack(torch.broadcast_tensors(returns[:, None], keeps), 2)
        seen, campaign = self.seen(states, budget, target_cpa)
        multipliers, plans = self._propose(seen, campaign, wanted, self.sampling.temperature * noise.to(states.device))
        best = self.critic(states, seen[:, -1], budget, target_cpa, multipliers).argmax(1)
        rows = torch.arange(len(best), device=best.device)
        return multipliers[rows, best], self.state_scale.undo(plans[rows, best, self.history :])

    def imitate(self, states: Tensor, budget: Tensor, target_cpa: Tensor, wanted: Tensor) -> Tensor:
        """The multiplier of the one plan that starts from no noise: the usual bid of days that ended as `wanted`."""
        start = torch.zeros_like(self.change_scale)[None]
        return self._propose(*self.seen(states, budget, target_cpa), wanted[:, None], start)[0][:, 0]

    def _propose(self, seen: Tensor, campaign: Tensor, wanted: Tensor, start: Tensor) -> tuple[Tensor, Tensor]:
        """Multipliers (episodes, candidates) and their plans. `start` has each candidate's noise."""
        episode, candidate = torch.cartesian_prod(*map(torch.arange, wanted.shape[:2])).T
        parts = zip(episode.split(PLANS_AT_ONCE), candidate.split(PLANS_AT_ONCE), strict=True)
        plans = torch.cat([self._plan(start[k], seen[i], campaign[i], wanted[i, k]) for i, k in parts])
        return self.multiplier(self.action(plans)).view(len(seen), -1), plans.unflatten(0, (len(seen), -1))

    def _plan(self, start: Tensor, seen: Tensor, campaign: Tensor, wanted: Tensor) -> Tensor:
        count, now = len(seen), seen[:, -1:]
        context = self.context(seen, campaign).repeat(2, 1)
        wanted = functional.pad(wanted, (0, 0, 0, count), value=torch.nan)  # both sides of the guidance in one batch

        def denoiser(sequence: Tensor, step: int) -> tuple[Tensor, Tensor]:
            steps = torch.full((2 * count,), step, device=sequence.device)
            both = self.noise(sequence.repeat(2, 1, 1), steps, context, wanted)
            return both[:count], both[count:]

        known = (seen - now) / self.change_scale[: self.history]
        changes = sample(denoiser, known, start, self.schedule, self.sampling.passes, self.sampling.guidance)
        return now + changes * self.change_scale


def loss_weights(horizon: int) -> Tensor:
    """Weights with a mean of 1. The next state has half, and bids have half of each state, as those set the action."""
    weights = torch.ones(horizon, len(STATE))
    weights[0] *= max(1, horizon - 1)
    weights[:, BIDS] *= len(STATE) / len(BIDS) - 1
    return weights / weights.mean()


class Windows:
    """The training data: a window for each logged bid, and for the critic the whole episodes of some of those."""

    def __init__(self, log: Episodes, wanted: Tensor, planner: Planner) -> None:
        device = planner.schedule.device
        given = (each.to(device) for each in (log.states, log.budget, log.target_cpa))
        states, self.campaign = (each.cpu() for each in planner.scaled(*given))
        self.scaled = replace(log, states=states, actions=planner.action_scale(log.actions.to(device)).cpu())
        self.wanted, self.bids, self.sizes = wanted, log.live.nonzero(), (planner.history, planner.horizon)
        costs, paid = log.costs()
        self.days = {"scaled": states, "traffic": log.states[..., TRAFFIC], "costs": costs, "paid": paid}
        self.days |= {"actions": log.actions, "rewards": log.rewards}

    def __len__(self) -> int:
        return len(self.bids)

    def batch(self, indices: np.ndarray, rng: np.random.Generator) -> dict[str, Any]:
        episode, step = self.bids[indices].T
        whole = episode[::WINDOWS_PER_DAY]
        day = {name: tensor[whole] for name, tensor in self.days.items()}
        return {
            "window": self.scaled.around(episode, step, *self.sizes),
            "campaign": self.campaign[episode],
            "wanted": self.wanted[episode],
            "action": self.scaled.actions[episode, step],
            "day": day | {"held": self.days["actions"][whole, step[::WINDOWS_PER_DAY]]},
        }
