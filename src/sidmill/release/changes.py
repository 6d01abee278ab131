"""What happened to each item, and why. The report and `sidmill lookup` both tell it from here."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import polars as pl

from sidmill.errors import quoted
from sidmill.ids import token_text, tokens

if TYPE_CHECKING:
    from sidmill.release.release import Release

REASONS = {  # in the order of `changes`
    "regrouped": "Its value in a prefix column changed, so it moved to that value's branch.",
    "reassigned": "It was given a new ID on request.",
    "edited": "It was edited, and moved to an ID that fits it now.",
    "improved": "It moved to an ID that fits it better.",
    "collided": "It shared an ID, and got its own.",
    "retired": "It was retired when it left the catalog.",
    "kept": "It was edited, and kept its ID.",
    "returned": "It came back to the catalog.",
    "added": "It is new.",
    "retired earlier": "It was retired by an earlier release, when it left the catalog.",
    "reserved earlier": "An earlier release gave it an ID that stays reserved for it.",
}


def changes(release: "Release") -> pl.DataFrame:
    """A row for each item that changed since the parent, and then one for each ID that fell out of use before that.

    The columns are those of the migration, the `old_title` if that is gone, and whether the item was `edited`.
    """
    migration, edits = release.table("migration"), release.table("edits")
    recent = migration.join(edits.with_columns(edited=True), "key", "full", coalesce=True, maintain_order="left_right")
    reason = pl.col("reason").fill_null("kept")
    recent = recent.with_columns(reason, pl.col("edited") & (reason != "retired"))
    old_id = token_text(len(release.manifest["codebook_sizes"]))
    earlier = pl.concat(
        release.table(name).select("key", old_id=old_id, reason=pl.lit(f"{name} earlier"))
        for name in ("retired", "reserved")
    )
    earlier = earlier.join(migration, "old_id", "anti", maintain_order="left")
    table = pl.concat([recent, earlier], how="diagonal").with_columns(pl.col("edited").fill_null(False))
    return table.sort(pl.col("reason").cast(pl.Enum(list(REASONS))), maintain_order=True)


def of_item(table: pl.DataFrame, key: str) -> list[dict[str, Any]]:
    """An item's rows of `changes`, each with a sentence on `why`."""
    return [row | {"why": REASONS[row["reason"]]} for row in table.filter(key=key).drop("key").to_dicts()]


def told(rows: Sequence[dict[str, Any]]) -> str:
    """The rows of `of_item` in sentences."""
    sentences = []
    for row in rows:
        sentences.append(row["why"])
        if row["old_id"]:
            sentences.append(f"Its ID was {row['old_id']}.")
        if row["old_title"]:
            sentences.append(f"Its title was {quoted(row['old_title'])}.")
    return " ".join(sentences)


def fate(table: pl.DataFrame, codes: Sequence[int]) -> str:
    """What `changes` says of the item that once had this ID, after a space, or else ""."""
    rows = table.filter(old_id="".join(tokens(codes))).head(1).to_dicts()
    if not rows:
        return ""
    (row,) = rows
    item = "an item whose row number another took" if row["key"] is None else f"the item {quoted(row['key'])}"
    if row["new_id"]:
        return f" The item {quoted(row['key'])} moved from it to {row['new_id']}. {REASONS[row['reason']]}"
    if row["reason"].startswith("retired"):
        return f" It was retired with {item}."
    return f" An earlier release gave it to {item}, for which it stays reserved."
