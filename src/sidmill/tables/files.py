"""From a path or an address to a file on this machine, and to its text."""

import gzip
import io
import logging
import posixpath
import re
import shutil
import zlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any, TextIO, TypeVar

import polars as pl
from filelock import FileLock

from sidmill.addresses import redacted
from sidmill.errors import InputError, SidmillError
from sidmill.storage import atomic, file_hash, fingerprint, user_cache
from sidmill.tables import limits
from sidmill.tables.downloads import retried, with_variables
from sidmill.tables.names import plain

log = logging.getLogger("sidmill")

Address = str | Path  # a path, or an fsspec address such as s3://bucket/items.parquet
VERSIONS = ".versions"
Parsed = TypeVar("Parsed")


def is_remote(address: Address) -> bool:
    return bool(re.match(r"[A-Za-z][\w+]+://", str(address)))


def suffix(address: Address) -> str:
    """`.csv` for items.CSV.gz, and for zip://items.csv::all.zip."""
    name = re.split(r"::|\?", redacted(str(address)))[0] if is_remote(address) else str(address)
    return posixpath.splitext(name.lower().removesuffix(".gz"))[1]  # pathlib is slow for thousands of files


def is_passed_over(name: str) -> bool:
    """Whether a file in a folder is no data: hidden, a marker or draft of Spark, a lock of Excel, or a README."""
    return bool(re.search(r"(?i)(^|/)(\.|_(?![^/]*=)|~\$|(readme|licen[cs]e)(\.\w+)?$)|\.dvc$|_\$folder\$$", name))


def fetch(address: Address) -> Path:
    """The file, folder or glob on this machine. Files elsewhere are copied to the cache, and again when they change."""
    if not is_remote(address):
        return Path(address).expanduser()
    return retried(lambda: _copy(str(address)), redacted(str(address)), str(address))


def _copy(address: str) -> Path:
    import fsspec

    full = with_variables(address)
    system, path = fsspec.core.url_to_fs(full, skip_instance_cache=True)
    root, files = _listed(system, path)
    name = PurePosixPath(redacted(root).split("?")[0]).name or "folder"
    marks = ("size", "ETag", "etag", "md5Hash", "generation", "CRC", "mtime", "LastModified", "Last-Modified")
    stamps = {file: [facts.get(mark) for mark in marks] for file, facts in files.items()}
    # Each file also has a link under the name of its version, by which the next copy finds it. A size is no version.
    versions = {file: fingerprint([full, file, stamp]) for file, stamp in stamps.items() if any(stamp[1:])}
    copy = user_cache("downloads") / fingerprint(address) / fingerprint([full, stamps])
    copy.parent.parent.mkdir(parents=True, exist_ok=True)

    def download(target: Path) -> None:
        held = {link.name: link for link in copy.parent.glob(f"[!.]*/{VERSIONS}/*")}
        missing = [file for file in files if versions.get(file) not in held]
        size = sum(files[file].get("size") or 0 for file in missing)
        with atomic(target) as draft:
            if size > shutil.disk_usage(copy.parent).free:
                room = f"{size / 2**30:.1f} GiB do not fit in {user_cache('downloads')}"
                raise SidmillError(f"{redacted(address)}: its {room}.")
            log.info(f"{redacted(address)}: copying {len(missing):,} file(s), {size / 2**20:,.1f} MiB, to the cache.")
            (draft / VERSIONS).mkdir(parents=True)
            if root not in files:
                (draft / name).mkdir()
            for file in files:
                local = draft / name / file.removeprefix(root).lstrip("/")
                local.parent.mkdir(parents=True, exist_ok=True)
                if old := held.get(versions.get(file, "")):
                    local.hardlink_to(old)
                else:
                    system.get_file(file, str(local))
                if file in versions:
                    with suppress(OSError):  # on a disk without links, the next copy downloads it again
                        (draft / VERSIONS / versions[file]).hardlink_to(local)

    with FileLock(copy.parent.with_suffix(".lock")):  # every worker of a run asks for it at once
        if not copy.exists():
            download(copy)
        elif len(versions) < len(files):
            download(fresh := copy.with_suffix(".new"))
            if _hashes(fresh) != _hashes(copy):  # a stage fails if its input is replaced while it runs
                shutil.rmtree(copy)
                fresh.rename(copy)
        for other in set(copy.parent.iterdir()) - {copy}:
            shutil.rmtree(other, ignore_errors=True)
    return copy / name


def _listed(system: Any, path: str) -> tuple[str, dict[str, Any]]:
    """Where a file, a folder or a glob starts, and what the server says of each file there."""
    web, pattern = path.startswith(("http://", "https://")), re.match(r"([^?*]*/)?[^/?*]*\*", path)
    root = (pattern[1] or "" if pattern else path).rstrip("/")
    if pattern:
        found = system.glob(path, detail=True)
    else:
        found = {root: {"type": "directory"} if web and path.endswith("/") else system.info(root)}
        if found[root]["type"] != "directory":
            return root, found
    files: dict[str, Any] = {}
    for name, facts in found.items():
        files |= (
            system.find(name.rstrip("/") + "/" * web, detail=True) if facts["type"] == "directory" else {name: facts}
        )
    inside = {file: file.removeprefix(root).lstrip("/") for file in files if file.startswith(root)}
    wanted = [file for file, name in inside.items() if name and not is_passed_over(name) and not file.endswith("/")]
    # A web page's links say nothing of their files, and some only sort the page.
    return root, {file: system.info(file) if web else files[file] for file in wanted if not (web and "?" in file)}


def _hashes(folder: Path) -> dict[Path, str]:
    return {file.relative_to(folder): file_hash(file) for file in folder.rglob("*") if file.is_file()}


def read_text(file: Path, encoding: str, parse: Callable[[TextIO], pl.DataFrame], path: Address = "") -> pl.DataFrame:
    """Run `parse` on the text of a file, gzipped or not. `path` is the address that it was fetched from."""
    path = redacted(str(path or file))
    return parse_text(read_bytes(file, path), encoding, parse, path)


def read_bytes(file: Path, path: Address) -> bytes:
    limits.check_text_size(path, file.stat().st_size)
    return _gunzip(file, path) if file.suffix.lower() == ".gz" else file.read_bytes()


def parse_text(data: bytes, encoding: str, parse: Callable[[TextIO], Parsed], path: Address) -> Parsed:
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
