"""A release in a dozen lines of text."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from sidmill.evaluate.verdict import CANDIDATES
from sidmill.ids import packed, tokens
from sidmill.release.release import Release

FIGURES = {
    "collision_rate": "collisions",
    "raw_collision_rate": "collisions before assignment",
    "unchanged": "old IDs unchanged",
    "explained_variance": "explained variance",
    "neighbour_recall": "neighbour recall",
    "next_item_recall": "next-item recall",
    "heldout_reconstruction": "held-out reconstruction error",
}


def summary(release: Release, metrics: Mapping[str, Any]) -> str:
    """A few items, in pairs that lie side by side in the ID tree, and then the headline metrics."""
    order = np.argsort(packed(release.ids))
    starts = np.arange(1, 4) * len(order) // 4
    rows = order[np.unique(np.clip([starts, starts + 1], 0, len(order) - 1))]
    lines = [f"Release {release.name}: {len(release):,} items", *filter(None, [counts_text(metrics)]), ""]
    keys, titles = release.table("ids")["key"].gather(rows), release.table("items")["title"].gather(rows)
    for codes, key, title in zip(release.ids[rows], keys, titles, strict=True):
        lines.append(
            f"  {''.join(tokens(codes)):<{7 * len(codes)}}  {printable(key):>8}  {printable(title or '')[:70]}".rstrip()
        )
    lines += ["", *figure_lines(metrics, len(release))]
    used = zip(metrics["codes_used"], release.manifest["codebook_sizes"], strict=True)
    return "\n".join([*lines, f"  {'codes used':<30} {', '.join(f'{count}/{size}' for count, size in used)}"])


def figure_lines(metrics: Mapping[str, Any], items: int) -> list[str]:
    """A recall stands beside what luck would give, which in a small catalog is much."""
    lines = {name: f"  {label:<30} {metrics[name]:.4f}" for name, label in FIGURES.items() if name in metrics}
    chance = f"  (chance is {min(CANDIDATES / max(items - 1, 1), 1):.4f})"
    return [line + chance * name.endswith("_recall") for name, line in lines.items()]


def counts_text(metrics: Mapping[str, Any]) -> str:
    """How many items came, went, were edited and moved. The first releases do not say."""
    return ", ".join(f"{metrics[name]:,} {name}" for name in ("added", "retired", "edited", "moved") if name in metrics)


def printable(text: str) -> str:
    """`text` with nothing in it that a terminal would obey."""
    return "".join(character if character.isprintable() else " " for character in text)


def headline_text(headline: Mapping[str, Any]) -> str:
    """The `headline` of another recipe's metrics.json, for people."""
    figures = {"the model": headline["model"], **headline["baselines"]}
    width = max(map(len, figures))
    lines = [
        f"  {name:{width}}  {'not finite' if value is None else f'{value:.4g}'}" for name, value in figures.items()
    ]
    return "\n".join(
        [f"{headline['metric']} ({'higher' if headline['higher_is_better'] else 'lower'} is better)", *lines]
    )
