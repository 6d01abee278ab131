"""Prepare: from the user's files to items, vectors and a held-out split."""

import logging
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from sidmill.catalog.hashes import shuffled, strong_hashes, text_hashes, vector_hashes
from sidmill.catalog.interactions import read_interactions
from sidmill.catalog.items import Catalog, ReadOptions, read_catalog
from sidmill.catalog.log import Log
from sidmill.catalog.log_items import FROM_LOG, is_same_input, read_log_items
from sidmill.catalog.related import as_log, read_queries, read_related
from sidmill.catalog.rules import CURRENT, Rules, stored_rules
from sidmill.catalog.split import TRAIN, learnable, newest
from sidmill.embed.fusion import fuse, source_weights
from sidmill.embed.images import image_revision
from sidmill.embed.texts import embed, encoder_revision
from sidmill.errors import InputError
from sidmill.migrate import release as migrate
from sidmill.params import Params
from sidmill.params.data import EncoderParams
from sidmill.release.encoding import embed_queries, read_options
from sidmill.release.files import Origin
from sidmill.release.keys import stored_keys
from sidmill.release.lineage import PREFIX
from sidmill.release.release import Release
from sidmill.stages.identity import input_hashes, recorded
from sidmill.storage import array_hash, atomic, read_json, user_cache, write_json
from sidmill.tables.limits import MAX_VALUE

log = logging.getLogger("sidmill")

FORMAT_VERSION = 1
MOST_HELD_OUT = 20_000


@dataclass(frozen=True)
class Prepared:
    """A catalog, ready to train on. Everything is in the order of the user's file."""

    items: pl.DataFrame  # those of `item_table`
    counts: np.ndarray  # of each item's training interactions
    vectors: np.ndarray  # what the IDs are made from: the content, blended with any log, queries and related pairs
    content: np.ndarray  # what they are judged on; the same array if nothing was blended
    order: np.ndarray  # the rows, shuffled by a seeded hash of their keys; the held-out ones come last
    interactions: Log | None
    source: str  # what to call the catalog in a message
    encoder: dict[str, Any] | None
    positional: bool
    heldout: int
    inputs: dict[str, str]  # hashes
    input_version: int
    sources: list[dict[str, Any]]  # as `fuse` describes them
    columns: dict[str, list[str]]  # those that were read, by role

    @property
    def train_rows(self) -> np.ndarray:
        return self.order[: len(self.order) - self.heldout]

    @property
    def heldout_rows(self) -> np.ndarray:
        return self.order[len(self.order) - self.heldout :]

    @cached_property
    def variance(self) -> float:
        """Of the vectors, summed over their dimensions, from a sample."""
        return float(self.vectors[self.order[:20_000]].astype(np.float32).var(0, dtype=np.float64).sum()) or 1.0

    def origin(self, params: Params) -> Origin:
        behaviour, used, split = None, self.interactions, params.prepare.split
        if used is not None and self.vectors is not self.content:
            behaviour = {"split": split, "newest": newest(used.filter(learnable(used, split)))}
        return Origin(
            positional=self.positional,
            encoder=self.encoder,
            inputs=self.inputs,
            params=recorded(params),
            input_version=self.input_version,
            sources=self.sources,
            columns=self.columns,
            log={} if self.interactions is None else self.interactions.reading,
            behaviour=behaviour,
        )

    def save(self, folder: Path) -> None:
        with atomic(folder) as draft:
            draft.mkdir()
            items = self.items.with_columns(uses=pl.Series(self.counts), order=pl.Series(self.order))
            items.write_parquet(draft / "items.parquet")
            np.save(draft / "vectors.npy", self.vectors)
            if self.content is not self.vectors:
                np.save(draft / "content.npy", self.content)
            if self.interactions is not None:
                self.interactions.save(draft)
            names = ("source", "encoder", "positional", "heldout", "inputs", "input_version", "sources", "columns")
            facts = {name: getattr(self, name) for name in names}
            write_json(draft / "prepared.json", {"format_version": FORMAT_VERSION, **facts})

    @classmethod
    def load(cls, folder: Path) -> "Prepared":
        facts = migrate.prepared(read_json(folder / "prepared.json", FORMAT_VERSION))
        items = pl.read_parquet(folder / "items.parquet")
        vectors = np.load(folder / "vectors.npy", mmap_mode="r")
        content = np.load(folder / "content.npy", mmap_mode="r") if (folder / "content.npy").exists() else vectors
        counts, order = (items[name].to_numpy(writable=True) for name in ("uses", "order"))
        return cls(items.drop("uses", "order"), counts, vectors, content, order, Log.load(folder), **facts)


def read_items(
    params: Params, parent: Release | None, given: Any = None, keys: Any = None, log_table: Any = None
) -> Catalog:
    """The catalog that `params` name, or the one `given`, read by the rules of the release that it is to follow.

    If it is the log too, its items are made from that.
    """
    keys_before = stored_keys(parent)
    options = read_options(parent.manifest, keys_before) if parent else ReadOptions(stored_keys=keys_before)
    options, data = replace(options, prefix_columns=params.model.prefix_columns), params.data
    same = is_same_input(data.path if given is None else given, data.interactions if log_table is None else log_table)
    if parent and (same or FROM_LOG in options.columns):
        stored = parent.table("items").select("title", f"^{PREFIX}.*$").rename(lambda name: name.removeprefix(PREFIX))
        options = replace(options, stored_items=stored.with_columns(key=parent.table("ids")["key"]))
    made = read_log_items(data, given, options, same) if keys is None else None
    return made or read_catalog(data, given, keys, options)


