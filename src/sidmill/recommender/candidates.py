"""The items worth ranking for a history, and the features by which they are ranked.

Four sources propose: the retriever's beam, links from the history's items, the nearest content, and popularity. Every
candidate then gets the features of all four. No feature names an item or a direction of the content's space, so a
ranker outlives the catalog that it learnt on.

An item of one history among many is written as the pair `history * items + item`.
"""

from typing import NamedTuple

import numpy as np
import torch

from sidmill.quantize.neighbours import top
from sidmill.recommender.beam import Search, best_places, generate, histories_at_once
from sidmill.recommender.histories import CONTEXT, Histories, spans
from sidmill.recommender.network import Network
from sidmill.recommender.usage import Usage

LINKED, SIMILAR, POPULAR = 48, 32, 16  # candidates from each source but the beam
SCANNED_DIMENSIONS = 64  # content is proposed by its leading dimensions, and ranked by all
SCANNED_AT_ONCE = 2**21
HISTORIES_AT_ONCE = 128
# The weight of each item of a history, from the newest back.
LAST, FAST, SLOW, ALL = np.array([[0], [0.5], [0.85], [1]], np.float32) ** np.arange(CONTEXT, dtype=np.float32)
LINK_UNIT = 0.01  # links are read on a logarithmic scale above this strength
UNLIKELY = -20.0  # the lowest log-probability that is told from none
TYPICAL = -10.0  # the log-probability of a new item, of which the retriever knows too little

PREFIX = ("first_code", "prefix", "prefix_depth")
LINKS = ("link_last", "link_fast", "link_all", "follows_last", "follows_fast", "linked_from")
LIKENESS = ("like_last", "like_fast", "like_all", "like_most", "like_most_late", "like_generated", "like_linked")
USES = ("uses", "recent_uses", "latest_uses")
HISTORY = ("length", "last_uses", "coherence", "best_like_fast", "best_link_fast", "best_prefix")
FEATURES = (*PREFIX, *LINKS, *LIKENESS, *USES, "new", "seen", *HISTORY)


class Candidates(NamedTuple):
    items: np.ndarray  # (histories, places), with -1 in empty places
    features: np.ndarray  # (histories, places, FEATURES)


class Offer(NamedTuple):
    """What may be proposed."""

    allowed: np.ndarray | None  # a mask of the items, or None for all
    barred: np.ndarray  # but not these pairs, which rise


