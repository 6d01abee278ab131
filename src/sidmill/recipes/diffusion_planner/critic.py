"""The critic that chooses among plans: how would the day end if a plan's first bid were kept up?

It learns from the log alone, in two stages. `step` learns what a multiplier cost and won in one step. Summed over the
later steps of a logged day, that tells what any fixed multiplier would have cost and won, which `rest` learns to
foresee. Both see the market alone. A bidder's own figures would mislead them, as a pacer bids high in a dear market.
"""

import torch
from torch import Tensor, nn

from sidmill.recipes.diffusion_planner.diffusion import mlp
from sidmill.recipes.diffusion_planner.episodes import BUDGET_LEFT, MARKET, TRAFFIC, Episodes, conversions_so_far, score
from sidmill.recipes.diffusion_planner.params import STEPS

WIDTH = 64
TINY = 1e-12
UNTRUSTED = 0.01  # the share of the logged multipliers at either end at which the networks are not asked
EXPLORED = 0.2  # the spread of the log multipliers that `rest` learns about, around the logged ones


def _clock() -> Tensor:
    """(48, 6) features of the time of day. The first step is marked, as it has seen no price."""
    time = torch.arange(STEPS) / STEPS
    turns = 2 * torch.pi * time[:, None] * torch.tensor([1, 2])
    return torch.column_stack([4 * time - 2, time == 0, turns.sin(), turns.cos()])


class Critic(nn.Module):
    """Each network gives the logarithm of a cost, and that of the sum of the winning bids over the cost."""

    clock: Tensor
    usual: Tensor
    trusted: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("clock", _clock(), persistent=False)
        self.register_buffer("usual", torch.ones(4))
        self.register_buffer("trusted", torch.ones(2))
        self.step, self.rest = (mlp(len(MARKET) + self.clock.shape[1] + 1, WIDTH, 2) for _ in range(2))

    def fit_scales(self, log: Episodes) -> None:
        """A step's usual cost and traffic, the middle and spread of the log multiplier, and its trusted range."""
        bids, cost = log.actions[log.live], log.cost.sum() / log.live.sum()
        bids = bids[bids > 0].log() if bids.any() else bids
        spread = (bids - bids.median()).abs().median().clamp_min(0.1)
        traffic = log.states[..., TRAFFIC][log.live].mean()
        self.usual.copy_(torch.stack([cost.clamp_min(TINY), traffic.clamp_min(TINY), bids.median(), 1.5 * spread]))
        ordered, beyond = bids.sort().values.exp(), int(UNTRUSTED * len(bids))
        self.trusted.copy_(ordered[[beyond, -1 - beyond]])

    def _ask(self, network: nn.Module, scaled: Tensor, step: Tensor | int, multiplier: Tensor) -> Tensor:
        bid = ((multiplier.clamp_min(TINY).log() - self.usual[2]) / self.usual[3]).clamp(-8, 8)
        parts = (scaled[..., MARKET], self.clock[step], bid[..., None])
        return network(torch.cat([each.expand(*bid.shape, -1) for each in parts], -1)).float().clamp(-20, 20)

    def losses(self, day: dict[str, Tensor]) -> dict[str, Tensor]:
        """`day` has whole episodes, as `Windows` gives them."""
        steps = torch.arange(STEPS, device=self.usual.device)
        traffic = (day["traffic"] / self.usual[1]).clamp_min(TINY).log()
        rate, surplus = self._ask(self.step, day["scaled"], steps, day["actions"]).unbind(-1)
        cost, bids = day["costs"] / self.usual[0], day["rewards"] * day["actions"] / self.usual[0]
        errors = _deviance(rate + traffic, cost) + _deviance(surplus + cost.clamp_min(1e-4).log(), bids)
        step_loss = (errors * day["paid"]).sum() / day["paid"].sum().clamp_min(1)

        with torch.no_grad():
            held = (day["held"] * (EXPLORED * torch.randn_like(day["held"])).exp())[:, None].expand(-1, STEPS)
            rate, surplus = self._ask(self.step, day["scaled"], steps, held).unbind(-1)
            later = torch.stack([rate + traffic, rate + traffic + surplus]).exp().flip(2).cumsum(2).flip(2)
            cost, bids = (later / (STEPS - steps)).clamp_min(TINY).log()
        foreseen = self._ask(self.rest, day["scaled"], steps, held)
        wanted = torch.stack([cost, bids - cost], -1)
        return {"critic_step": step_loss, "critic_rest": nn.functional.smooth_l1_loss(foreseen, wanted, beta=0.1)}

    def forward(
        self, states: Tensor, scaled: Tensor, budget: Tensor, target_cpa: Tensor, multipliers: Tensor
    ) -> Tensor:
        """The day's score for each of `multipliers` (episodes, candidates). `scaled` is the current state."""
        step, budget = states.shape[1] - 1, budget[:, None]
        known = multipliers.clamp(*self.trusted)
        rate, surplus = self._ask(self.rest, scaled[:, None], step, known).unbind(-1)
        cost = self.usual[0] * (STEPS - step) * rate.exp()
        # Beyond the trusted range a network may promise more for a lower bid. There, take prices to be evenly spread.
        beyond = multipliers / known
        won, cost = cost * surplus.exp() / known * beyond, cost * beyond**2
        left = budget * states[:, -1:, BUDGET_LEFT].clamp_min(0)
        won = conversions_so_far(states)[:, -1:] + won * (left / cost.clamp_min(TINY)).clamp_max(1)
        return score(won, budget - left + cost.minimum(left), target_cpa[:, None])


def _deviance(log_mean: Tensor, found: Tensor) -> Tensor:
    """Poisson's, which is least at the mean of any distribution, and allows zeros."""
    return log_mean.exp() - found * (log_mean + 1) + torch.xlogy(found, found)
