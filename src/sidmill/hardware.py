"""Which device to use, and what it computes fastest."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from sidmill.errors import InputError
from sidmill.params.run import RunParams

_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"


def choose_device(params: RunParams, local_rank: int | None = None) -> torch.device:
    """On CUDA, each of a machine's workers has its own. Under torchrun, that holds before and after training too."""
    if local_rank is None:
        local_rank = int(os.environ["LOCAL_RANK"]) if "TORCHELASTIC_RUN_ID" in os.environ else 0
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


@contextmanager
def repeatable(device: torch.device) -> Iterator[None]:
    """On CUDA, use torch's deterministic kernels. It warns of an operation that has none, which still runs."""
    if device.type != "cuda" or torch.are_deterministic_algorithms_enabled():
        yield
        return
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def fast_at_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def autocast(precision: str, device: torch.device) -> torch.autocast:
    """The context for a value of `train.precision`."""
    if precision == "auto":
        precision = "bf16" if fast_at_bfloat16(device) else "fp32"
    return torch.autocast(device.type, torch.float16 if precision == "fp16" else torch.bfloat16, precision != "fp32")


def as_tensor(vectors: np.ndarray, device: torch.device | None = None) -> Tensor:
    """A float32 copy of `vectors`, which may be a read-only map."""
    return torch.from_numpy(np.array(vectors)).to(device, torch.float32)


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
