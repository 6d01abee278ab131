"""`sidmill add`: add, edit, retire and reassign items with the parent's tokenizer, and without the others' vectors."""

import logging
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from sidmill.catalog.filters import Filtered, check_applied
from sidmill.catalog.hashes import shuffled
from sidmill.catalog.items import Catalog, read_catalog
from sidmill.catalog.key_lists import as_keys
from sidmill.catalog.keys import restored
from sidmill.catalog.log_items import read_log_items
from sidmill.embed.fusion import with_decimal_marks
from sidmill.errors import InputError, quoted
from sidmill.evaluate.report import with_report
from sidmill.ids import NONE, groups
from sidmill.migrate.titles import with_ends
from sidmill.params import Params, ParamsLike, gather, overlay
from sidmill.params.data import DataParams
from sidmill.release.builder import Assignment, build
from sidmill.release.content import blend_new_items, stored_content
from sidmill.release.encoding import check_dimensions, embed_for, like_release, read_options
from sidmill.release.files import MANIFEST, Origin, check_out
from sidmill.release.keys import resembling, stored_keys
from sidmill.release.lineage import Lineage, check_same_items, item_prefixes, retold, rows_in
from sidmill.release.release import Release, code_matrix, load, prefix_levels
from sidmill.stages.identity import input_hashes
from sidmill.stages.prepare import item_table
from sidmill.storage import user_cache
from sidmill.tokenizer.unique import make_unique, take_back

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
    params: ParamsLike = None,
    **sections: Any,
) -> Release:
    """The next release after `release`, made with no training. With `out`, it is saved there.

    `items` and `keys` are a catalog as `fit` takes one: new items get IDs, and known ones are brought up to date.
    The keys in `retire` leave, and those in `reassign` get a new ID. Any other item keeps its ID, unless its value in a
    prefix column has changed.
    """
    parent = release if isinstance(release, Release) else load(release)
    is_file = isinstance(items, str | os.PathLike)
    parsed = gather(params).over(sections).over({"data.path": os.fspath(items) if is_file else None}).parse()
    leaving, moving = _keys(retire, "retire"), _keys(reassign, "reassign")
    if items is None and not leaving and not moving:
        raise InputError("add: give items to add or edit, or keys to retire or reassign.")
    if out is not None:
        check_out(Path(out))
    known, catalog = stored_keys(parent), None
    if items is not None:
        catalog = _read(parent, parsed.data, None if is_file else items, keys, known)
        known = pl.concat([known, catalog.keys]).unique(maintain_order=True)
    leaving, moving = _as_known(leaving, known, "retire"), _as_known(moving, known, "reassign")
    made = _next(parent, catalog, leaving, moving, parsed)
    if out is not None:
        made.save(out)
    return made


def _read(parent: Release, data: DataParams, given: Any, keys: Any, known: pl.Series) -> Catalog:
    options, named = read_options(parent.manifest, known), {*data.model_fields_set}
    data = like_release(data, options, filtered=True)
    stored = parent.manifest["log"].get("params", {})
    as_log = DataParams.parse(data.model_dump() | stored | data.model_dump(include=named), MANIFEST)
    from_log = read_log_items(as_log, given, options, also_log=False) if keys is None else None
    catalog = from_log or read_catalog(data, given, keys, options)
    check_applied(data, catalog.filtered or Filtered(), catalog.name, whole=False)
    if from_log is None:
        return catalog
    # One day's orders cannot outvote all the earlier ones, so only a retrain changes a title.
    if (old := catalog.keys.is_in(parent.table("ids")["key"].implode())).any():
        log.info(f"{catalog.name}: {old.sum():,} item(s) are in release {parent.name} already, and stay as they are.")
    return catalog.take((~old).arg_true().to_numpy())


def _keys(given: Iterable[str | int], name: str) -> list[str]:
    return as_keys([given] if isinstance(given, str | int | np.integer) else given, name)


def _as_known(named: list[str], known: pl.Series, verb: str) -> list[str]:
    return restored(pl.Series(named, dtype=pl.String), known, lambda _: f"add: among those to {verb}").to_list()


