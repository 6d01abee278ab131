"""Assign: from a tokenizer to a release, in which every item has an ID of its own."""

import numpy as np
from tqdm import tqdm

from sidmill.hardware import local_device
from sidmill.ids.stability import keep_ids, move_costs
from sidmill.ids.unique import make_unique
from sidmill.params import Params
from sidmill.quantize.tokenizer import Tokenizer
from sidmill.release.builder import Assignment, amended, build
from sidmill.release.content import Content
from sidmill.release.files import Origin
from sidmill.release.lineage import Lineage, pinned_mask, prefixes_of
from sidmill.release.release import Release, table_of, tokenizer_of
from sidmill.stages.identity import TRAINING
from sidmill.stages.prepare import Prepared


def assign(params: Params, prepared: Prepared, tokenizer: Tokenizer, lineage: Lineage | None = None) -> Release:
    """With a `lineage`, old items keep their IDs, except for as many as `release.max_churn` allows."""
    budget = lineage.budget(params.release.max_churn) if lineage else 0
    return _assign(params, prepared, tokenizer, prepared.origin(params), lineage, budget)


def append(params: Params, prepared: Prepared, lineage: Lineage) -> Release:
    """The parent on today's catalog: its own tokenizer, new items added, missing ones retired, and no ID moved.

    Its metric `drift` is the share of the vectors' variance that the IDs have lost since the tokenizer was trained.
    The error at that time is handed on as `trained_error`, so small appends add up.
    """
    parent, origin = lineage.parent, prepared.origin(params)
    origin["params"] |= {name: parent.manifest["params"][name] for name in TRAINING}
    release = _assign(params, prepared, tokenizer_of(parent), origin, lineage, budget=0)
    trained_error = parent.metrics.get("trained_error", _mean_error(parent))
    drift = (_mean_error(release) - trained_error) / prepared.variance
    return amended(release, release.metrics | {"drift": round(drift, 5), "trained_error": trained_error})


def _assign(
    params: Params, prepared: Prepared, tokenizer: Tokenizer, origin: Origin, lineage: Lineage | None, budget: int
) -> Release:
    tokenizer = tokenizer.to(local_device(params))
    vectors, order, items = np.asarray(prepared.vectors), prepared.order, prepared.items
    with _bar(params, "Encoding", len(items)) as bar:
        nearest = tokenizer.encode(vectors, bar.update)
    if (prefixes := prefixes_of(items, lineage.parent if lineage else None)[0]).size:
        nearest = np.column_stack([prefixes, nearest])
    if lineage:
        lineage = lineage.moving(items["key"], nearest, params.release)
        costs = move_costs(items["uses"].to_numpy(), pinned_mask(lineage, items["key"], params.release.pinned))
        ids = keep_ids(lineage, tokenizer, vectors, nearest, order, budget, costs)
    else:
        ids = np.empty_like(nearest)
        with _bar(params, "Assigning", len(items)) as bar:
            ids[order] = make_unique(tokenizer, vectors, order, nearest[order], advance=bar.update)

    uses = None if prepared.vectors is prepared.content else items["uses"].to_numpy()
    errors, content = tokenizer.errors(vectors, ids), Content.of(prepared.content, order, uses, tokenizer.device)
    release = build(tokenizer, Assignment(items.drop("uses"), ids, nearest, errors, content), origin, lineage)
    parts = {"train_reconstruction": prepared.train_rows, "heldout_reconstruction": prepared.heldout_rows}
    means = {name: float(errors[rows].mean(dtype=np.float64)) for name, rows in parts.items() if len(rows)}
    shares = {name: round(mean / prepared.variance, 4) for name, mean in means.items()}
    return amended(release, release.metrics | shares)


def _mean_error(release: Release) -> float:
    return float(table_of(release, "items")["error"].to_numpy().mean(dtype=np.float64))


def _bar(params: Params, name: str, items: int) -> tqdm:
    hidden = None if params.runtime.progress else True  # None hides it off a terminal
    return tqdm(total=items, desc=name, unit="item", unit_scale=True, delay=1, disable=hidden)
