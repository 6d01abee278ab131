"""`sidmill audit`: the figures and the verdict for a release or for anyone's index."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from sidmill.catalog.interactions import read_interactions
from sidmill.catalog.items import Catalog, read_catalog
from sidmill.catalog.source import Address
from sidmill.errors import InputError
from sidmill.evaluate.audit import faults
from sidmill.evaluate.verdict import verdict
from sidmill.formats.index import Index, read_index, rows_of
from sidmill.formats.trie import vocabulary
from sidmill.params import Params
from sidmill.release.release import Release, embed_for, load, prefix_levels, read_like, table_of
from sidmill.storage import user_cache


def audit(
    path: Path, embeddings: Address | None, interactions: Address | None, params: Params, recommend: bool = False
) -> dict[str, Any]:
    """A release's stored metrics are included, except those that the given files let it measure anew."""
    if recommend and not interactions:
        raise InputError("--recommend trains on users' histories. Give them with --interactions.")
    release = load(path) if path.is_dir() else None
    index = _index_of(release) if release else read_index(path, params.data.encoding)
    titles = table_of(release, "items")["title"] if release else None
    given = {"path": str(embeddings or path), "interactions": interactions and str(interactions)}
    data = params.data.model_copy(update=given)
    vectors = None
    if embeddings:
        catalog = read_like(release.manifest, data, prefixed=False) if release else read_catalog(data)
        rows = rows_of(index.keys, catalog, embeddings)
        order = np.argsort(rows)  # the file's order, so that the figures do not depend on the index's
        index, rows = index.take(order), rows[order]
        titles = None if catalog.titles is None else catalog.titles.gather(rows)
        vectors = _vectors(catalog, rows, release, params)
    used = read_interactions(data, replace(catalog, keys=index.keys) if embeddings else index.keys)

    found = {name: value for name, value in release.metrics.items() if name != "format_version"} if release else {}
    found |= faults(index, release.manifest["codebook_sizes"] if release else None, titles, found.get("spare_codes"))
    if vectors is not None or used is not None:
        found |= _quality(index.codes, vectors, used, found.get("baselines", {}))
    if recommend:
        found["recommendation"] = _recommendation(index.codes, used, params)
    judged = found["codebook_sizes"][: -1 if found["last_level_counts"] else None]
    return found | {"verdict": asdict(verdict(found, judged, prefix_levels(release) if release else 0))}


def _index_of(release: Release) -> Index:
    return Index(table_of(release, "ids")["key"], release.ids, [pl.Series(level) for level in vocabulary(release)])


def _vectors(catalog: Catalog, rows: np.ndarray, release: Release | None, params: Params) -> np.ndarray:
    """The vectors of `rows`. Text is embedded by the release's encoder, or else by the one in the params."""
    if catalog.vectors is not None:
        return np.asarray(catalog.vectors if len(rows) == len(catalog) else catalog.vectors[rows])
    from sidmill.catalog.embed import embed
    from sidmill.catalog.sources import fuse

    catalog, cache = catalog.take(rows), user_cache("embeddings")
    if release and (release.manifest["encoder"] or catalog.sources):
        return embed_for(release, catalog, cache)
    if catalog.texts is None:
        return fuse(catalog.sources, params.encoder, None, cache, "cpu")[0]
    return embed(catalog.texts, params.encoder, cache)


def _recommendation(codes: np.ndarray, interactions: pl.DataFrame | None, params: Params) -> dict[str, Any]:
    """Training lies in the user's cache, so the same audit resumes, and is not repeated once it has finished."""
    from sidmill.stages.recommend import recommend

    return recommend(codes, interactions, params, user_cache("retrievers"))


def _quality(
    codes: np.ndarray, vectors: np.ndarray | None, interactions: pl.DataFrame | None, stored: dict[str, Any]
) -> dict[str, Any]:
    """The figures that the files allow. Of the `stored` baselines, those for a file that was not given stay."""
    from sidmill.evaluate.baselines import baselines  # these import torch
    from sidmill.evaluate.quality import next_item_recall, score

    kept = {name: value for name, value in stored.items() if interactions is None or name == "neighbour_recall"}
    found = {"baselines": kept | baselines(vectors, codes, interactions)}
    if vectors is not None:
        return score(vectors, codes, interactions) | found
    assert interactions is not None
    recall = next_item_recall(interactions, codes)
    return found if recall is None else {"next_item_recall": round(recall, 4)} | found
