"""How a catalog stands to a parent release: which items stay, come, go and return, and whether it may follow at all."""

import logging
import math
from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

import numpy as np
import polars as pl

from sidmill.errors import InputError
from sidmill.ids import LETTERS, NONE, PreviousIds, prefix_codes
from sidmill.migrate.titles import with_ends
from sidmill.params.schema import ReleaseParams
from sidmill.release.keys import resembling
from sidmill.release.ledger import reserved_after
from sidmill.release.release import Release, code_matrix, prefix_levels

log = logging.getLogger("sidmill")

PREFIX = "prefix:"  # in a table of items, what the name of each prefix column starts with
HASHES = frozenset({"content", "text_hash"})


@dataclass(frozen=True)
class Lineage(PreviousIds):
    parent: Release
    parent_row: np.ndarray  # of each item; NONE unless it survives
    reserved: pl.DataFrame  # as a release's table "reserved" has them
    predecessors: list[str]
    pinned: tuple[str, ...]  # keys

    @classmethod
    def match(cls, parent: Release, items: pl.DataFrame, positional: bool, others: Iterable[Release] = ()) -> "Lineage":
        """`items` are as `item_table` gives them. If `positional`, their keys are only row numbers.

        The IDs of `others` are reserved too.
        """
        retired, levels = parent.table("retired"), len(parent.manifest["codebook_sizes"])
        retired_ids = code_matrix(retired, levels)
        parent_row, retired_row = rows_in(items["key"], parent.table("ids")), rows_in(items["key"], retired)
        surviving, returning = parent_row != NONE, np.flatnonzero(retired_row != NONE)
        if positional:  # another vector in a retired row is another item
            returning = returning[~differs(retired[retired_row[returning]], items[returning])]
        old = np.where(surviving[:, None], parent.ids[parent_row], NONE)
        old[returning] = retired_ids[retired_row[returning]]
        prefixes = item_prefixes(items, parent)[0]
        regrouped = (old[:, : prefixes.shape[1]] != prefixes).any(1)
        old[regrouped & ~surviving] = NONE  # one that comes back under another prefix is new there
        edited = surviving & differs(parent.table("items")[np.maximum(parent_row, 0)], items)
        reserved, predecessors = reserved_after(parent, others)
        reserved_ids, owners = code_matrix(reserved, levels), rows_in(reserved["key"], items)
        if positional:
            owners = np.where(differs(reserved, items[np.maximum(owners, 0)]), NONE, owners)
        return cls(
            old,
            surviving,
            edited,
            regrouped=surviving & regrouped,
            reassigned=np.zeros(len(items), bool),
            taken=np.concatenate([parent.ids, retired_ids, reserved_ids]),
            former=reserved_ids[owners != NONE],
            former_rows=owners[owners != NONE],
            parent=parent,
            parent_row=parent_row,
            reserved=reserved,
            predecessors=predecessors,
            pinned=tuple(parent.manifest["pinned"]),
        )

    def moving(
        self, keys: pl.Series, nearest: np.ndarray, params: ReleaseParams, named: Sequence[str] = ()
    ) -> "Lineage":
        """With the items that the user wants to move: those `named`, and perhaps those rewritten as something else."""
        check_pinned(params.pinned, keys, self)
        pinned, top = pinned_mask(self, keys, params.pinned), prefix_levels(self.parent)
        wanted = self.surviving & keys.is_in(pl.Series(named, dtype=pl.String).implode()).to_numpy()
        if (stuck := pinned & (wanted | self.regrouped)).any():
            row = int(stuck.argmax())
            why = "it is to be reassigned" if wanted[row] else "its prefix has changed"
            raise InputError(
                f'release.pinned: item "{keys[row]}" may not move, but {why}. Unpin it, or leave it as it was.'
            )
        rewritten = self.edited & (nearest[:, top] != self.old[:, top]) & ~pinned
        pins = self.pinned if params.pinned is None else params.pinned
        if freed := sorted({*self.pinned} - {*pins}):
            log.info(f'release.pinned: {len(freed):,} item(s) are no longer pinned, first "{freed[0]}".')
        return replace(self, reassigned=wanted | (rewritten & params.reassign_edited), pinned=pins)

    @property
    def leaving(self) -> np.ndarray:
        """For each of the parent's items, whether it is missing now."""
        return np.bincount(self.parent_row[self.surviving], minlength=len(self.parent)) == 0

    def budget(self, max_churn: float) -> int:
        return math.floor(Fraction(str(max_churn)) * int(self.surviving.sum()))


def item_prefixes(items: pl.DataFrame, parent: Release | None) -> tuple[np.ndarray, list[dict[str, Any]]]:
    """The codes of the items' prefixes, with a column for each prefix column, and the manifest's `prefixes`."""
    values = [column.alias(column.name.removeprefix(PREFIX)) for column in items if column.name.startswith(PREFIX)]
    codes, columns = prefix_codes(values, parent.manifest["prefixes"] if parent else [])
    return np.column_stack([np.empty((len(items), 0), np.int64), *codes]), columns


