"""Training a residual quantizer on the engine. docs/method.md gives the reasons for each part."""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from sidmill.engine import Progress, Recipe, Rows, Watch, gather_over_ranks, rank_share, sum_over_ranks
from sidmill.hardware import as_tensor, linear
from sidmill.params.model import SemanticParams
from sidmill.search import neighbours
from sidmill.search.kmeans import count_codes
from sidmill.search.nearest import distance_bias, highest, nearest
from sidmill.search.scan import scan
from sidmill.tokenizer.inherit import Inheritance, inherit
from sidmill.tokenizer.network import Network, unless_fixed
from sidmill.tokenizer.residual import Level, Router, sinkhorn
from sidmill.tokenizer.start import (
    Sample,
    mean_square,
    revive,
    start_autoencoder,
    start_levels,
)

NEIGHBOURS = 10
COLLABORATIVE_NEIGHBOURS = 30  # behaviour is noisier than content
CROWDING = 0.025  # what it costs, in neighbours lost, to be in a first code of even size; it grows with the square
MEMORY_PER_CODE = 27  # items that a code's running mean spans, until training cools
CURVE_POINTS = 10  # evaluations that cannot be released only draw the curves, and each costs 40% of an epoch


@dataclass(frozen=True)
class Examples:
    """What the model sees of a catalog. The order of the rows is already random."""

    train: np.ndarray
    heldout: np.ndarray  # may be empty
    inheritance: Inheritance | None = None
    collaborative: bool = False  # behaviour is blended in, which makes hubs of the most used items


