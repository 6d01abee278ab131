"""Texts that have the words of a query, whatever their case, accents and punctuation.

The report searches by the same rules, in `evaluate/report/search.js`.
"""

import re

import polars as pl


def folded(texts: pl.Series) -> pl.Series:
    """In lower case and without accents, with one space for each run of anything but letters and digits."""
    plain = texts.str.normalize("NFKD").str.replace_all(r"\p{M}", "").str.to_lowercase()
    gaps = r"[^\p{L}\p{N}]{2,}|[^\p{L}\p{N} ]"  # leaving single spaces unmatched is much quicker
    return plain.str.replace_all(gaps, " ").str.strip_chars()


def word_matches(texts: pl.Series, query: str, limit: int) -> list[int]:
    """The rows of the `folded` texts that have every word and "quoted phrase" of `query`.

    First come those that have the whole query as whole words, then those that have it earlier, then shorter ones.
    """
    typed = re.findall(r'"[^"]+"|[^\s"]+', re.sub("[“”„]", '"', query))
    terms = [term for term in folded(pl.Series(typed, dtype=pl.String)) if term]
    if not terms:
        return []
    found, text = texts.to_frame("text").with_row_index("row"), pl.col("text")
    for term in terms:
        found = found.filter(text.str.contains(_pattern(term)))
    phrase = rf"(?:^|\s){_spaced(' '.join(terms))}"
    order = [~text.str.contains(rf"{phrase}(?:\s|$)"), text.str.find(phrase), text.str.len_bytes(), "row"]
    return found.sort(order, nulls_last=True)["row"].head(limit).to_list()


def _pattern(term: str) -> str:
    """A number must stand alone, so that 1 does not find 1995. Any other term may lie inside a word."""
    if re.fullmatch("[0-9]+", term):
        return f"(?:^|[^0-9]){term}(?:[^0-9]|$)"
    return rf"{term}|(?:^|\s){_spaced(term)}"


def _spaced(term: str) -> str:
    """`term` with or without a space between any two characters, so that spiderman is spider man. 12 is not 1 2."""
    joined = re.sub("(?<![0-9]) | (?![0-9])", "", term)
    return re.sub("(?<=[^0-9 ])(?=.)|(?<=.)(?=[^0-9 ])", " ?", joined)
