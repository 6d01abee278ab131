"""The page in a model's folder: its figures beside the baselines, those of each night, and sample lists."""

from collections.abc import Mapping, Sequence
from html import escape
from typing import Any

import numpy as np

from sidmill.evaluate.report import charts, markup
from sidmill.evaluate.report.document import document
from sidmill.recommender.histories import Histories
from sidmill.recommender.model import Model
from sidmill.recommender.slots import Slot, Slots
from sidmill.recommender.table import LABELS, METRICS, NOT_MEASURED, instant, tabulated

SAMPLE_PLACES = (1, 10, 100, 1000)  # by popularity, so that the samples reach into the tail
SAMPLE_SLOTS = {"basket": "Goes with it", "similar": "Similar to it", "next": "Next order"}
SAMPLE_LENGTH = 8
NIGHTLY = ("champion", "buy_again", "item_knn", "popularity")


def report(model: Model, nights: Sequence[Mapping[str, Any]] = ()) -> bytes:
    """`nights` are the gate's record, oldest first. The page holds no user's history."""
    facts = f"{len(model.items):,} items · {model.provenance.interactions:,} interactions"
    dated = bool(model.metrics and model.metrics["protocol"].get("dated"))
    parts = {
        "Figures": _figures(model.metrics),
        "Night by night": _nights(nights, dated),
        "Sample lists": _samples(model),
    }
    body = (
        f"<header><h1>Recommender <span><code>{escape(model.name)}</code> for sidmill release "
        f"<code>{escape(model.items.release)}</code></span></h1><p>{facts}</p></header>\n"
        f"<main>\n{''.join(map(markup.section, parts, parts.values()))}</main>"
    )
    title = f"Recommender {model.name} · sidmill"
    return document("sidmill.evaluate.report", title, body, "report.css", ["charts.js"]).encode()


def _figures(metrics: Mapping[str, Any] | None) -> str:
    if not metrics or not metrics["protocol"]["cases"]:
        return markup.note(NOT_MEASURED if metrics else "Not measured. `sidmill recommender evaluate` does that.")
    found = tabulated(metrics)
    meaning = (
        "Recall@10 is the share of a user's next order that was among their first 10 recommendations. NDCG@10 also "
        "counts how high up it was. Higher is better in both."
    )
    return "".join(
        [
            *(f'<p class="finding">{escape(finding)}</p>' for finding in found.findings),
            markup.note(f"{found.heading}. {meaning}"),
            markup.table("figures", ["Method", *found.main[0][1:]], found.main[1:]),
            markup.table("kinds", found.parts[0], found.parts[1:]),
            markup.note(" ".join(found.notes)),
        ]
    )


def _nights(nights: Sequence[Mapping[str, Any]], dated: bool) -> str:
    if not (scored := [night for night in nights if night.get("cases")][-charts.MOST_POINTS :]):
        return ""
    names = [f"{instant(each['time'], dated).split()[0]}, {each['cases']:,} orders" for each in scored]
    figures = (
        charts.lines(
            label,
            names,
            {LABELS.get(method, method): [night.get(f"{method}/{metric}") for night in scored] for method in NIGHTLY},
        )
        for metric, label in METRICS.items()
    )
    note = "How each night's champion did on the orders that came after it, before any model had learnt them."
    return markup.note(note) + markup.grid(figures)


def _samples(model: Model) -> str:
    nobody, slots, table = _histories([]), Slots(model), model.items.table

    def title(item: int) -> str:
        return markup.text(table["title"][item] or table["key"][item])

    (popular,) = model.rank(nobody, min(max(SAMPLE_PLACES), len(model.items))).items
    parts = [markup.note("What each slot offers to someone whose history is one item. None is a real user's.")]
    for place in (place for place in SAMPLE_PLACES if place <= (popular >= 0).sum()):
        item, lists = int(popular[place - 1]), []
        for name, heading in SAMPLE_SLOTS.items():
            slot, history = Slot.parse(name, SAMPLE_LENGTH), _histories([item])
            (offered,) = slots.fill(slot, history, nobody, None).items
            rows = (f"<li>{title(each)}</li>" for each in offered[offered >= 0].tolist())
            lists.append(f'<div><h4>{heading}</h4><ol class="sample">{"".join(rows)}</ol></div>')
        parts += [f"<h3>{title(item)} <small>number {place:,} by popularity</small></h3>", markup.grid(lists)]
    return "".join(parts)


def _histories(items: Sequence[int]) -> Histories:
    """One history."""
    return Histories.from_lengths(np.array(items, np.int64), np.array([len(items)]))
