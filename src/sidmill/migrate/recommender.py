"""Recommenders of format 1, which had four fixed sources and kept the ranker's weights by position."""

from typing import Any, NamedTuple

import numpy as np
import polars as pl

from sidmill.storage import array_hash, fingerprint

FORMAT_VERSION = 2
FEWEST_INTERACTIONS = 3  # format 1 counted no users, but an item with fewer interactions has too few of them

# Today's names of format 1's features, in its order.
FEATURES = """
    retriever.first_code retriever.prefix retriever.prefix_depth
    cooccurrence.last cooccurrence.recent cooccurrence.all
    cooccurrence.follows_last cooccurrence.follows_recent cooccurrence.history_items
    content.last content.recent content.all content.nearest content.nearest_recent
    content.retriever content.cooccurrence
    popularity.count popularity.recent_count popularity.latest_count
    item.new item.seen history.length popularity.last_item_count content.coherence
    content.highest_recent cooccurrence.highest_recent retriever.highest_prefix
"""

Arrays = dict[str, np.ndarray]


class Stored(NamedTuple):
    manifest: dict[str, Any]
    items: pl.DataFrame
    arrays: dict[str, Arrays]  # by the stem of their file


def current(stored: Stored, format_version: int) -> Stored:
    """In today's format, under the same name. A damaged model stays as it is, and so has no checksum."""
    manifest, items, arrays = stored
    if format_version > 1 or arrays.keys() != {"content", "usage", "retriever", "ranker"}:
        return stored
    if manifest.get("name") != _format_1_name(stored):
        return stored
    counts = arrays["usage"]["uses"]  # -1 for an item that was added after training
    params = dict(manifest["params"])
    bonus = np.log([params.pop("new_item_boost")], dtype=np.float32)
    manifest = manifest | {
        "params": params,
        "sources": ["retriever", "cooccurrence", "content", "popularity"],
        "reading": {},
        "newest": None,
        "split": None,
    }
    today = {
        "vectors": arrays["content"],
        "retriever": arrays["retriever"],
        "cooccurrence": _cooccurrence(arrays["usage"]),
        "popularity": {"counts": np.pad(counts.clip(0), [(0, 0), (0, 1)])},
        "ranker": _by_feature(arrays["ranker"]) | {"new_item_bonus": bonus},
    }
    return Stored(manifest | {"checksum": fingerprint(manifest)}, items.with_columns(new=counts[:, 0] < 0), today)


def _format_1_name(stored: Stored) -> str:
    description = {key: value for key, value in stored.manifest.items() if key not in ("name", "files")}
    parts = [stored.arrays[name] for name in ("usage", "retriever", "ranker")]
    return fingerprint([description, array_hash(*(part[name] for part in parts for name in sorted(part)))])


def _cooccurrence(usage: Arrays) -> Arrays:
    """Without the pairs of an item that has too few users, since they would replay what those users did."""
    supported, sizes = usage["uses"][:, 0] >= FEWEST_INTERACTIONS, usage["links"]
    owner = np.arange(len(sizes), dtype=np.int32).repeat(sizes)
    kept = supported[owner] & supported[usage["linked"]]
    return {
        "sizes": np.bincount(owner[kept], minlength=len(sizes)),
        "neighbours": usage["linked"][kept],
        "strengths": usage["strengths"][kept],
    }


def _by_feature(ranker: Arrays) -> Arrays:
    columns = np.vstack([ranker[name] for name in ("mean", "spread", "prior", "direct", "hidden.weight")]).T
    features = {f"feature.{name}": column.copy() for name, column in zip(FEATURES.split(), columns, strict=True)}
    return features | {name: ranker[name] for name in ("hidden.bias", "out")}
