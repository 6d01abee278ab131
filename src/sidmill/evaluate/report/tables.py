"""The report's tables, each after a line that says what it holds. A catalog's text is escaped in its cell."""

import re
from collections.abc import Mapping, Sequence
from html import escape
from typing import Any
from urllib.parse import quote

import numpy as np
import polars as pl

from sidmill.evaluate.report.charts import percent
from sidmill.ids.prefixes import tokens
from sidmill.release.lineage import rows_in
from sidmill.release.release import Release, prefix_levels, table_of

CHANGED_ITEMS = 16
ROUTES = 10
REASONS = {  # those that move an item come first
    "regrouped": "Their value in a prefix column changed, so they moved to its branch.",
    "reassigned": "They were given a new ID on request.",
    "edited": "They were edited, and moved to an ID that fits them now.",
    "improved": "They moved to an ID that fits them better.",
    "collided": "They shared an ID, and got their own.",
    "retired": "They left the catalog. Their IDs are given to no other item.",
    "returned": "They came back to the catalog.",
    "added": "They are new.",
}


def sources(plans: Sequence[Mapping[str, Any]]) -> str:
    total = sum(each["weight"] for each in plans)
    cells = [
        [_text(each["name"]), each["kind"], f"{each['weight']:g}", percent(each["weight"] / total)] for each in plans
    ]
    note = "An item's vector is made of these. The weights set each one's share of the variance."
    return _note(note) + _table("sources", ["Source", "Kind", "Weight", "Share"], cells)


def worst(release: Release, titles: pl.Series, errors: np.ndarray, rows: np.ndarray) -> str:
    keys, mean = table_of(release, "ids")["key"].gather(rows), float(errors.mean(dtype=np.float64)) or 1.0
    cells = [
        [_item(key), _text(title), _id("".join(tokens(release.ids[row]))), f"{errors[row] / mean:.1f} × the mean"]
        for key, title, row in zip(keys, titles.gather(rows), rows, strict=True)
    ]
    note = "Their IDs describe them least. Look here for bad text, and for kinds of item that have no code."
    return _note(note) + _table("worst", ["Key", "Title", "ID", "Error"], cells)


def changed_examples(release: Release) -> pl.DataFrame:
    """A few rows of the migration for each reason, with each item's `row` in the release, or -1 if it has left."""
    migration = table_of(release, "migration")
    each = CHANGED_ITEMS // max(migration["reason"].n_unique(), 1)
    some = pl.concat([migration.filter(pl.col("reason") == reason).head(each) for reason in REASONS])
    known = (
        table_of(release, "ids").select("key").with_row_index("row").filter(pl.col("key").is_in(some["key"].implode()))
    )
    return some.with_columns(row=np.append(known["row"].to_numpy().astype(np.int64), -1)[rows_in(some["key"], known)])


def changes(release: Release, titles: pl.Series, examples: pl.DataFrame) -> str:
    """How many items changed and why, where those that moved went, and the `examples`."""
    parent, migration = release.manifest["parent"], table_of(release, "migration")
    if migration.is_empty():
        return _note(f"No ID has changed since release {parent}." if parent else "This release has no parent.")
    counts = dict(migration["reason"].value_counts().iter_rows())
    reasons = [[reason, f"{counts[reason]:,}", why] for reason, why in REASONS.items() if reason in counts]
    cells = [
        [_text(key), "", _id(old), "", reason]
        if row < 0
        else [_item(key), _text(titles[row]), _id(old), _id(new), reason]
        for key, old, new, reason, row in examples.select("key", "old_id", "new_id", "reason", "row").iter_rows()
    ]
    return (
        _note(f"Since {f'release {parent}' if parent else 'the imported model'}. migration.parquet lists every item.")
        + _table("reasons", ["Reason", "Items", "Why"], reasons)
        + _routes(migration, max(prefix_levels(release), 1))
        + "<h3>Examples</h3>"
        + _table("changes", ["Key", "Title", "Old ID", "New ID", "Reason"], cells)
    )


def _routes(migration: pl.DataFrame, depth: int) -> str:
    """The commonest moves from one branch of `depth` levels to another."""
    moves = migration.drop_nulls(["old_id", "new_id"]).with_columns(
        pl.col("old_id", "new_id").str.extract(f"^(?:<[^>]*>){{{depth}}}", 0)
    )
    if moves.is_empty():
        return ""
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
    table = _table("routes", ["From", "To", "Items", "Reason"], cells) if cells else ""
    return f"<h3>Where the moved items went</h3>{_note(note)}{table}"


def _note(text: str) -> str:
    return f"<p>{escape(text)}</p>"


def _text(text: str | None) -> str:
    return f'<span dir="auto">{escape(text)}</span>' if text else ""


def _item(key: str) -> str:
    """A key, which opens its item in the tree."""
    return f'<a href="#item={quote(key, safe="")}" dir="auto">{escape(key)}</a>'


def _branch(prefix: str) -> str:
    """A prefix, which opens its branch in the tree. The script adds the branch's name."""
    return f'<a href="#id={"-".join(re.findall("[0-9]+", prefix))}">{_id(prefix)}</a>'


def _id(text: str | None) -> str:
    """An ID breaks between its tokens, never within one."""
    return f"<code>{escape(text).replace('&gt;&lt;', '&gt;<wbr>&lt;')}</code>" if text else ""


def _table(name: str, heads: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """The cells are markup. A column with nothing in it is left out."""
    columns = [n for n in range(len(heads)) if any(row[n] for row in rows)]
    head = "".join(f"<th>{heads[n]}</th>" for n in columns)
    body = "".join(
        "<tr>" + "".join(f'<td data-head="{heads[n]}">{row[n]}</td>' for n in columns) + "</tr>" for row in rows
    )
    return f'<table id="{name}"><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>'
