"""Homographies, resampling, and pairs of views made by warping single photographs.

An image is (channels, height, width), grey or RGB. A point is (x, y), and the centre of the top left pixel is (0, 0).
"""

import io
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

MIN_SIDE = 16
LUMA = (0.299, 0.587, 0.114)


def grey(image: Tensor) -> Tensor:
    return image if len(image) == 1 else (image.permute(1, 2, 0) @ image.new_tensor(LUMA))[None]


def channels(image: Tensor, colour: bool) -> Tensor:
    """`image` in one channel, unless it has colour and that is wanted."""
    return image if colour and not (image == image[:1]).all() else grey(image)


def size(image: Tensor) -> Tensor:
    """(width, height)."""
    return torch.tensor(image.shape[:0:-1])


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
    """`image` as each (..., 3, 3) `homography` moves it, on a canvas of this size: (..., channels, height, width)."""
    channels, rows, columns = image.shape
    to_grid = [[2 / columns, 0, 1 / columns - 1], [0, 2 / rows, 1 / rows - 1], [0, 0, 1]]
    back = (homography.new_tensor(to_grid) @ homography.inverse()).to(image).reshape(-1, 3, 3, 1, 1)
    x, y = torch.arange(width).to(image), torch.arange(height).to(image)[:, None]
    sources = back[:, :, 0] * x + (back[:, :, 1] * y + back[:, :, 2])  # (homographies, 3, height, width)
    grid = (sources[:, :2] / sources[:, 2:]).permute(0, 2, 3, 1).flatten(0, 1)
    read = functional.grid_sample(image[None], grid[None], padding_mode=padding, align_corners=False)
    return read.reshape(channels, *homography.shape[:-2], height, width).movedim(0, -3)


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
    height, width = (max(1, round(side * factor)) for side in image.shape[1:])
    across, down = width / image.shape[2], height / image.shape[1]
    mode = "bilinear" if factor < 1 else "bicubic"
    resized = functional.interpolate(image[None], (height, width), mode=mode, antialias=factor < 1)[0]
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
        axis, squeeze = rotation(rng.uniform(0, math.pi)), self.tilt ** (tilt / 2)
        homography = rotation(math.radians(self.degrees * turn)) @ axis @ np.diag([squeeze, 1 / squeeze, 1]) @ axis.T
        homography[:2] *= self.zoom**zoom
        homography[2, :2] = np.array(slope) * self.perspective / radius
        return homography


# Matching first finds the view between two images, so training covers only the remaining change.
# Larger changes teach the network to ignore the detail that tells a point from its neighbours.
TRAINING = Viewpoints(degrees=12, zoom=1.2, tilt=1.5, perspective=0.05)


def rotation(angle: float) -> np.ndarray:
    cos, sin = math.cos(angle), math.sin(angle)
    return np.array([[cos, -sin, 0], [sin, cos, 0], [0, 0, 1]])


def _shift(x: float, y: float) -> np.ndarray:
    return np.array([[1, 0, x], [0, 1, y], [0, 0, 1]])


def blur(image: Tensor, sigma: float) -> Tensor:
    reach = math.ceil(2.5 * sigma)
    taps = (-0.5 * (torch.arange(-reach, reach + 1).to(image) / sigma) ** 2).softmax(0)
    padded = functional.pad(image, (reach,) * 4, "replicate")
    for axis in (1, 2):  # faster than a convolution of so few channels
        length = image.shape[axis]
        total = padded.narrow(axis, 0, length) * taps[0]
        for shift, tap in enumerate(taps.tolist()[1:], 1):
            total.add_(padded.narrow(axis, shift, length), alpha=tap)
        padded = total
    return padded


def photographed(
    image: Tensor, rng: np.random.Generator, sigma: float, gamma: float, quality: int | None = None
) -> Tensor:
    """`image`, in 0 to 1, as a camera gives it: in uint8, with a blur, a gamma, uneven and tinted light, and noise.

    With a `quality`, it is also saved as a JPEG.
    """
    channels, *shape = image.shape
    gains = torch.from_numpy(rng.uniform(0.6, 1.1, (2, 2)) * rng.uniform(0.9, 1.1, (1, channels, 1, 1))).float()
    light = functional.interpolate(gains, shape, mode="bilinear")[0]
    noise = torch.from_numpy(rng.standard_normal(shape, dtype=np.float32)) * rng.uniform(0, 0.02)
    lit = (blur(image, sigma).clamp(min=1e-4).log() * gamma).exp() * light + noise
    pixels = (lit.clamp(0, 1) * 255).round().byte()
    if quality is None:
        return pixels
    Image.fromarray(pixels.permute(1, 2, 0).squeeze(2).numpy()).save(file := io.BytesIO(), "JPEG", quality=quality)
    return torch.from_numpy(np.atleast_3d(np.array(Image.open(file)))).permute(2, 0, 1)


@dataclass(frozen=True)
class Change:
    """How a held-out view differs from its photograph, apart from a rotation by any angle."""

    zoom: float = 1.0
    tilt: float = 1.1
    sigma: float = 0.5
    gamma: float = 1.0
    quality: int | None = None


# The kinds of change in Oxford's sequences, at about the strength of their later images.
CHANGES = {
    "viewpoint": Change(zoom=0.7, tilt=2.8),
    "zoom": Change(zoom=0.4),
    "blur": Change(sigma=2.5),
    "light": Change(gamma=2.5),
    "JPEG": Change(quality=8),
}


