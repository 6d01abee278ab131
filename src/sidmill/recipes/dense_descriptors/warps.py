"""Homographies, resampling, and pairs of views made by warping single photographs.

A point is (x, y), and the centre of the top left pixel is (0, 0).
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional


def project(homography: Tensor, points: Tensor) -> Tensor:
    """Where (..., 3, 3) `homography` takes (..., count, 2) `points`."""
    homography = homography.to(points)
    moved = points @ homography[..., :2].mT + homography[..., None, :, 2]
    return moved[..., :2] / moved[..., 2:]


def pixel_grid(height: int, width: int) -> Tensor:
    """Every pixel as a point, row by row: (height × width, 2)."""
    rows, columns = torch.meshgrid(torch.arange(float(height)), torch.arange(float(width)), indexing="ij")
    return torch.stack([columns, rows], -1).flatten(0, 1)


def sample(maps: Tensor, points: Tensor, stride: int = 1) -> Tensor:
    """(batch, channels, rows, columns) `maps`, with a cell per `stride` pixels, read bilinearly at `points`.

    `points` is (batch, count, 2), and the result (batch, count, channels).
    """
    extent = points.new_tensor([maps.shape[3], maps.shape[2]]) * stride
    grid = (points + 0.5) * (2 / extent) - 1
    read = functional.grid_sample(maps, grid[:, None], padding_mode="border", align_corners=False)
    return read[:, :, 0].mT.contiguous()


def warp(image: Tensor, homography: Tensor, height: int, width: int, padding: str = "reflection") -> Tensor:
    """`image` as each of (..., 3, 3) `homography` moves it, on a canvas of this size: (..., height, width)."""
    rows, columns = image.shape
    to_grid = [[2 / columns, 0, 1 / columns - 1], [0, 2 / rows, 1 / rows - 1], [0, 0, 1]]
    back = (homography.new_tensor(to_grid) @ homography.inverse()).to(image).reshape(-1, 3, 3, 1, 1)
    x, y = torch.arange(width).to(image), torch.arange(height).to(image)[:, None]
    sources = back[:, :, 0] * x + (back[:, :, 1] * y + back[:, :, 2])  # (homographies, 3, height, width)
    grid = (sources[:, :2] / sources[:, 2:]).permute(0, 2, 3, 1).flatten(0, 1)
    read = functional.grid_sample(image[None, None], grid[None], padding_mode=padding, align_corners=False)
    return read.reshape(*homography.shape[:-2], height, width)


def fine_warp(image: Tensor, homography: Tensor, height: int, width: int, padding: str = "reflection") -> Tensor:
    """`warp` with four samples to a pixel, which can halve an image without aliasing."""
    doubled = homography.new_tensor([[2, 0, 0.5], [0, 2, 0.5], [0, 0, 1]])
    large = warp(image, doubled @ homography, 2 * height, 2 * width, padding)
    rows = large[..., ::2, :] + large[..., 1::2, :]
    return (rows[..., ::2] + rows[..., 1::2]) / 4


def resize(image: Tensor, factor: float) -> tuple[Tensor, Tensor]:
    """`image` at `factor` times its size, and the homography that takes its points there."""
    if factor == 1:
        return image, torch.eye(3)
    height, width = (max(1, round(side * factor)) for side in image.shape)
    across, down = width / image.shape[1], height / image.shape[0]
    mode = "bilinear" if factor < 1 else "bicubic"
    resized = functional.interpolate(image[None, None], (height, width), mode=mode, antialias=factor < 1)[0, 0]
    return resized, torch.tensor([[across, 0, (across - 1) / 2], [0, down, (down - 1) / 2], [0, 0, 1]])


def fit(image: Tensor, side: int) -> tuple[Tensor, Tensor]:
    """`resize`, if `image` is longer than `side`."""
    return resize(image, min(1, side / max(image.shape)))


def normalize_range(image: Tensor) -> Tensor:
    """`image` from 0 at its darkest to 1 at its brightest, so that its bit depth does not matter."""
    low, high = image.double().aminmax()
    return ((image - low) / (high - low)).float() if high > low else torch.zeros_like(image)


ANCHORS = 256  # training items per photograph


@dataclass(frozen=True)
class Viewpoints:
    """The most that two views differ by."""

    degrees: float
    zoom: float
    tilt: float  # foreshortening: 2 is a plane seen at 60°
    perspective: float  # the change of depth from the centre to the edge, as a share

    def draw(self, radius: float, rng: np.random.Generator) -> np.ndarray:
        """A homography that leaves the origin where it is, for a view that reaches `radius` pixels from it."""
        turn, zoom, tilt, *slope = rng.uniform(-1, 1, 5)
        axis, squeeze = _rotation(rng.uniform(0, math.pi)), self.tilt ** (tilt / 2)
        homography = _rotation(math.radians(self.degrees * turn)) @ axis @ np.diag([squeeze, 1 / squeeze, 1]) @ axis.T
        homography[:2] *= self.zoom**zoom
        homography[2, :2] = np.array(slope) * self.perspective / radius
        return homography


# Matching first finds the rotation and zoom between two images, so training covers only the remaining change.
TRAINING = Viewpoints(degrees=15, zoom=1.25, tilt=1.8, perspective=0.05)
HELD_OUT = Viewpoints(degrees=180, zoom=1.8, tilt=1.8, perspective=0.2)


def _rotation(angle: float) -> np.ndarray:
    cos, sin = math.cos(angle), math.sin(angle)
    return np.array([[cos, -sin, 0], [sin, cos, 0], [0, 0, 1]])


def _shift(x: float, y: float) -> np.ndarray:
    return np.array([[1, 0, x], [0, 1, y], [0, 0, 1]])


def relight(images: Tensor, rng: np.random.Generator) -> Tensor:
    """(count, height, width) `images` in 0 to 1, each with a blur, gamma, uneven light and noise of its own."""
    count = len(images)

    def uniform(low: float, high: float, *shape: int) -> Tensor:
        return torch.from_numpy(rng.uniform(low, high, (count, *shape))).float()

    sigma = 0.2 + 1.3 * uniform(0, 1, 1) ** 3
    taps = (-0.5 * (torch.arange(-3, 4) / sigma) ** 2).softmax(1)
    padded = functional.pad(images[None], (3, 3, 3, 3), "replicate")
    across = functional.conv2d(padded, taps[:, None, None, :], groups=count)
    blurred = functional.conv2d(across, taps[:, None, :, None], groups=count)[0]
    light = functional.interpolate(uniform(0.6, 1.1, 1, 2, 2), images.shape[1:], mode="bilinear")[:, 0]
    noise = torch.from_numpy(rng.standard_normal(images.shape, dtype=np.float32)) * uniform(0, 0.02, 1, 1)
    return (blurred.clamp(min=1e-4) ** uniform(-0.4, 0.4, 1, 1).exp() * light + noise).clamp(0, 1)


def held_out_pair(photograph: Tensor, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
    """Another view of a whole uint8 photograph, and the homography that leads to it."""
    height, width = photograph.shape
    centre = _shift((width - 1) / 2, (height - 1) / 2)
    homography = torch.from_numpy(centre @ HELD_OUT.draw(max(height, width) / 2, rng) @ np.linalg.inv(centre))
    view = fine_warp(photograph / 255 - 0.5, homography, height, width, "zeros") + 0.5
    return (relight(view[None], rng)[0] * 255).round().byte(), homography


def anchors(photograph: Tensor, rng: np.random.Generator) -> Tensor:
    """Points to crop around, drawn where there is detail: blank regions give no training signal."""
    image = photograph[None].float()
    detail = (image.diff(dim=1)[:, :, 1:] * image.diff(dim=2)[:, 1:]).abs().sqrt()
    blocks = functional.avg_pool2d(detail, 8, ceil_mode=True)[0]
    weights = blocks.flatten().double().numpy() + 1e-6
    chosen = rng.choice(len(weights), ANCHORS, p=weights / weights.sum())
    return pixel_grid(*blocks.shape)[chosen] * 8 + 4


class Crops:
    """The training data: two views around an anchor, and the homography from the first to the second."""

    def __init__(self, photographs: Sequence[Tensor], anchors: Tensor, side: int) -> None:
        self.photographs, self.anchors, self.side = photographs, anchors.flatten(0, 1).numpy(), side

    def __len__(self) -> int:
        return len(self.anchors)

    def batch(self, indices: np.ndarray, rng: np.random.Generator) -> dict[str, Tensor]:
        views, homographies = zip(*(self._pair(index, rng) for index in indices), strict=True)
        lit = relight(torch.stack(views, 1).flatten(0, 1), rng)
        return {"views": lit.unflatten(0, (2, -1)), "homography": torch.stack(homographies)}

    def _pair(self, index: int, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        side, middle = self.side, (self.side - 1) / 2
        scale, mirror = 2 ** rng.uniform(-0.8, 1), rng.choice([-1, 1])
        to_photograph = (
            _shift(*self.anchors[index] + rng.uniform(-12, 12, 2))
            @ _rotation(rng.uniform(0, 2 * math.pi))
            @ np.diag([scale * mirror, scale, 1])
        )
        # The shift keeps the network from telling a pixel by its distance from the border.
        change = _shift(*middle + rng.uniform(-side / 6, side / 6, 2)) @ TRAINING.draw(side / 2, rng)
        to_views = np.stack([_shift(middle, middle), change]) @ np.linalg.inv(to_photograph)
        views = fine_warp(self.photographs[index // ANCHORS].float(), torch.from_numpy(to_views), side, side) / 255
        homography = torch.from_numpy(change @ _shift(-middle, -middle)).float()
        return 1 - views if rng.random() < 0.5 else views, homography
