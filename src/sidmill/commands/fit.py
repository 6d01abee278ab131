"""`sidmill.fit`: the stages one after another in this process, with no DVC, Prefect or MLflow."""

import logging
import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from sidmill.catalog.items import Catalog
from sidmill.commands.out import train_into
from sidmill.engine.tracker import Tracker
from sidmill.errors import InputError
from sidmill.params import Given, Params, ParamsLike, gather
from sidmill.release.files import MANIFEST, check_out, check_vacant
from sidmill.release.release import Release, load
from sidmill.stages.choice import with_choices
from sidmill.stages.identity import changed_since, has_params
from sidmill.stages.parent import check_params, checked_lineage, inherited_params
from sidmill.stages.prepare import Prepared, prepare, read_items
from sidmill.tokenizer.unique import check_capacity

log = logging.getLogger("sidmill")


def fit(
    vectors_or_path: Any,
    out: str | Path | None = None,
    *,
    keys: Any = None,
    interactions: Any = None,
    previous: Release | str | Path | None = None,
    params: ParamsLike = None,
    **sections: Any,
) -> Release:
    """Give every item of a catalog a semantic ID.

    The catalog is a file, a pandas, Polars or Arrow table, or a matrix with a row, and perhaps one of `keys`, for each
    item. The interactions are a file or a table. With `out`, the release is saved there, and the same call resumes
    after an interruption. With `previous`, old items keep their IDs, within `release.max_churn`.
    `params` is a params file or a mapping, such as `{"train.epochs": 20}`. Keywords are laid over it:
    `seed=1, model={"kind": "rqkmeans"}, data={"queries": "queries.csv", "related": "pairs.csv"}`.
    """
    if vectors_or_path is None:
        raise InputError("fit: give a matrix, a table or the path of a catalog, not None.")
    return fit_catalog(gather(params).over(sections), out, vectors_or_path, keys, interactions, previous)


def fit_catalog(
    given: Given,
    out: str | Path | None,
    catalog: Any = None,
    keys: Any = None,
    interactions: Any = None,
    previous: Release | str | Path | None = None,
) -> Release:
    """With no `catalog`, it is the one that the params name."""
    is_file = catalog is None or isinstance(catalog, str | os.PathLike)
    paths = {"data.path": catalog if is_file else None, "data.interactions": interactions}
    log_table = None if isinstance(interactions, str | os.PathLike) else paths.pop("data.interactions")
    paths["release.previous"] = None if isinstance(previous, Release) else previous
    given = given.over({key: os.fspath(path) for key, path in paths.items() if path is not None})

    parsed = given.parse()
    parent = previous if isinstance(previous, Release) else None
    if parent is None and parsed.release.previous:
        parent = load(parsed.release.previous)
    if parent is not None:
        parsed = given.parse(inherited_params(parent))
        check_params(parsed, parent)
    out = None if out is None else Path(out)
    if out:
        check_out(out)
    items = read_items(parsed, parent, None if is_file else catalog, keys, log_table)
    return _fit(parsed, items, log_table, parent, out)


def _fit(params: Params, catalog: Catalog, log_table: Any, parent: Release | None, out: Path | None) -> Release:
    from sidmill.hardware import local_device  # imports torch, which takes seconds, so other faults come first

    if "codebook_sizes" in params.model.model_fields_set and not catalog.prefixes:
        check_capacity(len(catalog), params.model.codebook_sizes)
    local_device(params)  # one that is missing is refused before any work
    prepared = prepare(params, catalog, parent, log_table, parent.manifest["log"] if parent else None)
    if out and (out / MANIFEST).exists():
        done = load(out)
        same = has_params(done, with_choices(params, prepared.items, parent))
        same &= done.manifest["parent"] == (parent.name if parent else None)
        if not same or changed_since(done, prepared.items, prepared.inputs):
            check_vacant(out)
        log.info(f"{out} holds this release already.")
        return done
    return train_into(out, params, partial(fit_prepared, params, prepared, parent))


def fit_prepared(
    params: Params, prepared: Prepared, parent: Release | None, work: Path, trackers: Sequence[Tracker] = ()
) -> Release:
    """Train, assign and evaluate."""
    from sidmill.stages.assign import assign
    from sidmill.stages.evaluate import evaluate
    from sidmill.stages.train import train

    lineage = checked_lineage(params, prepared, parent) if parent else None
    trained = train(params, prepared, work, lineage, trackers)
    release = assign(params, prepared, trained.tokenizers[params.release.select], lineage)
    return evaluate(params, prepared, release, trained.result.history)
