"""`sidmill add`: add, edit, retire and reassign items with the parent's tokenizer, and without the others' vectors."""

import logging
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from sidmill.catalog.columns import quoted
from sidmill.catalog.hashes import shuffled
from sidmill.catalog.items import Catalog
from sidmill.commands.fit import given_params
from sidmill.errors import InputError
from sidmill.evaluate.report import with_report
from sidmill.ids.prefixes import NONE, groups
from sidmill.ids.unique import make_unique
from sidmill.params import Params, overlay, parse
from sidmill.release.builder import Assignment, build
from sidmill.release.content import among_kin, stored_content
from sidmill.release.files import Origin, check_out
from sidmill.release.lineage import Lineage, check_same_items, prefixes_of, respelt, retold, rows_in
from sidmill.release.release import (
    Release,
    check_dimensions,
    codes_of,
    embed_for,
    load,
    prefix_levels,
    read_like,
    table_of,
    tokenizer_of,
)
from sidmill.stages.identity import input_hashes
from sidmill.stages.prepare import item_table
from sidmill.storage import user_cache

log = logging.getLogger("sidmill")

ROUNDING = 0.01  # of its length: how far a vector may move when it is embedded again, or saved with fewer bits


def add(
    release: Release | str | Path,
    items: Any = None,
    out: str | Path | None = None,
    *,
    keys: Any = None,
    retire: Iterable[str | int] = (),
    reassign: Iterable[str | int] = (),
    params: Mapping[str, Any] | str | Path | None = None,
    **sections: Any,
) -> Release:
    """The next release after `release`, made with no training. With `out`, it is saved there.

    `items` and `keys` are a catalog as `fit` takes one: new items get IDs, and known ones are brought up to date.
    The keys in `retire` leave, and those in `reassign` get a new ID. Any other item keeps its ID, unless its value in a
    prefix column has changed.
    """
    parent = release if isinstance(release, Release) else load(release)
    return add_values(parent, items, out, keys, retire, reassign, *given_params(params, sections))


def add_values(
    parent: Release,
    items: Any,
    out: str | Path | None,
    keys: Any,
    retire: Iterable[str | int],
    reassign: Iterable[str | int],
    values: Mapping[str, Any],
    source: str,
) -> Release:
    """`add`, on params that are already merged."""
    is_file = isinstance(items, str | os.PathLike)
    params = parse(overlay(values, {"data.path": os.fspath(items) if is_file else None}), source)
    leaving, moving = _keys(retire), _keys(reassign)
    if items is None and not leaving and not moving:
        raise InputError("add: give items to add or edit, or keys to retire or reassign.")
    if out is not None:
        check_out(Path(out))
    catalog = None if items is None else read_like(parent.manifest, params.data, None if is_file else items, keys)
    made = _next(parent, catalog, leaving, moving, params)
    if out is not None:
        made.save(out)
    return made


def _keys(given: Iterable[str | int]) -> list[str]:
    given = given.tolist() if hasattr(given, "tolist") else given
    return list(map(str, [given] if isinstance(given, str | int) else given))


