"""Matching two images: undo the rotation and zoom between them, keep the mutual nearest neighbours, and refine them.

Every method takes its keypoints from scikit-image's SIFT, at its default settings.
"""

import cmath
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sidmill.errors import InputError
from sidmill.recipes.arrays import given, given_shape
from sidmill.recipes.dense_descriptors.network import ConvMixer
from sidmill.recipes.dense_descriptors.params import DenseDescriptorParams, MatchParams
from sidmill.recipes.dense_descriptors.warps import fit, normalize_range, pixel_grid, project, resize, warp

MIN_SIDE = 16


class Sift(NamedTuple):
    """A keypoint has a row for each of its dominant orientations."""

    points: Tensor  # (rows, 2)
    histograms: Tensor  # (rows, 128)

    @property
    def keypoints(self) -> Tensor:
        """Each position once."""
        return self.points.unique(dim=0) if len(self.points) else self.points


def sift(image: Tensor) -> Sift:
    """For a grey image in 0 to 1. A blank one has no keypoints."""
    try:
        from skimage.feature import SIFT
    except ModuleNotFoundError:
        raise InputError('Finding keypoints needs scikit-image. Install "sidmill[dense-descriptors]".') from None

    found = SIFT()
    try:
        found.detect_and_extract(image.cpu().numpy())
    except RuntimeError:  # raised when it finds no keypoints
        return Sift(image.new_empty(0, 2), image.new_empty(0, 128))
    # It doubles the image first, and then only halves the positions, which leaves them a quarter of a pixel too far.
    points = torch.from_numpy(found.positions).flip(1) - 0.25
    return Sift(points.to(image), torch.from_numpy(found.descriptors).to(image))


Describe = Callable[[Tensor, Tensor], Tensor]  # an image and (count, 2) points → (count, dimensions) unit vectors

SEARCH_SIDE = 256  # the search runs on copies of about this size
SEARCH_POINTS = 400
REFINED_AT_ONCE = 2**18  # candidate points
VOTE_RADIUS, MEAN_RADIUS = 0.3, 0.5  # distances from a view, as shares of its length


class Features(NamedTuple):
    """A grey image in 0 to 1, and its (count, 2) keypoints."""

    image: Tensor
    points: Tensor


class Matches(NamedTuple):
    first: Tensor  # (count, 2) points
    second: Tensor
    scores: Tensor  # cosines


def mutual_nearest(first: Tensor, second: Tensor, block: int = 1024) -> tuple[Tensor, Tensor, Tensor]:
    """The rows of `first` and of `second` that have their largest product with each other, and that product."""

    def nearest(queries: Tensor, others: Tensor) -> tuple[Tensor, Tensor]:
        scores, rows = zip(*((part @ others.T).max(1) for part in queries.split(block)), strict=True)
        return torch.cat(scores), torch.cat(rows)

    rows = torch.arange(len(first), device=first.device)
    if not len(first) or not len(second):
        return rows[:0], rows[:0], first.new_empty(0)
    scores, forward = nearest(first, second)
    chosen, place = forward.unique(return_inverse=True)
    mutual = nearest(second[chosen], first)[1][place] == rows
    return rows[mutual], forward[mutual], scores[mutual]


def describe_keypoints(describe: Describe, features: Features, scale: float, angle: float = 0.0) -> Tensor:
    """The descriptors of the keypoints, in a copy of the image that is shrunk to `scale` and turned by `angle`."""
    image, homography = resize(features.image, scale)
    if angle:
        cos, sin = math.cos(angle), math.sin(angle)
        turn = torch.tensor([[cos, -sin, 0], [sin, cos, 0], [0, 0, 1]])
        corners = project(turn, pixel_grid(2, 2) * (torch.tensor(image.shape[::-1]) - 1))
        turn[:2, 2] = -corners.amin(0)
        width, height = (corners.amax(0) - corners.amin(0) + 1).round().int().tolist()
        image, homography = warp(image, turn, height, width), turn @ homography
    return describe(image, project(homography, features.points))


