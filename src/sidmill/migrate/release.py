"""Releases of format 1, and the prepared data and tokenizers that were stored with them.

Nothing is rewritten: a release keeps its name and its bytes, and these functions fill in what it lacks as it is read.
"""

from collections.abc import Mapping
from typing import Any

import polars as pl
from safetensors import deserialize

from sidmill.item_numbers import NUMBER, first_numbers
from sidmill.migrate.params import current

Stored = Mapping[str, Any]


def prepared(stored: Stored) -> dict[str, Any]:
    """`prepared.json`. The first ones were read by the first rules, and say nothing of sources or columns."""
    return {"input_version": 1, "sources": [], "columns": {}, **stored}


def tokenizer(stored: Stored) -> dict[str, Any]:
    """What says how items become vectors: a tokenizer's `model.json`, or those parts of a manifest."""
    params = current(stored.get("params", {}))
    params["data"] = {"image_roots": [], **params.get("data", {})}
    return {"prefixes": [], **prepared(stored), "params": params}


def manifest(stored: Stored) -> dict[str, Any]:
    """With each of today's keys. `format_version` and `checksum` stay those of the file."""
    today = {"predecessors": [], **tokenizer(stored)}
    if "pinned" not in today:
        today["pinned"] = list(today["params"].get("release", {}).get("pinned") or ())
    today = {"log": _log_reading(today), **today}
    return today if "behaviour" in today else today | _split(today)


def _split(stored: Stored) -> dict[str, Any]:
    """The first releases recorded their default, "leave-one-out". Their IDs follow it, but nothing inherits it."""
    params = stored["params"]
    prepare = params.get("prepare", {})
    split, blended = prepare.get("split"), stored["log"] and prepare.get("collaborative_weight")
    return {
        "behaviour": {"split": split, "newest": None} if blended else None,
        "params": params | ({"prepare": prepare | {"split": "auto"}} if split == "leave-one-out" else {}),
    }


def _log_reading(stored: Stored) -> dict[str, Any]:
    """The first releases tell how their log was read by their params alone."""
    data = stored["params"]["data"]
    if not (data.get("interactions") or "interactions" in stored.get("inputs", ())):
        return {}
    named = (data.get(f"{role}_column") for role in ("user", "item", "history", "time", "weight"))
    key = data.get("key_column") or next(iter(stored["columns"].get("key", ())), None)
    return {"columns": sorted(filter(None, named)), "params": data | {"key_column": key}}


def agrees_without_checksum(stored: Stored, weights: bytes, index: bytes | None) -> bool:
    """The first manifests have no checksum, so they are checked against their tokenizer and index."""
    shapes = {name: tensor["shape"] for name, tensor in deserialize(weights)}
    sizes = [shapes[f"codebooks.{level}"][0] for level in range(sum("codebooks." in name for name in shapes))]
    return (
        (stored["codebook_sizes"], [stored["dimensions"]]) == (sizes, shapes["centre"])
        and "model" in stored.get("params", ())
        and (index is None or stored["items"] == index.count(b"\n") - 2)
    )


def table(name: str, files: Mapping[str, bytes]) -> pl.DataFrame:
    """One of a release's tables, with each of today's columns."""
    if name == "reserved" and "reserved.parquet" not in files:
        return _vacated(files)
    if name == "edits" and "edits.parquet" not in files:
        return pl.DataFrame(schema={"key": pl.String, "old_title": pl.String})
    found = pl.read_parquet(files[f"{name}.parquet"])
    if name == "items" and "text_hash" not in found.columns:
        found = found.with_columns(text_hash=pl.lit(None, pl.UInt64))
    if name == "items" and NUMBER not in found.columns:  # these are the numbers that it was exported with
        found = found.with_columns(first_numbers(table("ids", files)["key"]))
    return found


def _vacated(files: Mapping[str, bytes]) -> pl.DataFrame:
    """A release with no table of reserved IDs knows only of those that its own moves left."""
    ids = table("ids", files)
    moves = table("migration", files).filter(pl.col("reason") != "collided").drop_nulls(["old_id", "new_id"])
    codes = (pl.col("old_id").str.extract(rf"<{name}_(\d+)>").cast(pl.Int32).alias(name) for name in ids.columns[1:])
    owners = ids.select("key").hstack(table("items", files).select("content", NUMBER))
    return moves.select("key", *codes).join(owners, "key", maintain_order="left")


def input_hashes(stored: Mapping[str, str], now: Mapping[str, str]) -> dict[str, str]:
    """The first releases have no hash of "texts" or "times". Those are taken to be as they are `now`."""
    lacking = () if "texts" in stored else ("texts", "times")
    return {name: now[name] for name in lacking if name in now} | dict(stored)


def unhashed_changes(stored: Stored, now: Mapping[str, str]) -> set[str]:
    """Of the inputs that a manifest has no hash of, those that matter and may have changed."""
    unhashed = "texts" not in stored["inputs"] and stored["params"]["prepare"]["split"] == "time"
    return {"times"} & now.keys() if unhashed else set()


def comparable(params: Stored) -> dict[str, Any]:
    """Recorded params, in which a default that has changed equals the one that replaced it."""
    train, release = params["train"], params["release"]
    return {
        **params,
        "train": {**train, "batch_size": train["batch_size"] or 1024},
        "release": {**release, "pinned": release["pinned"] or None},
    }
