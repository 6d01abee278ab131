"""A capture made from BVH files: real motion moves a human mesh, whose shape beyond skinning is simulated.

Joints keep their volume, muscles bulge with the pose, and loose clothes swing, hang and press against the body.
Lengths are in millimetres.
"""

import logging
import math
import re
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path

import torch
from scipy.spatial.transform import Rotation
from torch import Tensor
from torch.nn import functional

from sidmill.errors import InputError
from sidmill.recipes.body_vae.capture import MIN_FRAMES, SPLITS, Capture, chunks, frames_by_role, split
from sidmill.recipes.body_vae.generate import NOISE, angle_ranges, clothed, muscles
from sidmill.recipes.body_vae.human import human
from sidmill.recipes.body_vae.motion import read_bvh, retarget
from sidmill.recipes.body_vae.network import Laplacian
from sidmill.recipes.body_vae.skinning import Rig

log = logging.getLogger("sidmill")

MAX_FRAMES = 50_000
FREQUENCY, DAMPING = 3.0, 0.15  # of the cloth's swing: in hertz, and as a share of critical damping
SLACK, INWARD = 30.0, 1 / 3  # how far cloth moves from its place, and the share of that which is towards the body
STIFFNESS = 20.0  # how fast cloth follows its neighbours, a second
GRAVITY = 9810.0
STEP = 1 / 120  # seconds
SETTLING = 0.5  # seconds in the first pose, before a take begins


def from_bvh(parts: Mapping[str, Sequence[Path]], gap: int, seed: int) -> tuple[Capture, dict[str, Tensor]]:
    """The capture of these files and folders, and its split: as listed, or by action if there is only one list.

    The seed decides the scanner's noise.
    """
    if not (find_spec("anny") and find_spec("pymotion")):
        raise InputError('BVH files need anny and upc-pymotion. Run `pip install "sidmill[body-vae]"`.')
    roles = {file: role for role, paths in parts.items() for path in paths for file in _bvh_files(path)}
    files, path = list(roles), "data.files" if len(parts) > 1 else parts[""][0]
    takes, count = [], 0
    for file in files:
        takes.append(read_bvh(file))
        if (count := count + len(takes[-1].positions)) > MAX_FRAMES:
            raise InputError(f"{path} has over {MAX_FRAMES:,} frames at 30 a second, which is the limit. Give fewer.")
    if count < MIN_FRAMES:
        raise InputError(f"{path} has {count} frames at 30 a second. At least {MIN_FRAMES} are needed.")
    lengths = [len(take.positions) for take in takes]
    splits = frames_by_role(list(roles.values()), lengths) if len(parts) > 1 else split_by_action(files, lengths, gap)
    if len(splits["train"]) < 2:
        raise InputError(f"{path} leaves one frame to train on. Give takes of motion, not single poses.")

    rig, poses, meshes = human(), [], []
    for file, take in zip(files, takes, strict=True):
        try:
            rotations, translation = retarget(take, rig)
        except InputError as error:
            raise InputError(f"{file}: {error}") from None
        poses.append(rotations)
        meshes.append(simulate(rig, rotations, translation, take.seconds))
    vertices = torch.cat(meshes)
    vertices += NOISE * torch.randn(vertices.shape, generator=torch.Generator().manual_seed(seed))
    capture = Capture(rig, torch.cat(poses), vertices, torch.ones(count, dtype=torch.bool))
    return capture, splits


def _bvh_files(path: Path) -> list[Path]:
    found = sorted(path.rglob("[!.]*")) if path.is_dir() else [path]
    if not (files := [file for file in found if file.suffix.lower() == ".bvh" and file.is_file()]):
        raise InputError(f"{path} has no .bvh files. Give a folder that has some, or .npz files alone.")
    return files


def split_by_action(files: Sequence[Path], lengths: Sequence[int], gap: int) -> dict[str, Tensor]:
    """Of every five actions, the first is for the test and the third for validation. A name begins with its action."""
    actions = [next(iter(re.findall(r"[^\W\d_]+|\d+", file.stem.lower())), "") for file in files]
    names = sorted(set(actions))
    if len(names) < len(SPLITS):
        log.warning("The files' names begin with fewer than three actions, so stretches of frames are held out.")
        return split(torch.ones(sum(lengths), dtype=torch.bool), gap)
    roles = {name: {0: "test", 2: "validation"}.get(place % 5, "train") for place, name in enumerate(names)}
    listed = (f"{role}: {', '.join(name for name in names if roles[name] == role)}" for role in SPLITS)
    log.info(f"{len(files):,} takes, with simulated muscles and cloth. Actions for {'; '.join(listed)}.")
    return frames_by_role([roles[action] for action in actions], lengths)


