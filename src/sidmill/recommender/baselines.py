"""Recommenders that use no IDs.

Each takes the training interactions, the number of items, the histories, `filter_seen` and a seed for ties. It returns
(histories, places) items, best first, and then -1 if it runs out.
"""

from collections.abc import Callable, Iterator

import numpy as np
from scipy import linalg, sparse

from sidmill.catalog.cooccurrence import cooccurrence
from sidmill.catalog.log import Log
from sidmill.recommender.histories import Histories, spans
from sidmill.recommender.metrics import PLACES
from sidmill.recommender.sources.cooccurrence import top_entries
from sidmill.recommender.sources.popularity import by_popularity

RECENT = 0.1  # the latest share of a log with times, in which popularity is counted
WINDOW = 10
NEIGHBOURS, FOLLOWERS = 100, 500  # kept for each item, by item-kNN and by the transition counts
SHRINK = 50.0  # added to each item's count, so that two rare items seen together once are not a perfect match
DECAY = 0.5  # the weight of an item in a history, relative to the one after it
SMOOTHING = 15_000  # transitions added to each item's, spread evenly over the catalog
RIDGE = 500
MOST_EASE_ITEMS = 6_000  # its memory grows with their square, and its time with their cube
ENTRIES_AT_ONCE = 2**22


def popularity(training: Log, items: int, histories: Histories, filter_seen: bool, seed: int = 0) -> np.ndarray:
    return _by_neighbours(sparse.csr_array((items, items)), most_popular(training, items, seed), histories, filter_seen)


def buy_again(training: Log, items: int, histories: Histories, filter_seen: bool, seed: int = 0) -> np.ndarray:
    """What the user has had most often and latest. It is never filtered, as nothing would be left.

    Recent popularity adds up to one more time, which tells apart the many items that were had equally often.
    """
    recent = _recent_counts(training, items)
    share = sparse.diags_array(recent / max(recent.max(), 1))

    def scores(part: Histories) -> sparse.csr_array:
        had = _weights(part, items, 0.998)
        return had + had.sign() @ share

    return _rank(scores, histories.lengths, most_popular(training, items, seed), histories, filter_seen=False)


def item_knn(training: Log, items: int, histories: Histories, filter_seen: bool, seed: int = 0) -> np.ndarray:
    """Each item's neighbours are its nearest by the shrunk cosine of their co-occurrence."""
    popular, follows = most_popular(training, items, seed), cooccurrence(training, items, WINDOW)
    scale = sparse.diags_array((np.bincount(training.item, minlength=items) + SHRINK) ** -0.5)
    similar = _strongest(scale @ (follows + follows.T) @ scale, popular, histories, NEIGHBOURS)
    return _by_neighbours(similar, popular, histories, filter_seen)


def transitions(training: Log, items: int, histories: Histories, filter_seen: bool, seed: int = 0) -> np.ndarray:
    """The smoothed counts of what follows each item of the history, multiplied together."""
    popular, follows = most_popular(training, items, seed), cooccurrence(training, items, WINDOW)
    similar = _strongest((follows.T * (items / SMOOTHING)).log1p(), popular, histories, FOLLOWERS)
    return _by_neighbours(similar, popular, histories, filter_seen)


def ease(training: Log, items: int, histories: Histories, filter_seen: bool, seed: int = 0) -> np.ndarray:
    """Steck's ridge regression of each item on all the others."""
    had = sparse.csr_array((np.ones(len(training), np.float32), (training.user, training.item))).sign()
    had.resize(had.shape[0], items)
    gram = (had.T @ had).toarray()
    gram[np.diag_indices(items)] += RIDGE
    weights = linalg.inv(gram, overwrite_a=True, check_finite=False)
    weights = np.ascontiguousarray(weights / -weights.diagonal())
    np.fill_diagonal(weights, 0)

    def scores(part: Histories) -> sparse.csr_array:
        held = _weights(part, items, 1).sign().astype(np.float32)
        found = held @ weights
        if filter_seen:
            found[held.nonzero()] = 0
        least = np.partition(found, -min(PLACES, items))[:, -min(PLACES, items), None]
        return sparse.csr_array(np.where(found >= least, found, 0).clip(0))

    return _rank(scores, histories.lengths + items, most_popular(training, items, seed), histories, filter_seen)


