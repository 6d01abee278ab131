"""`sidmill export`: a release, and for some formats a log under the release's split, as other tools' files."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import polars as pl

from sidmill import params as schema
from sidmill.catalog.columns import quoted
from sidmill.catalog.split import roles
from sidmill.errors import InputError
from sidmill.formats import export as formats
from sidmill.formats.ngrams import MOST_ROWS
from sidmill.params.data import DEMO
from sidmill.release.release import Release, load, table_of
from sidmill.stages.identity import input_hashes

log = logging.getLogger("sidmill")

TAKEN_BY = {"interactions": ("lcrec", "sft"), "since": ("sft",), "history": ("sft",), "rows": ("ngrams",)}


def export(
    release: Release | str | Path,
    format: str,
    out: str | Path,
    *,
    interactions: Any = None,
    since: Release | str | Path | None = None,
    history: int | None = None,
    rows: int | None = None,
    params: Mapping[str, Any] | str | Path | None = None,
) -> list[Path]:
    """What `sidmill export` does with the same options. `interactions` may be a table. Returns the files written."""
    values = schema.gather(params) if isinstance(params, str | Path) else schema.overlay({}, params or {})
    return export_values(release, format, Path(out), interactions, since, history, rows, values, "params")


def export_values(
    release: Release | str | Path,
    name: str,
    out: Path,
    interactions: Any,
    since: Release | str | Path | None,
    history: int | None,
    rows: int | None,
    values: Mapping[str, Any],
    source: str,
) -> list[Path]:
    """`export`, on params that are already merged."""
    if name not in formats.FORMATS:
        raise InputError(f"--format {quoted(name)}: the formats are {', '.join(formats.FORMATS)}.")
    given = {"interactions": interactions, "since": since, "history": history, "rows": rows}
    given = {option: value for option, value in given.items() if value is not None}
    for option, value in given.items():
        if name not in TAKEN_BY[option]:
            raise InputError(f"--{option} is for --format {' or '.join(TAKEN_BY[option])}, not {name}. Leave it out.")
        if option in ("history", "rows") and not (isinstance(value, int) and 1 <= value <= MOST_ROWS):
            raise InputError(f"--{option} is {value!r}. Give a whole number from 1 to {MOST_ROWS:,}.")
    if values and name not in TAKEN_BY["interactions"]:
        raise InputError(f"{source}: params only say how to read a log, and --format {name} has none. Leave them out.")
    release = release if isinstance(release, Release) else load(release)
    if isinstance(since, str | os.PathLike):
        given["since"] = since = load(since)
    if since and since.manifest["parent"] == release.name:
        raise InputError(f"--since: release {since.name} comes after {release.name}. Swap the two.")
    if since and since.name != release.name and not release.manifest["parent"]:
        raise InputError(
            f"--since: release {release.name} does not descend from {since.name}, so its tokens mean other things. "
            "Leave out --since, and train from the base model."
        )
    if name in TAKEN_BY["interactions"]:
        given["interactions"] = _log(release, interactions, values, source, needed=name == "sft")
    return formats.export(release, name, out, formats.Options(**given))


def _log(release: Release, given: Any, values: Mapping[str, Any], source: str, needed: bool) -> pl.DataFrame | None:
    """The log `given`, or else the one that the release was fitted with, if that is still on this machine."""
    given = schema.parse(values, source).data.interactions if given is None else given
    if given is not None:
        return _read(release, given, values, source)
    own = release.manifest["params"]["data"]["interactions"]
    if own and (Path(own).is_file() or (own == DEMO and needed)):
        try:
            return _read(release, own, values, source)
        except InputError as error:
            if needed:
                raise
            log.warning(error)
    log.log(logging.WARNING if needed else logging.INFO, "No histories are written. For those, give --interactions.")
    return None


def _read(release: Release, given: Any, values: Mapping[str, Any], source: str) -> pl.DataFrame:
    from sidmill.catalog.interactions import read_interactions
    from sidmill.catalog.items import Catalog

    stored, path = release.manifest["params"], os.fspath(given) if isinstance(given, str | os.PathLike) else None
    own, inherited = stored["data"]["interactions"], {"prepare": stored["prepare"]}
    if path and own and Path(path).resolve() == Path(own).resolve():  # the same file is read in the same way
        inherited["data"] = stored["data"]
    params = schema.parse(schema.overlay(values, {"data.interactions": path}), source, inherited)
    items = Catalog(table_of(release, "ids")["key"], positional=release.manifest["positional"])
    used = read_interactions(params.data, items, None if path else given, user_keys=True)
    assert used is not None
    no_items = pl.DataFrame(schema=["key", "content", "title", "text_hash"])
    if release.manifest["inputs"].get("interactions") not in (None, input_hashes(no_items, used)["interactions"]):
        log.warning(
            f"{path or 'interactions'}: not the log that release {release.name} was fitted with, or read in another "
            "way. It is split by the same rule, but its IDs may have seen interactions that are held out now."
        )
    return used.with_columns(role=roles(used, params.prepare.split))
