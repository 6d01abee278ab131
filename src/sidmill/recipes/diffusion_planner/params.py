"""The planner's params. The defaults are the small preset."""

from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from sidmill.params.run import EmaParams, RunParams, TrainParams
from sidmill.params.section import Encoding, Section
from sidmill.recipes.params import DataFiles

STEPS = 48  # in a day
MAX_EPISODES = 100_000

Share = Annotated[float, Field(ge=0, le=1)]
Multiple = Annotated[int, Field(ge=1, le=16)]


class DataParams(DataFiles):
    encoding: Encoding = "utf-8"
    episodes: int = Field(default=2000, ge=1, le=MAX_EPISODES)  # in the generated log
    validation: int = Field(default=128, ge=1, le=2000)  # fresh days, or at most this many of a log's episodes
    test: int = Field(default=256, ge=1, le=2000)
    step_auctions: int = Field(default=20, ge=1, le=1000)  # of a log of auctions, in each step of a day
    budget_shares: tuple[Share, Share] = (1 / 32, 1 / 2)  # the least and the most, of the cost of all a day's auctions

    @model_validator(mode="after")
    def _shares_rise(self) -> Self:
        if not 0 < self.budget_shares[0] <= self.budget_shares[1]:
            raise ValueError("budget_shares must be the least share, above 0, and then the most, such as [0.05, 0.5].")
        return self


class ModelParams(Section):
    history: int = Field(default=4, ge=1, le=STEPS)  # the known states that a plan starts with, up to the current one
    horizon: int = Field(default=12, ge=1, le=STEPS)  # the states that it plans
    width: int = Field(default=32, ge=1, le=512)
    levels: tuple[Multiple, ...] = Field(default=(1, 1, 2), min_length=1, max_length=5)  # each one's width, in `width`s
    blocks: int = Field(default=1, ge=1, le=8)  # residual blocks at each level, down and again up
    noise_steps: int = Field(default=4, ge=1, le=1000)
    return_dropout: Share = 0.25
    weighted_loss: bool = True  # false is the plain MSE of the noise

    @model_validator(mode="after")
    def _can_be_halved(self) -> Self:
        if (self.history + self.horizon) % (multiple := 2 ** (len(self.levels) - 1)):
            raise ValueError(f"with {len(self.levels)} levels, history + horizon must be a multiple of {multiple}.")
        return self


class PlanParams(Section):
    requested_return: Share = 0.9  # in closed loop
    guidance: float = Field(default=1.2, ge=0, le=10)
    passes: int = Field(default=2, ge=1)  # the noise steps that sampling visits
    temperature: float = Field(default=2.0, ge=0, le=10)  # the standard deviation of the noise that a plan starts from
    candidates: int = Field(default=8, ge=1, le=256)  # the plans among which the critic chooses


class PlannerParams(RunParams):
    data: DataParams = DataParams()
    model: ModelParams = ModelParams()
    plan: PlanParams = PlanParams()
    train: TrainParams = TrainParams(
        steps=1600,
        batch_size=128,
        optimizer="adam",
        lr=3e-3,
        schedule="cosine",
        warmup_steps=50,
        eval_every_steps=800,
        ema=EmaParams(decay=0.99, start=200),
    )

    @model_validator(mode="after")
    def _enough_noise_steps(self) -> Self:
        if self.plan.passes > self.model.noise_steps:
            raise ValueError(f"plan.passes is {self.plan.passes}, which is more than model.noise_steps. Lower it.")
        return self


FULL: dict[str, Any] = {
    "data": {"episodes": 20_000},
    "model": {
        "history": 20,
        "horizon": 48,
        "width": 128,
        "levels": [1, 4, 8],
        "blocks": 2,
        "noise_steps": 200,
        "weighted_loss": False,
    },
    "plan": {"passes": 20, "temperature": 0.5},
    "train": {
        "steps": 1_000_000,
        "batch_size": 32,
        "accumulate": 2,
        "lr": 2e-4,
        "schedule": "constant",
        "eval_every_steps": 10_000,
        "ema": {"decay": 0.995, "start": 2000, "every": 10},
    },
}
