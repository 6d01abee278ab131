"""Vertex errors of the model and of linear baselines, and meshes rendered with those errors in colour.

The baselines model the unskinned offsets. Their rows are frames, with three columns per vertex.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor

from sidmill.recipes.body_vae.capture import Capture, chunks
from sidmill.recipes.body_vae.components import principal_components
from sidmill.recipes.body_vae.skinning import Skin
from sidmill.recipes.pictures import figure, pixels

PENALTIES = (1e-5, 1e-4, 1e-3, 1e-2, 1e-1, 1.0)  # of the ridge regression, per training frame


Method = Callable[[Tensor, Tensor], Tensor]  # rotations and true vertices → its own vertices


def fit_pca(rows: Tensor, count: int) -> Callable[[Tensor], Tensor]:
    """The projection onto the first `count` principal components."""
    mean = rows.mean(0)
    directions = principal_components(rows - mean, count)
    return lambda given: mean + (given - mean) @ directions.T @ directions


class Correctives(NamedTuple):
    slopes: Tensor
    intercept: Tensor

    def __call__(self, rotations: Tensor) -> Tensor:
        return self.intercept + rotations[:, 1:].flatten(1) @ self.slopes


def ridge(rotations: Tensor, rows: Tensor, penalties: tuple[float, ...] = PENALTIES) -> Iterator[Correctives]:
    """For each penalty, offsets linear in the rotations of all joints but the root, like SMPL's pose blend shapes."""
    features = rotations[:, 1:].flatten(1)
    centre, mean = features.mean(0), rows.mean(0)
    features = features - centre
    gram, moments = features.double().T @ features.double(), (features.T @ (rows - mean)).double()
    for penalty in penalties:
        slopes = torch.linalg.solve(gram + penalty * len(rows) * torch.eye(len(gram)), moments).float()
        yield Correctives(slopes, mean - centre @ slopes)


def distances(method: Method, capture: Capture, frames: Tensor) -> Tensor:
    """From each true vertex to the method's, (frames, vertices). The method runs on the rig's device."""
    found = []
    for chunk in chunks(frames, capture.rig):
        rotations, vertices = on_device(capture, chunk)
        found.append((method(rotations, vertices) - vertices).square().sum(2).sqrt().cpu())
    return torch.cat(found)


def on_device(capture: Capture, frames: Tensor) -> tuple[Tensor, Tensor]:
    device = capture.rig.template.device
    return capture.rotations[frames].to(device), capture.vertices[frames].to(device)


def unskinned(capture: Capture, frames: Tensor, root_frame: bool = False) -> Tensor:
    """Offsets from the template, (frames, vertices, 3), on the CPU."""
    pieces = (on_device(capture, chunk) for chunk in chunks(frames, capture.rig))
    return torch.cat([capture.rig(poses).offsets(vertices, root_frame).mT.cpu() for poses, vertices in pieces]).mT


