"""What changed between two recommenders: what they learnt, what they measured, and what they recommend."""

from typing import Any

import numpy as np

from sidmill.recommender.histories import Histories
from sidmill.recommender.metrics import PLACES
from sidmill.recommender.model import Model
from sidmill.recommender.table import METRICS, instant
from sidmill.release.lineage import rows_in

HISTORIES = 200  # of one item each: those that the old model has learnt most often, of the items in both
SAME_TEST = ("split", "cut", "cases", "training_interactions")


def diff(old: Model, new: Model) -> dict[str, Any]:
    rows = rows_in(new.items.table["key"], old.items.table)
    common = np.flatnonzero(rows >= 0)
    asked = common[np.argsort(-old.arrays()["popularity"]["counts"][rows[common], 0], kind="stable")[:HISTORIES]]
    lists = zip(_lists(old, rows[asked]), _lists(new, asked), strict=True)
    popular, *kept = (len(before & after) / max(len(before), 1) for before, after in lists)
    before, after = old.params.model_dump(), new.params.model_dump()
    return {
        "old": _facts(old),
        "new": _facts(new),
        "is_parent": new.provenance.previous == old.name,
        "common": len(common),
        "added": len(new.items) - len(common),
        "removed": len(old.items) - len(common),
        "params": {name: {"old": before[name], "new": now} for name, now in after.items() if now != before[name]},
        "histories": len(kept),
        "lists_unchanged": float(np.mean(kept)) if kept else None,
        "popular_unchanged": popular,
    }


def describe(found: dict[str, Any]) -> str:
    old, new = found["old"], found["new"]
    lines = [
        f"Recommender {new['name']} against {'its parent' if found['is_parent'] else 'recommender'} {old['name']}:",
        f"  release: {old['release']} → {new['release']}",
        f"  items: {found['added']:,} added, {found['removed']:,} removed, {found['common']:,} in both",
        f"  interactions learnt: {old['interactions']:,} → {new['interactions']:,}",
        *(f"  recommender.{name}: {both['old']} → {both['new']}" for name, both in found["params"].items()),
        f"  the popular top {PLACES}: {found['popular_unchanged']:.0%} stayed",
    ]
    if found["histories"]:
        share = found["lists_unchanged"]
        lines.append(f"  the top {PLACES} after each of {found['histories']:,} much-used items: {share:.0%} stayed")
    lines += [f"  {each['name']} {_figures(each['metrics'])}" for each in (old, new)]
    tests = [[each["metrics"]["protocol"][name] for name in SAME_TEST] for each in (old, new) if each["metrics"]]
    if tests[:1] != tests[-1:]:
        lines.append("  Those tests differ. `sidmill recommender evaluate --after DATE` gives both the same one.")
    return "\n".join(lines)


def _lists(model: Model, items: np.ndarray) -> list[set[str]]:
    """What it recommends for an empty history, and then, but for the item itself, after each of `items`."""
    histories = Histories.from_lengths(items, np.append(0, np.ones(len(items), int)))
    keys = model.items.table["key"]
    return [set(keys.gather(row[row >= 0])) for row in model.rank(histories, PLACES, filter_seen=True).items]


def _facts(model: Model) -> dict[str, Any]:
    learnt = {"interactions": model.provenance.interactions, "newest": model.provenance.newest}
    measured = model.metrics if model.metrics and model.metrics["model"] else None
    return {"name": model.name, "release": model.items.release, **learnt, "metrics": measured}


def _figures(metrics: dict[str, Any] | None) -> str:
    if not metrics:
        return "was not measured"
    facts, own = metrics["protocol"], metrics["model"]
    means = ", ".join(f"{label} {own[name]:.4f} ± {own[f'{name}_margin']:.4f}" for name, label in METRICS.items())
    how = "by leave-one-out" if facts["cut"] is None else f"after {instant(facts['cut'], facts['dated'])}"
    whose = f", as measured for {facts['measured_for']}" if "measured_for" in facts else ""
    return f"has {means}, on {facts['cases']:,} cases {how}{whose}"
