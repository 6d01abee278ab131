"""`sidmill.Recommender`, behind `sidmill recommender fit`, `sidmill recommend` and the server: keys in, keys out."""

import logging
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from copy import copy, deepcopy
from datetime import date
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sidmill.catalog.interactions import read_interactions
from sidmill.catalog.item_columns import ItemColumns, allowed_items
from sidmill.catalog.items import Catalog
from sidmill.catalog.key_lists import as_keys, as_list
from sidmill.catalog.orders import DAY
from sidmill.catalog.split import FOR_GOOD
from sidmill.commands.out import train_into
from sidmill.engine.tracker import Tracker
from sidmill.errors import InputError
from sidmill.params import ParamsLike, gather
from sidmill.params.recommender import ModelParams
from sidmill.recommender import training
from sidmill.recommender.events import as_seconds, read_histories
from sidmill.recommender.files import MANIFEST, check_vacant, load_model, save_model
from sidmill.recommender.histories import Histories
from sidmill.recommender.model import Model
from sidmill.recommender.reasons import Recommendation, described
from sidmill.recommender.report import report
from sidmill.recommender.slots import Slot, Slots
from sidmill.recommender.trainer import Trainer
from sidmill.recommender.unlearnt import on_unlearnt
from sidmill.release.release import Release, load
from sidmill.stages.parent import log_params

log = logging.getLogger("sidmill")

Key = str | int
Keys = Iterable[Key]
History = Iterable[Key | Mapping[str, Any]]


class Answer(NamedTuple):
    keys: list[list[str]]
    scores: np.ndarray  # (histories, k)
    details: list[list[Recommendation]]  # empty unless they were asked for
    known: int  # how many different keys of the histories the release has
    unknown: list[str]  # those that it lacks, once each
    fallbacks: int  # the histories that got the most popular items, as they have no known key


