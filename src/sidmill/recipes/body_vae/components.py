"""The parts of the model, which the params choose by name."""

import torch
from torch import Tensor, nn

from sidmill.recipes.body_vae.skinning import Rig, turn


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

    def __init__(self, vertices: int, size: int, joints: int = 0) -> None:
        super().__init__()
        self.mean = nn.Parameter(torch.zeros(3 * vertices), requires_grad=False)
        self.directions = nn.Parameter(torch.zeros(size, 3 * vertices), requires_grad=False)
        self.spreads = nn.Parameter(torch.zeros(size), requires_grad=False)  # of each coordinate
        self.scale = nn.Parameter(torch.ones(()), requires_grad=False)  # a vertex's RMS distance from its mean
        self.root_frame = nn.Parameter(torch.tensor(False), requires_grad=False)  # or the rest frame: see `Skin`
        self.slopes = nn.Parameter(torch.zeros(9 * joints, 3 * vertices), requires_grad=False)

    def by_pose(self, rotations: Tensor) -> Tensor:
        """Offsets in the rest frame, linear in the rotations. The components are those of what these leave."""
        with torch.autocast(rotations.device.type, enabled=False):
            return (rotations[:, 1:].flatten(1) @ self.slopes).unflatten(1, (3, -1)).mT

    def fit(self, offsets: Tensor, root_frame: bool, least_scale: float) -> None:
        self.root_frame.fill_(root_frame)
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


class MlpEncoder(Residual):
    def __init__(self, basis: int, width: int, latent: int) -> None:
        super().__init__(basis, width, 2 * latent)

    def encode(self, coordinates: Tensor, spreads: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_variance = self(ENCODER_GAIN * coordinates).chunk(2, 1)
        return mean, log_variance.clamp(max=10) - 4  # noise as wide as the prior would swamp the signal at first


class MlpDecoder(Residual):
    def __init__(self, latent: int, features: int, width: int, basis: int) -> None:
        super().__init__(latent + features, width, basis)

    def decode(self, latent: Tensor, features: Tensor) -> Tensor:
        return self(torch.cat([latent, features], 1))


class _NearIdentity(nn.Linear):
    """It starts by passing on as many inputs as it has outputs for. Weight decay pulls it back to that."""

    gain: float  # on what it learns, so that one rate suits all modules

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.weight)
        nn.init.zeros_(self.bias)

    def forward(self, rows: Tensor) -> Tensor:
        return nn.functional.pad(rows, (0, self.out_features - self.in_features)) + self.gain * super().forward(rows)


class LinearEncoder(_NearIdentity):
    """With the linear decoder it starts as PCA. On a few thousand frames, deeper ones learn the actions by heart."""

    gain = 0.1

    def __init__(self, basis: int, width: int, latent: int) -> None:
        super().__init__(basis, latent)
        self.log_variance = nn.Parameter(torch.zeros(latent))

    def encode(self, coordinates: Tensor, spreads: Tensor) -> tuple[Tensor, Tensor]:
        floor = spreads[: self.out_features][-1].clamp(min=1e-4)  # weaker directions are not enlarged
        mean = self(coordinates / spreads.maximum(floor))
        return mean, (self.log_variance - 6).expand_as(mean)


class LinearDecoder(_NearIdentity):
    gain = 0.3

    def __init__(self, latent: int, features: int, width: int, basis: int) -> None:
        super().__init__(latent, basis)

    def decode(self, latent: Tensor, features: Tensor) -> Tensor:
        return self(latent)


ENCODERS: dict[str, type[LinearEncoder | MlpEncoder]] = {"linear": LinearEncoder, "mlp": MlpEncoder}
DECODERS: dict[str, type[LinearDecoder | MlpDecoder]] = {"linear": LinearDecoder, "mlp": MlpDecoder}

NEAR_JOINTS = 4
CORRECTIVE_GAIN = 0.01


class LocalCorrectives(nn.Module):
    """Each vertex's offset in the rest frame, linear in the features of the few joints that are nearest to it."""

    def __init__(self, rig: Rig, features: int) -> None:
        super().__init__()
        links = nn.functional.one_hot(rig.parents.clamp(min=0), len(rig.parents)).float()
        # A joint bends the flesh of its parent's bone as well as that of its own.
        nearness = (rig.weights + 0.5 * rig.weights @ links.T + 0.1 * rig.weights @ links)[:, 1:]
        near = nearness.argsort(dim=1, descending=True, stable=True)[:, :NEAR_JOINTS].contiguous()
        self.near = nn.Parameter(near, requires_grad=False)
        self.weight = nn.Parameter(torch.zeros(len(near), 3, near.shape[1] * features))
        self.joints = nearness.shape[1]

    def forward(self, features: Tensor) -> Tensor:
        by_joint = features.T.reshape(self.joints, -1)
        seen = nn.functional.embedding(self.near, by_joint).view(len(self.near), -1, len(features))
        return CORRECTIVE_GAIN * (self.weight @ seen).float().permute(2, 1, 0).contiguous().mT


class Surface(nn.Module):
    """One small network for all vertices, which corrects each one's offset as seen along and across its normal.

    It can learn what no linear model can, such as cloth that stops at the skin. Every vertex is an example for it.
    """

    def __init__(self, rig: Rig, width: int) -> None:
        super().__init__()
        normals = rig.normals()
        across = nn.functional.normalize(torch.linalg.cross(normals, torch.eye(3)[normals.abs().argmin(1)]))
        axes = torch.stack([normals, across, torch.linalg.cross(normals, across)]).mT[None]
        self.axes = nn.Parameter(axes.contiguous(), requires_grad=False)  # (1, axis, coordinate, vertices)
        self.first, self.second, self.last = nn.Linear(3, width), nn.Linear(width, width), nn.Linear(width, 3, False)
        nn.init.zeros_(self.last.weight)
        self.embedding = nn.Parameter(torch.zeros(len(normals), width))
        self.gain = nn.Parameter(torch.ones(len(normals), 1))

    def forward(self, offsets: Tensor) -> Tensor:
        hidden = self.first(turn(self.axes, offsets).contiguous()).add_(self.embedding).relu_()
        local = self.last(self.second(hidden).relu()) * self.gain
        return turn(self.axes.transpose(1, 2), local)
