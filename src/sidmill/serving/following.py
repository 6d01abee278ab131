"""Following paths, or MLflow's aliases, to whichever sound release and recommender they hold."""

import logging
import os
import re
import shutil
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from sidmill.commands.lookup import Finder
from sidmill.errors import InputError, SidmillError
from sidmill.release.release import load
from sidmill.serving.allocators import trim
from sidmill.serving.sharing import free_unused, share_arrays
from sidmill.storage import atomic
from sidmill.tracking import registry
from sidmill.tracking.database import DATABASE
from sidmill.tracking.store import Store

if TYPE_CHECKING:
    from sidmill.commands.recommend import Recommender

log = logging.getLogger("sidmill")

SECONDS_BETWEEN_LOOKS = 0.5
SECONDS_BETWEEN_REGISTRY_LOOKS = 5


@dataclass(frozen=True)
class Served:
    """All that answers a request. The recommender is always on the finder's release."""

    finder: Finder
    recommender: "Recommender | None"
    written: float = 0  # when the recommender's files were, or without one the release's

    @property
    def name(self) -> str:
        also = f" and recommender {self.recommender.name}" if self.recommender else ""
        return f"release {self.finder.release.name}{also}"


class Mirror:
    """A link to a local copy of the registered model that `address` names now."""

    def __init__(self, address: str, link: Path) -> None:
        if not (parts := re.fullmatch(r"models:/([^/@]+)@(\w[\w-]*)", address)):
            raise InputError(f"{address}: name a registered model and its alias, as in models:/shop@champion.")
        self.address, self.link, self.store, self.alias = (
            address,
            link,
            Store(Path.cwd()).with_model(parts[1]),
            parts[2],
        )
        if not self.store.shared and not Path(DATABASE).exists():
            raise InputError(f"{address}: set MLFLOW_TRACKING_URI to the server that has this model.")
        self.version, self.due = 0, 0.0
        self.failure: str | None = None
        self._fetch()

    def refresh(self) -> None:
        if time.monotonic() < self.due:
            return
        try:
            self._fetch()
            self.failure = None
        except (SidmillError, OSError) as error:
            if self.failure is None:
                log.warning(f"{error} Still serving version {self.version} of {self.store.model}.")
            self.failure = f"{self.address} cannot be followed just now. The server's log says why."
        self.due = time.monotonic() + SECONDS_BETWEEN_REGISTRY_LOOKS

    def _fetch(self) -> None:
        if (version := registry.aliased(self.store, self.alias)) is None:
            raise InputError(f"{self.address}: MLflow has no such model or alias. `make retrain` promotes a champion.")
        if version.number != self.version:
            copies = self.link.with_suffix(".copies")
            with atomic(copies / str(version.number)) as draft:
                folder = registry.download(self.store, version, draft).relative_to(draft)
                for file in (draft / folder).iterdir():  # the model is as old as its version, and not as this copy
                    os.utime(file, (version.created, version.created))
            with atomic(self.link) as draft:
                draft.symlink_to(copies / str(version.number) / folder)
            shutil.rmtree(copies / str(self.version), ignore_errors=True)
            self.version = version.number


