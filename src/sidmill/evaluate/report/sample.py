"""The data that the page's script draws: a bounded sample of the items, with true counts for their branches."""

from typing import Any

import numpy as np
import polars as pl

from sidmill.evaluate.report.layout import ASPECT, lay_out
from sidmill.ids import packed
from sidmill.release.changes import REASONS
from sidmill.release.release import Release

TREE_ITEMS = 20_000
MOST_CHANGES = 10_000
MAP_ITEMS = 6_000
MAP_CODES = 256
MAP_FLOATS = 2**22  # wide vectors get fewer points
MAP_HEIGHT = 1000  # places are whole numbers on this scale


def page_data(
    release: Release, titles: pl.Series, vectors: np.ndarray | None, wanted: np.ndarray, changes: pl.DataFrame
) -> dict[str, Any]:
    """Items are in order of ID, and include the rows `wanted` and those of the `changes` that are kept.

    Without `vectors`, the map is of the decoded IDs.
    """
    ids, changes = release.ids, _some_changes(changes)
    sizes = np.bincount(ids[:, 0])
    changed = release.table("ids")["key"].is_in(changes["key"].implode()).arg_true().to_numpy()
    rows = _chosen(ids[:, 0], sizes, np.append(wanted, changed), TREE_ITEMS)
    rows = rows[np.argsort(packed(ids[rows]))]
    return {
        "items": len(ids),
        "keys": release.table("ids")["key"].gather(rows).to_list(),
        "titles": titles.gather(rows).fill_null("").to_list() if titles.null_count() < len(titles) else None,
        "codes": ids[rows].T.tolist(),
        "counts": [_branch_counts(ids[:, :depth], rows) for depth in range(1, ids.shape[1])],
        "prefixes": [
            {"column": level["column"], "names": {code: level["values"][code] for code in np.unique(codes).tolist()}}
            for level, codes in zip(release.manifest["prefixes"], ids[rows].T, strict=False)
        ],
        "map": _map(release, rows, sizes, vectors),
        "changes": changes.select("key", "reason", "old_id", "old_title", "edited").rows(),
        "reasons": REASONS,
    }


def _some_changes(changes: pl.DataFrame) -> pl.DataFrame:
    """At most `MOST_CHANGES`. The reasons take turns, so that a common one crowds out no other."""
    named = changes.drop_nulls("key").with_row_index("row")
    return named.sort(pl.int_range(pl.len()).over("reason"), "row").head(MOST_CHANGES).sort("row")


def _chosen(first_codes: np.ndarray, sizes: np.ndarray, wanted: np.ndarray, most: int) -> np.ndarray:
    """At most `most` rows: those `wanted`, then one for each first code from the largest down, then others by lot."""
    count = len(first_codes)
    if count <= most:
        return np.arange(count)
    one_each = np.zeros(len(sizes), np.int64)
    np.maximum.at(one_each, first_codes, np.arange(count))
    codes = np.argsort(-sizes, kind="stable")[: np.count_nonzero(sizes)]
    rows = np.concatenate([wanted, one_each[codes], np.random.default_rng(0).choice(count, most, replace=False)])
    return rows[np.sort(np.unique(rows, return_index=True)[1])[:most]]


def _branch_counts(prefixes: np.ndarray, rows: np.ndarray) -> list[int]:
    """The catalog's items under each prefix that `rows` have, in order of prefix."""
    numbers = packed(prefixes)
    shown = np.unique(numbers[rows])
    numbers.sort()
    return (numbers.searchsorted(shown, "right") - numbers.searchsorted(shown)).tolist()


def _map(release: Release, rows: np.ndarray, sizes: np.ndarray, vectors: np.ndarray | None) -> dict[str, Any]:
    first_codes = release.ids[rows, 0]
    present = np.unique(first_codes)
    codes = np.sort(present[np.argsort(-sizes[present], kind="stable")[:MAP_CODES]])
    places = np.flatnonzero(np.isin(first_codes, codes))
    most = max(min(MAP_ITEMS, MAP_FLOATS // release.manifest["dimensions"]), len(codes))
    places = np.sort(places[_chosen(first_codes[places], np.bincount(first_codes[places]), places[:0], most)])
    some = rows[places]
    drawn = release.tokenizer.decode(release.ids[some]) if vectors is None else np.asarray(vectors[some])
    layout = lay_out(drawn, np.searchsorted(codes, first_codes[places]), sizes[codes])

    def whole(values: np.ndarray) -> Any:
        return np.rint(values * MAP_HEIGHT).astype(int).T.tolist()

    return {
        "size": whole(np.array([ASPECT, 1])),
        "codes": codes.tolist(),
        "centres": whole(layout.centres),
        "radii": whole(layout.radii),
        "items": places.tolist(),
        "points": whole(layout.points),
    }
