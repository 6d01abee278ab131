"""What a set of figures means, in plain words. `audit` and the report share it. docs/serving.md has the thresholds."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

Grade = Literal["good", "fair", "poor"]

CANDIDATES = 100  # as in `quality`, which is not imported here because it needs torch
LEAST_SIGNAL = 0.02  # on a scale from chance to 1, a recall below this is as good as chance
RIVALS = {"kmeans": "Plain k-means on these vectors", "histories": "Counting which items are used together"}
HEADLINES: dict[Grade, str] = {
    "poor": "Fix these IDs before you train on them.",
    "fair": "These IDs are usable, with reservations.",
    "good": "These IDs are ready to train on.",
}


@dataclass(frozen=True)
class Finding:
    grade: Grade
    text: str


@dataclass(frozen=True)
class Verdict:
    grade: Grade  # that of the worst finding
    headline: str
    findings: Sequence[Finding]  # the worst first


def verdict(figures: Mapping[str, Any], sizes: Sequence[int], prefix_levels: int = 0) -> Verdict:
    """Judge a release's metrics, or an audit's.

    `sizes` are those of the codebooks whose use is to be judged, but for the leading levels that prefix columns fix.
    """
    found = [_collisions(figures), *_code_use(figures, sizes, prefix_levels), *_meaning(figures, prefix_levels)]
    found += [*_recommendation(figures), *_stability(figures)]
    found.sort(key=lambda finding: list(HEADLINES).index(finding.grade))
    headline = HEADLINES[found[0].grade]
    if found[0].grade == "good" and "neighbour_recall" not in figures.get("baselines", {}):
        missing = "compared with a baseline" if "neighbour_recall" in figures else "measured"
        headline = f"These IDs are well formed. How well they describe their items was not {missing}."
    return Verdict(found[0].grade, headline, found)


def _graded(value: float, fair_below: float, poor_below: float) -> Grade:
    return "poor" if value < poor_below else "fair" if value < fair_below else "good"


def _collisions(figures: Mapping[str, Any]) -> Finding:
    rate, items = figures["collision_rate"], figures["items"]
    if not rate:
        return Finding("good", f"Each of the {items:,} items has an ID of its own.")
    return Finding(
        "poor" if rate > 0.01 else "fair",
        f"{round(rate * items):,} of {items:,} items ({100 * rate:.3g}%) repeat another's ID. A model cannot tell them "
        "apart, and recall counted by ID overstates recall by item.",
    )


def _code_use(figures: Mapping[str, Any], sizes: Sequence[int], prefix_levels: int) -> Iterator[Finding]:
    faults = []
    sizes = [size - spare for size, spare in zip(sizes, figures.get("spare_codes", [0] * len(sizes)), strict=False)]
    levels = list(enumerate(zip(sizes, figures["codes_used"], figures["perplexity"], strict=False), 1))
    for level, (size, used, even) in levels[prefix_levels:]:
        by_lot = size * -math.expm1(-figures["items"] / size)  # few items leave codes unused through no fault
        if (grade := _graded(used / by_lot, 0.75, 0.25)) != "good":
            faults.append(Finding(grade, f"Level {level} uses only {used:,} of its {size:,} codes."))
        # Indexes that recommend well can have very lopsided later levels, so only the first is held to more.
        elif (grade := _graded(even / used, *((0.5, 0.15) if level == 1 else (0.25, 0)))) != "good":
            text = f"Level {level} is lopsided: its {used:,} codes tell as much as {even:,.0f} evenly used ones would."
            faults.append(Finding(grade, text))
    yield from faults or [Finding("good", "No level is badly lopsided, or leaves many of its codes unused.")]


def _meaning(figures: Mapping[str, Any], prefix_levels: int) -> Iterator[Finding]:
    """Each recall is judged on a scale from chance to its baseline, which `baselines.baselines` measures."""
    if figures["items"] <= 2 * CANDIDATES:  # in so small a catalog, any IDs score well
        return
    baselines = figures.get("baselines", {})
    trades = False
    if "next_item_recall" in baselines:
        behaviour = _mismatch(baselines) or _behaviour(figures)
        recalls = baselines["next_item_recall"]
        # Collaborative IDs trade content for behaviour on purpose. IDs that lose on both have only lost.
        trades = (
            behaviour.grade == "good" and _reach(recalls["ids"], recalls.get("kmeans", 0), baselines["items"]) >= 0.9
        )
        yield behaviour
    if "neighbour_recall" in baselines:
        yield _content(figures, trades, prefix_levels > 0)
    elif _reach(figures.get("neighbour_recall", 1), 1, figures["items"]) < LEAST_SIGNAL:
        yield Finding("poor", "The IDs say little about the vectors: they keep no more neighbours than random IDs.")


def _reach(recall: float, baseline: float, items: int) -> float:
    """How far `recall` goes from chance towards `baseline`."""
    chance = CANDIDATES / (items - 1)
    return (recall - chance) / max(baseline - chance, 1e-9)


def _content(figures: Mapping[str, Any], trades: bool, has_prefixes: bool) -> Finding:
    items, recalls = figures["baselines"]["items"], figures["baselines"]["neighbour_recall"]
    measured = _measured(figures, "neighbour_recall", "of an item's nearest neighbours", "kmeans")
    if _reach(recalls["kmeans"], 1, items) < LEAST_SIGNAL:
        return Finding("fair", f"The vectors form no groups that IDs could keep: {measured}")
    reach = _reach(recalls["ids"], recalls["kmeans"], items)
    if trades and reach < 0.75:
        if reach >= 0.5:
            return Finding("good", f"The IDs give up some content for behaviour: {measured}")
        risk = "A new item, known by its content alone, may land far from its kind."
        return Finding("fair", f"The IDs give up most content for behaviour: {measured} {risk}")
    if has_prefixes and reach < 0.75:
        return Finding("fair", f"Similar items often get unlike IDs, perhaps for their prefix columns: {measured}")
    grade = _graded(reach, 0.75, 0.25)
    start = {"good": "Similar items get similar IDs", "fair": "Similar items often get unlike IDs"}
    return Finding(grade, f"{start.get(grade, 'The IDs say little about the vectors')}: {measured}")


def _behaviour(figures: Mapping[str, Any]) -> Finding:
    items, recalls = figures["baselines"]["items"], figures["baselines"]["next_item_recall"]
    rival = max(recalls.keys() - {"ids"}, key=lambda name: (recalls[name], name))
    measured = _measured(figures, "next_item_recall", "of users' next items", rival)
    if _reach(max(recalls.values()), 1, items) < LEAST_SIGNAL:
        return Finding("fair", f"The histories have little order that IDs could follow: {measured}")
    if _reach(recalls["ids"], recalls[rival], items) < 0.2:
        return Finding("fair", f"The IDs barely follow behaviour: {measured}")
    return Finding("good", f"The IDs follow behaviour: {measured}")


def _mismatch(baselines: Mapping[str, Any]) -> Finding | None:
    """IDs that are blended with the wrong histories follow them well, so the vectors must vouch for the histories."""
    items, recalls = baselines["items"], baselines["next_item_recall"]
    if shift := baselines["history_shift"]:
        return Finding(
            "poor",
            "The histories seem to be off by one item: those used together are far more alike if each is taken from "
            f"the row {'after' if shift > 0 else 'before'}. Check whether the histories count items from 0 or from 1.",
        )
    if (
        "kmeans" in recalls
        and _reach(recalls["histories"], 1, items) >= LEAST_SIGNAL
        and _reach(recalls["kmeans"], recalls["histories"], items) < 0.2
    ):
        return Finding(
            "fair",
            f"Items that are used together are barely alike: the vectors find {recalls['kmeans']:.1%} of next items, "
            f"and the histories {recalls['histories']:.1%}. Check that both name their items in the same way.",
        )
    return None


def _measured(figures: Mapping[str, Any], name: str, what: str, rival: str) -> str:
    items, recalls = figures["baselines"]["items"], figures["baselines"][name]
    text = f"{figures[name]:.1%} {what} are among the {CANDIDATES} most similar IDs."
    if items < figures["items"]:
        text += f" In a sample of {items:,} items that is {recalls['ids']:.1%}."
    return f"{text} {RIVALS[rival]} reaches {recalls[rival]:.1%}."


def _recommendation(figures: Mapping[str, Any]) -> Iterator[Finding]:
    if result := figures.get("recommendation"):
        rival, words = ("random_ids", "on random ones") if "random_ids" in result else ("popularity", "by popularity")
        own, other = (result[name]["recall_10"] for name in ("retriever", rival))
        chance = result.get("protocol", {}).get("chance_recall_10", 0)
        text = f"A retriever reaches a Recall@10 of {own:.4f} on these IDs, against {other:.4f} {words}."
        if own - result["retriever"].get("recall_10_margin", 0) <= chance:
            yield Finding("fair", f"{text} That is no better than chance, {chance:.4f}.")
            return
        yield Finding("good" if own > other else "fair", text)


def _stability(figures: Mapping[str, Any]) -> Iterator[Finding]:
    if (unchanged := figures.get("unchanged")) == 1:
        yield Finding("good", "No old item changed its ID.")
    elif unchanged is not None:
        text = f"{100 * (1 - unchanged):.3g}% of old items changed their ID. Migrate whatever stores those IDs."
        yield Finding("good" if unchanged >= 0.9 else "fair", text)
