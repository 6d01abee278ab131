"""Following a path to whichever sound release it holds."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sidmill.commands.lookup import Finder
from sidmill.errors import SidmillError
from sidmill.release.release import load, tokenizer_of

log = logging.getLogger("sidmill")

SECONDS_BETWEEN_LOOKS = 0.5


class Follower:
    """`finder` is replaced in one step, and only by a release that is checked and ready to answer."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self._seen = self._state()
        self.finder = _ready(path)
        self.refused: str | None = None  # why what the path now holds is not being served

    def look(self) -> None:
        """Take up the release at the path, if anything there has changed."""
        if (state := self._state()) == self._seen:
            return
        self._seen = state
        try:
            self.finder, self.refused = _ready(self.path), None
        except Exception as error:  # whatever is wrong with the new release, the old one must go on
            self.refused = str(error) if isinstance(error, SidmillError) else f"{self.path}: cannot be read ({error})."
            log.warning(f"{self.refused} Still serving release {self.finder.release.name}.")
        else:
            log.info(f"Now serving release {self.finder.release.name}.")

    @contextmanager
    def following(self) -> Iterator[None]:
        """Keep looking, in a thread, while the block runs."""
        done = threading.Event()

        def keep_looking() -> None:
            while not done.wait(SECONDS_BETWEEN_LOOKS):
                self.look()

        thread = threading.Thread(target=keep_looking, name="sidmill-follower")
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()

    def _state(self) -> object:
        """Every file counts, so that a release that was refused is tried again once it is whole."""
        try:
            folder = self.path.resolve()
            stats = {file.name: file.stat() for file in folder.iterdir()}
        except (OSError, RuntimeError):  # the second is a loop of links
            return None
        return folder, {name: (stat.st_ino, stat.st_size, stat.st_ctime_ns) for name, stat in stats.items()}


def _ready(path: Path) -> Finder:
    """The release, with all that its first request would otherwise wait for."""
    release = load(path)
    finder = Finder(release)
    finder.warm()
    finder.encode(None, [tokenizer_of(release).centre.tolist()])
    if release.manifest["encoder"]:
        try:
            finder.encode(["ready"], None)
        except SidmillError as error:
            log.warning(f"{error} Until then, release {release.name} answers all but texts.")
    return finder
