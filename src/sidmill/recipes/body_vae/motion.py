"""Motion capture in BVH files, and how it moves a rig with the 22 joints of SMPL's body.

A file's skeleton may have any rest pose and axes: each bone's frame is worked out from how the joints really move.
"""

import re
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from scipy.spatial.transform import Rotation
from torch import Tensor

from sidmill.errors import InputError
from sidmill.recipes.body_vae.generate import NAMES
from sidmill.recipes.body_vae.skinning import Rig

MAX_BYTES = 200 * 2**20
RATE = 30  # frames a second; a faster file is thinned to about this


@dataclass(frozen=True)
class Take:
    """One file's joints, in the world's frame."""

    names: list[str]
    parents: list[int]  # −1 for the root
    rotations: np.ndarray  # (frames, joints, 3, 3)
    positions: np.ndarray  # (frames, joints, 3)
    seconds: float  # from one frame to the next


def read_bvh(path: Path) -> Take:
    from pymotion.io.bvh import BVH

    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"it is over {MAX_BYTES // 2**20} MiB. Cut it into shorter takes.")
        lines = [line for line in path.read_text("utf-8-sig").splitlines() if line.strip()]
        with tempfile.TemporaryDirectory() as folder:  # the library reads only files, and fails on a blank line
            (copy := Path(folder, "take.bvh")).write_text("\n".join(lines))
            _check_frames(lines)
            (parsed := BVH()).load(str(copy))
        quaternions, offsets, parents, *_ = parsed.get_data()
        seconds = parsed.data["frame_time"]
        if not (np.isfinite(quaternions).all() and np.isfinite(offsets).all() and 1e-4 <= seconds <= 1):
            raise InputError("a value is not finite, or Frame Time is not from 0.0001 to 1 second. Correct it.")
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except Exception as error:  # the library raises bare exceptions too
        raise InputError(
            f"{path} is not readable as BVH ({error}). It must be UTF-8 text with decimal points, in which each joint "
            "has three rotation channels, alone or after three of position."
        ) from None

    step = max(1, round(1 / (seconds * RATE)))
    quaternions, positions = quaternions[::step], offsets[::step].copy()
    rotations = Rotation.from_quat(np.roll(quaternions, -1, 2).reshape(-1, 4)).as_matrix().reshape(*positions.shape, 3)
    for joint, parent in enumerate(parents[1:], 1):
        positions[:, joint] = positions[:, parent] + np.einsum("fab,fb->fa", rotations[:, parent], positions[:, joint])
        rotations[:, joint] = rotations[:, parent] @ rotations[:, joint]
    return Take(parsed.data["names"].tolist(), [-1, *parents[1:].tolist()], rotations, positions, seconds * step)


def _check_frames(lines: list[str]) -> None:
    """The library would fill a file that is cut short with zeros, and pass over values that are too many."""
    rows = [line.split() for line in lines]
    start = next((number for number, row in enumerate(rows) if row[:2] == ["Frame", "Time:"]), 0)
    if not start or rows[start - 1][0] != "Frames:":
        raise InputError('it has no lines "Frames:" and "Frame Time:". Give a whole BVH file, with its motion.')
    promised, frames = int(rows[start - 1][1]), rows[start + 1 :]
    if promised != len(frames) or not frames:
        raise InputError(f"it has {len(frames):,} frames, and its header says {promised:,}. Export it again.")
    channels = sum(int(row[1]) for row in rows[:start] if row[0] == "CHANNELS")
    for number, row in enumerate(frames, 1):
        if len(row) != channels:
            raise InputError(f"frame {number:,} has {len(row)} values for {channels} channels. Export it again.")


def _words(name: str) -> set[str]:
    """Of "mixamorig:LeftHand", "Hand_L" or "lHand"."""
    return {word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)}


