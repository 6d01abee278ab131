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
from sidmill.params.model import SemanticParams
from sidmill.quantize import neighbours
from sidmill.quantize.kmeans import count_codes, principal_axes
from sidmill.quantize.nearest import highest, joined, tiles
from sidmill.quantize.residual import Level, Router
from sidmill.quantize.sinkhorn import balanced_plan
from sidmill.quantize.tokenizer import Tokenizer, as_tensor
from sidmill.recipes.semantic_ids.inherit import FREE, Inheritance, free_codes
from sidmill.recipes.semantic_ids.network import Network

NEIGHBOURS = 10
COLLABORATIVE_NEIGHBOURS = 30  # behaviour is noisier than content
CROWDING = 0.025  # what it costs, in neighbours lost, to be in a first code of even size; it grows with the square
START_PER_CODE = 64  # items per code that k-means, revival and the count of collisions look at
MEMORY_PER_CODE = 27  # items that a code's running mean spans, until training cools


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
    held: Tensor  # (train items, levels): the code that an item must keep, or FREE

    def __init__(self, params: SemanticParams, examples: Examples) -> None:
        super().__init__(params)
        self.model, self.examples = params.model, examples
        self.items = len(examples.train)
        self.network = Network(self.model, examples.train.shape[1])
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

    def data(self) -> Rows:
        return Rows(rows=np.arange(self.items))

    def initialize(self) -> None:
        train = as_tensor(self.examples.train, self.device)
        if self.network.router:
            self._link(train)
        if self.examples.inheritance:
            self._inherit(self.examples.inheritance)
        else:
            self._start(train)
        self.network.decoder.eval()
        self.start_error.copy_(self._train_error(self._active(0)))
        self.network.decoder.train()
        del self.vectors  # `train.init` may yet replace the centre and scale

    def _start(self, train: Tensor) -> None:
        network = self.network
        network.centre.copy_(train.mean(0))
        spread = train.sub_(network.centre).std(correction=0)
        network.scale.copy_(torch.where(spread > 0, spread, 1))
        if len(network.encoder.weights) == 1:
            axes = principal_axes(self.vectors[: self._start_items], len(network.encoder.biases[0]))
            network.encoder.weights[0].copy_(axes)
            network.decoder.weights[0].copy_(axes.T)
        for number in range(self._active(0)):
            self._start_level(number)

    def start_epoch(self, progress: Progress) -> None:
        epoch, model = progress.epoch, self.model
        if epoch:
            if model.reinit_every and epoch % model.reinit_every == 0:
                self._start_level(0, force=True)
            for number in range(self._active(epoch - 1), self._active(epoch)):
                self._start_level(number)
            if model.revive and progress.step < 0.9 * progress.steps:  # a new code needs time to settle
                self._revive(self._active(epoch))
        if self.network.router:
            self.first_codes.copy_(self._codes(slice(0, self.items), 1, keep=True)[:, 0])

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
            self._follow(latents.detach(), codes, residuals, done)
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

    def evaluate(self, progress: Progress) -> Mapping[str, float | Tensor]:
        active = self._active(progress.epoch)
        counted = self._start_items if self.model.sample_per_code else self.items
        codes = gather_over_ranks(self._codes(rank_share(counted), active, keep=False))
        distinct = torch.zeros_like(codes[:, 0])
        for level, column in zip(self.levels, codes.T, strict=False):
            distinct = (distinct * level.size + column).unique(return_inverse=True)[1]
        metrics = {"collision_rate": 1 - (int(distinct.max()) + 1) / counted}
        metrics |= {f"codes_used_{number + 1}": len(column.unique()) for number, column in enumerate(codes.T)}

        # A catalog too small to hold items out is judged on its own items.
        rows = slice(self.items, None) if len(self.examples.heldout) else slice(0, self.items)
        heldout = self._codes(rows, active, keep=False)
        loss = metrics["reconstruction"] = float(self._error(rows, heldout))
        metrics["train_error_rise"] = float(self._train_error(active) - self.start_error)
        if self.network.router:
            rest = [self._codes(slice(counted, self.items), 1, keep=False)] if counted < self.items else []
            first = torch.cat([codes[:, :1], *rest])[:, 0]
            metrics["neighbours"] = float((first[self.graph[rows]] != heldout[:, :1]).float().mean())
            loss += self.model.neighbour_weight * metrics["neighbours"]
        metrics["loss"] = loss
        if active == len(self.levels) and progress.step >= self.model.anneal * progress.steps:
            metrics |= {"ranked_loss": loss, "ranked_collision_rate": metrics["collision_rate"]}
        return metrics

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
            if router and number == 0:
                scores = router.logits(residual)
            else:
                with torch.set_grad_enabled(kl_weight > 0):
                    scores = level.scores(residual, self._shake(number, residuals[0], done) if number else None)
            epsilon = _entry(model.sinkhorn_epsilons, number)
            chosen = highest(self._balanced(scores, residual, number) if epsilon else scores)
            if len(self.held):
                chosen = torch.where(self.held[rows, number] == FREE, chosen, self.held[rows, number])
            code_vectors = level.vectors.index_select(0, chosen)
            if level.vectors.requires_grad:
                terms["codebook"].append(functional.mse_loss(code_vectors, residual.detach()) / active)
                terms["commitment"].append(functional.mse_loss(residual, code_vectors.detach()) / active)
            residual = residual - code_vectors.detach()
            codes.append(chosen)
            residuals.append(residual.detach())

            if router and number == 0:
                soft = scores.softmax(1)
                shares = self._soft_shares(level, soft)
                terms["neighbours"].append(1 - soft.gather(1, self.first_codes[self.graph[rows]]).mean())
                terms["crowding"].append(CROWDING * (shares * (shares.detach() * level.size).square()).sum())
            elif kl_weight:
                soft = (scores * (Router.SHARPNESS / _mean_square(residuals[-1]))).softmax(1)
                shares = self._soft_shares(level, soft)
            if kl_weight:
                terms["kl"].append(kl_weight * (shares * (shares.detach() * level.size + 1e-4).log()).sum())
        return codes, residuals, {name: torch.stack(each).sum() for name, each in terms.items()}

    @torch.no_grad()
    def _balanced(self, scores: Tensor, residual: Tensor, number: int) -> Tensor:
        if number or not self.network.router:
            scores = scores - 0.5 * residual.square().sum(1, keepdim=True)  # whole distances set the spread
        return balanced_plan(scores, self.model.sinkhorn_epsilons[number], self.model.sinkhorn_iterations)

    def _soft_shares(self, level: Level, soft: Tensor) -> Tensor:
        """The level's mean soft assignment.

        One batch shows each code too few items, so the value is that of a running mean and the gradient is the batch's.
        """
        batch, total = soft.mean(0), sum_over_ranks(soft.sum(0))
        level.soft_shares.lerp_(total / total.sum(), min(0.075 * self.params.train.batch_size / level.size, 1))
        return level.soft_shares + (batch - batch.detach())

    def _shake(self, number: int, residuals: Tensor, done: float) -> Tensor | None:
        """Noise for a codebook, about as large as the pull of its own items on each code, which it lets them escape."""
        if done >= self.model.anneal:
            return None
        level = self.levels[number]
        picks = residuals.index_select(0, torch.randint(len(residuals), (level.size,), device=residuals.device))
        return picks * ((1 - done / self.model.anneal) / max(self.items / level.size, 1)) ** 0.5

    @torch.no_grad()
    def _follow(self, latents: Tensor, codes: list[Tensor], residuals: list[Tensor], done: float) -> None:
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
            moves = level.follow(statistics, rate * min(4 * (1 - done) + 0.05, 1))
            if joint and chosen is not codes[-1]:
                error = error - moves.index_select(0, chosen)

    def _distance(self, rebuilt: Tensor, vectors: Tensor) -> Tensor:
        return (functional.l1_loss if self.model.loss == "l1" else functional.mse_loss)(rebuilt.float(), vectors)

    def _error(self, rows: slice, codes: Tensor) -> Tensor:
        quantized = sum(level.vectors[column] for level, column in zip(self.levels, codes.T, strict=False))
        return self._distance(self.network.decoder(quantized), self.vectors[rows])

    def _train_error(self, depth: int) -> Tensor:
        rows = slice(0, min(self.items, 512))
        return self._error(rows, self._codes(rows, depth, keep=True))

    def _active(self, epoch: int) -> int:
        """How many levels are switched on."""
        return sum(start <= epoch for start in self.model.level_epochs) or len(self.levels)

    @property
    def _start_items(self) -> int:
        return min(self.items, START_PER_CODE * max(self.model.codebook_sizes))

    def _latents(self, rows: slice) -> Tensor:
        was_training = self.network.encoder.training
        latents = self.network.encoder.eval()(self.vectors[rows])
        self.network.encoder.train(was_training)
        return latents

    def _descend(self, rows: slice, depth: int, keep: bool) -> tuple[Tensor, Tensor]:
        """The first `depth` codes of `rows`, and what is left. With `keep`, held items have their held codes."""
        residual, router = self._latents(rows), self.network.router
        codes = torch.empty(len(residual), depth, dtype=torch.int64, device=self.device)
        for number, level in enumerate(self.levels[:depth]):
            chosen = highest(router.logits(residual) if router and number == 0 else level.scores(residual))
            if keep and len(self.held):
                chosen = torch.where(self.held[rows, number] == FREE, chosen, self.held[rows, number])
            codes[:, number], residual = chosen, residual - level.vectors.index_select(0, chosen)
        return codes, residual

    def _parts(self, rows: slice) -> list[slice]:
        start, stop, _ = rows.indices(len(self.vectors))
        parts = tiles(stop - start, max(self.model.codebook_sizes), self.device)
        return [slice(start + part.start, start + part.stop) for part in parts]

    def _codes(self, rows: slice, depth: int, keep: bool) -> Tensor:
        parts = self._parts(rows)
        return joined((self._descend(part, depth, keep)[:1] for part in parts), parts[-1].stop - parts[0].start)[0]

    def _sampled(self, depth: int) -> tuple[Tensor, Tensor]:
        """`_descend` on a sample of the training items."""
        found = (self._descend(part, depth, True) for part in self._parts(slice(0, self._start_items)))
        codes, residuals = joined(found, self._start_items)
        return codes, residuals

    def _link(self, train: Tensor) -> None:
        """Find each item's neighbours among the training items."""
        if self.examples.collaborative:
            self.graph[: self.items] = neighbours.without_hubs(train, self.degree)
        else:
            self.graph[: self.items] = neighbours.nearest_rows(train, self.degree)[1]
        if len(self.examples.heldout):
            heldout = functional.normalize(as_tensor(self.examples.heldout, self.device))
            outside = torch.full((len(heldout),), -1, device=self.device)
            found = neighbours.closest(heldout, functional.normalize(train), self.degree, outside)[1]
            self.graph[self.items :] = found[:, torch.arange(self.degree) % found.shape[1]]

    def _start_level(self, number: int, force: bool = False) -> None:
        level, router = self.levels[number], self.network.router if number == 0 else None
        residuals = self._sampled(number)[1]
        if self.model.kmeans_init or force:
            # Clustering each item's mean with its neighbours puts the first borders where few neighbours cross them.
            guide = self._latents(slice(0, self.items)) if router else None
            for _ in range(2 if router else 0):
                assert guide is not None
                linked = functional.embedding_bag(self.graph[: self.items], guide, mode="sum")
                guide = (guide + linked) / (self.degree + 1)
            iterations = self.model.kmeans_iterations or (2 if number else 10 if router else 4)
            level.start(
                residuals, iterations, first=number == 0, guide=None if guide is None else guide[: len(residuals)]
            )
        if router:
            router.start(level.vectors, torch.ones(()))
            router.start(level.vectors, self._first_error())

    def _first_error(self) -> Tensor:
        # The floor is for catalogs with fewer distinct vectors than codes, which fit with no error at all.
        return _mean_square(self._sampled(1)[1]).clamp(min=1e-3 * _mean_square(self.levels[0].vectors))

    def _revive(self, active: int) -> None:
        """Give each dead code half of a code whose items fit badly."""
        for number, level in enumerate(self.levels[:active]):
            dead = level.dead()
            if inheritance := self.examples.inheritance:
                dead &= torch.from_numpy(inheritance.items_by_code[number] == 0).to(self.device)
            if not len(codes_to_revive := dead.nonzero()[:, 0]):
                continue
            codes, residuals = self._sampled(number + 1)
            picks = torch.multinomial(residuals.square().sum(1) + 1e-12, len(codes_to_revive), replacement=True)
            split = codes_to_revive, codes[picks, number], 0.1 * residuals[picks]
            if self.network.router and number == 0:
                self.network.router.split(*split)
            level.split(*split)

    def _inherit(self, inheritance: Inheritance) -> None:
        """Start from the parent's tokenizer, and move the first codes that the churn budget pays for."""
        network, parent = self.network, inheritance.tokenizer
        network.take(parent)
        self.held.copy_(torch.from_numpy(inheritance.held))
        first = self.levels[0]
        if network.router:
            network.router.start(first.vectors, torch.ones(()), parent.router)
        latents = self._latents(slice(0, self.items))
        codes = self._codes(slice(0, self.items), 1, keep=True)
        freed, centres = free_codes(latents, codes[:, 0], self.held[:, 0] != FREE, inheritance)
        self.held[torch.isin(self.held[:, 0], freed)] = FREE
        first.vectors[freed] = centres
        if network.router:
            network.router.place(freed, centres, centres, -0.5 * centres.square().sum(1))
            network.router.start(first.vectors, self._first_error(), network.router.folded())
        for level, column in zip(self.levels, self._codes(slice(0, self.items), len(self.levels), True).T, strict=True):
            level.shares.copy_(count_codes(column, level.size) / self.items)


def tokenizer_of(params: SemanticParams, weights: Mapping[str, Tensor]) -> Tokenizer:
    """The frozen tokenizer in a checkpoint's weights."""
    own = {name.removeprefix("network."): tensor for name, tensor in weights.items() if name.startswith("network.")}
    with torch.random.fork_rng([]):
        network = Network(params.model, len(own["centre"]))
    network.load_state_dict(own)
    return network.frozen()


def _entry(values: tuple[float, ...], level: int) -> float:
    return values[level] if level < len(values) else 0


def _mean_square(vectors: Tensor) -> Tensor:
    return vectors.square().sum(1).mean().clamp(min=1e-12)
