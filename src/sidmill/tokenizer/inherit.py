"""Training from a parent release: the spare codes that come into use, and the first codes that move to new items."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from sidmill.hardware import linear
from sidmill.search.kmeans import count_codes, kmeans, means, sums_by_code
from sidmill.search.nearest import distance_bias, nearest
from sidmill.tiles import tiles
from sidmill.tokenizer.frozen import Tokenizer, repeated
from sidmill.tokenizer.network import FREE, Network
from sidmill.tokenizer.start import Sample, first_level_error

BUDGET_SHARE = 0.9  # the rest is for single items, such as edited ones


@dataclass(frozen=True)
class Inheritance:
    tokenizer: Tokenizer
    fixed: np.ndarray  # (training items, levels): the old IDs, and FREE for new and edited items
    items_by_code: Sequence[np.ndarray]  # per level, over all surviving items
    move_costs: np.ndarray  # per first code: its items, each weighted by its use; infinite if one is pinned
    budget: int  # items that may move

    def codes_to_use(self, wanted: Sequence[int]) -> tuple[int, ...]:
        """The parent's codes, and as many more of those `wanted` as the items that are new or may move can fill."""
        movable = (np.sum(self.fixed[:, 0] == FREE) + BUDGET_SHARE * self.budget) / len(self.fixed)
        return tuple(
            max(used, min(count, used + int(movable * count)), len(np.trim_zeros(items, "b")))
            for used, count, items in zip(self.tokenizer.in_use, wanted, self.items_by_code, strict=True)
        )


def inherit(network: Network, sample: Sample, inheritance: Inheritance) -> None:
    """Adapt a network that has taken the parent's weights, and fill in `sample.fixed`."""
    parent, fixed, first, router = inheritance.tokenizer, sample.fixed, network.levels[0], network.router
    assert fixed is not None
    fixed.copy_(torch.from_numpy(inheritance.fixed))
    if router:
        learnt = [torch.from_numpy(repeated(each, first.size)) for each in parent.router or ()]
        router.start(first.vectors, torch.ones(()), learnt)
    budget = BUDGET_SHARE * inheritance.budget
    budget -= _start_spare_codes(network, sample, fixed, inheritance, budget)

    latents, codes = network.latents(sample.vectors), network.codes(sample.vectors, 1, fixed)[:, 0]
    moved, centres = _codes_to_move(latents, codes, fixed[:, 0] != FREE, inheritance, first.size, budget)
    fixed[torch.isin(fixed[:, 0], moved)] = FREE
    _place(network, 0, moved, centres)
    if router:
        router.start(first.vectors, first_level_error(network, sample), router.folded())
    for level, column in zip(network.levels, network.codes(sample.vectors, len(network.levels), fixed).T, strict=True):
        level.shares.copy_(count_codes(column, level.size) / len(column))


def _start_spare_codes(network: Network, sample: Sample, fixed: Tensor, inheritance: Inheritance, budget: float) -> int:
    """Start the codes that come into use by k-means on the free items.

    Where those are too few, the old items that fit worst are freed too, within `budget`. Returns how many.
    """
    opened = [
        [code for code in range(used, level.size) if not items[code]]
        for level, used, items in zip(
            network.levels, inheritance.tokenizer.in_use, inheritance.items_by_code, strict=True
        )
    ]
    if not any(opened):
        return 0
    free = fixed[:, 0] == FREE
    needed = len(fixed) * max(len(codes) / level.size for codes, level in zip(opened, network.levels, strict=True))
    count = int(np.clip(needed - int(free.sum()), 0, budget))
    errors = network.codes_and_residuals(sample.vectors, len(opened), fixed)[1].square().sum(1)
    fixed[errors.masked_fill(free, -1).topk(count).indices] = FREE
    vectors = sample.vectors[fixed[:, 0] == FREE]
    for number, codes in enumerate(opened):
        if codes and len(vectors):
            residuals = network.codes_and_residuals(vectors, number, None)[1]
            clusters = kmeans(residuals, len(codes), 2 if number else 10, from_points=number == 0)
            _place(network, number, torch.tensor(codes, device=fixed.device), means(residuals, clusters, len(codes)))
    return count


def _place(network: Network, number: int, codes: Tensor, centres: Tensor) -> None:
    network.levels[number].vectors[codes] = centres
    if network.router and number == 0:
        network.router.place(codes, centres, centres, distance_bias(centres))


def _codes_to_move(
    latents: Tensor, codes: Tensor, old: Tensor, inheritance: Inheritance, size: int, budget: float
) -> tuple[Tensor, Tensor]:
    """The first codes to move, and where to.

    A code costs the error that its old items would gain at the next nearest code. A new place gains the error that it
    takes from the new items. The cheapest codes go to the best places for as long as that pays and the budget lasts.
    """
    nothing = codes[:0], latents[:0]
    new = latents[~old]
    if not len(new) or size == 1:
        return nothing
    centres = means(latents, codes, size)
    errors = (latents - centres[codes]).square().sum(1)
    losses = _next_errors(latents, centres, codes) - errors
    costs = sums_by_code((losses * old)[:, None], codes, size)[:, 0].clamp(min=0).cpu().numpy()

    items, move_costs = inheritance.items_by_code[0][:size], inheritance.move_costs[:size]
    # Besides its error, each item that moves pays a tenth of the mean error, so small codes go before large ones.
    prices = (costs / np.maximum(items, 1) + 0.1 * float(errors.mean()) * len(latents) / items.sum()) * move_costs
    used = inheritance.tokenizer.in_use[0]
    order = np.argsort(prices[:used], kind="stable")[: used // 2]
    affordable = (np.cumsum(items[order]) <= budget) & np.isfinite(prices[order])
    order = order[affordable][: len(new) // 8]
    if not len(order):
        return nothing

    # A centre overfits its own items, so it is fitted to one half and judged on the other.
    fitted, judged = new[::2], new[1::2]
    places = means(fitted, kmeans(fitted, len(order), 10), len(order))
    closest = nearest(judged, places)
    relief = errors[~old][1::2] - (judged - places[closest]).square().sum(1)
    gains, best = (2 * sums_by_code(relief.clamp(min=0)[:, None], closest, len(order))[:, 0]).sort(descending=True)
    count = int((gains.cpu().numpy() > prices[order]).sum())
    return torch.from_numpy(order[:count]).to(codes.device), places[best[:count]]


def _next_errors(latents: Tensor, centres: Tensor, codes: Tensor) -> Tensor:
    """Each item's squared distance to the nearest centre other than its own."""
    bias, found = distance_bias(centres), []
    for part in tiles(len(latents), len(centres), latents.device):
        scores = linear(latents[part], centres, bias).scatter_(1, codes[part, None], -torch.inf)
        found.append(latents[part].square().sum(1) - 2 * scores.amax(1))
    return torch.cat(found)
