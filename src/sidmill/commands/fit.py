"""`sidmill.fit`: the stages one after another in this process, with no DVC, Prefect or MLflow."""

import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from sidmill import params as schema
from sidmill.catalog.items import Catalog, from_vectors, read_catalog
from sidmill.engine.tracker import Tracker
from sidmill.errors import InputError
from sidmill.release.files import MANIFEST, check_out, check_vacant
from sidmill.release.release import Release, load
from sidmill.stages.identity import changed_since, has_params
from sidmill.stages.parent import check_params, inherited_params, lineage_of
from sidmill.stages.prepare import Prepared, prepare

log = logging.getLogger("sidmill")


def fit(
    vectors_or_path: Any,
    out: str | Path | None = None,
    *,
    interactions: str | Path | None = None,
    previous: Release | str | Path | None = None,
    params: Mapping[str, Any] | str | Path | None = None,
    **sections: Any,
) -> Release:
    """Give every item of a catalog a semantic ID.

    The catalog is a matrix, one row per item, or the path of a file. With `out`, the release is saved there, and the
    same call resumes after an interruption. With `previous`, old items keep their IDs, within `release.max_churn`.
    `params` is a params file or a mapping, such as `{"train.epochs": 20}`. Keywords are laid over it:
    `seed=1, model={"kind": "rqkmeans"}`.
    """
    source = str(params) if isinstance(params, str | Path) else "params"
    values = schema.gather(params) if isinstance(params, str | Path) else schema.overlay({}, params or {})
    if vectors_or_path is None:
        raise InputError("fit: give a matrix or the path of a catalog, not None.")
    return fit_values(vectors_or_path, out, interactions, previous, schema.overlay(values, sections), source)


def fit_values(
    catalog: Any,
    out: str | Path | None,
    interactions: str | Path | None,
    previous: Release | str | Path | None,
    values: Mapping[str, Any],
    source: str,
) -> Release:
    """`fit`, on params that are already merged. With no `catalog`, it is the one that they name."""
    is_file = catalog is None or isinstance(catalog, str | os.PathLike)
    given = {"data.path": catalog if is_file else None, "data.interactions": interactions}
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
    return _fit(parsed, read_catalog(parsed.data) if is_file else from_vectors(catalog), parent, out)


def _fit(params: schema.Params, catalog: Catalog, parent: Release | None, out: Path | None) -> Release:
    from sidmill.ids.unique import check_capacity  # imports torch, which takes seconds, so other faults come first
    from sidmill.tracking.tensorboard import TensorBoardTracker

    check_capacity(len(catalog), params.model.codebook_sizes)
    prepared = prepare(params, catalog)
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
    return evaluate(prepared, release, trained.result.history)
