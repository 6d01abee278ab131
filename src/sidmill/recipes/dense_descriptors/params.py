"""The params of dense descriptors. The defaults are the preset `small`."""

from typing import Annotated, Any

from pydantic import Field, NonNegativeFloat, field_validator

from sidmill.params.run import RunParams, TrainParams
from sidmill.params.section import Section

Scale = Annotated[float, Field(ge=0.1, le=2)]


class DataParams(Section):
    path: str | None = None  # a folder of photographs to train on, sequences to test on, or both
    max_side: int = Field(default=1600, ge=64, le=4096)  # larger images are shrunk to this, in the predictor too
    crop: int = Field(default=64, ge=32, le=512, multiple_of=16)  # the side of a training view
    warps: int = Field(default=4, ge=1, le=32)  # pairs made from each held-out photograph


class ModelParams(Section):
    width: int = Field(default=64, ge=4, le=2048)
    depth: int = Field(default=4, ge=1, le=32)
    kernel: int = Field(default=3, ge=3, le=15)

    @field_validator("kernel")
    @classmethod
    def _is_odd(cls, kernel: int) -> int:
        if kernel % 2 == 0:
            raise ValueError(f"{kernel} is even. Give an odd size, such as {kernel + 1}.")
        return kernel


class LossParams(Section):
    unsupervised: NonNegativeFloat = 0.3  # the weight of the pyramid's loss; 0 leaves it out
    memory: int = Field(default=64, ge=0, le=65536)  # distractors kept from earlier steps


class MatchParams(Section):
    """What is done to match two images, in the evaluation and in the predictor alike."""

    rotations: int = Field(default=12, ge=1, le=72)  # how many to search, evenly around the circle
    max_zoom: float = Field(default=2.0, ge=1, le=8)  # how far to search, in and out
    scales: tuple[Scale, ...] = Field(default=(2, 1, 0.5, 0.25), min_length=1, max_length=8)
    refine: int = Field(default=6, ge=0, le=16)  # how far the second point of a match may move, in pixels


class DenseDescriptorParams(RunParams):
    data: DataParams = DataParams()
    model: ModelParams = ModelParams()
    loss: LossParams = LossParams()
    match: MatchParams = MatchParams()
    train: TrainParams = TrainParams(
        steps=1800,
        batch_size=4,
        lr=1e-2,
        module_lr={"net.stem": 1.5e-3, "net.head": 1.5e-3},
        weight_decay=0.05,
        schedule="linear",
        warmup_steps=30,
        eval_every_steps=900,
    )


PRESETS: dict[str, dict[str, Any]] = {
    "small": {},
    "full": {
        "data": {"crop": 256},
        "model": {"width": 512, "depth": 7, "kernel": 9},
        "loss": {"memory": 1024},
        "train": {
            "steps": 50_000,
            "batch_size": 16,
            "lr": 1e-3,
            "module_lr": {"net.stem": 2e-4, "net.head": 2e-4},
            "warmup_steps": 500,
            "precision": "auto",
        },
    },
}
