"""Questions to a release, for `sidmill lookup` and `sidmill serve`. Only text needs torch."""

import re
from collections.abc import Mapping, Sequence
from copy import copy
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from sidmill.catalog.item_columns import ItemColumns, allowed_items
from sidmill.catalog.items import Catalog
from sidmill.commands.search import Searcher
from sidmill.errors import InputError, quoted
from sidmill.evaluate.summary import printable
from sidmill.ids import tokens
from sidmill.params.data import DataParams
from sidmill.release.changes import changes, fate, of_item, told
from sidmill.release.encoding import codes_for, embed_for
from sidmill.release.parsing import parse_id
from sidmill.release.release import Release, prefix_levels
from sidmill.search.trie import Trie
from sidmill.tables.matrices import checked
from sidmill.tables.text import clean

MAX_TEXT_CHARACTERS = 100_000
PLAIN = r"[-./0-9A-Za-z]+(?: [-./0-9A-Za-z]+)*"  # text that needs no cleaning


class NotFound(InputError):
    """The question is well put, but the release has no such item."""


class Finder:
    """Each answer is a JSON value that names the release."""

    def __init__(self, release: Release) -> None:
        self.release = release
        self._keys = release.table("ids")["key"]
        self._titles = pl.read_parquet(release.file("items.parquet"), columns=["title"])["title"]
        self._rows: dict[str, int] | None = None
        self.catalog: ItemColumns | None = None
        sources = [each["kind"] for each in release.manifest["sources"]]
        self.embeds = "text" in sources if sources else bool(release.manifest["encoder"])
        self.encoder_missing = False  # a server then searches by keywords, and does not wait for it each time

    def warm(self) -> None:
        """Build the tables that repay their cost over many questions."""
        self._rows = self._all_rows()
        self._titles, self._keys = self._titles.rechunk(), self._keys.rechunk()
        self._trie.rows(())
        self.changes("")
        self._searcher.search("", None, 1)

    def with_catalog(self, catalog: ItemColumns | str | Path) -> "Finder":
        """The same, with a table of the items' columns for `where` to test."""
        made = copy(self)
        if not isinstance(catalog, ItemColumns):
            params = DataParams(key_column=next(iter(self.release.manifest["columns"].get("key", ())), None))
            catalog = ItemColumns.read(catalog, params, self._keys)
        made.catalog = catalog
        return made

    def item(self, key: str) -> dict[str, Any]:
        try:
            row = self._row(key)
            if row is not None:
                return {"release": self.release.name, **self._item(row)}
            past = told(self.changes(key))
        except (UnicodeError, TypeError):  # bytes from a command line that are not text
            past = ""
        advice = past or f"Its keys are like {quoted(self._keys[0])}."
        raise NotFound(f"Release {self.release.name} has no item {quoted(key)}. {advice}")

    def changes(self, key: str) -> list[dict[str, Any]]:
        """What happened to the item since the parent release, and the IDs that it had before that."""
        return of_item(self._changes, key)

    def under(self, text: str, limit: int, offset: int = 0) -> dict[str, Any]:
        """The items whose IDs are, or start with, the tokens in `text`, in order of ID."""
        prefix = parse_id(text, self.release.manifest["codebook_sizes"])
        rows = self._trie.rows(prefix)
        if not len(rows):
            past = fate(self._changes, prefix)
            raise NotFound(f"No ID in release {self.release.name} starts with {''.join(tokens(prefix))}.{past}")
        matches = [self._item(row) for row in rows[offset : offset + limit].tolist()]
        return {"release": self.release.name, "prefix": tokens(prefix), "items": len(rows), "matches": matches}

    def search(
        self, text: str, limit: int, exclude: Any = None, among: Any = None, where: Mapping[str, Any] | None = None
    ) -> dict[str, Any]:
        """The item with the key `text`, and then those that best answer it as a query. The filters apply to both."""
        words, allowed = _cleaned([text]), None
        if exclude is not None or among is not None or where:
            allowed = allowed_items(self._rows or self._all_rows(), self.catalog, exclude, among, where)
        by_meaning = words[0] and self.embeds and not self.encoder_missing
        vector = self._embedded(words, query=True)[0] if by_meaning else None
        best, similarities = self._searcher.search(words[0], vector, limit, allowed)
        keyed = [row for row in [self._row(text.strip())] if row is not None and (allowed is None or allowed[row])]
        matches = [
            self._item(row) | {"similarity": None if similarities is None else round(float(similarities[row]), 4)}
            for row in list(dict.fromkeys([*keyed, *best.tolist()]))[:limit]
        ]
        return {"release": self.release.name, "matches": matches}

    def near(self, text: str, limit: int, *filters: Any) -> dict[str, Any]:
        """`search`, with the codes that an item with this text would have, if the release has a text encoder."""
        _check_filled(words := _cleaned([text]))
        found = self.search(text, limit, *filters)
        if not self.embeds and not found["matches"] and not self._titles.is_not_null().any():
            raise NotFound(
                f"Release {self.release.name} was made from vectors and has no titles, so only its keys can be "
                f"searched, which are like {quoted(self._keys[0])}. Fit it from a table with a column of titles."
            )
        if not self.embeds or not found["matches"]:
            return found
        # A text has no values for any prefix columns, so it is shown under those of the best item.
        prefix = found["matches"][0]["codes"][: prefix_levels(self.release)]
        codes = prefix + self.release.tokenizer.encode(self._embedded(words))[0].tolist()
        return {"release": self.release.name, **_spelled(codes), "matches": found["matches"]}

    def encode(
        self,
        texts: Sequence[str] | None,
        vectors: Sequence[Sequence[float]] | None,
        prefixes: Sequence[Sequence[str]] | None = None,
    ) -> dict[str, Any]:
        """The nearest codes of each text or vector, and the key of the item that has them as its ID, if one does.

        `prefixes` are each one's values in the release's prefix columns.
        """
        release, top, results = self.release, prefix_levels(self.release), []
        matrix = checked(vectors, "vectors") if texts is None else self._embedded(_cleaned(texts))
        if prefixes and (len(prefixes) != len(matrix) or any(len(each) != top for each in prefixes)):
            raise InputError(f"prefixes: give a list of {top} value(s) for each of the {len(matrix)} items.")
        values = tuple(clean(pl.Series(column, dtype=pl.String)) for column in zip(*prefixes or (), strict=True))
        catalog = Catalog(pl.Series(), vectors=matrix, prefixes=values, name="vectors")
        for codes in codes_for(release.tokenizer, release.manifest, catalog, f"release {release.name}").tolist():
            rows = self._trie.rows(codes)
            results.append(_spelled(codes) | {"key": self._keys[int(rows[0])] if len(rows) else None})
        return {"release": self.release.name, "results": results}

    def _embedded(self, cleaned: pl.Series, query: bool = False) -> np.ndarray:
        _check_filled(cleaned)
        vectors = embed_for(self.release, Catalog(cleaned, cleaned), query=query)
        self.encoder_missing = False
        return vectors

    def _row(self, key: str) -> int | None:
        return self._keys.index_of(key) if self._rows is None else self._rows.get(key)

    def _all_rows(self) -> dict[str, int]:
        return {key: row for row, key in enumerate(self._keys)}

    def _item(self, row: int) -> dict[str, Any]:
        return {"key": self._keys[row], **_spelled(self.release.ids[row].tolist()), "title": self._titles[row]}

    @cached_property
    def _trie(self) -> Trie:
        return Trie(self.release.ids)

    @cached_property
    def _changes(self) -> pl.DataFrame:
        return changes(self.release)

    @cached_property
    def _searcher(self) -> Searcher:
        return Searcher(self.release)


