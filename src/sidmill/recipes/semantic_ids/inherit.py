"""Training from a parent release: which first codes to take from old items and give to new ones."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from sidmill.hardware import linear
from sidmill.quantize.kmeans import kmeans, means, sums_by_code
from sidmill.quantize.nearest import distance_bias, rough_nearest, tiles
from sidmill.quantize.tokenizer import Tokenizer

FREE = -1
BUDGET_SHARE = 0.9  # the rest is for single items, such as edited ones


@dataclass(frozen=True)
class Inheritance:
    tokenizer: Tokenizer
    held: np.ndarray  # (training items, levels): the old IDs, and FREE for new and edited items
    items_by_code: Sequence[np.ndarray]  # per level, over all surviving items
    move_costs: np.ndarray  # per first code: its items, each weighted by its use; infinite if one is pinned
    budget: int  # items that may move


def free_codes(latents: Tensor, codes: Tensor, old: Tensor, inheritance: Inheritance) -> tuple[Tensor, Tensor]:
    """The first codes to move, and where to.

    A code costs the error that its old items would gain at the next nearest code. A new place gains the error that it
    takes from the new items. The cheapest codes go to the best places for as long as that pays and the budget lasts.
    """
    size = len(inheritance.move_costs)
    nothing = codes[:0], latents[:0]
    new = latents[~old]
    if not len(new) or size == 1:
        return nothing
    centres = means(latents, codes, size)
    errors = (latents - centres[codes]).square().sum(1)
    losses = _next_errors(latents, centres, codes) - errors
    costs = sums_by_code((losses * old)[:, None], codes, size)[:, 0].clamp(min=0).cpu().numpy()

    items = inheritance.items_by_code[0]
    # Besides its error, each item that moves pays a tenth of the mean error, so small codes go before large ones.
    prices = (
        costs / np.maximum(items, 1) + 0.1 * float(errors.mean()) * len(latents) / items.sum()
    ) * inheritance.move_costs
    order = np.argsort(prices, kind="stable")[: size // 2]
    affordable = (np.cumsum(items[order]) <= BUDGET_SHARE * inheritance.budget) & np.isfinite(prices[order])
    order = order[affordable][: len(new) // 8]
    if not len(order):
        return nothing

    # A centre fitted to items flatters itself on them, so it is fitted to one half and judged on the other.
    fitted, judged = new[::2], new[1::2]
    places = means(fitted, kmeans(fitted, len(order), 10), len(order))
    nearest = rough_nearest(judged, places)
    relief = errors[~old][1::2] - (judged - places[nearest]).square().sum(1)
    gains, best = (2 * sums_by_code(relief.clamp(min=0)[:, None], nearest, len(order))[:, 0]).sort(descending=True)
    count = int((gains.cpu().numpy() > prices[order]).sum())
    return torch.from_numpy(order[:count]).to(codes.device), places[best[:count]]


def _next_errors(latents: Tensor, centres: Tensor, codes: Tensor) -> Tensor:
    """Each item's squared distance to the nearest centre other than its own."""
    bias, found = distance_bias(centres), []
    for part in tiles(len(latents), len(centres), latents.device):
        scores = linear(latents[part], centres, bias).scatter_(1, codes[part, None], -torch.inf)
        found.append(latents[part].square().sum(1) - 2 * scores.amax(1))
    return torch.cat(found)
