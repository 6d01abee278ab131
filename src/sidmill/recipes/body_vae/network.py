"""The model: unskin, encode to a Gaussian latent, decode latent and pose to offsets, and skin again."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from sidmill.errors import InputError
from sidmill.recipes.arrays import given, given_shape, refuse_others
from sidmill.recipes.body_vae.capture import chunks
from sidmill.recipes.body_vae.components import DECODERS, ENCODERS, Basis, JointFeatures, LocalCorrectives, Surface
from sidmill.recipes.body_vae.params import ModelParams
from sidmill.recipes.body_vae.skinning import Rig, Skin, pose_rotations, turn


class Posed(NamedTuple):
    """All that follows from some poses alone."""

    skin: Skin  # with the correctives
    features: Tensor


class Model(nn.Module):
    """Its modules become the recipe's, so they are the names in `train.module_lr` and `train.module_init`."""

    def __init__(self, rig: Rig, params: ModelParams) -> None:
        super().__init__()
        joints, self.params, self.rig = len(rig.parents) - 1, params, rig
        self.basis = Basis(len(rig.template), params.basis, joints if params.correctives == "local" else 0)
        self.pose = JointFeatures(rig.parents, params.joint_features)
        self.encoder = ENCODERS[params.encoder](params.basis, params.width, params.latent)
        self.decoder = DECODERS[params.decoder](
            params.latent, joints * params.joint_features, params.width, params.basis
        )
        self.correctives = LocalCorrectives(rig, params.joint_features) if params.correctives == "local" else None
        self.surface = Surface(rig, params.width) if params.surface == "mlp" else None

    def posed(self, rotations: Tensor) -> Posed:
        skin, features = self.rig(rotations), self.pose(rotations)
        if self.correctives:
            offsets = self.basis.by_pose(rotations) + self.basis.scale * self.correctives(features)
            skin = replace(skin, skinned=skin.posed(offsets))
        return Posed(skin, features)

    def encode(self, posed: Posed, vertices: Tensor) -> tuple[Tensor, Tensor]:
        """The latent's mean and log variance. The encoder sees only what the pose leaves unexplained."""
        with torch.no_grad():
            seen = self.basis.coordinates(posed.skin.offsets(vertices, bool(self.basis.root_frame)))
        zero = seen.new_zeros(len(seen), self.params.latent)
        return self.encoder.encode(seen - self._coordinates(posed, zero), self.basis.spreads)

    def decode(self, posed: Posed, latent: Tensor) -> Tensor:
        """Posed vertices."""
        skin, scale = posed.skin, self.basis.scale
        moved = skin.turned(self.basis.offsets(self._coordinates(posed, latent)), bool(self.basis.root_frame))
        if self.surface:
            moved = moved + skin.turned(scale * self.surface(turn(skin.matrices.transpose(1, 2), moved / scale)))
        return skin.skinned + moved

    def reconstruct(self, rotations: Tensor, vertices: Tensor) -> tuple[Tensor, Tensor]:
        """The posed vertices as their latent gives them, and that latent."""
        posed = self.posed(rotations)
        latent, origin = (self.encode(posed, mesh)[0] for mesh in (vertices, posed.skin.skinned))
        for _ in range(self.params.refine):  # reweighted least squares, which lowers the mean distance
            errors = vertices - self.decode(posed, latent)
            lengths = errors.square().sum(2, keepdim=True).sqrt() + 1e-6 * self.basis.scale
            weights = 1.5 / (0.2 + lengths / lengths.mean(1, keepdim=True))
            latent = latent + self.encode(posed, posed.skin.skinned + weights * errors)[0] - origin
        return self.decode(posed, latent), latent

    def animate(self, rotations: Tensor, latent: Tensor | None = None) -> Tensor:
        """Posed vertices. With no latent it is zero, the prior's mean, and they follow from the pose alone."""
        zero = rotations.new_zeros(len(rotations), self.params.latent)
        return self.decode(self.posed(rotations), zero if latent is None else latent)

    def _coordinates(self, posed: Posed, latent: Tensor) -> Tensor:
        return self.decoder.decode(latent, posed.features) * self.basis.spreads


class Laplacian(nn.Module):
    """Each vertex minus the mean of its neighbours. It is 0 at a vertex that is in no face."""

    def __init__(self, faces: Tensor, vertices: int) -> None:
        super().__init__()
        edges = faces[:, [0, 1, 1, 2, 2, 0, 1, 0, 2, 1, 0, 2]].reshape(-1, 2)
        edges = edges[edges[:, 0] != edges[:, 1]]
        alone = (edges[:, 0].bincount(minlength=vertices) == 0).nonzero()[:, 0]
        pairs = torch.cat([edges[:, 0] * vertices + edges[:, 1], alone * vertices + alone]).unique()
        self.neighbours: Tensor
        self.starts: Tensor
        self.register_buffer("neighbours", pairs % vertices, persistent=False)
        self.register_buffer("starts", torch.searchsorted(pairs, torch.arange(vertices) * vertices), persistent=False)

    def forward(self, points: Tensor) -> Tensor:
        """(frames, vertices, 3) → the same."""
        rows = points.mT.flatten(0, 1).T.contiguous()
        means = nn.functional.embedding_bag(self.neighbours, rows, self.starts, mode="mean")
        return (rows - means).unflatten(1, (-1, 3)).transpose(0, 1)


def kl_from_prior(mean: Tensor, log_variance: Tensor) -> Tensor:
    """KL of each row's diagonal Gaussian from the standard normal, in nats."""
    return (mean.square() + log_variance.exp() - 1 - log_variance).sum(1) / 2


def ramp(step: int, steps: int) -> float:
    """From 0 at the start to 1 after `steps`."""
    return min(1.0, step / steps) if steps else 1.0


@torch.no_grad()
def predict(model: Model, inputs: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """The trained model as a function from named arrays to meshes."""
    rig, joints = model.rig, len(model.rig.parents)
    poses = given(inputs, "poses", "frames", *(given_shape(inputs, "poses")[1:] or (joints, 3)))
    rotations, count = pose_rotations(poses, joints), len(poses)
    refuse_others(inputs, "poses", "translation", "latent", "vertices")
    if "latent" in inputs and "vertices" in inputs:
        raise InputError('Give "latent" to decode it, or "vertices" to reconstruct them, but not both.')

    shift = given(inputs, "translation", count, 3)[:, None] if "translation" in inputs else torch.zeros(())
    pieces = chunks(torch.arange(count), rig)
    if "vertices" in inputs:
        seen = given(inputs, "vertices", count, len(rig.template), 3) - shift
        meshes, latents = zip(*(model.reconstruct(rotations[each], seen[each]) for each in pieces), strict=True)
        vertices, latent = torch.cat(meshes), torch.cat(latents)
    else:
        shape = (count, model.params.latent)
        latent = given(inputs, "latent", *shape) if "latent" in inputs else torch.zeros(shape)
        vertices = torch.cat([model.animate(rotations[each], latent[each]) for each in pieces])
    outputs = {"vertices": vertices + shift, "faces": rig.faces.clone(), "latent": latent}
    return {name: tensor.contiguous().numpy() for name, tensor in outputs.items()}
