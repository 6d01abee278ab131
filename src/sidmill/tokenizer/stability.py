"""Spending a churn budget: which old items take a new ID."""

import math

import numpy as np
import torch
from torch.nn import functional

from sidmill.hardware import as_tensor
from sidmill.ids import NONE, PreviousIds, groups
from sidmill.search.scan import scan
from sidmill.tokenizer.frozen import Tokenizer
from sidmill.tokenizer.unique import make_unique, rank_within, take_back

NEIGHBOURS = 10
SAMPLE = 32_768  # items among which a candidate's neighbours are sought
# A gain is the fall in an item's error, as a share of the mean error, plus NEIGHBOUR_WEIGHT times the rise in the share
# of its neighbours that have its first code. The old codes were fitted to the item, so error alone seldom lets it go.
NEIGHBOUR_WEIGHT = 4.0
LEAST_GAIN = 0.4  # one neighbour in ten; less is not worth voiding an ID
MOST_FULL = 0.8  # each move uses up an ID for good, so moves leave the rest of a prefix's IDs to new items


def move_costs(uses: np.ndarray, pinned: np.ndarray) -> np.ndarray:
    """What moving each item costs: 1 if nobody uses it, 2 at the mean use, and infinite if it is pinned."""
    return np.where(pinned, np.inf, 1 + uses / max(uses.mean(), 1e-9))


def keep_ids(
    previous: PreviousIds,
    tokenizer: Tokenizer,
    vectors: np.ndarray,
    nearest: np.ndarray,
    order: np.ndarray,
    budget: int,
    costs: np.ndarray,
) -> np.ndarray:
    """IDs for the catalog, in which at most `budget` surviving items differ from the parent, besides those that must.

    `nearest` are the prefixes and plain codes, `order` is the order of the rows in a tie, and `costs` is `move_costs`.
    """
    ids, taken, new = previous.old.copy(), previous.taken, order[(previous.new | previous.forced)[order]]
    free = make_unique(tokenizer, vectors, new, nearest[new], taken)
    ids[new], taken = take_back(previous, tokenizer, vectors, new, new, free), np.concatenate([taken, free])

    # An unedited item whose last code alone differs was most likely put there to be unique.
    top = ids.shape[1] - len(tokenizer.sizes)  # the first level that is not a prefix column's
    depth = max(ids.shape[1] - 1, top + 1)
    elsewhere = (nearest[:, :depth] != ids[:, :depth]).any(1) | (previous.edited & (nearest != ids).any(1))
    rows = order[(previous.surviving & ~previous.forced & elsewhere & np.isfinite(costs))[order]]
    if not budget or not len(rows):
        return ids

    sample = order[:SAMPLE]
    mean_error = float(_errors(tokenizer, vectors, sample, ids[sample]).mean()) or 1.0
    before = _errors(tokenizer, vectors, rows, ids[rows])
    error_gain = (before - _errors(tokenizer, vectors, rows, nearest[rows])) / mean_error
    # Items whose first code was given away must count their neighbours where those are going, or none would go first.
    expected = ids[:, top].copy()
    expected[rows[error_gain > LEAST_GAIN]] = nearest[rows[error_gain > LEAST_GAIN], top]
    leaving, neighbour_gain = nearest[rows, top] != ids[rows, top], np.zeros(len(rows))
    neighbour_codes = expected[_neighbours(tokenizer, vectors, rows[leaving], sample)]
    neighbour_gain[leaving] = (neighbour_codes == nearest[rows[leaving], top, None]).mean(1) - (
        neighbour_codes == ids[rows[leaving], top, None]
    ).mean(1)
    neighbour_gain *= NEIGHBOUR_WEIGHT

    gains = error_gain + neighbour_gain
    chosen = np.argsort(-gains / costs[rows], kind="stable")
    chosen = chosen[gains[chosen] > LEAST_GAIN]
    group = groups(np.concatenate([ids[rows[chosen], :top], taken[:, :top]]))
    earlier = np.bincount(group[len(chosen) :], minlength=len(group))[group[: len(chosen)]]
    room = MOST_FULL * min(math.prod(tokenizer.sizes), 2**62)
    chosen = chosen[earlier + rank_within(group[: len(chosen)]) + 1 <= room][:budget]
    moved = make_unique(tokenizer, vectors, rows[chosen], nearest[rows[chosen]], taken)
    moved = take_back(previous, tokenizer, vectors, rows[chosen], rows[chosen], moved)
    # The ID that an item wanted may have been taken.
    error_gain = (before[chosen] - _errors(tokenizer, vectors, rows[chosen], moved)) / mean_error
    still = error_gain + neighbour_gain[chosen] > LEAST_GAIN / 2
    ids[rows[chosen[still]]] = moved[still]
    return ids


def _errors(tokenizer: Tokenizer, vectors: np.ndarray, rows: np.ndarray, codes: np.ndarray) -> np.ndarray:
    errors = np.empty(len(rows))
    for part in tokenizer.tiles(len(rows)):
        errors[part] = tokenizer.errors(vectors[rows[part]], codes[part])
    return errors


def _neighbours(tokenizer: Tokenizer, vectors: np.ndarray, rows: np.ndarray, sample: np.ndarray) -> np.ndarray:
    """The nearest others in `sample` to each of `rows`. One with too few has itself in their place."""
    place = np.full(len(vectors), NONE)
    place[sample] = np.arange(len(sample))
    corpus = functional.normalize(as_tensor(vectors[sample], tokenizer.device))
    found = np.empty((len(rows), min(NEIGHBOURS, len(sample))), np.int64)
    for part in tokenizer.tiles(len(rows)):
        own = torch.from_numpy(place[rows[part]]).to(corpus.device)
        inside = (own != NONE).nonzero()[:, 0]
        queries = as_tensor(vectors[rows[part]], corpus.device)
        places = scan(queries, corpus, NEIGHBOURS, exclude=(inside, own[inside]))[1].cpu().numpy()
        found[part] = np.where(places >= 0, sample[places], rows[part, None])
    return found