def _next(parent: Release, catalog: Catalog | None, retire: list[str], reassign: list[str], params: Params) -> Release:
    old = table_of(parent, "items").with_columns(table_of(parent, "ids")["key"])
    if "text_hash" not in old.columns:  # the first releases have none
        old = old.with_columns(text_hash=pl.lit(None, pl.UInt64))
    given, vectors = _changes(parent, old, catalog, retire, params) if catalog else (old.clear(), None)
    _check_named(parent, given["key"], retire, reassign)
    # An edited item stays in its place, and new ones come last.
    everyone = pl.concat([old, given], how="diagonal_relaxed").with_row_index("row")
    items = everyone.unique("key", keep="first", maintain_order=True).select("key")
    items = items.filter(~pl.col("key").is_in(pl.Series(retire, dtype=pl.String).implode()))
    items = items.join(everyone.unique("key", keep="last"), "key", maintain_order="left")
    if items.is_empty():
        raise InputError(f"add: that would retire every item of release {parent.name}.")
    if given.is_empty() and len(items) == len(parent) and not reassign:
        return parent

    tokenizer, top, levels = tokenizer_of(parent), prefix_levels(parent), parent.ids.shape[1]
    stored_row = np.minimum(items["row"].to_numpy(), len(parent) - 1)
    nearest, errors = codes_of(old, levels, "nearest_")[stored_row], old["error"].to_numpy()[stored_row]
    fresh = np.flatnonzero(items["row"] >= len(parent))
    vectors = np.empty((0, tokenizer.dimensions), np.float32) if vectors is None else vectors
    if not tokenizer.is_small_job(len(vectors)):
        tokenizer = tokenizer.to(_device(params))
    content = stored_content(parent)
    blended = among_kin(parent, content, vectors, tokenizer.device) if len(vectors) else vectors
    if content:
        content = content.extended(vectors, tokenizer.device).take(items["row"].to_numpy(), rows_in(old["key"], items))
    vectors = blended[items["row"].to_numpy()[fresh] - len(parent)]
    items = items.select("key", pl.exclude("key", "row", "error", "^nearest_.$"))
    nearest[:, :top], nearest[fresh, top:] = prefixes_of(items, parent)[0], tokenizer.encode(vectors)
    lineage = Lineage.of(parent, items, bool(catalog and catalog.positional))
    lineage = lineage.moving(items["key"], nearest, params.release, reassign)

    # An item that is to move and was not given is placed by what its nearest codes decode to.
    unseen = np.setdiff1d(np.flatnonzero(lineage.forced), fresh)
    rows, ids = np.concatenate([fresh, unseen]), lineage.old.copy()
    placed = np.concatenate([vectors, tokenizer.decode(nearest[unseen])]) if len(unseen) else vectors
    order = shuffled(items["key"].gather(rows))
    order = order[(lineage.new | lineage.forced)[rows[order]]]
    ids[rows[order]] = make_unique(tokenizer, placed, order, nearest[rows[order]], lineage.reserved)
    errors[fresh] = tokenizer.errors(vectors, ids[fresh])

    stored = parent.manifest
    kept = ("positional", "encoder", "params", "input_version", "sources")
    origin = Origin(**{name: stored[name] for name in kept if name in stored}, inputs=input_hashes(items))  # type: ignore[typeddict-item, literal-required]
    made = build(tokenizer, Assignment(items, ids, nearest, errors, content), origin, lineage)
    return with_report(made, made.metrics)


def _changes(
    parent: Release, old: pl.DataFrame, catalog: Catalog, retire: list[str], params: Params
) -> tuple[pl.DataFrame, np.ndarray | None]:
    """The items of `catalog` that are new or edited, and their vectors."""
    given = item_table(catalog)
    if catalog.vectors is not None:
        check_dimensions(parent, catalog.vectors.shape[1], catalog.name)
    if catalog.positional:
        given = _numbered(parent, given, np.asarray(catalog.vectors), catalog.name)
    rows = rows_in(given["key"], old)
    known, before = rows != NONE, old[np.maximum(rows, 0)]
    given = given.with_columns(
        title=given["title"].fill_null(before["title"]).zip_with(pl.Series(known), given["title"])
    )
    # A vector says nothing of whether the text that a release was made from has changed.
    comparable = catalog.vectors is None or not parent.manifest["encoder"]
    changed = ~known | (retold(before, given) & comparable)
    if catalog.positional and len(doubtful := np.flatnonzero(known & changed)):
        vectors = np.asarray(catalog.vectors)[doubtful]
        changed[doubtful] = ~_alike(parent, rows[doubtful], vectors, tokenizer_of(parent).encode(vectors))
    if doubt := respelt(parent, given["key"]):
        log.warning(f"{catalog.name}:{doubt} They are added as new items, beside the old ones.")
    if same := int((~changed).sum()):
        log.info(f"{catalog.name}: {same:,} item(s) are in release {parent.name} already, and keep their IDs.")
    rows = np.flatnonzero(changed & ~given["key"].is_in(pl.Series(retire, dtype=pl.String).implode()).to_numpy())
    if not len(rows):
        return old.clear(), None
    if catalog.vectors is not None and comparable and known.any():
        lineage = Lineage.of(parent, given, catalog.positional)
        check_same_items(lineage, given, catalog.vectors, catalog.positional, catalog.name)
    device = "cpu" if catalog.vectors is not None else _device(params)
    return given[rows], embed_for(parent, catalog.take(rows), user_cache("embeddings"), device)