class Follower:
    """`served` is replaced in one step, and only by what is checked and ready to answer.

    A recommender that is a link moves with the release, so neither is taken up until the two name the same release.
    One that is a plain folder stays, and is put on each new release. The `catalog` is followed by itself.
    """

    def __init__(
        self,
        path: Path,
        recommender: Path | None = None,
        scratch: Path = Path(),
        *,
        catalog: Path | None = None,
        shared: Path | None = None,
    ) -> None:
        """Either may be an address in MLflow's registry, whose model is then copied into `scratch`.

        Followers with the same folder `shared` have one copy of each large array between them.
        """
        self._shared, self._loaded = shared, True
        self._mirrors: list[Mirror] = []
        path = self._local(path, scratch / "release")
        recommender = self._local(recommender, scratch / "recommender") if recommender else None
        self.path, self.recommender = path.absolute(), recommender.absolute() if recommender else None
        self._seen = self._state()
        self.catalog = catalog.absolute() if catalog else None
        self._catalog_seen = self.catalog and _file_state(self.catalog)
        self.served = self._share(self._with_catalog(_ready(path, recommender, paired=False)))
        self._fault: str | None = None
        self._catalog_fault: str | None = None

    @property
    def refused(self) -> str | None:
        """Why what is being followed may not be what is served."""
        faults = self._fault, self._catalog_fault, *(mirror.failure for mirror in self._mirrors)
        return next(filter(None, faults), None)

    def look(self) -> None:
        """Take up what is at the paths, if anything there has changed."""
        for mirror in self._mirrors:
            mirror.refresh()
        if self.catalog and (state := _file_state(self.catalog)) != self._catalog_seen:
            self._catalog_seen = state
            self._catalog_fault = self._take_up(self.catalog, lambda: self._with_catalog(self.served))
        if (state := self._state()) != self._seen:
            self._seen, paired = state, bool(self.recommender and self.recommender.is_symlink())
            self._fault = self._take_up(self.path, lambda: _ready(self.path, self.recommender, paired, self.served))

    @contextmanager
    def following(self) -> Iterator[None]:
        """Keep looking, in a thread, while the block runs."""
        done = threading.Event()

        def keep_looking() -> None:
            while not done.wait(SECONDS_BETWEEN_LOOKS):
                if self._loaded:  # at the last look, so that the old release's requests have had time to end
                    self._loaded = False
                    trim()
                    if self._shared:
                        free_unused(self._shared)
                self.look()

        thread = threading.Thread(target=keep_looking, name="sidmill-follower")
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()

    def _take_up(self, path: Path, prepare: Callable[[], Served]) -> str | None:
        """Serve what `prepare` makes of `path`, or return why not."""
        self._loaded = True
        try:
            self.served = self._share(prepare())
        except Exception as error:  # whatever is wrong with the new files, the old ones must go on
            fault = str(error) if isinstance(error, SidmillError) else f"{path}: cannot be read ({error})."
            log.warning(f"{fault} Still serving {self.served.name}.")
            return fault
        log.info(f"Now serving {self.served.name}{f', with the new {path.name}' * (path == self.catalog)}.")
        return None

    def _with_catalog(self, served: Served) -> Served:
        if not self.catalog:
            return served
        recommender = served.recommender and served.recommender.with_catalog(self.catalog)
        finder = served.finder.with_catalog((recommender and recommender.catalog) or self.catalog)
        return replace(served, finder=finder, recommender=recommender)

    def _share(self, served: Served) -> Served:
        if self._shared:
            share_arrays(served, self._shared)
        return served

    def _local(self, path: Path, link: Path) -> Path:
        if not str(path).startswith("models:"):
            return path
        self._mirrors.append(Mirror(str(path), link))
        return link

    def _state(self) -> object:
        return [_file_state(path) for path in (self.path, self.recommender) if path]


def _file_state(path: Path) -> object:
    """Every file counts, so that a folder that was refused is tried again once it is whole."""
    try:
        folder = path.resolve()
        stats = {file.name: file.stat() for file in (folder.iterdir() if folder.is_dir() else [folder])}
    except (OSError, RuntimeError):  # the second is a loop of links
        return None
    return folder, {name: (stat.st_ino, stat.st_size, stat.st_ctime_ns) for name, stat in stats.items()}


def _ready(path: Path, model: Path | None, paired: bool, before: Served | None = None) -> Served:
    """The release and the recommender, with all that their first request would otherwise wait for.

    The catalog of what was served `before` passes on to these.
    """
    release, recommender = load(path), None
    if model:
        from sidmill.commands.recommend import Recommender, ready_to_serve

        recommender = Recommender.load(model)
        if paired and recommender.release != release.name:
            raise InputError(
                f"{model} is a recommender of release {recommender.release}, but {path} is release {release.name}. "
                "Both are taken up once they agree."
            )
        recommender = ready_to_serve(recommender.on(release), before.recommender if before else None)
    finder = Finder(release)
    if before and (catalog := before.finder.catalog):
        finder.catalog = recommender.catalog if recommender else catalog.on(release.table("ids")["key"])
    finder.warm()
    prefixes = [[level["values"][0] for level in release.manifest["prefixes"]]]
    finder.encode(None, [release.tokenizer.centre.tolist()], prefixes)
    if finder.embeds:
        try:
            finder.search("ready", 1)
        except SidmillError as error:
            finder.encoder_missing = True
            log.warning(f"{error} Until then, release {release.name} encodes no texts, and searches by keywords alone.")
    return Served(finder, recommender, min(file.stat().st_mtime for file in (model or path).iterdir()))
