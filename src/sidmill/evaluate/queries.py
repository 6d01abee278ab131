"""How well IDs alone serve search queries."""

from collections.abc import Callable
from typing import Any

import numpy as np
import polars as pl

from sidmill.catalog.split import TEST, TRAIN, VALIDATION
from sidmill.evaluate.quality import CANDIDATES, QUERIES, chances

PARTS = {"test": TEST, "validation": VALIDATION, "train": TRAIN}


def query_figures(
    queries: pl.DataFrame, codes: np.ndarray, encode: Callable[[pl.Series], np.ndarray | None]
) -> dict[str, Any]:
    """Two recalls for each part of what `read_queries` gives. Every query counts alike, and a large part is sampled.

    `query_recall` is the share of a query's items among the 100 that share the longest prefix with its own codes, if
    `encode` can give it any. `same_query_recall` starts from the ID of another of the query's items instead.
    """
    found: dict[str, Any] = {"chance": round(min(CANDIDATES / len(codes), 1), 4)}
    for name, role in PARTS.items():
        rows = queries.filter(role=role).with_columns(pl.col("group").rle_id()).filter(pl.col("group") < QUERIES)
        texts = rows.unique("group", maintain_order=True)["query"]
        part = found[name] = {"queries": len(texts)}
        if len(texts) and (asked := encode(texts)) is not None:
            own = rows.with_columns(start=pl.col("group") + len(codes))
            part["query_recall"] = _recall(own, np.concatenate([codes, asked]), len(codes))
        # The items of a query are in random order, so each one's neighbour is a fair sample of the others.
        pairs = rows.with_columns(start=pl.col("item").shift().over("group")).drop_nulls("start")
        if len(pairs):
            part["same_query_recall"] = _recall(pairs, codes, len(codes))
    return found


def _recall(rows: pl.DataFrame, codes: np.ndarray, items: int) -> Any:
    group, found = rows["group"].to_numpy(), chances(codes, rows["start"].to_numpy(), rows["item"].to_numpy(), items)
    return round(float(np.average(found, weights=1 / np.bincount(group)[group])), 4)
