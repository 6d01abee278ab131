"""A release: the IDs of one catalog, and the tokenizer that gives IDs to new items."""

import json
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from sidmill.errors import InputError
from sidmill.ids.prefixes import level_columns
from sidmill.params.data import EncoderParams
from sidmill.release.files import (
    FORMAT_VERSION,
    MANIFEST,
    METRICS,
    TOKENIZER,
    Manifest,
    read_folder,
    read_tokenizer,
    write_folder,
)
from sidmill.storage import read_json

if TYPE_CHECKING:
    from sidmill.quantize.tokenizer import Tokenizer

MODEL = "model.json"  # beside a tokenizer that is not in a release: it names the text encoder


class Release:
    """Made by `sidmill.fit` or `sidmill.load`, and never changed.

    `keys` and `ids` are in step: `ids[n]` holds the codes of the item `keys[n]`. `release[key]` gives them too.
    """

    def __init__(self, manifest: Manifest, files: Mapping[str, bytes]) -> None:
        self.manifest, self._files = manifest, files

    @property
    def name(self) -> str:
        """A hash of the IDs, the tokenizer and the parent."""
        return self.manifest["name"]

    @cached_property
    def keys(self) -> list[str]:
        return self._ids["key"].to_list()

    @cached_property
    def ids(self) -> np.ndarray:
        """(items, levels) integer codes, distinct for every item."""
        ids = codes_of(self._ids, len(self.manifest["codebook_sizes"]))
        ids.flags.writeable = False
        return ids

    @cached_property
    def metrics(self) -> dict[str, Any]:
        return json.loads(self._files[METRICS])

    def __len__(self) -> int:
        return self.manifest["items"]

    def __getitem__(self, key: str | int) -> tuple[int, ...]:
        return tuple(self.ids[self._rows[str(key)]].tolist())

    def __contains__(self, key: object) -> bool:
        return str(key) in self._rows

    def __iter__(self) -> Any:
        return iter(self.keys)

    def __repr__(self) -> str:
        return f"<Release {self.name}: {len(self):,} items, codebooks {self.manifest['codebook_sizes']}>"

    def encode(self, vectors_or_texts: Any) -> np.ndarray:
        """The nearest codes of vectors or texts: (N, levels), or (levels,) for a single one.

        These are not IDs yet, as another item may have them. `sidmill add` gives new items IDs of their own.
        """
        return nearest_codes(tokenizer_of(self), self.manifest["encoder"], vectors_or_texts, f"release {self.name}")

    def save(self, path: str | Path) -> None:
        """Write the release as a new folder, whole or not at all."""
        write_folder(Path(path), self.manifest, self._files)

    @cached_property
    def _ids(self) -> pl.DataFrame:
        return pl.read_parquet(self._files["ids.parquet"])

    @cached_property
    def _rows(self) -> dict[str, int]:
        return {key: row for row, key in enumerate(self.keys)}

    @cached_property
    def _tokenizer(self) -> "Tokenizer":
        return read_tokenizer(self._files[TOKENIZER])


def load(path: str | Path) -> Release:
    """Open the release in the folder `path`, and check each of its files against the manifest."""
    return Release(*read_folder(Path(path)))


def load_tokenizer_only(path: str | Path) -> Release:
    """A release that can encode, and do nothing else. The files of its items, which may be huge, are not read."""
    return Release(*read_folder(Path(path), [TOKENIZER]))


def load_predictor(folder: Path) -> Callable[[Any], np.ndarray]:
    """For MLflow: the function from a batch of vectors or texts to the codes that a release or a best model gives."""
    encoder = read_json(folder / (MODEL if (folder / MODEL).exists() else MANIFEST), FORMAT_VERSION)["encoder"]
    tokenizer = read_tokenizer((folder / TOKENIZER).read_bytes())
    return lambda given: np.atleast_2d(nearest_codes(tokenizer, encoder, given, "this model"))


def table_of(release: Release, name: str) -> pl.DataFrame:
    """The table "ids", "items", "retired" or "migration". The rows of "items" are in step with those of "ids"."""
    return release._ids if name == "ids" else pl.read_parquet(release._files[f"{name}.parquet"])


def file_of(release: Release, name: str) -> bytes:
    return release._files[name]


def tokenizer_of(release: Release) -> "Tokenizer":
    return release._tokenizer


def codes_of(table: pl.DataFrame, levels: int, prefix: str = "") -> np.ndarray:
    return table.select(prefix + name for name in level_columns(levels)).to_numpy().astype(np.int64, order="C")


def nearest_codes(tokenizer: "Tokenizer", encoder: Mapping[str, Any] | None, given: Any, model: str) -> np.ndarray:
    """`Release.encode`, for any tokenizer and its text encoder. `model` names them in an error."""
    from sidmill.catalog.text import clean
    from sidmill.catalog.vectors import checked

    if hasattr(given, "columns"):  # a data frame: a column for each dimension, or one of texts or of vectors
        given = np.asarray(given)
    if getattr(given, "ndim", 0) == 2 and given.shape[1] == 1 and np.asarray(given).dtype.kind in "OU":
        given = list(given[:, 0])
    if not isinstance(given, str) and len(given) == 0:
        return np.empty((0, len(tokenizer.sizes)), np.int64)
    first = given if isinstance(given, str) else next(iter(given))
    if isinstance(given, str) or (not isinstance(first, str) and np.ndim(first) == 0):
        single = given[None] if hasattr(given, "detach") else [given]
        return nearest_codes(tokenizer, encoder, single, model)[0]
    if isinstance(first, str):
        if not all(isinstance(text, str) for text in given):
            raise InputError("encode: give texts or vectors, not a mix of texts and other values.")
        texts = clean(pl.Series(list(given), dtype=pl.String))
        return tokenizer.encode(_embed(texts, encoder, tokenizer.dimensions, model))
    vectors = checked(list(given) if getattr(given, "ndim", 2) == 1 else given, "vectors")
    _check_width(vectors.shape[1], tokenizer.dimensions, "vectors", model)
    return tokenizer.encode(vectors)


def embed_for(
    release: Release, texts: Sequence[str] | pl.Series, cache: Path | None = None, device: str = "cpu"
) -> np.ndarray:
    """`texts` as vectors, by the very encoder that made the release."""
    manifest = release.manifest
    return _embed(texts, manifest["encoder"], manifest["dimensions"], f"release {release.name}", cache, device)


def _embed(
    texts: Sequence[str] | pl.Series,
    encoder: Mapping[str, Any] | None,
    dimensions: int,
    model: str,
    cache: Path | None = None,
    device: str = "cpu",
) -> np.ndarray:
    from sidmill.catalog.embed import embed

    if not encoder:
        raise InputError(
            f"{model.capitalize()} was made from vectors, so it has no text encoder. "
            f"Give vectors of {dimensions} dimensions from the same source."
        )
    return embed(texts, EncoderParams.parse(encoder, MANIFEST), cache, device)


def check_dimensions(release: Release, dimensions: int, source: str) -> None:
    _check_width(dimensions, release.manifest["dimensions"], source, f"release {release.name}")


def _check_width(given: int, wanted: int, source: str, model: str) -> None:
    if given != wanted:
        raise InputError(
            f"{source}: {given} dimensions, but {model} has {wanted}. Use the encoder that it was made with."
        )
