"""Several things known of each item, such as its text, image and price, read from columns and fused to one vector.

Each source becomes a block of the vector. A block is centred and scaled, so that its share of the variance is its share
of the weights, whatever its width and units. An item that lacks a source has the mean there.
"""

import base64
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from sidmill.catalog import columns, images, text, vectors
from sidmill.catalog.cache import DIGEST, digests
from sidmill.catalog.columns import quoted
from sidmill.catalog.embed import embed
from sidmill.catalog.hashes import strong_hashes, vector_hashes
from sidmill.catalog.source import is_remote
from sidmill.catalog.tables import Table, first
from sidmill.errors import InputError
from sidmill.params.data import EncoderParams, SourceParams

TEXT = "text"  # the source that is all the text columns, joined
CATEGORY_WIDTH = 64
QUANTILES = 33
BLOCK_ROWS = 4_096


@dataclass(frozen=True)
class Source:
    name: str
    kind: str
    weight: float
    present: np.ndarray  # for each item, whether it has this
    values: Any  # for each item: a series of texts or categories, or an array of numbers, vectors or images
    digests: np.ndarray | None = None  # of the images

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


def of_texts(name: str, kind: str, weight: float, texts: pl.Series) -> Source:
    return Source(name, kind, weight, (texts != "").to_numpy(), texts)


def read_source(table: Table, name: str, column: str, params: SourceParams) -> Source:
    kind = params.kind or _kind(table, column)
    if kind in ("text", "category"):
        return of_texts(name, kind, params.weight, labels(table, column))
    if kind == "number":
        numbers = _numbers(table, column)
        return Source(name, kind, params.weight, ~np.isnan(numbers), numbers)
    if kind == "vector":
        if table.sample(column).is_empty():
            return Source(name, kind, params.weight, np.zeros(table.height, bool), np.zeros((table.height, 1), "f4"))
        matrix, present = vectors.read_column(table, column, optional=True)
        return Source(name, kind, params.weight, present, matrix)
    found, marks = _images(table, column), np.zeros(table.height, DIGEST)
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
    if vectors.holds_vectors(table, column):
        return "vector"
    if dtype == pl.Binary or (isinstance(dtype, pl.Struct) and "bytes" in dtype.to_schema()):
        return "image"
    cells = text.clean(table.sample(column))
    if cells.str.contains(images.SUFFIX).sum() > len(cells) / 2:
        return "image"
    coded = columns.like_ids([column]) or columns.plain(column).endswith("code") or cells.str.contains(r"^0\d").any()
    if not coded and cells.str.contains(r"^\p{Sc}?\s*-?\d[\d.,\s]*(e[-+]?\d+)?\p{Sc}?$").sum() > len(cells) / 2:
        return "category" if dtype.is_nested() else "number"
    prose = cells.n_unique() > len(cells) / 2 and cells.str.contains(r"\w \w+ \w").sum() > len(cells) / 2
    return "text" if prose else "category"


def _numbers(table: Table, column: str) -> np.ndarray:
    """Prices such as $1,299.00 and 12,50 € too."""
    cells = text.clean(table.column(column))
    bare = cells.str.replace_all(r"[\p{Sc}\s]", "").str.replace(r"(?i)^(nan|none|null|n/?a)$", "")
    points = bare.str.contains(r"\.(\d{1,2}|\d{4,})$|,\d{3}[.,]").any()
    commas = bare.str.contains(r",(\d{1,2}|\d{4,})$|\.\d{3}[.,]").any()
    if points == commas and (row := first(bare.str.contains(",", literal=True))) is not None:
        raise table.error(row, f"{quoted(cells[row])} in column {quoted(column)} reads two ways. Write it like 1234.5.")
    bare = bare.str.replace_many([".", ","], ["", "."]) if commas else bare.str.replace_all(",", "", literal=True)
    numbers = bare.cast(pl.Float64, strict=False)
    if (row := first(~numbers.is_finite().fill_null(False) & (bare != ""))) is not None:
        advice = f"Empty the cell, or set data.sources.{column}.kind to category."
        raise table.error(row, f"{quoted(cells[row])} in column {quoted(column)} is not a number. {advice}")
    return numbers.to_numpy()


def _images(table: Table, column: str) -> np.ndarray:
    """Each item's image, or "". A relative path starts from the catalog's folder."""
    here = str(table.path)
    folder = here.rpartition("/")[0] if is_remote(here) else Path(here).expanduser().parent

    def image(cell: Any) -> images.Image:
        cell = (cell.get("bytes") or cell.get("path")) if isinstance(cell, dict) else cell  # as Hugging Face stores one
        if isinstance(cell, bytes) or not (cell := str(cell or "").strip()) or is_remote(cell):
            return cell
        return str(folder / Path(cell).expanduser()) if isinstance(folder, Path) else f"{folder}/{cell}"

    return np.array(list(map(image, table.column(column).to_list())), object)