def _scales(zoom: float) -> tuple[float, float]:
    """By how much to shrink each image, if the second shows the scene `zoom` times as large as the first."""
    return min(1.0, zoom), min(1.0, 1 / zoom)


def find_view(describe: Describe, first: Features, second: Features, params: MatchParams) -> complex:
    """The zoom × exp(i × angle) that takes the first image to the second.

    Small copies are matched under each rotation and zoom. Any two matches imply a rotation and zoom of their own, and
    vote for the view if they are close to it. The view with the most votes is then moved to the mean of those near it.
    """
    if (params.rotations == 1 and params.max_zoom == 1) or not len(first.points) or not len(second.points):
        return 1
    steps = math.ceil(2 * math.log2(params.max_zoom))  # of √2 at most
    zooms = [params.max_zoom ** (step / max(1, steps)) for step in range(-steps, steps + 1)]
    base = min(1.0, SEARCH_SIDE / min(first.image.numel(), second.image.numel()) ** 0.5)
    points = [_subsample(first.points), _subsample(second.points)]
    copies = zip((resize(first.image, base), resize(second.image, base)), points, strict=True)
    one, other = (Features(image, project(homography, own)) for (image, homography), own in copies)
    upright = {scale: describe_keypoints(describe, other, scale) for scale in {_scales(zoom)[1] for zoom in zooms}}

    best, most, ratios = complex(1), 0, torch.empty(0)
    for angle in (math.tau * turn / params.rotations for turn in range(params.rotations)):
        turned = {
            scale: describe_keypoints(describe, one, scale, angle) for scale in {_scales(zoom)[0] for zoom in zooms}
        }
        for zoom in zooms:
            rows, columns, _ = mutual_nearest(turned[_scales(zoom)[0]], upright[_scales(zoom)[1]])
            view, implied = cmath.rect(zoom, angle), _implied_views(points[0][rows], points[1][columns])
            if (votes := int(((implied / view - 1).abs() < VOTE_RADIUS).sum())) > most:
                best, most, ratios = view, votes, implied
    # Under a tilt the votes lie on a circle. A wider window takes in all of it, and moves to its centre.
    for _ in range(3):
        if len(near := ratios[(ratios / best - 1).abs() < MEAN_RADIUS]):
            best = complex(near.mean())
    return best


def _subsample(points: Tensor) -> Tensor:
    return points[torch.linspace(0, len(points) - 1, min(len(points), SEARCH_POINTS)).long()]


def _implied_views(first: Tensor, second: Tensor) -> Tensor:
    """For each two matches, the line between them in the second image over that in the first, as complex numbers."""
    one, other = (torch.view_as_complex(points.cpu().contiguous()) for points in (first, second))
    left, right = torch.triu_indices(len(one), len(one), 1)
    return (other[left] - other[right]) / (one[left] - one[right])


def _multiscale(describe: Describe, scales: Sequence[float]) -> Describe:
    """The descriptors at all `scales`, end to end."""

    def at_all_scales(image: Tensor, points: Tensor) -> Tensor:
        copies = (resize(image, scale) for scale in scales)
        return torch.cat([describe(copy, project(homography, points)) for copy, homography in copies], 1)

    return at_all_scales


def match(describe: Describe, first: Features, second: Features, view: complex, scales: Sequence[float]) -> Matches:
    """The mutual nearest keypoints, best first, once `view` is undone. No match is filtered by position or score."""
    (one, other), pooled = _scales(abs(view)), _multiscale(describe, scales)
    rows, columns, sums = mutual_nearest(
        describe_keypoints(pooled, first, one, cmath.phase(view)), describe_keypoints(pooled, second, other)
    )
    return _best_first(first.points[rows], second.points[columns], sums / len(scales))


