"""The two losses.

The ranking loss is 1 − the average precision with which a pixel ranks its true match first. The pyramid loss is
unsupervised: a large patch should have one match, on which all of its parts agree.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from sidmill.recipes.dense_descriptors.network import DIMENSIONS, STRIDE, unit
from sidmill.recipes.dense_descriptors.warps import pixel_grid, project

BINS = 20
POSITIVE_RADIUS = 2.5
RING = (3, 7)  # a match is right within 3 pixels, and its nearest rivals lie just beyond
AREA_PER_POINT = 36  # pixels
DISTRACTORS = 320  # from the step's own batch
MARGIN = 24  # a point any nearer to a view's border would lack much of its surroundings


def _middle(side: int) -> tuple[int, int]:
    """Where the part of a view that the losses use begins, and its side."""
    margin = min(MARGIN, side // 4)
    return margin, side - 2 * margin


def training_points(side: int, homography: Tensor) -> tuple[Tensor, Tensor]:
    """Points of each first view, and of the second near their true matches, as a detector would find them.

    They come in twins, so that each has a rival on the ring.
    """
    (margin, inner), pairs = _middle(side), len(homography)
    count = inner**2 // (2 * AREA_PER_POINT)

    def moved(points: Tensor, lengths: Tensor) -> Tensor:
        return points + torch.view_as_real(torch.polar(lengths, torch.rand(lengths.shape) * 2 * torch.pi)).to(points)

    points = margin + inner * torch.rand(pairs, count, 2).to(homography)
    points = torch.cat([points, moved(points, torch.empty(pairs, count).uniform_(*RING))], 1)
    return points, moved(project(homography, points), POSITIVE_RADIUS * torch.rand(pairs, 2 * count) ** 2)


def cell_centres(side: int) -> Tensor:
    """The grid that the pyramid loss reads in a view: (rows, columns, 2)."""
    margin, inner = _middle(side)
    across = inner // STRIDE
    return (margin + STRIDE * (pixel_grid(across, across) + 0.5)).unflatten(0, (across, across))


def average_precision(positives: Tensor, negatives: Tensor, bins: int = BINS) -> Tensor:
    """For each row of scores from 0 to 1, its AP, made differentiable by sharing each score between two bins.

    A positive counts as a whole in its own rank. Counting its shares there would pull it to the nearest bin's centre.
    """
    own = _histogram(positives.reshape(-1, 1), bins).unflatten(0, positives.shape)  # (rows, positives, bins)
    hits = 1 + (own.sum(1, keepdim=True) - own).cumsum(2)
    misses = _histogram(negatives, bins).cumsum(1)[:, None]
    return (own * hits / (hits + misses)).sum(2).mean(1)


def _histogram(scores: Tensor, bins: int) -> Tensor:
    """The first bin is centred on 1 and the last on 0. It also takes all that is lower."""
    place = ((1 - scores) * (bins - 1)).clamp(0, bins - 1)
    index = place.detach().clamp(max=bins - 2).long()
    empty = scores.new_zeros(len(scores), bins - 1)
    count, passed_on = empty.scatter_add(1, index, torch.ones_like(place)), empty.scatter_add(1, index, place - index)
    return functional.pad(count - passed_on, (0, 1)) + functional.pad(passed_on, (1, 0))


class RankingLoss(nn.Module):
    """Its state is a memory of descriptors from the latest steps, which serve as further distractors."""

    memory: Tensor

    def __init__(self, memory: int) -> None:
        super().__init__()
        self.register_buffer("memory", torch.zeros(memory, DIMENSIONS))  # zeros score 0, so they rank last

    def forward(self, first: Tensor, second: Tensor, targets: Tensor, places: Tensor, side: int) -> Tensor:
        """For the (pairs, count, 128) descriptors of `training_points`, in views of this side.

        In the second views, `targets` are the true matches of `first`, and `places` are where `second` was read.
        """
        pairs, count, _ = first.shape
        seen = ((places >= 0) & (places <= side - 1)).all(2)
        own = first @ second.mT
        positives = own.diagonal(dim1=1, dim2=2)[seen][:, None]
        rivals = (own * (torch.cdist(targets, places) >= RING[0]))[seen]

        drawn = torch.randperm(pairs * count)[:DISTRACTORS].to(first.device)
        queries, distractors = first[seen], second.flatten(0, 1).index_select(0, drawn)
        elsewhere = seen.nonzero()[:, :1] != drawn // count
        negatives = torch.cat([rivals, queries @ distractors.T * elsewhere, queries @ self.memory.clone().T], 1)
        self.memory.copy_(torch.cat([distractors.detach(), self.memory])[: len(self.memory)])
        return (1 - average_precision(positives, negatives)).sum() / max(1, len(positives))


PATCH = 2  # cells along the side of the smallest patch
POWER = 1.5
EPSILON = 0.03


def correlation(first: Tensor, second: Tensor) -> Tensor:
    """The mean cosine between each patch of `first` and `second` at each position, for two batches of cells.

    The result is (pairs, patch rows, patch columns, rows, columns). A position is that of a patch's top left cell.
    """
    pairs, _, rows, columns = first.shape
    first, second = (unit(cells.permute(0, 2, 3, 1)) for cells in (first, second))
    cosines = first.flatten(1, 2) @ second.flatten(1, 2).mT
    top, bottom = cosines.view(pairs, rows // PATCH, PATCH, columns // PATCH, PATCH, *second.shape[1:3]).unbind(2)
    left, right = (top[..., :-1, :] + bottom[..., 1:, :]).unbind(3)
    return (left[..., :-1] + right[..., 1:]) / PATCH**2


def pyramid(volume: Tensor, levels: int) -> Tensor:
    """The correlation maps of patches that are 2 ** `levels` times as large, and whose parts may each move a little.

    A parent has the index and the position of its top left child. Each level halves the maps and doubles the patches,
    so the other children are always one position further on, and ever more patches further on.
    """
    for level in range(levels):
        apart = 2**level
        pooled = functional.max_pool2d(volume.flatten(1, 2), 3, 2, 1).unflatten(1, volume.shape[1:3])
        pooled = functional.pad(pooled, (0, 1, 0, 1))  # a child outside the image matches nothing
        stacked = pooled[:, :-apart, :, :-1] + pooled[:, apart:, :, 1:]
        children = stacked[:, :, :-apart, :, :-1] + stacked[:, :, apart:, :, 1:]
        volume = (children / 4).relu() ** POWER
    return volume


def uniqueness(maps: Tensor) -> Tensor:
    """Near 1 for a map, in the last two axes, with one strong peak; 1 / n for n equal peaks, and 0 for none."""
    shares = maps / (maps.sum((-2, -1), keepdim=True) + EPSILON)
    return shares.square().sum((-2, -1))


def pyramid_loss(first: Tensor, second: Tensor) -> Tensor:
    """Minus the mean uniqueness of the top level, whose patches span at most half of a grid of 8 cells or more."""
    levels = max(1, (first.shape[2] // (2 * PATCH)).bit_length() - 1)
    return -uniqueness(pyramid(correlation(first, second), levels)).mean()
