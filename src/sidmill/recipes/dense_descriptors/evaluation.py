"""Mean matching accuracy, the share of a pair's matches that are right, for the model and its baselines."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from sidmill.recipes.dense_descriptors.data import Scene
from sidmill.recipes.dense_descriptors.matching import (
    SAME_VIEW,
    Describe,
    Features,
    Matches,
    Sift,
    alike,
    match,
    multiscale,
    mutual_nearest,
    refine,
    sift,
)
from sidmill.recipes.dense_descriptors.network import unit
from sidmill.recipes.dense_descriptors.params import MatchParams
from sidmill.recipes.dense_descriptors.search import find_view
from sidmill.recipes.dense_descriptors.warps import grey, pixel_grid, project, resize, sample, size
from sidmill.recipes.pictures import figure, pixels

SAMPLES = 11  # along a side
SPACING = 1.5  # pixels between them; chosen on warps of held-out photographs
RAW_SCALES = (2, 1, 0.5, 0.25)  # likewise


def raw_patches(image: Tensor, points: Tensor) -> Tensor:
    """The pixels around each point, with zero mean and unit length: products are normalised cross-correlations."""
    small, homography = resize(grey(image), 1 / SPACING)
    around = project(homography, points)[:, None] + (pixel_grid(SAMPLES, SAMPLES) - SAMPLES // 2).to(points)
    patches = sample(small[None], around.reshape(1, -1, 2)).reshape(len(points), SAMPLES**2)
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
    def true_view(self) -> Tensor:
        """The view at the centre of the first image."""
        origin, right, down, _ = project(self.homography, size(self.first.image).double() / 2 + pixel_grid(2, 2))
        return torch.stack([right - origin, down - origin], 1)


def pairs(scenes: Mapping[str, Scene], device: torch.device) -> Iterator[Pair]:
    def detected(pixels: Tensor) -> tuple[Features, Sift]:
        image = pixels.to(device) / 255
        found = sift(image)
        return Features(image, found.keypoints), found

    for name, scene in scenes.items():
        first, first_sift = detected(scene.images[1])
        for number in sorted(scene.homographies):
            second, second_sift = detected(scene.images[number])
            yield Pair(name, number, *alike(first, second), (first_sift, second_sift), scene.homographies[number])


def errors(matches: Matches, homography: Tensor) -> Tensor:
    """In pixels of the second image."""
    return (project(homography, matches.first) - matches.second).norm(dim=1)


def accuracy(matches: Matches, homography: Tensor) -> dict[str, float]:
    """A pair with no matches scores 0."""
    distances = errors(matches, homography)
    shares = {f"mma_{radius}": int((distances <= radius).sum()) / max(1, len(distances)) for radius in RADII}
    return {**shares, "matches": len(distances), "right_matches": int((distances <= 3).sum())}


def sift_matches(first: Sift, second: Sift, power: float = 1.0) -> Matches:
    """A power of 0.5 makes it RootSIFT."""
    rows, columns, scores = mutual_nearest(unit(first.histograms**power), unit(second.histograms**power))
    return Matches(first.points[rows], second.points[columns], scores)


def by_stage(name: str, describe: Describe, pair: Pair, view: Tensor, params: MatchParams) -> dict[str, Matches]:
    """With all steps, and with ever fewer: not refined, also without `contrast`, and also at one scale and view."""
    unrefined, plain = match(describe, pair.first, pair.second, view, params), params.model_copy(update={"contrast": 0})
    single = plain.model_copy(update={"scales": (1,)})
    return {
        name: refine(describe, (pair.first.image, pair.second.image), unrefined, view, params),
        f"{name}_unrefined": unrefined,
        f"{name}_unweighted": match(describe, pair.first, pair.second, view, plain),
        f"{name}_single_pass": match(describe, pair.first, pair.second, SAME_VIEW, single),
    }


def learnt(name: str, describe: Describe, pair: Pair, params: MatchParams) -> dict[str, Matches]:
    return by_stage(name, describe, pair, find_view(describe, pair.first, pair.second, params), params)


def raw_view(first: Features, second: Features, params: MatchParams) -> Tensor:
    return find_view(multiscale(raw_patches, (1, 0.5)), first, second, params)


def baselines(pair: Pair, params: MatchParams) -> dict[str, Matches]:
    """Raw patches go through the same steps as a network. SIFT has its own scale and orientation at each keypoint."""
    view = raw_view(pair.first, pair.second, params)
    return by_stage("raw_patches", raw_patches, pair, view, params.model_copy(update={"scales": RAW_SCALES})) | {
        "sift": sift_matches(*pair.sifts),
        "root_sift": sift_matches(*pair.sifts, power=0.5),
    }


def scores(pair: Pair, by_method: Mapping[str, Matches]) -> list[dict[str, str | float]]:
    """A row for each method."""
    where: dict[str, str | float] = {"sequence": pair.sequence, "image": pair.number}
    return [{**where, "method": name, **accuracy(matches, pair.homography)} for name, matches in by_method.items()]


LINES = 40


def draw_matches(pair: Pair, matches: Matches) -> np.ndarray:
    right = (errors(matches, pair.homography) <= 3).cpu().numpy()
    colours = np.where(right, "lime", "red")
    first, second = (each.image.clamp(0, 1).permute(1, 2, 0).cpu().numpy() for each in (pair.first, pair.second))
    offset = round(1.03 * first.shape[1])
    canvas = np.ones((max(len(first), len(second)), offset + second.shape[1], 3), np.float32)
    canvas[: len(first), : first.shape[1]], canvas[: len(second), offset:] = first, second
    ends = np.stack([matches.first.cpu().numpy(), matches.second.cpu().numpy() + np.array([offset, 0])])

    drawn = figure(10, 5.2)
    axes = drawn.subplots()
    axes.imshow(canvas)
    for points in ends:
        axes.scatter(points[:, 0], points[:, 1], s=4, c=colours, linewidths=0)
    for index in np.linspace(0, len(right) - 1, min(LINES, len(right))).astype(int):  # from the best to the worst
        axes.plot(*ends[:, index].T, color=colours[index], linewidth=0.5)
    axes.set_title(f"{right.sum():,} of {len(right):,} mutual nearest matches are within 3 pixels")
    axes.set_axis_off()
    return pixels(drawn)
