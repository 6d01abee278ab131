"""The params of dense descriptors. The preset `small` is their defaults."""

from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, field_validator

from sidmill.params.run import RunParams, TrainParams
from sidmill.params.section import Section
from sidmill.recipes.params import DataFiles

Scale = Annotated[float, Field(ge=0.1, le=2)]


class DataParams(DataFiles):
    pairs: str | None = None  # a folder for each scene, with real views of it, for the unsupervised loss
    colour: bool = True  # if false, images are made grey, in the predictor too
    max_side: int = Field(default=1600, ge=64, le=4096)  # larger images are shrunk to this, in the predictor too
    crop: int = Field(default=96, ge=32, le=512, multiple_of=16)  # the side of a training view
    warps: int = Field(default=5, ge=1, le=32)  # pairs made from each held-out photograph


class ModelParams(Section):
    network: Literal["patches", "resnet18", "convmixer", "dinov2"] = "patches"  # dinov2 is for stored models
    width: int = Field(default=384, ge=4, le=2048)
    depth: int = Field(default=2, ge=1, le=32)
    kernel: int = Field(default=7, ge=3, le=15)  # the side of a patch, or of a ConvMixer's filters

    @field_validator("kernel")
    @classmethod
    def _is_odd(cls, kernel: int) -> int:
        if kernel % 2 == 0:
            raise ValueError(f"{kernel} is even. Give an odd size, such as {kernel + 1}.")
        return kernel


class LossParams(Section):
    unsupervised: NonNegativeFloat | None = None  # the weight of the pyramid's loss: 0.3 with data.pairs, or else 0
    memory: int = Field(default=64, ge=0, le=65536)  # distractors kept from earlier steps


class MatchParams(Section):
    """What is done to match two images, in the evaluation and in the predictor alike."""

    rotations: int = Field(default=12, ge=1, le=72)  # how many to search, evenly around the circle
    max_zoom: float = Field(default=4.0, ge=1, le=8)  # how far to search, in and out
    max_tilt: float = Field(default=4.0, ge=1, le=8)  # how much foreshortening to search: 2 is a plane seen at 60°
    scales: tuple[Scale, ...] = Field(default=(2.0, 1.0), min_length=1, max_length=8)
    contrast: float = Field(default=1.5, ge=0, le=4)  # below this share of the image's contrast, descriptors shorten
    refine: int = Field(default=4, ge=0, le=16)  # how far the second point of a match may move, in pixels


class DenseDescriptorParams(RunParams):
    data: DataParams = DataParams()
    model: ModelParams = ModelParams()
    loss: LossParams = LossParams()
    match: MatchParams = MatchParams()
    train: TrainParams = TrainParams(
        steps=1000,
        batch_size=6,
        lr=2e-3,
        weight_decay=0.05,
        schedule="linear",
        warmup_steps=30,
        eval_every_steps=1000,
    )


PRESETS: dict[str, dict[str, Any]] = {
    "small": {},
    "resnet18": {
        "model": {"network": "resnet18"},
        "match": {"scales": [1]},  # a backbone on images of twice the size costs at least four times as much
        "train": {
            "module_init": {
                "net.backbone": {"path": "hf://timm/resnet18.a1_in1k", "ignore": r"\.(layer3|layer4|fc)\."}
            },
            "module_lr": {"net.backbone": 2e-5},
        },
    },
    "convmixer": {
        "data": {"colour": False, "crop": 64},
        "model": {"network": "convmixer", "width": 64, "depth": 4, "kernel": 3},
        "loss": {"unsupervised": 0.3},
    },
    "full": {
        "data": {"crop": 256},
        "model": {"network": "convmixer", "width": 512, "depth": 7, "kernel": 9},
        "loss": {"unsupervised": 0.3, "memory": 1024},
        "train": {
            "steps": 50_000,
            "batch_size": 16,
            "lr": 1e-4,
            "weight_decay": 5e-4,
            "warmup_steps": 500,
            "precision": "auto",
        },
    },
}
