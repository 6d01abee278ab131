"""`sidmill.Recommender`, behind `sidmill recommender fit`, `sidmill recommend` and the server: keys in, keys out."""

import logging
import os
from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import polars as pl

from sidmill import params as schema
from sidmill.catalog.interactions import read_interactions
from sidmill.catalog.items import Catalog
from sidmill.errors import InputError
from sidmill.params.data import DataParams
from sidmill.recommender.histories import Histories
from sidmill.recommender.model import MANIFEST, Model, check_vacant
from sidmill.release.release import Release, load, table_of
from sidmill.stages.recommender import fit_recommender
from sidmill.storage import atomic
from sidmill.tracking.tensorboard import TensorBoardTracker

log = logging.getLogger("sidmill")

MOST_RECOMMENDED = 1000
Key = str | int


class Recommender:
    """Made by `Recommender.fit` or `Recommender.load`, and never changed."""

    def __init__(self, model: Model) -> None:
        self._model = model

    @classmethod
    def fit(
        cls,
        release: Release | str | Path,
        interactions: Any,
        out: str | Path | None = None,
        previous: "Recommender | str | Path | None" = None,
        params: Mapping[str, Any] | str | Path | None = None,
    ) -> "Recommender":
        """Learn from the interactions that the release's `prepare.split` leaves for training.

        With `out`, the model is saved there, and the same call resumes after an interruption. With `previous`, it is
        carried on from that model, in a fraction of the time. `params` is a params file or a mapping.
        """
        if isinstance(params, str | Path):
            return fit_values(release, interactions, out, previous, schema.gather(params), str(params))
        return fit_values(release, interactions, out, previous, schema.overlay({}, params or {}), "params")

    @classmethod
    def load(cls, path: str | Path) -> "Recommender":
        """Open the model in the folder `path`, and check each of its files."""
        return cls(Model.load(Path(path)))

    @property
    def name(self) -> str:
        """A hash of all that it has learnt, and of its release."""
        return self._model.name

    @property
    def release(self) -> str:
        """The name of the release whose items it recommends."""
        return self._model.facts.release

    def __repr__(self) -> str:
        return f"<Recommender {self.name}: {len(self._model.items.ids):,} items of release {self.release}>"

    def on(self, release: Release | str | Path) -> "Recommender":
        """The same model for another release, with no training. Its new items compete, and retired ones are gone."""
        return Recommender(self._model.on(release if isinstance(release, Release) else load(release)))

    def save(self, path: str | Path) -> None:
        """Write the model as a new folder, whole or not at all."""
        self._model.save(Path(path))

    def recommend(
        self,
        histories: Iterable[Iterable[Key]],
        k: int = 10,
        exclude: Iterable[Key] | None = None,
        among: Iterable[Key] | None = None,
    ) -> list[list[str]]:
        """The `k` best keys for each history, whose own keys come oldest first.

        Keys that the release lacks are passed over, and a history with none left gets the most popular items. Only
        keys in `among` and not in `exclude` are recommended. A list is shorter than `k` only if fewer are left.
        """
        if not isinstance(k, int | np.integer) or not 1 <= k <= MOST_RECOMMENDED:
            raise InputError(f"k is {k!r}. Ask for 1 to {MOST_RECOMMENDED:,} items.")
        rows = [self._rows_of(history, "Each history") for history in _listed(histories, "histories")]
        allowed = None if among is None and exclude is None else np.full(len(self._rows), among is None)
        if allowed is not None:
            allowed[self._rows_of(() if among is None else among, "among")] = True
            allowed[self._rows_of(() if exclude is None else exclude, "exclude")] = False
        items = np.array([row for history in rows for row in history], np.int64)
        ranked = self._model.rank(Histories.of(items, np.array(list(map(len, rows)), np.int64)), k, allowed)
        return [[self._keys[row] for row in found if row >= 0] for found in ranked.tolist()]

    def _rows_of(self, keys: Iterable[Key], name: str) -> list[int]:
        keys = _listed(keys, name)
        for kind in set(map(type, keys)):
            if not issubclass(kind, str | int | np.integer):  # 7.0 would silently match no "7"
                raise InputError(f"{name} must hold keys, as strings or integers, not a {kind.__name__}.")
        return [row for row in map(self._rows.get, map(str, keys)) if row is not None]

    @cached_property
    def _keys(self) -> list[str]:
        return self._model.items.table["key"].to_list()

    @cached_property
    def _rows(self) -> dict[str, int]:
        return {key: row for row, key in enumerate(self._keys)}


