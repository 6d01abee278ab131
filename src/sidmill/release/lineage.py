"""How a catalog stands to a parent release: which items stay, come, go and return, and whether it may follow at all."""

import math
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
import polars as pl

from sidmill.errors import InputError
from sidmill.ids.prefixes import NONE, PreviousIds
from sidmill.release.release import Release, codes_of, table_of, tokenizer_of


@dataclass(frozen=True)
class Lineage(PreviousIds):
    parent: Release
    parent_row: np.ndarray  # of each item; NONE unless it survives

    @classmethod
    def of(cls, parent: Release, items: pl.DataFrame, positional: bool) -> "Lineage":
        """`items` are as `item_table` gives them. If `positional`, their keys are only row numbers."""
        retired = table_of(parent, "retired")
        retired_ids = codes_of(retired, len(parent.manifest["codebook_sizes"]))
        parent_row, retired_row = rows_in(items["key"], table_of(parent, "ids")), rows_in(items["key"], retired)
        surviving, returning = parent_row != NONE, np.flatnonzero(retired_row != NONE)
        if positional:  # another vector in a retired row is another item
            returning = returning[~differs(retired[retired_row[returning]], items[returning])]
        old = np.where(surviving[:, None], parent.ids[parent_row], NONE)
        old[returning] = retired_ids[retired_row[returning]]
        edited = surviving & differs(table_of(parent, "items")[np.maximum(parent_row, 0)], items)
        return cls(old, surviving, edited, np.concatenate([parent.ids, retired_ids]), parent, parent_row)

    @property
    def leaving(self) -> np.ndarray:
        """For each of the parent's items, whether it is missing now."""
        return np.bincount(self.parent_row[self.surviving], minlength=len(self.parent)) == 0

    def budget(self, max_churn: float) -> int:
        return math.floor(Fraction(str(max_churn)) * int(self.surviving.sum()))


def differs(before: pl.DataFrame, after: pl.DataFrame) -> np.ndarray:
    """Whether each item's content has changed, by those of its hashes that both tables have."""
    changed = np.zeros(len(after), bool)
    for name in {"content", "text_hash"} & {*before.columns} & {*after.columns}:
        changed |= (before[name] != after[name]).fill_null(False).to_numpy()
    return changed


def rows_in(keys: pl.Series, table: pl.DataFrame) -> np.ndarray:
    """Each key's row in `table`, or NONE."""
    rows = table.select("key").with_row_index("row")
    found = keys.to_frame("key").join(rows, on="key", how="left", maintain_order="left")
    return found["row"].cast(pl.Int64).fill_null(NONE).to_numpy()


def pinned_mask(lineage: Lineage, keys: pl.Series, pinned: tuple[str, ...]) -> np.ndarray:
    wanted = pl.Series(pinned, dtype=pl.String)
    known = pl.concat([keys, *(table_of(lineage.parent, name)["key"].drop_nulls() for name in ("ids", "retired"))])
    if pinned and len(unknown := wanted.filter(~wanted.is_in(known.implode()))):
        raise InputError(
            f'release.pinned: no item has the key "{unknown[0]}". Check it, and put keys such as "007" in quotes.'
        )
    return keys.is_in(wanted.implode()).to_numpy()


def check_same_items(lineage: Lineage, items: pl.DataFrame, vectors: np.ndarray, positional: bool, source: str) -> None:
    """Refuse a catalog whose keys no longer stand for the parent's items."""
    parent, edited = lineage.parent, np.flatnonzero(lineage.edited)
    if not lineage.surviving.any() and lineage.new.all():
        raise InputError(
            f'{source}: none of its keys, such as "{items["key"][0]}", is in release {parent.name}, whose keys are '
            f'like "{parent.keys[0]}". Give the whole catalog, old items too, with the same key column.'
        )
    before = table_of(parent, "items")
    if positional and len(changed := np.flatnonzero(lineage.edited | lineage.new)):
        # A row that took the content of another, which did not keep it, has moved. A mere copy has not.
        kept = np.zeros(len(parent), bool)
        kept[lineage.parent_row[lineage.surviving & ~lineage.edited]] = True
        lost = before["content"].to_numpy()[~kept]
        if len(moved := changed[np.isin(items["content"].to_numpy()[changed], lost)]):
            was = np.flatnonzero(~kept)[np.argmax(lost == items["content"][int(moved[0])])]
            raise InputError(
                f"{source}: the rows were reordered: row {moved[0]} was row {parent.keys[was]} in the parent. "
                "A bare matrix's keys are its row numbers, so keep old rows in place, or give a table with keys."
            )
    sizes = parent.manifest["codebook_sizes"]
    if not parent.manifest["encoder"] and len(edited) > max(lineage.surviving.sum() / 2, 50) and sizes[0] >= 4:
        some = edited[:: -(-len(edited) // 2000)]
        first = tokenizer_of(parent).encode(vectors[some])[:, 0]
        if (same := np.mean(first == before["nearest_a"].to_numpy()[lineage.parent_row[some]])) < 1 / 3:
            raise InputError(
                f"{source}: most vectors differ from those of release {parent.name}, and only {same:.0%} keep their "
                "first code. They come from another encoder, or are in another order. Fit without the previous release."
            )