BASELINES = {each.__name__: each for each in (popularity, buy_again, item_knn, transitions, ease)}


def affordable(items: int) -> list[str]:
    """The names of the baselines that fit a catalog of this size."""
    return [name for name in BASELINES if name != "ease" or items <= MOST_EASE_ITEMS]


def most_popular(training: Log, items: int, seed: int = 0) -> np.ndarray:
    """All items, by their recent interactions, and then by all of them."""
    counts = np.bincount(training.item, minlength=items)
    return by_popularity(counts + _recent_counts(training, items) * len(training), seed)


def _recent_counts(training: Log, items: int) -> np.ndarray:
    """In a log with no times, every row counts."""
    if (times := training.time) is None or not len(times):
        return np.bincount(training.item, minlength=items)
    return np.bincount(training.item[times >= np.quantile(times, 1 - RECENT)], minlength=items)


def _weights(histories: Histories, items: int, decay: float) -> sparse.csr_array:
    """(histories, items). Each step back in a history counts `decay` times as much."""
    owner, position, held = histories.flat()
    return sparse.csr_array(
        (decay ** (histories.lengths[owner] - 1.0 - position), (owner, held)), (len(histories), items)
    )


def _strongest(similar: sparse.sparray, popular: np.ndarray, histories: Histories, count: int) -> sparse.csr_array:
    """The `count` largest entries of each row that the histories need."""
    needed = np.bincount(histories.latest().flat()[2], minlength=len(popular)).clip(max=1)
    similar, standing, blocks = (sparse.diags_array(needed, dtype="f4") @ similar).tocsr(), np.argsort(popular), []
    for part in _parts(np.diff(similar.indptr)):
        block = similar[part].tocoo()
        kept, _ = top_entries(block, standing, count)
        blocks.append(sparse.csr_array((block.data[kept], (block.row[kept], block.col[kept])), block.shape))
    return sparse.vstack(blocks, format="csr")


def _by_neighbours(
    similar: sparse.csr_array, popular: np.ndarray, histories: Histories, filter_seen: bool
) -> np.ndarray:
    """The items most similar to a history's latest, the newest weighing most."""
    costs = histories.lengths + histories.latest().lengths * np.diff(similar.indptr).max()
    return _rank(
        lambda part: _weights(part.latest(), len(popular), DECAY) @ similar, costs, popular, histories, filter_seen
    )


def _rank(
    score: Callable[[Histories], sparse.csr_array],
    costs: np.ndarray,
    popular: np.ndarray,
    histories: Histories,
    filter_seen: bool,
) -> np.ndarray:
    """The items with the highest of the positive scores. Popularity breaks ties and fills up."""
    ranked, standing = np.full((len(histories), PLACES), -1), np.argsort(popular)
    for part in _parts(costs):
        some = histories[part]
        owner, place = spans(np.minimum(some.lengths + PLACES, len(popular)))
        filler = sparse.csr_array((np.full(len(owner), 1e-30), (owner, popular[place])), (len(some), len(popular)))
        scores = score(some) + filler
        if filter_seen:
            scores = scores - scores.multiply(_weights(some, len(popular), 1).sign())
            scores.eliminate_zeros()
        entries = scores.tocoo()
        kept, place = top_entries(entries, standing, PLACES)
        ranked[part][entries.row[kept], place] = entries.col[kept]
    return ranked


def _parts(costs: np.ndarray) -> Iterator[slice]:
    """Slices of about `ENTRIES_AT_ONCE` in cost."""
    edges = [0, *(np.flatnonzero(np.diff(costs.cumsum() // ENTRIES_AT_ONCE)) + 1).tolist(), len(costs)]
    return map(slice, edges, edges[1:])
