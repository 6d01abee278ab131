"""Freeing space in a work folder."""

import logging
import shutil
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from sidmill.engine import checkpoint
from sidmill.engine.retention import retained
from sidmill.engine.run import DESCRIPTION, Busy, Description, Undescribed, lock_run
from sidmill.errors import InputError

log = logging.getLogger("sidmill")


@dataclass(frozen=True)
class Removal:
    path: Path
    size: int
    reason: str


@dataclass(frozen=True)
class Pruned:
    """What `prune` removed, or in a dry run would remove."""

    removals: list[Removal]
    live: list[str]  # fingerprints of the runs that were training, and so were left alone

    @property
    def bytes_freed(self) -> int:
        return sum(removal.size for removal in self.removals)


def prune(work: str | Path, *, keep_runs: int = 3, protect: Collection[str] = (), dry_run: bool = False) -> Pruned:
    """Delete superseded runs under `work`, and from the others whatever their retention rule does not keep.

    A run is superseded once `keep_runs` finished runs of the same recipe were used more recently; calling `train` on a
    run uses it. So an interrupted run stays resumable until that many others have finished. A run that is training, or
    whose fingerprint is in `protect`, is never superseded. Folders that are not runs are never touched.
    """
    if keep_runs < 1:
        raise InputError(f"keep_runs must be at least 1, not {keep_runs}.")
    root = Path(work)
    removals = [_removal(path, "left by a crash") for path in root.glob(".*.removed.partial")]
    if not dry_run:
        for removal in removals:
            shutil.rmtree(removal.path, ignore_errors=True)
    live: list[str] = []
    finished: dict[str, int] = {}
    for path in sorted(root.glob(f"[!.]*/{DESCRIPTION}"), key=lambda path: -path.stat().st_mtime_ns):
        folder = path.parent
        try:
            with lock_run(folder, "owner", 0), lock_run(folder, "writer", 0):
                description = Description.read(folder)
                if finished.get(description.recipe, 0) >= keep_runs and folder.name not in protect:
                    found = [_removal(folder, "superseded")]
                else:
                    found, final = _unneeded(folder / "checkpoints", description)
                    finished[description.recipe] = finished.get(description.recipe, 0) + final
                if not dry_run:
                    for removal in found:
                        checkpoint.remove(removal.path)
                removals += found
        except Busy:
            live.append(folder.name)
        except Undescribed:
            log.warning("%s is unreadable, so that run is left alone.", path)
    return Pruned(removals, live)


def _unneeded(root: Path, description: Description) -> tuple[list[Removal], bool]:
    """What a kept run does not need, and whether it has finished. Only intact checkpoints count for retention."""
    intact, _ = checkpoint.scan(root)
    policy = description.checkpoint
    keep = retained(intact, description.watch.values(), policy.keep_newest, policy.keep_best)
    found = [_removal(each.folder, "not retained") for each in intact if each.step not in keep]
    found += [_removal(path, "damaged") for path in root.glob("damaged-*")]
    found += [_removal(path, "left by a crash") for path in root.glob(".*.partial")]
    return found, bool(intact) and intact[-1].final


def _removal(folder: Path, reason: str) -> Removal:
    return Removal(folder, sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()), reason)
