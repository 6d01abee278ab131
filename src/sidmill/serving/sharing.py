"""One copy in memory of each large array, however many workers have loaded it.

A worker writes its array to a file that is named for the content, unless another has, and maps that file in its place.
A map holds a shared lock on its file, so a file that nobody has locked is in use nowhere.
"""

import fcntl
import hashlib
import mmap
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import numpy as np
from filelock import FileLock

LEAST_BYTES = 2**18
OPENED = ("sidmill", "scipy")  # the packages whose objects are searched for arrays


class MappedFiles(Mapping[str, bytes]):
    """In place of a dictionary of files' contents. Each is copied only while it is used."""

    def __init__(self, files: Mapping[str, bytes], folder: Path) -> None:
        self.arrays = {name: _mapped(np.frombuffer(content, np.uint8), folder) for name, content in files.items()}

    def __getitem__(self, name: str) -> bytes:
        return self.arrays[name].tobytes()

    def __iter__(self) -> Iterator[str]:
        return iter(self.arrays)

    def __len__(self) -> int:
        return len(self.arrays)


def share_arrays(root: object, folder: Path) -> None:
    """Put a map of a file in `folder` in place of each large array that `root` holds, by whatever name or route."""
    folder.mkdir(exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        _shared(root, folder, set())


def free_unused(folder: Path) -> None:
    """Delete the files that nobody maps."""
    with FileLock(folder.with_suffix(".lock")):
        for path in folder.iterdir():
            with path.open("rb") as file, suppress(BlockingIOError):
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                path.unlink()


def _shared(value: Any, folder: Path, seen: set[int]) -> Any:
    """What is to take the place of `value`. Any arrays within it are replaced where they are."""
    if isinstance(value, np.ndarray):
        return _mapped(value, folder)
    if isinstance(value, dict) and value and all(isinstance(each, bytes) for each in value.values()):
        return MappedFiles(value, folder)
    if type(value).__module__.startswith(OPENED) and hasattr(value, "__dict__"):
        parts = vars(value)
    elif isinstance(value, dict | list | tuple):
        parts = value
    else:
        return value
    if id(parts) not in seen:
        seen.add(id(parts))
        for place, part in parts.items() if isinstance(parts, dict) else enumerate(parts):
            if not isinstance(part, str | int):  # as nearly all are, in a table of keys
                replacement = _shared(part, folder, seen)
                if not isinstance(parts, tuple):
                    parts[place] = replacement
    return value


def _mapped(array: np.ndarray, folder: Path) -> np.ndarray:
    if array.nbytes < LEAST_BYTES or array.dtype.hasobject:
        return array
    order: Literal["C", "F"] = "F" if array.flags.fnc else "C"
    content = array.ravel(order).view(np.uint8)
    path = folder / hashlib.sha256(content.data).hexdigest()
    if not path.exists() or path.stat().st_size != array.nbytes:  # its writer may have died
        path.write_bytes(content.data)
    with path.open("rb") as file:
        fcntl.flock(file, fcntl.LOCK_SH)
        pages = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY), np.uint8)
    pages[:: mmap.PAGESIZE].sum()  # so that no request waits for a page
    mapped = pages.view(array.dtype).reshape(array.shape, order=order)
    mapped.flags.writeable = array.flags.writeable
    return mapped
