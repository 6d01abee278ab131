"""Whether tonight's catalog is whole, and a candidate's IDs good enough. A param sets nearly every limit."""

from fractions import Fraction
from pathlib import Path

import polars as pl

from sidmill.catalog.hashes import text_hashes
from sidmill.errors import InputError
from sidmill.gate.checks import Check
from sidmill.ids import collision_rate
from sidmill.params import Params
from sidmill.release.diff import diff
from sidmill.release.lineage import Lineage
from sidmill.release.release import Release
from sidmill.stages.prepare import Prepared


def check_sizes(params: Params, prepared: Prepared, parent: Release) -> list[Check]:
    """How far the catalog and the log have grown or shrunk. Each check is named for the param that limits it."""
    lineage, limits = Lineage.match(parent, prepared.items, prepared.positional), params.retrain
    found = {
        "release.max_retired": (lineage.leaving.mean(), params.release.max_retired),
        "retrain.max_added": (lineage.new.sum() / len(parent), limits.max_added),
        "retrain.max_emptied": (_empty(prepared.items) - _empty(parent.table("items")), limits.max_emptied),
    }
    if before := parent.metrics.get("interactions"):
        now = 0 if prepared.interactions is None else len(prepared.interactions)
        found["retrain.max_lost_interactions"] = (1 - now / before, limits.max_lost_interactions)
    checks = []
    for name, (share, limit) in found.items():
        what = name.partition(".max_")[2].replace("_", " ")
        checks.append(Check.of(name, share <= limit, f"{max(share, 0):.1%} {what}, where {name} allows {limit:.1%}"))
    return checks


def _empty(items: pl.DataFrame) -> float:
    """The share of items with no text, or with a vector of zeros. Those hash to constants."""
    return int(items["content"].is_in([0, int(text_hashes(pl.Series([""]))[0])]).sum()) / len(items)


def check_ids(
    params: Params, prepared: Prepared, candidate: Release, parent: Release | None, baseline: Release | None, work: Path
) -> list[Check]:
    """A candidate that was trained must match `baseline`: its parent on the same data. `work` holds any runs."""
    collisions = collision_rate(candidate.ids)
    found = [_limited("collision_rate", collisions, 0, collisions == 0)]
    if parent is not None:
        change, budget = diff(parent, candidate), params.release.max_churn
        asked = candidate.table("migration")["reason"].is_in(["regrouped", "reassigned"]).sum()  # by the user
        churn = Fraction(change["moved"] - int(asked), max(change["common"], 1))
        found.append(_limited("churn", float(churn), budget, churn <= Fraction(str(budget))))
    if baseline is not None:
        figures, before = (_figures(params, prepared, release, work) for release in (candidate, baseline))
        for name, tolerance in params.retrain.tolerances.items():
            if name not in figures:
                raise InputError(f"retrain.tolerances: {name} needs interactions. Set data.interactions, or drop it.")
            least = round(before[name] - tolerance, 8)
            found.append(_limited(name, figures[name], least, figures[name] >= least))
    return found


def _limited(name: str, value: float, limit: float, passed: bool) -> Check:
    side = "above" if value > limit else "below" if value < limit else "at"
    return Check.of(name, passed, f"{name} is {value:.4f}, {side} the limit of {limit:.4f}")


def _figures(params: Params, prepared: Prepared, release: Release, work: Path) -> dict[str, float]:
    """The release's metrics and, if a tolerance names one of the retriever's, those too."""
    if prepared.interactions is None or params.retrain.tolerances.keys() <= release.metrics.keys():
        return release.metrics
    from sidmill.recommender.audit import audit_ids

    return release.metrics | audit_ids(release.ids, prepared.interactions, params, work)["retriever"]