def simulate(rig: Rig, rotations: Tensor, translation: Tensor, seconds: float) -> Tensor:
    """One take's vertices, without its translation."""
    low, high = angle_ranges()
    angles = Rotation.from_matrix(rotations.flatten(0, 1)).as_rotvec().reshape(len(rotations), -1, 3)
    bend, normals = torch.from_numpy(((angles - low) / (high - low)).clip(0, 1)).float(), rig.normals()
    bodies, outwards = [], []
    for chunk in chunks(torch.arange(len(rotations)), rig):
        turns, shifts = dual_quaternion_skinning(rig, rotations[chunk])
        flesh = rig.template + muscles(rig.template, bend[chunk])[..., None] * normals
        bodies.append(_turned(turns, flesh) + shifts)
        outwards.append(_turned(turns, normals.expand_as(flesh)))
    body = torch.cat(bodies)
    return body + cloth(rig, body + translation[:, None], torch.cat(outwards), seconds)


def _turned(quaternions: Tensor, points: Tensor) -> Tensor:
    axis, scalar = quaternions.split([3, 1], -1)
    return points + 2 * torch.linalg.cross(axis, torch.linalg.cross(axis, points) + scalar * points)


def dual_quaternion_skinning(rig: Rig, rotations: Tensor) -> tuple[Tensor, Tensor]:
    """Each vertex's rigid motion, as a quaternion and a shift. Unlike linear skinning, it does not pinch a joint."""
    transforms = rig.transforms(rotations)
    quaternions = Rotation.from_matrix(transforms[..., :3, :3].flatten(0, 1)).as_quat()
    real = torch.from_numpy(quaternions).float().unflatten(0, rotations.shape[:2])
    for joint, parent in enumerate(rig.parents.tolist()[1:], 1):  # q and −q are one rotation, but blend differently
        real[:, joint] *= torch.where((real[:, joint] * real[:, parent]).sum(1, keepdim=True) < 0, -1, 1)
    (axis, scalar), shift = real.split([3, 1], -1), transforms[..., :3, 3]
    dual = torch.cat([scalar * shift + torch.linalg.cross(shift, axis), -(shift * axis).sum(-1, keepdim=True)], -1)

    blend = rig.weights @ torch.cat([real, dual], -1)
    blend = blend / blend[..., :4].norm(dim=-1, keepdim=True)
    axis, scalar, dual_axis, dual_scalar = blend.split([3, 1, 3, 1], -1)
    return blend[..., :4], scalar * dual_axis - dual_scalar * axis + torch.linalg.cross(axis, dual_axis)


def cloth(rig: Rig, body: Tensor, normals: Tensor, seconds: float) -> Tensor:
    """How far each vertex lies from its place on the moving `body`. It is a mass on a damped spring, under gravity."""
    slack, laplacian = SLACK * clothed(rig), Laplacian(rig.faces, len(rig.template))
    substeps, rate = max(1, round(seconds / STEP)), math.tau * FREQUENCY
    step = seconds / substeps
    forces = functional.pad(body.diff(2, dim=0) / -(seconds**2), (0, 0, 0, 0, 1, 1))[: len(body)]  # of inertia
    forces[..., 1] -= GRAVITY
    offset, speed, offsets = torch.zeros_like(body[0]), torch.zeros_like(body[0]), torch.empty_like(body)
    for frame in [0] * round(SETTLING / seconds) + list(range(len(body))):
        for _ in range(substeps):
            moved = offset + step * (speed + step * (forces[frame] - rate**2 * offset - 2 * DAMPING * rate * speed))
            moved -= step * STIFFNESS * laplacian(moved[None])[0]
            moved -= normals[frame] * ((moved * normals[frame]).sum(1, keepdim=True) + INWARD * slack).clamp(max=0)
            moved *= (slack / (moved.norm(dim=1, keepdim=True) + 1e-9)).clamp(max=1)
            offset, speed = moved, (moved - offset) / step
        offsets[frame] = offset
    return offsets
