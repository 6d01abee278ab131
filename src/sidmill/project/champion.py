"""The release in use. The link `releases/champion` decides which it is, and everything else is made to follow it.

A promotion happens at the one moment when the link is swapped. Before it the old champion is untouched, and what comes
after it is repeated by every later run until it has been done.

`releases/history.json` lists the promotions, each with an id that is a hash of all before it. A copy of the project may
move a shared MLflow's champion only if that one's promotion is in its own list, as git moves a branch only forwards.
"""

import re
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, NamedTuple

from sidmill.errors import GateError, InputError
from sidmill.params import Params
from sidmill.project import graph, layout, recommending
from sidmill.project.layout import CHAMPION, RELEASES
from sidmill.project.reports import RELEASE_TAG, flat_metrics, log_release, packages_for
from sidmill.release.release import Release, load
from sidmill.stages.identity import changed_inputs
from sidmill.stages.parent import check_params
from sidmill.storage import atomic, fingerprint, read_json, write_json
from sidmill.tracking import registry
from sidmill.tracking.registry import Version
from sidmill.tracking.store import Store, tolerating_outage

if TYPE_CHECKING:
    from sidmill.recommender.model import Model

FORMAT_VERSION = 1
HISTORY = RELEASES / "history.json"
ROLLBACK = RELEASES / "rollback.json"
PROMOTION_TAG = "sidmill.promotion"
LATER = "The next `make retrain` will tell it of the champion."


class Stale(GateError):
    """MLflow has a champion that this copy of the project has not seen."""


class Promotion(NamedTuple):
    release: str
    id: str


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


def promote(release: Release, recommender: "Model | None" = None, share: Callable[[], None] | None = None) -> None:
    """`share` hands the project's files to the team. MLflow hears last, so it never names a champion that they lack."""
    _keep(release)
    _keep_recommender(release.name, recommender)
    _make_champion(release.name, _history(), share)


def sync_champion() -> None:
    """Complete a promotion that was cut short, or raise `Stale`."""
    release = champion()
    with tolerating_outage(LATER):
        _tell_mlflow()
    if release:
        _follow(release.name)


def roll_back(name: str | None = None) -> Release:
    """Go back to the champion's parent, or to the release `name`. The data that was left is not promoted again.

    Naming MLflow's champion takes it over, even if this copy is stale.
    """
    leaving, history = champion(), _history()
    if name is None:
        if leaving is None:
            raise InputError("There is no champion to roll back from. `make retrain` promotes the first.")
        if (name := leaving.manifest["parent"]) is None:
            raise InputError(f"The champion {leaving.name} has no parent. Name a release in {RELEASES}/ with TO=name.")
    name, store = Path(name).name, _store()
    with tolerating_outage(LATER):
        head = registry.latest_promotion(store)
        if head and _is_stale(store, head, history) and _promotion(head).release == name:
            with TemporaryDirectory() as scratch:
                _take_over(store, head, Path(scratch))
            history = [*history, _promotion(head)]
        else:
            _check_current(store, head, history)
    target = _stored(name)
    if leaving and target.name != leaving.name:
        if not recommending.has_recommender(name) and (model := recommending.stored(leaving)):
            with suppress(InputError):  # other codebooks
                _keep_recommender(name, model.on(target))  # or a server that has one could not follow
        left = [*_withdrawn(leaving), leaving.manifest["inputs"]]
        # The leaving champion's entry stays, in case the link is never swapped.
        withdrawn = {leaving.name: _withdrawn(leaving), target.name: left}
        write_json(ROLLBACK, {"format_version": FORMAT_VERSION, "withdrawn": withdrawn})
    _make_champion(target.name, history)
    return target


def was_withdrawn(release: Release, inputs: dict[str, str]) -> bool:
    """Whether the champion `release` was rolled back to from a release that was made from these inputs."""
    return any(not changed_inputs(each, inputs) for each in _withdrawn(release))


def _make_champion(name: str, history: list[Promotion], share: Callable[[], None] | None = None) -> None:
    graph.add(RELEASES / name)
    before = _history(), CHAMPION.readlink().name if CHAMPION.is_symlink() else None
    _point(name, _extended(history, name))
    try:
        if share:
            with tolerating_outage(LATER):
                _check_current(_store(), registry.latest_promotion(_store()), _history())
            share()
            _tell_mlflow()  # nobody reads this run's warnings, so an outage fails it
        else:
            sync_champion()
    except Stale:  # another copy promoted first
        _point(before[1], before[0])
        raise


def _point(name: str | None, history: list[Promotion]) -> None:
    write_json(HISTORY, {"format_version": FORMAT_VERSION, "promotions": [each._asdict() for each in history]})
    _link(CHAMPION, name)
    _follow(name)


