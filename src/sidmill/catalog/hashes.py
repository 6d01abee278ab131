"""Hashes of keys and of content. Releases store them, so they may never change."""

import hashlib
import zlib
from collections.abc import Iterable

import numpy as np
import polars as pl

from sidmill.tiles import in_parallel, tiles

DIGEST = np.dtype("S16")


def _mixed(numbers: np.ndarray) -> np.ndarray:
    """SplitMix64's output function."""
    numbers = (numbers ^ (numbers >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    numbers = (numbers ^ (numbers >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return numbers ^ (numbers >> np.uint64(31))


def combined(*columns: np.ndarray) -> np.ndarray:
    """A uint64 for each row of these columns of whole numbers."""
    hashes = np.zeros(len(columns[0]), np.uint64)
    for column in columns:
        hashes = _mixed(hashes + column.astype(np.uint64, copy=False))
    return hashes


def text_hashes(texts: pl.Series, seed: int = 0) -> np.ndarray:
    """A uint64 for each text, from its CRC32: quick, but about 115 pairs in a million texts share one."""
    sums = np.fromiter(map(zlib.crc32, texts.cast(pl.Binary).to_list()), np.uint64, len(texts))
    return _mixed(sums + _mixed(np.array([seed % 2**63 + 1], np.uint64)))


def strong_hashes(texts: pl.Series) -> np.ndarray:
    """A uint64 for each text, which in practice no other text has."""
    digests = (hashlib.blake2b(text, digest_size=8).digest() for text in texts.cast(pl.Binary).to_list())
    return np.frombuffer(b"".join(digests), "<u8")


def digests(texts: Iterable[str]) -> np.ndarray:
    """A 128-bit name for each text."""
    return np.fromiter((hashlib.blake2b(text.encode(), digest_size=16).digest() for text in texts), DIGEST)


def shuffled(keys: pl.Series, seed: int = 0) -> np.ndarray:
    """The rows in a random order that depends on their keys alone, and not on where each one stands."""
    table = pl.DataFrame({"hash": text_hashes(keys, seed), "key": keys})
    return table.select(pl.arg_sort_by("hash", "key")).to_series().to_numpy().astype(np.int64)


def vector_hashes(vectors: np.ndarray) -> np.ndarray:
    """A uint64 for each row, the same for equal values in float16 and in float32."""
    factors = _mixed(np.arange(1, vectors.shape[1] + 1, dtype=np.uint64)) | np.uint64(1)

    def hashed(part: slice) -> np.ndarray:
        return np.einsum("nd,d->n", np.ascontiguousarray(vectors[part], np.float32).view(np.uint32), factors)

    return np.concatenate(list(in_parallel(hashed, tiles(*vectors.shape))))


def signatures(hashes: np.ndarray, width: int) -> np.ndarray:
    """A random unit vector for each hash. Any two are nearly orthogonal."""
    words = _mixed(hashes[:, None] + _mixed(np.arange(1, width // 64 + 2, dtype=np.uint64)))
    bits = np.unpackbits(words.astype("<u8").view(np.uint8), axis=1)[:, :width]
    return (bits.astype(np.float32) * 2 - 1) / width**0.5
