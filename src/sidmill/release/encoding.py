"""Read, embed and encode items as a release did its own.

A `manifest` here is a release's, or the part of one that is stored beside a tokenizer that is not in a release.
"""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from sidmill.catalog.items import Catalog, ReadOptions, read_catalog
from sidmill.catalog.rules import stored_rules
from sidmill.catalog.sources import TEXT, text_source
from sidmill.embed.fusion import fuse
from sidmill.embed.texts import embed
from sidmill.errors import InputError
from sidmill.ids import prefix_codes
from sidmill.params.data import DataParams, EncoderParams, SourceParams
from sidmill.release.files import MANIFEST
from sidmill.storage import user_cache
from sidmill.tables.matrices import checked
from sidmill.tables.table import from_frame, is_frame
from sidmill.tables.text import clean, without_cut_tag
from sidmill.tokenizer.frozen import Tokenizer

if TYPE_CHECKING:
    from sidmill.release.release import Release


def read_options(manifest: Mapping[str, Any], stored_keys: pl.Series | None) -> ReadOptions:
    """All that a release has settled of how its catalog is read."""
    return ReadOptions(
        prefix_columns=[each["column"] for each in manifest["prefixes"]],
        rules=stored_rules(manifest),
        before=DataParams.parse(manifest["params"]["data"], MANIFEST),
        sources=manifest["sources"],
        columns=manifest["columns"],
        stored_keys=stored_keys,
    )


def item_keys(release: "Release") -> Catalog:
    """A release's items, as far as the reader of a file that names them needs."""
    column = next(iter(release.manifest["columns"].get("key", ())), None)
    return Catalog(release.table("ids")["key"], positional=release.manifest["positional"], key_column=column)


def stored_encoder(manifest: Mapping[str, Any]) -> dict[str, Any]:
    """The params of its encoder. Beside them it repeats the version of its rules, which is no param."""
    return {name: value for name, value in (manifest["encoder"] or {}).items() if name != "version"}


def read_like(
    manifest: Mapping[str, Any],
    data: DataParams,
    given: Any = None,
    keys: Any = None,
    prefixed: bool = True,
    stored_keys: pl.Series | None = None,
) -> Catalog:
    """Read a catalog by the rules, sources and columns of a release, where `data` names no others."""
    options = read_options(manifest, stored_keys)
    data = like_release(data, options, filtered=False)
    return read_catalog(data, given, keys, options if prefixed else replace(options, prefix_columns=()))


def like_release(data: DataParams, options: ReadOptions, filtered: bool) -> DataParams:
    """`data` with a release's sources and first key. If `filtered`, with its filter too, unless `data` sets one."""
    marks = {name: each.decimal_mark for name, each in (data.sources or {}).items()}
    sources = {
        each["name"]: SourceParams(weight=each["weight"], decimal_mark=marks.get(each["name"]))
        for each in options.sources
    }
    first_key = options.before.first_key if data.first_key is None else data.first_key
    kept = options.before.filter if filtered and "filter" not in data.model_fields_set else data.filter
    return data.model_copy(update={"sources": sources or None, "first_key": first_key, "filter": kept})


def nearest_codes(tokenizer: Tokenizer, manifest: Mapping[str, Any], given: Any, model: str) -> np.ndarray:
    """`Release.encode`, for any tokenizer. `model` names it in an error."""
    if is_frame(given) and (manifest["prefixes"] or manifest["sources"]):
        rows = from_frame(given, "items").frame.with_row_index("(row)")
        return codes_for(tokenizer, manifest, read_like(manifest, DataParams(key_column="(row)"), rows), model)
    if hasattr(given, "columns"):  # a data frame: a column for each dimension, or one of texts or of vectors
        given = np.asarray(given)
    if getattr(given, "ndim", 0) == 2 and given.shape[1] == 1 and np.asarray(given).dtype.kind in "OU":
        given = list(given[:, 0])
    if not isinstance(given, str) and len(given) == 0:
        return np.empty((0, len(manifest["prefixes"]) + len(tokenizer.sizes)), np.int64)
    first = given if isinstance(given, str) else next(iter(given))
    if isinstance(given, str) or (not isinstance(first, str) and np.ndim(first) == 0):
        single = given[None] if hasattr(given, "detach") else [given]
        return nearest_codes(tokenizer, manifest, single, model)[0]
    if isinstance(first, str):
        if not all(isinstance(text, str) for text in given):
            raise InputError("encode: give texts or vectors, not a mix of texts and other values.")
        texts = clean(pl.Series(list(given), dtype=pl.String))
        texts = without_cut_tag(texts) if stored_rules(manifest).cut_tags else texts
        return codes_for(tokenizer, manifest, Catalog(texts, texts), model)
    vectors = checked(list(given) if getattr(given, "ndim", 2) == 1 else given, "vectors")
    return codes_for(tokenizer, manifest, Catalog(pl.Series(), vectors=vectors, name="vectors"), model)


