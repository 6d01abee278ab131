"""The recipe: a descriptor for every pixel, trained on warped crops by a ranking loss and a pyramid loss."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import polars as pl
import torch
from torch import Tensor

from sidmill.engine import Headline, Progress, Watch
from sidmill.errors import InputError
from sidmill.recipes.built_in import BuiltIn, Predictor, Tensors, restored
from sidmill.recipes.dense_descriptors.data import scenes, split
from sidmill.recipes.dense_descriptors.evaluation import Pair, accuracy, baselines, draw_matches, learnt, pairs, scores
from sidmill.recipes.dense_descriptors.losses import RankingLoss, cell_centres, pyramid_loss, training_points
from sidmill.recipes.dense_descriptors.matching import Matches, match
from sidmill.recipes.dense_descriptors.network import Network, build
from sidmill.recipes.dense_descriptors.params import PRESETS, DenseDescriptorParams
from sidmill.recipes.dense_descriptors.predict import predict
from sidmill.recipes.dense_descriptors.real_pairs import read_pairs
from sidmill.recipes.dense_descriptors.warps import Crops, fit, project

BASELINES = ("raw_patches", "untrained", "sift", "root_sift")
UNSUPERVISED = 0.3  # the weight that PUMP gives its loss
MAX_VOLUME = 2**22  # correlations in one subgraph of the pyramid loss, unless a single pair has more


class DenseDescriptors(BuiltIn):
    Params = DenseDescriptorParams
    presets = PRESETS
    watch = {"best-mma": Watch("mma_3", higher_is_better=True)}  # noqa: RUF012
    extra_modules = ("matplotlib", "skimage")

    def __init__(self, params: DenseDescriptorParams, prepared: Tensors) -> None:
        super().__init__(params, prepared)
        if params.model.network == "dinov2" and not params.train.init:
            raise InputError(
                "model.network: dinov2 matches worse than the default, and only stored models have it. Unset it."
            )
        self.net, self.ranking = build(params), RankingLoss(params.loss.memory)
        photographs = [prepared[f"training/{index}"] for index in range(len(prepared["anchors"]))]
        self.crops = Crops(photographs, prepared["anchors"], params.data.crop, params.data.colour)
        self.unsupervised = params.loss.unsupervised
        if params.data.pairs:
            real = [prepared[f"real/{index}"] for index in range(2 * len(prepared["real_anchors"]))]
            self.crops = replace(self.crops, real=real, real_anchors=prepared["real_anchors"])
            self.unsupervised = UNSUPERVISED if self.unsupervised is None else self.unsupervised
        self.validation_scenes, self.test_scenes = scenes(prepared, "validation"), scenes(prepared, "test")

    @classmethod
    def prepare(cls, params: DenseDescriptorParams) -> Tensors:
        data = params.data
        return split(data, params.seed) | (read_pairs(Path(data.pairs).expanduser(), data) if data.pairs else {})

    @classmethod
    def inputs(cls, params: DenseDescriptorParams) -> list[Path]:
        return super().inputs(params) + ([Path(params.data.pairs).expanduser()] if params.data.pairs else [])

    def data(self) -> Crops:
        return self.crops

    def step(self, batch: Mapping[str, Tensor], progress: Progress) -> dict[str, Tensor]:
        """Each loss runs backward as far as the network's output and is freed. The network then runs backward once."""
        side, homography, weight = self.params.data.crop, batch["homography"], self.unsupervised
        sources, places = training_points(side, homography)
        points, count, grid = torch.cat([sources, places]), sources.shape[1], cell_centres(side).to(sources)
        views, cells = batch["views"].flatten(0, 1), grid.flatten(0, 1).expand(len(points), -1, -1)
        if weight and "real" in batch:
            output = torch.cat([self.net(views, points), self.net(batch["real"].flatten(0, 1), cells)], 1)
        else:
            output = self.net(views, torch.cat([points, cells], 1) if weight else points)
        detached = output.detach().requires_grad_()
        with torch.autocast(self.device.type, enabled=False):
            first, second = detached[:, :count].chunk(2)
            ranking = self.ranking(first, second, project(homography, sources), places, side)
            progress.backward(ranking)
            losses = {"loss": ranking.detach(), "ranking": ranking.detach()}
            if weight:
                first, second = detached[:, count:].mT.unflatten(2, grid.shape[:2]).chunk(2)
                losses["pyramid"] = self._pyramid_backward(first, second, weight, progress)
                losses["loss"] = losses["ranking"] + weight * losses["pyramid"]
            output.backward(detached.grad)  # `progress.backward` has scaled it already
        return losses

    @staticmethod
    def _pyramid_backward(first: Tensor, second: Tensor, weight: float, progress: Progress) -> Tensor:
        """A few pairs at a time, as a pair's correlation volume grows with the fourth power of the crop."""
        count, total = max(1, MAX_VOLUME // first.shape[2] ** 4), first.new_zeros(())
        for start in range(0, len(first), count):
            one, other = first[start : start + count], second[start : start + count]
            part = pyramid_loss(one, other) * len(one) / len(first)
            progress.backward(weight * part)
            total += part.detach()
        return total

    @cached_property
    def validation_pairs(self) -> list[Pair]:
        return list(pairs(self.validation_scenes, self.device))

    def _validation_matches(self, pair: Pair) -> Matches:
        # The true view stands in for the search, which would take most of the time.
        return match(self.net.describe, pair.first, pair.second, pair.true_view, self.params.match)

    def evaluate(self, progress: Progress) -> dict[str, float]:
        rows = [accuracy(self._validation_matches(pair), pair.homography) for pair in self.validation_pairs]
        return pl.DataFrame(rows).mean().row(0, named=True)

    def pictures(self, progress: Progress) -> dict[str, np.ndarray]:
        pair = self.validation_pairs[0]
        return {"matches": draw_matches(pair, self._validation_matches(pair))}

    def untrained(self) -> Network:
        """With random weights, but with batch-norm statistics of the training data, to be a fair baseline."""
        net = restored(build(self.params), self.params, {}, "net").to(self.device).train()
        rng = np.random.default_rng(self.params.seed)
        count = max(2, 2**17 // self.params.data.crop**2)
        views = self.crops.batch(rng.integers(len(self.crops), size=count), rng)["views"]
        for layer in net.modules():
            if isinstance(layer, torch.nn.BatchNorm2d):
                layer.momentum = 1.0
        net.maps(views.flatten(0, 1).to(self.device))
        return net.eval()

    def headline(self) -> Headline:
        nets, params, rows = {"model": self.net, "untrained": self.untrained()}, self.params.match, []
        for pair in pairs(self.test_scenes, self.device):
            for name, net in nets.items():
                rows += scores(pair, learnt(name, net.describe, pair, params))
            rows += scores(pair, baselines(pair, params))
        self.scores = pl.DataFrame(rows)
        means = self.scores.drop("sequence", "image").group_by("method", maintain_order=True).mean()
        details = {f"{method}_{name}": value for method, name, value in means.unpivot(index="method").rows()}
        others = {method: details[f"{method}_mma_3"] for method in BASELINES}
        return Headline("mma_3", True, details["model_mma_3"], others, details)

    def export(self, folder: Path) -> None:
        self.scores.write_csv(folder / "pairs.csv")

    @classmethod
    def predictor(cls, params: DenseDescriptorParams, weights: Tensors) -> Predictor:
        return partial(predict, restored(build(params), params, weights, "net"), params)

    def example(self) -> dict[str, np.ndarray]:
        """A small copy of a validation photograph, and the same after a quarter turn."""
        photograph = next(iter(self.validation_scenes.values())).images[1].float()
        image = (
            fit(photograph, max(64, 32 * max(photograph.shape) // min(photograph.shape[1:])))[0]
            .round()
            .permute(1, 2, 0)
        )
        return {"image1": image.numpy(), "image2": image.rot90().numpy()}
