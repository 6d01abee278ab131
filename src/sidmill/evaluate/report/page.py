"""The page itself. A catalog's text enters it in two ways only: escaped in a table cell, or as JSON."""

import base64
import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from importlib.resources import files
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from sidmill.evaluate.report import charts
from sidmill.evaluate.report.sample import page_data
from sidmill.evaluate.summary import FIGURES
from sidmill.evaluate.verdict import verdict
from sidmill.ids.prefixes import tokens
from sidmill.release.builder import amended
from sidmill.release.lineage import rows_in
from sidmill.release.release import Release, file_of, table_of

if TYPE_CHECKING:
    from sidmill.engine.run import Record

REPORT = "report.html"
WORST_ITEMS = 15
CHANGED_ITEMS = 15
RATES = ("collision_rate", "raw_collision_rate", "unchanged")
REASONS = {
    "collided": "shared an ID, and got their own",
    "regrouped": "moved under another prefix",
    "reassigned": "given a new ID as asked",
    "improved": "moved to an ID that fits better",
    "edited": "were edited, and moved",
    "retired": "left the catalog",
    "returned": "came back to their old ID",
    "added": "are new",
}


def with_report(
    release: Release, metrics: Mapping[str, Any], vectors: np.ndarray | None = None, history: Sequence["Record"] = ()
) -> Release:
    """The same release, with `metrics` and the report on them among its files."""
    return amended(release, metrics, {REPORT: report(release, metrics, vectors, history)})


def report(
    release: Release, metrics: Mapping[str, Any], vectors: np.ndarray | None = None, history: Sequence["Record"] = ()
) -> bytes:
    """The page. `vectors` has a row for each item. The same arguments give the same bytes."""
    items = pl.read_parquet(file_of(release, "items.parquet"), columns=["title", "error"])
    errors, sizes = items["error"].to_numpy(), release.manifest["codebook_sizes"]
    worst = _largest(errors, WORST_ITEMS)
    data = page_data(release, items["title"], vectors, worst)
    use = (charts.code_use(np.bincount(release.ids[:, n], minlength=size), n + 1) for n, size in enumerate(sizes))
    curves = charts.curves(history)
    sections = [
        _verdict(metrics, sizes),
        _explorer(data, decoded=vectors is None),
        _section("Code use", "Items per code, from the most used to the least. The line is even use.", _grid(use)),
        _section("Training", "" if curves else "No training curves were recorded for this release.", _grid(curves)),
        _worst(release, items["title"], errors, worst),
        _changes(release, items["title"]),
    ]
    style, script = (files(__package__).joinpath(name).read_text("utf-8") for name in ("report.css", "report.js"))
    policy = f"default-src 'none'; style-src {_pinned(style)}; script-src {_pinned(script)}; img-src data:"
    embedded = json.dumps(data, ensure_ascii=False, separators=(",", ":")).replace("<", "\\u003c")
    return f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Release {escape(release.name)} · sidmill</title>
<link rel="icon" href="data:,">
<style>{style}</style>
</head>
<body>
{_header(release)}
<main>
{"".join(sections)}</main>
<script type="application/json" id="data">{embedded}</script>
<script>{script}</script>
</body>
</html>
""".encode()


def _pinned(source: str) -> str:
    """The policy's name for `source`. The browser runs nothing else."""
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


def _largest(values: np.ndarray, count: int) -> np.ndarray:
    least = np.partition(values, -min(count, len(values)))[-min(count, len(values))]
    rows = np.flatnonzero(values >= least)
    return rows[np.argsort(-values[rows], kind="stable")[:count]]


def _header(release: Release) -> str:
    manifest = release.manifest
    facts = [
        f"{len(release):,} items",
        f"{' × '.join(map(str, manifest['codebook_sizes']))} codes",
        manifest["params"]["model"]["kind"],
        manifest["encoder"]["name"] if manifest["encoder"] else f"vectors of {manifest['dimensions']:,} dimensions",
        *(["blended with interactions"] if _is_blended(manifest) else []),
    ]
    title = f"<h1>sidmill <span>release <code>{escape(release.name)}</code></span></h1>"
    return f"<header>{title}<p>{escape(' · '.join(facts))}</p></header>"


def _is_blended(manifest: Mapping[str, Any]) -> bool:
    return "interactions" in manifest["inputs"] and bool(manifest["params"]["prepare"].get("collaborative_weight"))


