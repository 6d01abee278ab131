"""`sidmill add`: a release with more items, made by its parent's tokenizer. The old items' vectors are not needed."""

import logging
from pathlib import Path

import numpy as np
import polars as pl

from sidmill.catalog.hashes import shuffled
from sidmill.catalog.items import Catalog, read_catalog
from sidmill.errors import InputError
from sidmill.evaluate.report import with_report
from sidmill.ids.prefixes import NONE, groups
from sidmill.params.data import DataParams
from sidmill.release.builder import Assignment, build
from sidmill.release.content import among_kin, stored_content
from sidmill.release.files import Origin, check_out
from sidmill.release.lineage import Lineage, check_same_items, rows_in
from sidmill.release.release import Release, check_dimensions, codes_of, embed_for, table_of, tokenizer_of
from sidmill.stages.identity import input_hashes
from sidmill.stages.prepare import item_table
from sidmill.storage import user_cache

log = logging.getLogger("sidmill")

ROUNDING = 0.01  # of its length: how far a vector may move when it is embedded again, or saved with fewer bits


def add_file(parent: Release, data: DataParams, out: Path) -> Release:
    check_out(out)
    release = add(parent, read_catalog(data), str(data.path))
    release.save(out)
    return release


def add(parent: Release, catalog: Catalog, source: str) -> Release:
    """`parent`, and the items of `catalog` that it lacks. One that was retired gets its own ID again."""
    from sidmill.ids.unique import make_unique

    if catalog.vectors is not None:
        check_dimensions(parent, catalog.vectors.shape[1], source)
    given = item_table(catalog)
    if catalog.positional:
        given = _numbered(parent, given, np.asarray(catalog.vectors), source)
    rows = np.flatnonzero(rows_in(given["key"], table_of(parent, "ids")) == NONE)
    if len(rows) < len(given):
        log.info(
            f"{source}: {len(given) - len(rows):,} item(s) are in release {parent.name} already, and keep their IDs."
        )
    if not len(rows):
        return parent
    if catalog.texts is not None:
        vectors = embed_for(parent, catalog.texts.gather(rows), user_cache("embeddings"))
    else:
        vectors = np.asarray(catalog.vectors)[rows]
    kept = stored_content(parent)
    content, vectors = kept.extended(vectors) if kept else None, among_kin(parent, kept, vectors)

    old, added, tokenizer = table_of(parent, "items"), given[rows], tokenizer_of(parent)
    items = pl.concat([added.clear(), old.with_columns(table_of(parent, "ids")["key"]), added], how="diagonal")
    items = items.select(added.columns)
    lineage = Lineage.of(parent, items, catalog.positional)
    nearest, ids, order = tokenizer.encode(vectors), lineage.old.copy(), shuffled(added["key"])
    new = order[lineage.new[len(parent) :][order]]
    ids[len(parent) + new] = make_unique(tokenizer, vectors, new, nearest[new], lineage.reserved)

    nearest = np.concatenate([codes_of(old, ids.shape[1], "nearest_"), nearest])
    errors = np.concatenate([old["error"].to_numpy(), tokenizer.errors(vectors, ids[len(parent) :])])
    stored = parent.manifest
    origin = Origin(
        positional=stored["positional"], encoder=stored["encoder"], inputs=input_hashes(items), params=stored["params"]
    )
    release = build(tokenizer, Assignment(items, ids, nearest, errors, content), origin, lineage)
    return with_report(release, release.metrics)


def _numbered(parent: Release, given: pl.DataFrame, vectors: np.ndarray, source: str) -> pl.DataFrame:
    """A bare matrix is the whole catalog if it holds most of the parent's vectors, and otherwise new rows alone."""
    if not parent.manifest["positional"]:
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
        if _count_alike(parent, lineage.parent_row, vectors, nearest) > len(parent) / 2:
            return given
        group = groups(np.concatenate([codes_of(stored, nearest.shape[1], "nearest_"), nearest]))
        owner = np.full(len(group), NONE)
        owner[group[: len(parent)]] = np.arange(len(parent))
        if _count_alike(parent, owner[group[len(parent) :]], vectors, nearest) > max(len(parent), len(given)) / 2:
            raise InputError(
                f"{source}: most rows are vectors of release {parent.name}, but in another order. "
                "A bare matrix's keys are its row numbers, so keep old rows in place, or give a table with keys."
            )
    first = int(np.max(table_of(parent, "ids")["key"].cast(pl.Int64, strict=False).fill_null(NONE).to_numpy())) + 1
    log.info(f"{source}: its rows are new items, with the keys {first} to {first + len(given) - 1}.")
    return given.with_columns(key=(pl.int_range(pl.len()) + first).cast(pl.String))


def _count_alike(parent: Release, parent_rows: np.ndarray, vectors: np.ndarray, nearest: np.ndarray) -> int:
    """How many of `vectors` are those of the parent's items `parent_rows`, but for rounding.

    A release keeps no exact vectors. But such a vector has the item's first code, and lies as far from the item's ID.
    """
    stored, tokenizer = table_of(parent, "items"), tokenizer_of(parent)
    rows = np.flatnonzero((parent_rows != NONE) & (stored["nearest_a"].to_numpy()[parent_rows] == nearest[:, 0]))
    count = 0
    for part in tokenizer.tiles(len(rows)):
        some, theirs = vectors[rows[part]].astype(np.float32), parent_rows[rows[part]]
        gaps = np.sqrt(tokenizer.errors(some, parent.ids[theirs])) - np.sqrt(stored["error"].to_numpy()[theirs])
        count += int((abs(gaps) <= ROUNDING * np.linalg.norm(some, axis=1)).sum())
    return count
