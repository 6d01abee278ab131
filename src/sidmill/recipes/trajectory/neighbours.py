"""Which other agents the network sees: the nearest eight, or where lanes are known, the eight around the target."""

import numpy as np
from scipy.spatial import KDTree

from sidmill.recipes.trajectory.tracks import NEIGHBOURS, Layout


def neighbours(frame: np.ndarray, points: np.ndarray, layout: Layout) -> np.ndarray:
    """For each row, the rows of its neighbours in its frame and within reach, with -1 for none.

    `points` are x, y and perhaps the lane. A frame in which any lane is unknown goes by distance alone.
    """
    moment = np.unique(frame, return_inverse=True)[1]
    by_lane = np.zeros(len(frame), bool)
    if points.shape[1] > 2:
        by_lane = np.bincount(moment, np.isnan(points[:, 2]))[moment] == 0
    found = np.empty((len(frame), NEIGHBOURS), np.int64)
    for rows, search in ((np.flatnonzero(by_lane), _by_lane), (np.flatnonzero(~by_lane), _by_distance)):
        if len(rows):
            found[rows] = np.append(rows, -1)[search(moment[rows], points[rows], layout)]
    return found


def _by_distance(moment: np.ndarray, points: np.ndarray, layout: Layout) -> np.ndarray:
    # One tree serves all frames, as a third axis holds them farther apart than the reach.
    places = np.column_stack([points[:, :2] * np.sqrt(layout.weights), moment * 2 * layout.reach])
    found = KDTree(places, balanced_tree=False).query(places, NEIGHBOURS + 1, distance_upper_bound=layout.reach)[1]
    itself = found == np.arange(len(found))[:, None]  # not always the first, as agents can share a point
    itself[:, -1] |= ~itself.any(1)
    others = found[~itself].reshape(-1, NEIGHBOURS)
    return np.where(others < len(found), others, -1)


def _by_lane(moment: np.ndarray, points: np.ndarray, layout: Layout) -> np.ndarray:
    """The vehicles ahead and behind, and in each adjacent lane the nearest one with those ahead of it and behind it."""
    lane, y = points[:, 2] - points[:, 2].min(), points[:, 1]
    queue = moment * (lane.max() + 2) + lane  # one for each frame and lane, with a gap between frames
    keys = queue + 1j * y  # complex numbers sort by their real part, and then by the imaginary one
    order = keys.argsort(kind="stable")
    padded = np.append(order, [-1, -1])  # so that places up to two past either end hold no row

    def in_queue(places: np.ndarray, side: int) -> np.ndarray:
        rows = padded[places]
        return np.where(queue[rows] == queue[:, None] + side, rows, -1)

    found = [in_queue(order.argsort()[:, None] + [-1, 1], 0)]
    for side in (-1, 1):
        places = np.searchsorted(keys[order], keys + side)[:, None] + [-1, 0]
        rows = in_queue(places, side)
        closest = places[:, 0] + np.where(rows < 0, np.inf, np.abs(y[rows] - y[:, None])).argmin(1)
        found.append(in_queue(closest[:, None] + [-1, 0, 1], side))
    rows = np.hstack(found)
    squared = sum(
        weight * (axis[rows] - axis[:, None]) ** 2 for weight, axis in zip(layout.weights, points.T[:2], strict=True)
    )
    return np.where(squared < layout.reach**2, rows, -1)