def _next(parent: Release, catalog: Catalog | None, retire: list[str], reassign: list[str], params: Params) -> Release:
    stored_items = parent.table("items").with_columns(parent.table("ids")["key"])
    old = _with_whole_titles(stored_items, catalog)
    given, vectors = _changes(parent, old, catalog, retire, params) if catalog else (old.clear(), None)
    _check_named(parent, given["key"], retire, reassign)
    # An edited item stays in its place, and new ones come last.
    everyone = pl.concat([old, given], how="diagonal_relaxed").with_row_index("row")
    items = everyone.unique("key", keep="first", maintain_order=True).select("key")
    items = items.filter(~pl.col("key").is_in(pl.Series(retire, dtype=pl.String).implode()))
    items = items.join(everyone.unique("key", keep="last"), "key", maintain_order="left")
    if items.is_empty():
        raise InputError(f"add: that would retire every item of release {parent.name}.")
    asked = reassign or params.release.reserve or params.release.pinned is not None
    if given.is_empty() and len(items) == len(parent) and not asked and old["title"].equals(stored_items["title"]):
        return parent

    tokenizer, top, levels = parent.tokenizer, prefix_levels(parent), parent.ids.shape[1]
    stored_row = np.minimum(items["row"].to_numpy(), len(parent) - 1)
    nearest, errors = code_matrix(old, levels, "nearest_")[stored_row], old["error"].to_numpy()[stored_row]
    fresh = np.flatnonzero(items["row"] >= len(parent))
    vectors = np.empty((0, tokenizer.dimensions), np.float32) if vectors is None else vectors
    if not tokenizer.is_small_job(len(vectors)):
        tokenizer = tokenizer.to(_device(params))
    content = stored_content(parent)
    blended = blend_new_items(parent, content, vectors, tokenizer.device) if len(vectors) else vectors
    if content:
        content = content.extended(vectors, tokenizer.device).take(items["row"].to_numpy(), rows_in(old["key"], items))
    vectors = blended[items["row"].to_numpy()[fresh] - len(parent)]
    items = items.select("key", pl.exclude("key", "row", "error", "^nearest_.$"))
    nearest[:, :top], nearest[fresh, top:] = item_prefixes(items, parent)[0], tokenizer.encode(vectors)
    others = map(load, params.release.reserve or ())
    lineage = Lineage.match(parent, items, bool(catalog and catalog.positional), others)
    lineage = lineage.moving(items["key"], nearest, params.release, reassign)

    # An item that is to move and was not given is placed by what its nearest codes decode to.
    unseen = np.setdiff1d(np.flatnonzero(lineage.forced), fresh)
    rows, ids = np.concatenate([fresh, unseen]), lineage.old.copy()
    placed = np.concatenate([vectors, tokenizer.decode(nearest[unseen])]) if len(unseen) else vectors
    order = shuffled(items["key"].gather(rows))
    order = order[(lineage.new | lineage.forced)[rows[order]]]
    free = make_unique(tokenizer, placed, order, nearest[rows[order]], lineage.taken)
    ids[rows[order]] = take_back(lineage, tokenizer, placed, order, rows[order], free)
    errors[fresh] = tokenizer.errors(vectors, ids[fresh])

    stored = parent.manifest
    origin = Origin(
        positional=stored["positional"],
        encoder=stored["encoder"],
        inputs=input_hashes(items),
        params=stored["params"],
        input_version=stored["input_version"],
        sources=stored["sources"],
        columns=stored["columns"],
        log=stored["log"],
        behaviour=stored["behaviour"],
    )
    if named := params.data.image_roots:
        roots = dict.fromkeys([*stored["params"]["data"]["image_roots"], *named])
        origin["params"] = overlay(stored["params"], {"data.image_roots": list(roots)})
    if catalog and catalog.sources:
        origin["sources"] = with_decimal_marks(stored["sources"], catalog.sources)
    made = build(tokenizer, Assignment(items, ids, nearest, errors, content), origin, lineage)
    return with_report(made, made.metrics)


def _with_whole_titles(old: pl.DataFrame, catalog: Catalog | None) -> pl.DataFrame:
    """Titles that were stored cut short get their ends back from `catalog`."""
    if catalog is None or catalog.titles is None:
        return old
    now = old.join(pl.DataFrame({"key": catalog.keys, "now": catalog.titles}), "key", "left", maintain_order="left")
    return now.with_columns(title=with_ends(pl.col("title"), pl.col("now"))).drop("now")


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
        changed[doubtful] = ~_alike(parent, rows[doubtful], vectors, parent.tokenizer.encode(vectors))
    if doubt := resembling(parent, given["key"]):
        log.warning(f"{catalog.name}:{doubt} They are added as new items, beside the old ones.")
    if same := int((~changed).sum()):
        log.info(f"{catalog.name}: {same:,} item(s) are in release {parent.name} already, and keep their IDs.")
    rows = np.flatnonzero(changed & ~given["key"].is_in(pl.Series(retire, dtype=pl.String).implode()).to_numpy())
    if not len(rows):
        return old.clear(), None
    if catalog.vectors is not None and comparable and known.any():
        lineage = Lineage.match(parent, given, catalog.positional)
        check_same_items(lineage, given, catalog.vectors, catalog.positional, catalog.name)
    device = "cpu" if catalog.vectors is not None else _device(params)
    return given[rows], embed_for(parent, catalog.take(rows), user_cache("embeddings"), device)


