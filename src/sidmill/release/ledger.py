"""Every ID that a lineage has given out, and to which item. None of them may ever name another item.

An ID is in use, retired with its item, or reserved: its item has moved on, or its release was rolled back.
"""

import logging
from collections.abc import Iterable

import polars as pl

from sidmill.ids import level_columns
from sidmill.item_numbers import NUMBER
from sidmill.release.release import Release, prefix_levels

log = logging.getLogger("sidmill")

LEAST_IN_COMMON = 0.25  # separate fits share next to no IDs, and a lineage keeps them all on record


def related(one: Release, other: Release) -> bool:
    """Whether the two are of one lineage, so that a token means the same in both."""
    if one.name in (other.name, other.manifest["parent"]) or other.name == one.manifest["parent"]:
        return True
    if _shape(one) != _shape(other):
        return False
    ours, theirs = all_given(one), all_given(other)
    common = ours.join(theirs, "key", "semi")["key"].n_unique()
    return ours.join(theirs, ["key", *_levels(one)], "semi")["key"].n_unique() > LEAST_IN_COMMON * common


def in_use(release: Release) -> pl.DataFrame:
    """Each item's key, codes, content hash and number."""
    return release.table("ids").with_columns(release.table("items").select("content", NUMBER))


def reserved_after(parent: Release, others: Iterable[Release]) -> tuple[pl.DataFrame, list[str]]:
    """The parent's reserved IDs with those that only `others` gave out, and the names of all that this accounts for."""
    table, levels = parent.table("reserved"), _levels(parent)
    names = [*parent.manifest["predecessors"], parent.name]
    for other in others:
        names += [*other.manifest["predecessors"], other.name]
        if not related(parent, other):
            log.info(f"Release {other.name} is not of the lineage of {parent.name}, so its IDs are not reserved.")
            continue
        known = pl.concat(each.select(levels) for each in (in_use(parent), parent.table("retired"), table))
        more = all_given(other).join(known, levels, "anti", maintain_order="left")
        table = pl.concat([table, more.unique(levels, keep="first", maintain_order=True)])
    return table, list(dict.fromkeys(names))


def all_given(release: Release) -> pl.DataFrame:
    """The IDs that are in use, retired or reserved, with the columns of `in_use`."""
    return pl.concat([in_use(release), release.table("retired"), release.table("reserved")], how="diagonal")


def _levels(release: Release) -> list[str]:
    return level_columns(len(release.manifest["codebook_sizes"]))


def _shape(release: Release) -> tuple[int, list[int]]:
    """A prefix level's size is left out, as it grows along a lineage."""
    top = prefix_levels(release)
    return top, release.manifest["codebook_sizes"][top:]
