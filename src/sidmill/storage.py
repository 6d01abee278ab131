"""Writing that a crash cannot leave half done, content hashes, and format versions."""

import hashlib
import json
import os
import shutil
from collections.abc import Container, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil
from platformdirs import user_cache_path

from sidmill.errors import InputError

# Each kind of folder that is checked against its hashes, and two files by which it is known.
SEALED = {
    "release": ("manifest.json", "tokenizer.safetensors"),
    "recommender": ("recommender.json", "items.parquet"),
    "tokenizer": ("model.json", "tokenizer.safetensors"),
    "model": ("model.json", "model.safetensors"),
}


@contextmanager
def atomic(target: Path) -> Iterator[Path]:
    """Yield a path at which to build a file, link or folder. It becomes `target` whole, or not at all.

    A file replaces an older one. A folder takes the place of nothing but an empty folder.
    """
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{target.name}.{os.getpid()}.partial")
    for left in target.parent.glob(".*.partial"):
        if left == draft or _abandoned(left):
            _remove(left)
    try:
        yield draft
        for path in [] if draft.is_symlink() else [*draft.rglob("*"), draft]:
            _sync(path)
        draft.replace(target)
        _sync(target.parent)
    finally:
        _remove(draft)


def _abandoned(draft: Path) -> bool:
    """Whether the process that was writing it has died."""
    writer = draft.suffixes[-2][1:] if len(draft.suffixes) > 1 else ""
    return writer.isdecimal() and not psutil.pid_exists(int(writer))


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def check_outside(path: Path) -> None:
    """Refuse to write `path` if it lies in a release or a model, by whatever links."""
    for folder in path.resolve().parents:
        if kind := sealed(folder):
            raise InputError(f"{path} lies in the {kind} {folder}, which is never changed. Choose another place.")


def sealed(folder: Path) -> str | None:
    """The kind of `SEALED` that the folder is, if any."""
    return next((kind for kind, names in SEALED.items() if all((folder / name).is_file() for name in names)), None)


def check_folder(path: Path, replaces: Container[str] = ()) -> None:
    """Refuse a folder that a command may not write in. It may be one of the kinds of `SEALED` that it `replaces`."""
    check_outside(path)
    if (kind := sealed(path)) and kind not in replaces:
        raise InputError(f"{path} holds another {kind}, and a {kind} is never changed. Choose a new or empty folder.")
    if blocker := next((each for each in (path, *path.parents) if each.exists() and not each.is_dir()), None):
        raise InputError(f"{blocker} is a file, so {path} cannot be a folder. Choose another place.")


def user_cache(name: str) -> Path:
    return Path(os.environ.get("SIDMILL_CACHE") or user_cache_path("sidmill")) / name


def json_bytes(value: Any) -> bytes:
    return (json.dumps(value, indent=2, ensure_ascii=False) + "\n").encode()


def write_json(path: Path, value: Any) -> None:
    with atomic(path) as draft:
        draft.write_bytes(json_bytes(value))


def read_json(path: Path, newest: int) -> dict[str, Any]:
    """A JSON object that sidmill stored, in a format up to `newest`, without its `format_version`."""
    try:
        stored = dict(json.loads(path.read_bytes()))
    except (TypeError, ValueError):
        raise InputError(f"{path} is damaged. Restore it, or delete it and run the command that made it.") from None
    check_format(stored.pop("format_version", None), newest, path)
    return stored


def file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def array_hash(*arrays: Any) -> str:
    import numpy as np  # here, so that the command line starts without it

    digest = hashlib.sha256()
    for array in arrays:
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()


def fingerprint(value: Any) -> str:
    """A short, stable name for any JSON value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:12]


def check_format(found: object, newest: int, path: Path) -> None:
    """Refuse a stored file whose `format_version` this sidmill cannot read."""
    if not isinstance(found, int) or not 1 <= found <= newest:
        raise InputError(f"{path}: format version {found!r}, but this sidmill reads up to {newest}. Upgrade sidmill.")
