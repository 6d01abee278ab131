"""The engine's params. Importing them does not import torch.

`seed`, `train`, `runtime.workers` and every section that a recipe adds decide the result, so they name the run.
The rest of `runtime`, `checkpoint` and `tracking` may change between one attempt at a run and the next.
"""

import re
from typing import Annotated, Any, Literal

from pydantic import (
    Field,
    JsonValue,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_serializer,
)

from sidmill.params.section import Section

Fraction = Annotated[float, Field(ge=0, lt=1)]


class EmaParams(Section):
    """A moving average of the weights. When it is on, it is what gets evaluated and exported."""

    decay: Fraction = 0.995
    start: NonNegativeInt = 0  # a plain copy before this step
    every: PositiveInt = 1


class InitParams(Section):
    """Start from another run's weights alone."""

    path: str  # a run folder, one of its checkpoints, a .safetensors or .pt file, or hf://OWNER/MODEL
    step: PositiveInt | None = None  # which checkpoint of a run folder; the newest if unset
    modules: tuple[str, ...] = ()  # all if empty
    ignore: str | None = None  # a regular expression, searched for in each tensor's name
    strict: bool = True

    @field_validator("ignore")
    @classmethod
    def _compiles(cls, pattern: str | None) -> str | None:
        try:
            re.compile(pattern or "")
        except re.error as error:
            raise ValueError(f"{pattern!r} is not a regular expression: {error}.") from None
        return pattern


class ModuleClass(Section):
    """A class that takes the place of one of a recipe's modules."""

    name: str  # package.module:Class
    args: dict[str, JsonValue] = Field(default_factory=dict)

    @field_validator("name")
    @classmethod
    def _with_colon(cls, name: str) -> str:
        if not (parts := re.fullmatch(r"(\w+(?:\.\w+)*)[.:](\w+)", name)):
            raise ValueError(f'{name!r} names no class. Write it like "torch.nn:GRU".')
        return ":".join(parts.groups())


class TrainParams(Section):
    """How to train. A recipe subclasses this to give its own defaults. A step is one optimizer update."""

    epochs: PositiveInt = 10
    steps: PositiveInt | None = None  # if set, takes the place of `epochs`
    batch_size: PositiveInt = 256  # over all workers together
    accumulate: PositiveInt = 1  # batches per step
    items_per_epoch: PositiveInt | None = None  # a fresh sample of at most this many items each epoch
    shuffle: bool = True

    optimizer: Literal["adam", "adamw", "sgd", "adagrad", "rmsprop"] = "adamw"
    lr: PositiveFloat = 1e-3
    module_lr: dict[str, NonNegativeFloat] = Field(default_factory=dict)  # module name → its own rate
    weight_decay: NonNegativeFloat = 0.0
    betas: tuple[Fraction, Fraction] = (0.9, 0.999)  # adam, adamw
    momentum: Fraction = 0.0  # sgd, rmsprop
    clip: PositiveFloat | None = None  # the largest gradient norm
    precision: Literal["fp32", "bf16", "fp16", "auto"] = "fp32"  # auto is bf16 where the hardware is fast at it

    schedule: Literal["constant", "linear", "cosine", "milestones"] = "constant"
    warmup_epochs: NonNegativeFloat = 0.0
    warmup_steps: NonNegativeInt = 0  # the longer of the two warm-ups applies
    milestones: tuple[PositiveInt, ...] = ()  # in epochs, or in steps if `steps` is set
    milestone_factor: PositiveFloat = 0.1
    schedule_every: PositiveInt = 1  # steps between changes of the rate

    eval_every_epochs: PositiveInt = 1
    eval_every_steps: PositiveInt | None = None  # if set, takes the place of `eval_every_epochs`
    patience: PositiveInt | None = None  # stop after this many evaluations in which no watched metric improved
    log_every_steps: PositiveInt = 100  # losses are also recorded at the end of each epoch

    ema: EmaParams | None = None
    init: InitParams | None = None
    module_init: dict[str, InitParams] = Field(default_factory=dict)  # module name → its own start, which wins
    module_class: dict[str, ModuleClass] = Field(default_factory=dict)  # module name → what takes its place
    continue_from: str | None = None  # a folder with a shorter, finished run, whose whole state this one starts from

    @model_serializer(mode="wrap")
    def _without_unused_keys(self, dump: Any) -> dict[str, Any]:
        """The params name a run, and a run from before these keys keeps its name."""
        later = ("module_init", "module_class", "continue_from")
        return {key: value for key, value in dump(self).items() if value or key not in later}


class CheckpointParams(Section):
    """When to save and what to keep. The last step, and any step that ranks among the best, are always saved."""

    every_steps: PositiveInt | None = 1000
    every_epochs: PositiveInt | None = None
    every_seconds: PositiveFloat | None = 60.0
    keep_newest: PositiveInt = 2
    keep_best: PositiveInt = 1  # of each watched metric


class RuntimeParams(Section):
    """Where to train."""

    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"  # auto: CUDA, then MPS, then the CPU
    workers: PositiveInt = 1  # training processes
    launcher: Literal["local", "torchrun", "ray"] = "local"  # who starts them; one local worker is this process
    ray_address: str | None = None  # a local cluster if unset
    max_failures: NonNegativeInt = 3  # how often Ray replaces dead workers
    loader_workers: NonNegativeInt = 0  # processes that fetch batches, per worker
    progress: bool = True  # a progress bar, when stderr is a terminal


class TrackingParams(Section):
    """Where the curves go. MLflow's address is MLFLOW_TRACKING_URI, or else SQLite in the project folder."""

    experiment: str = "sidmill"
    project: str | None = None  # names the experiment and the model on a shared server, unless `experiment` is set
    run_name: str | None = None  # made from the recipe and its params if unset
    tensorboard: bool = True


class RunParams(Section):
    """Everything that one run needs. A recipe subclasses this and adds its own sections, such as `model`."""

    seed: NonNegativeInt = 0
    train: TrainParams = TrainParams()
    checkpoint: CheckpointParams = CheckpointParams()
    runtime: RuntimeParams = RuntimeParams()
    tracking: TrackingParams = TrackingParams()

    def decisive(self) -> dict[str, Any]:
        """The params that decide the result, as JSON values."""
        values = self.model_dump(mode="json", exclude={"checkpoint", "runtime", "tracking"})
        return {**values, "runtime": {"workers": self.runtime.workers}}
