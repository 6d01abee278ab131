"""A flat map of the catalog: an island for each first code, with like codes near each other."""

from dataclasses import dataclass

import numpy as np

STEPS = 160
NEAR_CODES = 8  # how many other codes each is drawn towards
FILL = 0.36  # the share of the map that islands cover
ASPECT = 1.5  # the map's width over its height


@dataclass(frozen=True)
class Layout:
    """Places are within (0, 0) and (ASPECT, 1)."""

    centres: np.ndarray  # (islands, 2)
    radii: np.ndarray  # (islands,): an island's area is in proportion to its items
    points: np.ndarray  # (items, 2)


def lay_out(vectors: np.ndarray, island: np.ndarray, sizes: np.ndarray) -> Layout:
    """`island` numbers each vector's first code from 0. `sizes` are those codes' item counts in the whole catalog."""
    vectors = vectors.astype(np.float32)
    vectors /= np.abs(vectors).max() or 1
    vectors -= vectors.mean(0)
    members = np.zeros((len(sizes), len(vectors)), np.float32)
    members[island, np.arange(len(vectors))] = 1
    means = members @ vectors / members.sum(1, keepdims=True)
    gram = (means @ means.T).astype(np.float64)
    pull = _affinities(gram)
    radii = np.sqrt(FILL * ASPECT / np.pi * sizes / sizes.sum())
    centres = _apart(_embedded(gram, pull), radii)

    # An item lies on the side of its island that faces the codes that it is most like.
    leaning = (vectors @ means.T - gram[island].astype(np.float32)) * pull[island].astype(np.float32)
    towards = leaning @ centres - leaning.sum(1, keepdims=True) * centres[island]
    points = centres[island] + radii[island, None] * _in_discs(towards, island)
    low, high = (centres - radii[:, None]).min(0), (centres + radii[:, None]).max(0)
    scale = ((ASPECT, 1) / (high - low)).min()
    shift = np.array([ASPECT, 1]) / 2 - (low + high) / 2 * scale
    return Layout(centres * scale + shift, radii * scale, points * scale + shift)


def _affinities(gram: np.ndarray) -> np.ndarray:
    """Symmetric weights that sum to 1, and fall with one code's rank among the other's nearest."""
    distances = np.diag(gram)[None] - 2 * gram
    np.fill_diagonal(distances, np.inf)
    ranks = distances.argsort(1, kind="stable").argsort(1)
    weights = np.exp(-2 * ranks / NEAR_CODES)
    np.fill_diagonal(weights, 0)
    weights[weights < 1e-6] = 0  # float32 is slow on very small numbers
    return (weights + weights.T) / (2 * weights.sum() or 1)


def _embedded(gram: np.ndarray, pull: np.ndarray) -> np.ndarray:
    """t-SNE from the first two principal components, stretched over the map."""
    count = len(gram)
    if count < 3:
        return np.array([[0.4, 0.5], [ASPECT - 0.4, 0.5]])[:count]
    axes = np.linalg.eigh(gram)[1][:, :-3:-1]
    axes *= np.sign(axes[np.abs(axes).argmax(0), [0, 1]])
    places = (axes + np.random.default_rng(0).normal(0, 1e-3, axes.shape)).astype(np.float32)
    speed, pull = np.zeros_like(places), pull.astype(np.float32)
    for step in range(STEPS):
        closeness = 1 / (1 + _squared_distances(places))
        np.fill_diagonal(closeness, 0)
        force = ((3 if step < STEPS / 4 else 1) * pull - closeness / closeness.sum()) * closeness
        speed = 0.8 * speed + count / 3 * (force @ places - force.sum(1, keepdims=True) * places)
        places += speed
    spread = places - places.min(0)
    even = spread.argsort(0, kind="stable").argsort(0) / (count - 1)
    return (spread / np.maximum(spread.max(0), 1e-9) + 3 * even) / 4 * (ASPECT, 1)


def _apart(centres: np.ndarray, radii: np.ndarray) -> np.ndarray:
    """Push overlapping islands off each other."""
    wanted = 1.15 * (radii[:, None] + radii)
    np.fill_diagonal(wanted, 0)
    for _ in range(40):
        distances = np.sqrt(_squared_distances(centres)) + 1e-9
        push = np.maximum(wanted - distances, 0) / distances / 3
        centres = centres + push.sum(1, keepdims=True) * centres - push @ centres
    return centres


def _squared_distances(places: np.ndarray) -> np.ndarray:
    x, y = places.T.copy()
    return np.square(x[:, None] - x) + np.square(y[:, None] - y)


def _in_discs(offsets: np.ndarray, island: np.ndarray) -> np.ndarray:
    """Spread each island's offsets evenly over the unit disc, keeping their order by angle and by length."""
    counts = np.bincount(island)

    def shares(values: np.ndarray) -> np.ndarray:
        order, ranks = np.lexsort([values, island]), np.empty(len(values))
        ranks[order] = np.arange(len(values)) - (np.cumsum(counts) - counts)[island[order]]
        return (ranks + 0.5) / counts[island]

    angles = 2 * np.pi * shares(np.arctan2(offsets[:, 1], offsets[:, 0])) - np.pi
    lengths = np.sqrt(shares(np.hypot(*offsets.T))) * (counts[island] > 1)
    return np.stack([np.cos(angles), np.sin(angles)], 1) * lengths[:, None]