def refine(
    describe: Describe, images: tuple[Tensor, Tensor], matches: Matches, view: complex, params: MatchParams
) -> Matches:
    """Move each second point to the place nearby that is most like the first. No match is added or dropped.

    A detector seldom fires on just the same spot in both images, but a dense descriptor can be read anywhere.
    """
    if not params.refine or not len(matches.first):
        return matches
    one, other = _scales(abs(view))
    offsets = pixel_grid(2 * params.refine + 1, 2 * params.refine + 1).to(matches.second) - params.refine
    lengths, order = offsets.norm(dim=1).sort(stable=True)  # so that of equals, the nearest wins
    last = matches.second.new_tensor(images[1].shape[::-1]) - 1
    places = (matches.second[:, None] + offsets[order[lengths <= params.refine]] / other).clamp(min=0).minimum(last)
    sums, size = places.new_zeros(places.shape[:2]), REFINED_AT_ONCE // places.shape[1]
    for pooled in (_multiscale(describe, [scale]) for scale in params.scales):
        wanted = describe_keypoints(pooled, Features(images[0], matches.first), one, cmath.phase(view))
        for total, own, near in zip(sums.split(size), wanted.split(size), places.split(size), strict=True):
            found = describe_keypoints(pooled, Features(images[1], near.flatten(0, 1)), other)
            total += (found.unflatten(0, near.shape[:2]) @ own[:, :, None])[..., 0]
    best, chosen = sums.max(1)
    return _best_first(matches.first, places[torch.arange(len(places)), chosen], best / len(params.scales))


def _best_first(first: Tensor, second: Tensor, scores: Tensor) -> Matches:
    order = scores.argsort(descending=True, stable=True)
    return Matches(first[order], second[order], scores[order])


LUMA = (0.299, 0.587, 0.114)
MAX_KEYPOINTS = 100_000


@torch.no_grad()
def predict(net: ConvMixer, params: DenseDescriptorParams, inputs: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """`image1` and `image2`, and perhaps `keypoints1` and `keypoints2` → `points1`, `points2` and `scores`."""
    (first, first_back), (second, second_back) = (_features(inputs, number, params.data.max_side) for number in (1, 2))
    view = find_view(net.describe, first, second, params.match)
    matches = match(net.describe, first, second, view, params.match.scales)
    if "keypoints2" not in inputs:  # the caller's keypoints are not moved
        matches = refine(net.describe, (first.image, second.image), matches, view, params.match)
    return {
        "points1": project(first_back, matches.first).numpy(),
        "points2": project(second_back, matches.second).numpy(),
        "scores": matches.scores.numpy(),
    }


def _features(inputs: Mapping[str, Any], number: int, max_side: int) -> tuple[Features, Tensor]:
    """With the homography back to the image as it was given."""
    whole = _grey(inputs, f"image{number}")
    image, shrinking = fit(normalize_range(whole), max_side)
    if min(image.shape) < MIN_SIDE:
        raise InputError(f'"image{number}" has shape {tuple(whole.shape)}. It is too small or too narrow to match.')
    if (name := f"keypoints{number}") not in inputs:
        return Features(image, sift(image).keypoints), shrinking.inverse()
    points = given(inputs, name, "count", 2)
    if len(points) > MAX_KEYPOINTS:
        raise InputError(f'"{name}" has {len(points):,} points, and the limit is {MAX_KEYPOINTS:,}.')
    if ((points < -0.5) | (points > torch.tensor(whole.shape[::-1]) - 0.5)).any():
        raise InputError(f'"{name}" has a point outside its image. A point is (x, y): the column, then the row.')
    return Features(image, project(shrinking, points)), shrinking.inverse()


def _grey(inputs: Mapping[str, Any], name: str) -> Tensor:
    if len(given_shape(inputs, name)) < 3:
        return given(inputs, name, "height", "width")
    image = given(inputs, name, "height", "width", "channels")
    if image.shape[2] not in (1, 3, 4):
        raise InputError(f'"{name}" has shape {tuple(image.shape)}. Its last axis must be grey, RGB or RGBA.')
    return image[..., 0] if image.shape[2] == 1 else image[..., :3] @ torch.tensor(LUMA)
