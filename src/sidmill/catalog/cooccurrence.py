"""Which items occur near each other in a log. The IDs' behaviour blend, the recommender and item-kNN all count this."""

from typing import TYPE_CHECKING

import numpy as np

from sidmill.catalog.log import Log

if TYPE_CHECKING:
    from scipy import sparse


def cooccurrence(interactions: Log, items: int, window: int, counted: np.ndarray | None = None) -> "sparse.csr_array":
    """(items, items): at [later, earlier], how often a user had the one at most `window` interactions after the other.

    A pair that lies `gap` orders apart counts 1 / sqrt(gap), times the geometric mean of any weights it has.
    Two lines of one order count a half each way, and in a long order a line meets a sample of the others.
    Rows outside the mask `counted` are in no pair, but still add to the gaps. No item is paired with itself.
    """
    from scipy import sparse

    user, item, roots = interactions.user, interactions.item, _root_weights(interactions)
    order = interactions.order_starts.cumsum(dtype=np.uint32)
    by_gap = np.array([0.5, *(gap**-0.5 for gap in range(1, window + 1))], np.float32)
    counts = sparse.csr_array((items, items), dtype=np.float32)
    for gap in range(1, window + 1):
        pairs = (user[gap:] == user[:-gap]) & (item[gap:] != item[:-gap])
        if counted is not None:
            pairs &= counted[gap:] & counted[:-gap]
        later, earlier, apart = item[gap:][pairs], item[:-gap][pairs], (order[gap:] - order[:-gap])[pairs]
        weights = by_gap[apart] * roots[gap:][pairs] * roots[:-gap][pairs]
        counts = counts + sparse.csr_array((weights, (later, earlier)), shape=counts.shape)
        if (same := apart == 0).any():
            counts = counts + sparse.csr_array((weights[same], (earlier[same], later[same])), shape=counts.shape)
    return counts


def _root_weights(interactions: Log) -> np.ndarray:
    if (weights := interactions.weight) is None:
        return np.ones(len(interactions), np.float32)
    return np.sqrt(weights / weights.mean(), dtype=np.float32)