class SemanticIds(Recipe):
    Params = SemanticParams
    watch = {"best-loss": Watch("ranked_loss"), "best-collision": Watch("ranked_collision_rate")}  # noqa: RUF012

    graph: Tensor  # (train and held-out items, neighbours): rows among the training items
    first_codes: Tensor  # (train items,) as of the start of the epoch
    start_error: Tensor  # `_train_error` before the first step
    held: Tensor  # `Sample.fixed`, by the name that it has in checkpoints

    def __init__(self, params: SemanticParams, examples: Examples) -> None:
        super().__init__(params)
        self.model, self.examples = params.model, examples
        self.items = len(examples.train)
        self.network = Network(self.model, examples.train.shape[1], self.items)
        self.levels = self.network.levels
        routed = self.items + len(examples.heldout) if self.model.routed else 0
        self.degree = COLLABORATIVE_NEIGHBOURS if examples.collaborative else NEIGHBOURS
        self.register_buffer("graph", torch.zeros(routed, self.degree, dtype=torch.int32))
        self.register_buffer("first_codes", torch.zeros(min(routed, self.items), dtype=torch.int64))
        self.register_buffer("start_error", torch.zeros(()))
        inherited = self.items if examples.inheritance else 0
        self.register_buffer("held", torch.zeros(inherited, len(self.levels), dtype=torch.int64))

    @cached_property
    def vectors(self) -> Tensor:
        """The training items and then the held-out ones, standardised, and resident on the device."""
        vectors = torch.from_numpy(np.concatenate([self.examples.train, self.examples.heldout], dtype=np.float32))
        return vectors.to(self.device).sub_(self.network.centre).div_(self.network.scale)

    @property
    def sample(self) -> Sample:
        fixed = self.held if self.examples.inheritance else None
        return Sample(self.vectors[: self.items], self.graph[: self.items], fixed, max(self.model.codebook_sizes))

    def data(self) -> Rows:
        return Rows(rows=np.arange(self.items))

    def initialize(self) -> None:
        network, model, train = self.network, self.model, as_tensor(self.examples.train, self.device)
        if network.router:
            self._find_neighbours(train)
        if inheritance := self.examples.inheritance:
            network.take(inheritance.tokenizer)
            inherit(network, self.sample, inheritance)
        else:
            network.centre.copy_(train.mean(0))
            spread = train.sub_(network.centre).std(correction=0)
            network.scale.copy_(torch.where(spread > 0, spread, 1))
            if model.kind == "rqvae":
                start_autoencoder(network, self.sample)
            start_levels(network, self.sample, range(self._active(0)), model.kmeans_init, model.kmeans_iterations)
        network.decoder.eval()
        self.start_error.copy_(self._train_error(self._active(0)))
        network.decoder.train()
        del self.vectors  # `train.init` may yet replace the centre and scale

    def _find_neighbours(self, train: Tensor) -> None:
        if self.examples.collaborative:
            self.graph[: self.items] = neighbours.without_hubs(train, self.degree)
        else:
            self.graph[: self.items] = neighbours.nearest_rows(train, self.degree)[1]
        if len(self.examples.heldout):
            heldout = functional.normalize(as_tensor(self.examples.heldout, self.device))
            found = scan(heldout, functional.normalize(train), self.degree)[1]
            self.graph[self.items :] = found[:, torch.arange(self.degree) % found.shape[1]]

    def start_epoch(self, progress: Progress) -> None:
        epoch, model, network, sample = progress.epoch, self.model, self.network, self.sample
        if epoch:
            if model.reinit_every and epoch % model.reinit_every == 0:
                start_levels(network, sample, range(1), True, model.kmeans_iterations)
            switched_on = range(self._active(epoch - 1), self._active(epoch))
            start_levels(network, sample, switched_on, model.kmeans_init, model.kmeans_iterations)
        if epoch and model.revive and progress.step < 0.9 * progress.steps:  # a new code needs time to settle
            for number, level in enumerate(self.levels[: self._active(epoch)]):
                dead = level.dead()
                if inheritance := self.examples.inheritance:
                    dead &= torch.from_numpy(inheritance.items_by_code[number][: level.size] == 0).to(self.device)
                if dead.any():
                    revive(network, sample, number, dead.nonzero()[:, 0])
        if network.router:
            self.first_codes.copy_(network.codes(sample.vectors, 1, sample.fixed)[:, 0])

    def _active(self, epoch: int) -> int:
        """How many levels are switched on."""
        return sum(start <= epoch for start in self.model.level_epochs) or len(self.levels)

    def step(self, batch: dict[str, Tensor], progress: Progress) -> Mapping[str, Tensor]:
        model, rows = self.model, batch["rows"]
        vectors = self.vectors.index_select(0, rows)
        latents = self.network.encoder(vectors).float()
        done = progress.step / progress.steps
        # Near codes differ by less than half precision can show.
        with (
            nullcontext() if self.params.train.precision == "fp32" else torch.autocast(rows.device.type, enabled=False)
        ):
            codes, residuals, losses = self._quantize(latents, rows, self._active(progress.epoch), done)
            self._update_codebooks(latents.detach(), codes, residuals, done)
        if model.kind == "rqkmeans":
            return {"loss": residuals[-1].square().mean()}

        quantized = latents.detach() - residuals[-1]
        losses["reconstruction"] = self._distance(self.network.decoder(latents - residuals[-1]), vectors)
        if model.codebook_update == "mean":
            losses["commitment"] = functional.mse_loss(latents, quantized)
        weights = {
            "reconstruction": 1,
            "codebook": model.quantization_weight,
            "commitment": model.quantization_weight * model.beta,
            "neighbours": model.neighbour_weight,
            "crowding": model.neighbour_weight,
            "kl": 1,  # weighted level by level
        }
        return {"loss": torch.stack([weights[name] * loss for name, loss in losses.items()]).sum(), **losses}

    def _quantize(
        self, latents: Tensor, rows: Tensor, active: int, done: float
    ) -> tuple[list[Tensor], list[Tensor], dict[str, Tensor]]:
        """Each level's codes, what is left after each level (without gradient), and the quantizer's own losses."""
        model, router = self.model, self.network.router
        codes: list[Tensor] = []
        residuals: list[Tensor] = []
        terms: dict[str, list[Tensor]] = defaultdict(list)
        residual = latents
        for number, level in enumerate(self.levels[:active]):
            kl_weight = _entry(model.kl_weights, number) if model.kind == "rqvae" else 0
            epsilon, vectors = _entry(model.sinkhorn_epsilons, number), level.vectors
            if number:
                vectors = self._annealed(level, residuals[0], done)
            if router and number == 0:
                scores = router.logits(residual)
            elif kl_weight or epsilon:
                with torch.set_grad_enabled(kl_weight > 0):  # a copy, as `update` edits them before backward runs
                    scores = linear(residual, vectors.clone(), distance_bias(vectors.clone()))
            else:
                scores = None
            if scores is None:
                chosen = nearest(residual, vectors, self.items)
            else:
                chosen = highest(self._balanced(scores, residual, number) if epsilon else scores)
            if len(self.held):
                chosen = unless_fixed(chosen, self.held[rows, number])
            code_vectors = level.vectors.index_select(0, chosen)
            if level.vectors.requires_grad:
                terms["codebook"].append(functional.mse_loss(code_vectors, residual.detach()) / active)
                terms["commitment"].append(functional.mse_loss(residual, code_vectors.detach()) / active)
            residual = residual - code_vectors.detach()
            codes.append(chosen)
            residuals.append(residual.detach())

            if scores is None:
                continue
            if router and number == 0:
                soft = scores.softmax(1)
                shares = self._soft_shares(level, soft)
                terms["neighbours"].append(1 - soft.gather(1, self.first_codes[self.graph[rows]]).mean())
                terms["crowding"].append(CROWDING * (shares * (shares.detach() * level.size).square()).sum())
            elif kl_weight:
                soft = (scores * (Router.SHARPNESS / mean_square(residuals[-1]))).softmax(1)
                shares = self._soft_shares(level, soft)
            if kl_weight:
                terms["kl"].append(kl_weight * (shares * (shares.detach() * level.size + 1e-4).log()).sum())
        return codes, residuals, {name: torch.stack(each).sum() for name, each in terms.items()}

    @torch.no_grad()
    def _balanced(self, scores: Tensor, residual: Tensor, number: int) -> Tensor:
        if number or not self.network.router:
            scores = scores - 0.5 * residual.square().sum(1, keepdim=True)  # whole distances set the spread
        return sinkhorn(scores, self.model.sinkhorn_epsilons[number], self.model.sinkhorn_iterations)

    def _soft_shares(self, level: Level, soft: Tensor) -> Tensor:
        """The level's mean soft assignment.

        One batch shows each code too few items, so the value is that of a running mean and the gradient is the batch's.
        """
        batch, total = soft.mean(0), sum_over_ranks(soft.sum(0))
        level.soft_shares.lerp_(total / total.sum(), min(0.075 * self.params.train.batch_size / level.size, 1))
        return level.soft_shares + (batch - batch.detach())

    def _annealed(self, level: Level, residuals: Tensor, done: float) -> Tensor:
        """The codes, with noise the size of one item's pull, so that an item can leave a code that it holds."""
        if done >= self.model.anneal:
            return level.vectors
        picks = residuals.index_select(0, torch.randint(len(residuals), (level.size,), device=residuals.device))
        spread = ((1 - done / self.model.anneal) / max(self.items / level.size, 1)) ** 0.5
        return torch.add(level.vectors, picks, alpha=spread)

    @torch.no_grad()
    def _update_codebooks(self, latents: Tensor, codes: list[Tensor], residuals: list[Tensor], done: float) -> None:
        """Update the code statistics, and move the codebooks that do not learn by gradient.

        RQ-k-means moves a code to the mean of its level's residuals. The RQ-VAE moves it to lessen the final error.
        """
        error = residuals[-1]
        for level, chosen, own in zip(self.levels, codes, residuals, strict=False):
            rate = min(self.params.train.batch_size / level.size / MEMORY_PER_CODE, 0.5)
            if level.vectors.requires_grad:
                level.count(sum_over_ranks(count_codes(chosen, level.size)), rate)
                continue
            joint = self.model.kind == "rqvae"
            statistics = sum_over_ranks(level.statistics(error if joint else own, chosen))
            moves = level.update(statistics, rate * min(4 * (1 - done) + 0.05, 1))
            if joint and chosen is not codes[-1]:
                error = error - moves.index_select(0, chosen)

    def _distance(self, rebuilt: Tensor, vectors: Tensor) -> Tensor:
        return (functional.l1_loss if self.model.loss == "l1" else functional.mse_loss)(rebuilt.float(), vectors)

    def evaluate(self, progress: Progress) -> Mapping[str, float | Tensor]:
        active, network, train = self._active(progress.epoch), self.network, self.params.train
        may_win = active == len(self.levels) and progress.step >= self.model.anneal * progress.steps
        every_epoch = train.eval_every_epochs == 1 and not train.eval_every_steps
        if every_epoch and not may_win and progress.epoch % max(progress.epochs // CURVE_POINTS, 1):
            return {}
        counted = len(self.sample.for_glance) if self.model.sample_per_code else self.items
        codes = gather_over_ranks(network.codes(self.vectors[rank_share(counted)], active))
        distinct = torch.zeros_like(codes[:, 0])
        for level, column in zip(self.levels, codes.T, strict=False):
            distinct = (distinct * level.size + column).unique(return_inverse=True)[1]
        metrics = {"collision_rate": 1 - (int(distinct.max()) + 1) / counted}
        metrics |= {f"codes_used_{number + 1}": len(column.unique()) for number, column in enumerate(codes.T)}

        # A catalog too small to hold items out is judged on its own items.
        rows = slice(self.items, None) if len(self.examples.heldout) else slice(0, self.items)
        heldout = network.codes(self.vectors[rows], active)
        loss = metrics["reconstruction"] = float(self._error(rows, heldout))
        metrics["train_error_rise"] = float(self._train_error(active) - self.start_error)
        if network.router:
            rest = [network.codes(self.vectors[counted : self.items], 1)] if counted < self.items else []
            first = torch.cat([codes[:, :1], *rest])[:, 0]
            metrics["neighbours"] = float((first[self.graph[rows]] != heldout[:, :1]).float().mean())
            loss += self.model.neighbour_weight * metrics["neighbours"]
        metrics["loss"] = loss
        if may_win:
            metrics |= {"ranked_loss": loss, "ranked_collision_rate": metrics["collision_rate"]}
        return metrics

    def _error(self, rows: slice, codes: Tensor) -> Tensor:
        quantized = sum(level.vectors[column] for level, column in zip(self.levels, codes.T, strict=False))
        return self._distance(self.network.decoder(quantized), self.vectors[rows])

    def _train_error(self, depth: int) -> Tensor:
        rows = slice(0, min(self.items, 512))
        return self._error(rows, self.network.codes(self.vectors[rows], depth, self.sample.fixed))


def _entry(values: tuple[float, ...], level: int) -> float:
    return values[level] if level < len(values) else 0