class Sources:
    """The four sources over one catalog. `content` holds a release's compact vectors."""

    def __init__(self, network: Network, usage: Usage, content: np.ndarray, beam: int, filter_seen: bool) -> None:
        self.network, self.usage, self.content, self.beam, self.filter_seen = network, usage, content, beam, filter_seen
        self.scanned = _unit(content[:, :SCANNED_DIMENSIONS])
        self.first_link, self.popular = usage.links.cumsum() - usage.links, usage.popular()
        self.new, self.log_uses = usage.uses[:, 0] < 0, np.log1p(usage.uses.clip(0), dtype=np.float32)
        self.item_of_leaf = np.append(np.argsort(network.levels[-1].node.numpy()), -1)

    def parts(self, histories: Histories) -> list[slice]:
        """Slices of `histories` that are small enough for `propose`."""
        size = min(histories_at_once(self.network, self.beam), HISTORIES_AT_ONCE)
        return [slice(start, start + size) for start in range(0, len(histories), size)]

    def propose(self, histories: Histories, allowed: np.ndarray | None = None, least: int = 0) -> Candidates:
        """Candidates for histories that are not empty: `least` or more each, if that many are on offer.

        An item is on offer if the mask `allowed` has it, unless it is filtered as seen.
        """
        seen = histories.pairs(len(self.content))
        offer = Offer(allowed, seen if self.filter_seen else seen[:0])
        ages = np.arange(min(CONTEXT, histories.lengths.max()))
        held = ages < histories.lengths[:, None]
        recent = np.where(held, histories.items[(histories.stops[:, None] - 1 - ages).clip(0)], -1)  # newest first
        past = _unit(self.content[recent]) * held[:, :, None]

        search = generate(self.network, histories, self.beam, offer.barred, allowed)
        generated = self.item_of_leaf[search.leaves]
        old = np.where(self.new[generated], -1, generated)  # new items come by their content, if there are others
        generated = np.where((old >= 0).any(1, keepdims=True), old, generated)
        pairs, links = self._links(recent)
        linked = self._best(pairs, links[:-1, 1] + 0.2 * links[:-1, 2], offer, len(histories), LINKED)
        expected = {"like_generated": self._mean(generated), "like_linked": self._mean(linked[:, : self.beam])}
        query = _unit(FAST[ages] @ past) + _unit(SLOW[ages] @ past) + expected["like_generated"]
        similar = self._similar(query, offer, max(SIMILAR, least))
        items = np.sort(np.concatenate([generated, linked, similar, self._popular(histories, offer)], 1), 1)
        items[:, 1:][items[:, 1:] == items[:, :-1]] = -1

        asked = np.arange(len(items))[:, None] * len(self.content) + items
        columns = self._prefixes(search, items) | self._likeness(items, past, expected)
        columns |= dict(zip(LINKS, np.moveaxis(np.log1p(links[_places(pairs, asked)] / LINK_UNIT), 2, 0), strict=True))
        columns |= dict(zip(USES, np.moveaxis(self.log_uses[items], 2, 0), strict=True))
        columns |= {"new": self.new[items], "seen": _places(seen, asked) >= 0}
        columns |= {"length": np.log(histories.lengths)[:, None], "last_uses": self.log_uses[recent[:, :1], 0]}
        for name in ("like_fast", "link_fast", "prefix"):
            columns[f"best_{name}"] = columns[name].max(1, keepdims=True, where=items >= 0, initial=UNLIKELY)
        features = np.empty((len(FEATURES), *items.shape), np.float32)
        for feature, name in zip(features, FEATURES, strict=True):
            feature[:] = columns[name]
        return Candidates(items, np.moveaxis(features, 0, 2))

    def most_popular(self, allowed: np.ndarray | None) -> np.ndarray:
        return self.popular if allowed is None else self.popular[allowed[self.popular]]

    def _links(self, recent: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The pairs that the histories link to, rising, and the `LINKS` of each. One more row, of zeros, is for -1."""
        owner, age = np.nonzero(recent >= 0)
        sources = recent[owner, age]
        source, place = spans(self.usage.links[sources])
        entries, age = self.first_link[sources][source] + place, age[source]
        pairs, pair = np.unique(owner[source] * len(self.content) + self.usage.linked[entries], return_inverse=True)
        (together, follows), last, fast = self.usage.strengths[entries].T, LAST[age], FAST[age]
        terms = (together * last, together * fast, together, follows * last, follows * fast, LINK_UNIT * ALL[age])
        return pairs, np.stack([np.bincount(pair, term, len(pairs) + 1) for term in terms], 1, dtype=np.float32)

    def _popular(self, histories: Histories, offer: Offer) -> np.ndarray:
        popular = self.most_popular(offer.allowed)
        owner, place = spans(np.minimum(histories.lengths + POPULAR, len(popular)))
        pairs = owner * len(self.content) + popular[place]
        order = np.argsort(pairs)
        return self._best(pairs[order], -place[order].astype(np.float32), offer, len(histories), POPULAR)

    def _best(self, pairs: np.ndarray, scores: np.ndarray, offer: Offer, histories: int, count: int) -> np.ndarray:
        """Of rising pairs, each history's best items on offer."""
        owner, items = np.divmod(pairs, len(self.content))
        scores = scores.copy() if offer.allowed is None else np.where(offer.allowed[items], scores, -np.inf)
        barred = _places(pairs, offer.barred)
        scores[barred[barred >= 0]] = -np.inf
        places = best_places(torch.from_numpy(owner), torch.from_numpy(scores), histories, count)
        return np.append(items, -1)[places.numpy()]

    def _similar(self, queries: np.ndarray, offer: Offer, count: int) -> np.ndarray:
        """An exact scan, so that an item is found the moment it is added, and a narrow offer still fills `count`."""
        queries, size = np.ascontiguousarray(queries[:, :SCANNED_DIMENSIONS]), SCANNED_AT_ONCE // len(queries)
        (owner, barred), values, rows = np.divmod(offer.barred, len(self.content)), [], []
        room = np.empty(len(queries) * min(size, len(self.scanned)), np.float32)
        for start in range(0, len(self.scanned), size):
            block = self.scanned[start : start + size]
            scores = room[: len(queries) * len(block)].reshape(len(queries), -1)
            np.matmul(queries, block.T, out=scores)  # numpy is up to twice as fast at this as MKL
            inside = (barred >= start) & (barred < start + size)
            scores[owner[inside], barred[inside] - start] = -np.inf
            if offer.allowed is not None:
                scores += np.where(offer.allowed[start : start + size], np.float32(0), np.float32(-np.inf))
            best, columns = top(torch.from_numpy(scores), count)
            values.append(best)
            rows.append(columns + start)
        best, places = top(torch.cat(values, 1), count)
        return torch.where(best.isfinite(), torch.cat(rows, 1).gather(1, places), -1).numpy()

    def _prefixes(self, search: Search, items: np.ndarray) -> dict[str, np.ndarray]:
        """An item's log-probability, as its share of its first code and of the longest prefix that the search scored.

        To decode each candidate's whole ID would take several times as long as the search.
        """
        owner, (first, longest, depth) = np.arange(len(items))[:, None], np.zeros((3, *items.shape), np.float32)
        for level, (pairs, scores) in zip(self.network.levels, search.scored, strict=False):
            nodes = level.node.numpy()[items]
            places = _places(pairs, owner * len(level.size) + nodes)
            share = (scores[places] - np.log(level.size.numpy()[nodes])).clip(UNLIKELY)
            first = share if level is self.network.levels[0] else first
            longest, depth = np.where(places >= 0, share, longest), depth + (places >= 0) / len(self.network.levels)
        new = self.new[items]
        found = (np.where(new, TYPICAL, first), np.where(new, TYPICAL, longest), np.where(new, 0, depth))
        return dict(zip(PREFIX, found, strict=True))

    def _mean(self, ranked: np.ndarray) -> np.ndarray:
        """The content that behaviour expects next, by which a new item inherits what is known of old ones."""
        weights = ((ranked >= 0) / (np.arange(ranked.shape[1]) + 3)).astype(np.float32)
        return _unit((weights[:, None] @ _unit(self.content[ranked]))[:, 0])

    def _likeness(self, items: np.ndarray, past: np.ndarray, expected: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Cosines of each candidate's content with that of the history, and with that which is expected."""
        ages, vectors = slice(past.shape[1]), _unit(self.content[items])
        means = {"like_fast": FAST[ages] @ past, "like_all": past.sum(1)} | expected
        queries = _unit(np.stack(list(means.values()), 1))
        each = past @ vectors.swapaxes(1, 2)  # (histories, ages, places)
        return dict(zip(means, (queries @ vectors.swapaxes(1, 2)).swapaxes(0, 1), strict=True)) | {
            "like_last": each[:, 0],
            "like_most": each.max(1, initial=0),
            "like_most_late": (each * SLOW[ages, None]).max(1, initial=0),
            "coherence": (past[:, 0] * queries[:, 1]).sum(1, keepdims=True),
        }


def _places(rising: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """The place of each of `wanted` in `rising`, or -1."""
    if not len(rising):
        return np.full_like(wanted, -1)
    places = np.searchsorted(rising, wanted).clip(max=len(rising) - 1)
    return np.where(rising[places] == wanted, places, -1)


def _unit(vectors: np.ndarray) -> np.ndarray:
    vectors = vectors.astype(np.float32)
    vectors /= np.sqrt(np.einsum("...d,...d->...", vectors, vectors)).clip(1e-12)[..., None]
    return vectors
