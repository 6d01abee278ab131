"""A user's own lists of training, validation and test files. Importing them does not import torch."""

import glob
import os
from pathlib import Path

from sidmill.errors import InputError, quoted
from sidmill.params.section import Section


class FileLists(Section):
    """Each part is a list of files, folders and globs, or the path of a text file that has one on each line."""

    train: tuple[str, ...] | str
    validation: tuple[str, ...] | str
    test: tuple[str, ...] | str

    def parts(self) -> dict[str, list[Path]]:
        """Each part's files and folders, in the order given. All exist, and none is named twice or lies in another."""
        parts = {part: _expanded(part, given) for part, given in self}
        owners: dict[Path, str] = {}
        named = [(path.resolve(), part) for part, paths in parts.items() for path in paths]
        for path, part in sorted(named):  # a folder comes before what it holds
            if other := next((owners[each] for each in (path, *path.parents) if each in owners), None):
                where = f"twice for {part}" if other == part else f"for both {other} and {part}"
                raise InputError(f"{path} is listed {where}. List it once.")
            owners[path] = part
        return parts

    def paths(self) -> list[Path]:
        """All that a run depends on: the text files with the lists, and what is listed."""
        lists = [Path(given).expanduser() for _, given in self if isinstance(given, str)]
        return [*lists, *(path for paths in self.parts().values() for path in paths)]


def _expanded(part: str, given: tuple[str, ...] | str) -> list[Path]:
    if isinstance(given, str):
        root, advice = Path(given).expanduser().parent, f" To name a file of data, and not a list, write [{given}]."
        try:
            with Path(given).expanduser().open(encoding="utf-8-sig") as text:
                lines = [(number, line.strip().strip('"')) for number, line in enumerate(text, 1)]
        except (OSError, UnicodeError):
            raise InputError(f"{given}: the list for {part} cannot be read as UTF-8 text.{advice}") from None
        entries = [(f"{given}, line {number}", line) for number, line in lines if line and not line.startswith("#")]
    else:
        root, advice, entries = Path(), "", [(f"The list for {part}", entry) for entry in given]
    if not entries:
        raise InputError(f"The list for {part} is empty. Give it at least one file.")

    paths = []
    for where, entry in entries:
        name = os.path.expanduser(entry)  # noqa: PTH111  # pathlib raises for an unknown user
        as_written, as_glob = (glob.glob(each, root_dir=root, recursive=True) for each in (glob.escape(name), name))  # noqa: PTH207
        found = as_written or sorted(as_glob)
        if not found:
            raise InputError(f"{where}: there is no file {quoted(entry)} in {root.absolute()}.{advice}")
        paths += [root / each for each in found]
    return paths
