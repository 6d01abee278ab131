"""From BVH files to a capture: reading, retargeting, the simulated offsets and the split by action."""

import json
import math
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

from sidmill.commands.train import train_recipe
from sidmill.errors import InputError
from sidmill.recipes.body_vae import simulate
from sidmill.recipes.body_vae.generate import NAMES, angle_ranges, clothed, mannequin
from sidmill.recipes.body_vae.human import human
from sidmill.recipes.body_vae.motion import read_bvh, retarget, source_joints
from sidmill.recipes.body_vae.skinning import Rig, rotation_matrices

pytest.importorskip("pymotion")

WORDS = {"shoulder": "arm", "elbow": "fore arm", "wrist": "hand", "ankle": "foot"}
LIMB_BONES = [
    (f"{side} {top}", f"{side} {end}")
    for side in ("left", "right")
    for top, end in (("shoulder", "elbow"), ("elbow", "wrist"), ("hip", "knee"), ("knee", "ankle"))
]


def mixamo(name):
    return "mixamorig:" + " ".join(WORDS.get(word, word) for word in name.split()).title().replace(" ", "")


def suffixed(name):
    side, _, part = name.rpartition(" ")
    return f"{part}_{side[:1]}".upper()


@pytest.fixture(scope="module")
def rig():
    return mannequin(300)[0]


def motion(frames, seed=0):
    """Smooth, and within the joints' ranges."""
    (low, high), rng = angle_ranges(), np.random.default_rng(seed)
    low[0], high[0] = -0.3, 0.3
    waves = np.sin(np.arange(frames)[:, None, None] * rng.uniform(0.1, 0.5, low.shape) + rng.uniform(0, 7, low.shape))
    return rotation_matrices(torch.tensor(low + (high - low) * (1 + waves) / 2).float())


def places(rig, rotations):
    moved = rig.transforms(rotations)
    return ((moved[..., :3, :3] @ rig.joints[..., None])[..., 0] + moved[..., :3, 3]).numpy()


def bvh(rig, rotations, name=mixamo, order="ZXY", seconds=1 / 30, axes=None, world=None):
    """In centimetres. `axes` turns each joint's own frame, which changes the rest pose but not the motion."""
    axes = np.tile(np.eye(3), (len(NAMES), 1, 1)) if axes is None else axes
    world, parents, joints = np.eye(3) if world is None else world, rig.parents.tolist(), rig.joints.numpy() / 10
    columns = [np.tile(world @ joints[0], (len(rotations), 1))]

    def block(joint):
        above = axes[parents[joint]].T if joint else world
        columns.append(Rotation.from_matrix(above @ rotations[:, joint].numpy() @ axes[joint]).as_euler(order, True))
        offset = above @ (joints[joint] - joints[parents[joint]]) if joint else np.zeros(3)
        channels = [f"{axis}position" for axis in "XYZ" if not joint] + [f"{axis}rotation" for axis in order]
        lines = [f"{'JOINT' if joint else 'ROOT'} {name(NAMES[joint])}", "{", "OFFSET {} {} {}".format(*offset)]
        children = [line for child, parent in enumerate(parents) if parent == joint for line in block(child)]
        ending = children or ["End Site", "{", "OFFSET 0 1 0", "}"]
        return [*lines, f"CHANNELS {len(channels)} {' '.join(channels)}", *ending, "}"]

    header = ["HIERARCHY", *block(0), "MOTION", f"Frames: {len(rotations)}", f"Frame Time: {seconds}"]
    return "\n".join(header + [" ".join(f"{value:.5f}" for value in row) for row in np.hstack(columns)]) + "\n"


def read(text, folder):
    (folder / "take.bvh").write_bytes(text.encode())
    return read_bvh(folder / "take.bvh")


@pytest.mark.parametrize(
    "form",
    [
        {},
        {"name": suffixed, "order": "YZX"},
        {"axes": Rotation.random(22, random_state=0).as_matrix()},
        {"world": Rotation.from_euler("x", 90, degrees=True).as_matrix()},
    ],
    ids=["mixamo", "other names and order", "other rest pose", "z up"],
)
def test_the_rig_moves_as_the_file_does(form, rig, tmp_path):
    truth = motion(40)
    found, translation = retarget(read(bvh(rig, truth, **form), tmp_path), rig)
    np.testing.assert_allclose(translation, 0, atol=0.1)
    ours, theirs = places(rig, found), places(rig, truth)
    for top, end in ([NAMES.index(name) for name in bone] for bone in LIMB_BONES):
        np.testing.assert_allclose(ours[:, end] - ours[:, top], theirs[:, end] - theirs[:, top], atol=0.1)
    assert (rig(found).skinned - rig(truth).skinned).norm(dim=2).mean() < 50  # the trunk's rest pose is a guess


