"""The exact top-k scan: for each query, the rows of a corpus that have the highest dot products with it.

It takes numpy arrays, and then imports no torch, or tensors, and then stays on their device.
"""

from typing import TYPE_CHECKING, Any, TypeVar, cast

import numpy as np

from sidmill.tiles import in_parallel, tiles

if TYPE_CHECKING:
    from torch import Tensor

Array = TypeVar("Array", np.ndarray, "Tensor")

BLOCK_ROWS = 2**15  # of the corpus, scored at a time
GROUP = 32  # columns. Only the `count` groups with the highest maxima can hold a row's best `count` scores.


def scan(
    queries: Array,
    corpus: Array,
    count: int,
    *,
    exclude: tuple[Array, Array] | None = None,
    among: Array | None = None,
    scales: Array | None = None,
) -> tuple[Array, Array]:
    """Each query's highest scores and their rows, best first, both as (queries, min(count, len(corpus))).

    `exclude` holds the pairs to leave out, as an array of queries and one of rows. `among` is a mask of the rows that
    may be found. A query that has too few rows left gets -1 for the rest, with the score -inf. `scales` multiply the
    rows of a corpus that is kept as bytes.
    """
    library, multiply = _backend(queries)

    def scored(part: slice, block: slice) -> Array:
        scores = multiply(queries[part], corpus[block])
        if scales is not None:
            scores *= scales[block]
        if among is not None:
            scores += library.asarray(library.where(among[block], 0, -np.inf), dtype=scores.dtype)
        if exclude is not None:
            askers, rows = exclude
            inside = (askers >= part.start) & (askers < part.stop) & (rows >= block.start) & (rows < block.stop)
            scores[askers[inside] - part.start, rows[inside] - block.start] = -np.inf
        return scores

    def search(part: slice) -> tuple[Array, Array]:
        found = []
        for start in range(0, len(corpus), BLOCK_ROWS):
            scores, columns = top(scored(part, slice(start, min(start + BLOCK_ROWS, len(corpus)))), count)
            found.append((scores, columns + start))
        return merge(found, count)

    shape, device = (len(queries), min(count, len(corpus))), None if library is np else cast("Tensor", queries).device
    place = {} if device is None else {"device": device}
    best_scores = library.empty(shape, dtype=queries.dtype, **place)
    best_rows = library.empty(shape, dtype=library.int64, **place)
    parts = tiles(len(queries), len(corpus))
    for part, (scores, rows) in zip(parts, in_parallel(search, parts, device), strict=True):
        best_scores[part], best_rows[part] = scores, library.where(scores > -np.inf, rows, -1)
    return best_scores, best_rows


def merge(found: list[tuple[Array, Array]], count: int) -> tuple[Array, Array]:
    """The best `count` scores and rows, out of those that were found in several parts of a corpus."""
    if len(found) == 1:
        return found[0]
    library, _ = _backend(found[0][0])
    scores, rows = (library.hstack(arrays) for arrays in zip(*found, strict=True))
    scores, places = top(scores, count)
    take: Any = np.take_along_axis if library is np else library.take_along_dim
    return scores, take(rows, places, 1)


def top(scores: Array, count: int) -> tuple[Array, Array]:
    """Each row's highest `count` scores and their columns, best first. In an array, ties go to the first column."""
    count = min(count, scores.shape[1])
    if isinstance(scores, np.ndarray):
        return _top_in_array(scores, count)
    return _top_in_tensor(scores, count)


def best_places(owners: Array, scores: Array, owner_count: int, count: int) -> Array:
    """`top` for rows of any lengths, laid end to end: `owners`, which never fall, give each score's row.

    Returns (owner_count, count): the places of each owner's highest scores above -inf, best first, and then -1.
    """
    if isinstance(scores, np.ndarray):
        return _best_places_in_array(owners, scores, owner_count, count)
    return _best_places_in_tensor(owners, scores, owner_count, count)


def rising_order(keys: np.ndarray) -> np.ndarray:
    """A stable `argsort` of int64. If many keys have room for their places, sorting both is thrice as fast."""
    bits = len(keys).bit_length()
    if bits < 10 or abs(keys).max() >> (63 - bits):
        return np.argsort(keys, kind="stable")
    return np.sort(keys << bits | np.arange(len(keys))) & ((1 << bits) - 1)


def _best_places_in_array(owners: np.ndarray, scores: np.ndarray, owner_count: int, count: int) -> np.ndarray:
    # Floats of one sign are in the order of their bits, so one sort of integers orders by owner and then by score.
    bits = (np.float32(0) - scores).astype(np.float32).view(np.int32)
    order = rising_order((owners.astype(np.int64) << 32) + (bits ^ ((bits >> 31) & 0x7FFFFFFF)))
    starts = np.searchsorted(owners, np.arange(owner_count + 1))
    ranks = starts[:-1, None] + np.arange(count)
    places = np.append(np.where(scores[order] > -np.inf, order, -1), -1)
    return places[np.where(ranks < starts[1:, None], ranks, -1)]


def _best_places_in_tensor(owners: "Tensor", scores: "Tensor", owner_count: int, count: int) -> "Tensor":
    """Pads the rows to one length, since `topk` is much quicker than a sort."""
    import torch

    sizes = torch.bincount(owners, minlength=owner_count)
    firsts, width = sizes.cumsum(0) - sizes, max(int(sizes.max()), count)
    filled = torch.arange(width, device=sizes.device) < sizes[:, None]
    values, columns = scores.new_full(filled.shape, -torch.inf).masked_scatter_(filled, scores).topk(count)
    return torch.where(values.isfinite(), firsts[:, None] + columns, -1)


def _top_in_array(scores: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Sorts only the scores that reach a floor, under which none of the best can lie."""
    rows, width = scores.shape
    maxima = scores
    if width >= 4 * count * GROUP:
        maxima = scores[:, : width // GROUP * GROUP].reshape(rows, GROUP, -1).max(1)
    floors = np.partition(maxima, -count)[:, -count, None].clip(np.finfo(scores.dtype).min)
    owners, columns = np.divmod(np.flatnonzero(scores >= floors), width)
    values = scores[owners, columns]
    places = best_places(owners, values, rows, count)
    return np.append(values, np.float32(-np.inf))[places], np.append(columns, -1)[places]


def _top_in_tensor(scores: "Tensor", count: int) -> tuple["Tensor", "Tensor"]:
    """Calls `topk` only on the best groups, and on the columns that fill no group."""
    import torch

    rows, width = scores.shape
    if width < 4 * count * GROUP:
        return scores.topk(count)
    whole = width // GROUP * GROUP
    groups = scores[:, :whole].unflatten(1, (-1, GROUP)).amax(2).topk(count).indices
    columns = (groups[:, :, None] * GROUP + torch.arange(GROUP, device=scores.device)).flatten(1)
    columns = torch.cat([columns, torch.arange(whole, width, device=scores.device).expand(rows, -1)], 1)
    values, places = scores.gather(1, columns).topk(count)
    return values, columns.gather(1, places)


def _backend(array: "np.ndarray | Tensor") -> tuple[Any, Any]:
    """numpy or torch, whichever `array` belongs to, and its quickest `queries @ rows.T`."""
    if isinstance(array, np.ndarray):
        return np, lambda queries, rows: queries @ rows.astype(queries.dtype, copy=False).T
    import torch

    from sidmill.hardware import linear

    return torch, linear
