"""Where a file is, its text, and places in it."""

import gzip
import io
import logging
import re
import shutil
import zlib
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, TextIO

import polars as pl
from filelock import FileLock

from sidmill.catalog import limits
from sidmill.catalog.columns import plain
from sidmill.errors import InputError, SidmillError
from sidmill.storage import atomic, fingerprint, user_cache

log = logging.getLogger("sidmill")

Address = str | Path  # a path, or an fsspec address such as s3://bucket/items.parquet

# The column in which a parser gives each row's line, or minus its entry in a JSON document. No header can clash.
LINE = "\0line"


@dataclass(frozen=True)
class Layout:
    """What is known of a table before it is read."""

    names: Collection[str] = ()  # the plain column names by which to know its header
    encoding: str = "utf-8"
    separator: str | None = None
    columns: tuple[str, ...] | None = None  # names for a file with no header
    param: str | None = None  # the param that gives those names
    histories: bool = False  # a line may be a user and any number of items
    number_formats: bool = True  # a workbook's 7, shown as 007, is 007


def is_remote(address: Address) -> bool:
    return bool(re.match(r"[A-Za-z][\w+]+://", str(address)))


def suffix(address: Address) -> str:
    """`.csv` for items.CSV.gz, and for zip://items.csv::all.zip."""
    name = re.split(r"::|\?", str(address))[0] if is_remote(address) else str(address)
    return PurePosixPath(name.lower().removesuffix(".gz")).suffix


def fetch(address: Address) -> Path:
    """The file or folder on this machine. One that is elsewhere is copied to the cache, and again when it changes."""
    if not is_remote(address):
        return Path(address).expanduser()
    import fsspec

    try:
        system, path = fsspec.core.url_to_fs(str(address), skip_instance_cache=True)
        path = path.rstrip("/")
        found = system.info(path)
        files = system.find(path, detail=True) if found["type"] == "directory" else {path: found}
        name = PurePosixPath(path.split("?")[0]).name or "folder"
        marks = ("size", "ETag", "etag", "md5Hash", "generation", "CRC", "mtime", "LastModified", "Last-Modified")
        stamp = {file: [facts.get(mark) for mark in marks] for file, facts in files.items()}
        known = all(any(values[1:]) for values in stamp.values())  # a size alone does not show a change
        copy = user_cache("downloads") / fingerprint(str(address)) / fingerprint(stamp)
        copy.parent.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(copy.parent.with_suffix(".lock")):  # every worker of a run asks for it at once
            if not (known and copy.exists()):
                shutil.rmtree(copy.parent, ignore_errors=True)
                _download(system, path, files, copy, name, address)
    except SidmillError:
        raise
    except FileNotFoundError:
        raise InputError(f"{address}: no such file.") from None
    except Exception as error:  # each file system has errors of its own, for credentials, networks and packages
        raise InputError(f"{address}: cannot be read ({(str(error) or repr(error)).splitlines()[0]}).") from None
    return copy / name


def _download(system: Any, root: str, files: Mapping[str, Any], copy: Path, name: str, address: Address) -> None:
    size = sum(facts.get("size") or 0 for facts in files.values())
    with atomic(copy) as draft:
        if size > shutil.disk_usage(copy.parent).free:
            raise SidmillError(f"{address}: its {size / 2**30:.1f} GiB do not fit in {user_cache('downloads')}.")
        log.info(f"{address}: copying {size / 2**20:,.1f} MiB to the cache.")
        for file in files:
            inside = PurePosixPath(file.removeprefix(root).lstrip("/"))
            if ".." not in inside.parts and not file.endswith("/"):
                (draft / name / inside).parent.mkdir(parents=True, exist_ok=True)
                system.get_file(file, str(draft / name / inside))


def read_text(file: Path, encoding: str, parse: Callable[[TextIO], pl.DataFrame], path: Address = "") -> pl.DataFrame:
    """Run `parse` on the text of a file, gzipped or not. `path` is the address that it was fetched from."""
    path = path or file
    limits.check_text_size(path, file.stat().st_size)
    data = _gunzip(file, path) if file.suffix.lower() == ".gz" else file.read_bytes()
    try:
        return parse(io.TextIOWrapper(io.BytesIO(data), "utf-8-sig" if plain(encoding) == "utf8" else encoding))
    except UnicodeError as error:
        where = str(path)
        if isinstance(error, UnicodeDecodeError):
            line = data.count(b"\n", 0, data.find(error.object) + error.start) + 1
            where += f", line {line}"
        raise InputError(
            f"{where}: this is not {encoding} text. Set data.encoding to the file's encoding, such as cp1252 "
            "(Windows), latin-1 or utf-16 (Excel's Unicode Text), or save it as UTF-8."
        ) from None


def listed_keys(given: Iterable[str]) -> list[str]:
    """Keys from a command line, on which `@FILE` stands for the lines of that file."""
    keys = []
    for each in given:
        if not each.startswith("@"):
            keys.append(each)
            continue
        lines = read_text(
            fetch(each[1:]), "utf-8", lambda text: pl.DataFrame({"key": text.read().split("\n")}), each[1:]
        )
        keys += [line for line in lines["key"] if line.strip()]
    return keys


def _gunzip(local: Path, path: Address) -> bytes:
    data = io.BytesIO()
    try:
        with local.open("rb") as packed, gzip.open(packed) as file:
            while block := file.read(2**24):
                data.write(block)
                limits.check_unpacked(path, packed.tell(), data.tell())
                limits.check_text_size(path, data.tell())
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path}: not a whole gzip file ({error}).") from None
    return data.getvalue()


def place(number: int, unit: str = "line") -> str:
    return f"{unit} {number}" if number > 0 else f"entry {-number}"