def describe(answer: Mapping[str, Any]) -> str:
    """An answer of `item`, `under` or `near` as text: a line for each item, with tabs between its ID, key and title."""
    matches = answer.get("matches", [answer])
    lines = [
        "\t".join(["".join(each["id"]), printable(each["key"]), printable(each["title"] or "")]) for each in matches
    ]
    if "items" in answer and answer["items"] > len(matches):
        lines.append(f"… and {answer['items'] - len(matches):,} more. Raise --limit to see them.")
    if "matches" in answer and "id" in answer:
        lines.insert(0, f"The text's codes are {''.join(answer['id'])}. The nearest items:")
    return "\n".join(line.rstrip("\t") for line in lines)


def _cleaned(texts: Sequence[str]) -> pl.Series:
    if max(map(len, texts)) > MAX_TEXT_CHARACTERS:
        raise InputError(f"A text is over the limit of {MAX_TEXT_CHARACTERS:,} characters. Give its start.")
    if len(texts) == 1 and re.fullmatch(PLAIN, texts[0]):  # as most queries are, which saves them a millisecond
        return pl.Series(texts)
    try:
        return clean(pl.Series(texts, dtype=pl.String))
    except (UnicodeError, TypeError):
        raise InputError("A text is not valid Unicode. Give it as UTF-8.") from None


def _check_filled(cleaned: pl.Series) -> None:
    if (cleaned == "").any():
        raise InputError("A text is empty, or nothing but markup. Give some words.")


def _spelled(codes: list[int]) -> dict[str, Any]:
    return {"id": tokens(codes), "codes": codes}