def weights_of(sources: Iterable[Mapping[str, Any]]) -> dict[str, tuple[str, float]]:
    """The kind and weight of each source, by name."""
    return {source["name"]: (source["kind"], source["weight"]) for source in sources}


def fuse(
    sources: Sequence[Source],
    encoder: EncoderParams,
    fitted: Sequence[Mapping[str, Any]] | None,
    cache: Path | None,
    device: str,
) -> tuple[np.ndarray, list[dict[str, Any]]]:
    """The items' vectors, and how each block was made, as a manifest holds it. If `fitted`, they are made that way."""
    given, total = {source.name: source for source in sources}, sum(source.weight for source in sources)
    plans: list[dict[str, Any]] = [{"name": each.name, "kind": each.kind, "weight": each.weight} for each in sources]
    plans = list(map(dict, fitted)) if fitted else plans
    blocks = {}
    for plan in plans:
        source = given.get(plan["name"])
        if source is None or not source.present.any():
            if not fitted:
                raise InputError(f"data.sources: no item has a value for {quoted(plan['name'])}. Leave it out.")
            continue
        block = blocks[source.name] = _block(source, plan, encoder, cache, device)
        if not fitted:
            mean = block.mean(0, dtype=np.float64).astype("<f4")
            spread = sum(np.square(block[rows] - mean, dtype=np.float64).sum() for rows in _parts(len(block)))
            scale = float(np.sqrt(source.weight / total * len(block) / spread)) if spread > 1e-12 * len(block) else 0.0
            plan |= {"dimensions": len(mean), "scale": scale, "mean": base64.b64encode(mean.tobytes()).decode()}
        elif block.shape[1] != plan["dimensions"]:
            raise InputError(f"{quoted(source.name)} has {block.shape[1]} dimensions, but had {plan['dimensions']}.")

    fused, start = vectors.allocate(len(sources[0].present), sum(plan["dimensions"] for plan in plans), "f4", cache), 0
    fused[:] = 0
    for plan in plans:
        place, start = slice(start, start + plan["dimensions"]), start + plan["dimensions"]
        if plan["name"] in blocks:
            block, rows = blocks[plan["name"]], np.flatnonzero(given[plan["name"]].present)
            mean = np.frombuffer(base64.b64decode(plan["mean"]), "<f4")
            for part in _parts(len(rows)):
                fused[rows[part], place] = (block[part] - mean) * np.float32(plan["scale"])
    return fused, plans


def _parts(rows: int) -> list[slice]:
    return [slice(start, start + BLOCK_ROWS) for start in range(0, rows, BLOCK_ROWS)]


def _block(source: Source, plan: dict[str, Any], encoder: EncoderParams, cache: Path | None, device: str) -> np.ndarray:
    """A vector for each item that has this source."""
    source = source if source.present.all() else source.take(np.flatnonzero(source.present))
    if source.kind == "text":
        return embed(source.values, encoder, cache, device)
    if source.kind == "image":
        return images.embed_images(source.values, np.asarray(source.digests), encoder, cache, device)
    if source.kind == "number":
        # A place on a half circle, by rank, so that neither the unit nor an outlier matters.
        knots = np.array(
            plan.setdefault("quantiles", np.quantile(source.values, np.linspace(0, 1, QUANTILES)).tolist())
        )
        values, firsts, counts = np.unique(knots, return_index=True, return_counts=True)
        angles = np.pi * np.interp(source.values, values, (firsts + (counts - 1) / 2) / (len(knots) - 1))
        return np.stack([np.cos(angles), np.sin(angles)], 1).astype(np.float32)
    if source.kind == "category":
        # A random direction from the hash of each value, so that a new value needs no training. A list is their sum.
        distinct, rows = np.unique(source.values.str.to_lowercase().to_numpy(), return_inverse=True)
        parts = pl.Series(distinct, dtype=pl.String).str.replace_all(r"\s*[|,]\s*", "|").str.split("|")
        bits = np.unpackbits(digests(parts.explode(empty_as_null=False)).view(np.uint8).reshape(-1, DIGEST.itemsize), 1)
        counts = parts.list.len().to_numpy().astype(np.int64)
        sums = np.add.reduceat(bits[:, :CATEGORY_WIDTH] * np.float32(2) - 1, np.cumsum(counts) - counts)
        return (sums / np.sqrt(counts, dtype=np.float32)[:, None])[rows]
    return source.values
