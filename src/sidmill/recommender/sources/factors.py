"""The items that go with the whole history, by a low-rank form of Steck's EASE."""

from collections.abc import Mapping
from functools import cached_property, partial

import numpy as np
from scipy import sparse

from sidmill.catalog.log import Log
from sidmill.recommender.items import Items
from sidmill.recommender.query import Query
from sidmill.recommender.sources.contract import Features, Proposal, Source, unit
from sidmill.recommender.trainer import Arrays, Trainer

CANDIDATES = 40
SCANNED = 2**15  # items, those with the longest vectors. A short one seldom has a high product.
RANK, SPARE = 64, 16  # the spare dimensions help the others to converge
HALF_LIFE = 0.2  # of an interaction's weight, as a share of the log
SHRINK = 5.0
SPANS = {"all": 200, "recent": 20, "last": 1}  # a line weighs half when it lies this many lines back


class Factors(Source):
    """EASE is a ridge regression of each item on the others, and its memory is items squared. Kept to the leading
    singular vectors of the users' items, it is `vectors @ vectors.T`, whose cost is linear in the items.

    "vectors" is (items, RANK), and "scales" holds what each item's column was divided by, to even out popularity.
    """

    name = "factors"
    features = (*SPANS, *(f"{name}_cosine" for name in SPANS), "strength")

    @classmethod
    def learn(cls, items: Items, interactions: Log, trainer: Trainer, previous: Arrays | None) -> Arrays:
        interactions = items.without_new(interactions)
        had = _had(interactions.filter(trainer.supported(interactions)), len(items))
        had = sparse.diags_array((had.sum(1) + SHRINK) ** -0.25, dtype=np.float32) @ had
        scales = ((had.sum(0) + SHRINK) ** 0.25).astype(np.float32)
        had = had @ sparse.diags_array(1 / scales)
        basis = np.random.default_rng(trainer.params.seed).standard_normal((len(items), RANK + SPARE), np.float32)
        for _ in range(5):
            basis = np.linalg.qr(had.T @ (had @ basis))[0]
        along = had @ basis
        variances, turns = (each[..., ::-1][..., :RANK] for each in np.linalg.eigh((along.T @ along).astype(float)))
        variances = variances.clip(0)
        ridge = variances[-1] + 1e-3
        vectors = basis @ (turns * np.sqrt(variances / (variances + ridge))) * (had.sum(0) > 0)[:, None]
        return {"vectors": vectors.astype(np.float16), "scales": scales}

    def moved_arrays(self, items: Items, rows: np.ndarray) -> Arrays:
        vectors = np.where(rows[:, None] >= 0, self.arrays["vectors"][rows], 0)
        return {"vectors": vectors, "scales": np.where(rows >= 0, self.arrays["scales"][rows], 1)}

    def propose(self, query: Query, earlier: Mapping[str, Proposal]) -> Proposal:
        history, item = np.divmod(query.seen, len(self.items))
        weights = np.sqrt([query.summed((1 + query.lines.lines_back / span) ** -2.0) for span in SPANS.values()])
        weights /= self.arrays["scales"][item] ** 2
        ends = np.append(0, np.tile(np.bincount(history), len(SPANS)).cumsum())
        had = sparse.csr_array((weights.ravel(), np.tile(item, len(SPANS)), ends), (len(ends) - 1, len(self.items)))
        tastes = (had @ self._scaled).reshape(len(SPANS), len(query), -1)
        directions = unit(tastes.swapaxes(0, 1))  # (histories, SPANS, RANK)
        longest, vectors = self._longest
        items, scores = query.nearest(directions.sum(1), vectors, CANDIDATES, longest)
        items = np.where(scores > 0, items, -1)
        strength = np.log(np.linalg.norm(tastes[0], axis=1, keepdims=True) + 1e-3)
        return Proposal(items, np.where(items >= 0, scores, -np.inf), partial(self._features, directions, strength))

    @cached_property
    def _scaled(self) -> np.ndarray:
        return self.arrays["vectors"] * self.arrays["scales"][:, None]

    @cached_property
    def _longest(self) -> tuple[np.ndarray, np.ndarray]:
        items = np.sort(np.argsort(-np.linalg.norm(self._scaled, axis=1), kind="stable")[:SCANNED])
        return items, np.asfortranarray(self._scaled[items])

    def _features(self, directions: np.ndarray, strength: np.ndarray, items: np.ndarray) -> Features:
        vectors = self._scaled.take(items, 0)
        products = (directions @ vectors.swapaxes(1, 2)).swapaxes(0, 1)  # (SPANS, histories, places)
        cosines = products / np.sqrt(np.einsum("hpd,hpd->hp", vectors, vectors)).clip(1e-6)
        return dict(zip(self.features, [*np.arcsinh(10 * products), *cosines, strength], strict=True))


def _had(interactions: Log, items: int) -> sparse.csr_array:
    """(users, items): more for an item that the user had lately and often."""
    weights = np.ones(len(interactions), np.float32)
    if (times := interactions.time) is not None:
        later = 1 - np.searchsorted(np.sort(times), times, "right") / max(len(times), 1)
        weights *= 0.5 ** (later / HALF_LIFE)
    shape = (len(interactions.users), items)
    return sparse.csr_array((weights**2, (interactions.user, interactions.item)), shape).sqrt().minimum(1)
