"""Passing on a release that an earlier version wrote, whose manifest may hold a password or a signature."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from sidmill.release.files import TOKENIZER, read_folder, redacted_manifest, write_folder


@contextmanager
def without_secrets(folder: Path) -> Iterator[Path]:
    """The release's own folder, or else a copy with its addresses redacted. Its name and its other files stay."""
    manifest = read_folder(folder, [TOKENIZER])[0]
    if redacted_manifest(manifest) == manifest:
        yield folder
        return
    with TemporaryDirectory(prefix="sidmill-") as scratch:
        write_folder(copy := Path(scratch, folder.name), *read_folder(folder))
        yield copy
