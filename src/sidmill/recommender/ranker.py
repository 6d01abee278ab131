"""The learnt score of a candidate, and its recipe: among a history's candidates, pick the item that came next."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from sidmill.engine import Progress, Recipe, Rows
from sidmill.params.run import RunParams
from sidmill.recommender.candidates import FEATURES, Sources
from sidmill.recommender.histories import Histories

WIDTH = 32
# The score before any training, so that a log too small to learn from still gets a sensible order.
PRIOR = {"prefix": 0.3, "link_fast": 0.5, "like_fast": 2.0, "uses": 0.2}


class Ranker(nn.Module):
    mean: Tensor
    spread: Tensor
    prior: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(len(FEATURES)))
        self.register_buffer("spread", torch.ones(len(FEATURES)))
        self.register_buffer("prior", torch.tensor([PRIOR.get(name, 0.0) for name in FEATURES]))
        self.hidden = nn.Linear(len(FEATURES), WIDTH)
        self.direct, self.out = nn.Parameter(torch.zeros(len(FEATURES))), nn.Parameter(torch.zeros(WIDTH))

    def forward(self, features: Tensor) -> Tensor:
        """(histories, places, FEATURES) to (histories, places) log-odds."""
        standard = (features - self.mean) / self.spread
        return features @ self.prior + standard @ self.direct + functional.silu(self.hidden(standard)) @ self.out


@dataclass(frozen=True)
class Choices:
    """The cases in which the item that came next was among the candidates."""

    features: np.ndarray  # (cases, places, FEATURES)
    filled: np.ndarray  # (cases, places)
    chosen: np.ndarray  # (cases,) places

    @classmethod
    def of(cls, sources: Sources, cases: Histories) -> "Choices":
        parts = []
        for part in sources.parts(cases):
            items, features = sources.propose(cases[part])
            case, chosen = np.nonzero(items == cases[part].targets[:, None])
            parts.append((features[case], items[case] >= 0, chosen))
        return cls(*map(np.concatenate, zip(*parts, strict=True)))


class Ranking(Recipe):
    def __init__(self, params: RunParams, choices: Choices) -> None:
        super().__init__(params)
        self.choices, self.ranker = choices, Ranker()

    def data(self) -> Rows:
        return Rows(**vars(self.choices))

    def initialize(self) -> None:
        features = torch.from_numpy(self.choices.features[self.choices.filled])
        self.ranker.mean.copy_(features.mean(0))
        self.ranker.spread.copy_(features.std(0) + 0.02)

    def step(self, batch: dict[str, Tensor], progress: Progress) -> dict[str, Tensor]:
        scores = self.ranker(batch["features"]).masked_fill(~batch["filled"], -torch.inf)
        return {"loss": functional.cross_entropy(scores, batch["chosen"])}
