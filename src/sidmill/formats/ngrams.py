"""Prefix n-grams (arXiv 2504.02137): for each prefix of an ID, a row of a ranking model's embedding table."""

import numpy as np

from sidmill.params.model import MAX_CODES
from sidmill.release.release import Release, prefix_levels

DEFAULT_ROWS = 2**20
MOST_ROWS = 2**40


def prefix_ngrams(release: Release, rows: int) -> tuple[np.ndarray, int]:
    """(items, levels) rows of a table, and how many the table has. Each length of prefix has a block of at most `rows`.

    A prefix that is read as a number fits its block, or else it is hashed. So its row follows from its codes and the
    codebook sizes alone, and is the same in every release. Users' models depend on that: it must never change.
    """
    top = prefix_levels(release)
    sizes = [*[MAX_CODES] * top, *release.manifest["codebook_sizes"][top:]]  # a prefix level can grow
    found, number, digest = [], np.zeros(len(release), np.int64), np.zeros(len(release), np.uint64)
    start, possible = 0, 1
    for codes, size in zip(release.ids.T, sizes, strict=True):
        possible *= size
        digest = splitmix64(digest + codes.astype(np.uint64))
        number = number * size + codes if possible <= rows else (digest % np.uint64(rows)).astype(np.int64)
        found.append(start + number)
        start += min(possible, rows)
    return np.stack(found, 1), start


def splitmix64(state: np.ndarray) -> np.ndarray:
    state = state + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in [(30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)]:
        state = (state ^ (state >> np.uint64(shift))) * np.uint64(factor)
    return state ^ (state >> np.uint64(31))
