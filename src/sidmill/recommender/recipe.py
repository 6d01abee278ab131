"""The retriever's recipe: predict each next ID of the training windows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from sidmill.engine import Progress, Recipe, Watch
from sidmill.ids import groups
from sidmill.params.recommender import CUTOFFS, RetrieverRun
from sidmill.recommender.beam import search
from sidmill.recommender.distillation import Draws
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
    start: Mapping[str, np.ndarray]  # the weights to fine-tune, if any
    draws: Draws | None = None  # a teacher's, if there is one

    def arrays(self) -> list[np.ndarray]:
        """All of it, for a run's fingerprint."""
        numbers = [self.codes, self.sizes, *(self.draws or ())]
        for histories in (self.windows, self.validation):
            numbers += [histories.items, histories.starts, histories.stops]
        return [*(np.asarray(each, np.int64) for each in numbers), *(self.start[name] for name in sorted(self.start))]


class PackedWindows:
    """The training data. To the engine, an item is one row of `CONTEXT` slots, which holds one or more windows."""

    def __init__(self, windows: Histories, draws: Draws | None = None) -> None:
        self.draws, slots = draws, pack(windows.lengths)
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
        batch = {
            "items": in_rows(slots, items[inputs]),
            "positions": in_rows(slots, positions[inputs]),
            "targets": in_rows(slots, items[inputs + 1], padding=-1),
        }
        if self.draws:
            rows = in_rows(slots, (windows.starts[owner] + positions)[inputs + 1])
            batch["draws"] = self.draws.targets(rows, batch["targets"], rng)
        return {name: torch.from_numpy(array) for name, array in batch.items()}


class NextId(Recipe):
    Params = RetrieverRun
    params: RetrieverRun

    def __init__(self, params: RetrieverRun, data: Examples, rate_param: str | None = None) -> None:
        super().__init__(params)
        self.examples, self.rate_param = data, rate_param
        self.network = Network(data.codes, data.sizes, params.width, params.layers)
        if data.start:
            self.network.load_state_dict({name: torch.tensor(array) for name, array in data.start.items()})
        self.watch = {"best": Watch("ndcg_10", higher_is_better=True)} if len(data.validation) else {}

    def data(self) -> PackedWindows:
        return PackedWindows(self.examples.windows, self.examples.draws)

    def step(self, batch: dict[str, Tensor], progress: Progress) -> dict[str, Tensor]:
        self.network.train(self.examples.draws is None)  # a teacher's targets are too many to overfit: no dropout
        targets = batch.get("draws", batch["targets"][:, :, None]).flatten(0, 1)
        slots = (batch["targets"].flatten() >= 0).nonzero()[:, 0]
        hidden = self.network.encode(batch["items"], batch["positions"])
        losses = self.network.losses(hidden, slots, targets[slots]).mean(1)
        return {f"level_{number}": loss for number, loss in enumerate(losses, 1)}

    def evaluate(self, progress: Progress) -> dict[str, float]:
        if not len(cases := self.examples.validation):
            return {}
        # With the narrowest beam and no filter, so that one run serves any `beam` and `filter_seen`.
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.params.train.precision == "bf16"):
            ranked = search(self.network, cases, max(CUTOFFS), filter_seen=False)
        trie, wanted = self.network.trie, Histories(cases.items, cases.stops, cases.stops + 1)
        found = gains(trie.first_items(ranked), wanted, groups(self.examples.codes))
        return {name: each.mean() for name, each in found.items()}