class Recommender:
    """Made by `Recommender.fit` or `Recommender.load`, and never changed."""

    def __init__(self, model: Model, catalog: ItemColumns | None = None) -> None:
        self._model, self._catalog, self._slots = model, catalog, Slots(model)

    @classmethod
    def fit(
        cls,
        release: Release | str | Path,
        interactions: Any,
        out: str | Path | None = None,
        previous: "Recommender | str | Path | None" = None,
        params: ParamsLike = None,
    ) -> "Recommender":
        """Measure at a cut, into `metrics`, and then learn every interaction that `prepare.split` does not hold back.

        With `out`, the model is saved there, and the same call resumes after an interruption. With `previous`, it is
        fine-tuned from that model, in a fraction of the time. `params` is a params file or a mapping.
        """
        is_file = isinstance(interactions, str | os.PathLike)
        if interactions is None:
            raise InputError("interactions: give the path of a file, or a table.")
        release = release if isinstance(release, Release) else load(release)
        previous = Recommender.load(previous) if isinstance(previous, str | Path) else previous
        before = previous._model if previous else None
        path = os.fspath(interactions) if is_file else None
        inherited = log_params(release) | ({"recommender": before.params.model_dump()} if before else {})
        parsed = gather(params).over({"data.interactions": path}).parse(inherited)
        out = None if out is None else Path(out)
        if out and not (out / MANIFEST).exists():
            check_vacant(out)
        items = Catalog(release.table("ids")["key"], positional=release.manifest["positional"])
        stored = (before and before.provenance.reading) or release.manifest["log"]
        used = read_interactions(parsed.data, items, None if is_file else interactions, stored=stored)
        if out and (out / MANIFEST).exists():  # it may be this very model; refuse now one that plainly is not
            held = load_model(out)
            if (held.items.release, held.params) != (release.name, ModelParams.from_section(parsed.recommender)):
                check_vacant(out)

        def train(work: Path, trackers: Sequence[Tracker]) -> "Recommender":
            return cls(training.fit(release, used, Trainer(parsed, work, trackers), before))

        return train_into(out, parsed, train)

    @classmethod
    def load(cls, path: str | Path) -> "Recommender":
        """Open the model in the folder `path`, and check each of its files."""
        return cls(load_model(Path(path)))

    @property
    def name(self) -> str:
        """A hash of all that it has learnt, and of its release."""
        return self._model.name

    @property
    def release(self) -> str:
        """The name of the release whose items it recommends."""
        return self._model.items.release

    @property
    def metrics(self) -> dict[str, Any] | None:
        """What `fit` measured, under "protocol", "model" and "baselines". None for a model of 0.1.0."""
        return deepcopy(self._model.metrics)

    def evaluate(
        self, interactions: Any, after: str | int | date | None = None, params: ParamsLike = None
    ) -> dict[str, Any]:
        """Figures like `metrics`, on each user's next order after all that it has learnt, or `after` a later time.

        `interactions` is a file or a table of the whole log, since the earlier rows are the users' histories.
        """
        is_file, model = isinstance(interactions, str | os.PathLike), self._model
        parsed = gather(params).over({"data.interactions": os.fspath(interactions) if is_file else None}).parse()
        table, stored = None if is_file else interactions, model.provenance.reading
        used = read_interactions(parsed.data, model.items.table["key"], table, stored=stored)
        if used is None:
            raise InputError("interactions: give the path of a file, or a table.")
        return on_unlearnt(model, used, None if after is None else _as_time(after, used.dated), parsed.seed)

    def __repr__(self) -> str:
        return f"<Recommender {self.name}: {len(self._model.items):,} items of release {self.release}>"

    def on(self, release: Release | str | Path) -> "Recommender":
        """The same model for another release, with no training. Its new items compete, and retired ones are gone."""
        model = self._model.on(release if isinstance(release, Release) else load(release))
        return Recommender(model, self._catalog and self._catalog.on(model.items.table["key"]))

    def with_catalog(self, catalog: Any, params: ParamsLike = None) -> "Recommender":
        """The same model, with a file or a table of the items' columns for `where` to test. It is not saved."""
        learnt = self._model.provenance.reading.get("params", {})
        named = {name: learnt[name] for name in ("key_column", "item_column") if name in learnt}
        made = copy(self)  # which shares all that has been worked out
        made._catalog = ItemColumns.read(
            catalog, gather(params).parse({"data": named}).data, self._model.items.table["key"]
        )
        return made

    def save(self, path: str | Path) -> None:
        """Write the model and its report as a new folder, whole or not at all."""
        save_model(self._model, Path(path), report(self._model))

    def recommend(
        self,
        histories: Iterable[History],
        k: int = 10,
        exclude: Keys | Iterable[Keys] | None = None,
        among: Keys | None = None,
        *,
        slot: str = "next",
        where: Mapping[str, Any] | None = None,
        filter_seen: bool | None = None,
        per_prefix: int | Sequence[int] | None = None,
        new_items: int = 0,
        scores: bool = False,
        details: bool = False,
    ) -> list[list[Any]]:
        """The `k` best keys for each history, which is keys, oldest first, or events: {"key", "time", "type"}.

        `slot` is "next", "new" (for this user), "again", "basket" (what goes with it) or "similar". Only items that
        are in `among`, meet `where` and are not in `exclude` are recommended. `exclude` may be a list for each history.
        At most `per_prefix` items share their first code, and `new_items` places are kept for items with no past.

        Unknown keys are passed over, and a history with none left gets the most popular items. A list is shorter than
        `k` only if no more items qualify. With `scores`, each entry is a key and its score, which compares only with
        those of its own list. With `details` it has a `key`, `score`, `title`, `reason` and `because`.
        """
        wanted = Slot.parse(slot, k, filter_seen, per_prefix, new_items)
        found = answer(self, histories, wanted, exclude, among, where, details)
        if not scores or details:
            return found.details or found.keys
        return [list(zip(*each, strict=False)) for each in zip(found.keys, found.scores.tolist(), strict=True)]

    @property
    def catalog(self) -> ItemColumns | None:
        """The table that `where` tests."""
        return self._catalog

    def _allowed(self, exclude: Keys | None, among: Keys | None, where: Mapping[str, Any] | None) -> np.ndarray | None:
        return allowed_items(self._rows, self._catalog, exclude, among, where)

    def _known_rows(self, keys: Iterable[Key], name: str) -> list[int]:
        return [row for row in map(self._rows.get, as_keys(keys, name)) if row is not None]

    @cached_property
    def _keys(self) -> list[str]:
        return self._model.items.table["key"].to_list()

    @cached_property
    def _rows(self) -> dict[str, int]:
        return {key: row for row, key in enumerate(self._keys)}


