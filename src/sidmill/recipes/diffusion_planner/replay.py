"""A log of real auctions as a market: a day is a run of consecutive auctions, with a drawn budget and target CPA.

Clicks are too rare to steer by or to judge a day by, so an impression that is won counts as its value in conversions.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from sidmill.errors import InputError
from sidmill.recipes.diffusion_planner.market import Days
from sidmill.recipes.diffusion_planner.params import STEPS, DataParams

log = logging.getLogger("sidmill")

SHARES = (0.6, 0.15, 0.25)  # of the log, in order: for training, validation and the test


@dataclass(frozen=True)
class ReplayedDays(Days):
    usual_traffic = torch.full((STEPS,), 1 / STEPS)

    start: Tensor  # each day's first step among those of `auctions`
    auctions: Tensor  # (steps, value | price | click, auctions in a step), which all days share

    def __getitem__(self, rows: Tensor | slice) -> Self:
        return replace(self, **{name: each[rows] for name, each in self.named("").items() if name != "auctions"})

    def offer(self, step: int) -> tuple[Tensor, Tensor, Tensor]:
        value, price, _ = self.auctions[self.start + step].mean(2).T
        return torch.full_like(value, self.auctions.shape[2]), value, price

    def buy(self, step: int, multiplier: Tensor, left: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The day ends at the first win that the budget cannot pay for."""
        value, price, _ = self.auctions[self.start + step, ..., None].unbind(1)  # (days, auctions, 1)
        outbid = multiplier[:, None] * value > price
        affordable = (outbid * price).cumsum(1) <= left[:, None]
        won = (outbid & affordable).float()
        return won.mean(1), (won * price).sum(1), (won * value).sum(1), affordable[:, -1]

    def clicks(self, multipliers: Tensor) -> Tensor:
        """The real clicks on the impressions that `multipliers` (days, 48) win."""
        value, price, click = self.auctions[self.start[:, None] + torch.arange(STEPS)].unbind(2)
        outbid = multipliers[..., None] * value > price
        affordable = (outbid * price).flatten(1).cumsum(1) <= self.budget[:, None]
        return ((outbid * click).flatten(1) * affordable).sum(1)


class Supply:
    """What a fixed multiplier buys on an average day of some auctions. Each tensor rises with the multiplier."""

    def __init__(self, auctions: Tensor) -> None:
        value, price, _ = auctions.transpose(0, 1).flatten(1).double()
        value, price = value[value > 0], price[value > 0]
        self.multiplier, order = (price / value).sort()
        cost = price[order].cumsum(0)
        self.cost, self.cpa = cost * STEPS / len(auctions), cost / value[order].cumsum(0)

    def highest(self, limited: Tensor, limit: Tensor) -> Tensor:
        """The place at which `limited`, the cost or the CPA, reaches `limit`."""
        return torch.searchsorted(limited, limit).clamp_max(len(limited) - 1)


def cut_into_days(
    logs: Sequence[Tensor], data: DataParams, path: object
) -> tuple[ReplayedDays, ReplayedDays, ReplayedDays]:
    """Days for training, validation and the test, from a log for each or from one to split. A log is (rows, 3)."""
    size, least = data.step_auctions, STEPS if len(logs) > 1 else round(STEPS / min(SHARES))
    if (count := min(map(len, logs))) < least * size:
        raise InputError(
            f"{path}: {count:,} auctions, but steps of {size} need {least * size:,}. "
            f"Give more{', or lower data.step_auctions' if count >= least else ''}."
        )
    parts = [auctions[len(auctions) % size :].view(-1, size, 3).mT for auctions in logs]
    if len(parts) == 1:
        lengths = [round(share * len(parts[0])) for share in SHARES[1:]]
        parts = list(parts[0].split([len(parts[0]) - sum(lengths), *lengths]))
    for name, part in zip(("training", "validation", "the test"), parts, strict=True):
        if not (part[:, :2] > 0).all(1).any():
            raise InputError(f"{path}: none of the auctions for {name} has both a price and a value above 0.")
    sizes = ", ".join(f"{size * len(part):,}" for part in parts)
    log.info(f"{path}: replaying days of {size * STEPS:,} auctions. For training, validation and the test: {sizes}.")
    early, recent = Supply(parts[0]), Supply(parts[1])

    def days(part: Tensor, count: int, known: Supply) -> ReplayedDays:
        # The target is the CPA that another such budget would have, so it is the tighter limit on half of the days.
        least, most = data.budget_shares
        budget, other = early.cost[-1] * least * (most / least) ** torch.rand(2, count, dtype=torch.float64)
        target = early.cpa[early.highest(early.cost, other)]
        usual = known.multiplier[known.highest(known.cost, budget).minimum(known.highest(known.cpa, target))]
        start = torch.linspace(0, len(part) - STEPS, count).round().long()
        return ReplayedDays(budget.float(), target.float(), usual.float(), start, part)

    return (
        days(parts[0], data.episodes, early),
        days(parts[1], data.validation, recent),
        days(parts[2], data.test, recent),
    )
