"""The IDs that a transformer generates after the history's, by beam search over the trie."""

import logging
import math
from collections.abc import Mapping
from functools import cached_property, partial

import numpy as np
import torch

from sidmill.catalog.log import Log
from sidmill.engine import TrainParams
from sidmill.engine.rng import Stream, preserved, reseed
from sidmill.hardware import fast_at_bfloat16, local_device
from sidmill.recommender import beam
from sidmill.recommender.distillation import draw
from sidmill.recommender.histories import CONTEXT, Histories, spans, windows
from sidmill.recommender.items import Items
from sidmill.recommender.network import Network
from sidmill.recommender.query import Query, places_in
from sidmill.recommender.recipe import Examples, NextId
from sidmill.recommender.sources.contract import FLOOR, Features, Proposal, Source, highest
from sidmill.recommender.trainer import Arrays, Trainer
from sidmill.search.beam import Found

log = logging.getLogger("sidmill")

FINE_TUNE_EPOCHS, FINE_TUNE_RATE = 0.2, 0.5  # as shares of `epochs` and `lr`
MOST_ROWS_PER_EPOCH = 50_000
ROWS_PER_BATCH = 64
MOST_LINES = 3  # that are learnt of one order. Its lines have no sequence, and a window should span several orders.
EVALUATIONS = 4
TYPICAL = -10.0  # the log-probability of a new item, of which the network knows too little


class Retriever(Source):
    """Its arrays are the network's weights. For an ID that items share, it proposes one of them."""

    name = "retriever"
    features = ("first_code", "prefix", "prefix_depth", "highest_prefix")
    prior = {"prefix": 0.3}  # noqa: RUF012

    @classmethod
    def learn(cls, items: Items, interactions: Log, trainer: Trainer, previous: Arrays | None) -> Arrays:
        start = _resized(previous, items.codebook_sizes) if previous else {}
        interactions = interactions.filter(trainer.supported(interactions))
        if not len(train := windows(interactions.filter(_lines_in_order(interactions) < MOST_LINES))):
            return start or _untrained(items, trainer)
        params = trainer.model_params
        epochs, lr = params.epochs, params.lr
        if start:
            epochs, lr = math.ceil(epochs * FINE_TUNE_EPOCHS), lr * FINE_TUNE_RATE
        draws = draw(trainer.teacher, train, trainer.params.seed) if trainer.teacher else None
        examples = Examples(items.ids, items.codebook_sizes, train, trainer.validation or train[:0], start, draws)
        schedule = _schedule(epochs, lr, train, trainer)
        return trainer.run(
            NextId, examples, examples.arrays(), train=schedule, width=params.width, layers=params.layers
        )

    def moved_arrays(self, items: Items, rows: np.ndarray) -> Arrays:
        return _resized(self.arrays, items.codebook_sizes)

    @property
    def histories_at_once(self) -> int:
        return min(super().histories_at_once, beam.histories_at_once(self._network, self.params.beam))

    def propose(self, query: Query, earlier: Mapping[str, Proposal]) -> Proposal:
        found = beam.generate(self._network, query.histories, self.params.beam, query.excluded, query.allowed)
        items = self._network.trie.first_items(found.leaves.numpy())
        old = np.where(self.items.new[items], -1, items)  # new items come by their content, if there are others
        items = np.where((old >= 0).any(1, keepdims=True), old, items)
        return Proposal(items, np.where(items >= 0, found.scores.numpy(), -np.inf), partial(self._features, found))

    @cached_property
    def _network(self) -> Network:
        with preserved():
            network = Network(self.items.ids, self.items.codebook_sizes, self.params.width, self.params.layers)
        network.load_state_dict({name: torch.tensor(array) for name, array in self.arrays.items()})
        return network.eval()

    def _features(self, found: Found, items: np.ndarray) -> Features:
        """An item's log-probability, as its share of its first code and of the longest prefix that the search scored.

        To decode each candidate's whole ID would take several times as long as the search.
        """
        trie, history = self._network.trie, np.arange(len(items))[:, None]
        first, longest, depth = np.zeros((3, *items.shape), np.float32)
        for level, scored in enumerate(found.scored):
            nodes, pairs = trie.paths[level].take(items), scored.queries.numpy() * trie.nowhere + scored.nodes.numpy()
            places = places_in(pairs, history * trie.nowhere + nodes)
            share = (scored.scores.numpy()[places] - np.log(trie.size.take(nodes))).clip(FLOOR)
            first = first if level else share
            longest, depth = np.where(places >= 0, share, longest), depth + (places >= 0) / trie.levels
        new = self.items.new[items]
        prefix = np.where(new, TYPICAL, longest)
        return {
            "first_code": np.where(new, TYPICAL, first),
            "prefix": prefix,
            "prefix_depth": np.where(new, 0, depth),
            "highest_prefix": highest(prefix, items),
        }


def _lines_in_order(interactions: Log) -> np.ndarray:
    """For each row, how many of its order come before it."""
    return spans(np.bincount(interactions.order_starts.cumsum()))[1]


def _schedule(epochs: int, lr: float, train: Histories, trainer: Trainer) -> TrainParams:
    rows, params = math.ceil(train.lengths.sum() / CONTEXT), trainer.params
    return TrainParams(
        epochs=epochs,
        batch_size=max(min(rows // 32, ROWS_PER_BATCH), 4, params.runtime.workers),  # many steps on a small log
        items_per_epoch=MOST_ROWS_PER_EPOCH,
        lr=lr,
        weight_decay=0.05 if trainer.teacher else 0.1,
        betas=(0.9, 0.98),
        clip=1.0,
        precision="bf16" if fast_at_bfloat16(local_device(params)) else "fp32",
        schedule="linear",
        warmup_epochs=epochs / 20,
        eval_every_epochs=math.ceil(epochs / EVALUATIONS),
    )


def _resized(weights: Arrays, sizes: tuple[int, ...]) -> Arrays:
    """The weights with a token vector for each code of `sizes`. Those of new codes are zero."""
    resized = dict(weights)
    for level, size in enumerate(sizes):
        tokens = weights[name := f"by_level.{level}.tokens"][:size]
        resized[name] = np.pad(tokens, [(0, size - len(tokens)), (0, 0)])
    return resized


def _untrained(items: Items, trainer: Trainer) -> Arrays:
    log.warning("Too few users have two items that each have three users, so the retriever has little to learn from.")
    with preserved():
        reseed(trainer.params.seed, Stream.BUILD)
        network = Network(items.ids, items.codebook_sizes, trainer.model_params.width, trainer.model_params.layers)
    return {name: tensor.numpy() for name, tensor in network.state_dict().items()}
