"""A second-price ad market like AuctionNet's, played for many days at once, and the fixed policies that bid in it.

An impression has a value, its chance of converting, and a price, the least bid that wins it. Within a step the two
are jointly log-normal. A step has thousands of impressions, so its wins and cost are taken at their expectations,
which have a closed form. Conversions are drawn. The other bidders are in the prices, and do not react.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.special import ndtr

from sidmill.recipes.diffusion_planner.episodes import BUDGET_LEFT, STATE, Batch, Episodes, Policy
from sidmill.recipes.diffusion_planner.params import STEPS

VALUE_SPREAD, PRICE_SPREAD, CORRELATION = 0.5, 0.3, 0.45  # of the logarithms, among a step's impressions
CATEGORIES = 6
MAX_CONVERSIONS = 2048  # the largest budget buys about half as many on the cheapest days

_HOURS = (torch.arange(STEPS) + 0.5) * 24 / STEPS
_DAILY_CURVE = 0.1 + sum(
    size * torch.exp(-(((_HOURS - hour) / 3) ** 2)) for hour, size in ((-2, 0.6), (10, 1), (20, 0.8))
)
USUAL_TRAFFIC = _DAILY_CURVE / torch.as_tensor(_DAILY_CURVE).sum()  # each step's share of an average day


@dataclass(frozen=True)
class Days(Batch):
    """All that a bidder cannot change. Every policy that plays a day meets the same market and random draws."""

    budget: Tensor
    target_cpa: Tensor
    traffic: Tensor  # (days, 48), as are the mean value and price of an impression
    value: Tensor
    price: Tensor
    arrivals: Tensor  # a Poisson process: the summed value won at which each conversion comes

    def repeated(self, times: int) -> "Days":
        """Each day `times` times in a row, to play with as many policies. The copies share their row of arrivals."""
        names = ("budget", "target_cpa", "traffic", "value", "price")
        return replace(self, **{name: getattr(self, name).repeat_interleave(times, 0) for name in names})


def draw_days(count: int) -> Days:
    def varied(level: float, drifting: float, sudden: float) -> Tensor:
        return torch.exp(level * torch.randn(count, 1) + drifting * drift(count) + sudden * torch.randn(count, STEPS))

    turn = 2 * math.pi * _HOURS / 24
    best_time = 2 * math.pi * torch.randint(CATEGORIES, (count, 1)) / CATEGORIES  # when a category's users convert
    return Days(
        budget=750 * (5000 / 750) ** torch.rand(count),
        target_cpa=6 + 6 * torch.rand(count),
        traffic=(500_000 * USUAL_TRAFFIC * varied(0.15, 0.15, 0.15)).round(),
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


def play(days: Days, policy: Policy) -> Episodes:
    """Closed loop: the policy sees the states so far, and bids until the day or the budget ends."""
    count = len(days)
    states, actions = torch.zeros(count, STEPS, len(STATE)), torch.zeros(count, STEPS)
    live = torch.zeros(count, STEPS, dtype=torch.bool)
    past = torch.zeros(STEPS, 5, count)  # each step's mean bid, price, value, conversion rate and win rate
    left, expected, conversions = days.budget, torch.zeros(count), torch.zeros(count)
    for step in range(STEPS):
        traffic, value, price = days.traffic[:, step], days.value[:, step], days.price[:, step]
        since = max(0, step - 3)
        mean, recent = past[:step].sum(0) / max(1, step), past[since:step].sum(0) / max(1, step - since)
        now = [torch.full((count,), 1 - step / STEPS), left / days.budget, mean[0], recent[0], *mean[1:], *recent[1:]]
        now += [value, traffic, days.traffic[:, since:step].sum(1), days.traffic[:, :step].sum(1)]
        states[:, step] = torch.stack(now, 1)

        live[:, step] = left > 0
        actions[:, step] = policy(states[:, : step + 1], days.budget, days.target_cpa).clamp_min(0) * live[:, step]
        wins, cost, won = auction(actions[:, step], value, price)
        reached = (left / (traffic * cost).clamp_min(1e-9)).clamp_max(1)  # the share of the step that the budget lasts
        left = (left - traffic * cost).clamp_min(0)
        expected = expected + reached * traffic * won
        before = conversions
        conversions = torch.searchsorted(days.arrivals, expected.view(len(days.arrivals), -1)).flatten().float()
        rate = (conversions - before) / traffic
        past[step] = torch.stack([actions[:, step] * value, price, value, rate, reached * wins])
    length, spent = torch.full((count,), STEPS), days.budget - left
    return Episodes(states, actions, live, length, days.budget, days.target_cpa, spent, conversions, expected)


# Policies that learn nothing: those that write the generated log, and the tuned baselines.

USUAL_CPA = 9.0
_EVEN_SPEND = USUAL_TRAFFIC.cumsum(0) - USUAL_TRAFFIC  # the budget's share spent before each step, at an even pace


def pacer(settings: Tensor) -> Policy:
    """A PID controller of the log multiplier, on how far spending lags behind the usual traffic.

    `settings` has five columns, and one row or one for each episode: the first multiplier, the power to which it
    follows the target CPA, and the three gains. With no gains, it is a fixed multiplier.
    """
    start, follows, proportional, integral, derivative = settings.T

    def policy(states: Tensor, budget: Tensor, target_cpa: Tensor) -> Tensor:
        lag = _EVEN_SPEND[: states.shape[1]] - (1 - states[..., BUDGET_LEFT])
        change = lag[:, -1] - lag[:, max(0, lag.shape[1] - 2)]
        push = proportional * lag[:, -1] + integral * lag.sum(1) + derivative * change
        return start * (target_cpa / USUAL_CPA) ** follows * push.clamp(-1.5, 1.5).exp()

    return policy


def logging_policies(count: int) -> Policy:
    """A bidder of random skill for each episode: a third never look at their spending, and most are noisy."""
    start = USUAL_CPA * torch.exp(0.3 * torch.randn(count))
    gains = torch.tensor([3.0, 0.2, 3.0]) * torch.rand(count, 3) * (torch.rand(count, 1) > 1 / 3)
    steady = pacer(torch.column_stack([start, torch.ones(count), gains]))
    jitter = torch.exp(torch.rand(count, 1) * (0.3 * drift(count) + 0.1 * torch.randn(count, STEPS)))
    return lambda states, budget, target_cpa: steady(states, budget, target_cpa) * jitter[:, states.shape[1] - 1]


def best_fixed(days: Days) -> Tensor:
    return _best(days, torch.linspace(4, 16, 49).tolist(), (0, 0.5, 1), (0,), (0,), (0,))


def best_pacer(days: Days) -> Tensor:
    return _best(days, (7, 8, 9, 10), (0, 0.5), (0.25, 0.5, 1, 2, 4), (0, 0.03, 0.1), (0, 2, 4, 8))


def hindsight_scores(days: Days) -> Tensor:
    """Each day's score with the fixed multiplier that was best for that very day, which no bidder can know."""
    return _scores(days, _grid(torch.logspace(0.4, 1.5, 128).tolist(), (0,), (0,), (0,), (0,))).amax(1)


def _best(days: Days, *choices: Sequence[float]) -> Tensor:
    grid = _grid(*choices)
    return grid[_scores(days, grid).mean(0).argmax(), None]


def _grid(*choices: Sequence[float]) -> Tensor:
    return torch.cartesian_prod(*(torch.tensor(values, dtype=torch.float32) for values in choices))


def _scores(days: Days, grid: Tensor) -> Tensor:
    """(days, settings), played a few days at a time to bound the memory."""
    parts = (days[start : start + 8] for start in range(0, len(days), 8))
    scores = [play(part.repeated(len(grid)), pacer(grid.repeat(len(part), 1))).scores() for part in parts]
    return torch.cat(scores).view(len(days), len(grid))
