"""Days of second-price auctions, played in closed loop and many at once, and a simulated market that gives such days.

An impression has a value, its chance of converting, and a price, the least bid that wins it. A bid is the step's
multiplier times the value. The other bidders are in the prices, and do not react.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor
from torch.special import ndtr

from sidmill.recipes.diffusion_planner.episodes import STATE, Batch, Episodes, Policy, score
from sidmill.recipes.diffusion_planner.params import STEPS


@dataclass(frozen=True)
class Days(Batch, ABC):
    """All that a bidder cannot change. Every policy that plays a day meets the same market and random draws."""

    usual_traffic: ClassVar[Tensor]  # each step's share of an average day

    budget: Tensor
    target_cpa: Tensor
    usual_multiplier: Tensor  # where the policies that learn nothing start from

    @abstractmethod
    def offer(self, step: int) -> tuple[Tensor, Tensor, Tensor]:
        """Each day's number of impressions in this step, and their mean value and price."""

    @abstractmethod
    def buy(self, step: int, multiplier: Tensor, left: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The win rate, the cost, the value won, and whether the budget lasted. All six are (days, bidders)."""

    def converted(self, value: Tensor) -> Tensor:
        """The conversions so far, for the summed value won so far."""
        return value


class Accounts:
    """What some bidders, each alone in the market, have spent and won on each day. Tensors are (days, bidders)."""

    def __init__(self, days: Days, bidders: int) -> None:
        self.days, self.left = days, days.budget[:, None].expand(-1, bidders)
        self.value = self.conversions = torch.zeros_like(self.left)
        self.live = torch.ones_like(self.left, dtype=torch.bool)
        self.multipliers: list[Tensor] = []

    @property
    def cost(self) -> Tensor:
        return self.days.budget[:, None] - self.left

    def bid(self, multiplier: Tensor) -> tuple[Tensor, Tensor]:
        """Play the next step. Returns its win rate and the value won."""
        multiplier = multiplier.clamp_min(0) * self.live
        wins, cost, value, lasted = self.days.buy(len(self.multipliers), multiplier, self.left)
        self.multipliers.append(multiplier)
        self.left, self.live, self.value = (self.left - cost).clamp_min(0), self.live & lasted, self.value + value
        self.conversions = self.days.converted(self.value)
        return wins, value

    def scores(self) -> Tensor:
        return score(self.conversions, self.cost, self.days.target_cpa[:, None])


def play(days: Days, policy: Policy) -> Episodes:
    """Closed loop: the policy sees the states so far, and bids until the day or the budget ends."""
    count, accounts = len(days), Accounts(days, 1)
    states, live = torch.zeros(count, STEPS, len(STATE)), torch.zeros(count, STEPS, dtype=torch.bool)
    traffic, rewards = torch.zeros(2, count, STEPS)
    past = torch.zeros(STEPS, 5, count)  # each step's mean bid, price, value, conversion rate and win rate
    for step in range(STEPS):
        traffic[:, step], value, price = days.offer(step)
        since, left, before = max(0, step - 3), accounts.left[:, 0] / days.budget, accounts.conversions
        mean, recent = past[:step].sum(0) / max(1, step), past[since:step].sum(0) / max(1, step - since)
        now = [torch.full((count,), 1 - step / STEPS), left, mean[0], recent[0], *mean[1:], *recent[1:]]
        now += [value, traffic[:, step], traffic[:, since:step].sum(1), traffic[:, :step].sum(1)]
        states[:, step], live[:, step] = torch.stack(now, 1), accounts.live[:, 0]

        wins, won = accounts.bid(policy(states[:, : step + 1], days.budget, days.target_cpa)[:, None])
        rewards[:, step], rate = won[:, 0], (accounts.conversions - before)[:, 0] / traffic[:, step]
        past[step] = torch.stack([accounts.multipliers[step][:, 0] * value, price, value, rate, wins[:, 0]])
    totals = (each[:, 0] for each in (accounts.cost, accounts.conversions, accounts.value))
    actions, length = torch.cat(accounts.multipliers, 1), torch.full((count,), STEPS)
    return Episodes(states, actions, rewards, live, length, days.budget, days.target_cpa, *totals)


# The simulated market, which is like AuctionNet's.

VALUE_SPREAD, PRICE_SPREAD, CORRELATION = 0.5, 0.3, 0.45  # of the logarithms, among a step's impressions
CATEGORIES = 6
MAX_CONVERSIONS = 2048  # the largest budget buys about half as many on the cheapest days

_HOURS = (torch.arange(STEPS) + 0.5) * 24 / STEPS
_DAILY_CURVE = 0.1 + sum(
    size * torch.exp(-(((_HOURS - hour) / 3) ** 2)) for hour, size in ((-2, 0.6), (10, 1), (20, 0.8))
)


@dataclass(frozen=True)
class SimulatedDays(Days):
    """Within a step, value and price are jointly log-normal.

    A step has thousands of impressions, so its wins and cost are taken at their expectations, which have a closed form.
    Conversions are drawn.
    """

    usual_traffic = _DAILY_CURVE / torch.as_tensor(_DAILY_CURVE).sum()

    traffic: Tensor  # (days, 48), as are the mean value and price of an impression
    value: Tensor
    price: Tensor
    arrivals: Tensor  # a Poisson process: the summed value won at which each conversion comes

    def offer(self, step: int) -> tuple[Tensor, Tensor, Tensor]:
        return self.traffic[:, step], self.value[:, step], self.price[:, step]

    def buy(self, step: int, multiplier: Tensor, left: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        traffic, value, price = (each[:, None] for each in self.offer(step))
        wins, cost, won = auction(multiplier, value, price)
        reached = (left / (traffic * cost).clamp_min(1e-9)).clamp_max(1)  # the share of the step that the budget lasts
        return reached * wins, left.minimum(traffic * cost), reached * traffic * won, traffic * cost < left

    def converted(self, value: Tensor) -> Tensor:
        return torch.searchsorted(self.arrivals, value.contiguous()).float()


def draw_days(count: int) -> SimulatedDays:
    def varied(level: float, drifting: float, sudden: float) -> Tensor:
        return torch.exp(level * torch.randn(count, 1) + drifting * drift(count) + sudden * torch.randn(count, STEPS))

    turn = 2 * math.pi * _HOURS / 24
    best_time = 2 * math.pi * torch.randint(CATEGORIES, (count, 1)) / CATEGORIES  # when a category's users convert
    budget, target_cpa = 750 * (5000 / 750) ** torch.rand(count), 6 + 6 * torch.rand(count)
    return SimulatedDays(
        budget,
        target_cpa,
        usual_multiplier=target_cpa,
        traffic=(500_000 * SimulatedDays.usual_traffic * varied(0.15, 0.15, 0.15)).round(),
        value=0.0045 * torch.exp(0.45 * torch.cos(turn - best_time)) * varied(0.15, 0.1, 0.01),
        price=0.1 * torch.exp(0.25 * torch.sin(turn + 0.5)) * varied(0.1, 0.08, 0.04),
        arrivals=torch.empty(count, MAX_CONVERSIONS).exponential_().cumsum(1),
    )


def drift(count: int, memory: float = 0.9) -> Tensor:
    """(count, 48) of autoregressive noise with unit variance."""
    noise = torch.randn(count, STEPS)
    for step in range(1, STEPS):
        noise[:, step] = memory * noise[:, step - 1] + math.sqrt(1 - memory**2) * noise[:, step]
    return noise


def auction(multiplier: Tensor, value: Tensor, price: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Per impression offered: the wins, the cost and the value won by bidding `multiplier` × each one's value."""
    shared = CORRELATION * VALUE_SPREAD * PRICE_SPREAD
    spread = math.sqrt(VALUE_SPREAD**2 + PRICE_SPREAD**2 - 2 * shared)  # of log(bid / price)
    lead = torch.log(multiplier * value / price) + (PRICE_SPREAD**2 - VALUE_SPREAD**2) / 2  # its mean
    # Weighting a normal variable by a log-normal one moves its mean by their covariance.
    return (
        ndtr(lead / spread),
        price * ndtr((lead + shared - PRICE_SPREAD**2) / spread),
        value * ndtr((lead + VALUE_SPREAD**2 - shared) / spread),
    )
