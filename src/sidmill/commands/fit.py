"""`sidmill.fit`: the stages one after another in this process, with no DVC, Prefect or MLflow."""

import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from sidmill import params as schema
from sidmill.catalog.items import Catalog
from sidmill.engine.tracker import Tracker
from sidmill.errors import InputError
from sidmill.ids.unique import check_capacity
from sidmill.release.files import MANIFEST, check_out, check_vacant
from sidmill.release.release import Release, load
from sidmill.stages.identity import changed_since, has_params
from sidmill.stages.parent import check_params, inherited_params, lineage_of
from sidmill.stages.prepare import Prepared, prepare, read_items

log = logging.getLogger("sidmill")


def fit(
    vectors_or_path: Any,
    out: str | Path | None = None,
    *,
    keys: Any = None,
    interactions: Any = None,
    previous: Release | str | Path | None = None,
    params: Mapping[str, Any] | str | Path | None = None,
    **sections: Any,
) -> Release:
    """Give every item of a catalog a semantic ID.

    The catalog is a file, a pandas, Polars or Arrow table, or a matrix with a row, and perhaps one of `keys`, for each
    item. The interactions are a file or a table. With `out`, the release is saved there, and the same call resumes
    after an interruption. With `previous`, old items keep their IDs, within `release.max_churn`.
    `params` is a params file or a mapping, such as `{"train.epochs": 20}`. Keywords are laid over it:
    `seed=1, model={"kind": "rqkmeans"}`.
    """
    if vectors_or_path is None:
        raise InputError("fit: give a matrix, a table or the path of a catalog, not None.")
    return fit_values(vectors_or_path, out, interactions, previous, *given_params(params, sections), keys)


def given_params(
    params: Mapping[str, Any] | str | Path | None, sections: Mapping[str, Any]
) -> tuple[dict[str, Any], str]:
    """The values of a Python call's `params` and keywords, and what to call them in a message."""
    if isinstance(params, str | Path):
        return schema.overlay(schema.gather(params), sections), str(params)
    return schema.overlay(schema.overlay({}, params or {}), sections), "params"


def fit_values(
    catalog: Any,
    out: str | Path | None,
    interactions: Any,
    previous: Release | str | Path | None,
    values: Mapping[str, Any],
    source: str,
    keys: Any = None,
) -> Release:
    """`fit`, on params that are already merged. With no `catalog`, it is the one that they name."""
    is_file = catalog is None or isinstance(catalog, str | os.PathLike)
    given = {"data.path": catalog if is_file else None, "data.interactions": interactions}
    log_table = None if isinstance(interactions, str | os.PathLike) else given.pop("data.interactions")
    given["release.previous"] = None if isinstance(previous, Release) else previous
    values = schema.overlay(values, {key: os.fspath(path) for key, path in given.items() if path is not None})

    parsed = schema.parse(values, source)
    parent = previous if isinstance(previous, Release) else None
    if parent is None and parsed.release.previous:
        parent = load(parsed.release.previous)
    if parent is not None:
        parsed = schema.parse(values, source, inherited_params(parent))
        check_params(parsed, parent)
    out = None if out is None else Path(out)
    if out:
        check_out(out)
    return _fit(parsed, read_items(parsed, parent, None if is_file else catalog, keys), log_table, parent, out)


def _fit(params: schema.Params, catalog: Catalog, log_table: Any, parent: Release | None, out: Path | None) -> Release:
    from sidmill.hardware import local_device  # imports torch, which takes seconds, so other faults come first
    from sidmill.tracking.tensorboard import TensorBoardTracker

    if not catalog.prefixes:
        check_capacity(len(catalog), params.model.codebook_sizes)
    local_device(params)  # one that is missing is refused before any work
    prepared = prepare(params, catalog, parent, log_table)
    if out is None:
        if params.runtime.launcher == "torchrun":
            raise InputError("Under torchrun, give fit an `out` folder that all the workers can reach.")
        with TemporaryDirectory(prefix="sidmill-") as scratch:
            return fit_prepared(params, prepared, parent, Path(scratch))
    if (out / MANIFEST).exists():
        done = load(out)
        same = has_params(done, params) and done.manifest["parent"] == (parent.name if parent else None)
        if not same or changed_since(done, prepared.items, prepared.inputs):
            check_vacant(out)
        log.info(f"{out} holds this release already.")
        return done
    work = out.resolve().with_name(out.resolve().name + ".work")  # beside the release, which is written whole
    boards = [TensorBoardTracker(work / "tensorboard")] if params.tracking.tensorboard else []
    release = fit_prepared(params, prepared, parent, work, boards)
    if params.runtime.launcher != "torchrun" or os.environ["RANK"] == "0":
        release.save(out)
    return release


def fit_prepared(
    params: schema.Params, prepared: Prepared, parent: Release | None, work: Path, trackers: Sequence[Tracker] = ()
) -> Release:
    """Train, assign and evaluate."""
    from sidmill.stages.assign import assign
    from sidmill.stages.evaluate import evaluate
    from sidmill.stages.train import train

    lineage = lineage_of(params, prepared, parent) if parent else None
    trained = train(params, prepared, work, lineage, trackers)
    release = assign(params, prepared, trained.tokenizers[params.release.select], lineage)
    return evaluate(params, prepared, release, trained.result.history)
