"""Finding the view between two images: the rotation, zoom and tilt that matching then undoes."""

import cmath
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from sidmill.recipes.dense_descriptors.matching import (
    SAME_VIEW,
    Describe,
    Features,
    Matches,
    match,
    mutual_nearest,
    transformed,
)
from sidmill.recipes.dense_descriptors.params import MatchParams

SEARCH_SIDE, SEARCH_POINTS = 256, 400  # the vote runs on copies of about this size, with this many keypoints
VOTE_RADIUS, MEAN_RADIUS = 0.3, 0.5  # distances from a view, as shares of its length
VOTE_ZOOM = 2  # how far one vote searches, where others may follow
FIT_SIDE, FIT_POINTS, FIT_MATCHES = 400, 3000, 150
FIT_RADIUS = 0.02  # how far from an affine map a match may lie, as a share of the matches' extent
ENOUGH = 0.4  # the share of the best matches that must fit a view, for the search to end early
TILT_DIRECTIONS = 6


def find_view(describe: Describe, first: Features, second: Features, params: MatchParams) -> Tensor:
    """The rotation and zoom come from a vote, and the tilt from an affine map through the matches that they give.

    If few matches fit that map, all is done again from the next of `_starts`.
    """
    if not len(first.points) or not len(second.points):
        return SAME_VIEW
    if params.max_tilt == 1:
        return _vote(describe, first, second, params, (SEARCH_POINTS, SEARCH_POINTS))
    nearby = params.model_copy(update={"max_zoom": min(params.max_zoom, VOTE_ZOOM), "scales": (1,)})
    best, most = SAME_VIEW, -1.0
    for before, after in _starts(params):
        images = transformed(first, before), transformed(second, after)
        one, other = _small_copies(*images, FIT_SIDE, (FIT_POINTS, FIT_POINTS))
        # The vote needs keypoints as dense in a wide shot as in the close-up that was shrunk to its scale.
        scales = [float(torch.linalg.matrix_norm(matrix, 2)) for matrix in (before, after)]
        view = _vote(
            describe, one, other, nearby, [round(SEARCH_POINTS * (each / min(scales)) ** 2) for each in scales]
        )
        for _ in range(2):
            view, share = _fit_affine(match(describe, one, other, view, nearby), view)
        if share > most:
            best, most = after.inverse() @ view @ before, share
        if most >= ENOUGH:
            break
    return best


def _starts(params: MatchParams) -> Iterator[tuple[Tensor, Tensor]]:
    """Matrices for the two images: as they are, each shrunk in turn, and the first foreshortened in each direction."""
    yield SAME_VIEW, SAME_VIEW
    if params.max_zoom > VOTE_ZOOM:
        shrunk = SAME_VIEW / params.max_zoom**0.75
        yield from ((shrunk, SAME_VIEW), (SAME_VIEW, shrunk))
    squeeze = SAME_VIEW.new_tensor([1, params.max_tilt ** (-2 / 3)])  # descriptors bridge the rest, up and down
    for step in range(TILT_DIRECTIONS):
        turn = _matrix(cmath.rect(1, math.pi * step / TILT_DIRECTIONS))
        yield turn * squeeze @ turn.T, SAME_VIEW


def _matrix(view: complex) -> Tensor:
    """Of zoom × exp(i × angle)."""
    return SAME_VIEW.new_tensor([[view.real, -view.imag], [view.imag, view.real]])


def _small_copies(first: Features, second: Features, side: int, counts: Sequence[int]) -> list[Features]:
    """Shrunk alike, so that the view stays the same, and with at most `counts` keypoints."""
    scale = min(1.0, side / min(first.image[0].numel(), second.image[0].numel()) ** 0.5)
    return [
        transformed(Features(image, points[_spread(len(points), count)]), scale * SAME_VIEW)
        for (image, points), count in zip((first, second), counts, strict=True)
    ]


