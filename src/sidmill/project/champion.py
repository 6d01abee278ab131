"""The release in use. The link `releases/champion` decides which it is, and everything else is made to follow it.

A promotion happens at the one moment when the link is swapped. Before it the old champion is untouched, and what comes
after it is repeated by every later run until it has been done.

`releases/history.json` lists the promotions, each with an id that is a hash of all before it. A copy of the project may
move a shared MLflow's champion only if that one's promotion is in its own list, as git moves a branch only forwards.
"""

import re
import shutil
from collections.abc import Callable
from contextlib import nullcontext, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, NamedTuple

from sidmill.errors import GateError, InputError
from sidmill.gate.record import nights_of, record_of
from sidmill.migrate import promotions as migrate
from sidmill.params import Params
from sidmill.project import graph, layout, pruning, recommending
from sidmill.project.layout import CHAMPION, RELEASES
from sidmill.project.reports import RELEASE_TAG, flat_metrics, log_datasets, log_release, packages_for
from sidmill.release.redaction import without_secrets
from sidmill.release.release import Release, load, load_tokenizer_only
from sidmill.stages.identity import changed_inputs
from sidmill.stages.parent import check_params
from sidmill.storage import atomic, fingerprint, read_json, write_json
from sidmill.tracking import access, registry
from sidmill.tracking.registry import Version
from sidmill.tracking.store import AccessError, Point, Store, TrackingError, tolerating_outage

if TYPE_CHECKING:
    from sidmill.recommender.model import Model

FORMAT_VERSION = 1
HISTORY = RELEASES / "history.json"
ROLLBACK = RELEASES / "rollback.json"
PROMOTION_TAG = "sidmill.promotion"
LATER = "The next `make retrain` will tell it of the champion."
UNCHECKED = f"So it is not known whether this copy is behind the team's champion. {LATER}"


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
    for other in params.release.reserve or ():
        if not (layout.home() / other).exists():
            raise InputError(
                f"{layout.PARAMS}, release.reserve: {other} was in use, so its IDs must be reserved, but it is not in "
                f"this copy. Run `dvc pull`. If it is lost for good, delete {other}.dvc."
            )
    release = load(path)
    check_params(params, release)
    return release


def promote(release: Release, recommender: "Model | None" = None, share: Callable[[], None] | None = None) -> None:
    """`share` hands the project's files to the team. MLflow hears last, so it never names a champion that they lack."""
    if (store := _store()).shared:
        try:
            _check_current(store, registry.latest_promotion(store), _history())
            _check_may_write(store)
        except TrackingError as error:  # a copy that is behind would give out IDs that the team's champion has given
            raise TrackingError(
                f"{error} Nothing is promoted, as this copy may be behind the team's champion. Run it again later."
            ) from None
    pruning.prune_releases(layout.read_params(), promoted())  # now, so that a worker's one commit has it
    _keep(release)
    _keep_recommender(release, recommender)
    _make_champion(release.name, _history(), share)


def sync_champion(share: bool = False) -> None:
    """Complete a promotion that was cut short, or raise `Stale`.

    `share` is for a worker. Nobody reads its warnings, so an outage fails it.
    """
    release = champion()
    with nullcontext() if share else tolerating_outage(UNCHECKED if _store().shared else LATER):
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
    with tolerating_outage(UNCHECKED if store.shared else LATER):  # it gives out no IDs, and may be urgent
        head = registry.latest_promotion(store)
        _check_may_write(store)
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
                _keep_recommender(target, model.on(target))  # or a server that has one could not follow
        left = [*_withdrawn(leaving), leaving.manifest["inputs"]]
        # The leaving champion's entry stays, in case the link is never swapped.
        withdrawn = {leaving.name: _withdrawn(leaving), target.name: left}
        write_json(ROLLBACK, {"format_version": FORMAT_VERSION, "withdrawn": withdrawn})
    _make_champion(target.name, history)
    return target


def promoted() -> list[str]:
    """The name of each champion in turn, up to the present one."""
    return [each.release for each in _history()]


def was_withdrawn(release: Release, inputs: dict[str, str]) -> bool:
    """Whether the champion `release` was rolled back to from a release that was made from these inputs."""
    return any(not changed_inputs(each, inputs) for each in _withdrawn(release))


def to_reserve(name: str) -> list[Path]:
    """The other releases that have been the champion, and whose IDs the release `name` does not account for."""
    manifest, kept = load_tokenizer_only(RELEASES / name).manifest, _kept()
    served = migrate.served(manifest, promoted(), kept)
    return [RELEASES / other for other in kept if other in served and other not in (name, *manifest["predecessors"])]