def test_line_ends_blank_lines_and_a_faster_rate_change_nothing(rig, tmp_path):
    truth = motion(8)
    untidy = "\ufeff" + bvh(rig, truth, seconds=1 / 120).replace("\n", " \r\n\r\n").replace("OFFSET ", "\tOFFSET\t")
    take = read(untidy, tmp_path)
    joints = source_joints(take)
    assert take.seconds == pytest.approx(1 / 30)
    np.testing.assert_allclose(
        10 * take.positions[:, [joints[name] for name in NAMES]], places(rig, truth[::4]), atol=0.05
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text[: text.rindex("\n", 0, -1)], "it has 2 frames, and its header says 3"),
        (lambda text: text[:-30], "frame 3 has 6. values for 69 channels"),
        (lambda text: text[: text.index("MOTION")], 'no lines "Frames:"'),
        (lambda text: text.replace(".", ","), "with decimal points"),
        (lambda text: text[: text.rindex(" ")] + " nan", "not finite"),
        (lambda text: text.replace("RightHand", "Paw"), "no joint is named as a right hand"),
    ],
)
def test_a_wrong_file_is_named(change, message, rig, tmp_path, monkeypatch):
    monkeypatch.setattr(simulate, "human", lambda: rig)
    (tmp_path / "a.bvh").write_text(bvh(rig, motion(10)))
    (tmp_path / "b.BVH").write_text(change(bvh(rig, motion(3))))
    with pytest.raises(InputError, match=rf"b\.BVH.*{message}"):
        simulate.from_bvh({"": [tmp_path]}, 0, 0)


def test_no_action_is_in_two_splits():
    names = ["walk_1", "Walk-left", "bow2", "bow_01", "run", "kick", "sit", "wave"]
    splits = simulate.split_by_action([Path(f"{name}.bvh") for name in names], [2] * len(names), 0)
    found = {role: {names[frame // 2] for frame in frames} for role, frames in splits.items()}
    assert found == {
        "train": {"kick", "sit", "walk_1", "Walk-left"},
        "validation": {"run"},
        "test": {"bow2", "bow_01", "wave"},
    }


def test_dual_quaternions_keep_the_radius_of_a_twisted_joint():
    along_x = torch.tensor([[0.0, 0, 0], [1, 0, 0]])
    point = Rig(
        torch.tensor([[1.0, 2, 0]]), torch.zeros(1, 3).long(), torch.full((1, 2), 0.5), torch.tensor([-1, 0]), along_x
    )
    turns, shifts = simulate.dual_quaternion_skinning(point, rotation_matrices(3 * along_x[None]))
    found = Rotation.from_quat(turns[0]).apply(point.template.numpy()) + shifts[0].numpy()
    np.testing.assert_allclose(found, [[1, 2 * math.cos(1.5), 2 * math.sin(1.5)]], atol=1e-5)


def test_cloth_hangs_as_a_spring_does_and_floats_in_free_fall(rig, monkeypatch):
    monkeypatch.setattr(simulate, "STIFFNESS", 0)
    covered, forward = clothed(rig)[:, 0] > 0.99, torch.tensor([0.0, 0, 1]).expand(130, len(rig.template), 3)
    drop = simulate.GRAVITY / 2 * ((torch.arange(130.0) - 60).clamp(min=0) / 30) ** 2
    body = rig.template - drop[:, None, None] * torch.tensor([0, 1, 0])
    heights = simulate.cloth(rig, body, forward, 1 / 30)[:, covered, 1]
    np.testing.assert_allclose(heights[59], -simulate.GRAVITY / (math.tau * simulate.FREQUENCY) ** 2, atol=0.1)
    assert heights[60:70].max() > 10  # it swings past its place
    np.testing.assert_allclose(heights[-2], 0, atol=0.2)


def test_a_folder_of_takes_trains_a_model_that_beats_linear_correctives(rig, tmp_path, monkeypatch):
    monkeypatch.setattr(simulate, "human", lambda: rig)
    (takes := tmp_path / "takes").mkdir()
    for seed, (action, frames) in enumerate({"bow": 30, "kick": 120, "run": 20, "sit": 120}.items()):
        (takes / f"{action}.bvh").write_text(bvh(rig, motion(frames, seed), seconds=0.05))
    values = {"data.path": str(takes), "model.latent": 8, "train.steps": 80, "train.warmup_steps": 5}
    train_recipe("body_vae", tmp_path / "out", values | {"tracking.tensorboard": False})
    metrics = json.loads((tmp_path / "out" / "metrics.json").read_text())
    assert metrics["details"]["root_frame"] == 1
    assert metrics["headline"]["model"] < metrics["headline"]["baselines"]["linear_pose_pca"]


def test_annys_limbs_follow_real_motion_capture():
    take = Path(os.environ.get("SIDMILL_DATA", "")) / "mocap" / "kick_normal_001.bvh"
    if not take.is_file():
        pytest.skip("needs mocap/ under SIDMILL_DATA")
    if not pytest.importorskip("anny.paths").get_anny_cache_path().is_dir():
        pytest.skip("Anny's cache takes minutes to build: train body_vae on BVH files once")
    rig, take = human(), read_bvh(take)
    ours, source = places(rig, retarget(take, rig)[0]), source_joints(take)
    assert 1550 < np.ptp(rig.template[:, 1].numpy()) < 1850
    np.testing.assert_allclose(rig.weights.sum(1), 1, atol=1e-4)
    for top, end in LIMB_BONES:
        one = ours[:, NAMES.index(end)] - ours[:, NAMES.index(top)]
        other = take.positions[:, source[end]] - take.positions[:, source[top]]
        cosines = (one * other).sum(1) / np.linalg.norm(one, axis=1) / np.linalg.norm(other, axis=1)
        assert cosines.min() > 0.999
