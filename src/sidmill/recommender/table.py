"""An evaluation as tables, for a terminal and for the report."""

from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any, NamedTuple

LABELS = {"random_ids": "on random IDs", "buy_again": "buy-again", "item_knn": "item-kNN", "ease": "EASE"}
METRICS = {"ndcg_10": "NDCG@10", "recall_10": "Recall@10"}
OTHERS = {"recall_5": "Recall@5", "ndcg_5": "NDCG@5", "coverage": "coverage", "popular_share": "popular"}
KINDS = {
    "repeat": "repeats",
    "unseen": "new to user",
    "short": "short history",
    "long": "long history",
    "rare": "rare items",
    "cold": "new items",
}
NOT_MEASURED = "Not measured: no user has both a history and an order that was held out."


class Tables(NamedTuple):
    findings: list[str]
    heading: str
    main: list[list[str]]  # each method's figures, under a row of heads
    parts: list[list[str]]  # the same, on each kind of case
    notes: list[str]


def table(result: Mapping[str, Any], section: str = "recommender") -> str:
    """The result of `evaluate`, or a model's metrics, in 100 columns. `section` is that of the model's params."""
    if not result["protocol"]["cases"]:
        return NOT_MEASURED
    findings, heading, main, parts, notes = tabulated(result, section)
    return "\n".join(
        [*findings, heading, "", *_columns(main), "", *_columns(parts), "", *(f"  {note}" for note in notes)]
    )


def tabulated(result: Mapping[str, Any], section: str = "recommender") -> Tables:
    facts, methods = result["protocol"], {**result, **result.get("baselines", {})}
    methods = {name: each for name, each in methods.items() if name not in ("protocol", "baselines")}
    main = [["", "Recall@10", "NDCG@10", *OTHERS.values()]]
    parts = [["Recall@10 on", *KINDS.values()], ["cases", *(f"{facts[f'{kind}_cases']:,}" for kind in KINDS)]]
    for name, figures in methods.items():
        means = (f"{figures[metric]:.4f} ± {figures[f'{metric}_margin']:.4f}" for metric in reversed(METRICS))
        main.append([LABELS.get(name, name), *means, *(f"{figures[other]:.4f}" for other in OTHERS)])
        recalls = (figures.get(f"{kind}_recall_10") for kind in KINDS)
        parts.append([LABELS.get(name, name), *("-" if each is None else f"{each:.4f}" for each in recalls)])
    cut = "leave-one-out" if facts["cut"] is None else f"cut in time at {instant(facts['cut'], facts['dated'])}"
    heading = f"Next order, {cut}: {facts['cases']:,} cases, {facts['items']:,} items"
    notes = [
        f"± is the 95% interval, by user. Chance has Recall@10 {facts['chance_recall_10']:.4f}. "
        f"Popular is the top {facts['popular_items']:,} items.",
        f"A short history has up to {facts['short_length']:,} items. A rare item was learnt up to "
        f"{facts['rare_uses']:,} times, a new one never.",
    ]
    if facts["filter_seen"]:
        advice = f" Set {section}.filter_seen=false to allow repeats." * bool(facts["repeat_cases"])
        notes.append(f"Only buy-again may offer seen items.{advice}")
    elif facts["baselines_filter_seen"]:
        notes.append("The log has few repeats, so of the baselines only buy-again offers seen items.")
    if facts.get("scratch_ids"):
        notes.append("The release's IDs have seen the test rows, so IDs fitted without those rows stood in.")
    if name := facts.get("measured_for"):
        notes.append(f"The figures are those of {name}. The new model comes from it, and has learnt the test.")
    findings = _findings(methods, facts["chance_recall_10"], "previous model" if name else None)
    return Tables(findings, heading, main, parts, notes)


def instant(time: int, dated: bool) -> str:
    return f"{datetime.fromtimestamp(time, UTC):%Y-%m-%d %H:%M:%S} UTC" if dated else str(time)


def _findings(methods: Mapping[str, Mapping[str, float]], chance: float, called: str | None) -> list[str]:
    """Whether a baseline beats the first method, and whether chance does as well as it."""
    (name, own), *others = methods.items()
    name = called or name
    rivals = {key: each for key, each in others if key != "random_ids"}
    lines: list[str] = []
    for metric, label in METRICS.items():
        _, best = max(((each[metric], key) for key, each in rivals.items()), default=(0, ""))
        if best and not lines and (gap := rivals[best][metric] - own[metric]) > 0:
            noise = ", within the noise" * (gap <= rivals[best][f"{metric}_gap_margin"])
            lines.append(
                f"A baseline wins: {LABELS.get(best, best)} has {label} {rivals[best][metric]:.4f}, "
                f"and the {name} {own[metric]:.4f}{noise}."
            )
    if own["recall_10"] - own["recall_10_margin"] <= chance:
        lines.append(
            f"The {name} does no better than chance: Recall@10 is {own['recall_10']:.4f}, against {chance:.4f}."
        )
    return lines


def _columns(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [f"  {label:<13}  {'  '.join(map(str.rjust, cells, widths[1:]))}" for label, *cells in rows]
