"""The report's charts, as SVG text. Places are in percent, so a chart fits any width and its labels keep their size."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from html import escape
from typing import Any

import numpy as np

from sidmill.engine.run import Record
from sidmill.ids import LETTERS

MOST_BARS = 256
MOST_POINTS = 200
CURVES = {  # a title, and the unit
    "train/loss": ("Training loss", "loss"),
    "eval/loss": ("Held-out loss", "loss"),
    "eval/reconstruction": ("Held-out reconstruction error", "error"),
    "eval/neighbours": ("Neighbours under another first code", "% of neighbours"),
    "eval/collision_rate": ("Collisions before assignment", "% of training items"),
}


@dataclass(frozen=True)
class Axis:
    label: str
    low: float
    high: float
    ticks: Sequence[tuple[float, str]]

    @classmethod
    def over(cls, label: str, low: float, high: float, *, whole: bool = False, widen: bool = True) -> "Axis":
        """An axis with two to six round ticks. With `widen`, it starts and ends on one."""
        span = high - low if high - low > 1e-6 * abs(high) else abs(high) or 1
        power = 10.0 ** math.floor(math.log10(span / 4))
        step = max(next(power * times for times in (1, 2, 5, 10) if power * times >= span / 4), whole)
        if widen or low == high:
            low = math.floor(low / step + 1e-9) * step
            high = max(math.ceil(high / step - 1e-9) * step, low + step)
        values = step * np.arange(math.ceil(low / step - 1e-9), math.floor(high / step + 1e-9) + 1)
        return cls(label, low, high, list(zip(values.tolist(), _tick_labels(values, step), strict=True)))

    def place(self, value: float) -> float:
        return round(100 * (value - self.low) / (self.high - self.low), 2)


def _tick_labels(values: np.ndarray, step: float) -> list[str]:
    """All with the same digits, and short enough for the margin."""
    if step < 1e-5 or step >= 1e9:
        return [f"{value:.3g}" for value in values]
    unit, letter = (1e6, "M") if step >= 1e6 else (1e3, "k") if step >= 1e4 else (1, "")
    decimals = max(-math.floor(math.log10(step / unit) + 1e-9), 0)
    return [f"{value / unit:,.{decimals}f}{letter if value else ''}" for value in values]


def percent(share: float) -> str:
    """The page's one way to write a share. It rounds nothing to all or to none."""
    return (
        "over 99.9%" if 0.999 < share < 1 else f"{100 * share:.3g}%" if share >= 1e-6 or not share else "under 0.0001%"
    )


def code_use(counts: np.ndarray, level: int, prefix: Mapping[str, Any] | None = None) -> str:
    """Items per code, from the most used code to the least, with a line at even use.

    `level` counts from 0. If it follows a prefix column, `prefix` is its entry in the manifest.
    """
    ranks = np.linspace(0, len(counts) - 1, min(len(counts), MOST_BARS)).astype(int)
    codes = np.argsort(-counts, kind="stable")[ranks]
    x = Axis.over("codes, the most used first", 0, len(counts), whole=True, widen=False)
    y = Axis.over("items", 0, counts.max(), whole=True)
    points = []
    for rank, code, count in zip(ranks.tolist(), codes.tolist(), counts[codes].tolist(), strict=True):
        name = f" {prefix['values'][code] or '(none)'}" if prefix else ""
        points.append((rank + 0.5, count, f"<{LETTERS[level]}_{code}>{name}: {count:,} item{'s' * (count != 1)}"))
    ends = [*ranks[1:].tolist(), len(counts)]
    bars = "".join(f"V{y.place(counts[code])}H{x.place(end)}" for code, end in zip(codes, ends, strict=True))
    shapes = f'<path class="area" d="M0 0{bars}V0Z"/><path class="rule" d="M0 {y.place(counts.mean())}H100"/>'
    column = f", {escape(prefix['column'])}" if prefix else ""
    title = f"Level {level + 1}{column}: {np.count_nonzero(counts):,} of {len(counts):,} codes used"
    return _figure(title, x, y, points, 0, shapes)


