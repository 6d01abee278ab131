"""The trained model as a function from two images to their matches."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sidmill.errors import InputError
from sidmill.recipes.arrays import given, given_shape
from sidmill.recipes.dense_descriptors.matching import Features, alike, match, refine, sift
from sidmill.recipes.dense_descriptors.network import Network
from sidmill.recipes.dense_descriptors.params import DataParams, DenseDescriptorParams
from sidmill.recipes.dense_descriptors.search import find_view
from sidmill.recipes.dense_descriptors.warps import MIN_SIDE, channels, fit, normalize_range, project, size

MAX_KEYPOINTS = 100_000


@torch.no_grad()
def predict(net: Network, params: DenseDescriptorParams, inputs: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """`image1` and `image2`, and perhaps `keypoints1` and `keypoints2` → `points1`, `points2` and `scores`."""
    (first, first_back), (second, second_back) = (_features(inputs, number, params.data) for number in (1, 2))
    first, second = alike(first, second)
    view = find_view(net.describe, first, second, params.match)
    matches = match(net.describe, first, second, view, params.match)
    if "keypoints2" not in inputs:  # the caller's keypoints are not moved
        matches = refine(net.describe, (first.image, second.image), matches, view, params.match)
    return {
        "points1": project(first_back, matches.first).numpy(),
        "points2": project(second_back, matches.second).numpy(),
        "scores": matches.scores.numpy(),
    }


def _features(inputs: Mapping[str, Any], number: int, data: DataParams) -> tuple[Features, Tensor]:
    """With the homography back to the image as it was given."""
    whole = channels(_image(inputs, f"image{number}"), data.colour)
    image, shrinking = fit(normalize_range(whole), data.max_side)
    if min(image.shape[1:]) < MIN_SIDE:
        raise InputError(f'"image{number}" has shape {tuple(whole.shape[1:])}. It is too small or too narrow to match.')
    if (name := f"keypoints{number}") not in inputs:
        return Features(image, sift(image).keypoints), shrinking.inverse()
    points = given(inputs, name, "count", 2)
    if len(points) > MAX_KEYPOINTS:
        raise InputError(f'"{name}" has {len(points):,} points, and the limit is {MAX_KEYPOINTS:,}.')
    if ((points < -0.5) | (points > size(whole) - 0.5)).any():
        raise InputError(f'"{name}" has a point outside its image. A point is (x, y): the column, then the row.')
    return Features(image, project(shrinking, points)), shrinking.inverse()


def _image(inputs: Mapping[str, Any], name: str) -> Tensor:
    if len(given_shape(inputs, name)) < 3:
        return given(inputs, name, "height", "width")[None]
    image = given(inputs, name, "height", "width", "channels")
    if image.shape[2] not in (1, 3, 4):
        raise InputError(f'"{name}" has shape {tuple(image.shape)}. Its last axis must be grey, RGB or RGBA.')
    return image[..., :3].permute(2, 0, 1)
