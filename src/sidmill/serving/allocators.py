"""Having the allocators give back what a load has freed. Left alone, each worker keeps as much as a whole model."""

import ctypes
import gc
import os
import platform

M_ARENA_MAX = -8  # from malloc.h


def prepare_for_workers() -> None:
    """Call it before Polars is imported."""
    # Polars gives memory back in a thread, which a fork lacks.
    os.environ.setdefault("_RJEM_MALLOC_CONF", "dirty_decay_ms:0,muzzy_decay_ms:0")
    _glibc("mallopt", M_ARENA_MAX, 1)  # or each thread has a heap of its own, which `trim` cannot shrink


def trim() -> None:
    gc.collect()
    _glibc("malloc_trim", 0)


def _glibc(function: str, *arguments: int) -> None:
    if platform.libc_ver()[0] == "glibc":
        getattr(ctypes.CDLL(None), function)(*arguments)