def suits_root_frame(capture: Capture, frames: Tensor, latent: int) -> bool:
    """Whether PCA leaves less unexplained in the root's frame than in the rest frame."""
    sample = frames[:: 1 + len(frames) // 1000]

    def left(root_frame: bool) -> Tensor:
        rows = unskinned(capture, sample, root_frame).mT.flatten(1)
        return (rows - fit_pca(rows, latent)(rows)).unflatten(1, (3, -1)).square().sum(1).sqrt().mean()

    return bool(left(True) < left(False))


def linear_methods(capture: Capture, train: Tensor, validation: Tensor, latent: int) -> dict[str, Method]:
    """The baselines, fitted on `train`. Each regression takes its best penalty on `validation`."""

    def corrected(correctives: Correctives | None, rotations: Tensor) -> Skin:
        skin = capture.rig(rotations)
        if not correctives:
            return skin
        return replace(skin, skinned=skin.posed(correctives(rotations.cpu()).unflatten(1, (3, -1)).mT.to(rotations)))

    def alone(correctives: Correctives | None) -> Method:
        return lambda rotations, _: corrected(correctives, rotations).skinned

    def with_pca(correctives: Correctives | None, root_frame: bool) -> Method:
        def rows(skin: Skin, vertices: Tensor) -> Tensor:
            return skin.offsets(vertices, root_frame).mT.flatten(1).cpu()

        def method(rotations: Tensor, vertices: Tensor) -> Tensor:
            skin = corrected(correctives, rotations)
            return skin.posed(pca(rows(skin, vertices)).unflatten(1, (3, -1)).mT.to(vertices), root_frame)

        pieces = (on_device(capture, chunk) for chunk in chunks(train, capture.rig))
        pca = fit_pca(torch.cat([rows(corrected(correctives, poses), meshes) for poses, meshes in pieces]), latent)
        return method

    def error(method: Method) -> float:
        return float(distances(method, capture, validation).mean())

    fits = list(ridge(capture.rotations[train], unskinned(capture, train).mT.flatten(1)))
    return {
        "skinning": alone(None),
        "pca": with_pca(None, False),
        "linear_pose_pca": min((with_pca(fit, False) for fit in fits), key=error),
        "linear_pose_root_pca": min((with_pca(fit, True) for fit in fits), key=error),
        "linear_pose_alone": min(map(alone, fits), key=error),
    }


LIGHT = np.array([-0.35, 0.45, 0.82])
TURN = np.radians(25)  # about the vertical, so that limbs that point forward show
CLAY = np.array([0.87, 0.74, 0.64])
PANEL = np.array([460, 620])  # pixels, before they are halved to smooth the edges


def comparison(
    template: np.ndarray, faces: np.ndarray, truth: np.ndarray, methods: Mapping[str, np.ndarray]
) -> np.ndarray:
    """A row for each frame of `truth`, (frames, vertices, 3). The first method is also drawn plain."""
    from matplotlib.cm import ScalarMappable
    from matplotlib.colors import Normalize

    errors = {name: np.linalg.norm(vertices - truth, axis=2) for name, vertices in methods.items()}
    colours = ScalarMappable(Normalize(0, max(np.quantile(each, 0.98) for each in errors.values()) or 1), "turbo")
    first = next(iter(methods))
    columns: list[tuple[str, np.ndarray, np.ndarray | None]] = [("truth", truth, None), (first, methods[first], None)]
    columns += [(name, vertices, errors[name]) for name, vertices in methods.items()]

    camera = _camera(template)
    drawn = figure(2.3 * len(columns) + 0.9, 3.4 * len(truth))
    grid = drawn.subplots(len(truth), len(columns), squeeze=False)
    for frame, row in enumerate(grid):
        outline = truth[frame] @ camera
        centre, zoom = (outline.min(0) + outline.max(0)) / 2, 0.96 / (np.ptp(outline[:, :2], axis=0) / PANEL).max()
        for axes, (name, vertices, error) in zip(row, columns, strict=True):
            paint = CLAY if error is None else colours.to_rgba(error[frame][faces].mean(1))[:, :3]
            axes.imshow(render(((vertices[frame] @ camera - centre) * zoom)[faces], paint))
            axes.set_axis_off()
            axes.set_title(name if error is None else f"{name}: {error[frame].mean():.3g}", fontsize=10)
    drawn.colorbar(colours, ax=grid, shrink=0.6, label="distance from the true vertex")
    return pixels(drawn)


def render(corners: np.ndarray, paint: np.ndarray) -> np.ndarray:
    """Shaded triangles, (triangles, 3 corners, 3), given in pixels from the panel's centre. The nearest go on top."""
    normals = np.cross(corners[:, 1] - corners[:, 0], corners[:, 2] - corners[:, 0])
    shade = 0.4 + 0.6 * abs(normals @ LIGHT) / np.maximum(np.linalg.norm(normals, axis=1), 1e-9)
    fills = (255 * shade[:, None] * paint).clip(0, 255).astype(int)
    outlines = (corners[..., :2] * [1, -1] + PANEL / 2).clip(-9999, 9999).reshape(-1, 6)
    order = corners[..., 2].mean(1).argsort()
    image = Image.new("RGB", tuple(PANEL.tolist()), "white")
    pen = ImageDraw.Draw(image)
    for outline, fill in zip(outlines[order].tolist(), fills[order].tolist(), strict=True):
        pen.polygon(outline, tuple(fill))
    return np.asarray(image.reduce(2))


def _camera(template: np.ndarray) -> np.ndarray:
    """Row vectors times this have x to the right, y up and z towards the viewer."""
    z_is_up = np.ptp(template, axis=0).argmin() == 1  # a body is thinnest from front to back
    upright = np.array([[1, 0, 0], [0, 0, -1], [0, 1, 0]]) if z_is_up else np.eye(3)
    return upright @ np.array([[np.cos(TURN), 0, -np.sin(TURN)], [0, 1, 0], [np.sin(TURN), 0, np.cos(TURN)]])
