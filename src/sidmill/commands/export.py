"""`sidmill export`: a release, and for some formats a log under the release's split, as other tools' files."""

import logging
import os
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from sidmill.catalog.split import TEST, TRAIN, protocol, roles
from sidmill.errors import InputError, quoted
from sidmill.formats import export as formats
from sidmill.formats.ngrams import MOST_ROWS
from sidmill.formats.users import renumbered
from sidmill.params import Given, ParamsLike, gather
from sidmill.params.data import DEMO
from sidmill.release.encoding import item_keys
from sidmill.release.ledger import related
from sidmill.release.release import Release, load
from sidmill.stages.identity import log_hashes
from sidmill.tables.folders import local_files

log = logging.getLogger("sidmill")

WITH_LOG = ("lcrec", "sft")
TAKEN_BY = {"interactions": WITH_LOG, "users": WITH_LOG, "since": ("sft",), "history": ("sft",), "rows": ("ngrams",)}


def export(
    release: Release | str | Path,
    format: str,
    out: str | Path,
    *,
    interactions: Any = None,
    users: str | Path | None = None,
    since: Release | str | Path | None = None,
    history: int | None = None,
    rows: int | None = None,
    params: ParamsLike = None,
) -> list[Path]:
    """What `sidmill export` does with the same options. `interactions` may be a table. Returns the files written."""
    name, settings = format, gather(params)
    if name not in formats.FORMATS:
        raise InputError(f"--format {quoted(name)}: the formats are {', '.join(formats.FORMATS)}.")
    given = {
        "interactions": interactions,
        "users": users and Path(users),
        "since": since,
        "history": history,
        "rows": rows,
    }
    given = {option: value for option, value in given.items() if value is not None}
    for option, value in given.items():
        if name not in TAKEN_BY[option]:
            raise InputError(f"--{option} is for --format {' or '.join(TAKEN_BY[option])}, not {name}. Leave it out.")
        if option in ("history", "rows") and not (type(value) is int and 1 <= value <= MOST_ROWS):
            raise InputError(f"--{option} is {value!r}. Give a whole number from 1 to {MOST_ROWS:,}.")
    if settings.values and name not in WITH_LOG:
        raise InputError(
            f"{settings.source}: params only say how to read a log, and --format {name} has none. Leave them out."
        )
    release = release if isinstance(release, Release) else load(release)
    if isinstance(since, str | os.PathLike):
        given["since"] = since = load(since)
    if since and not related(release, since):
        raise InputError(
            f"--since: release {release.name} does not descend from {since.name}, so its tokens mean other things. "
            "Leave out --since, and train from the base model."
        )
    if since and release.name in (since.manifest["parent"], *since.manifest["predecessors"]):
        raise InputError(f"--since: release {since.name} comes after {release.name}. Swap the two.")
    if name in WITH_LOG:
        given["interactions"] = _log(release, interactions, settings, needed=name == "sft")
    if name == "sft":
        given["queries"] = _queries(release, settings)
    return formats.export(release, name, Path(out), formats.Options(**given))


def _queries(release: Release, settings: Given) -> pl.DataFrame | None:
    """Only on request, since people type personal things into a search box."""
    from sidmill.catalog.related import read_queries
    from sidmill.stages.parent import log_params

    params = settings.parse(log_params(release))
    queries = read_queries(params.data, item_keys(release))
    if queries is None and release.manifest["params"]["data"].get("queries"):
        log.info("No queries are written. For those, give --queries.")
    return queries.with_columns(role=TRAIN) if queries is not None and params.prepare.split == "none" else queries


def _log(release: Release, given: Any, settings: Given, needed: bool) -> pl.DataFrame | None:
    """The log `given`, or else the one that the release was fitted with, if that is still on this machine."""
    given = settings.parse().data.interactions if given is None else given
    if given is not None:
        return _read(release, given, settings)
    own = release.manifest["params"]["data"]["interactions"]
    if own and (local_files(Path(own).expanduser()) or (own == DEMO and needed)):
        try:
            return _read(release, own, settings)
        except InputError as error:
            if needed:
                raise
            log.warning(error)
    log.log(logging.WARNING if needed else logging.INFO, "No histories are written. For those, give --interactions.")
    return None


def _read(release: Release, given: Any, settings: Given) -> pl.DataFrame:
    from sidmill.catalog.interactions import read_interactions
    from sidmill.catalog.items import Catalog
    from sidmill.release.scratch import fitted_split, has_seen
    from sidmill.stages.parent import log_params

    path = os.fspath(given) if isinstance(given, str | os.PathLike) else None
    params = settings.over({"data.interactions": path}).parse(log_params(release))
    items = Catalog(release.table("ids")["key"], positional=release.manifest["positional"])
    used = read_interactions(
        params.data, items, None if path else given, user_keys=True, stored=release.manifest["log"]
    )
    assert used is not None
    if release.manifest["inputs"].get("interactions") not in (None, log_hashes(used)["interactions"]):
        log.warning(
            f"{path or 'interactions'}: not the log that release {release.name} was fitted with, or read in another "
            "way. It is split by the same rule, but its IDs may have seen interactions that are held out now."
        )
    split = fitted_split(release) if params.prepare.split == "auto" else params.prepare.split
    role = np.full(len(used), TRAIN) if split == "none" else roles(used, split)
    if has_seen(release, used, role == TEST, protocol(used, split)):
        log.warning(
            f"The IDs of release {release.name} have learnt the interactions that are held out here, which flatters a "
            'test on them. To measure a model, fit the release with prepare.split "time" or "leave-one-out".'
        )
    columns: dict[str, Any] = {
        "role": role,
        "opens": used.order_starts,
        "user_key": used.users["key"].gather(used.user),
    }
    return renumbered(used.events.select("user", "item").with_columns(**columns))
