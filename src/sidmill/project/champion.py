"""The release in use. The link `releases/champion` decides which it is, and everything else is made to follow it.

So a promotion happens at the one moment when the link is swapped. Before it the old champion is untouched, and what
comes after it is done again by every later run until it has been done.
"""

import re
import shutil
from pathlib import Path
from typing import Any

from sidmill.errors import InputError
from sidmill.params import Params
from sidmill.project import graph, layout
from sidmill.project.layout import CHAMPION, RELEASES
from sidmill.project.reports import RELEASE_TAG, log_release, packages_for
from sidmill.release.release import Release, load
from sidmill.stages.identity import changed_inputs
from sidmill.stages.parent import check_params
from sidmill.storage import read_json, write_json
from sidmill.tracking import registry
from sidmill.tracking.store import Store

FORMAT_VERSION = 1
ALIAS = "champion"
ROLLBACK = RELEASES / "rollback.json"


def champion() -> Release | None:
    if not CHAMPION.is_symlink():
        if CHAMPION.exists():
            raise InputError(f"{CHAMPION} must be a link to a folder beside it. Restore it with git, or move it away.")
        return None
    return _stored(CHAMPION.readlink().name)


def previous_release(params: Params) -> Release | None:
    """DVC knows the parent by its path alone, so the path must always mean the same release."""
    if not params.release.previous:
        return None
    path, where = Path(params.release.previous), f"{layout.PARAMS}, release.previous"
    if path.resolve() in (layout.RELEASE.resolve(), layout.ASSIGNED.resolve()):
        raise InputError(
            f"{where}: the pipeline overwrites {path}. Name a copy of it, or let `make retrain` promote it."
        )
    if path.is_symlink():
        raise InputError(
            f"{where}: DVC cannot see the link {path} move. Name its target, {path.parent / path.readlink()}."
        )
    if not path.is_absolute() and not path.exists():
        path = layout.home() / path
    if not path.exists() and path.with_name(path.name + ".dvc").exists():
        raise InputError(f"{where}: {params.release.previous} is not in this copy yet. Run `dvc pull`.")
    release = load(path)
    check_params(params, release)
    return release


def promote(release: Release) -> None:
    folder = RELEASES / release.name
    if not _is_whole(folder):
        shutil.rmtree(folder, ignore_errors=True)
        release.save(folder)
    _make_champion(folder)


def sync_champion() -> None:
    """Make the next run's parent and MLflow's alias follow the link, which completes a promotion that was cut short."""
    if release := champion():
        folder = RELEASES / release.name
        graph.set_param("release", "previous", folder.as_posix())
        _register(layout.store_of(layout.read_params()), release, folder)


def _register(store: Store, release: Release, folder: Path) -> None:
    """Give the release a run of its own, register it, and point the alias at it."""
    now = registry.aliased(store, store.model, ALIAS)
    if now and now.tags.get(RELEASE_TAG) == release.name:
        return
    run_id, packages = store.ensure_run(release.name, f"release {release.name}"), packages_for(release)
    log_release(store, run_id, release, folder)
    tags = {RELEASE_TAG: release.name}
    registry.register(
        store, run_id, folder, name=store.model, loader="tokenizer", alias=ALIAS, packages=packages, tags=tags
    )


def roll_back(name: str | None = None) -> Release:
    """Go back to the champion's parent, or to the release `name`. The data that was left is not promoted again."""
    leaving = champion()
    if leaving is None:
        raise InputError("There is no champion to roll back from. `make retrain` promotes the first.")
    name = name or leaving.manifest["parent"]
    if name is None:
        raise InputError(f"The champion {leaving.name} has no parent. Name a release in {RELEASES}/ with TO=name.")
    target = _stored(Path(name).name)
    if target.name != leaving.name:
        left = [*_withdrawn(leaving), leaving.manifest["inputs"]]
        # The leaving champion's entry stays, in case the link is never swapped.
        withdrawn = {leaving.name: _withdrawn(leaving), target.name: left}
        write_json(ROLLBACK, {"format_version": FORMAT_VERSION, "withdrawn": withdrawn})
    _make_champion(RELEASES / target.name)
    return target


def was_withdrawn(release: Release, inputs: dict[str, str]) -> bool:
    """Whether the champion `release` was rolled back to from a release that was made from these inputs."""
    return any(not changed_inputs(each, inputs) for each in _withdrawn(release))


def _make_champion(folder: Path) -> None:
    graph.add(folder)
    _point(folder)
    sync_champion()


def _point(folder: Path) -> None:
    draft = CHAMPION.with_name(f".{CHAMPION.name}.partial")
    draft.unlink(missing_ok=True)
    draft.symlink_to(folder.name)
    draft.replace(CHAMPION)


def _stored(name: str) -> Release:
    folder = RELEASES / name
    if not re.fullmatch(r"[0-9a-f]{12}", name) or not folder.is_dir():
        known = sorted(path.stem for path in RELEASES.glob("*.dvc"))
        advice = "Run `dvc pull`." if name in known else f"The releases are {', '.join(known)}."
        raise InputError(f"Release {name!r} is not in {RELEASES}/. {advice}")
    return load(folder)


def _is_whole(folder: Path) -> bool:
    try:
        return load(folder).name == folder.name
    except InputError:
        return False


def _withdrawn(release: Release) -> list[dict[str, Any]]:
    return read_json(ROLLBACK, FORMAT_VERSION)["withdrawn"].get(release.name, []) if ROLLBACK.exists() else []
