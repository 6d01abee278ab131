"""`sidmill audit`: the figures and the verdict for a release or for anyone's index."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from sidmill.catalog.interactions import read_interactions
from sidmill.catalog.items import Catalog, read_catalog
from sidmill.catalog.log import Log
from sidmill.catalog.related import read_queries
from sidmill.errors import InputError
from sidmill.evaluate.audit import faults
from sidmill.evaluate.verdict import verdict
from sidmill.formats.index import Index, catalog_rows, read_index
from sidmill.ids import vocabulary
from sidmill.params import Params
from sidmill.release.encoding import embed_for, item_keys, query_codes, read_like
from sidmill.release.keys import stored_keys
from sidmill.release.lineage import rows_in
from sidmill.release.release import Release, load, prefix_levels
from sidmill.release.scratch import codes_before_last_orders
from sidmill.storage import user_cache
from sidmill.tables.files import Address


def audit(
    path: Path, embeddings: Address | None, interactions: Address | None, params: Params, recommend: bool = False
) -> dict[str, Any]:
    """A release's stored metrics are included, except those that the given files let it measure anew."""
    if recommend and not interactions:
        raise InputError("--recommend trains on users' histories. Give them with --interactions.")
    release = load(path) if path.is_dir() else None
    index = _as_index(release) if release else read_index(path, params.data.encoding)
    titles = release.table("items")["title"] if release else None
    given = {"path": str(embeddings or path), "interactions": interactions and str(interactions)}
    data = params.data.model_copy(update=given)
    vectors = None
    if embeddings:
        catalog = (
            read_like(release.manifest, data, prefixed=False, stored_keys=stored_keys(release))
            if release
            else read_catalog(data)
        )
        rows = catalog_rows(index.keys, catalog, embeddings)
        order = np.argsort(rows)  # the file's order, so that the figures do not depend on the index's
        index, rows = index.take(order), rows[order]
        titles = None if catalog.titles is None else catalog.titles.gather(rows)
        vectors = _vectors(catalog, rows, release, params)
    items = replace(catalog, keys=index.keys) if embeddings else index.keys
    used = read_interactions(data, items, stored=release.manifest["log"] if release else None)

    queries = read_queries(data, item_keys(release) if release else Catalog(index.keys))

    found = {name: value for name, value in release.metrics.items() if name != "format_version"} if release else {}
    found |= faults(index, release.manifest["codebook_sizes"] if release else None, titles, found.get("spare_codes"))
    unseen, by_release = index.codes, used
    if release and used is not None:  # with embeddings, the items here are in another order than the release's
        places = rows_in(index.keys, release.table("ids"))
        by_release = replace(used, events=used.events.with_columns(item=places[used.item]))
        unseen = codes_before_last_orders(release, by_release)[places]
    if vectors is not None or used is not None:
        found |= _quality(index.codes, unseen, vectors, used, found.get("baselines", {}))
    if queries is not None:
        from sidmill.evaluate.queries import query_figures

        # A query has no values for prefix columns, so a release is judged by the levels after those.
        codes = release.ids[:, prefix_levels(release) :] if release else index.codes
        found["queries"] = query_figures(queries, codes, lambda texts: query_codes(release, texts) if release else None)
    if recommend:
        found["recommendation"] = _recommendation(release or index.codes, by_release, params)
    judged = found["codebook_sizes"][: -1 if found["last_level_counts"] else None]
    return found | {"verdict": asdict(verdict(found, judged, prefix_levels(release) if release else 0))}


def _as_index(release: Release) -> Index:
    levels = vocabulary(release.manifest["codebook_sizes"])
    return Index(release.table("ids")["key"], release.ids, [pl.Series(level) for level in levels])


def _vectors(catalog: Catalog, rows: np.ndarray, release: Release | None, params: Params) -> np.ndarray:
    """The vectors of `rows`. Text is embedded by the release's encoder, or else by the one in the params."""
    if catalog.vectors is not None:
        return np.asarray(catalog.vectors if len(rows) == len(catalog) else catalog.vectors[rows])
    from sidmill.embed.fusion import fuse
    from sidmill.embed.texts import embed

    catalog, cache = catalog.take(rows), user_cache("embeddings")
    if release and (release.manifest["encoder"] or catalog.sources):
        return embed_for(release, catalog, cache)
    if catalog.texts is None:
        return fuse(catalog.sources, params.encoder, None, cache, "cpu")[0]
    return embed(catalog.texts, params.encoder, cache)


def _recommendation(ids: Release | np.ndarray, interactions: Log | None, params: Params) -> dict[str, Any]:
    """Training lies in the user's cache, so the same audit resumes, and is not repeated once it has finished."""
    from sidmill.recommender.audit import audit_ids

    return audit_ids(ids, interactions, params, user_cache("retrievers"))


def _quality(
    codes: np.ndarray, unseen: np.ndarray, vectors: np.ndarray | None, interactions: Log | None, stored: dict[str, Any]
) -> dict[str, Any]:
    """The figures that the files allow. Of the `stored` baselines, those for a file that was not given stay."""
    from sidmill.evaluate.baselines import baselines  # these import torch
    from sidmill.evaluate.quality import next_item_recall, score

    kept = {name: value for name, value in stored.items() if interactions is None or name == "neighbour_recall"}
    found = {"baselines": kept | baselines(vectors, codes, interactions, unseen)}
    if vectors is not None:
        return score(vectors, codes, interactions, unseen=unseen) | found
    assert interactions is not None
    recall = next_item_recall(interactions, unseen)
    return found if recall is None else {"next_item_recall": round(recall, 4)} | found
