"""Questions to a release, for `sidmill lookup` and `sidmill serve`. Only text needs torch."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl

from sidmill.catalog.columns import quoted
from sidmill.catalog.items import Catalog
from sidmill.catalog.text import clean
from sidmill.catalog.vectors import checked
from sidmill.errors import InputError
from sidmill.evaluate.summary import printable
from sidmill.ids.prefixes import tokens
from sidmill.ids.tree import Tree
from sidmill.release.content import content_from_ids, stored_content
from sidmill.release.parsing import parse_id
from sidmill.release.release import Release, codes_for, embed_for, file_of, prefix_levels, table_of, tokenizer_of

MAX_TEXT_CHARACTERS = 100_000


class NotFound(InputError):
    """The question is well put, but the release has no such item."""


class Finder:
    """Each answer is a JSON value that names the release."""

    def __init__(self, release: Release) -> None:
        self.release = release
        self._keys = table_of(release, "ids")["key"]
        self._titles = pl.read_parquet(file_of(release, "items.parquet"), columns=["title"])["title"]
        self._rows: dict[str, int] | None = None

    def warm(self) -> None:
        """Build the tables that repay their cost over many questions."""
        self._rows = {key: row for row, key in enumerate(self._keys)}
        self._titles, self._keys = self._titles.rechunk(), self._keys.rechunk()
        self._tree.rows(())

    def item(self, key: str) -> dict[str, Any]:
        try:
            row = self._keys.index_of(key) if self._rows is None else self._rows.get(key)
            if row is not None:
                return {"release": self.release.name, **self._item(row)}
            retired = self._retired.index_of(key) is not None
        except (UnicodeError, TypeError):  # bytes from a command line that are not text
            retired = False
        advice = (
            "It was retired when it left the catalog." if retired else f"Its keys are like {quoted(self._keys[0])}."
        )
        raise NotFound(f"Release {self.release.name} has no item {quoted(key)}. {advice}")

    def under(self, text: str, limit: int, offset: int = 0) -> dict[str, Any]:
        """The items whose IDs are, or start with, the tokens in `text`, in order of ID."""
        prefix = parse_id(text, self.release.manifest["codebook_sizes"])
        rows = self._tree.rows(prefix)
        if not len(rows):
            raise NotFound(f"No ID in release {self.release.name} starts with {''.join(tokens(prefix))}.")
        matches = [self._item(row) for row in rows[offset : offset + limit].tolist()]
        return {"release": self.release.name, "prefix": tokens(prefix), "items": len(rows), "matches": matches}

    def near(self, text: str, limit: int) -> dict[str, Any]:
        """The codes of `text`, and the items whose content is most like its own."""
        vector, tokenizer = self._embedded([text]), tokenizer_of(self.release)
        similarity = (stored_content(self.release) or content_from_ids(self.release)).products(vector[0])
        matches = [
            self._item(int(row)) | {"similarity": round(float(similarity[row]), 4)}  # text vectors have unit length
            for row in np.argsort(-similarity, kind="stable")[:limit]
        ]
        # A text has no values for any prefix columns, so it is shown under those of the nearest item.
        prefix = self.release.ids[similarity.argmax(), : prefix_levels(self.release)].tolist()
        return {
            "release": self.release.name,
            **_spelled(prefix + tokenizer.encode(vector)[0].tolist()),
            "matches": matches,
        }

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
        matrix = checked(vectors, "vectors") if texts is None else self._embedded(texts)
        if prefixes and (len(prefixes) != len(matrix) or any(len(each) != top for each in prefixes)):
            raise InputError(f"prefixes: give a list of {top} value(s) for each of the {len(matrix)} items.")
        values = tuple(clean(pl.Series(column, dtype=pl.String)) for column in zip(*prefixes or (), strict=True))
        catalog = Catalog(pl.Series(), vectors=matrix, prefixes=values, name="vectors")
        for codes in codes_for(tokenizer_of(release), release.manifest, catalog, f"release {release.name}").tolist():
            rows = self._tree.rows(codes)
            results.append(_spelled(codes) | {"key": self._keys[int(rows[0])] if len(rows) else None})
        return {"release": self.release.name, "results": results}

    def _embedded(self, texts: Sequence[str]) -> np.ndarray:
        if max(map(len, texts)) > MAX_TEXT_CHARACTERS:
            raise InputError(f"A text is over the limit of {MAX_TEXT_CHARACTERS:,} characters. Give its start.")
        try:
            cleaned = clean(pl.Series(texts, dtype=pl.String))
        except (UnicodeError, TypeError):
            raise InputError("A text is not valid Unicode. Give it as UTF-8.") from None
        if (cleaned == "").any():
            raise InputError("A text is empty, or nothing but markup. Give some words.")
        return embed_for(self.release, Catalog(cleaned, cleaned))

    def _item(self, row: int) -> dict[str, Any]:
        return {"key": self._keys[row], **_spelled(self.release.ids[row].tolist()), "title": self._titles[row]}

    @cached_property
    def _tree(self) -> Tree:
        return Tree(self.release.ids)

    @cached_property
    def _retired(self) -> pl.Series:
        return table_of(self.release, "retired")["key"]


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


def _spelled(codes: list[int]) -> dict[str, Any]:
    return {"id": tokens(codes), "codes": codes}