def _listed(values: Any, name: str) -> list[Any]:
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
        raise InputError(f'{name} must be a list, not a {type(values).__name__}, as in recommend([["a", "b"], ["c"]]).')
    return values.tolist() if hasattr(values, "tolist") else list(values)


def model_of(recommender: Recommender) -> Model:
    return recommender._model


def unknown_keys(recommender: Recommender, keys: Iterable[Key]) -> list[str]:
    """Those of `keys` that its release lacks, once each."""
    return [key for key in dict.fromkeys(map(str, keys)) if key not in recommender._rows]


def fit_values(
    release: Release | str | Path,
    interactions: Any,
    out: str | Path | None,
    previous: Recommender | str | Path | None,
    values: Mapping[str, Any],
    source: str,
) -> Recommender:
    """`Recommender.fit`, on params that are already merged."""
    is_file = isinstance(interactions, str | os.PathLike)
    if interactions is None:
        raise InputError("interactions: give the path of a file, or a table.")
    release = release if isinstance(release, Release) else load(release)
    previous = Recommender.load(previous) if isinstance(previous, str | Path) else previous
    before = model_of(previous) if previous else None
    stored, path = release.manifest["params"], os.fspath(interactions) if is_file else None
    inherited = {"prepare": stored["prepare"]} | ({"recommender": before.facts.params.model_dump()} if before else {})
    if stored["data"]["interactions"] == path:  # the same file is read in the same way
        inherited["data"] = stored["data"]
    params = schema.parse(schema.overlay(values, {"data.interactions": path}), source, inherited)
    out = None if out is None else Path(out)
    if out and not (out / MANIFEST).exists():
        check_vacant(out)
    items = Catalog(table_of(release, "ids")["key"], positional=release.manifest["positional"])
    used = read_interactions(params.data, items, None if is_file else interactions)
    if out is None:
        if params.runtime.launcher == "torchrun":
            raise InputError("Under torchrun, give fit an `out` folder that all the workers can reach.")
        with TemporaryDirectory(prefix="sidmill-") as scratch:
            return Recommender(fit_recommender(release, used, params, Path(scratch), (), before))
    work = out.resolve().with_name(out.resolve().name + ".work")
    if (out / MANIFEST).exists():  # it may be this very model, but refuse what plainly is not before any training
        facts = Model.load(out).facts
        if (facts.release, facts.params) != (release.name, params.recommender):
            check_vacant(out)
    boards = [TensorBoardTracker(work / "tensorboard")] if params.tracking.tensorboard else []
    model = fit_recommender(release, used, params, work, boards, before)
    if params.runtime.launcher != "torchrun" or os.environ["RANK"] == "0":
        model.save(out)
    return Recommender(model)


def recommend_for_log(recommender: Recommender, data: DataParams, top: int, out: Path) -> int:
    """Write a table of `user`, `rank` and `key` for every user of `data.interactions`, and return how many they are."""
    model = model_of(recommender)
    keys = model.items.table["key"]
    used = read_interactions(data, keys, user_keys=True)
    assert used is not None
    users = used.group_by("user", maintain_order=True).agg(pl.col("user_key").first(), pl.len())
    histories = Histories.of(used["item"].to_numpy().astype(np.int64), users["len"].to_numpy().astype(np.int64))
    ranked = model.rank(histories, top)
    user, place = np.nonzero(ranked >= 0)
    table = {"user": users["user_key"].gather(user), "rank": place + 1, "key": keys.gather(ranked[user, place])}
    with atomic(out) as draft:
        pl.DataFrame(table).write_parquet(draft, metadata={"format_version": "1", "recommender": model.name})
    return len(users)


def titles_of(recommender: Recommender, keys: list[str]) -> list[str]:
    """Empty for an item that has none."""
    titles = model_of(recommender).items.table["title"]
    return [titles[recommender._rows[key]] or "" for key in keys]
