"""Where the image cells of a catalog may point. Catalogs come from sellers, so a cell is not trusted."""

import os
import posixpath
import re
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Self
from urllib.parse import unquote, urlsplit

from sidmill.addresses import redacted
from sidmill.errors import InputError
from sidmill.tables.downloads import with_variables
from sidmill.tables.files import is_remote

PORTS = {"http": 80, "https": 443}


@dataclass(frozen=True)
class ImageFile:
    name: str  # for messages: it holds no secret
    address: str | Path  # allowed by `roots`
    roots: "ImageRoots"


@dataclass(frozen=True)
class ImageRoots:
    start: str | Path  # where a relative cell starts
    archive: str  # what follows the folder in a chained address, such as "::all.zip"
    folders: tuple[Path, ...]  # resolved
    addresses: tuple[str, ...]

    @classmethod
    def around(cls, catalog: str | None, named: Sequence[str], fitted: str | None = None) -> Self:
        """The folder of the file `catalog`, and the roots `named`.

        A table in memory has no folder. It gets that of the local catalog that its release was `fitted` on, if any.
        """
        start: str | Path = Path()
        archive, roots = "", [_local(root) or root for root in named]
        if catalog is None:
            roots += [path.parent] if fitted and (path := _local(fitted)) else []
        else:
            if path := _local(catalog):
                start = path.parent
            else:
                inner, chained, outer = re.split(r"(::(?!\w*\])|$)", catalog, maxsplit=1)
                scheme, _, place = inner.partition("?")[0].partition("://")
                start, archive = f"{scheme}://{posixpath.dirname(place.rstrip('/'))}".rstrip("/"), chained + outer
                start += "//" * start.endswith(":")
            roots += [] if archive else [start]
        folders = tuple(root.resolve() for root in roots if isinstance(root, Path))
        return cls(start, archive, folders, tuple(with_variables(root) for root in roots if isinstance(root, str)))

    def file(self, cell: str) -> ImageFile:
        """The file that a cell names, or an `InputError` if it may not be read."""
        if "\0" in cell or (re.search(r"::(?!\w*\])", cell) and (is_remote(cell) or isinstance(self.start, str))):
            raise InputError(f"{redacted(cell)!r} is not the path or address of one image. Name a plain file.")
        if isinstance(self.start, str) and not is_remote(cell):
            name = redacted(f"{posixpath.join(self.start, '')}{cell}{self.archive}")
            address = posixpath.join(with_variables(self.start), "") + cell  # a variable in the cell stays text
            if not self.archive:
                self.check_address(address, name)
            elif ".." in cell.split("/"):
                raise InputError(f"image {name} is outside the catalog's folder in its archive. Move it there.")
            return ImageFile(name, address + with_variables(self.archive), self)
        if not (path := _local(cell)):
            self.check_address(cell, redacted(cell))
            return ImageFile(redacted(cell), cell, self)
        path = self.start / path if isinstance(self.start, Path) else path
        real = Path(os.path.realpath(path))
        if not any(map(real.is_relative_to, self.folders)):
            raise _outside(str(path), str(real.parent))
        return ImageFile(str(path), real, self)

    def check_address(self, address: str, name: str) -> None:
        try:
            if any(_is_under(address, root) for root in self.addresses):
                return
        except ValueError:
            raise InputError(f"image {name} is not a valid address. Fix it, or leave the cell empty.") from None
        scheme, host = re.split("[/?]", name.rpartition(" ")[2].replace("://", "/", 1) + "/")[:2]
        raise _outside(name, f"{scheme}://{host.removeprefix('***@')}")


def _outside(name: str, root: str) -> InputError:
    return InputError(
        f"image {name} is outside the catalog's folder and data.image_roots. If you trust {root}, add it to that param."
    )


def _local(address: str) -> Path | None:
    path = address.removeprefix("file://")
    return None if is_remote(path) else Path(os.path.expanduser(path))  # noqa: PTH111  # pathlib raises for ~nobody


def _is_under(address: str, root: str) -> bool:
    given, allowed = urlsplit(address), urlsplit(root)
    if "\\" in given.netloc or re.search(r"[\t\r\n]", address):  # parsers disagree on where such a host ends
        return False
    if allowed.scheme in PORTS:
        same = given.scheme == allowed.scheme and (given.port or PORTS[given.scheme]) == (
            allowed.port or PORTS[allowed.scheme]
        )
        upgraded = given.scheme == "https" and given.port is allowed.port is None
        if not ((same or upgraded) and fnmatchcase(given.hostname or "", (allowed.hostname or "").replace("[", "[[]"))):
            return False
        path = given.path
    elif (given.scheme, given.netloc) == (allowed.scheme, allowed.netloc):
        path = address.partition("://")[2].removeprefix(given.netloc)  # "?" and "#" are letters of a name here
    else:
        return False
    # A server may or may not take %2F and a backslash for a slash, so the path must be inside either way.
    folder = posixpath.normpath("/" + unquote(allowed.path).strip("/")).rstrip("/") + "/"
    forms = (unquote(posixpath.normpath(path or "/")), posixpath.normpath(unquote(path or "/").replace("\\", "/")))
    return all((form + "/").startswith(folder) for form in forms)
