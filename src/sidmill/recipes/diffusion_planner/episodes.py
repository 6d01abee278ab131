"""Bidding episodes as AuctionNet logs them, their score, and the outcome that the planner is conditioned on.

The return is how well an episode did for its circumstances, from 0 to 1. A raw score says more about the budget and
the market than about the bidder: asked for a high one, a planner predicts a cheap market rather than better bids.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

# Each mean is over steps of that step's mean per impression: all earlier steps, or the last three ("recent").
STATE = (
    *("time_left", "budget_left", "mean_bid", "recent_bid"),
    *("mean_price", "mean_value", "mean_conversion_rate", "mean_win_rate"),
    *("recent_price", "recent_value", "recent_conversion_rate", "recent_win_rate"),
    *("value", "traffic", "recent_traffic", "total_traffic"),
)
BUDGET_LEFT, RECENT_PRICE, VALUE, TRAFFIC = map(STATE.index, ("budget_left", "recent_price", "value", "traffic"))
BIDS = [STATE.index("mean_bid"), STATE.index("recent_bid")]
MARKET = [
    index for index, name in enumerate(STATE) if name.endswith(("price", "value", "traffic"))
]  # no bid moves these


# The states so far (episodes, steps, 16), the budgets and the target CPAs → each episode's next multiplier.
Policy = Callable[[Tensor, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Batch:
    """Tensors with one row for each episode."""

    def named(self, prefix: str) -> dict[str, Tensor]:
        return {f"{prefix}{field.name}": getattr(self, field.name) for field in fields(self)}

    @classmethod
    def of(cls, tensors: Mapping[str, Tensor], prefix: str) -> Self:
        return cls(**{field.name: tensors[f"{prefix}{field.name}"] for field in fields(cls)})

    def __getitem__(self, rows: Tensor | slice) -> Self:
        return type(self)(**{name: tensor[rows] for name, tensor in self.named("").items()})

    def __len__(self) -> int:
        return len(getattr(self, fields(self)[0].name))


@dataclass(frozen=True)
class Episodes(Batch):
    states: Tensor  # (episodes, 48, 16); after an early end, the last state is repeated
    actions: Tensor  # (episodes, 48)
    rewards: Tensor  # (episodes, 48): the conversions of each step, as expected if that is known
    live: Tensor  # (episodes, 48): whether the action is one to learn from or to be judged on
    length: Tensor  # the steps that were logged
    budget: Tensor
    target_cpa: Tensor
    cost: Tensor
    conversions: Tensor
    expected_conversions: Tensor  # the summed value of the impressions won

    def scores(self) -> Tensor:
        return score(self.conversions, self.cost, self.target_cpa)

    def around(self, episode: Tensor, step: Tensor, history: int, horizon: int) -> Tensor:
        """The `history` states up to each step, and the `horizon` after it. Past either end, the end state repeats."""
        steps = (step[:, None] + torch.arange(1 - history, 1 + horizon)).clamp_min(0)
        return self.states[episode[:, None], steps.minimum(self.length[episode, None] - 1)]

    def costs(self) -> tuple[Tensor, Tensor]:
        """What each step cost, and whether it was paid in full, as it was if the bidding went on after it."""
        left = self.states[..., BUDGET_LEFT] * self.budget[:, None]
        paid = self.live & functional.pad(self.live[:, 1:], (0, 1))
        return (-left.diff(append=left[:, -1:])).clamp_min(0), paid

    def until(self, length: Tensor) -> "Episodes":
        """As if each had been logged for only its `length` steps."""
        steps = torch.arange(self.live.shape[1])
        source = steps.minimum(length[:, None] - 1)
        states, logged = self.states.take_along_dim(source[..., None], 1), steps == source
        return replace(self, states=states, actions=self.actions * logged, live=self.live & logged, length=length)


def score(conversions: Tensor, cost: Tensor, target_cpa: Tensor) -> Tensor:
    """Conversions × min(1, (target CPA / real CPA)²)."""
    return conversions * (target_cpa * conversions / cost.clamp_min(1e-9)).clamp_max(1) ** 2


def conversions_so_far(states: Tensor) -> Tensor:
    """(episodes, steps): the conversions before each state, from the running mean of the steps' conversion rates."""
    summed = states[..., STATE.index("mean_conversion_rate")] * torch.arange(states.shape[1], device=states.device)
    return functional.pad((summed.diff() * states[:, :-1, TRAFFIC]).cumsum(1), (1, 0)).clamp_min(0)


def outcomes(episodes: Episodes, log: Episodes) -> Tensor:
    """(episodes, 2): the return, and whether the expected CPA kept to the target."""
    kept = episodes.cost <= episodes.target_cpa * episodes.expected_conversions
    return torch.stack([returns(episodes, log), kept], 1)


RIDGE = 3.0


def returns(episodes: Episodes, log: Episodes) -> Tensor:
    """The share of the `log` that each episode beats, after regressing out the budget, target and market."""
    known, asked = _covariates(log), _covariates(episodes)
    centre, spread = known.mean(0), known.std(0, correction=0).clamp_min(1e-3)
    known, asked = (_with_products((each - centre) / spread) for each in (known, asked))
    known, asked = known - known.mean(0), asked - known.mean(0)
    gram = known.T @ known + RIDGE * torch.eye(known.shape[1])
    weights = torch.linalg.solve(gram, known.T @ _relative_score(log))
    ranked, own = (_relative_score(log) - known @ weights).sort().values, _relative_score(episodes) - asked @ weights
    return (torch.searchsorted(ranked, own) + torch.searchsorted(ranked, own, right=True)).float() / (2 * len(log))


def _relative_score(episodes: Episodes) -> Tensor:
    """The score by expected conversions, relative to that of spending the whole budget at the target CPA."""
    expected = score(episodes.expected_conversions, episodes.cost, episodes.target_cpa)
    return (expected * episodes.target_cpa / episodes.budget).double()


def _covariates(episodes: Episodes) -> Tensor:
    states = episodes.states[:, 1:].double().abs() + 1e-12  # the first state has seen no price
    traffic, value_for_price = states[..., TRAFFIC], states[..., VALUE] / states[..., RECENT_PRICE]
    # Most of a budget goes to the best hours, which the fourth power stands for.
    means = [(value_for_price**power * traffic).sum(1) / traffic.sum(1) for power in (1, 4)]
    supply = (traffic * states[..., RECENT_PRICE]).sum(1)
    return torch.stack([episodes.budget / supply, episodes.target_cpa, *means], 1).log()


def _with_products(columns: Tensor) -> Tensor:
    first, second = torch.triu_indices(columns.shape[1], columns.shape[1])
    return torch.cat([columns, columns[:, first] * columns[:, second]], 1)
