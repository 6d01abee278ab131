"""`sidmill import`: an LC-Rec or LETTER model as a release, in which every ID that was unique is kept."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from sidmill.catalog.items import Catalog, read_catalog
from sidmill.errors import InputError, quoted
from sidmill.formats.index import Index, catalog_rows, read_index
from sidmill.formats.lcrec import counted_from_one, read_checkpoint
from sidmill.ids import NONE, code_columns, packed, token_text
from sidmill.params import Given
from sidmill.release.builder import Assignment, build
from sidmill.release.content import Content
from sidmill.release.files import check_out
from sidmill.release.release import Release
from sidmill.stages.evaluate import evaluate
from sidmill.stages.prepare import Prepared, prepare
from sidmill.storage import file_hash
from sidmill.tables.files import Address
from sidmill.tokenizer.frozen import Tokenizer
from sidmill.tokenizer.unique import check_capacity, make_unique

log = logging.getLogger("sidmill")

LEAST_AGREEMENT = 0.5  # of an index's first codes with its model's; a true pair agrees on nearly all


def import_checkpoint(
    checkpoint: Path,
    embeddings: Address,
    index: Path | None,
    out: Path,
    settings: Given,
) -> Release:
    """Write the release to `out`. The params of `model` are what `fit --previous` will train with."""
    check_out(out)
    settings = settings.over(
        {"data": {"path": str(embeddings), "interactions": None, "queries": None, "related": None}}
    )
    given, source = settings.parse(), settings.source
    if given.model.prefix_columns or (data := given.data).sources:
        raise InputError(f"{source}: an imported model has no model.prefix_columns or data.sources. Leave them out.")
    tokenizer, catalog = read_checkpoint(checkpoint), read_catalog(data)
    if catalog.vectors is None or catalog.vectors.shape[1] != tokenizer.dimensions:
        held = "text" if catalog.vectors is None else f"vectors of {catalog.vectors.shape[1]} dimensions"
        raise InputError(
            f"{embeddings}: it holds {held}, but {checkpoint} takes vectors of {tokenizer.dimensions}. "
            "Give the embeddings that it was trained on."
        )
    nearest = wanted = tokenizer.encode(np.asarray(catalog.vectors))
    inputs = {"checkpoint": file_hash(checkpoint)}
    published = None
    if index:
        published = _in_catalog_order(read_index(index, data.encoding), catalog, index, embeddings)
        wanted, start = _published_codes(published, nearest, tokenizer, index)
        tokenizer, nearest = counted_from_one(tokenizer) if start else tokenizer, nearest + start
        inputs["index"] = file_hash(index)
    check_capacity(len(catalog), tokenizer.sizes)

    params = replace(settings, source=str(checkpoint)).over({"model": _shape(tokenizer)}).parse()
    prepared = prepare(params, catalog)
    ids = _distinct(tokenizer, prepared, wanted)
    errors = tokenizer.errors(np.asarray(prepared.vectors), ids)
    items, origin = prepared.items, prepared.origin(params)
    origin["inputs"] = origin["inputs"] | inputs
    migration = _migration(items["key"], wanted, published, ids)
    assignment = Assignment(items, ids, nearest, errors, Content.fit(prepared.content, prepared.order))
    release = evaluate(params, prepared, build(tokenizer, assignment, origin, migration=migration))
    release.save(out)
    return release


def _shape(tokenizer: Tokenizer) -> dict[str, Any]:
    *layers, latent_size = [len(bias) for _, bias in tokenizer.encoder]
    return {"kind": "rqvae", "codebook_sizes": list(tokenizer.sizes), "layers": layers, "latent_size": latent_size}


def _in_catalog_order(index: Index, catalog: Catalog, path: Path, embeddings: Address) -> Index:
    if len(index.keys) != len(catalog):
        raise InputError(
            f"{path}: {len(index.keys):,} items, but {embeddings} has {len(catalog):,}. Give the embeddings that the "
            'index was made from. New items can follow with "sidmill add".'
        )
    return index.take(np.argsort(catalog_rows(index.keys, catalog, embeddings)))


def _published_codes(index: Index, nearest: np.ndarray, tokenizer: Tokenizer, path: Path) -> tuple[np.ndarray, int]:
    """The index's codes at the model's levels, and the number from which it counts them: 0 or 1."""
    numbers, levels = index.numbers(), len(tokenizer.sizes)
    if numbers is None:
        raise InputError(f'{path}: each token must hold the number of its code, as "<a_12>" does.')
    lengths = (numbers != NONE).sum(1)
    if lengths.min() != levels:
        raise InputError(
            f"{path}: item {quoted(index.keys[int(lengths.argmin())])} has {lengths.min()} tokens, but the checkpoint "
            f"has {levels} levels. Give the index that was made from this checkpoint."
        )
    agreement = [float(np.mean(numbers[:, 0] == nearest[:, 0] + start)) for start in (0, 1)]
    if max(agreement) < LEAST_AGREEMENT:
        raise InputError(
            f"{path}: only {agreement[0]:.0%} of its first codes are the ones that the checkpoint gives these "
            "embeddings. Give the checkpoint and the embeddings that it was made from, or leave out --index."
        )
    codes, start = numbers[:, :levels], int(np.argmax(agreement))
    if len(outside := np.argwhere(codes >= np.add(tokenizer.sizes, start))):
        row, level = outside[0].tolist()
        raise InputError(
            f"{path}: item {quoted(index.keys[row])} has code {codes[row, level]} at level {level + 1}, where the "
            f"checkpoint has {tokenizer.sizes[level]} codes. Give the index that was made from this checkpoint."
        )
    if start:
        log.info(f"{path}: its codes count from 1. So that they stay as they are, each level gets an unused code 0.")
    return codes, start


def _distinct(tokenizer: Tokenizer, prepared: Prepared, wanted: np.ndarray) -> np.ndarray:
    """`wanted`, but where items share an ID, the one that it fits best keeps it and the others get free ones."""
    vectors, order = np.asarray(prepared.vectors), prepared.order
    by_fit = order[np.argsort(tokenizer.errors(vectors, wanted)[order], kind="stable")]
    keeps = np.zeros(len(wanted), bool)
    keeps[by_fit[np.unique(packed(wanted)[by_fit], return_index=True)[1]]] = True
    ids, moving = wanted.copy(), order[~keeps[order]]
    if len(moving):
        ids[moving] = make_unique(tokenizer, vectors, moving, wanted[moving], wanted[keeps])
    return ids


def _migration(keys: pl.Series, wanted: np.ndarray, published: Index | None, ids: np.ndarray) -> pl.DataFrame:
    """The items whose ID is not the one that they had. An ID that loses its suffix token is among them."""
    changed, old = (ids != wanted).any(1), token_text(ids.shape[1], "_")
    for level in range(ids.shape[1], published.codes.shape[1]) if published else ():
        assert published
        suffixes = published.tokens[level].gather(published.codes[:, level])
        changed, old = changed | (suffixes != "").to_numpy(), old + pl.lit(suffixes)
    table = pl.DataFrame([keys, *code_columns(ids), *code_columns(wanted, "_")])
    return table.select("key", old_id=old, new_id=token_text(ids.shape[1]), reason=pl.lit("collided")).filter(changed)
