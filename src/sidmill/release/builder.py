"""The one way to make a release, whether its IDs come from training, from appending or from another tool."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from sidmill.addresses import redacted_values
from sidmill.ids import code_columns, collision_rate, level_columns, token_text, usage
from sidmill.item_numbers import first_numbers, next_numbers
from sidmill.release import files
from sidmill.release.content import Content
from sidmill.release.files import FORMAT_VERSION, MANIFEST_VERSION, Manifest, Origin
from sidmill.release.ledger import in_use
from sidmill.release.lineage import Lineage, item_prefixes, retitled, retold
from sidmill.release.release import Release, prefix_levels
from sidmill.storage import json_bytes
from sidmill.version import __version__

if TYPE_CHECKING:
    from sidmill.tokenizer.frozen import Tokenizer

log = logging.getLogger("sidmill")

_MIGRATION = dict.fromkeys(["key", "old_id", "new_id", "reason"], pl.String)
_EDITS = dict.fromkeys(["key", "old_title"], pl.String)


@dataclass(frozen=True)
class Assignment:
    """The IDs of a catalog. Each field has a row for every item."""

    items: pl.DataFrame  # as `item_table` gives them
    ids: np.ndarray
    nearest: np.ndarray  # the prefix and the tokenizer's own codes, which items may share
    errors: np.ndarray  # the squared distance from the item's vector to what its ID decodes to
    content: Content | None  # None if the items are added to a release that keeps none


def build(
    tokenizer: "Tokenizer",
    assignment: Assignment,
    origin: Origin,
    lineage: Lineage | None = None,
    migration: pl.DataFrame | None = None,
) -> Release:
    """A release with the metrics that its IDs alone give. `migration` is for IDs that an outside tool had given."""
    ids, keys = assignment.ids, assignment.items["key"]
    table = pl.DataFrame([keys, *code_columns(ids)])
    metrics = usage(ids) | {"raw_collision_rate": collision_rate(assignment.nearest)}
    prefixes = item_prefixes(assignment.items, lineage.parent if lineage else None)[1]
    spare = [level["size"] - len(level["values"]) for level in prefixes]
    if any(spare := [*spare, *(tokenizer.spare or [0] * len(tokenizer.sizes))]):
        metrics["spare_codes"] = spare
    counts = {"added": len(ids), "retired": 0, "edited": 0, "moved": 0}
    edits = pl.DataFrame(schema=_EDITS)
    if lineage:
        migration, edits = _migration(lineage, keys, ids), _edits(lineage, assignment.items)
        counts = {
            "added": int((~lineage.surviving).sum()),
            "retired": int(lineage.leaving.sum()),
            "edited": len(edits) - int(lineage.leaving.sum()),
            "moved": int((ids != lineage.old).any(1)[lineage.surviving].sum()),
        }
        top = prefix_levels(lineage.parent)
        astray = lineage.edited & (ids == lineage.old).all(1) & (assignment.nearest[:, top] != ids[:, top])
        if astray.any():
            log.warning(
                f"{astray.sum():,} edited item(s) keep their IDs, though they would now get another first code, first "
                f"{keys[int(astray.argmax())]!r}. To move them, set release.reassign_edited, or use add --reassign."
            )
        metrics["unchanged"] = 1 - counts["moved"] / max(int(lineage.surviving.sum()), 1)
    elif migration is not None:
        counts["moved"] = len(migration)
        metrics["unchanged"] = 1 - len(migration) / len(ids)
    numbers = next_numbers(_given(lineage), keys) if lineage else first_numbers(keys)
    tables = {
        "ids": table,
        "items": assignment.items.drop("key", "number", strict=False).with_columns(
            *code_columns(assignment.nearest, "nearest_"), error=assignment.errors, number=numbers
        ),
        "retired": _retired(lineage, keys) if lineage else table.clear(),
        "reserved": _reserved(lineage, table, ids)
        if lineage
        else table.with_columns(assignment.items["content"], numbers).clear(),
        "migration": pl.DataFrame(schema=_MIGRATION) if migration is None else migration,
        "edits": edits,
    }
    contents = {f"{name}.parquet": files.parquet_bytes(each) for name, each in tables.items()}
    contents |= {files.INDEX: files.index_bytes(table), files.TOKENIZER: files.write_tokenizer(tokenizer)}
    contents |= {files.CONTENT: assignment.content.to_bytes()} if assignment.content else {}
    hashes, parent = files.file_hashes(contents), lineage.parent.name if lineage else None
    manifest: Manifest = {
        "format_version": MANIFEST_VERSION,
        "name": files.release_name(hashes, parent),
        "parent": parent,
        "predecessors": lineage.predecessors if lineage else [],
        "pinned": list(lineage.pinned if lineage else origin["params"]["release"]["pinned"] or ()),
        "items": len(ids),
        "sidmill_version": __version__,
        "codebook_sizes": [*(level["size"] for level in prefixes), *tokenizer.sizes],
        "dimensions": tokenizer.dimensions,
        **origin,
        "log": origin["log"] or (lineage.parent.manifest["log"] if lineage else {}),
        "behaviour": _behaviour(origin["behaviour"], lineage.parent.manifest["behaviour"] if lineage else None),
        "params": redacted_values(origin["params"]),  # which may be a parent's
        "prefixes": prefixes,
        "files": hashes,
    }
    return amended(Release(manifest, contents), metrics | counts)


def amended(release: Release, metrics: Mapping[str, Any], extras: Mapping[str, bytes] | None = None) -> Release:
    """The same release, with other metrics and perhaps more files. Its name stays."""
    added = {files.METRICS: json_bytes({"format_version": FORMAT_VERSION, **metrics}), **(extras or {})}
    manifest: Manifest = {**release.manifest, "files": release.manifest["files"] | files.file_hashes(added)}
    manifest["checksum"] = files.checksum(manifest)
    return Release(manifest, {**release._files, **added})


def _behaviour(own: dict[str, Any] | None, inherited: dict[str, Any] | None) -> dict[str, Any] | None:
    """IDs that are kept have seen what the parent's had."""
    if not own or not inherited:
        return own or inherited
    times = [each["newest"] for each in (own, inherited) if each["newest"] is not None]
    return {"split": own["split"] if own["split"] == inherited["split"] else "auto", "newest": max(times, default=None)}


