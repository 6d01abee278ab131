"""The params of `body_vae`. Importing them does not import torch."""

from pydantic import Field, NonNegativeFloat, NonNegativeInt

from sidmill.params.run import RunParams, TrainParams
from sidmill.params.section import Section


class DataParams(Section):
    path: str | None = None  # an .npz; a generated body if unset
    gap: NonNegativeInt = 10  # frames left unused between segments for training, validation and test
    frames: int = Field(default=6000, ge=20, le=20_000)  # of the generated body
    vertices: int = Field(default=2500, ge=200, le=10_000)  # of the generated body, roughly


class ModelParams(Section):
    latent: int = Field(default=16, ge=1, le=4096)
    width: int = Field(default=128, ge=1, le=8192)  # of the hidden layers of the encoder and the decoder
    joint_features: int = Field(default=8, ge=1, le=256)  # what the decoder learns from each joint's rotation
    basis: int = Field(default=128, ge=1, le=8192)  # principal components of the offsets that the networks work in


class LossParams(Section):
    """Weights relative to the vertex term. Each rises linearly from 0 over its ramp."""

    laplacian: NonNegativeFloat = 1.0
    laplacian_ramp_steps: NonNegativeInt = 500
    kl: NonNegativeFloat = 2e-4
    kl_ramp_steps: NonNegativeInt = 500


class BodyVaeParams(RunParams):
    data: DataParams = DataParams()
    model: ModelParams = ModelParams()
    loss: LossParams = LossParams()
    train: TrainParams = TrainParams(
        steps=4000,
        batch_size=32,
        lr=2e-3,
        module_lr={"pose": 5e-3},
        weight_decay=0.05,
        clip=1.0,
        schedule="cosine",
        warmup_steps=100,
        schedule_every=10,
        eval_every_steps=500,
    )


FULL = {
    "data": {"frames": 12_000, "vertices": 8000},
    "model": {"latent": 1024, "width": 1024, "joint_features": 16, "basis": 2048},
    "loss": {"laplacian_ramp_steps": 5000, "kl_ramp_steps": 5000},
    "train": {"steps": 100_000, "lr": 5e-4, "module_lr": {"pose": 2e-3}, "eval_every_steps": 5000},
}
