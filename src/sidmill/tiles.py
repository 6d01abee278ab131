"""Work on many rows, a tile at a time, so that no N × K matrix exists. A small job never imports torch."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, TypeVar

import numpy as np

if TYPE_CHECKING:
    from torch import Tensor, device

Part = TypeVar("Part")
Outcome = TypeVar("Outcome")

TILE_FLOATS = 2**19  # of the widest tensor in a tile: it stays in the CPU's cache between passes
FEWEST_ROWS = 256  # fewer would not repay reading the keys
MOST_THREADS = 8  # more would wait on Python's lock, so further cores go to each thread's own operations


def tiles(rows: int, width: int, device: "device | None" = None) -> list[slice]:
    """Slices that cover `rows` rows of `width` numbers each. On CUDA they are sized to the free memory."""
    floats = TILE_FLOATS
    if device is not None and device.type == "cuda":
        import torch

        floats = min(torch.cuda.mem_get_info(device)[0] // 128, 2**27)
    size = max(floats // width // 16 * 16, FEWEST_ROWS)
    return [slice(start, min(start + size, rows)) for start in range(0, rows, size)]


def joined(pieces: Iterable[Sequence["Tensor"]], rows: int) -> list["Tensor"]:
    """`torch.cat` of each of the tiles' results, which have `rows` rows in all, holding one tile's at a time.

    A small result that is kept lodges in the memory that its tile freed. The next tile then needs new memory, until
    there is an N × K matrix after all.
    """
    wholes, start = [], 0
    for piece in pieces:
        if not start:
            wholes = [part.new_empty(rows, *part.shape[1:]) for part in piece]
        for whole, part in zip(wholes, piece, strict=True):
            whole[start : start + len(part)] = part
        start += len(piece[0])
    return wholes


def in_parallel(
    work: Callable[[Part], Outcome], parts: Sequence[Part], device: "device | None" = None
) -> Iterator[Outcome]:
    """`map(work, parts)`, with a part to each of torch's CPU threads, if the program has imported torch.

    Torch would split every small operation among its threads, and leave numpy's to one. Threads that keep to their own
    parts never wait for each other, which counts most on a busy machine.
    """
    if "torch" not in sys.modules or len(parts) < 2 or (device is not None and device.type != "cpu"):
        yield from map(work, parts)
        return
    import torch

    if (cores := torch.get_num_threads()) < 2:
        yield from map(work, parts)
        return

    def start() -> None:
        torch.get_num_threads()  # torch sets a thread up on first use, which would undo the next line
        torch.set_num_threads(cores // min(cores, MOST_THREADS))

    try:
        with ThreadPoolExecutor(min(cores, len(parts), MOST_THREADS), initializer=start) as pool:
            yield from pool.map(work, parts)
    finally:
        torch.set_num_threads(cores)  # for threads that start later


def product(rows: np.ndarray, weight: np.ndarray, device: "device | None") -> np.ndarray:
    """`rows @ weight.T`, by torch on `device`, or by numpy if there is none."""
    if device is None:
        return rows @ weight.T
    import torch

    from sidmill.hardware import linear

    return linear(torch.from_numpy(rows).to(device), torch.from_numpy(weight).to(device)).cpu().numpy()