def source_joints(take: Take) -> dict[str, int]:
    """For each of `NAMES`, the take's joint. Hands, feet and the head are found by name, and the rest from them."""

    def chain(description: str, *patterns: str) -> list[int]:
        """The first joint that has a word for each pattern, and its ancestors."""
        for joint, name in enumerate(take.names):
            if all(any(re.fullmatch(pattern, word) for word in _words(name)) for pattern in patterns):
                found = [joint]
                while (joint := take.parents[joint]) >= 0:
                    found += [] if _words(take.names[joint]) & {"twist", "roll"} else [joint]
                return found
        raise InputError(f"no joint is named as a {description}. Use names such as Head, LeftHand and Foot_R.")

    def limbs(part: str, words: str) -> list[list[int]]:
        sides = {"left": f"l|left|(l|left)({words})", "right": f"r|right|(r|right)({words})"}
        return [chain(f"{side} {part}", f"(l|r|left|right)?({words})", pattern) for side, pattern in sides.items()]

    head, arms, legs = chain("head", "head"), limbs("hand", "hand|wrist"), limbs("foot", "foot|ankle")
    chest, pelvis = (next(joint for joint in left if joint in right) for left, right in (arms, legs))
    if any(limb.index(base) < 3 for pair, base in ((arms, chest), (legs, pelvis)) for limb in pair) or chest == pelvis:
        raise InputError("its skeleton is not a human's. It needs a spine, and three joints in each limb.")
    spine = [joint for joint in arms[0][arms[0].index(chest) :] if joint not in legs[0]][::-1] or [chest]
    found = {"pelvis": pelvis, "waist": spine[0], "ribs": spine[(len(spine) - 1) // 2], "chest": chest}
    found |= {"neck": head[1], "head": head[0]}
    for side, arm, leg in zip(("left", "right"), arms, legs, strict=True):
        toes = next((joint for joint, parent in enumerate(take.parents) if parent == leg[0]), leg[0])
        parts = ("wrist", "elbow", "shoulder", "collar", "toes", "ankle", "knee", "hip")
        found |= {f"{side} {part}": joint for part, joint in zip(parts, [*arm[:4], toes, *leg[:3]], strict=True)}
    return found


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(1e-12)


LIMBS = {("shoulder", "elbow", "wrist"): 1, ("hip", "knee", "ankle"): -1}  # which way each bends: 1 is forward


def bone_axes(at: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """From the joints' positions, each trunk and limb bone's direction and a second axis: (..., 2, 3).

    A limb's second axis is its hinge. That of a straight limb is taken from the way in which it would bend.
    """
    up, left = _unit(at["neck"] - at["pelvis"]), _unit(at["left hip"] - at["right hip"])
    across = _unit(at["left shoulder"] - at["right shoulder"])
    axes = {"pelvis": (up, left), "waist": (up, left), "ribs": (up, across), "chest": (up, across)}
    for side in ("left", "right"):
        for parts, bend in LIMBS.items():
            top, middle, end = (f"{side} {part}" for part in parts)
            upper, lower = _unit(at[middle] - at[top]), _unit(at[end] - at[middle])
            hinge = np.cross(upper, lower + 0.1 * bend * np.cross(left, up))
            axes |= {top: (upper, hinge), middle: (lower, hinge)}
    return {name: np.stack(pair, -2) for name, pair in axes.items()}


def retarget(take: Take, rig: Rig) -> tuple[Tensor, Tensor]:
    """The rig's rotations, (frames, 22, 3, 3), and its translation, with y up. Limbs point where the take's do."""
    source, parents = source_joints(take), rig.parents.tolist()
    at = {name: take.positions[:, joint] for name, joint in source.items()}
    rest = dict(zip(NAMES, rig.joints.double().numpy(), strict=True))
    moving, resting = bone_axes(at), bone_axes(rest)
    resting |= {name: np.stack([axes[0], _rest_hinge(name)]) for name, axes in resting.items() if " " in name}

    world: list[np.ndarray] = []
    for name, parent in zip(NAMES, parents, strict=True):
        turns = take.rotations[:, source[name]]
        if name in moving:
            local = np.einsum("fba,fkb->ka", turns, moving[name])
            if not np.cross(*local).any():
                raise InputError(f"its joints at the {name} lie on one point. Give each bone a length.")
            fixed = Rotation.align_vectors(_unit(local), resting[name], weights=[np.inf, 1])[0]
        else:  # with no child to point at, its mean pose in the take counts as its rest pose
            fixed = Rotation.from_matrix(turns.swapaxes(1, 2) @ world[parent]).mean()
        world.append(turns @ fixed.as_matrix())

    _, y, z = moving["pelvis"][:, 0].mean(0)
    upright = Rotation.from_euler("x", -90 * (z > abs(y)), degrees=True).as_matrix()  # Blender's files have z up
    local_turns = [upright @ world[0], *(world[up].swapaxes(1, 2) @ world[j] for j, up in enumerate(parents) if j)]
    thigh, own_thigh = (np.linalg.norm(each["left knee"] - each["left hip"], axis=-1).mean() for each in (at, rest))
    translation = at["pelvis"] @ upright.T * (own_thigh / thigh) - rest["pelvis"]
    return torch.from_numpy(np.stack(local_turns, 1)).float(), torch.from_numpy(translation).float()


def _rest_hinge(name: str) -> np.ndarray:
    """In the T pose, where a limb is too straight to show it."""
    side, part = name.split()
    return np.array([1.0, 0, 0] if part in ("hip", "knee") else [0, -1.0 if side == "left" else 1.0, 0])
