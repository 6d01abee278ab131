"""Recall and NDCG by item, for each case, and how sure their mean is."""

import numpy as np

from sidmill.params.recommender import CUTOFFS
from sidmill.recommender.histories import Histories

NAMES = tuple(f"{metric}_{cutoff}" for metric in ("recall", "ndcg") for cutoff in CUTOFFS)
PLACES = max(CUTOFFS)
DISCOUNTS = 1 / np.log2(np.arange(PLACES) + 2)


def gains(ranked: np.ndarray, wanted: Histories, groups: np.ndarray | None = None) -> dict[str, np.ndarray]:
    """Each metric for each case. `ranked` is (cases, places), best first, and `wanted` has a set of items for each.

    `groups` numbers the items' IDs, for a model that cannot tell apart the items that share one. A place then counts by
    the chance that the item shown for its ID is a wanted one.
    """
    ranked = ranked[:, :PLACES]
    if groups is None:
        groups = np.arange(max(ranked.max(initial=0), wanted.items.max(initial=0)) + 1)
    size = len(groups)
    owner, items = np.divmod(wanted.pairs(size), size)
    pairs, asked = np.sort(owner * size + groups[items]), np.arange(len(ranked))[:, None] * size + groups[ranked]
    found = np.searchsorted(pairs, asked, "right") - np.searchsorted(pairs, asked)
    hits, sizes = (ranked >= 0) * found / np.bincount(groups)[groups[ranked]], np.bincount(owner)
    recalls = {f"recall_{k}": hits[:, :k].sum(1) / sizes for k in CUTOFFS}
    discounted, ideal = hits * DISCOUNTS[: hits.shape[1]], DISCOUNTS.cumsum()
    return recalls | {f"ndcg_{k}": discounted[:, :k].sum(1) / ideal[sizes.clip(max=k) - 1] for k in CUTOFFS}


def margin(values: np.ndarray, users: np.ndarray) -> float:
    """Half the 95% interval of the mean of `values`. One user's cases count as one draw. With one user it is 1."""
    sums = np.bincount(np.unique(users, return_inverse=True)[1], values - values.mean())
    return 1.0 if len(sums) < 2 else float(1.96 * sums.std(ddof=1) * np.sqrt(len(sums)) / len(values))
