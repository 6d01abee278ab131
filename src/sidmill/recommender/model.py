"""The recommender that is kept: its parts, its folder, and its move to another release. Items are rows here."""

import hashlib
import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import polars as pl
import safetensors.numpy
import torch

from sidmill.engine.rng import preserved
from sidmill.errors import InputError
from sidmill.ids.prefixes import code_columns
from sidmill.params.retriever import RecommenderParams
from sidmill.params.section import Section
from sidmill.quantize.tiles import in_parallel
from sidmill.recommender.candidates import FEATURES, Sources
from sidmill.recommender.histories import Histories
from sidmill.recommender.network import Network
from sidmill.recommender.ranker import Ranker
from sidmill.recommender.usage import Usage
from sidmill.release.content import content_from_ids, stored_content
from sidmill.release.files import hashes_of, parquet_bytes
from sidmill.release.lineage import rows_in
from sidmill.release.release import Release, codes_of, table_of
from sidmill.storage import atomic, check_folder, fingerprint, json_bytes, read_json

log = logging.getLogger("sidmill")

FORMAT_VERSION = 1
MANIFEST = "recommender.json"
FILES = ("items.parquet", "content.safetensors", "usage.safetensors", "retriever.safetensors", "ranker.safetensors")
MANY_MOVED = 0.25  # of the items that two releases share

Weights = Mapping[str, np.ndarray]


class Facts(Section):
    release: str  # whose items are recommended
    trained_on: str  # the release that the retriever last learnt
    previous: str | None  # the model that it was carried on from
    codebook_sizes: tuple[int, ...]
    interactions: int  # that it learnt from
    ranker_interactions: int  # in the log when the ranker was trained
    params: RecommenderParams


@dataclass(frozen=True)
class Items:
    """What a model holds of its release, so that it needs no other folder."""

    table: pl.DataFrame  # key and title
    ids: np.ndarray
    content: np.ndarray

    @classmethod
    def of(cls, release: Release) -> "Items":
        if not (content := stored_content(release)):
            log.warning(
                f"Release {release.name} keeps no content vectors, so what its IDs decode to stands in, which "
                "recommends less well. `sidmill fit --previous` makes a release that keeps them."
            )
        table = table_of(release, "ids").select("key").with_columns(table_of(release, "items")["title"])
        return cls(table, release.ids, (content or content_from_ids(release)).vectors)


