"""The page itself. A user's text enters it in two ways only: escaped, or as JSON for the script."""

import json
from collections.abc import Mapping, Sequence
from html import escape
from pathlib import PurePath
from typing import Any

import numpy as np
import polars as pl

from sidmill.addresses import redacted
from sidmill.engine.run import Record
from sidmill.evaluate.report import charts, markup, tables
from sidmill.evaluate.report.document import document
from sidmill.evaluate.report.sample import page_data
from sidmill.evaluate.summary import FIGURES
from sidmill.evaluate.verdict import verdict
from sidmill.release.builder import amended
from sidmill.release.changes import changes
from sidmill.release.release import Release, prefix_levels

REPORT = "report.html"
WORST_ITEMS = 15
SCRIPTS = ("branches.js", "search.js", "map.js", "explorer.js", "steps.js", "changes.js", "charts.js")
ANNEALING = (
    "They are those of annealing, in which noise spreads the items over the later codes. As the noise fades, codes "
    "settle on tight groups of items, which then share them, so collisions may rise while the error falls."
)
TILES = {  # which way is better, and what the figure means
    "collision_rate": ("lower", "Items that repeat another's ID."),
    "raw_collision_rate": ("lower", "Items whose nearest codes were taken, so they got a free ID close by."),
    "unchanged": ("higher", "Items of the parent that kept their ID."),
    "explained_variance": ("higher", "How much of the vectors' variance the IDs alone account for."),
    "neighbour_recall": ("higher", "Of an item's 10 nearest neighbours, those among the 100 most similar IDs."),
    "next_item_recall": ("higher", "Users whose last item is among the 100 IDs most similar to the one before."),
    "heldout_reconstruction": ("lower", "On items kept from training. 0 is exact, and 1 is no better than the mean."),
}


def with_report(
    release: Release,
    metrics: Mapping[str, Any],
    vectors: np.ndarray | None = None,
    history: Sequence[Record] = (),
    source: str = "",
) -> Release:
    """The same release, with `metrics` and the report on them among its files."""
    return amended(release, metrics, {REPORT: report(release, metrics, vectors, history, source)})


def report(
    release: Release,
    metrics: Mapping[str, Any],
    vectors: np.ndarray | None = None,
    history: Sequence[Record] = (),
    source: str = "",
) -> bytes:
    """The page. `vectors` has a row for each item, and `source` names a catalog that is no file.

    The same arguments give the same bytes.
    """
    manifest = release.manifest
    items = pl.read_parquet(release.file("items.parquet"), columns=["title", "error"])
    titles, errors = items["title"], items["error"].to_numpy()
    worst, changed = _largest(errors, WORST_ITEMS), changes(release)
    data = page_data(release, titles, vectors, worst, changed)
    sections = [
        _verdict(release, metrics),
        _explorer(data, decoded=vectors is None),
        markup.section("Changes", tables.changes(release, changed)),
        markup.section("Sources", tables.sources(plans)) if (plans := manifest["sources"]) else "",
        markup.section("Code use", _code_use(release, metrics)),
        markup.section("Training", _training(release, metrics, history)),
        markup.section("Worst-fitted items", tables.worst(release, titles, errors, worst)),
    ]
    name = _data_name(manifest["params"]["data"]["path"], source)
    embedded = json.dumps(data, ensure_ascii=False, separators=(",", ":")).replace("<", "\\u003c")
    body = (
        f"{_header(release, escape(name))}\n<main>\n{''.join(sections)}</main>\n"
        f'<script type="application/json" id="data">{embedded}</script>'
    )
    return document(__package__, f"{name} · release {release.name} · sidmill", body, "report.css", SCRIPTS).encode()


def _largest(values: np.ndarray, count: int) -> np.ndarray:
    least = np.partition(values, -min(count, len(values)))[-min(count, len(values))]
    rows = np.flatnonzero(values >= least)
    return rows[np.argsort(-values[rows], kind="stable")[:count]]


def _header(release: Release, name: str) -> str:
    manifest = release.manifest
    facts = [
        f"{len(release):,} items",
        f"{' × '.join(map(str, manifest['codebook_sizes']))} codes",
        manifest["params"]["model"]["kind"],
        manifest["encoder"]["name"] if manifest["encoder"] else f"vectors of {manifest['dimensions']:,} dimensions",
        *(f"blended with {name}" for name in _blended_with(manifest)),
    ]
    title = f"<h1>{name} <span>sidmill release <code>{escape(release.name)}</code></span></h1>"
    return f"<header>{title}<p>{escape(' · '.join(facts))}</p></header>"


def _data_name(path: str | None, source: str) -> str:
    """A file is named without its folders, or an address's query, which are nothing for the page's readers."""
    return PurePath(redacted(path or "").partition("?")[0]).name or source.capitalize() or "Catalog"


def _blended_with(manifest: Mapping[str, Any]) -> list[str]:
    names = {"interactions": "interactions", "queries": "queries", "related": "related pairs"}
    weight = manifest["params"]["prepare"].get("collaborative_weight")
    return [words for name, words in names.items() if weight and name in manifest["inputs"]]


