"""A capture is a rig with its posed frames: its split for training, validation and test, and its .npz file."""

import zipfile
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from tokenize import TokenError

import numpy as np
import torch
from torch import Tensor

from sidmill.errors import InputError
from sidmill.recipes.arrays import has_shape
from sidmill.recipes.body_vae.skinning import Rig, pose_rotations

MIN_FRAMES = 10
SPLITS = ("train", "validation", "test")


@dataclass(frozen=True)
class Capture:
    rig: Rig
    rotations: Tensor  # (frames, joints, 3, 3)
    vertices: Tensor  # (frames, vertices, 3), without the root's translation
    valid: Tensor  # (frames,), false where tracking failed; the other tensors mean nothing there


def chunks(frames: Tensor, rig: Rig) -> tuple[Tensor, ...]:
    """`frames` in pieces whose skinning fits in a processor's cache."""
    return frames.split(max(1, 2**17 // len(rig.template)))


def split(valid: Tensor, gap: int) -> dict[str, Tensor]:
    """The frames for training, validation and test.

    Neighbouring frames are nearly alike, so whole segments are held out. The tracked frames are cut into up to four
    parts, and each ends with a tenth for validation and a tenth for test. A gap lies between any two segments.
    Failed frames stay in a training segment, whose batches leave them out.
    """
    tracked = valid.nonzero()[:, 0]
    segments: dict[str, list[Tensor]] = {name: [] for name in SPLITS}
    parts = tracked.tensor_split(min(4, max(1, len(tracked) // 250)))
    for part in parts:
        held, unused = len(part) // 10, min(gap, len(part) // 10)
        after = 0 if part is parts[-1] else unused
        train, _, validation, _, test, _ = part.split(
            [len(part) - 2 * (held + unused) - after, unused, held, unused, held, after]
        )
        with_failed = torch.arange(int(train[0]), int(train[-1]) + 1)
        for name, frames in zip(SPLITS, (with_failed, validation, test), strict=True):
            segments[name].append(frames)
    return {name: torch.cat(frames) for name, frames in segments.items()}


@dataclass(frozen=True)
class Frames:
    """The engine's `Data`. A batch leaves out failed frames, and is skipped if it has no others."""

    capture: Capture
    frames: Tensor

    def __len__(self) -> int:
        return len(self.frames)

    def batch(self, indices: np.ndarray, rng: np.random.Generator) -> tuple[Tensor, Tensor] | None:
        frames = self.frames[indices]
        frames = frames[self.capture.valid[frames]]
        if not len(frames):
            return None
        return self.capture.rotations.index_select(0, frames), self.capture.vertices.index_select(0, frames)


MAX_BYTES = 2 * 2**30  # unpacked
MAX_JOINTS = 512
MAX_SKINNING_ERROR = (
    0.1  # the largest mean distance of a frame from the skinned template, as a share of the body's size
)
KEYS = {
    "template": ("v_template",),
    "faces": ("f", "triangles"),
    "weights": ("lbs_weights", "skinning_weights"),
    "parents": ("kintree_table",),
    "joints": ("J", "rest_joints"),
    "poses": ("pose", "full_pose"),
    "translation": ("trans", "transl"),
    "vertices": ("verts", "v"),
    "valid": (),
    "J_regressor": (),
    "global_orient": ("root_orient",),
    "body_pose": ("pose_body",),
}
Arrays = Mapping[str, np.ndarray]


def read_capture(path: Path) -> Capture:
    try:
        arrays = _unpack(path)
        return _capture(arrays, _rig(arrays))
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def joined(parts: Mapping[str, Sequence[Path]]) -> tuple[Capture, dict[str, Tensor]]:
    """One capture of the files that are listed for each part, and its split."""
    captures = {path: read_capture(path) for paths in parts.values() for path in paths}
    first, rig = next((path, capture.rig) for path, capture in captures.items())
    for path, capture in captures.items():
        if other := [name for name, own in capture.rig.tensors().items() if not own.equal(rig.tensors()[name])]:
            raise InputError(f'{path}: "{other[0]}" is not that of {first}. All files must hold one body.')
    columns = zip(*((each.rotations, each.vertices, each.valid) for each in captures.values()), strict=True)
    roles = [role for role, paths in parts.items() for _ in paths]
    return Capture(rig, *map(torch.cat, columns)), frames_by_role(
        roles, [len(each.valid) for each in captures.values()]
    )


def frames_by_role(roles: Sequence[str], lengths: Sequence[int]) -> dict[str, Tensor]:
    """The split of takes of these lengths, joined end to end."""
    return {role: torch.from_numpy(np.flatnonzero(np.repeat(roles, lengths) == role)) for role in SPLITS}


def write_capture(path: Path, capture: Capture, frames: Tensor) -> None:
    columns = {"poses": capture.rotations, "vertices": capture.vertices, "valid": capture.valid}
    tensors = capture.rig.tensors() | {name: column[frames] for name, column in columns.items()}
    arrays: dict = {name: tensor.cpu().numpy() for name, tensor in tensors.items()}
    np.savez(path, **arrays)


def _unpack(path: Path) -> Arrays:
    """The arrays under their first names in `KEYS`. No other member is unpacked."""
    names = {f"{name}.npy".lower(): key for key, others in KEYS.items() for name in (key, *others)}
    try:
        with zipfile.ZipFile(path) as archive:
            members: dict[str, zipfile.ZipInfo] = {}
            for member in archive.infolist():
                key = names.get(member.filename.lower())
                if key and (other := members.setdefault(key, member)) is not member:
                    raise InputError(f'"{other.filename[:-4]}" and "{member.filename[:-4]}" mean the same. Keep one.')
            if "joints" in members:
                members.pop("J_regressor", None)  # not needed then, and often pickled
            if (size := sum(member.file_size for member in members.values())) > MAX_BYTES:
                raise InputError(
                    f"it unpacks to {size / 2**30:.2f} GiB, and the limit is {MAX_BYTES // 2**30} GiB. "
                    "Save it in float32, or keep every second frame."
                )
            return {key: _array(archive, member) for key, member in members.items()}
    except (OSError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"not a readable .npz file ({error}). Save the arrays with numpy.savez.") from None


def _array(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> np.ndarray:
    fault = InputError(
        f'"{member.filename[:-4]}" is damaged, or not a plain array of numbers. '
        "Pickled objects, such as sparse matrices and chumpy arrays, are not read: save it as a dense array."
    )
    try:
        with archive.open(member) as file:
            array = np.lib.format.read_array(file, allow_pickle=False)
    except (ValueError, MemoryError, SyntaxError, TokenError):  # numpy parses the header as Python
        raise fault from None
    if array.dtype.kind not in "biuf":
        raise fault
    return array


def _required(arrays: Arrays, key: str) -> np.ndarray:
    if key not in arrays:
        others = " or ".join(f'"{name}"' for name in KEYS[key])
        raise InputError(f'it has no array named "{key}" (or {others}). Add it.')
    return arrays[key]


def _shaped(array: np.ndarray, key: str, *shape: int | str, advice: str = "") -> np.ndarray:
    if not has_shape(array, shape):
        raise InputError(f'"{key}" has shape {array.shape}, but must be ({", ".join(map(str, shape))}).{advice}')
    return array


def _finite(arrays: Arrays, key: str, *shape: int | str, advice: str = "") -> np.ndarray:
    """A part of the rig, in float64."""
    array = _shaped(_required(arrays, key), key, *shape, advice=advice).astype(np.float64)
    if len(faults := np.argwhere(~np.isfinite(array))):
        raise InputError(f'"{key}", row {faults[0, 0]}: {array[tuple(faults[0])]} is not a finite number.')
    return array


def _rig(arrays: Arrays) -> Rig:
    template = _finite(arrays, "template", "vertices", 3)
    count, parents = len(template), _parents(arrays)
    if not np.ptp(template, axis=0).any():
        raise InputError('all vertices of "template" are at one point. Give the mesh in its rest pose.')

    faces = _finite(arrays, "faces", "triangles", 3, advice=" Triangulate the mesh.")
    if len(faults := np.argwhere((faces < 0) | (faces >= count) | (faces % 1 != 0))):
        raise InputError(
            f'"faces", row {faults[0, 0]}: there is no vertex {faces[tuple(faults[0])]:.10g}. '
            f"Number the vertices from 0 to {count - 1}."
        )

    weights = _finite(arrays, "weights", count, len(parents), advice=" Give a row per vertex and a column per joint.")
    sums = weights.sum(1)
    if len(rows := np.flatnonzero((weights.min(1) < -1e-4) | (abs(sums - 1) > 0.01))):
        row = rows[0]
        raise InputError(
            f'"weights", row {row}: the sum is {sums[row]:.4g} and the least {weights[row].min():.4g}. '
            "A vertex's weights must sum to 1, and none may be negative."
        )

    if "joints" not in arrays and "J_regressor" in arrays:
        joints = _finite(arrays, "J_regressor", len(parents), count) @ template
    else:
        joints = _finite(arrays, "joints", len(parents), 3, advice=" Give the joints' positions in the rest pose.")
    return Rig(
        _floats(template),
        torch.from_numpy(faces.astype(np.int64, order="C")),
        _floats(weights / sums[:, None]),
        torch.from_numpy(parents),
        _floats(joints),
    )


def _parents(arrays: Arrays) -> np.ndarray:
    table = _required(arrays, "parents")
    if table.ndim == 2 and len(table) == 2:  # SMPL's kintree_table: the parents, above the joints' own numbers
        if (table[1] != np.arange(table.shape[1])).any():
            raise InputError('the second row of "kintree_table" must number the joints 0, 1, 2 and so on.')
        table = table[0]
    parents = _finite({"parents": table}, "parents", "joints")
    if not 2 <= len(parents) <= MAX_JOINTS:
        raise InputError(f'"parents" must list from 2 to {MAX_JOINTS} joints, not {len(parents)}.')
    if parents[0] not in (-1, 0, 2**32 - 1):  # SMPL's files hold −1 as an unsigned number
        raise InputError(f'"parents": joint 0 has parent {parents[0]:.10g}. Put the root first, with parent -1.')
    for joint, parent in enumerate(parents[1:], 1):
        if not (0 <= parent < joint and parent.is_integer()):
            raise InputError(
                f'"parents": joint {joint} has parent {parent:.10g}. Give one root, and parents before children.'
            )
    parents[0] = -1
    return parents.astype(np.int64)


def _poses(arrays: Arrays, frames: int) -> Tensor:
    """One row per frame."""
    apart = "poses" not in arrays and "body_pose" in arrays
    rows = []
    for key in ("global_orient", "body_pose") if apart else ("poses",):
        array = _required(arrays, key)
        if array.shape[:1] != (frames,):
            raise InputError(f'"{key}" has shape {array.shape}, but "vertices" has {frames} frames. Give a pose each.')
        rows.append(_floats(array))
    return torch.cat([row.reshape(frames, -1) for row in rows], 1) if apart else rows[0]


def _capture(arrays: Arrays, rig: Rig) -> Capture:
    advice = " Every frame needs the template's vertices, in the same order."
    shape = ("frames", len(rig.template), 3)
    vertices = _floats(_shaped(_required(arrays, "vertices"), "vertices", *shape, advice=advice))
    frames = len(vertices)
    translation = _floats(_shaped(arrays.get("translation", np.zeros((frames, 3))), "translation", frames, 3))
    columns = {"vertices": vertices, "poses": _poses(arrays, frames), "translation": translation}

    marks = _shaped(arrays.get("valid", np.ones(frames)), "valid", frames)
    if not np.isin(marks, (0, 1)).all():
        raise InputError('"valid" must hold true or false for each frame.')
    valid = torch.from_numpy(marks.astype(bool))
    for column in columns.values():
        valid &= ~column.reshape(frames, -1).isnan().all(1)
    for key, column in columns.items():
        if len(faults := (valid & ~column.reshape(frames, -1).isfinite().all(1)).nonzero()):
            raise InputError(
                f'"{key}", frame {int(faults[0])}: some values are not finite. Fill them in, '
                'or mark the frame as failed by false in "valid".'
            )
    if valid.sum() < MIN_FRAMES:
        raise InputError(f"{int(valid.sum())} of its {frames} frames are tracked. At least {MIN_FRAMES} are needed.")

    rotations = pose_rotations(columns["poses"], len(rig.parents), valid)
    capture = Capture(rig, rotations, vertices.sub_(translation[:, None]), valid)
    _check_fit(capture)
    return capture


def _check_fit(capture: Capture) -> None:
    """Valid arrays can still differ in unit or convention, which shows as a large skinning error."""
    rig, tracked = capture.rig, capture.valid.nonzero()[:, 0]
    errors = [
        (rig(capture.rotations[chunk]).skinned - capture.vertices[chunk]).norm(dim=2).mean(1)
        for chunk in chunks(tracked, rig)
    ]
    shares = torch.cat(errors) / rig.size
    if len(faults := (~(shares <= MAX_SKINNING_ERROR)).nonzero()[:, 0]):
        raise InputError(
            f"in {len(faults)} of {len(tracked)} frames, the vertices are far from the skinned template (in frame "
            f"{int(tracked[faults[0]])}, by {shares[faults[0]]:.0%} of the body's size). Check that all arrays share "
            'one unit, that poses are in radians and that "translation" is given. Mark failed frames in "valid".'
        )


def _floats(array: np.ndarray) -> Tensor:
    return torch.from_numpy(np.ascontiguousarray(array, dtype=np.float32))
