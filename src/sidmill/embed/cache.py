"""Vectors already computed, as a folder of shards that are each written whole and never changed."""

import hashlib
import logging
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from sidmill.catalog.hashes import DIGEST
from sidmill.storage import atomic, check_format

log = logging.getLogger("sidmill")

FORMAT_VERSION = 1


def write_shard(folder: Path, names: np.ndarray, vectors: np.ndarray) -> None:
    tensors = {"digests": names.view(np.uint8).reshape(-1, DIGEST.itemsize), "vectors": vectors}
    with atomic(folder / f"{hashlib.sha256(names.tobytes()).hexdigest()[:24]}.safetensors") as draft:
        draft.write_bytes(save(tensors, metadata={"format_version": str(FORMAT_VERSION)}))


def find(folder: Path, wanted: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """For each shard that holds any of the sorted digests `wanted`: their indexes in it, and their vectors."""
    for path in sorted(folder.glob("*.safetensors")):
        try:
            with safe_open(path, "numpy") as shard:
                version = (shard.metadata() or {}).get("format_version", "")
                check_format(int(version) if version.isdigit() else None, FORMAT_VERSION, path)
                names = shard.get_tensor("digests").view(DIGEST)[:, 0]
                indexes = np.searchsorted(wanted, names).clip(max=len(wanted) - 1)
                if (hit := wanted[indexes] == names).any():
                    yield indexes[hit], shard.get_tensor("vectors")[hit]
        except SafetensorError:
            log.warning(f"{path}: this part of the embedding cache is damaged. Its texts will be embedded again.")
            path.unlink(missing_ok=True)
