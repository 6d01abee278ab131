"""The recipe's params. Importing them does not import torch."""

from typing import Literal, Self

from pydantic import Field, model_validator

from sidmill.params.run import EmaParams, RunParams, TrainParams
from sidmill.params.section import Section
from sidmill.recipes.params import DataFiles


class DataParams(DataFiles):
    test_scene: str | None = None  # the scene to leave out
    unit: Literal["m", "ft"] | None = None  # of files whose columns name none; if unset, the usual one must fit
    frame_rate: float | None = Field(default=None, gt=0, le=1000)  # frame numbers a second; likewise
    road_reach: float = Field(default=400, gt=0, le=10_000)  # metres to the farthest neighbour of a vehicle
    episodes: int = Field(default=1000, ge=10, le=100_000)  # of the simulator

    @model_validator(mode="after")
    def _scenes_need_files(self) -> Self:
        if self.test_scene and not self.path:
            raise ValueError("test_scene names a scene of data.path, which is not set.")
        return self


class ModelParams(Section):
    embedding: int = Field(default=16, ge=1, le=1024)
    encoder: int = Field(default=32, ge=1, le=1024)
    decoder: int = Field(default=32, ge=1, le=1024)
    graph_layers: int = Field(default=2, ge=0, le=8)  # with 0, the model sees no neighbours
    heads: int = Field(default=4, ge=1, le=32)
    head_width: int = Field(default=8, ge=1, le=256)
    loss: Literal["auto", "rms", "stepwise", "distance"] = "auto"  # stepwise for vehicles, distance for pedestrians
    futures: int = Field(default=20, ge=0, le=256)  # given with their probabilities, beside the single path


class AugmentParams(Section):
    """For pedestrians only."""

    mirror: bool = True  # and a prediction is the mean of those for a window and its mirror image
    scale: float = Field(default=1.5, ge=1, le=10)  # sizes, and so speeds, change by up to this factor either way
    noise: float = Field(default=0.05, ge=0, le=1)  # in metres: the largest standard deviation of added jitter
    noisy_share: float = Field(default=0.4, ge=0, le=1)  # of windows that get jitter


class TrajectoryParams(RunParams):
    data: DataParams = DataParams()
    model: ModelParams = ModelParams()
    augment: AugmentParams = AugmentParams()
    train: TrainParams = TrainParams(
        steps=1600,
        batch_size=64,
        optimizer="adamw",
        lr=6e-3,
        weight_decay=0.05,
        clip=10.0,
        schedule="cosine",
        warmup_steps=50,
        eval_every_steps=400,
        ema=EmaParams(decay=0.99, start=100),
    )


FULL = {
    "data": {"episodes": 5000},
    "model": {"decoder": 64, "head_width": 32, "loss": "rms"},
    "train": {
        "steps": None,
        "epochs": 50,
        "batch_size": 128,
        "optimizer": "adam",
        "lr": 1e-3,
        "weight_decay": 0.0,
        "schedule": "milestones",
        "milestones": [5, 20, 30, 40],
        "warmup_steps": 0,
        "eval_every_steps": 1000,
        "ema": None,
    },
}
