"""The retriever as a recipe: predict each next ID of the training windows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from sidmill.engine import Progress, Recipe, Watch
from sidmill.params.retriever import CUTOFFS, RetrieverRun
from sidmill.recommender.beam import search
from sidmill.recommender.histories import CONTEXT, Histories, in_rows, pack, spans
from sidmill.recommender.metrics import gains
from sidmill.recommender.network import Network


@dataclass(frozen=True)
class Examples:
    """All that training sees. No test interaction is in it."""

    codes: np.ndarray
    sizes: Sequence[int]  # of the codebooks
    windows: Histories
    validation: Histories
    start: Mapping[str, Tensor] | None = None  # the weights of a network to carry on from


class PackedWindows:
    """The training data. To the engine, an item is one row of `CONTEXT` slots, which holds one or more windows."""

    def __init__(self, windows: Histories) -> None:
        slots = pack(windows.lengths)
        order = np.argsort(slots)
        self.windows, self.columns = windows[order], slots[order] % CONTEXT
        _, self.firsts, self.counts = np.unique(slots[order] // CONTEXT, return_index=True, return_counts=True)

    def __len__(self) -> int:
        return len(self.firsts)

    def batch(self, indices: np.ndarray, rng: np.random.Generator) -> dict[str, Tensor]:
        row, place = spans(self.counts[indices])
        chosen = self.firsts[indices][row] + place
        windows = self.windows[chosen]
        owner, positions, items = windows.flat(with_targets=True)
        inputs = np.flatnonzero(positions < windows.lengths[owner])
        slots = ((row * CONTEXT + self.columns[chosen])[owner] + positions)[inputs]
        return {
            "items": torch.from_numpy(in_rows(slots, items[inputs])),
            "positions": torch.from_numpy(in_rows(slots, positions[inputs])),
            "targets": torch.from_numpy(in_rows(slots, items[inputs + 1], padding=-1)),
        }


class Retriever(Recipe):
    Params = RetrieverRun
    params: RetrieverRun

    def __init__(self, params: RetrieverRun, examples: Examples) -> None:
        super().__init__(params)
        self.examples = examples
        self.network = Network(examples.codes, examples.sizes, params.width, params.layers)
        if examples.start:
            self.network.load_state_dict(examples.start)
        self.watch = {"best": Watch("ndcg_10", higher_is_better=True)} if len(examples.validation) else {}

    def data(self) -> PackedWindows:
        return PackedWindows(self.examples.windows)

    def step(self, batch: dict[str, Tensor], progress: Progress) -> dict[str, Tensor]:
        targets = batch["targets"].flatten()
        readers = (targets >= 0).nonzero()[:, 0]
        reading = self.network.read(batch["items"], batch["positions"])
        losses = self.network.surprise(reading, readers, targets[readers]).mean(1)
        return {f"level_{number}": loss for number, loss in enumerate(losses, 1)}

    def evaluate(self, progress: Progress) -> dict[str, float]:
        if not len(cases := self.examples.validation):
            return {}
        # With the narrowest beam and no filter, so that one run serves any `beam` and `filter_seen`.
        return {name: values.mean() for name, values in self.judge(cases, max(CUTOFFS), filter_seen=False).items()}

    def judge(self, cases: Histories, beam: int, filter_seen: bool) -> dict[str, np.ndarray]:
        """Each metric for each case."""
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.params.train.precision == "bf16"):
            ranked = search(self.network, cases, beam, filter_seen)
        last = self.network.levels[-1]
        leaves = last.node.cpu().numpy()[cases.targets]
        return gains(ranked, leaves, last.size.cpu().numpy()[leaves])
