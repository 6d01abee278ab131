"""A release: the IDs of one catalog, and the tokenizer that gives IDs to new items."""

import json
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from sidmill.catalog.columns import quoted
from sidmill.errors import InputError
from sidmill.ids.prefixes import level_columns, prefix_codes, tokens
from sidmill.ids.tree import Tree
from sidmill.params.data import DataParams, EncoderParams, SourceParams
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
from sidmill.release.parsing import parse_id
from sidmill.storage import read_json

if TYPE_CHECKING:
    from sidmill.catalog.items import Catalog
    from sidmill.quantize.tokenizer import Tokenizer

MODEL = "model.json"  # beside a tokenizer that is not in a release: it says how items become vectors

Made = Mapping[str, Any]  # a manifest, or what MODEL holds of one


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

    def tokens(self, key: str | int) -> list[str]:
        """An item's ID as tokens, such as `["<a_12>", "<b_3>", "<c_250>"]`."""
        if key in self:
            return tokens(self[key])
        retired = str(key) in set(table_of(self, "retired")["key"])
        advice = "It was retired when it left the catalog." if retired else f"Its keys are like {quoted(self.keys[0])}."
        raise InputError(f"Release {self.name} has no item {quoted(str(key))}. {advice}")

    def key(self, tokens_or_codes: str | Iterable[str | int]) -> str:
        """The key of the item with this ID, given as text, as a list of tokens or as a list of codes."""
        given: Any = tokens_or_codes.tolist() if hasattr(tokens_or_codes, "tolist") else tokens_or_codes
        text = " ".join(map(str, given)) if isinstance(given, Iterable) and not isinstance(given, str) else str(given)
        codes, levels = parse_id(text, self.manifest["codebook_sizes"]), self.ids.shape[1]
        if len(codes) < levels:
            raise InputError(f"{quoted(text)} is only the start of an ID. Those of this release have {levels} tokens.")
        if len(rows := self._tree.rows(codes)):
            return self.keys[rows[0]]
        raise InputError(f"No item of release {self.name} has the ID {''.join(tokens(codes))}.{self._fate(codes)}")

    def encode(self, vectors_or_texts: Any) -> np.ndarray:
        """The nearest codes of vectors or texts: (N, levels), or (levels,) for a single one.

        These are not IDs yet, as another item may have them. `sidmill add` gives new items IDs of their own.
        A release with prefix columns takes a table that has them, and one with several sources may.
        """
        return nearest_codes(tokenizer_of(self), self.manifest, vectors_or_texts, f"release {self.name}")

    def save(self, path: str | Path) -> None:
        """Write the release as a new folder, whole or not at all."""
        write_folder(Path(path), self.manifest, self._files)

    def _fate(self, codes: list[int]) -> str:
        """A sentence on the item that once had this ID, or else ""."""
        retired = table_of(self, "retired")
        if len(keys := retired["key"].filter((codes_of(retired, len(codes)) == codes).all(1))):
            return f" It was retired with {'its item' if keys[0] is None else f'the item {quoted(keys[0])}'}."
        moves = table_of(self, "migration").filter(old_id="".join(tokens(codes)))
        return f" The item {quoted(moves['key'][0])} moved from it to {moves['new_id'][0]}." if len(moves) else ""

    @cached_property
    def _tree(self) -> Tree:
        return Tree(self.ids)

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
    made = read_json(folder / (MODEL if (folder / MODEL).exists() else MANIFEST), FORMAT_VERSION)
    tokenizer = read_tokenizer((folder / TOKENIZER).read_bytes())
    images = any(source["kind"] == "image" for source in made.get("sources", ()))

    def predict(given: Any) -> np.ndarray:
        if images and hasattr(given, "columns"):  # a request must not make the server open files or addresses
            raise InputError("This model has an image source, so it takes only vectors or texts, and no table.")
        return np.atleast_2d(nearest_codes(tokenizer, made, given, "this model"))

    return predict


def table_of(release: Release, name: str) -> pl.DataFrame:
    """The table "ids", "items", "retired" or "migration". The rows of "items" are in step with those of "ids"."""
    return release._ids if name == "ids" else pl.read_parquet(release._files[f"{name}.parquet"])


def file_of(release: Release, name: str) -> bytes:
    return release._files[name]


def tokenizer_of(release: Release) -> "Tokenizer":
    return release._tokenizer


def codes_of(table: pl.DataFrame, levels: int, prefix: str = "") -> np.ndarray:
    return table.select(prefix + name for name in level_columns(levels)).to_numpy().astype(np.int64, order="C")


def prefix_levels(release: Release) -> int:
    """How many of its levels come from prefix columns."""
    return len(release.manifest.get("prefixes", ()))


def read_like(made: Made, data: DataParams, given: Any = None, keys: Any = None, prefixed: bool = True) -> "Catalog":
    """Read a catalog by the rules, sources and columns of a release, where `data` names no others."""
    from sidmill.catalog.items import Reading, read_catalog

    before = DataParams.parse(made.get("params", {}).get("data", {}), MANIFEST)
    if sources := made.get("sources"):
        sources = {each["name"]: SourceParams(weight=each["weight"], kind=each["kind"]) for each in sources}
    first_key = before.first_key if data.first_key is None else data.first_key
    prefix_columns = [each["column"] for each in made.get("prefixes", ()) if prefixed]
    reading = Reading(prefix_columns, made.get("input_version", 1) == 1, before)
    return read_catalog(
        data.model_copy(update={"sources": sources or None, "first_key": first_key}), given, keys, reading
    )