def _make_champion(name: str, history: list[Promotion], share: Callable[[], None] | None = None) -> None:
    graph.add(RELEASES / name)
    before = _history(), CHAMPION.readlink().name if CHAMPION.is_symlink() else None
    _point(name, _extended(history, name))
    try:
        if share:
            share()
        sync_champion(share is not None)
    except (Stale, AccessError):  # another copy promoted first, or MLflow will not have this one's
        _point(before[1], before[0])
        raise


def _point(name: str | None, history: list[Promotion]) -> None:
    write_json(HISTORY, {"format_version": FORMAT_VERSION, "promotions": [each._asdict() for each in history]})
    _link(CHAMPION, name)
    _follow(name)


def _follow(name: str | None) -> None:
    """Make the recommender's link and the next run's params agree with the champion `name`."""
    _link(
        recommending.LINK, recommending.model_folder(name).name if name and recommending.has_recommender(name) else None
    )
    graph.set_param("release", "previous", name and (RELEASES / name).as_posix())
    graph.set_param("release", "reserve", (name and [path.as_posix() for path in to_reserve(name)]) or None)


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
    _check_may_write(store)
    if release is None:
        return
    run_id, folder = store.ensure_run(release.name, f"release {release.name}"), RELEASES / release.name
    recommender = None
    if recommending.has_recommender(release.name):
        log_datasets(store, run_id, release)
        recommender = recommending.register(store, run_id, recommending.model_folder(release.name), release.name, {})
    if not (head and _promotion(head) == history[-1]):
        log_release(store, run_id, release, folder)
        _log_nights(store, release)
        tags = {RELEASE_TAG: release.name, PROMOTION_TAG: history[-1].id}
        with without_secrets(folder) as clean:
            model = registry.Model(clean, "tokenizer", packages_for(release), flat_metrics(release), tags=tags)
            registry.propose_promotion(store, run_id, model, replaces=head)
    _check_current(store, registry.move_champion(store), history)
    if recommender:
        registry.set_alias(recommending.model_registry(store), registry.CHAMPION, recommender)


def _log_nights(store: Store, release: Release) -> None:
    """One run has them all. A night's step is the time of its newest row, so one after a rollback has its own."""
    if (record := record_of(release)) and record.nights:
        points = [
            Point(name, int(night["time"]), value, night["time"] if record.dated else None)
            for night in record.nights
            for name, value in night.items()
            if name != "time"
        ]
        run_id = store.ensure_run("nights")
        store.append(run_id, points, store.logged_steps(run_id))


def _take_over(store: Store, head: Version, scratch: Path) -> None:
    """Fetch MLflow's champion, and its recommender."""
    _keep(release := load(registry.download(store, head, scratch / "release")))
    beside = registry.aliased(models := recommending.model_registry(store), registry.CHAMPION)
    if beside and beside.tags.get(RELEASE_TAG) == release.name:
        from sidmill.recommender.files import load_model

        _keep_recommender(release, load_model(registry.download(models, beside, scratch / "recommender")))


def _promotion(version: Version) -> Promotion:
    name = version.tags.get(RELEASE_TAG, "unknown")
    return Promotion(name, migrate.promotion_id(version.tags.get(PROMOTION_TAG), name))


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


def _check_may_write(store: Store) -> None:
    if store.shared:
        recommends = layout.read_params().recommender.keep
        access.check_may_write([store, recommending.model_registry(store)] if recommends else [store])


def _store() -> Store:
    return layout.open_store(layout.read_params())


def _keep(release: Release) -> None:
    folder = RELEASES / release.name
    try:
        whole = load(folder).manifest["files"] == release.manifest["files"]  # a withdrawn one may have its name
    except InputError:
        whole = False
    if not whole:
        shutil.rmtree(folder, ignore_errors=True)
        release.save(folder)


def _keep_recommender(release: Release, model: "Model | None") -> None:
    folder = recommending.model_folder(release.name)
    Path(f"{folder}.dvc").unlink(missing_ok=True)
    shutil.rmtree(folder, ignore_errors=True)
    if model:
        from sidmill.recommender.files import save_model
        from sidmill.recommender.report import report

        save_model(model, folder, report(model, nights_of(release)))
        graph.add(folder)


def _kept() -> list[str]:
    """The names of the releases that DVC keeps, whether or not this copy has pulled them."""
    return sorted(path.stem for path in RELEASES.glob("?" * 12 + ".dvc"))


def _stored(name: str) -> Release:
    folder = RELEASES / name
    if not re.fullmatch(r"[0-9a-f]{12}", name) or not folder.is_dir():
        known = _kept()
        advice = "Run `dvc pull`." if name in known else f"The releases are {', '.join(known) or 'none'}."
        raise InputError(f"Release {name!r} is not in {RELEASES}/. {advice}")
    return load(folder)


def _withdrawn(release: Release) -> list[dict[str, Any]]:
    return read_json(ROLLBACK, FORMAT_VERSION)["withdrawn"].get(release.name, []) if ROLLBACK.exists() else []
