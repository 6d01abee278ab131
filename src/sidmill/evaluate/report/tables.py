"""The report's tables, each after a line that says what it holds. A catalog's text is escaped in its cell."""

import re
from collections.abc import Mapping, Sequence
from html import escape
from typing import Any
from urllib.parse import quote

import numpy as np
import polars as pl

from sidmill.evaluate.report import markup, sample
from sidmill.evaluate.report.charts import percent
from sidmill.ids import tokens
from sidmill.release.changes import REASONS
from sidmill.release.release import Release, prefix_levels

ROUTES = 10
COUNTS = {"moved": "changed ID", "retired": "removed", "edited": "edited", "added": "added"}  # as `diff` words them


def sources(plans: Sequence[Mapping[str, Any]]) -> str:
    total = sum(each["weight"] for each in plans)
    cells = [
        [markup.text(each["name"]), each["kind"], f"{each['weight']:g}", percent(each["weight"] / total)]
        for each in plans
    ]
    note = "An item's vector is made of these. The weights set each one's share of the variance."
    return markup.note(note) + markup.table("sources", ["Source", "Kind", "Weight", "Share"], cells)


def worst(release: Release, titles: pl.Series, errors: np.ndarray, rows: np.ndarray) -> str:
    keys, mean = release.table("ids")["key"].gather(rows), float(errors.mean(dtype=np.float64)) or 1.0
    cells = [
        [_item(key), markup.text(title), _id("".join(tokens(release.ids[row]))), f"{errors[row] / mean:.1f} × the mean"]
        for key, title, row in zip(keys, titles.gather(rows), rows, strict=True)
    ]
    note = "Their IDs describe them least. Look here for bad text, and for kinds of item that have no code."
    return markup.note(note) + markup.table("worst", ["Key", "Title", "ID", "Error"], cells)


def changes(release: Release, changed: pl.DataFrame) -> str:
    """How many items changed, why IDs did, and where those items went. The script lists the items of each count."""
    parent, metrics = release.manifest["parent"], release.metrics
    since = f"release {parent}" if parent else "the imported model"
    counts = {name: metrics[name] for name in (COUNTS if parent else ["moved"]) if name in metrics}
    if not any(counts.values()):
        return markup.note(f"Nothing has changed since {since}.") if parent else ""
    buttons = "".join(
        f'<button data-kind="{name}" aria-pressed="false"{" disabled" * (not count)}>'
        f"<b>{count:,}</b> {COUNTS[name]}</button>"
        for name, count in counts.items()
    )
    note = f"Since {since}. To see what happened to one item, search above for its title, its key or its old ID."
    if len(changed) > sample.MOST_CHANGES:
        note += f" This page holds {sample.MOST_CHANGES:,} of the changes. sidmill lookup answers for the rest."
    heads = "".join(f"<th>{head}</th>" for head in ("Key", "Title", "Old ID", "ID now", "What happened"))
    return (
        f'{markup.note(note)}<div id="counts" role="group" aria-label="Changes to list">{buttons}</div>'
        f'<table id="changes"><thead><tr>{heads}</tr></thead><tbody></tbody></table>'
        f'<button id="more-changes" hidden></button>{_moves(changed, max(prefix_levels(release), 1))}'
    )


def _moves(changed: pl.DataFrame, depth: int) -> str:
    moves = changed.drop_nulls(["old_id", "new_id"])
    if moves.is_empty():
        return ""
    counts = moves.group_by("reason", maintain_order=True).len().iter_rows()
    cells = [[reason, f"{count:,}", REASONS[reason]] for reason, count in counts]
    return (
        f"<h3>Why IDs changed</h3>{markup.table('reasons', ['Reason', 'Items', 'Why'], cells)}{_routes(moves, depth)}"
    )


def _routes(moves: pl.DataFrame, depth: int) -> str:
    """The commonest moves from one branch of `depth` levels to another."""
    moves = moves.with_columns(pl.col("old_id", "new_id").str.extract(f"^(?:<[^>]*>){{{depth}}}", 0))
    far = moves.filter(pl.col("old_id") != pl.col("new_id"))
    routes = (
        far.group_by("old_id", "new_id", "reason")
        .len()
        .sort(-pl.col("len").cast(pl.Int64), "old_id", "new_id", "reason")
    )
    note = (
        f"Of the {len(moves):,} that moved, {len(moves) - len(far):,} stayed in their branch and {len(far):,} left it."
    )
    if len(routes) > ROUTES:
        note += f" These are the commonest {ROUTES} of {len(routes):,} routes."
    cells = [
        [_branch(old), _branch(new), f"{count:,}", why] for old, new, why, count in routes.head(ROUTES).iter_rows()
    ]
    table = markup.table("routes", ["From", "To", "Items", "Reason"], cells) if cells else ""
    return f"<h3>Where the moved items went</h3>{markup.note(note)}{table}"


def _item(key: str) -> str:
    """A key, which opens its item in the tree."""
    return f'<a href="#item={quote(key, safe="")}" dir="auto">{escape(key)}</a>'


def _branch(prefix: str) -> str:
    """A prefix, which opens its branch in the tree. The script adds the branch's name."""
    return f'<a href="#id={"-".join(re.findall("[0-9]+", prefix))}">{_id(prefix)}</a>'


def _id(text: str | None) -> str:
    """An ID breaks between its tokens, never within one."""
    return f"<code>{escape(text).replace('&gt;&lt;', '&gt;<wbr>&lt;')}</code>" if text else ""
