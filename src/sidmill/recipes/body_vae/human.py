"""Anny's human mesh as a rig like the mannequin's: SMPL's 22 joints, the T pose, millimetres, y up and z forward."""

import io
import logging
from contextlib import redirect_stdout

import numpy as np
import torch
from scipy.spatial.transform import Rotation

from sidmill.recipes.body_vae.generate import HALF, NAMES, tree
from sidmill.recipes.body_vae.motion import bone_axes
from sidmill.recipes.body_vae.skinning import Rig

log = logging.getLogger("sidmill")

BONES = {
    "pelvis": "pelvis",
    "waist": "spine_01",
    "ribs": "spine_02",
    "chest": "spine_03",
    "neck": "neck_01",
    "head": "head",
    "collar": "clavicle",
    "shoulder": "upperarm",
    "elbow": "lowerarm",
    "wrist": "hand",
    "hip": "thigh",
    "knee": "calf",
    "ankle": "foot",
    "toes": "ball",
}


def human() -> Rig:
    """The average adult, in 1,229 vertices."""
    import anny

    log.info("Loading Anny's mesh. The first time, Anny takes a minute or two to write 550 MB to its cache.")
    with redirect_stdout(io.StringIO()), torch.no_grad():  # its geometry library prints a greeting
        model = anny.Anny(rig="game_engine", topology="notoes_collapse10pc", skinning_method="lbs")
        rest = model()

    def bone(name: str) -> int:
        side, _, part = name.rpartition(" ")
        return model.bone_labels.index(BONES[part] + (f"_{side[0]}" if side else ""))

    kept = [bone(name) for name in NAMES]
    owners: list[int] = []  # a finger's weights go to its wrist
    for index, parent in enumerate(model.bone_parents):
        owners.append(kept.index(index) if index in kept else owners[parent] if parent >= 0 else 0)
    shares = model.vertex_bone_weights.float()
    weights = torch.zeros(len(shares), len(NAMES)).scatter_add(
        1, torch.tensor(owners)[model.vertex_bone_indices], shares
    )

    template, places = (
        points.float()[:, [0, 2, 1]] * torch.tensor([1, 1, -1])
        for points in (rest["rest_vertices"][0], rest["rest_bone_poses"][0, kept, :3, 3])
    )
    floor = template.amin(0) * torch.tensor([0, 1, 0])
    scale = HALF["left shoulder"].at[1] / (places - floor)[NAMES.index("left shoulder"), 1]
    return _in_t_pose(Rig((template - floor) * scale, model.faces.long(), weights, tree(), (places - floor) * scale))


def _in_t_pose(rig: Rig) -> Rig:
    """With its arms stretched out, and its elbows set to bend forward."""
    places, rotations = rig.joints.clone(), torch.eye(3).repeat(len(NAMES), 1, 1)
    axes = bone_axes(dict(zip(NAMES, places.double().numpy(), strict=True)))
    for side, sign in (("left", 1), ("right", -1)):
        shoulder, elbow, wrist = (NAMES.index(f"{side} {part}") for part in ("shoulder", "elbow", "wrist"))
        wanted = np.diag([sign, -sign, 0])[:2]  # the bone along x, and its hinge along y
        turns = (Rotation.align_vectors(wanted, axes[NAMES[joint]], [np.inf, 1]) for joint in (shoulder, elbow))
        upper, lower = (torch.from_numpy(turn.as_matrix()).float() for turn, *_ in turns)
        rotations[shoulder], rotations[elbow] = upper, upper.T @ lower
        places[elbow] = places[shoulder] + upper @ (rig.joints[elbow] - rig.joints[shoulder])
        places[wrist] = places[elbow] + lower @ (rig.joints[wrist] - rig.joints[elbow])
    return Rig(rig(rotations[None]).skinned[0].contiguous(), rig.faces.data, rig.weights.data, rig.parents.data, places)
