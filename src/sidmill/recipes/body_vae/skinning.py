"""Linear blend skinning, its inverse, and the forms in which poses may be given."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from sidmill.errors import InputError

# Where opposed bones share a vertex, their blend flattens space and has no inverse. The inverse fades to zero as the
# determinant falls below this, and is off by a millionth where it is 1.
SINGULAR_BELOW = 1e-3


def rotation_matrices(axis_angle: Tensor) -> Tensor:
    """(..., 3) in radians → (..., 3, 3), by Rodrigues' formula."""
    x, y, z = axis_angle.unbind(-1)
    zero = torch.zeros_like(x)
    cross = torch.stack([zero, -z, y, z, zero, -x, -y, x, zero], -1).unflatten(-1, (3, 3))
    half_turns = axis_angle.norm(dim=-1)[..., None, None] / torch.pi
    # sin θ / θ and (1 − cos θ) / θ², in forms that hold at θ = 0
    return torch.eye(3).to(cross) + half_turns.sinc() * cross + (half_turns / 2).sinc() ** 2 / 2 * cross @ cross


def apply_matrices(matrices: Tensor, vectors: Tensor) -> Tensor:
    """(frames, 3, 3, vertices) times (frames, vertices, 3). Vertices go last, where arithmetic is vectorised."""
    x, y, z = vectors.mT.contiguous()[:, None].unbind(2)
    return (matrices[:, :, 0] * x).addcmul_(matrices[:, :, 1], y).addcmul_(matrices[:, :, 2], z).mT


class _ApplyMatrices(torch.autograd.Function):
    """`apply_matrices`, with a gradient for the vectors alone. It avoids autograd's sums over the broadcast axis."""

    @staticmethod
    def forward(context: Any, matrices: Tensor, vectors: Tensor) -> Tensor:
        context.save_for_backward(matrices)
        return apply_matrices(matrices, vectors)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[None, Tensor]:
        return None, apply_matrices(context.saved_tensors[0].transpose(1, 2), gradients[0])


turn = _ApplyMatrices.apply


@dataclass(frozen=True)
class Skin:
    """A rig in some poses. Offsets are from the template, and of shape (frames, vertices, 3).

    In the rest frame they turn with their limb, as muscles do. In the root's frame they turn with the whole body
    alone, as does cloth that hangs and swings.
    """

    matrices: Tensor  # (frames, 3, 3, vertices): each vertex's blend of its joints' rotations
    root: Tensor  # (frames, 3, 3, 1): the root's rotation
    skinned: Tensor  # (frames, vertices, 3): the template in these poses

    def turned(self, offsets: Tensor, root_frame: bool = False) -> Tensor:
        return turn(self.root if root_frame else self.matrices, offsets)

    def posed(self, offsets: Tensor, root_frame: bool = False) -> Tensor:
        return self.skinned + self.turned(offsets, root_frame)

    def offsets(self, posed: Tensor, root_frame: bool = False) -> Tensor:
        """The inverse of `posed`."""
        if root_frame:
            return apply_matrices(self.root.transpose(1, 2), posed - self.skinned)
        (a, b, c), (d, e, f), (g, h, i) = (row.unbind(1) for row in self.matrices.unbind(1))
        cofactors = [
            *(e * i - f * h, c * h - b * i, b * f - c * e),
            *(f * g - d * i, a * i - c * g, c * d - a * f),
            *(d * h - e * g, b * g - a * h, a * e - b * d),
        ]
        determinant = a * cofactors[0] + b * cofactors[3] + c * cofactors[6]
        adjugate = torch.stack(cofactors, 1).unflatten(1, (3, 3))
        return (
            apply_matrices(adjugate, posed - self.skinned)
            * (determinant / (determinant**2 + SINGULAR_BELOW**2))[..., None]
        )


class Rig(nn.Module):
    """A mesh bound to a tree of joints, in which every parent comes before its children."""

    NAMES = ("template", "faces", "weights", "parents", "joints")

    def __init__(self, template: Tensor, faces: Tensor, weights: Tensor, parents: Tensor, joints: Tensor) -> None:
        super().__init__()
        # Frozen parameters are saved like buffers, but are not sent between workers after every step.
        self.template, self.faces, self.weights, self.parents, self.joints = (
            nn.Parameter(tensor, requires_grad=False) for tensor in (template, faces, weights, parents, joints)
        )

    def tensors(self) -> dict[str, Tensor]:
        return {name: getattr(self, name).detach() for name in self.NAMES}

    @property
    def size(self) -> float:
        """The diagonal of the template's bounding box."""
        return float((self.template.amax(0) - self.template.amin(0)).norm())

    def normals(self) -> Tensor:
        """Of the template's vertices. It is zero at one that is in no face."""
        a, b, c = self.template[self.faces].unbind(1)
        areas = torch.linalg.cross(b - a, c - a).repeat_interleave(3, 0)
        sums = torch.zeros_like(self.template).index_add(0, self.faces.flatten(), areas)
        return nn.functional.normalize(sums / self.size**2)

    def transforms(self, rotations: Tensor) -> Tensor:
        """How each joint moves the rest pose: (frames, joints, 4, 4)."""
        pivots = self.joints[..., None]
        local = rotations.new_zeros(*rotations.shape[:2], 4, 4)
        local[..., :3, :3], local[..., :3, 3:], local[..., 3, 3] = rotations, pivots - rotations @ pivots, 1
        chain = list(local.unbind(1))
        for joint, parent in enumerate(self.parents.tolist()[1:], 1):
            chain[joint] = chain[parent] @ chain[joint]
        return torch.stack(chain, 1)

    def forward(self, rotations: Tensor) -> Skin:
        """`rotations` are (frames, joints, 3, 3), each about its joint's rest position and relative to its parent."""
        with torch.autocast(rotations.device.type, enabled=False):  # bfloat16 places a hand to within 4 mm
            joints_last = self.transforms(rotations).permute(0, 2, 3, 1)[:, :3].contiguous()
            blend = joints_last @ self.weights.T  # (frames, 3, 4, vertices)
        matrices = blend[:, :, :3]
        skinned = blend[:, :, 3].mT + apply_matrices(matrices, self.template[None])
        return Skin(matrices, rotations[:, 0, :, :, None], skinned)


def pose_rotations(poses: Tensor, joints: int, valid: Tensor | None = None) -> Tensor:
    """Axis-angle vectors or matrices, flattened or not, as (frames, joints, 3, 3). Checks the `valid` frames only."""
    if poses.shape[1:] in ((joints, 3), (joints * 3,)):
        return rotation_matrices(poses.reshape(-1, joints, 3))
    if poses.shape[1:] not in ((joints, 3, 3), (joints, 9), (joints * 9,)):
        raise InputError(
            f'"poses" has shape {tuple(poses.shape)}, but the rig has {joints} joints, the root among them. '
            f"Give axis-angle vectors, (frames, {joints}, 3), or rotation matrices, (frames, {joints}, 3, 3)."
        )
    matrices = poses.reshape(-1, joints, 3, 3)
    wrong = ((matrices @ matrices.mT - torch.eye(3)).abs().amax((2, 3)) > 0.01) | (matrices.det() < 0)
    if len(faults := (wrong if valid is None else wrong & valid[:, None]).nonzero()):
        frame, joint = faults[0].tolist()
        raise InputError(f'"poses", frame {frame}, joint {joint}: not a rotation. Remove any scaling or mirroring.')
    return matrices
