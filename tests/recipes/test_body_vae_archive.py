import struct

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from sidmill.errors import InputError
from sidmill.recipes.body_vae.capture import read_capture

FRAMES = 12
TEMPLATE = np.array([[0.0, 0, 0], [0, 1, 0], [1, 0, 0], [1, 0, 1], [2, 0, 0]])
POSES = np.zeros((FRAMES, 2, 3))
POSES[:, 1, 2] = np.linspace(0, 1.5, FRAMES)
MATRICES = Rotation.from_rotvec(POSES.reshape(-1, 3)).as_matrix().reshape(FRAMES, 2, 3, 3)
VERTICES = np.tile(TEMPLATE, (FRAMES, 1, 1))
VERTICES[:, 4] = MATRICES[:, 1, :, 0] + [1, 0, 0]  # the tip of a hinge, which is all that moves
SHIFT = np.arange(FRAMES * 3.0).reshape(FRAMES, 3)
HINGE = {
    "template": TEMPLATE,
    "faces": np.array([[0, 1, 2], [2, 3, 4]]),
    "weights": np.array([[1, 0], [1, 0], [0.5, 0.5], [0, 1], [0, 1]]),
    "parents": np.array([-1, 0]),
    "joints": np.array([[0.0, 0, 0], [1, 0, 0]]),
    "poses": POSES,
    "vertices": VERTICES,
}


@pytest.fixture
def saved(tmp_path):
    def save(changes, how=np.savez):
        how(tmp_path / "a.npz", **{key: array for key, array in (HINGE | changes).items() if array is not None})
        return tmp_path / "a.npz"

    return save


def edited(key, index, value):
    array = HINGE[key].astype(float)
    array[index] = value
    return {key: array}


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"poses": POSES.reshape(FRAMES, 6)},
        {"poses": MATRICES},
        {"poses": None, "global_orient": POSES[:, 0], "body_pose": POSES[:, 1:]},
        {"poses": None, "global_orient": MATRICES[:, :1], "body_pose": MATRICES[:, 1:]},
        {"vertices": None, "verts": VERTICES + SHIFT[:, None], "trans": SHIFT},
        {"template": None, "v_template": TEMPLATE, "faces": None, "f": HINGE["faces"].astype(np.uint32)},
        {"parents": None, "kintree_table": np.array([[2**32 - 1, 0], [0, 1]], np.uint32)},
        {"joints": None, "J": HINGE["joints"], "J_regressor": np.array(object()), "bs_style": np.array("lbs")},
        {"joints": None, "J_regressor": np.eye(5)[[0, 2]]},
        {"weights": None, "Weights": HINGE["weights"] * 0.997},
        {"vertices": np.asfortranarray(VERTICES.astype(">f4"))},
    ],
)
def test_every_spelling_gives_the_same_capture(saved, changes):
    capture = read_capture(saved(changes, np.savez_compressed))
    for name, tensor in capture.rig.tensors().items():
        np.testing.assert_allclose(tensor, HINGE[name], atol=1e-6)
    np.testing.assert_allclose(capture.rotations, MATRICES, atol=1e-6)
    np.testing.assert_allclose(capture.vertices, VERTICES, atol=1e-5)
    assert capture.valid.all()


@pytest.mark.parametrize(
    "changes",
    [
        edited("vertices", 5, np.nan),
        edited("poses", 5, np.nan),
        edited("vertices", 5, 1e9) | {"valid": np.arange(FRAMES) != 5},
        {"poses": MATRICES * (np.arange(FRAMES) != 5)[:, None, None, None], "valid": 1 * (np.arange(FRAMES) != 5)},
    ],
)
def test_a_frame_is_failed_if_it_is_marked_or_all_nan(saved, changes):
    assert np.flatnonzero(~read_capture(saved(changes)).valid.numpy()).tolist() == [5]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"faces": None}, 'no array named "faces"'),
        ({"verts": VERTICES}, '"vertices" and "verts" mean the same'),
        ({"weights": np.array({"a": 1})}, "Pickled objects"),
        ({"faces": np.array(["0 1 2"])}, "not a plain array of numbers"),
        (edited("template", (3, 1), np.inf), '"template", row 3: inf'),
        ({"template": TEMPLATE * 0}, "at one point"),
        ({"faces": HINGE["faces"] + 1}, '"faces", row 1: there is no vertex 5. Number the vertices from 0 to 4'),
        (edited("faces", (0, 0), -1), "no vertex -1"),
        ({"faces": np.array([[0, 1, 2, 3]])}, "Triangulate"),
        ({"weights": HINGE["weights"].T}, r"must be \(5, 2\)"),
        (edited("weights", 2, [0.5, 0.2]), '"weights", row 2: the sum is 0.7'),
        (edited("weights", 2, [1.5, -0.5]), "the least -0.5"),
        ({"parents": np.array([1, -1])}, "Put the root first"),
        ({"parents": np.array([-1, 1])}, "joint 1 has parent 1"),
        ({"parents": np.array([-1, -1])}, "Give one root"),
        ({"parents": np.array([[-1, 0], [1, 0]])}, "second row"),
        ({"joints": np.zeros((FRAMES, 2, 3))}, "in the rest pose"),
        ({"poses": POSES[1:]}, '"vertices" has 12 frames'),
        ({"poses": POSES[:, 1:]}, "the rig has 2 joints, the root among them"),
        ({"poses": MATRICES * [1, 1, -1]}, "not a rotation"),
        ({"vertices": VERTICES[:, 1:]}, r"must be \(frames, 5, 3\)"),
        (edited("vertices", (7, 2), np.nan), '"vertices", frame 7: some values are not finite'),
        ({"valid": np.arange(FRAMES)}, "true or false"),
        ({"valid": np.arange(FRAMES) < 9}, "9 of its 12 frames are tracked"),
        ({"vertices": VERTICES * 1000}, "in 12 of 12 frames.* one unit"),
        ({"vertices": VERTICES + SHIFT[:, None]}, '"translation" is given'),
        (edited("vertices", 4, 0), "in 1 of 12 frames.*frame 4"),
    ],
)
def test_a_fault_is_named_with_its_place(saved, changes, message):
    with pytest.raises(InputError, match=f"a.npz: .*{message}"):
        read_capture(saved(changes))


def test_an_oversized_archive_is_refused_by_its_directory_alone(saved):
    path = saved({})
    content = bytearray(path.read_bytes())
    struct.pack_into("<I", content, content.rindex(b"PK\x01\x02") + 24, 3 * 2**30)  # the last member's unpacked size
    path.write_bytes(content)
    with pytest.raises(InputError, match=r"unpacks to 3\.00 GiB"):
        read_capture(path)


def test_a_file_cut_short_or_damaged_is_refused(saved):
    path = saved({}, np.savez_compressed)
    content = path.read_bytes()
    for broken in (b"", b"v 0 0 0\n", content[:-30], content[:90] + bytes(20) + content[110:]):
        path.write_bytes(broken)
        with pytest.raises(InputError, match=r"not a readable \.npz|damaged"):
            read_capture(path)