def _verdict(release: Release, metrics: Mapping[str, Any]) -> str:
    judged = verdict(metrics, release.manifest["codebook_sizes"], prefix_levels(release))
    findings = "".join(
        f'<li class="{each.grade}"><b>{each.grade}</b><span>{escape(each.text)}</span></li>' for each in judged.findings
    )
    tiles = "".join(
        f'<div><dt>{FIGURES[name]}</dt><dd class="value">{_figure(name, metrics[name])}</dd>'
        f'<dd class="better">{better} is better</dd><dd>{meaning}</dd></div>'
        for name, (better, meaning) in TILES.items()
        if name in metrics
    )
    return (
        f'<section id="verdict" class="{judged.grade}"><h2>{escape(judged.headline)}</h2><ul>{findings}</ul>'
        f"<dl>{tiles}</dl></section>\n"
    )


def _figure(name: str, value: float) -> str:
    return f"{value:.3f}" if name == "heldout_reconstruction" else charts.percent(value)


def _explorer(data: Mapping[str, Any], decoded: bool) -> str:
    shown, items, drawn = len(data["keys"]), data["items"], data["map"]
    map_note = (
        f"{len(drawn['items']):,} items on {len(drawn['codes']):,} islands, one per first code, placed by "
        f"{'what their IDs decode to' if decoded else 'their vectors'}. Click one to open it, or use the arrow keys "
        "and Enter."
    )
    tree_note = "Each branch is named by the words that set its titles apart." if data["titles"] else ""
    if columns := [level["column"] for level in data["prefixes"]]:
        tree_note = f"The tree starts with the catalog's own {' and then '.join(map(escape, columns))}."
    if shown < items:
        tree_note += f" This is a sample of {shown:,} of the {items:,} items. sidmill lookup finds the rest."
    return f"""<div class="pair">
<section><h2>Map</h2><p id="map-note">{map_note}</p>
<div id="frame"><canvas id="map" tabindex="0" role="application" aria-label="Map" aria-describedby="map-note"></canvas>
<div id="tip" hidden></div></div><div id="cursor" class="spoken" role="status"></div>
<noscript>The map and the tree need JavaScript.</noscript></section>
<section id="panel"><h2>ID tree</h2><p>{tree_note}</p>
<input id="search" type="search" placeholder="Search a title, key or ID" aria-label="Search a title, key or ID"
autocomplete="off" autocapitalize="off" spellcheck="false">
<div id="status"><p id="found" role="status"></p><p id="lost" role="status"></p>
<button id="back" hidden>Back to the results</button></div>
<div id="chosen" tabindex="-1" hidden><div id="chosen-name"></div><div id="chosen-id"></div>
<button id="copy" aria-live="polite">Copy ID</button><div id="chosen-past"></div>
<div id="chosen-in">in <a id="chosen-branch"></a></div></div>
<div id="results" role="listbox" aria-label="Results" tabindex="-1" hidden></div>
<div id="tree" role="tree" aria-label="ID tree" tabindex="-1"></div></section>
</div>
"""


def _code_use(release: Release, metrics: Mapping[str, Any]) -> str:
    sizes, prefixes = release.manifest["codebook_sizes"], release.manifest["prefixes"]
    spares = metrics.get("spare_codes", [0] * len(sizes))
    note = "How many items have each code. The dashed line is even use."
    if any(spares):
        note += " Spare codes, which are kept for the catalog to grow into, are not shown."
    figures = (
        charts.code_use(np.bincount(release.ids[:, level], minlength=size - spare), level, *prefixes[level : level + 1])
        for level, (size, spare) in enumerate(zip(sizes, spares, strict=True))
    )
    return f"<p>{note}</p>{markup.grid(figures)}"


def _training(release: Release, metrics: Mapping[str, Any], history: Sequence[Record]) -> str:
    params = release.manifest["params"]
    released = _released(history, params["release"]["select"]) if history else None
    if not (curves := charts.curves(history, released.step if released else None)):
        return ""
    remarks = []
    if charts.settled_at(history):
        remarks.append(
            "No model from the shaded steps can be released. "
            + (ANNEALING if params["model"]["anneal"] else "Not every level is switched on in them.")
        )
    if released:
        remarks.append(_two_rates(released.metrics["eval/collision_rate"], metrics["raw_collision_rate"], len(release)))
        remarks.append("The error curve is that of the nearest codes, and its tile that of the unique IDs.")
    note = f"The released model is that of step {released.step:,}. " if released else ""
    note += "Point at a curve, or use the arrow keys, to read it. Lower is better in each."
    return f"<p>{note}</p>{markup.grid(curves)}" + "".join(f"<p>{remark}</p>" for remark in remarks if remark)


def _two_rates(curve: float, tile: float, items: int) -> str:
    """Why the collision curve and its tile differ, if they do."""
    if charts.percent(curve) == charts.percent(tile):
        return ""
    cause = ": more items collide more often" if tile > curve else ""
    return (
        f"The collision curve reads {charts.percent(curve)} at the released step, and the tile {charts.percent(tile)}. "
        f"The curve counts only items that were trained on, and the tile all {items:,} items{cause}."
    )


def _released(history: Sequence[Record], select: str) -> Record | None:
    """The evaluation of the model that `release.select` names, by the rule that chose it."""
    metric = {"best-loss": "eval/ranked_loss", "best-collision": "eval/ranked_collision_rate"}[select]
    candidates = [record for record in history if metric in record.metrics]
    return min(candidates, key=lambda record: (record.metrics[metric], -record.step), default=None)
