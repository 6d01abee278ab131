"""The recipe: what the engine needs in order to train, evaluate and serve the network."""

import logging
from collections import defaultdict
from functools import partial
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from sidmill.engine import Headline, Progress, Watch
from sidmill.recipes.built_in import BuiltIn, Predictor, Tensors, restored
from sidmill.recipes.trajectory.evaluation import (
    FUTURES_METRICS,
    LOSSES,
    Baseline,
    clustered,
    draw,
    futures_errors,
    futures_losses,
    linear,
    metrics,
    tuned_velocity,
)
from sidmill.recipes.trajectory.network import Forecast, Network, constant_velocity
from sidmill.recipes.trajectory.params import FULL, TrajectoryParams
from sidmill.recipes.trajectory.predictor import predict
from sidmill.recipes.trajectory.reading import read_parts
from sidmill.recipes.trajectory.tracks import LAYOUTS, PEDESTRIANS, simulate
from sidmill.recipes.trajectory.windows import PARTS, Windows, split, tabulate

log = logging.getLogger("sidmill")

# The most windows that are used for each purpose.
MAX_VALIDATION, MAX_DRAWN, MAX_FITTED, MAX_TEST = 2000, 300, 20_000, 100_000
CUT_AT_ONCE = 4096
PROBABILITIES_WEIGHT = 0.1  # of their cross-entropy, beside losses in metres


class Trajectory(BuiltIn):
    Params = TrajectoryParams
    presets: ClassVar = {"small": {}, "full": FULL}
    watch = {"best-error": Watch("error")}  # noqa: RUF012

    @classmethod
    def prepare(cls, params: TrajectoryParams) -> Tensors:
        data = params.data
        if data.files or data.path:
            parts = data.files.parts() if data.files else {"": cls.inputs(params)}
            layout, recordings = read_parts(parts, data.unit, data.frame_rate)
        else:
            layout, recordings = PEDESTRIANS, [simulate(data.episodes, np.random.default_rng(params.seed))]
        arrays = split(
            recordings, layout, data.test_scene, "data.files" if data.files else data.path or "Simulated crowds"
        )
        arrays |= tabulate(recordings, layout.reaching(data.road_reach)) | {"layout": np.array(LAYOUTS.index(layout))}
        return {name: torch.from_numpy(array) for name, array in arrays.items()}

    def __init__(self, params: TrajectoryParams, prepared: Tensors) -> None:
        super().__init__(params, prepared)
        self.register_buffer("layout_index", prepared["layout"].clone())
        self.layout = layout = LAYOUTS[int(prepared["layout"])]
        self.network = Network(params.model, layout)
        self.loss = LOSSES.get(params.model.loss, LOSSES["stepwise" if layout.on_road else "distance"])
        table = {name: tensor.numpy() for name, tensor in prepared.items()}
        augment = None if layout.on_road else params.augment
        self.windows = {part: Windows(table, table[part], layout, augment) for part in PARTS}

    def data(self) -> Windows:
        return self.windows["train"]

    def step(self, batch: Tensors, progress: Progress) -> Tensors:
        forecast = self.network(batch["histories"])
        path = self.loss(forecast.path - batch["future"], self.layout)
        if not self.params.model.futures:
            return {"loss": path}
        more = futures_losses(forecast, batch["future"])
        return {"loss": path + more["futures"] + PROBABILITIES_WEIGHT * more["probabilities"], "path": path, **more}

    def evaluate(self, progress: Progress) -> dict[str, float]:
        histories, future = self._sample("validation", MAX_VALIDATION)
        forecast = self._predict(histories)
        figures = metrics(forecast.path - future, self.layout)
        if self.params.model.futures:
            figures |= zip(FUTURES_METRICS, futures_errors(forecast, future).mean(0).tolist(), strict=True)
        return {"error": figures[self.layout.metric], **figures}

    def pictures(self, progress: Progress) -> dict[str, np.ndarray]:
        histories, future = self._sample("validation", MAX_DRAWN)
        return {"paths": draw(histories, future, self._predict(histories), self.layout)}

    def headline(self) -> Headline:
        layout, test = self.layout, self.windows["test"].subsample(MAX_TEST)
        if len(test) < len(self.windows["test"]):
            log.info(f"Testing on {len(test):,} of the {len(self.windows['test']):,} test windows, evenly spread.")
        baselines = self._baselines()
        errors, several = defaultdict(list), defaultdict(list)
        if count := self.params.model.futures:
            train, train_future = self._sample("train", MAX_FITTED)
            rival = clustered(baselines["tuned_velocity"], train[:, 0, :, :2], train_future, count, layout)
        for start in range(0, len(test), CUT_AT_ONCE):
            histories, future = map(torch.from_numpy, test.cut(slice(start, start + CUT_AT_ONCE)))
            forecast, history = self._predict(histories), histories[:, 0, :, :2]
            errors["model"].append(forecast.path - future)
            for name, baseline in baselines.items():
                errors[name].append(baseline(history) - future)
            if count:
                several[""].append(futures_errors(forecast, future))
                several["clustered_"].append(futures_errors(rival(history), future))

        figures = {name: metrics(torch.cat(blocks), layout) for name, blocks in errors.items()}
        model = figures.pop("model")
        details = {f"{name}_{metric}": value for name, each in figures.items() for metric, value in each.items()}
        for prefix, blocks in several.items():
            details |= zip((prefix + name for name in FUTURES_METRICS), torch.cat(blocks).mean(0).tolist(), strict=True)
        headlines = {name: each[layout.metric] for name, each in figures.items()}
        return Headline(layout.metric, False, model[layout.metric], headlines, model | details | {"windows": len(test)})

    @classmethod
    def predictor(cls, params: TrajectoryParams, weights: Tensors) -> Predictor:
        network = Network(params.model, LAYOUTS[int(weights["layout_index"])].reaching(params.data.road_reach))
        return partial(predict, restored(network, params, weights, "network"), params.augment.mirror)

    def example(self) -> dict[str, np.ndarray]:
        """One agent, and another that travels beside it."""
        layout = self.layout
        history = np.arange(layout.history)[:, None] * np.array([0, layout.pace])
        return {"history": history[None], "neighbours": history[None, None] + np.array([layout.spacing[0], 0])}

    def _sample(self, part: str, limit: int) -> tuple[Tensor, Tensor]:
        histories, future = self.windows[part].subsample(limit).cut()
        return torch.from_numpy(histories), torch.from_numpy(future)

    def _predict(self, histories: Tensor) -> Forecast:
        return self.network.predict(histories, self.params.augment.mirror)

    def _baselines(self) -> dict[str, Baseline]:
        """Fitted on the training windows: those for validation are one short stretch, such as a jam that forms."""
        train, train_future = self._sample("train", MAX_FITTED)
        return {
            "constant_velocity": partial(constant_velocity, steps=self.layout.future),
            "tuned_velocity": tuned_velocity(train[:, 0, :, :2], train_future, self.layout),
            "linear": linear(train[:, 0, :, :2], train_future, self.layout),
        }
