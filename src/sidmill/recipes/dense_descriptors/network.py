"""The networks. Each gives a unit descriptor at any point of an image, whole pixel or not."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn
from torch.nn import functional

from sidmill.migrate.dinov2 import Dinov2
from sidmill.recipes.dense_descriptors.params import DenseDescriptorParams, ModelParams
from sidmill.recipes.dense_descriptors.resnet import ResNet18, standardized
from sidmill.recipes.dense_descriptors.warps import LUMA, pixel_grid, sample

DIMENSIONS = 128
POINTS_AT_ONCE = 2048  # so that their features stay in a processor's cache


def unit(vectors: Tensor) -> Tensor:
    """Of length 1 along the last axis. Its backward is faster than that of `functional.normalize`."""
    return vectors * ((vectors * vectors).sum(-1, keepdim=True) + 1e-12).rsqrt()


def opponent_colours(images: Tensor) -> Tensor:
    """Grey or RGB images as brightness, red − green, and yellow − blue."""
    mixing = images.new_tensor([LUMA, (0.5, -0.5, 0), (0.25, 0.25, -0.5)])
    with torch.autocast(images.device.type, enabled=False):
        return (mixing @ images.expand(-1, 3, -1, -1).flatten(2)).unflatten(2, images.shape[2:])


class Network(nn.Module, ABC):
    @abstractmethod
    def maps(self, images: Tensor) -> list[Tensor]:
        """All that is computed once for (batch, channels, height, width) `images` in 0 to 1, grey or RGB."""

    @abstractmethod
    def read(self, maps: list[Tensor], points: Tensor) -> Tensor:
        """The vectors at (batch, count, 2) `points`: (batch, count, 128)."""

    def forward(self, images: Tensor, points: Tensor) -> Tensor:
        maps = self.maps(images)
        return torch.cat([unit(self.read(maps, part).float()) for part in points.split(POINTS_AT_ONCE, 1)], 1)

    def describe(self, image: Tensor, points: Tensor) -> Tensor:
        """The (count, 128) descriptors of one image at (count, 2) `points`."""
        return self(image[None], points[None])[0]


def build(params: DenseDescriptorParams) -> Network:
    if params.model.network == "convmixer":
        return ConvMixer(params.model, params.data.colour)
    return PatchNetwork(params.model)


BACKBONES: dict[str, type[ResNet18 | Dinov2]] = {"resnet18": ResNet18, "dinov2": Dinov2}
SPACINGS = (1.5, 3, 6, 12)  # pixels between the samples of each patch
COLOUR_SIDE = 3  # colour changes slowly, so it has fewer samples, twice as far apart


class PatchNetwork(Network):
    """A perceptron over patches of four sizes around the point, and over a backbone's features there if it has one.

    The patches are read at the very point, not between the cells of a map, so the descriptor is sharp in position.
    """

    def __init__(self, params: ModelParams) -> None:
        super().__init__()
        self.side, width = params.kernel, params.width
        self.backbone = BACKBONES[params.network]() if params.network in BACKBONES else None
        inputs = len(SPACINGS) * (self.side**2 + 2 * COLOUR_SIDE**2 + 1)
        inputs += self.backbone.features if self.backbone else 0
        self.stem = nn.Sequential(nn.Linear(inputs, width), nn.ReLU())
        self.mixers = nn.Sequential(
            *(nn.Sequential(nn.Linear(width, width), nn.ReLU()) for _ in range(1, params.depth))
        )
        self.head, self.shortcut = nn.Linear(width, DIMENSIONS), nn.Linear(inputs, DIMENSIONS)

    def maps(self, images: Tensor) -> list[Tensor]:
        """The images, each smaller copy of them, and the backbone's maps."""
        levels = [opponent_colours(images)]
        for spacing in SPACINGS:
            size = [max(1, round(side / spacing)) for side in images.shape[2:]]
            levels.append(functional.interpolate(levels[-1], size, mode="bilinear", antialias=True))
        return levels + (self.backbone(standardized(images)) if self.backbone else [])

    def read(self, maps: list[Tensor], points: Tensor) -> Tensor:
        levels, deep = maps[1 : 1 + len(SPACINGS)], maps[1 + len(SPACINGS) :]
        size = points.new_tensor(maps[0].shape[:1:-1])

        def patch(level: Tensor, side: int, spacing: float, floor: float) -> tuple[Tensor, Tensor]:
            """Standardised, and the factor that did so. The floor keeps the noise in flat areas small."""
            offsets = (pixel_grid(side, side).to(points) - side // 2) * (2 * spacing / size)
            grid = ((points + 0.5) * (2 / size) - 1)[:, :, None] + offsets
            values = functional.grid_sample(level, grid, padding_mode="border", align_corners=False).transpose(1, 2)
            values = (values - values.mean(3, keepdim=True)).flatten(2)
            factor = (values.square().mean(2, keepdim=True) + floor**2).rsqrt()
            return values * factor, factor

        features = []
        for level, spacing in zip(levels, SPACINGS, strict=True):
            brightness, factor = patch(level[:, :1], self.side, spacing, 0.01)
            features += [brightness, patch(level[:, 1:], COLOUR_SIDE, 2 * spacing, 0.02)[0], 2.5 - factor.log()]
        if self.backbone:
            for cells, (stride, shift) in zip(deep, self.backbone.cells, strict=True):
                features.append(functional.layer_norm(sample(cells, points + shift, stride), cells.shape[1:2]))
        inputs = torch.cat(features, 2)
        return self.shortcut(inputs) + self.head(self.mixers(self.stem(inputs)))


STRIDE = 4  # pixels per cell of the ConvMixer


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


class ConvMixer(Network):
    """PUMP's network. From random weights descriptors collapse into about 20 dimensions, so it starts as filters."""

    def __init__(self, params: ModelParams, colour: bool) -> None:
        super().__init__()
        self.colour, filters = colour, _smooth_filters(params.width, 2 * STRIDE)
        if colour:
            filters = (
                filters * torch.cat([torch.ones(params.width, 1), torch.randn(params.width, 2) / 4], 1)[..., None, None]
            )
        self.stem = _layer(filters, bias=0.0, stride=STRIDE)
        self.mixers = nn.Sequential(*(Mixer(params.width, params.kernel) for _ in range(params.depth)))
        self.head = nn.Conv2d(params.width, DIMENSIONS, 1, bias=False)
        nn.init.orthogonal_(self.head.weight)

    def maps(self, images: Tensor) -> list[Tensor]:
        height, width = images.shape[2:]
        channels = opponent_colours(images) if self.colour else images
        whole = functional.pad(channels, (0, -width % STRIDE, 0, -height % STRIDE), "replicate")
        return [self.head(self.mixers(self.stem(local_contrast(whole).to(memory_format=torch.channels_last))))]

    def read(self, maps: list[Tensor], points: Tensor) -> Tensor:
        return sample(maps[0], points, STRIDE)
