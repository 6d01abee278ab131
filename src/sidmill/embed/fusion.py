"""Several sources of each item, such as its text, image and price, fused to one vector.

Each source becomes a block of the vector. A block is centred and scaled, so that its share of the variance is its share
of the weights, whatever its width and units. An item that lacks a source has the mean there.
"""

import base64
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from sidmill.catalog.hashes import DIGEST, digests
from sidmill.catalog.rules import CURRENT, Rules
from sidmill.catalog.sources import Source
from sidmill.embed.images import embed_images
from sidmill.embed.texts import embed
from sidmill.errors import InputError, quoted
from sidmill.params.data import EncoderParams
from sidmill.tables.matrices import allocate

CATEGORY_WIDTH = 64
QUANTILES = 33
BLOCK_ROWS = 4_096


def fuse(
    sources: Sequence[Source],
    encoder: EncoderParams,
    fitted: Sequence[Mapping[str, Any]] | None,
    cache: Path | None,
    device: str,
    query: bool = False,
    rules: Rules = CURRENT,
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
        block = blocks[source.name] = _block(source, plan, encoder, cache, device, query, rules)
        if source.decimal_mark:
            plan["decimal_mark"] = source.decimal_mark
        if not fitted:
            mean = block.mean(0, dtype=np.float64).astype("<f4")
            spread = sum(np.square(block[rows] - mean, dtype=np.float64).sum() for rows in _parts(len(block)))
            scale = float(np.sqrt(source.weight / total * len(block) / spread)) if spread > 1e-12 * len(block) else 0.0
            plan |= {"dimensions": len(mean), "scale": scale, "mean": base64.b64encode(mean.tobytes()).decode()}
        elif block.shape[1] != plan["dimensions"]:
            raise InputError(f"{quoted(source.name)} has {block.shape[1]} dimensions, but had {plan['dimensions']}.")

    fused, start = allocate(len(sources[0].present), sum(plan["dimensions"] for plan in plans), "f4", cache), 0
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


def _block(
    source: Source,
    plan: dict[str, Any],
    encoder: EncoderParams,
    cache: Path | None,
    device: str,
    query: bool,
    rules: Rules,
) -> np.ndarray:
    """A vector for each item that has this source."""
    source = source if source.present.all() else source.take(np.flatnonzero(source.present))
    if source.kind == "text":
        return embed(source.values, encoder, cache, device, query, rules)
    if source.kind == "image":
        return embed_images(source.values, np.asarray(source.digests), encoder, cache, device)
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


def source_weights(sources: Iterable[Mapping[str, Any]]) -> dict[str, tuple[str, float]]:
    """The kind and weight of each source, by name."""
    return {source["name"]: (source["kind"], source["weight"]) for source in sources}


def with_decimal_marks(plans: Iterable[Mapping[str, Any]], sources: Iterable[Source]) -> list[dict[str, Any]]:
    """`plans`, in which each that has no decimal mark yet takes its source's."""
    marks = {source.name: {"decimal_mark": source.decimal_mark} for source in sources if source.decimal_mark}
    return [marks.get(plan["name"], {}) | dict(plan) for plan in plans]
