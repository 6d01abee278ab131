"""A keyword index: BM25 by Tantivy, over every three characters in a row.

Such trigrams need no stemmer or dictionary, and so no language. They find a plural, a typo, a part of a compound and
the start of a word.
"""

import math

import numpy as np
import polars as pl
import tantivy
from tantivy import Occur, Query

QUERY_CHARACTERS = 200  # the rest of a longer query is passed over
BUILD_BYTES = 64_000_000
# Numbers stand apart from letters, so that 18V is 18 V. Chinese and Japanese have no spaces, and words of one or two
# characters. With a space around each, their trigrams are single characters and pairs.
WORD = r"[\p{Han}\p{Hiragana}\p{Katakana}]|\p{N}+|[\p{L}--\p{Han}\p{Hiragana}\p{Katakana}]+"


class KeywordIndex:
    """It is held in memory. A query is only ever text: no character of it is syntax."""

    def __init__(self, texts: pl.Series) -> None:
        schema = tantivy.SchemaBuilder().add_text_field("text", tokenizer_name="trigrams", index_option="freq")
        self._schema = schema.add_unsigned_field("row", indexed=True, fast=True).build()
        index = tantivy.Index(self._schema)
        index.config_reader("manual")
        index.register_tokenizer("trigrams", tantivy.TextAnalyzerBuilder(tantivy.Tokenizer.ngram(3, 3)).build())
        writer = index.writer(BUILD_BYTES, num_threads=1)  # a server goes on answering while it takes up a release
        for part in texts.to_frame("text").with_row_index("row").iter_slices():
            for row, text in zip(part["row"], folded(part["text"]), strict=True):
                document = tantivy.Document()
                document.add_text("text", text)
                document.add_unsigned("row", row)
                writer.add_document(document)
        writer.commit()
        writer.wait_merging_threads()
        index.reload()
        self._searcher = index.searcher()

    def search(self, text: str, count: int, among: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        """The highest `count` scores and their rows, best first. `among` is a mask of the rows that may be found.

        A text of average length that has all of the query scores 1. One that has none of it is not found.
        """
        query = self._query(text)
        if among is None:
            return self._best(query, count)
        # To name the rows that may be found costs time for each. If they are many, look further down the list instead.
        allowed = np.flatnonzero(among)
        depth = 2 * count * len(among) // max(len(allowed), 1)
        while depth < len(allowed):
            scores, rows = self._best(query, depth)
            if len(kept := np.flatnonzero(among[rows])[:count]) == count or len(rows) < depth:
                return scores[kept], rows[kept]
            depth *= 8
        named = Query.const_score_query(Query.term_set_query(self._schema, "row", allowed.tolist()), 0)
        return self._best(query.and_must_match(named), count)

    def _query(self, text: str) -> Query:
        words = folded(pl.Series([text[:QUERY_CHARACTERS]]))[0][: 3 * QUERY_CHARACTERS]
        trigrams = sorted({words[start : start + 3] for start in range(len(words) - 2)})
        if not trigrams:
            return Query.empty_query()
        parts = [Query.term_query(self._schema, "text", each, "freq") for each in trigrams]
        holders = [self._searcher.doc_freq("text", each) for each in trigrams]
        whole = sum(math.log((self._searcher.num_docs + 1) / (each + 0.5)) for each in holders)  # BM25's IDF
        if len(words) == 3:  # one letter is too short for a trigram of the words that it starts
            parts.append(Query.boost_query(Query.regex_query(self._schema, "text", f"{words[:2]}."), whole / 2))
        return Query.boost_query(Query.boolean_query([(Occur.Should, part) for part in parts]), 1 / whole)

    def _best(self, query: Query, count: int) -> tuple[np.ndarray, np.ndarray]:
        hits = self._searcher.search(query, min(count, self._searcher.num_docs), count=False).hits if count else []
        rows = self._searcher.fast_field_values("row", [address for _, address in hits])
        return np.array([score for score, _ in hits], np.float32), np.array(rows, np.int64)


def folded(texts: pl.Series) -> pl.Series:
    """Each text's words, in lower case and without accents, with one space before and after each."""
    plain = pl.lit(texts).str.normalize("NFKD").str.replace_all(r"\p{M}|['’]", "").str.to_lowercase()
    return pl.select(" " + plain.str.extract_all(WORD).list.join(" ") + " ").to_series()