def curves(history: Sequence[Record], released: int | None = None) -> list[str]:
    """A chart for each of `CURVES` that was recorded at least twice, with the step of the released model marked.

    The steps before the first evaluation that could have won are shaded.
    """
    if not history:
        return []
    x = Axis.over("step", 0, history[-1].step, whole=True, widen=False)
    backdrop = labels = ""
    if settled := settled_at(history):
        backdrop = f'<rect class="shade" width="{x.place(settled)}" height="100"/>'
    if released is not None:
        backdrop += f'<path class="rule" d="M{x.place(released)} 0V100"/>'
        labels = f'<text class="released" x="{x.place(released)}%" y="-7" text-anchor="end">released</text>'

    figures = []
    for name, (title, unit) in CURVES.items():
        values = {record.step: record.metrics[name] for record in history if name in record.metrics}
        if len(values) < 2:
            continue
        thinned = np.array(list(values))[np.linspace(0, len(values) - 1, min(len(values), MOST_POINTS)).astype(int)]
        steps = sorted({*thinned.tolist(), *(step for step in values if step == released)})
        is_share = unit.startswith("%")
        written: Callable[[float], str] = percent if is_share else "{:.4g}".format
        heights = [values[step] * (100 if is_share else 1) for step in steps]
        y = Axis.over(unit, 0 if is_share else min(heights), max(heights))
        points = [
            (step, height, f"step {step:,}{', released' * (step == released)}: {written(values[step])}")
            for step, height in zip(steps, heights, strict=True)
        ]
        line = " ".join(f"{x.place(step)},{y.place(height)}" for step, height, _ in points)
        resting = steps.index(released) if released in values else len(steps) - 1
        figures.append(_figure(title, x, y, points, resting, f'{backdrop}<polyline points="{line}"/>', labels))
    return figures


def lines(title: str, names: Sequence[str], series: Mapping[str, Sequence[float | None]]) -> str:
    """A line for each of up to four `series`, over the nights `names`. The marker follows the first."""
    known = {name: {at: up for at, up in enumerate(values, 1) if up is not None} for name, values in series.items()}
    known = {name: heights for name, heights in known.items() if heights}
    x = Axis.over("night", 1, len(names), whole=True, widen=False)
    y = Axis.over(title, 0, max(max(heights.values()) for heights in known.values()))
    points, shapes, legend = [], "", ""
    for at, up in next(iter(known.values())).items():
        read = ", ".join(f"{name} {heights[at]:.3f}" for name, heights in known.items() if at in heights)
        points.append((at, up, f"{names[at - 1]}: {read}"))
    for n, (name, heights) in enumerate(known.items()):
        line = " ".join(f"{x.place(at)},{y.place(up)}" for at, up in heights.items())
        shapes = f'<polyline class="line-{n}" points="{line}"/>{shapes}'  # the first lies on top
        swatch = f'<svg aria-hidden="true"><polyline class="line-{n}" points="0,5 24,5"/></svg>'
        legend += f"<span>{swatch}{escape(name)}</span>"
    return _figure(title, x, y, points, len(points) - 1, shapes, legend=f'<div class="legend">{legend}</div>')


def settled_at(history: Sequence[Record]) -> int | None:
    """The first step whose model could be released, if an earlier one could not."""
    evaluations = [record for record in history if "eval/loss" in record.metrics]
    first = next((record for record in evaluations if "eval/ranked_loss" in record.metrics), None)
    return first.step if first and first is not evaluations[0] else None


def _figure(
    title: str,
    x: Axis,
    y: Axis,
    points: Sequence[tuple[float, float, str]],
    resting: int,
    shapes: str,
    labels: str = "",
    legend: str = "",
) -> str:
    """`shapes` lie in a square of 100, with y upwards. The script moves the marker among `points`, from `resting`."""
    marks = [(x.place(across), round(100 - y.place(up), 2), words) for across, up, words in points]
    left, top, words = marks[resting]
    axes = [f'<text x="{x.place(at)}%" y="100%" dy="16" text-anchor="middle">{text}</text>' for at, text in x.ticks]
    axes += [f'<text x="-6" y="{100 - y.place(at):g}%" dy="4" text-anchor="end">{text}</text>' for at, text in y.ticks]
    listed = escape(json.dumps(marks, separators=(",", ":")), quote=False).replace("'", "&#39;")
    grid = "".join(f"M0 {y.place(at)}H100" for at, _ in y.ticks)
    return (
        f'<figure><figcaption><b>{title}</b><span class="readout">{escape(words)}</span></figcaption>'
        f'<span class="y-label">{y.label}</span><div class="plot" role="slider" tabindex="0" aria-label="{title}" '
        f'aria-valuemin="0" aria-valuemax="{len(marks) - 1}" aria-valuenow="{resting}" '
        f"""aria-valuetext="{escape(words)}" data-points='{listed}'>"""
        f'<svg aria-hidden="true"><svg viewBox="0 -100 100 100" preserveAspectRatio="none"><g transform="scale(1 -1)">'
        f'<path class="ticks" d="{grid}"/>{shapes}</g></svg>{"".join(axes)}{labels}'
        f'<circle class="marker" cx="{left}%" cy="{top}%" r="4"/></svg></div>'
        f'<span class="x-label">{x.label}</span>{legend}</figure>'
    )
