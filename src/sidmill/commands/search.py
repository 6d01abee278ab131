"""A release's items for a query, by its keywords and its vector at once."""

from functools import cached_property

import numpy as np
import polars as pl

from sidmill.release.content import Content, content_from_ids, stored_content
from sidmill.release.release import Release
from sidmill.search.keywords import KeywordIndex

CANDIDATES = 100  # from each of the two, unless more are asked for
VECTOR_WEIGHT = 0.075  # for each standard deviation of similarity. A title with all the keywords gets 1


class Searcher:
    """The keywords are those of each item's title and key."""

    def __init__(self, release: Release) -> None:
        self.release = release
        titles = pl.read_parquet(release.file("items.parquet"), columns=["title"])["title"]
        self.keywords = KeywordIndex(titles.fill_null("") + " " + release.table("ids")["key"])

    @cached_property
    def content(self) -> Content:
        return stored_content(self.release) or content_from_ids(self.release)

    def search(self, text: str, vector: np.ndarray | None, count: int, among: np.ndarray | None = None) -> np.ndarray:
        """The rows of the best items in the mask `among`, by the keywords alone if the query has no `vector`.

        Scores are added, and not ranks, and that of the keywords is squared. So the few trigrams that a title shares
        by chance count for nearly nothing, even if no title has more. The vectors' score is in standard deviations,
        since encoders spread their vectors differently.
        """
        scores, rows = self.keywords.search(text, max(count, CANDIDATES), among)
        if vector is not None:
            candidates = np.zeros(len(self.release), bool)
            candidates[rows] = candidates[self.content.search(vector, max(count, CANDIDATES), among)[1]] = True
            rows = np.flatnonzero(candidates)
            scores = VECTOR_WEIGHT * self.content.similarities(vector, rows) / self.content.deviation(vector)
            keyword_scores, worded = self.keywords.search(text, len(rows), candidates)
            scores[np.searchsorted(rows, worded)] += keyword_scores**2
        return rows[np.lexsort((rows, -scores))[:count]]