def codes_for(tokenizer: Tokenizer, manifest: Mapping[str, Any], catalog: Catalog, model: str) -> np.ndarray:
    """The codes of the items' prefixes, and then their nearest codes."""
    known = manifest["prefixes"]
    if len(catalog.prefixes) != len(known):
        names = ", ".join(repr(each["column"]) for each in known)
        raise InputError(
            f"The IDs of {model} start with the prefix columns {names}. Give each item's values of them too."
        )
    codes, found = prefix_codes(catalog.prefixes, known)
    for old, now in zip(known, found, strict=True):
        if new := now["values"][len(old["values"]) :]:
            raise InputError(f"{old['column']!r} has no value {new[0]!r} in {model}. `sidmill add` gives it a code.")
    vectors = vectors_for(manifest, catalog, tokenizer.dimensions, model, device=str(tokenizer.device or "cpu"))
    return np.column_stack([*codes, tokenizer.encode(vectors)]) if codes else tokenizer.encode(vectors)


def vectors_for(
    manifest: Mapping[str, Any],
    catalog: Catalog,
    dimensions: int,
    model: str,
    cache: Path | None = None,
    device: str = "cpu",
    query: bool = False,
) -> np.ndarray:
    """The items' vectors, made as a release's own were. Text alone stands for an item that has no other source."""
    vectors, plans = catalog.vectors, manifest["sources"]
    encoder, rules = EncoderParams.parse(stored_encoder(manifest), MANIFEST), stored_rules(manifest)
    text = [each for each in plans if each["kind"] == "text"]
    if catalog.texts is not None and not (text if plans else manifest["encoder"]):
        raise InputError(
            f"{model.capitalize()} was made from {'other sources' if plans else 'vectors'}, so it has no text encoder. "
            f"Give vectors of {dimensions} dimensions from the same source."
        )
    if vectors is None and not plans:
        vectors = embed(catalog.texts, encoder, cache, device, query, rules)  # type: ignore[arg-type]
    elif vectors is None:
        name = next((each["name"] for each in text if each["name"] == TEXT), text and text[0]["name"])
        sources = catalog.sources or [text_source(name, "text", 1, catalog.texts)]  # type: ignore[arg-type]
        vectors = fuse(sources, encoder, plans, cache, device, query, rules)[0]
    _check_width(vectors.shape[1], dimensions, catalog.name, model)
    return np.asarray(vectors)


def embed_for(
    release: "Release", catalog: Catalog, cache: Path | None = None, device: str = "cpu", query: bool = False
) -> np.ndarray:
    return vectors_for(
        release.manifest, catalog, release.manifest["dimensions"], f"release {release.name}", cache, device, query
    )


def embed_queries(
    manifest: Mapping[str, Any], queries: pl.Series, dimensions: int, device: str = "cpu"
) -> np.ndarray | None:
    """Their vectors, or None if the items were not made from text."""
    if not manifest["encoder"] or "text" not in ({each["kind"] for each in manifest["sources"]} or {"text"}):
        return None
    cache = user_cache("embeddings")
    return vectors_for(manifest, Catalog(queries, queries), dimensions, "the release", cache, device, query=True)


def query_codes(release: "Release", queries: pl.Series) -> np.ndarray | None:
    """Their nearest codes, with no prefix, or None if the items were not made from text."""
    vectors = embed_queries(release.manifest, queries, release.manifest["dimensions"])
    return None if vectors is None else release.tokenizer.encode(vectors)


def check_dimensions(release: "Release", dimensions: int, source: str) -> None:
    _check_width(dimensions, release.manifest["dimensions"], source, f"release {release.name}")


def _check_width(given: int, wanted: int, source: str, model: str) -> None:
    if given != wanted:
        raise InputError(
            f"{source}: {given} dimensions, but {model} has {wanted}. Use the encoder that it was made with."
        )