def _device(params: Params) -> str:
    from sidmill.hardware import local_device  # imports torch, which a few vectors do not need

    return str(local_device(params))


def _check_named(parent: Release, given: pl.Series, retire: list[str], reassign: list[str]) -> None:
    if both := sorted({*retire} & {*reassign}):
        raise InputError(f"add: item {quoted(both[0])} cannot be both retired and reassigned.")
    present = pl.concat([table_of(parent, "ids")["key"], given])
    # To retire an item again does nothing, so that one list can serve day after day.
    for verb, named, known in [("retire", retire, table_of(parent, "retired")["key"]), ("reassign", reassign, given)]:
        keys = pl.Series(named, dtype=pl.String)
        if len(unknown := keys.filter(~keys.is_in(pl.concat([present, known]).implode()))):
            raise InputError(
                f"add: cannot {verb} {quoted(unknown[0])}, as release {parent.name} has no such item. "
                f"Its keys are like {quoted(parent.keys[0])}."
            )


def _numbered(parent: Release, given: pl.DataFrame, vectors: np.ndarray, source: str) -> pl.DataFrame:
    """A bare matrix is the whole catalog if it holds most of the parent's vectors, and otherwise new rows alone."""
    if not parent.manifest["positional"] or prefix_levels(parent) or parent.manifest.get("sources"):
        raise InputError(
            f"{source}: a bare matrix has no keys, but the items of release {parent.name} do. "
            "Give a table with a key column and a vector column."
        )
    stored, lineage = table_of(parent, "items"), Lineage.of(parent, given, positional=True)
    if stored["content"].is_in(given["content"].implode()).sum() > len(parent) / 2:
        check_same_items(lineage, given, vectors, True, source)
        return given
    if len(given) > len(parent) / 2:
        nearest = tokenizer_of(parent).encode(vectors)
        if _alike(parent, lineage.parent_row, vectors, nearest).sum() > len(parent) / 2:
            return given
        group = groups(np.concatenate([codes_of(stored, nearest.shape[1], "nearest_"), nearest]))
        owner = np.full(len(group), NONE)
        owner[group[: len(parent)]] = np.arange(len(parent))
        if _alike(parent, owner[group[len(parent) :]], vectors, nearest).sum() > max(len(parent), len(given)) / 2:
            raise InputError(
                f"{source}: most rows are vectors of release {parent.name}, but in another order. "
                "A bare matrix's keys are its row numbers, so keep old rows in place, or give a table with keys."
            )
    first = int(np.max(table_of(parent, "ids")["key"].cast(pl.Int64, strict=False).fill_null(NONE).to_numpy())) + 1
    log.info(f"{source}: its rows are new items, with the keys {first} to {first + len(given) - 1}.")
    return given.with_columns(key=(pl.int_range(pl.len()) + first).cast(pl.String))


def _alike(parent: Release, parent_rows: np.ndarray, vectors: np.ndarray, nearest: np.ndarray) -> np.ndarray:
    """Which of `vectors` are those of the parent's items `parent_rows`, but for rounding.

    A release keeps no exact vectors. But such a vector has the item's first code, and lies as far from the item's ID.
    """
    stored, tokenizer = table_of(parent, "items"), tokenizer_of(parent)
    rows = np.flatnonzero((parent_rows != NONE) & (stored["nearest_a"].to_numpy()[parent_rows] == nearest[:, 0]))
    alike = np.zeros(len(vectors), bool)
    for part in tokenizer.tiles(len(rows)):
        some, theirs = vectors[rows[part]].astype(np.float32), parent_rows[rows[part]]
        gaps = np.sqrt(tokenizer.errors(some, parent.ids[theirs])) - np.sqrt(stored["error"].to_numpy()[theirs])
        alike[rows[part]] = abs(gaps) <= ROUNDING * np.linalg.norm(some, axis=1)
    return alike
