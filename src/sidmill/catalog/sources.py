"""Several things known of each item, such as its text, image and price, each read from a column."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import polars as pl

from sidmill.catalog import images
from sidmill.catalog.hashes import DIGEST, strong_hashes, vector_hashes
from sidmill.catalog.image_roots import ImageRoots
from sidmill.catalog.rules import Rules
from sidmill.errors import InputError, quoted
from sidmill.params.data import DecimalMark, SourceParams
from sidmill.tables import text, vectors
from sidmill.tables.amounts import read_amounts
from sidmill.tables.names import like_ids, plain
from sidmill.tables.table import Table

TEXT = "text"  # the source that is all the text columns, joined
NUMBER = r"^-?\p{Sc}?\s*[-−]?\d[\d.,'\s]*(e\d+|[eE][-+]\d+)?\p{Sc}?$"
SPACED_NUMBER = r"^-?\d{1,3}( \d{3}){0,3}([.,]\d+)?$"  # 1 299,5 would pass for a list of numbers


@dataclass(frozen=True)
class Source:
    name: str
    kind: str
    weight: float
    present: np.ndarray  # for each item, whether it has this
    values: Any  # for each item: a series of texts or categories, or an array of numbers, vectors or images
    digests: np.ndarray | None = None  # of the images
    decimal_mark: DecimalMark | None = None  # of numbers, if they were text and it is known

    def described(self, text_columns: str) -> str:
        lacking = "" if self.present.all() else f", {(~self.present).sum():,} without"
        origin = text_columns if self.name == TEXT else quoted(self.name)
        return f"{self.kind} from {origin} (weight {self.weight:g}{lacking})"

    def hashes(self) -> np.ndarray:
        """A uint64 for each item, which is 0 if it lacks this source."""
        if self.digests is not None:
            found = self.digests.view("<u8")[::2]
        elif self.kind == "number":
            found = strong_hashes(pl.Series(self.values).cast(pl.String))
        else:
            found = vector_hashes(self.values) if self.kind == "vector" else strong_hashes(self.values)
        return np.where(self.present, found, np.uint64(0))

    def take(self, rows: np.ndarray) -> "Source":
        marks = None if self.digests is None else self.digests[rows]
        return replace(self, present=self.present[rows], values=self.values[rows], digests=marks)


def text_source(name: str, kind: str, weight: float, texts: pl.Series) -> Source:
    return Source(name, kind, weight, (texts != "").to_numpy(), texts)


def read_source(
    table: Table, name: str, column: str, params: SourceParams, plan: Mapping[str, Any], roots: ImageRoots, rules: Rules
) -> Source:
    """`plan` is what a release stores of this source, if anything. What it has settled is not told again."""
    kind = params.kind or plan.get("kind") or _kind(table, column)
    if kind in ("text", "category"):
        cells = labels(table, column)
        return text_source(name, kind, params.weight, text.without_cut_tag(cells) if rules.cut_tags else cells)
    if kind == "number":
        mark = params.decimal_mark or plan.get("decimal_mark")
        numbers, mark = read_amounts(table, column, name, mark, plan.get("quantiles", ()))
        return Source(name, kind, params.weight, ~np.isnan(numbers), numbers, decimal_mark=mark)
    if kind == "vector":
        if table.sample(column).is_empty():
            return Source(name, kind, params.weight, np.zeros(table.height, bool), np.zeros((table.height, 1), "f4"))
        matrix, present = vectors.read_column(table, column, optional=True)
        return Source(name, kind, params.weight, present, matrix)
    found, marks = _images(table, column, roots), np.zeros(table.height, DIGEST)
    for row in np.flatnonzero(present := found.astype(bool)):
        try:
            marks[row] = images.digest(found[row])
        except InputError as error:
            raise table.error(int(row), str(error)) from None
    return Source(name, kind, params.weight, present, found, marks)


def labels(table: Table, column: str) -> pl.Series:
    """A column as clean text, in which pandas' 7.0 is 7."""
    values = table.column(column)
    cleaned = text.clean(text.unprinted(values))
    return cleaned.str.replace(r"^(-?\d+)\.0$", "${1}")


def _kind(table: Table, column: str) -> str:
    dtype = table.schema[column]
    spaced = dtype == pl.String and text.clean(table.sample(column)).str.contains(SPACED_NUMBER).all()
    if not spaced and vectors.holds_vectors(table, column):
        return "vector"
    if dtype == pl.Binary or (isinstance(dtype, pl.Struct) and "bytes" in dtype.to_schema()):
        return "image"
    cells = text.clean(table.sample(column))
    if cells.str.contains(images.SUFFIX).sum() > len(cells) / 2:
        return "image"
    coded = like_ids([column]) or plain(column).endswith("code") or cells.str.contains(r"^0\d").any()
    if not coded and cells.str.contains(NUMBER).sum() > len(cells) / 2:
        return "category" if dtype.is_nested() else "number"
    prose = cells.n_unique() > len(cells) / 2 and cells.str.contains(r"\w \w+ \w").sum() > len(cells) / 2
    return "text" if prose else "category"


def _images(table: Table, column: str, roots: ImageRoots) -> np.ndarray:
    """Each item's image, or no bytes. Every cell is checked against `roots` before any file is read."""

    def image(row: int, cell: Any) -> images.Image:
        cell = (cell.get("bytes") or cell.get("path")) if isinstance(cell, dict) else cell  # as Hugging Face stores one
        if isinstance(cell, bytes) or not (cell := str(cell or "").strip()):
            return cell or b""
        try:
            return roots.file(cell)
        except InputError as error:
            raise table.error(row, str(error)) from None

    return np.array([image(row, cell) for row, cell in enumerate(table.column(column).to_list())], object)