def pinned_encoder(catalog: Catalog, params: EncoderParams, rules: Rules) -> dict[str, Any] | None:
    """`params` with the revision of each model that the catalog needs, or None if it needs none."""
    kinds = {source.kind for source in catalog.sources} | ({"text"} if catalog.texts is not None else set())
    pins = {"revision": encoder_revision(params)} if "text" in kinds else {}
    pins |= {"image_revision": image_revision(params)} if "image" in kinds else {}
    return params.model_dump() | pins | {"version": rules.version} if pins else None


def prepare(
    params: Params,
    catalog: Catalog | None = None,
    parent: Release | None = None,
    log_table: Any = None,
    reading: dict[str, Any] | None = None,
) -> Prepared:
    """Read the files that `params` name, or take `catalog` as read, and `log_table` for the interactions.

    A `parent` gives only what stays the same from release to release: the rules of reading, and each source's scale.
    `reading` is how an earlier log was read. A project gives none, as its params file says all.
    """
    catalog = read_items(params, parent, log_table=log_table) if catalog is None else catalog
    interactions = read_interactions(params.data, catalog, log_table, stored=reading)
    groups = _training_groups(params, catalog)
    rules = stored_rules(parent.manifest) if parent else CURRENT
    encoder = pinned_encoder(catalog, params.encoder, rules)
    sources: list[dict[str, Any]] = []
    if catalog.vectors is not None:
        content = catalog.vectors
        if 0 < (largest := float(abs(content[:: -(-len(content) // 1000)]).max())) < 1 / MAX_VALUE:
            raise InputError(f"{catalog.name}: values of {largest:.0e} are too small to square. Scale them up.")
    else:
        from sidmill.hardware import local_device

        cache, device = user_cache("embeddings"), str(local_device(params))
        if catalog.texts is not None:
            content = embed(catalog.texts, params.encoder, cache, device, rules=rules)
        else:
            before = parent.manifest["sources"] if parent else []
            same = source_weights(before) == source_weights(map(vars, catalog.sources))
            content, sources = fuse(
                catalog.sources, params.encoder, before if same else None, cache, device, rules=rules
            )

    items = item_table(catalog)
    vectors, counts = content, np.zeros(len(catalog), np.int64)
    if groups and params.prepare.collaborative_weight:
        made = {"encoder": encoder, "sources": sources, "input_version": rules.version}
        vectors = _with_groups(content, catalog.keys, groups, made, params)
    if interactions is not None:
        training = interactions.filter(learnable(interactions, params.prepare.split))
        counts = np.bincount(training.item, minlength=len(catalog))
        if weight := params.prepare.collaborative_weight:
            from sidmill.embed.behaviour import blend
            from sidmill.hardware import local_device

            vectors = blend(vectors, text_hashes(catalog.keys, params.seed), training, weight, local_device(params))
            rest = f" Another {held:,} are held out." if (held := len(interactions) - len(training)) else ""
            log.info(f"Blended in {len(training):,} interactions, on {np.count_nonzero(counts):,} items.{rest}")
    return Prepared(
        items,
        counts,
        vectors,
        content,
        shuffled(catalog.keys, params.seed),
        interactions,
        source=catalog.name,
        encoder=encoder,
        positional=catalog.positional,
        heldout=min(int(params.prepare.holdout * len(catalog)), MOST_HELD_OUT),
        inputs=input_hashes(items, interactions)
        | {name: array_hash(*map(np.asarray, rows["group", "item", "weight"])) for name, rows in groups.items()},
        input_version=rules.version,
        sources=sources,
        columns={role: list(names) for role, names in catalog.columns.items()},
    )


def _training_groups(params: Params, catalog: Catalog) -> dict[str, pl.DataFrame]:
    """What there is to learn from in the "queries" and the "related" pairs."""
    queries = read_queries(params.data, catalog)
    if queries is not None:
        count, queries = queries["group"].n_unique(), queries.filter(role=TRAIN)
        log.info(f"Of {count:,} queries, {count - queries['group'].n_unique():,} are held out.")
    found = {"queries": queries, "related": read_related(params.data, catalog)}
    return {name: rows for name, rows in found.items() if rows is not None and len(rows)}


def _with_groups(
    content: np.ndarray, keys: pl.Series, groups: dict[str, pl.DataFrame], made: dict[str, Any], params: Params
) -> np.ndarray:
    """`made` says how `content` was made, as a manifest does."""
    from sidmill.embed.behaviour import blend_related
    from sidmill.hardware import local_device

    texts = None
    if "queries" in groups:
        queries = groups["queries"].unique("group", maintain_order=True)["query"]
        texts = embed_queries(made, queries, content.shape[1], str(local_device(params)))
        if texts is None:
            log.info("The catalog has no text to embed, so queries count only by the items that they share.")
    logs, weight = list(map(as_log, groups.values())), params.prepare.collaborative_weight
    return blend_related(content, text_hashes(keys, params.seed), logs, texts, weight)


def item_table(catalog: Catalog) -> pl.DataFrame:
    """Each item's key, title and prefix values, and the hashes by which an edit is noticed.

    Every release has `content`. For a text it has only 32 bits, so a text has `text_hash` too.
    """
    texts = catalog.texts
    if catalog.sources:
        hashes = [source.hashes() for source in sorted(catalog.sources, key=lambda source: source.name)]
        content = strong_hashes(pl.Series(np.column_stack(hashes).view(f"V{8 * len(hashes)}")[:, 0].tolist()))
    else:
        content = vector_hashes(np.asarray(catalog.vectors)) if texts is None else text_hashes(texts)
    return catalog.keys.to_frame("key").with_columns(
        *(values.alias(PREFIX + values.name) for values in catalog.prefixes),
        title=pl.lit(None, pl.String) if catalog.titles is None else catalog.titles,
        content=content,
        text_hash=pl.lit(None, pl.UInt64) if texts is None else strong_hashes(texts),
    )
