"""A release: the IDs of one catalog, and the tokenizer that gives IDs to new items."""

import json
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import polars as pl

from sidmill.errors import InputError, quoted
from sidmill.ids import level_columns, tokens
from sidmill.migrate import release as migrate
from sidmill.release.changes import changes, fate, of_item, told
from sidmill.release.files import (
    MANIFEST,
    MANIFEST_VERSION,
    METRICS,
    TOKENIZER,
    Manifest,
    read_folder,
    read_tokenizer,
    write_folder,
)
from sidmill.release.parsing import parse_id
from sidmill.search.trie import Trie
from sidmill.storage import read_json

if TYPE_CHECKING:
    from sidmill.tokenizer.frozen import Tokenizer

MODEL = "model.json"  # beside a tokenizer that is not in a release: it says how items become vectors


class Release:
    """Made by `sidmill.fit` or `sidmill.load`, and never changed.

    `keys` and `ids` are in step: `ids[n]` holds the codes of the item `keys[n]`. `release[key]` gives them too.
    """

    def __init__(self, manifest: Manifest, files: Mapping[str, bytes]) -> None:
        self._stored, self._files = manifest, files  # what `save` writes, so that the bytes and hashes hold
        self.manifest = cast(Manifest, migrate.manifest(manifest))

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
        ids = code_matrix(self._ids, len(self.manifest["codebook_sizes"]))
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
        advice = told(of_item(self._changes, str(key))) or f"Its keys are like {quoted(self.keys[0])}."
        raise InputError(f"Release {self.name} has no item {quoted(str(key))}. {advice}")

    def key(self, tokens_or_codes: str | Iterable[str | int]) -> str:
        """The key of the item with this ID, given as text, as a list of tokens or as a list of codes."""
        given: Any = tokens_or_codes.tolist() if hasattr(tokens_or_codes, "tolist") else tokens_or_codes
        text = " ".join(map(str, given)) if isinstance(given, Iterable) and not isinstance(given, str) else str(given)
        codes, levels = parse_id(text, self.manifest["codebook_sizes"]), self.ids.shape[1]
        if len(codes) < levels:
            raise InputError(f"{quoted(text)} is only the start of an ID. Those of this release have {levels} tokens.")
        if len(rows := self._trie.rows(codes)):
            return self.keys[rows[0]]
        past = fate(self._changes, codes)
        raise InputError(f"No item of release {self.name} has the ID {''.join(tokens(codes))}.{past}")

    def encode(self, vectors_or_texts: Any) -> np.ndarray:
        """The nearest codes of vectors or texts: (N, levels), or (levels,) for a single one.

        These are not IDs yet, as another item may have them. `sidmill add` gives new items IDs of their own.
        A release with prefix columns takes a table that has them, and one with several sources may.
        """
        from sidmill.release.encoding import nearest_codes

        return nearest_codes(self.tokenizer, self.manifest, vectors_or_texts, f"release {self.name}")

    def save(self, path: str | Path) -> None:
        """Write the release as a new folder, whole or not at all."""
        write_folder(Path(path), self._stored, self._files)

    def table(self, name: str) -> pl.DataFrame:
        """The table "ids", "items", "retired", "reserved", "migration" or "edits". "items" is in step with "ids"."""
        return self._ids if name == "ids" else migrate.table(name, self._files)

    def file(self, name: str) -> bytes:
        return self._files[name]

    @cached_property
    def _changes(self) -> pl.DataFrame:
        return changes(self)

    @cached_property
    def _trie(self) -> Trie:
        return Trie(self.ids)

    @cached_property
    def _ids(self) -> pl.DataFrame:
        return pl.read_parquet(self._files["ids.parquet"])

    @cached_property
    def _rows(self) -> dict[str, int]:
        return {key: row for row, key in enumerate(self.keys)}

    @cached_property
    def tokenizer(self) -> "Tokenizer":
        return read_tokenizer(self._files[TOKENIZER])


def load(path: str | Path) -> Release:
    """Open the release in the folder `path`, and check each of its files against the manifest."""
    return Release(*read_folder(Path(path)))


def load_tokenizer_only(path: str | Path) -> Release:
    """A release that can encode, and do nothing else. The files of its items, which may be huge, are not read."""
    return Release(*read_folder(Path(path), [TOKENIZER]))


def load_predictor(folder: Path) -> Callable[[Any], np.ndarray]:
    """For MLflow: the function from a batch of vectors or texts to the codes that a release or a best model gives."""
    from sidmill.release.encoding import nearest_codes

    path = folder / (MODEL if (folder / MODEL).exists() else MANIFEST)
    manifest = migrate.tokenizer(read_json(path, MANIFEST_VERSION))
    tokenizer = read_tokenizer((folder / TOKENIZER).read_bytes())
    images = any(source["kind"] == "image" for source in manifest["sources"])

    def predict(given: Any) -> np.ndarray:
        if images and hasattr(given, "columns"):  # a request must not make the server open files or addresses
            raise InputError("This model has an image source, so it takes only vectors or texts, and no table.")
        return np.atleast_2d(nearest_codes(tokenizer, manifest, given, "this model"))

    return predict


def code_matrix(table: pl.DataFrame, levels: int, prefix: str = "") -> np.ndarray:
    return table.select(prefix + name for name in level_columns(levels)).to_numpy().astype(np.int64, order="C")


def prefix_levels(release: Release) -> int:
    """How many of its levels come from prefix columns."""
    return len(release.manifest["prefixes"])
