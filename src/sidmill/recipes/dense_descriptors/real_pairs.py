"""Real views of one scene with no known matches, for the unsupervised loss.

That loss needs only crops that overlap. Raw patches find the view between two images, and where to crop them.
"""

import logging
from itertools import groupby, pairwise
from pathlib import Path

import torch
from torch import Tensor

from sidmill.errors import InputError
from sidmill.recipes.dense_descriptors.data import read_image, visible_files
from sidmill.recipes.dense_descriptors.evaluation import raw_patches, raw_view
from sidmill.recipes.dense_descriptors.matching import (
    SAME_VIEW,
    Features,
    alike,
    common_frame,
    match,
    sift,
    transformed,
)
from sidmill.recipes.dense_descriptors.params import DataParams, MatchParams
from sidmill.recipes.dense_descriptors.warps import ANCHORS, MIN_SIDE

log = logging.getLogger("sidmill")

MIN_MATCHES = 8


def read_pairs(path: Path, data: DataParams) -> dict[str, Tensor]:
    """Each image with the next in its folder: both in one frame, and (ANCHORS, 2, 2) points where they overlap."""

    def detected(file: Path) -> tuple[Path, Features]:
        image = read_image(file, data.max_side, data.colour)[0] / 255
        if min(image.shape[1:]) < MIN_SIDE:
            raise InputError(f"{file} is under {MIN_SIDE} pixels on a side, too small to match. Remove it.")
        return file, Features(image, sift(image).keypoints)

    images, anchors, params = [], [], MatchParams()
    for _, files in groupby(sorted(visible_files(path)[1], key=lambda file: file.parent), lambda file: file.parent):
        for (name, first), (other, second) in pairwise(map(detected, files)):
            first, second = alike(first, second)
            first, second = map(transformed, (first, second), common_frame(raw_view(first, second, params)))
            found = match(raw_patches, first, second, SAME_VIEW, params)
            if len(found.scores) < MIN_MATCHES:
                log.warning(f"Left out the pair of {name} and {other.name}: they have too little in common.")
                continue
            best = torch.linspace(0, len(found.scores) // 2, ANCHORS).long()
            anchors.append(torch.stack([found.first[best], found.second[best]], 1))
            images += [(each.image.clamp(0, 1) * 255).round().byte() for each in (first, second)]
    if not anchors:
        raise InputError(f"{path} holds no pair. Give a folder for each scene, with two or more views of it.")
    log.info(f"{path}: {len(anchors):,} real pair(s) for the unsupervised loss.")
    return {f"real/{index}": image for index, image in enumerate(images)} | {"real_anchors": torch.stack(anchors)}
