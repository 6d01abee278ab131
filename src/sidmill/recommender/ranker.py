"""The learnt score of a candidate, and its recipe: among a history's candidates, pick those of the next order."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from sidmill.engine import Progress, Recipe, Rows, TrainParams
from sidmill.engine.rng import preserved
from sidmill.params.run import RunParams
from sidmill.recommender.candidates import Candidates, batches, gather, priors
from sidmill.recommender.cases import Cases
from sidmill.recommender.metrics import PLACES
from sidmill.recommender.query import Query, places_in
from sidmill.recommender.sources.contract import Source
from sidmill.recommender.trainer import Arrays, Trainer

log = logging.getLogger("sidmill")

WIDTH = 64
FEWEST_CHOICES = 32  # with fewer, the ranker keeps its prior
BARE = 4  # one history in this many is learnt as bare items, as a request may give it
EXPLORATION = 2  # new items are shown this many times as often as users take them
BONUSES = np.linspace(0, 4, 41)  # those that new items may get
FEATURE = "feature."  # begins the name of each feature's array
SCALARS = ("mean", "spread", "prior", "direct")  # begin each feature's array. Its weights into the hidden layer follow.
CONTENDERS = 40  # the best candidates, whose order is learnt pair by pair
PAIRS_WEIGHT = 4  # of that loss, beside the softmax over all the candidates
NEVER = -1e4  # the score of an empty place in training


class Choices(NamedTuple):
    """The cases in which an item of the next order was among the candidates. The masks are (cases, places)."""

    features: np.ndarray  # (cases, places, features), in the order of their names
    filled: np.ndarray
    unseen: np.ndarray
    new: np.ndarray
    chosen: np.ndarray
    weights: np.ndarray  # (cases,), less where one user has many


class Lesson(NamedTuple):
    """What some cases show, when they are asked of sources that have not learnt them."""

    choices: Choices
    unseen: int  # how many of their next orders' items were new to the user, whether candidates or not
    new: int  # and how many of those were new to the sources too


def lessons(sources: Sequence[Source], cases: Cases) -> Iterator[Lesson]:
    items, names, bare = sources[0].items, sorted(priors(sources)), np.arange(len(cases)) % BARE == 0
    stripped = replace(cases, histories=replace(cases.histories, orders=None, times=None, weights=None))
    per_user = np.bincount(cases.users)
    for asked in (cases[~bare], stripped[bare]):
        for part in (asked[each] for each in batches(sources, len(asked))):
            query, wanted = Query(part.histories, len(items), filter_seen=True), part.orders.pairs(len(items))
            candidates = gather(sources, query)
            filled = candidates.items >= 0
            unseen = filled & ~candidates.features["item.seen"]
            chosen = filled & (places_in(wanted, query.pairs(candidates.items)) >= 0)
            masks = filled, unseen, unseen & candidates.features["item.new"], chosen
            weights = (per_user[part.users] ** -0.5).astype(np.float32)
            columns = candidates.matrix(names).astype(np.float16), *masks, weights
            wanted = wanted[places_in(query.seen, wanted) < 0] % len(items)
            yield Lesson(Choices(*(each[chosen.any(1)] for each in columns)), len(wanted), items.new[wanted].sum())


class Ranker:
    """A small network over named features.

    `arrays` holds the weights by feature, so a stored ranker still works once there are more features or sources.
    "new_item_bonus" is added to the score of an item that is new both to the model and to the user.
    """

    def __init__(self, arrays: Arrays) -> None:
        self.arrays = arrays
        self.features = sorted(name.removeprefix(FEATURE) for name in arrays if name.startswith(FEATURE))
        columns = np.stack([arrays[FEATURE + name] for name in self.features], 1)
        weights = dict(zip(SCALARS, columns, strict=False)) | {"hidden.weight": columns[len(SCALARS) :]}
        weights |= {name: arrays[name] for name in ("hidden.bias", "out")}
        with preserved():
            self.network = Network(weights["prior"], len(weights["out"]))
        self.network.load_state_dict({name: torch.tensor(array) for name, array in weights.items()})

    @classmethod
    def learn(cls, priors: Mapping[str, float], taught: Sequence[Lesson], trainer: Trainer) -> "Ranker":
        """With too few cases, it ranks by the `priors` of the features."""
        features, values = zip(*sorted(priors.items()), strict=True)
        prior, workers = np.array(values, np.float32), trainer.params.runtime.workers
        cases, choices = sum(len(each.choices.chosen) for each in taught), None
        if cases < max(FEWEST_CHOICES, workers):
            log.warning("The log is too short to learn a ranking from, so candidates are ranked by a fixed score.")
            with preserved():
                untrained = Network(prior).state_dict()
            weights = {name: each.numpy() * (not name.startswith("hidden")) for name, each in untrained.items()}
        else:
            choices = Choices(*map(_stacked, zip(*(each.choices for each in taught), strict=True)))
            train = TrainParams(epochs=10, batch_size=max(64, workers), lr=1e-2, weight_decay=0.1, schedule="linear")
            weights = trainer.run(Ranking, (choices, prior), [*choices, prior], train=train)
        columns = np.vstack([weights.pop(name) for name in (*SCALARS, "hidden.weight")])
        weights |= {FEATURE + name: column.copy() for name, column in zip(features, columns.T, strict=True)}
        share = sum(each.new for each in taught) / max(sum(each.unseen for each in taught), 1)
        bonus = cls(weights)._bonus(choices, EXPLORATION * share) if choices else 0
        return cls(weights | {"new_item_bonus": np.array([bonus], np.float32)})

    def score(self, candidates: Candidates) -> np.ndarray:
        """(histories, places) log-odds."""
        new = candidates.features["item.new"] & ~candidates.features["item.seen"]
        return self._scores(candidates.matrix(self.features)) + self.arrays["new_item_bonus"] * new

    @torch.inference_mode()
    def _scores(self, features: np.ndarray) -> np.ndarray:
        return self.network(torch.from_numpy(features).float()).numpy()

    def _bonus(self, choices: Choices, share: float) -> float:
        """The bonus that gives new items `share` of the first places, among the items that are new to the user.

        Content alone is weak evidence, so by their odds they would hardly be shown, and never gain a record.
        """
        some = slice(None, None, len(choices.new) // 2048 + 1)
        scores, new = np.where(choices.unseen[some], self._scores(choices.features[some]), NEVER), choices.new[some]
        shown = [np.take_along_axis(new, np.argsort(-scores - each * new)[:, :PLACES], 1).mean() for each in BONUSES]
        return BONUSES[np.argmax(np.array(shown) >= min(share, shown[-1]))]


def _stacked(parts: Sequence[np.ndarray]) -> np.ndarray:
    """One under another, filled up with zeros to the most places."""
    whole, start = np.zeros((sum(map(len, parts)), *max(part.shape[1:] for part in parts)), parts[0].dtype), 0
    for part in parts:
        whole[start:][tuple(map(slice, part.shape))] = part
        start += len(part)
    return whole


class Network(nn.Module):
    mean: Tensor
    spread: Tensor
    prior: Tensor

    def __init__(self, prior: np.ndarray, width: int = WIDTH) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(len(prior)))
        self.register_buffer("spread", torch.ones(len(prior)))
        self.register_buffer("prior", torch.tensor(prior, dtype=torch.float32))
        self.hidden = nn.Linear(len(prior), width)
        self.direct, self.out = nn.Parameter(torch.zeros(len(prior))), nn.Parameter(torch.zeros(width))

    def forward(self, features: Tensor) -> Tensor:
        """(histories, places, features) to (histories, places) log-odds."""
        standard = (features - self.mean) / self.spread
        return features @ self.prior + standard @ self.direct + functional.silu(self.hidden(standard)) @ self.out


class Ranking(Recipe):
    def __init__(self, params: RunParams, data: tuple[Choices, np.ndarray], rate_param: str | None = None) -> None:
        super().__init__(params)
        self.choices, prior = data
        self.network, self.rate_param = Network(prior), rate_param

    def data(self) -> Rows:
        return Rows(**self.choices._asdict())

    def initialize(self) -> None:
        some = slice(None, None, len(self.choices.filled) // 2048 + 1)
        features = torch.from_numpy(self.choices.features[some][self.choices.filled[some]]).float()
        self.network.mean.copy_(features.mean(0))
        self.network.spread.copy_(features.std(0) + 0.02)

    def step(self, batch: dict[str, Tensor], progress: Progress) -> dict[str, Tensor]:
        """Repeats would drown the rest, so it also learns to choose among the unseen items alone."""
        scores, losses = self.network(batch["features"].float()), dict[str, Tensor]()
        for name, among in {"all": batch["filled"], "unseen": batch["unseen"]}.items():
            case = scores.masked_fill(~among, NEVER), (batch["chosen"] & among).float(), batch["weights"]
            losses |= {name: softmax_loss(*case), f"{name}_pairs": PAIRS_WEIGHT * pairs_loss(*case)}
        return losses


def softmax_loss(scores: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    """The cross-entropy of each case's chosen items. It makes the scores log-odds."""
    targets = chosen * (weights / chosen.sum(1).clamp(min=1))[:, None]
    return -(scores.log_softmax(1) * targets).sum() / targets.sum().clamp(min=1e-6)


def pairs_loss(scores: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    """LambdaRank: a chosen item should beat another, the more so the more that swapping the two would change NDCG.

    A softmax alone spends most of its effort on places that are never shown. Past `PLACES`, a place counts half.
    """
    best, places = scores.topk(min(CONTENDERS, scores.shape[1]))
    ranks = torch.arange(best.shape[1], device=best.device)
    discounts = torch.where(ranks < PLACES, 1.0, 0.5) / torch.log2(ranks + 2)
    ideal = (discounts * (ranks < chosen.sum(1, keepdim=True).clamp(1, PLACES))).sum(1)
    hits = chosen.gather(1, places)
    misses = (1 - hits) * (best > NEVER)
    pairs = (hits * (weights / ideal)[:, None])[:, :, None] * misses[:, None] * (discounts[:, None] - discounts).abs()
    return (functional.softplus(best[:, None] - best[:, :, None]) * pairs).sum() / pairs.sum().clamp(min=1e-6)
