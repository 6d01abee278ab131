"""Which device to use, and what it computes fastest."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn import functional

from sidmill.errors import InputError
from sidmill.params.run import RunParams

Part = TypeVar("Part")
Outcome = TypeVar("Outcome")

MOST_THREADS = 8  # more would wait on Python's lock, so further cores go to each thread's own operations
_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"


def choose_device(params: RunParams, local_rank: int = 0) -> torch.device:
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    present["mps"] &= params.runtime.workers == 1  # it has no collective operations
    kind = next(filter(present.get, present)) if params.runtime.device == "auto" else params.runtime.device
    if not present[kind]:
        raise InputError(f'runtime.device: "{kind}" is not available to this run. Use "auto" or "cpu".')
    if kind != "cuda":
        return torch.device(kind)
    if local_rank >= torch.cuda.device_count():
        raise InputError(f"runtime.workers: each needs its own GPU, and this machine has {torch.cuda.device_count()}.")
    torch.cuda.set_device(local_rank)
    return torch.device("cuda", local_rank)


def local_device(params: RunParams) -> torch.device:
    """The device for work outside training. The GPUs of a Ray cluster need not be on this machine."""
    try:
        return choose_device(params)
    except InputError:
        if params.runtime.launcher != "ray":
            raise
        return torch.device("cpu")


def fast_at_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def autocast(precision: str, device: torch.device) -> torch.autocast:
    """The context for a value of `train.precision`."""
    if precision == "auto":
        precision = "bf16" if fast_at_bfloat16(device) else "fp32"
    return torch.autocast(device.type, torch.float16 if precision == "fp16" else torch.bfloat16, precision != "fp32")


def linear(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`rows @ weight.T + bias`, with gradients.

    On a CPU, torch gives float32 products to MKL, which leaves AVX-512 unused on AMD processors. It gives
    convolutions to oneDNN, which does not, so large products are phrased as 1 × 1 convolutions.
    """
    count, width = rows.shape
    if not (rows.is_cpu and rows.dtype == torch.float32 and count * weight.numel() > 2**22 and _AVX512):
        return functional.linear(rows, weight, bias)
    images = rows.reshape(16 if count % 16 == 0 else count, -1, 1, width).permute(0, 3, 1, 2)
    return functional.conv2d(images, weight[:, :, None, None], bias).permute(0, 2, 3, 1).reshape(count, -1)


def in_parallel(
    work: Callable[[Part], Outcome], parts: Sequence[Part], device: torch.device | None = None
) -> Iterator[Outcome]:
    """`map(work, parts)`, with a part to each of torch's CPU threads.

    Torch would split every small operation among its threads, and leave numpy's to one. Threads that keep to their own
    parts never wait for each other, which counts most on a busy machine.
    """
    cores = torch.get_num_threads()
    threads = min(cores, len(parts), MOST_THREADS)
    if threads < 2 or (device is not None and device.type != "cpu"):
        yield from map(work, parts)
        return

    def start() -> None:
        torch.get_num_threads()  # torch sets a thread up on first use, which would undo the next line
        torch.set_num_threads(cores // min(cores, MOST_THREADS))

    try:
        with ThreadPoolExecutor(threads, initializer=start) as pool:
            yield from pool.map(work, parts)
    finally:
        torch.set_num_threads(cores)  # for threads that start later