def held_out_pair(photograph: Tensor, change: Change, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
    """Another view of a whole uint8 photograph, and the homography that leads to it.

    Around the photograph lies its mirror image in negative, so that there are keypoints with no true match.
    """
    _, height, width = photograph.shape
    centre, squeeze = _shift((width - 1) / 2, (height - 1) / 2), change.tilt**0.5
    before, after = (rotation(angle) for angle in rng.uniform(0, 2 * math.pi, 2))
    view = np.diag([change.zoom * squeeze, change.zoom / squeeze, 1])
    view[2, 1] = 0.5 * (1 - 1 / change.tilt) / max(height, width)  # depth grows along the foreshortened axis
    homography = torch.from_numpy(centre @ after @ view @ before @ np.linalg.inv(centre))
    inside = fine_warp(torch.ones(1, height, width), homography, height, width, "zeros")
    moved = fine_warp(photograph / 255, homography, height, width)
    return photographed(
        torch.lerp(1 - moved, moved, inside), rng, change.sigma, change.gamma, change.quality
    ), homography


def anchors(photograph: Tensor, rng: np.random.Generator) -> Tensor:
    """Points to crop around, drawn where there is detail: blank regions give no training signal."""
    image = grey(photograph.float())
    detail = (image.diff(dim=1)[:, :, 1:] * image.diff(dim=2)[:, 1:]).abs().sqrt()
    blocks = functional.avg_pool2d(detail, 8, ceil_mode=True)[0]
    weights = blocks.flatten().double().numpy() + 1e-6
    chosen = rng.choice(len(weights), ANCHORS, p=weights / weights.sum())
    return pixel_grid(*blocks.shape)[chosen] * 8 + 4


@dataclass(frozen=True)
class Crops:
    """The training data: two views around an anchor, and the homography from the first to the second.

    With `real` images, two for each pair, a batch also has as many pairs of views of those, whose matches are unknown.
    """

    photographs: Sequence[Tensor]
    anchors: Tensor  # (photographs, ANCHORS, 2)
    side: int
    colour: bool
    real: Sequence[Tensor] = ()
    real_anchors: Tensor | None = None  # (pairs, ANCHORS, image, 2)

    def __len__(self) -> int:
        return len(self.anchors) * ANCHORS

    def batch(self, indices: np.ndarray, rng: np.random.Generator) -> dict[str, Tensor]:
        """The views are (2, pairs, channels, side, side)."""
        sources = [(self.photographs[index // ANCHORS], self.anchors[divmod(index, ANCHORS)]) for index in indices]
        views, homographies = zip(*(self._pair([source] * 2, rng) for source in sources), strict=True)
        batch = {"views": torch.stack(views, 1) / 255, "homography": torch.stack(homographies)}
        if self.real_anchors is not None:
            drawn = rng.integers(self.real_anchors.shape[:2], size=(len(indices), 2))
            real = [zip(self.real[2 * i : 2 * i + 2], self.real_anchors[i, j], strict=True) for i, j in drawn]
            batch["real"] = torch.stack([self._pair(each, rng)[0] for each in real], 1) / 255
        return batch

    def _pair(self, sources: Iterable[tuple[Tensor, Tensor]], rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        """From an image and an anchor for each view."""
        side, middle = self.side, (self.side - 1) / 2
        scale, mirror = 2 ** rng.uniform(-0.8, 1), rng.choice([-1, 1])
        turn = rotation(rng.uniform(0, 2 * math.pi)) @ np.diag([scale * mirror, scale, 1])
        from_anchor, reach = np.linalg.inv(_shift(*rng.uniform(-12, 12, 2)) @ turn), round(scale * side) + 12
        # The shift keeps the network from telling a pixel by its distance from the border.
        change = _shift(*middle + rng.uniform(-side / 12, side / 12, 2)) @ TRAINING.draw(side / 2, rng)
        views = []
        for (image, anchor), to_view in zip(sources, (_shift(middle, middle), change), strict=True):
            left, top = corner = (anchor.int().numpy() - reach).clip(0)
            window = image[:, top : int(anchor[1]) + reach, left : int(anchor[0]) + reach] / 255
            homography = torch.from_numpy(to_view @ from_anchor @ _shift(*corner - anchor.numpy()))
            views.append((fine_warp if scale > 1.2 else warp)(window, homography, side, side))
        to_grey, order, negative = rng.random() < 0.15, rng.permutation(len(views[0])), rng.random() < 0.5

        def taken(view: Tensor) -> Tensor:
            view = grey(view) if to_grey else view[order]
            return _shot(1 - view if negative else view, rng).expand(3 if self.colour else 1, -1, -1)

        return torch.stack([taken(view) for view in views]), torch.from_numpy(change @ _shift(-middle, -middle)).float()


def _shot(view: Tensor, rng: np.random.Generator) -> Tensor:
    """A training view, perhaps with a shadow across it, and perhaps too dark or too bright."""
    if rng.random() < 0.3:
        coarse = torch.from_numpy(rng.standard_normal((1, 1, 3, 3), dtype=np.float32))
        field = functional.interpolate(coarse, view.shape[1:], mode="bicubic")[0]
        view = view * (1 - rng.uniform(0, 0.6) * (field * rng.uniform(1, 10)).sigmoid())
    if rng.random() < 0.3:
        view = view * 2 ** rng.uniform(-2, 1)
    quality = int(rng.integers(3, 40)) if rng.random() < 0.25 else None
    return photographed(view, rng, 0.2 + 3.5 * rng.random() ** 4, math.exp(rng.uniform(-0.8, 0.8)), quality)