def _follow(name: str | None) -> None:
    """Make the recommender's link and the next run's parent agree with the champion `name`."""
    _link(recommending.LINK, recommending.folder_of(name).name if name and recommending.has_recommender(name) else None)
    graph.set_param("release", "previous", name and (RELEASES / name).as_posix())


def _link(link: Path, target: str | None) -> None:
    if target is None:
        link.unlink(missing_ok=True)
    else:
        with atomic(link) as draft:
            draft.symlink_to(target)


def _history() -> list[Promotion]:
    """The promotions up to the one that the link shows."""
    stored = read_json(HISTORY, FORMAT_VERSION)["promotions"] if HISTORY.exists() else []
    history = [Promotion(each["release"], each["id"]) for each in stored]
    if not CHAMPION.is_symlink():
        return history
    name = CHAMPION.readlink().name
    cut_short = len(history) > 1 and history[-2].release == name != history[-1].release
    return history[:-1] if cut_short else _extended(history, name)


def _extended(history: list[Promotion], name: str) -> list[Promotion]:
    if history and history[-1].release == name:
        return history
    return [*history, Promotion(name, fingerprint([history[-1].id if history else None, name]))]


def _tell_mlflow() -> None:
    """Give the champion a run of its own, register it as the successor of MLflow's, and move the alias."""
    store, history, release = _store(), _history(), champion()
    head = registry.latest_promotion(store)
    _check_current(store, head, history)
    if release is None:
        return
    run_id, folder = store.ensure_run(release.name, f"release {release.name}"), RELEASES / release.name
    recommender = None
    if recommending.has_recommender(release.name):
        recommender = recommending.register(store, run_id, recommending.folder_of(release.name), release.name, {})
    if not (head and _promotion(head) == history[-1]):
        log_release(store, run_id, release, folder)
        tags = {RELEASE_TAG: release.name, PROMOTION_TAG: history[-1].id}
        model = registry.Model(folder, "tokenizer", packages_for(release), flat_metrics(release), tags=tags)
        registry.propose_promotion(store, run_id, model, replaces=head)
    _check_current(store, registry.move_champion(store), history)
    if recommender:
        registry.set_alias(recommending.registry_of(store), registry.CHAMPION, recommender)


def _take_over(store: Store, head: Version, scratch: Path) -> None:
    """Fetch MLflow's champion, and its recommender."""
    _keep(release := load(registry.download(store, head, scratch / "release")))
    beside = registry.aliased(models := recommending.registry_of(store), registry.CHAMPION)
    if beside and beside.tags.get(RELEASE_TAG) == release.name:
        from sidmill.recommender.model import Model

        _keep_recommender(release.name, Model.load(registry.download(models, beside, scratch / "recommender")))


def _promotion(version: Version) -> Promotion:
    """The first releases of sidmill kept no history, so a champion of theirs begins one."""
    name = version.tags.get(RELEASE_TAG, "unknown")
    return Promotion(name, version.tags.get(PROMOTION_TAG) or _extended([], name)[0].id)


def _is_stale(store: Store, head: Version, history: list[Promotion]) -> bool:
    return store.shared and _promotion(head) not in history


def _check_current(store: Store, head: Version | None, history: list[Promotion]) -> None:
    if head and _is_stale(store, head, history):
        name = _promotion(head).release
        raise Stale(
            f'The champion of "{store.model}" in MLflow is {name}, which this copy has not seen. Nothing is changed. '
            f"Run `git pull && dvc pull`, or take it over with `make rollback TO={name}`. If it is another project's, "
            "set tracking.project to a name of your own."
        )


def _store() -> Store:
    return layout.store_of(layout.read_params())


def _keep(release: Release) -> None:
    folder = RELEASES / release.name
    try:
        whole = load(folder).name == release.name
    except InputError:
        whole = False
    if not whole:
        shutil.rmtree(folder, ignore_errors=True)
        release.save(folder)


def _keep_recommender(release: str, model: "Model | None") -> None:
    folder = recommending.folder_of(release)
    Path(f"{folder}.dvc").unlink(missing_ok=True)
    shutil.rmtree(folder, ignore_errors=True)
    if model:
        model.save(folder)
        graph.add(folder)


def _stored(name: str) -> Release:
    folder = RELEASES / name
    if not re.fullmatch(r"[0-9a-f]{12}", name) or not folder.is_dir():
        known = sorted(path.stem for path in RELEASES.glob("?" * 12 + ".dvc"))
        advice = "Run `dvc pull`." if name in known else f"The releases are {', '.join(known) or 'none'}."
        raise InputError(f"Release {name!r} is not in {RELEASES}/. {advice}")
    return load(folder)


def _withdrawn(release: Release) -> list[dict[str, Any]]:
    return read_json(ROLLBACK, FORMAT_VERSION)["withdrawn"].get(release.name, []) if ROLLBACK.exists() else []
