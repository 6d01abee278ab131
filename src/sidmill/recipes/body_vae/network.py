"""The model: unskin, encode to a Gaussian latent, decode latent and pose to offsets, and skin again."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from sidmill.errors import InputError
from sidmill.recipes.arrays import given, given_shape, refuse_others
from sidmill.recipes.body_vae.capture import chunks
from sidmill.recipes.body_vae.params import ModelParams
from sidmill.recipes.body_vae.skinning import Rig, pose_rotations


def principal_components(rows: Tensor, count: int) -> Tensor:
    """The strongest `count` directions of centred `rows`, or as many as they have, as orthonormal rows."""
    rank = min(count, len(rows) - 1, rows.shape[1])
    # The randomised method is accurate only well short of the last direction that it looks for.
    _, _, directions = torch.svd_lowrank(rows, min(rank + 24, *rows.shape), niter=2)
    return directions.T[:rank]


JOINT_WIDTH = 32
ENCODER_GAIN = 10  # the squares of all coordinates sum to 1, so most are far smaller than a network expects


class Basis(nn.Module):
    """Offsets ↔ their coordinates along fixed principal components, in units of the offsets' spread.

    With it, the networks need no weight per vertex, and do not depend on the unit of length.
    """

    def __init__(self, vertices: int, size: int) -> None:
        super().__init__()
        self.mean = nn.Parameter(torch.zeros(3 * vertices), requires_grad=False)
        self.directions = nn.Parameter(torch.zeros(size, 3 * vertices), requires_grad=False)
        self.spreads = nn.Parameter(torch.zeros(size), requires_grad=False)  # of each coordinate
        self.scale = nn.Parameter(torch.ones(()), requires_grad=False)  # a vertex's RMS distance from its mean

    def fit(self, offsets: Tensor, least_scale: float) -> None:
        rows = offsets.mT.flatten(1)
        self.mean.copy_(rows.mean(0))
        rows = rows - self.mean
        self.scale.copy_((3 * rows.square().mean()).sqrt().clamp(min=least_scale))
        found = principal_components(rows / self.scale, len(self.directions))
        self.directions[: len(found)] = found
        self.spreads.copy_(self.coordinates(offsets).square().mean(0).sqrt())

    def coordinates(self, offsets: Tensor) -> Tensor:
        return (offsets.mT.flatten(1) - self.mean) @ self.directions.T / self._unit()

    def offsets(self, coordinates: Tensor) -> Tensor:
        with torch.autocast(coordinates.device.type, enabled=False):
            return torch.addmm(self.mean, coordinates.float() * self._unit(), self.directions).unflatten(1, (3, -1)).mT

    def _unit(self) -> Tensor:
        return self.scale * (len(self.mean) / 3) ** 0.5


class JointFeatures(nn.Module):
    """A small network for each joint but the root, which sees that joint's rotation and its parent's.

    Shape depends on nearby joints, so this needs few weights and generalises to unseen poses.
    """

    def __init__(self, parents: Tensor, features: int) -> None:
        super().__init__()
        count = len(parents) - 1
        self.pairs: Tensor
        self.register_buffer("pairs", torch.stack([torch.arange(1, count + 1), parents[1:]], 1), persistent=False)
        self.first = nn.Parameter(torch.randn(count, 18, JOINT_WIDTH) / 2)
        self.bias = nn.Parameter(torch.randn(count, 1, JOINT_WIDTH) / 2)
        self.second = nn.Parameter(torch.randn(count, JOINT_WIDTH, features) / JOINT_WIDTH**0.5)

    def forward(self, rotations: Tensor) -> Tensor:
        bends = (rotations - torch.eye(3, device=rotations.device)).flatten(2)
        bends[:, 0] = 0  # turning the whole body changes no shape
        seen = bends[:, self.pairs].flatten(2).transpose(0, 1)  # (joints, frames, 18)
        return (nn.functional.silu(self.bias.baddbmm(seen, self.first)) @ self.second).transpose(0, 1).flatten(1)


class Residual(nn.Module):
    """A linear map plus a network of two hidden layers, which starts at zero."""

    def __init__(self, inputs: int, width: int, outputs: int) -> None:
        super().__init__()
        self.linear, last = nn.Linear(inputs, outputs), nn.Linear(width, outputs, bias=False)
        nn.init.zeros_(last.weight)
        self.deep = nn.Sequential(nn.Linear(inputs, width), nn.SiLU(), nn.Linear(width, width), nn.SiLU(), last)

    def forward(self, rows: Tensor) -> Tensor:
        return (self.linear(rows) + self.deep(rows)).float()


@dataclass(frozen=True)
class Model:
    """Its fields become the recipe's modules, so they are the names in `train.module_lr`."""

    rig: Rig
    basis: Basis
    pose: JointFeatures
    encoder: Residual
    decoder: Residual

    @classmethod
    def build(cls, rig: Rig, params: ModelParams) -> Self:
        features = (len(rig.parents) - 1) * params.joint_features
        return cls(
            rig,
            Basis(len(rig.template), params.basis),
            JointFeatures(rig.parents, params.joint_features),
            Residual(params.basis, params.width, 2 * params.latent),
            Residual(params.latent + features, params.width, params.basis),
        )

    def encode(self, offsets: Tensor, features: Tensor) -> tuple[Tensor, Tensor]:
        """The latent's mean and log variance. The encoder sees only what the pose leaves unexplained."""
        rest = self.basis.coordinates(offsets) - self._coordinates(None, features)
        mean, log_variance = self.encoder(ENCODER_GAIN * rest).chunk(2, 1)
        return mean, log_variance.clamp(max=10) - 4  # noise as wide as the prior would swamp the signal at first

    def decode(self, latent: Tensor | None, features: Tensor) -> Tensor:
        """Offsets. With no latent it is zero, the prior's mean, and they follow from the pose alone."""
        return self.basis.offsets(self._coordinates(latent, features))

    def reconstruct(self, rotations: Tensor, vertices: Tensor) -> tuple[Tensor, Tensor]:
        """The posed vertices as the latent's mean gives them, and that mean."""
        skin, features = self.rig(rotations), self.pose(rotations)
        latent, _ = self.encode(skin.offsets(vertices), features)
        return skin.posed(self.decode(latent, features)), latent

    def animate(self, rotations: Tensor, latent: Tensor | None = None) -> Tensor:
        """Posed vertices."""
        return self.rig(rotations).posed(self.decode(latent, self.pose(rotations)))

    def _coordinates(self, latent: Tensor | None, features: Tensor) -> Tensor:
        if latent is None:
            latent = features.new_zeros(len(features), self.encoder.linear.out_features // 2)
        return self.decoder(torch.cat([latent, features], 1)) * self.basis.spreads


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
        shape = (count, model.encoder.linear.out_features // 2)
        latent = given(inputs, "latent", *shape) if "latent" in inputs else torch.zeros(shape)
        vertices = torch.cat([model.animate(rotations[each], latent[each]) for each in pieces])
    outputs = {"vertices": vertices + shift, "faces": rig.faces.clone(), "latent": latent}
    return {name: tensor.contiguous().numpy() for name, tensor in outputs.items()}