def retold(before: pl.DataFrame, after: pl.DataFrame) -> np.ndarray:
    """Whether each item was edited in any way: in its content, its title or a prefix column."""
    prefixes = {name for name in after.columns if name.startswith(PREFIX)}
    return differs(before, after, HASHES | prefixes) | retitled(before["title"], after["title"])


def retitled(before: pl.Series, after: pl.Series) -> np.ndarray:
    """Whether each title has changed, in more than an end that one of the two was stored without."""
    old, new = pl.lit(before), pl.lit(after)
    return pl.select((with_ends(old, new) != with_ends(new, old)).fill_null(False)).to_series().to_numpy()


def differs(before: pl.DataFrame, after: pl.DataFrame, names: Set[str] = HASHES) -> np.ndarray:
    """Whether each item's content has changed, by those of its hashes that both tables have."""
    changed = np.zeros(len(after), bool)
    for name in names & {*before.columns} & {*after.columns}:
        changed |= (before[name] != after[name]).fill_null(False).to_numpy()
    return changed


def rows_in(keys: pl.Series, table: pl.DataFrame) -> np.ndarray:
    """Each key's row in `table`, or NONE."""
    rows = table.select("key").with_row_index("row")
    found = keys.to_frame("key").join(rows, on="key", how="left", maintain_order="left")
    return found["row"].cast(pl.Int64).fill_null(NONE).to_numpy()


def pinned_mask(lineage: Lineage, keys: pl.Series, pinned: tuple[str, ...] | None) -> np.ndarray:
    """Which items are `pinned` or, if that is None, pinned in the parent."""
    return keys.is_in(pl.Series(lineage.pinned if pinned is None else pinned, dtype=pl.String).implode()).to_numpy()


def check_pinned(pinned: tuple[str, ...] | None, keys: pl.Series, lineage: Lineage | None) -> None:
    """Refuse to pin a key that no item has, or once had."""
    if not pinned:
        return
    earlier = [lineage.parent.table("ids"), lineage.parent.table("retired"), lineage.reserved] if lineage else []
    wanted, known = pl.Series(pinned, dtype=pl.String), pl.concat([keys, *(each["key"] for each in earlier)])
    if len(unknown := wanted.filter(~wanted.is_in(known.implode()))):
        raise InputError(
            f'release.pinned: no item has the key "{unknown[0]}". Check it, and put keys such as "007" in quotes.'
        )


def check_retired(lineage: Lineage, keys: pl.Series, max_retired: float, source: str) -> None:
    """Refuse a catalog that lacks more of the parent's items than the user has allowed."""
    parent, leaving = lineage.parent, int(lineage.leaving.sum())
    doubt = resembling(parent, keys) if leaving else ""
    if leaving > Fraction(str(max_retired)) * len(parent):
        raise InputError(
            f"{source}: it lacks {leaving:,} of the {len(parent):,} items of release {parent.name}, first "
            f'"{parent.keys[int(lineage.leaving.argmax())]}".{doubt} To retire so many, raise release.max_retired from '
            f"{max_retired:g} to {math.ceil(100 * leaving / len(parent)) / 100:g}."
        )
    if doubt:
        log.warning(f"{source}:{doubt} The old ones are retired, and the new ones get new IDs.")


def check_same_items(lineage: Lineage, items: pl.DataFrame, vectors: np.ndarray, positional: bool, source: str) -> None:
    """Refuse a catalog whose keys no longer stand for the parent's items."""
    parent, edited = lineage.parent, np.flatnonzero(lineage.edited)
    if not lineage.surviving.any() and lineage.new.all():
        raise InputError(
            f'{source}: none of its keys, such as "{items["key"][0]}", is in release {parent.name}, whose keys are '
            f'like "{parent.keys[0]}".{resembling(parent, items["key"])} '
            "Give the whole catalog, old items too, with the same key column."
        )
    before = parent.table("items")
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
    top = prefix_levels(parent)
    fine = parent.manifest["codebook_sizes"][top] >= 4
    if not parent.manifest["encoder"] and len(edited) > max(lineage.surviving.sum() / 2, 50) and fine:
        some = edited[:: -(-len(edited) // 2000)]
        first = parent.tokenizer.encode(vectors[some])[:, 0]
        if (same := np.mean(first == before[f"nearest_{LETTERS[top]}"].to_numpy()[lineage.parent_row[some]])) < 1 / 3:
            raise InputError(
                f"{source}: most vectors differ from those of release {parent.name}, and only {same:.0%} keep their "
                "first code. They come from another encoder, or are in another order. Fit without the previous release."
            )