def _spread(total: int, count: int) -> Tensor:
    return torch.linspace(0, total - 1, min(total, count)).long()


def _vote(describe: Describe, first: Features, second: Features, params: MatchParams, counts: Sequence[int]) -> Tensor:
    """The rotation and zoom that take the first image to the second.

    Small copies are matched under each rotation and zoom. Any two matches imply a rotation and zoom of their own, and
    vote for the view if they are close to it. The view with the most votes is then moved to the mean of those near it.
    """
    if params.rotations == 1 and params.max_zoom == 1:
        return SAME_VIEW
    steps = math.ceil(2 * math.log2(params.max_zoom))  # of √2 at most
    zooms = [params.max_zoom ** (step / max(1, steps)) for step in range(-steps, steps + 1)]
    one, other = _small_copies(first, second, SEARCH_SIDE, counts)
    points = first.points[_spread(len(first.points), counts[0])], second.points[_spread(len(second.points), counts[1])]
    upright = {zoom: describe(*transformed(other, SAME_VIEW / zoom)) for zoom in zooms if zoom >= 1}

    best, most, ratios = complex(1), 0, torch.empty(0)
    for angle in (math.tau * turn / params.rotations for turn in range(params.rotations)):
        turned = {zoom: describe(*transformed(one, _matrix(cmath.rect(zoom, angle)))) for zoom in zooms if zoom <= 1}
        for zoom in zooms:
            rows, columns, _ = mutual_nearest(turned[min(zoom, 1)], upright[max(zoom, 1)])
            view, implied = cmath.rect(zoom, angle), _implied_views(points[0][rows], points[1][columns])
            if (votes := int(((implied / view - 1).abs() < VOTE_RADIUS).sum())) > most:
                best, most, ratios = view, votes, implied
    # Under a tilt the votes lie on a circle. A wider window takes in all of it, and moves to its centre.
    for _ in range(3):
        if len(near := ratios[(ratios / best - 1).abs() < MEAN_RADIUS]):
            best = complex(near.mean())
    return _matrix(best)


def _implied_views(first: Tensor, second: Tensor) -> Tensor:
    """For each two matches, the line between them in the second image over that in the first, as complex numbers."""
    one, other = (torch.view_as_complex(points.cpu().contiguous()) for points in (first, second))
    left, right = torch.triu_indices(len(one), len(one), 1)
    return (other[left] - other[right]) / (one[left] - one[right])


def _fit_affine(matches: Matches, view: Tensor, trials: int = 1000) -> tuple[Tensor, float]:
    """By RANSAC, the view that most of the best matches fit, and their share. It is `view` if none near that fits."""
    first, second = (points[:FIT_MATCHES].cpu().double() for points in matches[:2])
    if len(first) < 6:
        return view, 0.0
    sources = torch.column_stack([first, first.new_ones(len(first))])
    triples = torch.randint(len(first), (trials, 3), generator=torch.Generator().manual_seed(0))
    maps = torch.linalg.solve_ex(sources[triples], second[triples]).result.nan_to_num(0, 0, 0)  # (trials, 3, 2)
    radius = max(2.0, FIT_RADIUS * float((second.amax(0) - second.amin(0)).norm()))
    fits = ((sources @ maps - second).norm(dim=2) < radius) & _near(maps[:, :2].mT, view)[:, None]
    inliers = fits[fits.sum(1).argmax()]
    if inliers.sum() < 6:
        return view, 0.0
    fitted = (sources[inliers].pinverse() @ second[inliers])[:2].T
    return (fitted, int(inliers.sum()) / max(len(first), FIT_MATCHES // 3)) if _near(fitted, view) else (view, 0.0)


def _near(views: Tensor, view: Tensor) -> Tensor:
    """Whether descriptors could have matched under `view`, were one of `views` the true one."""
    return torch.linalg.matrix_norm(views @ view.inverse() - SAME_VIEW, 2) < 0.75