def nearest_codes(tokenizer: "Tokenizer", made: Made, given: Any, model: str) -> np.ndarray:
    """`Release.encode`, for any tokenizer. `model` names it in an error."""
    from sidmill.catalog.items import Catalog
    from sidmill.catalog.tables import from_frame, is_frame
    from sidmill.catalog.text import clean
    from sidmill.catalog.vectors import checked

    if is_frame(given) and (made.get("prefixes") or made.get("sources")):
        rows = from_frame(given, "items").frame.with_row_index("(row)")
        return codes_for(tokenizer, made, read_like(made, DataParams(key_column="(row)"), rows), model)
    if hasattr(given, "columns"):  # a data frame: a column for each dimension, or one of texts or of vectors
        given = np.asarray(given)
    if getattr(given, "ndim", 0) == 2 and given.shape[1] == 1 and np.asarray(given).dtype.kind in "OU":
        given = list(given[:, 0])
    if not isinstance(given, str) and len(given) == 0:
        return np.empty((0, len(made.get("prefixes", ())) + len(tokenizer.sizes)), np.int64)
    first = given if isinstance(given, str) else next(iter(given))
    if isinstance(given, str) or (not isinstance(first, str) and np.ndim(first) == 0):
        single = given[None] if hasattr(given, "detach") else [given]
        return nearest_codes(tokenizer, made, single, model)[0]
    if isinstance(first, str):
        if not all(isinstance(text, str) for text in given):
            raise InputError("encode: give texts or vectors, not a mix of texts and other values.")
        texts = clean(pl.Series(list(given), dtype=pl.String))
        return codes_for(tokenizer, made, Catalog(texts, texts), model)
    vectors = checked(list(given) if getattr(given, "ndim", 2) == 1 else given, "vectors")
    return codes_for(tokenizer, made, Catalog(pl.Series(), vectors=vectors, name="vectors"), model)


def codes_for(tokenizer: "Tokenizer", made: Made, catalog: "Catalog", model: str) -> np.ndarray:
    """The codes of the items' prefixes, and then their nearest codes."""
    known = made.get("prefixes", [])
    if len(catalog.prefixes) != len(known):
        names = ", ".join(repr(each["column"]) for each in known)
        raise InputError(
            f"The IDs of {model} start with the prefix columns {names}. Give each item's values of them too."
        )
    codes, found = prefix_codes(catalog.prefixes, known)
    for old, now in zip(known, found, strict=True):
        if new := now["values"][len(old["values"]) :]:
            raise InputError(f"{old['column']!r} has no value {new[0]!r} in {model}. `sidmill add` gives it a code.")
    vectors = vectors_for(made, catalog, tokenizer.dimensions, model, device=str(tokenizer.device or "cpu"))
    return np.column_stack([*codes, tokenizer.encode(vectors)]) if codes else tokenizer.encode(vectors)


def vectors_for(
    made: Made, catalog: "Catalog", dimensions: int, model: str, cache: Path | None = None, device: str = "cpu"
) -> np.ndarray:
    """The items' vectors, made as a release's own were. Text alone stands for an item that has no other source."""
    from sidmill.catalog.embed import embed
    from sidmill.catalog.sources import TEXT, fuse, of_texts

    vectors, plans, encoder = (
        catalog.vectors,
        made.get("sources"),
        EncoderParams.stored(made["encoder"] or {}, MANIFEST),
    )
    text = [each for each in plans or () if each["kind"] == "text"]
    if catalog.texts is not None and not (text if plans else made["encoder"]):
        raise InputError(
            f"{model.capitalize()} was made from {'other sources' if plans else 'vectors'}, so it has no text encoder. "
            f"Give vectors of {dimensions} dimensions from the same source."
        )
    if vectors is None and not plans:
        vectors = embed(catalog.texts, encoder, cache, device)  # type: ignore[arg-type]
    elif vectors is None:
        name = next((each["name"] for each in text if each["name"] == TEXT), text and text[0]["name"])
        sources = catalog.sources or [of_texts(name, "text", 1, catalog.texts)]  # type: ignore[arg-type]
        vectors = fuse(sources, encoder, plans, cache, device)[0]
    _check_width(vectors.shape[1], dimensions, catalog.name, model)
    return np.asarray(vectors)


def embed_for(release: Release, catalog: "Catalog", cache: Path | None = None, device: str = "cpu") -> np.ndarray:
    return vectors_for(
        release.manifest, catalog, release.manifest["dimensions"], f"release {release.name}", cache, device
    )


def check_dimensions(release: Release, dimensions: int, source: str) -> None:
    _check_width(dimensions, release.manifest["dimensions"], source, f"release {release.name}")


def _check_width(given: int, wanted: int, source: str, model: str) -> None:
    if given != wanted:
        raise InputError(
            f"{source}: {given} dimensions, but {model} has {wanted}. Use the encoder that it was made with."
        )
