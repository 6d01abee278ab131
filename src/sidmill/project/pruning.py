"""Deleting old releases and their recommenders, with their copies in DVC's cache and in the project's own MLflow.

A release's IDs stay reserved through every later release that lists it among its `predecessors`. After a rollback, the
next release reads all that came after the one that was gone back to. So a release may go once the champion lists it,
and every release that can still be gone back to is younger.
"""

import logging
import shutil
from collections.abc import Collection, Sequence
from pathlib import Path

from sidmill.errors import SidmillError
from sidmill.params import Params
from sidmill.project import graph, layout, recommending
from sidmill.project.layout import CHAMPION, RELEASES
from sidmill.project.reports import RELEASE_TAG
from sidmill.release.release import load_tokenizer_only
from sidmill.tracking import registry
from sidmill.tracking.store import tolerating_outage

log = logging.getLogger("sidmill")


def superseded(history: Sequence[str], predecessors: Collection[str], keep: int) -> set[str]:
    """Which of the champion's `predecessors` may go, if the last `keep` champions of `history` are to stay."""
    newest = list(dict.fromkeys(reversed(history)))[:keep]
    if len(newest) < keep:
        return set()
    start, kept = len(history), newest
    while (first := min(map(history.index, kept))) < start:  # further back, if one of them was rolled back to
        start, kept = first, list(history[first:])
    return set(predecessors) - set(kept)


def prune_releases(params: Params, history: Sequence[str], dry_run: bool = False) -> None:
    """Keep the champion, and the `prune.keep_releases` before it in `history`. Hold the project's lock."""
    if params.prune.keep_releases and history and CHAMPION.exists():
        predecessors = load_tokenizer_only(CHAMPION).manifest["predecessors"]
        delete_releases(params, superseded(history, predecessors, 1 + params.prune.keep_releases), dry_run)


def delete_releases(params: Params, names: set[str], dry_run: bool = False) -> None:
    """`names` must be among the champion's predecessors. One that the params name stays."""
    named = {Path(path).name for path in [params.release.previous, *(params.release.reserve or ())] if path}
    names = (names - named) & {path.stem for path in RELEASES.glob("*.dvc")}
    for name in sorted(names):
        log.info(f"  {RELEASES / name}: {'would be' if dry_run else 'is'} deleted, as its IDs are in a later release")
    if dry_run or not names:
        return
    if not (store := layout.open_store(params)).shared:  # a team's server is its admin's to clear
        with tolerating_outage("Its copies of those releases stay."):
            for models in (store, recommending.model_registry(store)):
                registry.delete_versions(models, lambda version: version.tags.get(RELEASE_TAG) in names)
            for name in names:
                store.delete_artifacts(name)
    remove([folder for name in sorted(names) for folder in (recommending.model_folder(name), RELEASES / name)])


def remove(folders: Sequence[Path]) -> None:
    """Delete folders that DVC keeps. Their `.dvc` files go last, so that what was cut short is found again."""
    for folder in folders:
        shutil.rmtree(folder, ignore_errors=True)
    try:
        graph.remove([file for folder in folders if (file := Path(f"{folder}.dvc")).exists()])
    except SidmillError as error:  # as when DVC cannot read another branch, which must not cost a night
        log.warning(f"{error} Its cache keeps its copies.")