@dataclass(frozen=True, eq=False)
class Model:
    facts: Facts
    items: Items
    usage: Usage
    retriever: Weights
    ranker: Weights

    @cached_property
    def name(self) -> str:
        """A hash of the facts, the counts and the weights."""
        digest = hashlib.sha256()
        for part in (vars(self.usage), self.retriever, self.ranker):
            for name in sorted(part):
                digest.update(np.ascontiguousarray(part[name]).tobytes())
        return fingerprint([self.facts.model_dump(), digest.hexdigest()])

    def on(self, release: Release) -> "Model":
        """The same weights and counts, for the items and IDs of another release."""
        if release.name == self.facts.release:
            return self
        if (sizes := release.manifest["codebook_sizes"]) != list(self.facts.codebook_sizes):
            raise InputError(
                f"Release {release.name} has codebooks {sizes}, but the recommender knows "
                f"{list(self.facts.codebook_sizes)}. Fit a new recommender."
            )
        rows = rows_in(table_of(release, "ids")["key"], self.items.table)
        if not (known := rows >= 0).any():
            raise InputError(
                f"Release {release.name} has none of the items of the recommender's release, {self.facts.release}. "
                "Fit a new recommender."
            )
        if (moved := (release.ids[known] != self.items.ids[rows[known]]).any(1).mean()) > MANY_MOVED:
            log.warning(
                f"Release {release.name} gives {moved:.0%} of the recommender's items another ID, so it will "
                "recommend less well. Fit it again on this release."
            )
        facts = self.facts.model_copy(update={"release": release.name})
        return replace(self, facts=facts, items=Items.of(release), usage=self.usage.take(rows))

    def rank(self, histories: Histories, count: int, allowed: np.ndarray | None = None) -> np.ndarray:
        """(histories, count) items, best first, and then -1 if the mask `allowed` and the seen filter leave too few."""
        ranked, (sources, ranker) = np.full((len(histories), count), -1), self._loaded
        if not histories.lengths.all():
            popular = sources.most_popular(allowed)[:count]
            ranked[histories.lengths == 0, : len(popular)] = popular
        asking = np.flatnonzero(histories.lengths)
        boost = float(np.log(self.facts.params.new_item_boost))

        @torch.inference_mode()
        def best(part: slice) -> np.ndarray:
            items, features = map(torch.from_numpy, sources.propose(histories[asking[part]], allowed, count))
            scores = (ranker(features) + boost * features[..., FEATURES.index("new")]).masked_fill(items < 0, -np.inf)
            return items.gather(1, scores.topk(min(count, items.shape[1])).indices).numpy()

        parts = sources.parts(histories[asking])
        for part, found in zip(parts, in_parallel(best, parts), strict=True):
            ranked[asking[part], : found.shape[1]] = found
        return ranked

    @cached_property
    def _loaded(self) -> tuple[Sources, Ranker]:
        with preserved():
            ranker = Ranker()
        ranker.load_state_dict(tensors_of(self.ranker))
        return sources_of(self.items, self.facts.codebook_sizes, self.usage, self.retriever, self.facts.params), ranker

    def save(self, path: Path) -> None:
        """Write the model as a new folder, whole or not at all."""
        if (path / MANIFEST).is_file() and Model.load(path).name == self.name:
            return
        check_vacant(path)
        arrays = ({"vectors": self.items.content}, vars(self.usage), self.retriever, self.ranker)
        contents = [
            parquet_bytes(self.items.table.with_columns(code_columns(self.items.ids))),
            *(safetensors.numpy.save(dict(each), {"format_version": str(FORMAT_VERSION)}) for each in arrays),
        ]
        files = dict(zip(FILES, contents, strict=True))
        manifest = {"format_version": FORMAT_VERSION, "name": self.name, **self.facts.model_dump()}
        with atomic(path.resolve()) as draft:
            draft.mkdir()
            for name, content in {**files, MANIFEST: json_bytes(manifest | {"files": hashes_of(files)})}.items():
                (draft / name).write_bytes(content)

    @classmethod
    def load(cls, path: Path) -> "Model":
        folder = path.resolve()  # once, so that a link swapped meanwhile cannot mix two models
        if not (folder / MANIFEST).is_file():
            raise InputError(
                f"{path}: not a recommender, as it has no {MANIFEST}. Give a folder that `sidmill recommender fit` "
                "wrote."
            )
        manifest = read_json(folder / MANIFEST, FORMAT_VERSION)
        name, hashes = manifest.pop("name", None), manifest.pop("files", None)
        files = {each: (folder / each).read_bytes() for each in FILES if (folder / each).is_file()}
        damaged = InputError(f"{path}: a file is missing, edited or damaged. Restore the whole recommender.")
        if len(files) < len(FILES) or hashes_of(files) != hashes:
            raise damaged
        facts, table = Facts.parse(manifest, str(path / MANIFEST)), pl.read_parquet(files[FILES[0]])
        content, usage, retriever, ranker = (safetensors.numpy.load(files.pop(each)) for each in FILES[1:])
        items = Items(table.select("key", "title"), codes_of(table, table.width - 2), content["vectors"])
        if (model := cls(facts, items, Usage(**usage), retriever, ranker)).name != name:
            raise damaged
        return model


def sources_of(
    items: Items, sizes: tuple[int, ...], usage: Usage, retriever: Weights, params: RecommenderParams
) -> Sources:
    with preserved():
        network = Network(items.ids, sizes, params.width, params.layers)
    network.load_state_dict(tensors_of(retriever))
    return Sources(network.eval(), usage, items.content, params.beam, params.filter_seen)


def tensors_of(weights: Weights) -> dict[str, torch.Tensor]:
    return {name: torch.tensor(array) for name, array in weights.items()}


def check_vacant(path: Path) -> None:
    """Refuse a place at which a model cannot be written."""
    check_folder(path)
    if path.exists() and any(path.iterdir()):
        held = "another recommender, which is never changed" if (path / MANIFEST).exists() else "other files"
        raise InputError(f"{path} holds {held}. Choose a new or empty folder.")
