"""A ConvMixer that gives a descriptor for every pixel of a grey image, and its two losses.

The ranking loss is 1 − the average precision with which a pixel ranks its true match first. The pyramid loss is
unsupervised: a large patch should have one match, on which all of its parts agree.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from sidmill.recipes.dense_descriptors.params import ModelParams
from sidmill.recipes.dense_descriptors.warps import pixel_grid, project, sample

STRIDE = 4  # pixels per cell
DIMENSIONS = 128


def local_contrast(images: Tensor) -> Tensor:
    """Each pixel standardised by the mean and spread around it. This removes most changes of lighting."""

    def surroundings(values: Tensor) -> Tensor:
        cells = functional.avg_pool2d(values, STRIDE)
        cells = functional.avg_pool2d(cells, 11, 1, 5, count_include_pad=False)
        return functional.interpolate(cells, scale_factor=STRIDE, mode="bilinear")

    detail = images - surroundings(images)
    return detail * (surroundings(detail.square()) + 0.02**2).rsqrt()  # the floor keeps noise in flat areas small


class Mixer(nn.Module):
    """Mix over space, each channel by itself, and then over channels. It starts near the identity."""

    def __init__(self, width: int, kernel: int) -> None:
        super().__init__()
        self.space = nn.Conv2d(width, width, kernel, padding=kernel // 2, groups=width, bias=False)
        self.space.weight.data *= 0.3
        self.channels = _layer(torch.eye(width)[:, :, None, None], bias=0.5)

    def forward(self, cells: Tensor) -> Tensor:
        return self.channels(cells + self.space(cells))


def _layer(weight: Tensor, bias: float, stride: int = 1) -> nn.Sequential:
    """A convolution that starts from these values, a ReLU and a batch norm."""
    outputs, inputs, side, _ = weight.shape
    convolution = nn.Conv2d(inputs, outputs, side, stride, (side - stride) // 2)
    convolution.load_state_dict({"weight": weight, "bias": torch.full((outputs,), bias)})
    return nn.Sequential(convolution, nn.ReLU(inplace=True), nn.BatchNorm2d(outputs))


def _smooth_filters(count: int, side: int) -> Tensor:
    """Windowed cosines from the lowest frequency up, each with both signs for the ReLU, and random filters beyond."""
    angles = (torch.arange(side) + 0.5) * torch.pi / side
    waves = (torch.arange(side)[:, None] * angles).cos() * angles.sin()
    order = pixel_grid(side, side).square().sum(1).argsort(stable=True)
    filters = torch.einsum("ay,bx->abyx", waves, waves).flatten(0, 1)[order] * 2 / side
    signed = torch.stack([filters, -filters], 1).flatten(0, 1)
    return torch.cat([signed, torch.randn(count, side, side) / (2 * side)])[:count, None]


class ConvMixer(nn.Module):
    """From random weights, the descriptors collapse into about 20 dimensions. So it starts as a bank of filters."""

    def __init__(self, params: ModelParams) -> None:
        super().__init__()
        self.stem = _layer(_smooth_filters(params.width, 2 * STRIDE), bias=0.0, stride=STRIDE)
        self.mixers = nn.Sequential(*(Mixer(params.width, params.kernel) for _ in range(params.depth)))
        self.head = nn.Conv2d(params.width, DIMENSIONS, 1, bias=False)
        nn.init.orthogonal_(self.head.weight)

    def forward(self, images: Tensor) -> Tensor:
        """(batch, height, width) in 0 to 1 → (batch, 128, height / 4, width / 4), rounded up, not yet unit."""
        _, height, width = images.shape
        whole = functional.pad(images[:, None], (0, -width % STRIDE, 0, -height % STRIDE), "replicate")
        cells = self.stem(local_contrast(whole).to(memory_format=torch.channels_last))
        return self.head(self.mixers(cells))

    def describe(self, image: Tensor, points: Tensor) -> Tensor:
        """The (count, 128) descriptors of one image at (count, 2) `points`."""
        return descriptors(self(image[None]), points[None])[0]


def descriptors(cells: Tensor, points: Tensor) -> Tensor:
    """The unit descriptors at (batch, count, 2) `points`, interpolated between the network's cells."""
    return unit(sample(cells, points, STRIDE))


def unit(vectors: Tensor) -> Tensor:
    """Of length 1 along the last axis. Its backward is faster than that of `functional.normalize`."""
    return vectors * ((vectors * vectors).sum(-1, keepdim=True) + 1e-12).rsqrt()


BINS = 20
POSITIVE_RADIUS = 2
RING = (4, 7)
QUERY_SHARE = 0.4  # of the cells of a view
DISTRACTORS = 320  # from the step's own batch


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

    def forward(self, first: Tensor, second: Tensor, homography: Tensor) -> Tensor:
        """For the cells of two batches of square views, and the homographies from the first to the second."""
        pairs, _, across, _ = second.shape
        cells, device = across**2, second.device
        centres = pixel_grid(across, across).to(device) * STRIDE + (STRIDE - 1) / 2
        candidates = unit(second.permute(0, 2, 3, 1).flatten(1, 2))  # (pairs, cells, dimensions)

        # A query's true match is drawn near a cell of the second view, its positive, and traced back to the first.
        chosen = torch.rand(pairs, cells).argsort(1)[:, : int(QUERY_SHARE * cells)].to(device)
        away = torch.polar(POSITIVE_RADIUS * torch.rand(chosen.shape) ** 2, torch.rand(chosen.shape) * 2 * torch.pi)
        targets = centres[chosen] + torch.view_as_real(away).to(device)
        sources = project(homography.inverse(), targets)
        seen = ((sources >= 0) & (sources <= across * STRIDE - 1)).all(2)
        queries = descriptors(first, sources)

        # The 5 × 5 cells around the positive hold the ring. Those that wrap around a row are too far to be on it.
        around = chosen[..., None] + (pixel_grid(5, 5) - 2).long().mul(torch.tensor([1, across])).sum(1).to(device)
        distance = (centres[around % cells] - targets[:, :, None]).norm(dim=3)
        nearby = (queries @ candidates.mT).gather(2, around % cells)
        positives = nearby[seen][:, around.shape[2] // 2, None]
        ring = (nearby * ((distance >= RING[0]) & (distance <= RING[1])))[seen]

        drawn = torch.randperm(pairs * cells)[:DISTRACTORS].to(device)
        distractors = candidates.flatten(0, 1).index_select(0, drawn)
        same_view = seen.nonzero()[:, :1] == drawn // cells
        too_near = same_view & (torch.cdist(targets[seen], centres[drawn % cells]) <= RING[1])
        queries = queries[seen]
        negatives = torch.cat([ring, queries @ distractors.T * ~too_near, queries @ self.memory.clone().T], 1)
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
    """Minus the mean uniqueness of the top level, whose patches are at most half as wide as the view."""
    levels = (first.shape[2] // (2 * PATCH)).bit_length() - 1
    return -uniqueness(pyramid(correlation(first, second), levels)).mean()
