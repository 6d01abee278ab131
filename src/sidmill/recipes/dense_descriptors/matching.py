"""Matching two images whose view is known: undo it, keep the mutual nearest neighbours, and refine them.

A view is the 2 × 2 matrix, in float64, that takes a small step in the first image to the same step in the second.
Every method takes its keypoints from scikit-image's SIFT, at its default settings.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from sidmill.errors import InputError
from sidmill.recipes.dense_descriptors.params import MatchParams
from sidmill.recipes.dense_descriptors.warps import (
    blur,
    fine_warp,
    grey,
    pixel_grid,
    project,
    resize,
    sample,
    size,
    warp,
)

SAME_VIEW = torch.eye(2, dtype=torch.float64)


class Sift(NamedTuple):
    """A keypoint has a row for each of its dominant orientations."""

    points: Tensor  # (rows, 2)
    histograms: Tensor  # (rows, 128)

    @property
    def keypoints(self) -> Tensor:
        """Each position once."""
        return self.points.unique(dim=0) if len(self.points) else self.points


def sift(image: Tensor) -> Sift:
    """For an image in 0 to 1. A blank one has no keypoints."""
    try:
        from skimage.feature import SIFT
    except ModuleNotFoundError:
        raise InputError('Finding keypoints needs scikit-image. Install "sidmill[dense-descriptors]".') from None

    found = SIFT()
    try:
        found.detect_and_extract(grey(image)[0].cpu().numpy())
    except RuntimeError:  # raised when it finds no keypoints
        return Sift(image.new_empty(0, 2), image.new_empty(0, 128))
    # It doubles the image first, and then only halves the positions, which leaves them a quarter of a pixel too far.
    points = torch.from_numpy(found.positions).flip(1) - 0.25
    return Sift(points.to(image), torch.from_numpy(found.descriptors).to(image))


Describe = Callable[[Tensor, Tensor], Tensor]  # an image and (count, 2) points → (count, dimensions) unit vectors

REFINED_AT_ONCE = 2**18  # candidate points


class Features(NamedTuple):
    """An image in 0 to 1, and its (count, 2) keypoints."""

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


def alike(first: Features, second: Features) -> tuple[Features, Features]:
    """Both in grey, if either is."""
    if len(first.image) == len(second.image):
        return first, second
    return first._replace(image=grey(first.image)), second._replace(image=grey(second.image))


def transformed(features: Features, matrix: Tensor) -> Features:
    """The image and its points under a 2 × 2 `matrix` that enlarges nothing, on a canvas that holds all of it."""
    longest, shortest = torch.linalg.svdvals(matrix).tolist()
    image, homography = resize(features.image, round(longest, 9))
    if not torch.allclose(rest := matrix / longest, SAME_VIEW, atol=1e-9):
        turn = torch.block_diag(rest.float(), torch.ones(1))
        corners = project(turn, pixel_grid(2, 2) * (size(image) - 1))
        turn[:2, 2] = -corners.amin(0)
        width, height = (corners.amax(0) - corners.amin(0) + 1).round().int().tolist()
        image = (fine_warp if shortest < 0.7 * longest else warp)(image, turn, height, width)
        homography = turn @ homography
    return Features(image, project(homography, features.points))


def common_frame(view: Tensor) -> tuple[Tensor, Tensor]:
    """A matrix for each image, under which they look alike. Along each axis, the one with more detail is shrunk."""
    after, stretches, before = torch.linalg.svd(view)
    return after * stretches.clamp(max=1) @ before, after / stretches.clamp(min=1) @ after.T


def multiscale(describe: Describe, scales: Sequence[float]) -> Describe:
    """The descriptors at all `scales`, end to end."""

    def at_all_scales(image: Tensor, points: Tensor) -> Tensor:
        copies = (resize(image, scale) for scale in scales)
        parts = [describe(copy, project(homography, points)) for copy, homography in copies]
        return torch.cat(parts, 1) / len(scales) ** 0.5

    return at_all_scales


def strength(features: Features, contrast: float) -> Tensor:
    """From 0 at a point on flat ground to 1 where the contrast around it is far above `contrast` × the image's."""
    image = grey(features.image)
    small, homography = resize(image, 1 / 3)
    moments = blur(torch.cat([small, small.square()]), 2)
    mean, square = sample(moments[None], project(homography, features.points)[None])[0].unbind(1)
    variance = (square - mean.square()).clamp(min=0)
    return (variance / (variance + contrast**2 * image.var() + 1e-12)).sqrt()


def match(describe: Describe, first: Features, second: Features, view: Tensor, params: MatchParams) -> Matches:
    """The mutual nearest keypoints, best first, once `view` is undone. No match is filtered by its position.

    With `params.contrast`, each descriptor's length is its `strength`, and nearness is Euclidean. A keypoint with no
    true match is then nearest to some faint keypoint's short descriptor, and stays unmatched: a soft cut on the score.
    """
    frames = [transformed(*each) for each in zip((first, second), common_frame(view), strict=True)]
    one, other = (multiscale(describe, params.scales)(*frame) for frame in frames)
    if params.contrast:
        x, y = (
            each * strength(frame, params.contrast)[:, None] for each, frame in zip((one, other), frames, strict=True)
        )
        # With two more columns, the product of two rows is minus half their squared distance.
        x = torch.column_stack([x, -x.square().sum(1) / 2, x.new_ones(len(x))])
        y = torch.column_stack([y, y.new_ones(len(y)), -y.square().sum(1) / 2])
        rows, columns, _ = mutual_nearest(x, y)
    else:
        rows, columns, _ = mutual_nearest(one, other)
    return _best_first(first.points[rows], second.points[columns], (one[rows] * other[columns]).sum(1))


def refine(
    describe: Describe, images: tuple[Tensor, Tensor], matches: Matches, view: Tensor, params: MatchParams
) -> Matches:
    """Move each second point to the place nearby that is most like the first. No match is added or dropped.

    A detector seldom fires on just the same spot in both images, but a dense descriptor can be read anywhere.
    """
    if not params.refine or not len(matches.first):
        return matches
    one, other = common_frame(view)
    offsets = pixel_grid(2 * params.refine + 1, 2 * params.refine + 1).to(matches.second) - params.refine
    lengths, order = offsets.norm(dim=1).sort(stable=True)  # so that of equals, the nearest wins
    steps = offsets[order[lengths <= params.refine]] @ other.inverse().T.to(offsets)
    places = (matches.second[:, None] + steps).clamp(min=0).minimum(size(images[1]).to(steps) - 1)
    first = transformed(Features(images[0], matches.first), one)
    image, candidates = transformed(Features(images[1], places), other)
    sums, count = places.new_zeros(places.shape[:2]), REFINED_AT_ONCE // places.shape[1]
    for at_scale in (multiscale(describe, [scale]) for scale in params.scales):
        parts = (each.split(count) for each in (sums, at_scale(*first), candidates))
        for total, own, near in zip(*parts, strict=True):
            total += (at_scale(image, near.flatten(0, 1)).unflatten(0, near.shape[:2]) @ own[:, :, None])[..., 0]
    best, chosen = sums.max(1)
    return _best_first(matches.first, places[torch.arange(len(places)), chosen], best / len(params.scales))


def _best_first(first: Tensor, second: Tensor, scores: Tensor) -> Matches:
    order = scores.argsort(descending=True, stable=True)
    return Matches(first[order], second[order], scores[order])
