"""What a set of figures means, in plain words. `audit` and the report share it. docs/serving.md has the thresholds."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

Grade = Literal["good", "fair", "poor"]

CANDIDATES = 100  # as in `quality`, which is not imported here because it needs torch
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


def verdict(figures: Mapping[str, Any], sizes: Sequence[int]) -> Verdict:
    """Judge a release's metrics, or an audit's. `sizes` are those of the codebooks whose use is to be judged."""
    found = [_collisions(figures), *_code_use(figures, sizes), *_meaning(figures)]
    found += [*_recommendation(figures), *_stability(figures)]
    found.sort(key=lambda finding: list(HEADLINES).index(finding.grade))
    headline = HEADLINES[found[0].grade]
    if found[0].grade == "good" and "neighbour_recall" not in figures:
        headline = "These IDs are well formed. How well they describe their items was not measured."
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


def _code_use(figures: Mapping[str, Any], sizes: Sequence[int]) -> Iterator[Finding]:
    faults = []
    sizes = [size - spare for size, spare in zip(sizes, figures.get("spare_codes", [0] * len(sizes)), strict=False)]
    for level, (size, used, even) in enumerate(
        zip(sizes, figures["codes_used"], figures["perplexity"], strict=False), 1
    ):
        by_lot = size * -math.expm1(-figures["items"] / size)  # few items leave codes unused through no fault
        if (grade := _graded(used / by_lot, 0.75, 0.25)) != "good":
            faults.append(Finding(grade, f"Level {level} uses only {used:,} of its {size:,} codes."))
        # Indexes that recommend well can have very lopsided later levels, so only the first is held to more.
        elif (grade := _graded(even / used, *((0.5, 0.15) if level == 1 else (0.25, 0)))) != "good":
            text = f"Level {level} is lopsided: its {used:,} codes tell as much as {even:,.0f} evenly used ones would."
            faults.append(Finding(grade, text))
    yield from faults or [Finding("good", "No level is badly lopsided, or leaves many of its codes unused.")]


def _meaning(figures: Mapping[str, Any]) -> Iterator[Finding]:
    chance = CANDIDATES / max(figures["items"] - 1, 1)
    if chance > 0.5:  # in so small a catalog, any IDs score well
        return
    among = f"among the {CANDIDATES} items with the most similar IDs, against {100 * chance:.2g}% by chance"
    if (recall := figures.get("neighbour_recall")) is not None:
        grade = _graded((recall - chance) / (1 - chance), 0.2, 0.03)
        start = {"good": "Similar items get similar IDs", "fair": "Similar items often get unlike IDs"}
        text = start.get(grade, "The IDs say little about the vectors")
        if grade == "fair" and figures.get("next_item_recall", 0) >= 5 * chance:  # collaborative IDs make this trade
            grade, text = "good", "Content counts for less than use"
        yield Finding(grade, f"{text}: {recall:.0%} of an item's nearest neighbours are {among}.")
    if (recall := figures.get("next_item_recall")) is not None:
        follows = recall >= 1.5 * chance
        text = f"The IDs {'follow' if follows else 'barely follow'} behaviour: {recall:.1%} of users' next items are"
        yield Finding("good" if follows else "fair", f"{text} {among}.")


def _recommendation(figures: Mapping[str, Any]) -> Iterator[Finding]:
    if result := figures.get("recommendation"):
        rival, words = ("random_ids", "on random ones") if "random_ids" in result else ("popularity", "by popularity")
        own, other = (result[name]["recall_10"] for name in ("retriever", rival))
        text = f"A retriever reaches a Recall@10 of {own:.4f} on these IDs, against {other:.4f} {words}."
        yield Finding("good" if own > other else "fair", text)


def _stability(figures: Mapping[str, Any]) -> Iterator[Finding]:
    if (unchanged := figures.get("unchanged")) == 1:
        yield Finding("good", "No old item changed its ID.")
    elif unchanged is not None:
        text = f"{100 * (1 - unchanged):.3g}% of old items changed their ID. Migrate whatever stores those IDs."
        yield Finding("good" if unchanged >= 0.9 else "fair", text)
