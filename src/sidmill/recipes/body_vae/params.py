"""The params of `body_vae`. Importing them does not import torch."""

from typing import Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt

from sidmill.params import overlay
from sidmill.params.run import RunParams, TrainParams
from sidmill.params.section import Section
from sidmill.recipes.params import DataFiles


class DataParams(DataFiles):
    gap: NonNegativeInt = 10  # frames left unused between segments for training, validation and test
    frames: int = Field(default=6000, ge=20, le=20_000)  # of the generated body
    vertices: int = Field(default=2500, ge=200, le=10_000)  # of the generated body, roughly


class ModelParams(Section):
    encoder: Literal["linear", "mlp"] = "linear"
    decoder: Literal["linear", "mlp"] = "linear"  # only the mlp sees the pose
    correctives: Literal["local", "none"] = "local"
    surface: Literal["mlp", "none"] = "mlp"
    frame: Literal["auto", "rest", "root"] = "auto"  # of the basis; auto is the one in which PCA fits better
    refine: int = Field(default=2, ge=0, le=16)  # passes that improve a mesh's latent, after the encoder's first
    latent: int = Field(default=16, ge=1, le=4096)
    width: int = Field(default=32, ge=1, le=8192)  # of the hidden layers of each mlp
    joint_features: int = Field(default=8, ge=1, le=256)  # what is learnt from each joint's rotation
    basis: int = Field(default=128, ge=1, le=8192)  # principal components of the offsets that the networks work in


class LossParams(Section):
    """Weights relative to the vertex term. Each rises linearly from 0 over its ramp."""

    vertex: Literal["distance", "squared"] = "distance"
    laplacian: NonNegativeFloat = 0.3
    laplacian_ramp_steps: NonNegativeInt = 500
    kl: NonNegativeFloat = 2e-4
    kl_ramp_steps: NonNegativeInt = 500


class BodyVaeParams(RunParams):
    data: DataParams = DataParams()
    model: ModelParams = ModelParams()
    loss: LossParams = LossParams()
    train: TrainParams = TrainParams(
        steps=1200,
        batch_size=16,
        lr=1e-2,
        weight_decay=0.05,
        clip=1.0,
        schedule="cosine",
        warmup_steps=100,
        schedule_every=10,
        eval_every_steps=400,
    )


# The original's design.
MLP = {
    "model": {
        "encoder": "mlp",
        "decoder": "mlp",
        "correctives": "none",
        "surface": "none",
        "frame": "rest",
        "refine": 0,
        "width": 128,
    },
    "loss": {"vertex": "squared", "laplacian": 1.0},
    "train": {"steps": 4000, "batch_size": 32, "lr": 2e-3, "module_lr": {"pose": 5e-3}},
}
FULL = overlay(
    MLP,
    {
        "data": {"frames": 12_000, "vertices": 8000},
        "model": {"latent": 1024, "width": 1024, "joint_features": 16, "basis": 2048},
        "loss": {"laplacian_ramp_steps": 10_000, "kl_ramp_steps": 10_000},
        "train": {"steps": 100_000, "lr": 1e-4, "module_lr": {"pose": 1e-3}, "eval_every_steps": 5000},
    },
)
