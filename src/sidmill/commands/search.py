"""A release's items for a query, by its keywords and its vector at once."""

from functools import cached_property

import numpy as np
import polars as pl

from sidmill.release.content import Content, content_from_ids, stored_content
from sidmill.release.release import Release
from sidmill.search.keywords import KeywordIndex
from sidmill.search.scan import top

CANDIDATES = 100  # the items that get a score for their keywords, unless more are asked for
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

    def search(
        self, text: str, vector: np.ndarray | None, count: int, among: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """The rows of the best items in the mask `among`, and every item's similarity to the query's `vector`.

        Scores are added, and not ranks, and that of the keywords is squared. So the few trigrams that a title shares
        by chance count for nearly nothing, even if no title has more. The vectors' score is in standard deviations,
        since encoders spread their vectors differently.
        """
        keyword_scores, rows = self.keywords.search(text, max(count, CANDIDATES), among)
        if vector is None:
            return rows[np.lexsort((rows, -keyword_scores))[:count]], None
        similarities = self.content.similarities(vector)
        scores = similarities * (VECTOR_WEIGHT / (similarities.std() or 1))
        scores[rows] += keyword_scores**2
        rows = top((scores if among is None else np.where(among, scores, -np.inf))[None], count)[1][0]
        return rows[rows >= 0], similarities
