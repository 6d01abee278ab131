"""A release on disk: the bytes of each file, and the checks that a folder is whole. docs/releases.md has the format."""

import hashlib
import io
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NotRequired

import polars as pl
from pydantic import TypeAdapter
from safetensors.numpy import load, save
from typing_extensions import TypedDict

from sidmill.addresses import redacted_values
from sidmill.errors import InputError
from sidmill.ids import token_text
from sidmill.migrate import release as migrate
from sidmill.storage import atomic, check_folder, check_format, fingerprint, json_bytes
from sidmill.tokenizer.frozen import Tokenizer

FORMAT_VERSION = 1  # of each file but the manifest
MANIFEST_VERSION = 2
MANIFEST = "manifest.json"
METRICS = "metrics.json"
INDEX = "index.json"
TOKENIZER = "tokenizer.safetensors"
CONTENT = "content.safetensors"
REQUIRED = (INDEX, TOKENIZER, METRICS, "ids.parquet", "items.parquet", "retired.parquet", "migration.parquet")


class Origin(TypedDict):
    """What a release was made from."""

    positional: bool  # its keys are the row numbers of a bare matrix
    encoder: dict[str, Any] | None
    inputs: dict[str, str]  # hashes
    params: dict[str, Any]
    input_version: int  # of the rules by which its files were read
    sources: list[dict[str, Any]]  # each one's name, kind and weight, and how its block was scaled
    columns: dict[str, list[str]]  # those that were read as "key", "text" and "vector"
    log: dict[str, Any]  # how the log was read: its `columns` and the `params`. Empty if there has been none
    behaviour: dict[str, Any] | None  # if a log is blended into the IDs: its `split`, and the `newest` time learnt


class Manifest(Origin):
    format_version: int
    name: str
    parent: str | None
    predecessors: list[str]  # all the releases whose IDs it keeps or reserves, oldest first
    pinned: list[str]
    items: int
    sidmill_version: str
    codebook_sizes: list[int]
    dimensions: int
    prefixes: list[dict[str, Any]]  # for each leading level, its `column`, its `size` and its codes' `values`
    files: dict[str, str]  # the hash of each
    checksum: NotRequired[str]  # of all the above


def release_name(hashes: Mapping[str, str], parent: str | None) -> str:
    return fingerprint([hashes[INDEX], hashes[TOKENIZER], hashes["items.parquet"], parent])


def checksum(manifest: Manifest) -> str:
    return fingerprint({key: value for key, value in manifest.items() if key != "checksum"})


def redacted_manifest(manifest: Manifest) -> Manifest:
    """Without the passwords and signatures that earlier versions recorded. The release's name stays."""
    clean: Manifest = {**manifest, "params": redacted_values(manifest["params"])}
    if "checksum" in clean:
        clean["checksum"] = checksum(clean)
    return clean


def file_hashes(files: Mapping[str, bytes]) -> dict[str, str]:
    return {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}


def read_folder(path: Path, names: Sequence[str] | None = None) -> tuple[Manifest, dict[str, bytes]]:
    """The manifest as it is stored and the files `names`, or all of them, each checked against the other."""
    folder = path.resolve()  # once, so that a link swapped meanwhile cannot mix two releases
    damaged = InputError(f"{path / MANIFEST}: not a sidmill manifest, or edited or damaged. Restore the release.")
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        check_format(manifest["format_version"], MANIFEST_VERSION, path / MANIFEST)
        TypeAdapter(Manifest).validate_python(migrate.manifest(manifest), strict=True)
        hashes = {name: manifest["files"][name] for name in [*REQUIRED, *manifest["files"]]}
    except InputError:
        raise
    except (FileNotFoundError, NotADirectoryError):
        raise InputError(f"{path}: not a release, as it has no {MANIFEST}. Give a folder that sidmill wrote.") from None
    except (ValueError, KeyError, TypeError, AttributeError):
        raise damaged from None
    files = {}
    for name in names or hashes:
        if Path(name).name != name or not (folder / name).is_file():
            raise InputError(f"{path}: {name} is missing. Restore the whole release.")
        files[name] = (folder / name).read_bytes()
    if wrong := [name for name, found in file_hashes(files).items() if found != hashes[name]]:
        raise InputError(
            f"{path / wrong[0]}: its hash is not the one in the manifest, so it was edited or comes from "
            "another release. Restore the whole release."
        )
    if not _agrees(manifest, files):
        raise damaged
    return manifest, files


def _agrees(manifest: Manifest, files: Mapping[str, bytes]) -> bool:
    if "checksum" in manifest:
        return manifest["checksum"] == checksum(manifest)
    named = manifest["name"] == release_name(manifest["files"], manifest["parent"])
    return named and migrate.agrees_without_checksum(manifest, files[TOKENIZER], files.get(INDEX))


def write_folder(path: Path, manifest: Manifest, files: Mapping[str, bytes]) -> None:
    manifest = redacted_manifest(manifest)
    if (path / MANIFEST).is_file() and redacted_manifest(read_folder(path)[0]) == manifest:
        return
    check_vacant(path)
    with atomic(path.resolve()) as draft:
        draft.mkdir()
        for name, content in {**files, MANIFEST: json_bytes(manifest)}.items():
            (draft / name).write_bytes(content)


def check_vacant(path: Path) -> None:
    """Refuse a place at which a release cannot be written."""
    check_folder(path)
    if path.exists() and any(path.iterdir()):
        raise InputError(f"{path} holds other files. Choose a new or empty folder.")


def check_out(path: Path) -> None:
    """Refuse an `--out` before any work is done. One that holds a release passes, as it may be the same one."""
    if not (path / MANIFEST).exists():
        check_vacant(path)


def index_bytes(ids: pl.DataFrame) -> bytes:
    """One line an item, between a line for each brace."""
    key = pl.struct("key").struct.json_encode().str.slice(len('{"key":')).str.strip_suffix("}")
    line = pl.concat_str(key, pl.lit(': ["'), token_text(ids.width - 1, between='", "'), pl.lit('"]'))
    content = io.BytesIO()
    content.write(b"{\n")
    ids.lazy().select(line).sink_csv(content, include_header=False, quote_style="never", line_terminator=",\n")
    content.seek(-2, io.SEEK_END)
    content.write(b"\n}\n")
    return content.getvalue()


def parquet_bytes(table: pl.DataFrame) -> bytes:
    content = io.BytesIO()
    table.rechunk().write_parquet(
        content, compression_level=1, row_group_size=2**18, metadata={"format_version": str(FORMAT_VERSION)}
    )
    return content.getvalue()


def write_tokenizer(tokenizer: Tokenizer) -> bytes:
    return save(tokenizer.tensors(), {"format_version": str(FORMAT_VERSION)})  # several keys come out in any order


def read_tokenizer(content: bytes) -> Tokenizer:
    return Tokenizer.from_tensors(load(content))
