"""Content made ready for `Query.nearest`: a few items are scanned, and many get an index."""

from collections.abc import Callable

import numpy as np

from sidmill.recommender.histories import CONTEXT, Histories
from sidmill.recommender.items import Items
from sidmill.recommender.query import Corpus, Query
from sidmill.recommender.sources.contract import unit

EXACT_UP_TO = 2**15  # items
TRIALS = 128  # histories, on which an index measures how much it must read


def searchable(content: np.ndarray, ids: np.ndarray, wanted: Callable[[Query], np.ndarray], catalog: Items) -> Corpus:
    """`wanted` gives the vectors that will be sought for a query's histories.

    An index is tried on histories of the `catalog` whose items have nothing in common, the hardest case.
    """
    if len(content) <= EXACT_UP_TO:
        return np.asfortranarray(unit(content))  # quicker for one history
    from sidmill.search.index import Index

    items = np.random.default_rng(0).integers(len(catalog), size=TRIALS * CONTEXT)
    trials = Query(Histories.from_lengths(items, np.full(TRIALS, CONTEXT)), len(catalog), filter_seen=False)
    return Index(content, ids, wanted(trials))
