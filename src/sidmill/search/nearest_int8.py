"""The CPU's search for large jobs: a product of bytes rules most codes out, and the rest are scored in float64.

Rounding moves a product by at most |vector| × |the key's change| + |the vector's change| × |rounded key|. A code is
ruled out only if it loses with all of that in its favour, so the answer is that of scoring every code.

Importing this takes a second, and some more the first time, when Numba compiles it. As torch operations, the steps
around the product took three times as long as the product.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

import numba
import numpy as np
import torch

from sidmill.hardware import as_tensor, linear

BYTES_FROM = 32  # dimensions; with fewer, bytes rule out too little
MARGIN = 1.01  # on each bound, for the rounding of the bound itself


class Search:
    """One level's float32 keys and float64 biases, ready to be searched."""

    def __init__(self, keys: np.ndarray, bias: np.ndarray, bits: int | None = None) -> None:
        """Keys are rounded to `bits`, by default the most that this CPU can take. With 0, the product is in float32."""
        self.keys, self.bias = _read_only(keys), bias.astype(np.float64)
        width = keys.shape[1]
        self.bits = (key_bits() if width >= BYTES_FROM else 0) if bits is None else bits
        whole, (steps, lengths, changes) = _rounded(self.keys, self.bits or 8, 0)
        self.multiply = _byte_product(whole.view(np.int8), steps) if self.bits else None
        slopes = (width + 8) * 2.0**-24 * lengths + (changes if self.bits else 0)
        raised = self.bias + 2.0**-21 * abs(self.bias)  # by more than adding it in float32 can lose
        self.bounds = np.array([MARGIN * slopes, MARGIN * (lengths + changes), raised], np.float32)

    def best(self, vectors: np.ndarray, tie: tuple[float, float] = (0, 0)) -> np.ndarray:
        """Each vector's first code among those within `tie[0]` × its length + `tie[1]` of its highest score."""
        return _best(*self._products(vectors), self.bounds, self.keys, self.bias, *map(float, tie))

    def keep_nearest(
        self, vectors: np.ndarray, first: int, own: np.ndarray, cosines: np.ndarray, rows: np.ndarray
    ) -> None:
        """Update each unit key's highest `cosines`, in falling order, and their `rows`, which leave out its `own`.

        `vectors` are the rows from `first` on.
        """
        _keep_nearest(*self._products(vectors), self.bounds, self.keys, self.bias, first, own, cosines, rows)

    def _products(self, vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The vectors, their products with the keys in steps, and each one's step, length and change."""
        vectors = _read_only(vectors)
        whole, sizes = _rounded(vectors, 8, 128)
        if self.multiply:
            return vectors, self.multiply(whole), sizes
        sizes[0], sizes[2] = 1, 0
        return vectors, linear(as_tensor(vectors), as_tensor(self.keys)).contiguous().numpy(), sizes


def _read_only(rows: np.ndarray) -> np.ndarray:
    """As a mapped file is, since Numba would compile anew for each type of array."""
    rows = np.ascontiguousarray(rows, np.float32).view()
    rows.flags.writeable = False
    return rows


def _byte_product(keys: np.ndarray, steps: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """From bytes that are raised by 128 to their products with `keys` × `steps`, by a quantized 1 × 1 convolution.

    That is twice as fast as float32 with AVX2, and four times with VNNI. oneDNN's linear layer would repack the keys
    in every call.
    """
    scales, window = torch.from_numpy(steps), ([1, 1], [0, 0], [1, 1], 1)  # stride, padding, dilation and groups
    filters = torch.from_numpy(keys)[:, :, None, None]
    packed = torch.ops.onednn.qconv_prepack(filters, scales, 1.0, 0, *window, [1, keys.shape[1], 512, 1])
    bias = torch.from_numpy((-128 * keys.sum(1) * steps).astype(np.float32))  # quicker than a zero point
    layer: Any = (packed, scales, torch.zeros(len(keys), dtype=torch.int64), bias, *window)
    plain: Any = (1.0, 0, torch.float32, "none", [], "")

    def multiply(rows: np.ndarray) -> np.ndarray:
        image = torch.from_numpy(rows)[None, :, None].permute(0, 3, 1, 2)
        found = torch.ops.onednn.qconv_pointwise(image, 1.0, 0, *layer, *plain)
        return found[0, :, :, 0].T.contiguous().numpy()

    return multiply


@cache
def key_bits() -> int:
    """The widest keys whose byte product is exact here, or 0. Without VNNI, its 16-bit sums overflow at 8 bits."""
    if torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        return 0
    signs = np.tile([[1], [-1]], (128, 128))
    for bits in (8, 7):
        rows, keys = 127 * signs, (2 ** (bits - 1) - 1) * signs
        with suppress(AttributeError, RuntimeError):  # torch may be built without oneDNN
            found = _byte_product(keys.astype(np.int8), np.ones(len(keys), np.float32))((rows + 128).astype(np.uint8))
            if np.array_equal(found, rows @ keys.T):
                return bits
    return 0


def compiled(function: Callable[..., Any]) -> Any:
    options: Any = {"nogil": True, "fastmath": True, "error_model": "numpy"}
    with suppress(RuntimeError):  # no folder is writable, so it is compiled in every process
        return numba.njit(function, cache=True, **options)
    return numba.njit(function, **options)


@compiled
def _rounded(rows: np.ndarray, bits: int, raised: int) -> tuple[np.ndarray, np.ndarray]:
    """Rows in whole steps, plus `raised`; and (3, N): each one's step, its length, and that of what was rounded off."""
    whole, sizes = np.empty(rows.shape, np.uint8), np.empty((3, len(rows)), np.float32)
    as_integers, peak = rows.view(np.int32), np.empty(1, np.int32)
    for n in range(len(rows)):
        most = np.int32(0x0D000000)  # the bits of 4e-31. Floats of one sign are in the order of their bits.
        for i in range(rows.shape[1]):
            most = max(most, np.int32(as_integers[n, i] & 0x7FFFFFFF))
        peak[0] = most
        step = np.float32(peak.view(np.float32)[0] / (2 ** (bits - 1) - 1))
        inverse, length, change = np.float32(1) / step, np.float32(0), np.float32(0)
        for i in range(rows.shape[1]):
            scaled = rows[n, i] * inverse
            nearest = np.rint(scaled)
            length += scaled * scaled
            change += (scaled - nearest) * (scaled - nearest)
            whole[n, i] = np.int32(nearest) + raised
        # The change gets a little more in each dimension, for the rounding of the product itself.
        sizes[0, n], sizes[1, n] = step, step * np.sqrt(length)
        sizes[2, n] = step * (np.sqrt(change) + 1e-4 * np.sqrt(rows.shape[1]))
    return whole, sizes


@compiled
def _raise(products: np.ndarray, sizes: np.ndarray, bounds: np.ndarray, n: int) -> Any:
    """Turn row `n` of the products into the most that each score can be, and return the place of about the highest."""
    step, length, change = sizes[0, n], sizes[1, n], sizes[2, n]
    for code in range(products.shape[1]):
        products[n, code] = (
            step * products[n, code] + length * bounds[0, code] + change * bounds[1, code] + bounds[2, code]
        )
    as_integers, most = products.view(np.int32), np.int32(-(2**31))
    for code in range(products.shape[1]):  # an integer maximum is vectorised. The low bits carry the place.
        bits = as_integers[n, code]
        most = max(most, np.int32((bits ^ ((bits >> 31) & 0x7FFFFFFF)) & -65536 | code))
    return most & 65535


@compiled
def _score(vectors: np.ndarray, n: int, keys: np.ndarray, bias: np.ndarray, code: int) -> float:
    total = 0.0
    for i in range(vectors.shape[1]):
        total += np.float64(vectors[n, i]) * np.float64(keys[code, i])
    return total + bias[code]


@compiled
def _best(
    vectors: np.ndarray,
    upper: np.ndarray,
    sizes: np.ndarray,
    bounds: np.ndarray,
    keys: np.ndarray,
    bias: np.ndarray,
    tie_per_length: float,
    tie_floor: float,
) -> np.ndarray:
    count = len(keys)
    best, codes, scores = np.empty(len(vectors), np.int64), np.empty(count, np.int64), np.empty(count)
    possible = np.zeros(-(-count // 8) * 8, np.uint8)
    eights = possible.view(np.uint64)
    for n in range(len(vectors)):
        first, tie = _raise(upper, sizes, bounds, n), tie_per_length * sizes[1, n] + tie_floor
        reached = highest = _score(vectors, n, keys, bias, first)
        least, found = np.float32(reached - tie), 0
        for code in range(count):
            possible[code] = upper[n, code] >= least
        for eight in range(len(eights)):
            if eights[eight]:
                for code in range(8 * eight, 8 * eight + 8):
                    if possible[code] and upper[n, code] >= highest - tie:
                        codes[found] = code
                        scores[found] = reached if code == first else _score(vectors, n, keys, bias, code)
                        highest, found = max(highest, scores[found]), found + 1
        best[n] = first
        for place in range(found - 1, -1, -1):
            if scores[place] >= highest - tie:
                best[n] = codes[place]
    return best


@compiled
def _keep_nearest(
    vectors: np.ndarray,
    upper: np.ndarray,
    sizes: np.ndarray,
    bounds: np.ndarray,
    keys: np.ndarray,
    bias: np.ndarray,
    first: int,
    own: np.ndarray,
    cosines: np.ndarray,
    rows: np.ndarray,
) -> None:
    least, possible = cosines[:, -1].copy(), np.zeros(-(-len(keys) // 8) * 8, np.uint8)
    eights = possible.view(np.uint64)
    for n in range(len(vectors)):
        _raise(upper, sizes, bounds, n)
        length = max(sizes[1, n], np.float32(1e-30))
        for key in range(len(keys)):
            possible[key] = upper[n, key] > least[key] * length
        for eight in range(len(eights)):
            for key in range(8 * eight, 8 * eight + 8 if eights[eight] else 0):
                if not possible[key] or own[key] == first + n:
                    continue
                cosine, place = np.float32(_score(vectors, n, keys, bias, key) / length), cosines.shape[1] - 1
                if cosine > least[key]:
                    while place and cosines[key, place - 1] < cosine:
                        cosines[key, place], rows[key, place] = cosines[key, place - 1], rows[key, place - 1]
                        place -= 1
                    cosines[key, place], rows[key, place] = cosine, first + n
                    least[key] = cosines[key, -1]