def _given(lineage: Lineage) -> pl.DataFrame:
    return pl.concat([in_use(lineage.parent), lineage.parent.table("retired"), lineage.reserved], how="diagonal")


def _retired(lineage: Lineage, keys: pl.Series) -> pl.DataFrame:
    """The IDs of all items that have left. One whose row number a new item took stays, without a key."""
    key, parent = pl.col("key"), lineage.parent
    earlier = parent.table("retired").filter(~key.is_in(keys.filter(lineage.returning).implode()).fill_null(False))
    earlier = earlier.with_columns(pl.when(~key.is_in(keys.filter(lineage.new).implode())).then(key))
    return pl.concat([earlier, in_use(parent).filter(lineage.leaving)], how="diagonal")


def _reserved(lineage: Lineage, table: pl.DataFrame, ids: np.ndarray) -> pl.DataFrame:
    """Those that were reserved and that no item took back, and those that items have just moved from."""
    changed = (ids != lineage.old).any(1)
    kept = lineage.reserved.join(table.filter(changed), level_columns(ids.shape[1]), "anti", maintain_order="left")
    return pl.concat([kept, in_use(lineage.parent)[lineage.parent_row[changed & lineage.surviving]]])


def _edits(lineage: Lineage, items: pl.DataFrame) -> pl.DataFrame:
    """The items that were edited or have left, each with its title in the parent if that title is gone."""
    old = lineage.parent.table("items").with_columns(lineage.parent.table("ids")["key"])
    before = old[np.maximum(lineage.parent_row, 0)]
    edited = before.select("key", old_title=pl.when(pl.Series(retitled(before["title"], items["title"]))).then("title"))
    left = old.filter(lineage.leaving).select("key", old_title="title")
    return pl.concat([edited.filter(lineage.surviving & retold(before, items)), left])


def _migration(lineage: Lineage, keys: pl.Series, ids: np.ndarray) -> pl.DataFrame:
    levels, changed = ids.shape[1], ~lineage.surviving | (ids != lineage.old).any(1)
    causes = {
        "added": lineage.new,
        "returned": lineage.returning,
        "regrouped": lineage.regrouped,
        "reassigned": lineage.reassigned,
        "edited": lineage.edited,
    }
    reasons = np.select(list(causes.values()), list(range(len(causes))), default=len(causes))[changed]
    changes = pl.DataFrame(
        [keys.filter(changed), *code_columns(ids[changed]), *code_columns(lineage.old[changed], "_")]
    ).select(
        "key",
        old_id=pl.when(pl.Series(lineage.surviving[changed])).then(token_text(levels, "_")),
        new_id=token_text(levels),
        reason=pl.Series([*causes, "improved"]).gather(reasons),
    )
    left = lineage.parent.table("ids").filter(lineage.leaving)
    left = left.select("key", old_id=token_text(levels), new_id=pl.lit(None, pl.String), reason=pl.lit("retired"))
    return pl.concat([changes, left])
