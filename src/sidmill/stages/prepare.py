"""Prepare: from the user's files to items, vectors and a held-out split."""

import logging
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from sidmill.catalog.embed import embed, encoder_revision
from sidmill.catalog.hashes import shuffled, strong_hashes, text_hashes, vector_hashes
from sidmill.catalog.images import image_revision
from sidmill.catalog.interactions import read_interactions
from sidmill.catalog.items import Catalog, Reading, read_catalog
from sidmill.catalog.limits import MAX_VALUE
from sidmill.catalog.sources import fuse, weights_of
from sidmill.catalog.split import TRAIN, roles
from sidmill.errors import InputError
from sidmill.params import Params
from sidmill.params.data import INPUT_VERSION, EncoderParams
from sidmill.release.files import Origin
from sidmill.release.lineage import PREFIX
from sidmill.release.release import Release
from sidmill.stages.identity import input_hashes, recorded
from sidmill.storage import atomic, read_json, user_cache, write_json

log = logging.getLogger("sidmill")

FORMAT_VERSION = 1
MOST_HELD_OUT = 20_000


@dataclass(frozen=True)
class Prepared:
    """A catalog, ready to train on. Everything is in the order of the user's file."""

    items: pl.DataFrame  # those of `item_table`, with `uses`: their training interactions
    vectors: np.ndarray  # what the IDs are made from: the content, blended with behaviour if there are interactions
    content: np.ndarray  # what they are judged on; the same array if nothing was blended
    order: np.ndarray  # the rows, shuffled by a seeded hash of their keys; the held-out ones come last
    interactions: pl.DataFrame | None
    source: str  # what to call the catalog in a message
    encoder: dict[str, Any] | None
    positional: bool
    heldout: int
    inputs: dict[str, str]  # hashes
    input_version: int = 1
    sources: list[dict[str, Any]] = field(default_factory=list)  # as `fuse` describes them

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
        return Origin(
            positional=self.positional,
            encoder=self.encoder,
            inputs=self.inputs,
            params=recorded(params),
            input_version=self.input_version,
            sources=self.sources,
        )

    def save(self, folder: Path) -> None:
        with atomic(folder) as draft:
            draft.mkdir()
            self.items.with_columns(order=pl.Series(self.order)).write_parquet(draft / "items.parquet")
            np.save(draft / "vectors.npy", self.vectors)
            if self.content is not self.vectors:
                np.save(draft / "content.npy", self.content)
            if self.interactions is not None:
                self.interactions.write_parquet(draft / "interactions.parquet")
            names = ("source", "encoder", "positional", "heldout", "inputs", "input_version", "sources")
            facts = {name: getattr(self, name) for name in names}
            write_json(draft / "prepared.json", {"format_version": FORMAT_VERSION, **facts})

    @classmethod
    def load(cls, folder: Path) -> "Prepared":
        facts = read_json(folder / "prepared.json", FORMAT_VERSION)
        items, used = pl.read_parquet(folder / "items.parquet"), folder / "interactions.parquet"
        vectors = np.load(folder / "vectors.npy", mmap_mode="r")
        content = np.load(folder / "content.npy", mmap_mode="r") if (folder / "content.npy").exists() else vectors
        interactions = pl.read_parquet(used) if used.exists() else None
        return cls(items.drop("order"), vectors, content, items["order"].to_numpy(writable=True), interactions, **facts)


def read_items(params: Params, parent: Release | None, given: Any = None, keys: Any = None) -> Catalog:
    """The catalog that `params` name, or the one `given`, read by the rules of the release that it is to follow."""
    data, kinds = (
        params.data,
        {each["name"]: each["kind"] for each in parent.manifest.get("sources", ())} if parent else {},
    )
    if data.sources:  # a column's kind is told once, as its values on another day might suggest another
        known = {
            name: each.model_copy(update={"kind": each.kind or kinds.get(name)}) for name, each in data.sources.items()
        }
        data = data.model_copy(update={"sources": known})
    return read_catalog(data, given, keys, Reading(params.model.prefix_columns, _version(params, parent) == 1))


def _version(params: Params, parent: Release | None) -> int:
    return params.encoder.version or (parent.manifest.get("input_version", 1) if parent else INPUT_VERSION)


def pinned_encoder(catalog: Catalog, params: EncoderParams, version: int = INPUT_VERSION) -> dict[str, Any] | None:
    """`params` with the revision of each model that the catalog needs, or None if it needs none."""
    kinds = {source.kind for source in catalog.sources} | ({"text"} if catalog.texts is not None else set())
    pins = {"revision": encoder_revision(params)} if "text" in kinds else {}
    pins |= {"image_revision": image_revision(params)} if "image" in kinds else {}
    return params.model_dump() | pins | {"version": version} if pins else None


def prepare(
    params: Params, catalog: Catalog | None = None, parent: Release | None = None, log_table: Any = None
) -> Prepared:
    """Read the files that `params` name, or take `catalog` as read, and `log_table` for the interactions.

    A `parent` gives only what stays the same from release to release: the rules of reading, and each source's scale.
    """
    catalog = read_items(params, parent) if catalog is None else catalog
    interactions, version = read_interactions(params.data, catalog, log_table), _version(params, parent)
    encoder = pinned_encoder(catalog, params.encoder, version)
    sources: list[dict[str, Any]] = []
    if catalog.vectors is not None:
        content = catalog.vectors
        if 0 < (largest := float(abs(content[:: -(-len(content) // 1000)]).max())) < 1 / MAX_VALUE:
            raise InputError(f"{catalog.name}: values of {largest:.0e} are too small to square. Scale them up.")
    else:
        from sidmill.hardware import local_device

        models, device = params.encoder.model_copy(update={"version": version}), str(local_device(params))
        if catalog.texts is not None:
            content = embed(catalog.texts, models, user_cache("embeddings"), device)
        else:
            before = parent.manifest.get("sources", []) if parent else []
            same = weights_of(before) == weights_of(map(vars, catalog.sources))
            content, sources = fuse(catalog.sources, models, before if same else None, user_cache("embeddings"), device)

    items = item_table(catalog)
    vectors, uses = content, np.zeros(len(catalog), np.int64)
    if interactions is not None:
        training = interactions.filter(roles(interactions, params.prepare.split) == TRAIN)
        uses = np.bincount(training["item"].to_numpy(), minlength=len(catalog))
        if weight := params.prepare.collaborative_weight:
            from sidmill.catalog.behaviour import blend
            from sidmill.hardware import local_device

            vectors = blend(content, text_hashes(catalog.keys, params.seed), training, weight, local_device(params))
            log.info(
                f"Blended in {len(training):,} interactions, on {np.count_nonzero(uses):,} items. "
                f"Another {len(interactions) - len(training):,} are held out."
            )
    return Prepared(
        items.with_columns(uses=uses),
        vectors,
        content,
        shuffled(catalog.keys, params.seed),
        interactions,
        source=catalog.name,
        encoder=encoder,
        positional=catalog.positional,
        heldout=min(int(params.prepare.holdout * len(catalog)), MOST_HELD_OUT),
        inputs=input_hashes(items, interactions),
        input_version=version,
        sources=sources,
    )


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
