"""Assign: from a tokenizer to a release, in which every item has an ID of its own."""

import numpy as np

from sidmill.hardware import local_device
from sidmill.params import Params
from sidmill.progress import progress
from sidmill.release.builder import Assignment, amended, build
from sidmill.release.content import Content
from sidmill.release.files import Origin
from sidmill.release.lineage import Lineage, item_prefixes, pinned_mask
from sidmill.release.release import Release
from sidmill.stages.choice import with_choices
from sidmill.stages.identity import TRAINING
from sidmill.stages.prepare import Prepared
from sidmill.tokenizer.frozen import Tokenizer
from sidmill.tokenizer.stability import keep_ids, move_costs
from sidmill.tokenizer.unique import make_unique


def assign(params: Params, prepared: Prepared, tokenizer: Tokenizer, lineage: Lineage | None = None) -> Release:
    """With a `lineage`, old items keep their IDs, except for as many as `release.max_churn` allows."""
    params = with_choices(params, prepared.items, lineage.parent if lineage else None)
    budget = lineage.budget(params.release.max_churn) if lineage else 0
    return _assign(params, prepared, tokenizer, prepared.origin(params), lineage, budget)


def append(params: Params, prepared: Prepared, lineage: Lineage) -> Release:
    """The parent on today's catalog: its own tokenizer, new items added, missing ones retired, and no ID moved.

    Its metric `drift` is the share of the vectors' variance that the IDs have lost since the tokenizer was trained.
    The error at that time is handed on as `trained_error`, so small appends add up.
    """
    parent, origin = lineage.parent, prepared.origin(params)
    origin["params"] |= {name: parent.manifest["params"][name] for name in TRAINING}
    release = _assign(params, prepared, parent.tokenizer, origin, lineage, budget=0)
    trained_error = parent.metrics.get("trained_error", _mean_error(parent))
    drift = (_mean_error(release) - trained_error) / prepared.variance
    return amended(release, release.metrics | {"drift": round(drift, 5), "trained_error": trained_error})


def _assign(
    params: Params, prepared: Prepared, tokenizer: Tokenizer, origin: Origin, lineage: Lineage | None, budget: int
) -> Release:
    tokenizer = tokenizer.to(local_device(params))
    vectors, order, items = np.asarray(prepared.vectors), prepared.order, prepared.items
    with progress("Encoding", len(items), "item", params.runtime.progress) as advance:
        nearest = tokenizer.encode(vectors, advance)
    if (prefixes := item_prefixes(items, lineage.parent if lineage else None)[0]).size:
        nearest = np.column_stack([prefixes, nearest])
    if lineage:
        lineage = lineage.moving(items["key"], nearest, params.release)
        costs = move_costs(prepared.counts, pinned_mask(lineage, items["key"], params.release.pinned))
        ids = keep_ids(lineage, tokenizer, vectors, nearest, order, budget, costs)
    else:
        ids = np.empty_like(nearest)
        with progress("Assigning", len(items), "item", params.runtime.progress) as advance:
            ids[order] = make_unique(tokenizer, vectors, order, nearest[order], advance=advance)

    counts = None if prepared.vectors is prepared.content else prepared.counts
    errors, content = tokenizer.errors(vectors, ids), Content.fit(prepared.content, order, counts, tokenizer.device)
    release = build(tokenizer, Assignment(items, ids, nearest, errors, content), origin, lineage)
    parts = {"train_reconstruction": prepared.train_rows, "heldout_reconstruction": prepared.heldout_rows}
    means = {name: float(errors[rows].mean(dtype=np.float64)) for name, rows in parts.items() if len(rows)}
    shares = {name: round(mean / prepared.variance, 4) for name, mean in means.items()}
    return amended(release, release.metrics | shares)


def _mean_error(release: Release) -> float:
    return float(release.table("items")["error"].to_numpy().mean(dtype=np.float64))
