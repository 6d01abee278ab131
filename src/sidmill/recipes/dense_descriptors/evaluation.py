"""Mean matching accuracy, the share of a pair's matches that are right, for the model and its baselines."""

import cmath
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from sidmill.recipes.dense_descriptors.data import Scene
from sidmill.recipes.dense_descriptors.matching import (
    Describe,
    Features,
    Matches,
    Sift,
    find_view,
    match,
    mutual_nearest,
    refine,
    sift,
)
from sidmill.recipes.dense_descriptors.network import unit
from sidmill.recipes.dense_descriptors.params import MatchParams
from sidmill.recipes.dense_descriptors.warps import pixel_grid, project, resize, sample
from sidmill.recipes.pictures import figure, pixels

SAMPLES = 11  # along a side
SPACING = 1.5  # pixels between them; chosen on warps of held-out photographs


def raw_patches(image: Tensor, points: Tensor) -> Tensor:
    """The pixels around each point, with zero mean and unit length: products are normalised cross-correlations."""
    small, homography = resize(image, 1 / SPACING)
    around = project(homography, points)[:, None] + (pixel_grid(SAMPLES, SAMPLES) - SAMPLES // 2).to(points)
    patches = sample(small[None, None], around.reshape(1, -1, 2)).reshape(len(points), SAMPLES**2)
    return unit(patches - patches.mean(1, keepdim=True))


RADII = (1, 3, 5)


@dataclass(frozen=True)
class Pair:
    sequence: str
    number: int  # of the second image
    first: Features
    second: Features
    sifts: tuple[Sift, Sift]
    homography: Tensor

    @property
    def true_view(self) -> complex:
        """The rotation and zoom of the homography at the centre of the first image."""
        centre = torch.tensor(self.first.image.shape[::-1]) / 2
        origin, right, down, _ = torch.view_as_complex(project(self.homography, centre + pixel_grid(2, 2))).tolist()
        across, along = right - origin, down - origin
        return cmath.rect(abs((across.conjugate() * along).imag) ** 0.5, cmath.phase(across - 1j * along))


def pairs(scenes: Mapping[str, Scene], device: torch.device) -> Iterator[Pair]:
    def detected(pixels: Tensor) -> tuple[Features, Sift]:
        image = pixels.to(device) / 255
        found = sift(image)
        return Features(image, found.keypoints), found

    for name, scene in scenes.items():
        first, first_sift = detected(scene.images[1])
        for number in sorted(scene.homographies):
            second, second_sift = detected(scene.images[number])
            yield Pair(name, number, first, second, (first_sift, second_sift), scene.homographies[number])


def errors(matches: Matches, homography: Tensor) -> Tensor:
    """In pixels of the second image."""
    return (project(homography, matches.first) - matches.second).norm(dim=1)


def accuracy(matches: Matches, homography: Tensor) -> dict[str, float]:
    """A pair with no matches scores 0."""
    distances = errors(matches, homography)
    shares = {f"mma_{radius}": int((distances <= radius).sum()) / max(1, len(distances)) for radius in RADII}
    return {**shares, "matches": len(distances)}


def sift_matches(first: Sift, second: Sift, power: float = 1.0) -> Matches:
    """A power of 0.5 makes it RootSIFT."""
    rows, columns, scores = mutual_nearest(unit(first.histograms**power), unit(second.histograms**power))
    return Matches(first.points[rows], second.points[columns], scores)


def by_method(pair: Pair, model: Describe, untrained: Describe, params: MatchParams) -> dict[str, Matches]:
    """Each dense method searches for the view by itself. SIFT has its own scale and orientation at each keypoint."""

    def staged(name: str, describe: Describe) -> dict[str, Matches]:
        view = find_view(describe, pair.first, pair.second, params)
        unrefined = match(describe, pair.first, pair.second, view, params.scales)
        return {
            name: refine(describe, (pair.first.image, pair.second.image), unrefined, view, params),
            f"{name}_unrefined": unrefined,
            f"{name}_single_pass": match(describe, pair.first, pair.second, 1, [1]),
        }

    sifts = {"sift": sift_matches(*pair.sifts), "root_sift": sift_matches(*pair.sifts, power=0.5)}
    return staged("model", model) | staged("untrained", untrained) | staged("raw_patches", raw_patches) | sifts


LINES = 40


def draw_matches(pair: Pair, matches: Matches) -> np.ndarray:
    right = (errors(matches, pair.homography) <= 3).cpu().numpy()
    colours = np.where(right, "lime", "red")
    first, second = pair.first.image.cpu().numpy(), pair.second.image.cpu().numpy()
    offset = round(1.03 * first.shape[1])
    canvas = np.ones((max(len(first), len(second)), offset + second.shape[1]), np.float32)
    canvas[: len(first), : first.shape[1]], canvas[: len(second), offset:] = first, second
    ends = np.stack([matches.first.cpu().numpy(), matches.second.cpu().numpy() + np.array([offset, 0])])

    drawn = figure(10, 5.2)
    axes = drawn.subplots()
    axes.imshow(canvas, cmap="gray", vmin=0, vmax=1)
    for points in ends:
        axes.scatter(points[:, 0], points[:, 1], s=4, c=colours, linewidths=0)
    for index in np.linspace(0, len(right) - 1, min(LINES, len(right))).astype(int):  # from the best to the worst
        axes.plot(*ends[:, index].T, color=colours[index], linewidth=0.5)
    axes.set_title(f"{right.sum():,} of {len(right):,} mutual nearest matches are within 3 pixels")
    axes.set_axis_off()
    return pixels(drawn)