def _verdict(metrics: Mapping[str, Any], sizes: Sequence[int]) -> str:
    judged = verdict(metrics, sizes)
    findings = "".join(
        f'<li class="{each.grade}"><b>{each.grade}</b><span>{escape(each.text)}</span></li>' for each in judged.findings
    )
    tiles = "".join(
        f"<div><dt>{label}</dt><dd>{_figure(name, metrics[name])}</dd></div>"
        for name, label in FIGURES.items()
        if name in metrics
    )
    return (
        f'<section id="verdict" class="{judged.grade}"><h2>{escape(judged.headline)}</h2><ul>{findings}</ul>'
        f"<dl>{tiles}</dl></section>\n"
    )


def _figure(name: str, value: float) -> str:
    if name not in RATES:
        return f"{value:.3f}"
    return "over 99.9%" if 0.999 < value < 1 else f"{100 * value:.3g}%"


def _explorer(data: Mapping[str, Any], decoded: bool) -> str:
    shown, items, drawn = len(data["keys"]), data["items"], data["map"]
    map_note = (
        f"{len(drawn['items']):,} items on {len(drawn['codes']):,} islands, one per first code, placed by "
        f"{'what their IDs decode to' if decoded else 'their vectors'}. Click one to open it."
    )
    tree_note = "Each branch is named by the words that set its titles apart." if data["titles"] else ""
    if shown < items:
        tree_note = f"A sample of {shown:,} of the {items:,} items, with true counts. sidmill lookup finds the rest."
    return f"""<div class="pair">
<section><h2>Map</h2><p>{map_note}</p>
<div id="frame"><canvas id="map" role="img" aria-label="The catalog by first code"></canvas>
<div id="tip" hidden></div></div><noscript>The map and the tree need JavaScript.</noscript></section>
<section><h2>ID tree</h2><p>{tree_note}</p>
<input id="search" type="search" placeholder="Search titles, keys or IDs" aria-label="Search titles, keys or IDs">
<p id="found" role="status"></p><div id="scroll"><div id="tree"></div></div></section>
</div>
"""


def _worst(release: Release, titles: pl.Series, errors: np.ndarray, rows: np.ndarray) -> str:
    keys, mean = table_of(release, "ids")["key"].gather(rows), float(errors.mean(dtype=np.float64)) or 1.0
    cells = [
        [key, title, "".join(tokens(release.ids[row])), f"{errors[row] / mean:.1f} ×"]
        for key, title, row in zip(keys, titles.gather(rows), rows, strict=True)
    ]
    note = "Their IDs describe them least. Look here for bad text, and for kinds of item that have no code."
    return _section("Worst-fitted items", note, _table("worst", ["Key", "Title", "ID", "Error over the mean"], cells))


def _changes(release: Release, titles: pl.Series) -> str:
    parent, migration = release.manifest["parent"], table_of(release, "migration")
    if migration.is_empty():
        note = f"Nothing has changed since release {parent}." if parent else "This release has no parent."
        return _section("Changes", note, "")
    by_reason = {name: rows for name in REASONS if len(rows := migration.filter(pl.col("reason") == name))}
    counts = "; ".join(f"{len(rows):,} {REASONS[name]}" for name, rows in by_reason.items())
    some = pl.concat([rows.head(CHANGED_ITEMS // len(by_reason)) for rows in by_reason.values()])
    known = table_of(release, "ids").select("key", title=titles).filter(pl.col("key").is_in(some["key"].implode()))
    named = [known["title"][row] if row >= 0 else None for row in rows_in(some["key"], known).tolist()]
    cells = [[key, title, *rest] for (key, *rest), title in zip(some.iter_rows(), named, strict=True)]
    note = (
        f"Items since {f'release {parent}' if parent else 'the imported model'}: {counts}. migration.parquet lists all."
    )
    return _section("Changes", note, _table("changes", ["Key", "Title", "Old ID", "New ID", "Reason"], cells))


def _section(title: str, note: str, body: str) -> str:
    return f"<section><h2>{title}</h2><p>{escape(note)}</p>{body}</section>\n"


def _grid(figures: Iterable[str]) -> str:
    return f'<div class="grid">{"".join(figures)}</div>'


def _table(name: str, heads: Sequence[str], rows: Sequence[Sequence[str | None]]) -> str:
    """A column with nothing in it is left out."""
    columns = [n for n in range(len(heads)) if any(row[n] for row in rows)]
    opening = {n: '<td class="id">' if heads[n].endswith("ID") else '<td dir="auto">' for n in columns}
    head = "".join(f"<th>{heads[n]}</th>" for n in columns)
    body = "".join(
        "<tr>" + "".join(f"{opening[n]}{escape(row[n] or '')}</td>" for n in columns) + "</tr>" for row in rows
    )
    return f'<div class="wide"><table id="{name}"><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table></div>'