def _device(params: Params) -> str:
    from sidmill.hardware import local_device  # imports torch, which a few vectors do not need

    return str(local_device(params))


def _check_named(parent: Release, given: pl.Series, retire: list[str], reassign: list[str]) -> None:
    if both := sorted({*retire} & {*reassign}):
        raise InputError(f"add: item {quoted(both[0])} cannot be both retired and reassigned.")
    present = pl.concat([parent.table("ids")["key"], given])
    # To retire an item again does nothing, so that one list can serve day after day.
    for verb, named, known in [("retire", retire, parent.table("retired")["key"]), ("reassign", reassign, given)]:
        keys = pl.Series(named, dtype=pl.String)
        if len(unknown := keys.filter(~keys.is_in(pl.concat([present, known]).implode()))):
            raise InputError(
                f"add: cannot {verb} {quoted(unknown[0])}, as release {parent.name} has no such item. "
                f"Its keys are like {quoted(parent.keys[0])}."
            )


def _numbered(parent: Release, given: pl.DataFrame, vectors: np.ndarray, source: str) -> pl.DataFrame:
    """A bare matrix is the whole catalog if it holds most of the parent's vectors, and otherwise new rows alone."""
    if not parent.manifest["positional"] or prefix_levels(parent) or parent.manifest["sources"]:
        raise InputError(
            f"{source}: a bare matrix has no keys, but the items of release {parent.name} do. "
            "Give a table with a key column and a vector column."
        )
    stored, lineage = parent.table("items"), Lineage.match(parent, given, positional=True)
    if stored["content"].is_in(given["content"].implode()).sum() > len(parent) / 2:
        check_same_items(lineage, given, vectors, True, source)
        return given
    if len(given) > len(parent) / 2:
        nearest = parent.tokenizer.encode(vectors)
        if _alike(parent, lineage.parent_row, vectors, nearest).sum() > len(parent) / 2:
            return given
        group = groups(np.concatenate([code_matrix(stored, nearest.shape[1], "nearest_"), nearest]))
        owner = np.full(len(group), NONE)
        owner[group[: len(parent)]] = np.arange(len(parent))
        if _alike(parent, owner[group[len(parent) :]], vectors, nearest).sum() > max(len(parent), len(given)) / 2:
            raise InputError(
                f"{source}: most rows are vectors of release {parent.name}, but in another order. "
                "A bare matrix's keys are its row numbers, so keep old rows in place, or give a table with keys."
            )
    first = int(np.max(parent.table("ids")["key"].cast(pl.Int64, strict=False).fill_null(NONE).to_numpy())) + 1
    log.info(f"{source}: its rows are new items, with the keys {first} to {first + len(given) - 1}.")
    return given.with_columns(key=(pl.int_range(pl.len()) + first).cast(pl.String))


def _alike(parent: Release, parent_rows: np.ndarray, vectors: np.ndarray, nearest: np.ndarray) -> np.ndarray:
    """Which of `vectors` are those of the parent's items `parent_rows`, but for rounding.

    A release keeps no exact vectors. But such a vector has the item's first code, and lies as far from the item's ID.
    """
    stored, tokenizer = parent.table("items"), parent.tokenizer
    rows = np.flatnonzero((parent_rows != NONE) & (stored["nearest_a"].to_numpy()[parent_rows] == nearest[:, 0]))
    alike = np.zeros(len(vectors), bool)
    for part in tokenizer.tiles(len(rows)):
        some, theirs = vectors[rows[part]].astype(np.float32), parent_rows[rows[part]]
        gaps = np.sqrt(tokenizer.errors(some, parent.ids[theirs])) - np.sqrt(stored["error"].to_numpy()[theirs])
        alike[rows[part]] = abs(gaps) <= ROUNDING * np.linalg.norm(some, axis=1)
    return alike
