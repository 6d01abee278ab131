"""A release on disk: the bytes of each file, and the checks that a folder is whole. docs/releases.md has the format."""

import hashlib
import io
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NotRequired

import polars as pl
from pydantic import TypeAdapter
from safetensors import deserialize
from safetensors.numpy import load, save
from typing_extensions import TypedDict

from sidmill.errors import InputError
from sidmill.ids.prefixes import token_text
from sidmill.quantize.tokenizer import Tokenizer
from sidmill.storage import atomic, check_folder, check_format, fingerprint, json_bytes

FORMAT_VERSION = 1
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
    # The first releases have none of these.
    input_version: NotRequired[int]  # of the rules by which its files were read
    sources: NotRequired[list[dict[str, Any]]]  # each one's name, kind and weight, and how its block was scaled
    prefixes: NotRequired[
        list[dict[str, Any]]
    ]  # for each leading level, its `column`, its `size` and its codes' `values`


class Manifest(Origin):
    format_version: int
    name: str
    parent: str | None
    items: int
    sidmill_version: str
    codebook_sizes: list[int]
    dimensions: int
    files: dict[str, str]  # the hash of each
    checksum: NotRequired[str]  # of all the above; the first releases have none


def name_of(hashes: Mapping[str, str], parent: str | None) -> str:
    return fingerprint([hashes[INDEX], hashes[TOKENIZER], hashes["items.parquet"], parent])


def checksum_of(manifest: Manifest) -> str:
    return fingerprint({key: value for key, value in manifest.items() if key != "checksum"})


def hashes_of(files: Mapping[str, bytes]) -> dict[str, str]:
    return {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}


def read_folder(path: Path, names: Sequence[str] | None = None) -> tuple[Manifest, dict[str, bytes]]:
    """The manifest and the files `names`, or all of them, each checked against the other."""
    folder = path.resolve()  # once, so that a link swapped meanwhile cannot mix two releases
    damaged = InputError(f"{path / MANIFEST}: not a sidmill manifest, or edited or damaged. Restore the release.")
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        check_format(manifest["format_version"], FORMAT_VERSION, path / MANIFEST)
        TypeAdapter(Manifest).validate_python(manifest, strict=True)
        hashes = {name: manifest["files"][name] for name in [*REQUIRED, *manifest["files"]]}
    except InputError:
        raise
    except (FileNotFoundError, NotADirectoryError):
        raise InputError(f"{path}: not a release, as it has no {MANIFEST}. Give a folder that sidmill wrote.") from None
    except (ValueError, KeyError, TypeError):
        raise damaged from None
    files = {}
    for name in names or hashes:
        if Path(name).name != name or not (folder / name).is_file():
            raise InputError(f"{path}: {name} is missing. Restore the whole release.")
        files[name] = (folder / name).read_bytes()
    if wrong := [name for name, found in hashes_of(files).items() if found != hashes[name]]:
        raise InputError(
            f"{path / wrong[0]}: its hash is not the one in the manifest, so it was edited or comes from "
            "another release. Restore the whole release."
        )
    if not _agrees(manifest, files):
        raise damaged
    return manifest, files


def _agrees(manifest: Manifest, files: Mapping[str, bytes]) -> bool:
    if "checksum" in manifest:
        return manifest["checksum"] == checksum_of(manifest)
    shapes = {name: tensor["shape"] for name, tensor in deserialize(files[TOKENIZER])}
    sizes = [shapes[f"codebooks.{level}"][0] for level in range(sum("codebooks." in name for name in shapes))]
    return (
        (manifest["codebook_sizes"], [manifest["dimensions"]]) == (sizes, shapes["centre"])
        and manifest["name"] == name_of(manifest["files"], manifest["parent"])
        and "model" in manifest["params"]
        and (INDEX not in files or manifest["items"] == files[INDEX].count(b"\n") - 2)
    )


def write_folder(path: Path, manifest: Manifest, files: Mapping[str, bytes]) -> None:
    if (path / MANIFEST).is_file() and read_folder(path)[0] == manifest:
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
        held = "another release, and a release is never changed" if (path / MANIFEST).exists() else "other files"
        raise InputError(f"{path} holds {held}. Choose a new or empty folder.")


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