def answer(
    recommender: Recommender,
    histories: Iterable[History],
    slot: Slot,
    exclude: Any = None,
    among: Keys | None = None,
    where: Mapping[str, Any] | None = None,
    details: bool = False,
) -> Answer:
    """`Recommender.recommend`, with all that a command or a server says of it."""
    weights = recommender._model.provenance.reading.get("params", {}).get("event_weights") or {}
    asked, barred, unknown = read_histories(histories, recommender._rows, weights)
    known = len({*asked.items.tolist(), *chain(*barred)})
    exclude, own = _split(exclude, len(asked))
    for items, keys in zip(barred, own, strict=True):
        items += recommender._known_rows(keys, "Each list of exclude")
    excluded = Histories.from_lengths(np.array([*chain(*barred)], np.int64), np.array([*map(len, barred)], np.int64))
    ranked = recommender._slots.fill(slot, asked, excluded, recommender._allowed(exclude, among, where))
    return Answer(
        [[recommender._keys[item] for item in items if item >= 0] for items in ranked.items.tolist()],
        ranked.scores,
        described(recommender._slots, slot, asked, ranked) if details else [],
        known,
        unknown,
        0 if slot.name == "again" else int((asked.lengths == 0).sum()),
    )


def _split(exclude: Any, histories: int) -> tuple[Keys | None, list[Keys]]:
    """What is excluded for all histories, and for each."""
    if exclude is None or (isinstance(exclude, np.ndarray) and exclude.shape[1:] == (1,)):
        return exclude, [()] * histories
    entries = as_list(exclude, "exclude")
    if not entries or not all(isinstance(each, Iterable) and not isinstance(each, str) for each in entries):
        return entries, [()] * histories
    if len(entries) != histories:
        raise InputError(f"exclude has {len(entries):,} list(s). Give one for each of {histories:,} histories.")
    return None, entries


def _as_time(after: str | int | date, dated: bool) -> int:
    """A date lasts until its end."""
    if (seconds := as_seconds(str(after)) if dated or str(after).isdigit() else None) is None:
        form = "a date such as 2024-05-31, perhaps with a time" if dated else "a whole number, as the log's times are"
        raise InputError(f"--after {after}: give {form}.")
    return int(seconds) + (DAY - 1) * bool(re.fullmatch(r"\d{4}-\d\d-\d\d", str(after)))


def ready_to_serve(recommender: Recommender, before: Recommender | None) -> Recommender:
    """With the catalog of the one `before`, and with all that a first request would have to work out."""
    keys = recommender._model.items.table["key"]
    made = Recommender(recommender._model, before._catalog.on(keys) if before and before._catalog else None)
    for slot in ("next", "similar"):
        made.recommend([keys[:1]], slot=slot, per_prefix=10, new_items=1, details=True)
    return made


def summary(recommender: Recommender) -> str:
    items, provenance = recommender._model.items, recommender._model.provenance
    start = f", fine-tuned from {provenance.previous}" if provenance.previous else ""
    held = f'\nIt has not learnt the newest rows, as prepare.split is "{provenance.split}". Unset that in production.'
    return (
        f"Recommender {recommender.name}: {len(items):,} items of release {items.release}, "
        f"{provenance.interactions:,} training interactions{start}.{held * (provenance.split in FOR_GOOD)}"
    )
