"""Bidders that learn nothing: those that write a generated log, and the tuned linear bid and PID pacer."""

from collections.abc import Callable, Mapping

import numpy as np
import torch
from scipy.optimize import differential_evolution
from torch import Tensor

from sidmill.recipes.diffusion_planner.episodes import Episodes
from sidmill.recipes.diffusion_planner.market import Accounts, Days, drift, play
from sidmill.recipes.diffusion_planner.params import STEPS

# The range in which each setting is tuned. They all act on the logarithm of the multiplier.
LINEAR = {"level": (-0.7, 0.7), "by_target": (-1.2, 0.6), "by_budget": (-0.4, 0.4)}
PID = LINEAR | {"proportional": (0, 8), "integral": (0, 0.5), "derivative": (0, 10)}
PID |= {"cap": (0, 2), "cap_by_target": (-1, 1), "cap_proportional": (0, 8), "cap_integral": (0, 0.5)}
GENERATIONS_PER_SETTING, BIDDERS_PER_SETTING = 3, 6

Settings = Mapping[str, Tensor]  # each can be broadcast to (days, bidders), and one that is left out is 0


def pace(days: Days, settings: Settings, usual: Days, jitter: Tensor | None = None) -> Accounts:
    """Play a linear bid, under two controllers if `settings` give them gains.

    The bid starts as the day's usual one, times powers of its target CPA and budget relative to those of `usual`.
    A PID controller moves it by how far spending lags behind the usual traffic. It is capped at a multiple of the
    target CPA, which a PI controller moves by how far the CPA so far is below the target.
    """
    setting = {name: settings.get(name, 0.0) for name in PID}
    budget, target = days.budget[:, None], days.target_cpa[:, None]
    richer, laxer = budget.log() - usual.budget.log().mean(), target.log() - usual.target_cpa.log().mean()
    start = days.usual_multiplier[:, None].log() + setting["level"]
    start = start + setting["by_target"] * laxer + setting["by_budget"] * richer
    cap = target.log() + settings.get("cap", torch.inf) + setting["cap_by_target"] * laxer

    accounts = Accounts(days, start.shape[1])
    lag = summed_lag = summed_slack = torch.zeros_like(start)
    for step, due in enumerate(days.usual_traffic.cumsum(0) - days.usual_traffic):
        cost, previous = accounts.cost, lag
        lag, slack = due - cost / budget, (target * accounts.conversions - cost) / (cost + budget / 20)
        summed_lag, summed_slack = summed_lag + lag, summed_slack + slack
        push = setting["proportional"] * lag + setting["integral"] * summed_lag
        push = push + setting["derivative"] * (lag - previous)
        limit = cap + setting["cap_proportional"] * slack + setting["cap_integral"] * summed_slack
        multiplier = (start + push.clamp(-1.5, 1.5)).minimum(limit).exp()
        accounts.bid(multiplier if jitter is None else multiplier * jitter[..., step])
    return accounts


def tuned(ranges: Mapping[str, tuple[float, float]], validation: Days) -> Callable[[Days], Accounts]:
    """The bidder with the settings that score best on these days, as differential evolution finds them."""

    def bidders(values: np.ndarray) -> Settings:
        return dict(zip(ranges, torch.tensor(values, dtype=torch.float32), strict=True))

    best = differential_evolution(
        lambda values: -pace(validation, bidders(values), validation).scores().mean(0).numpy(),
        list(ranges.values()),
        maxiter=GENERATIONS_PER_SETTING * len(ranges),
        popsize=BIDDERS_PER_SETTING,
        tol=1e-3,
        seed=0,
        polish=False,
        vectorized=True,
        updating="deferred",
    )
    return lambda days: pace(days, bidders(best.x), validation)


def hindsight_scores(days: Days) -> Tensor:
    """Each day's score with the fixed multiplier that was best for that very day, which no bidder can know."""
    return pace(days, {"level": torch.linspace(-1.25, 1.25, 128)}, days).scores().amax(1)


def mixed_bidders(days: Days, bidders: int) -> Accounts:
    """Pacers of random skill: a third never look at their spending, most are noisy, and none looks at its CPA."""
    shape = (len(days), bidders)
    looks = torch.rand(shape) > 1 / 3
    gains = {"proportional": 3.0, "integral": 0.2, "derivative": 3.0}
    settings = {name: most * torch.rand(shape) * looks for name, most in gains.items()}
    noise = 0.3 * drift(len(days) * bidders).view(*shape, STEPS) + 0.1 * torch.randn(*shape, STEPS)
    return pace(days, settings | {"level": 0.3 * torch.randn(shape)}, days, (torch.rand(*shape, 1) * noise).exp())


def logged(days: Days) -> Episodes:
    """Each day as one of the `mixed_bidders` played it."""
    multipliers = mixed_bidders(days, 1).multipliers
    return play(days, lambda states, budget, target_cpa: multipliers[states.shape[1] - 1][:, 0])
