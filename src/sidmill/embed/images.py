"""Image files to vectors, by a Hugging Face vision model. They are cached by the bytes of each file."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from sidmill.catalog.images import DECODING_VERSION, Image, decoded
from sidmill.embed.texts import cached, resolve
from sidmill.errors import InputError
from sidmill.params.data import EncoderParams
from sidmill.storage import fingerprint

SHARD_IMAGES = 512  # the most that a kill can lose
GPU_BATCH = 32


def image_revision(params: EncoderParams) -> str:
    return resolve(params.image_name, params.image_revision, "encoder.image_")[1]


def embed_images(
    images: Sequence[Image], digests: np.ndarray, params: EncoderParams, cache: Path | None, device: str
) -> np.ndarray:
    """One unit-length float32 vector per image."""
    source, revision = resolve(params.image_name, params.image_revision, "encoder.image_")

    def encode(rows: np.ndarray, advance: Callable[[int], object]) -> np.ndarray:
        import torch

        from sidmill.tiles import in_parallel

        forward = _load(params.image_name, source, None if Path(source).is_dir() else revision, device)
        # Every batch has one shape, so that an image's vector does not depend on the others.
        size = 1 if device == "cpu" else GPU_BATCH
        batches = [rows[start : start + size] for start in range(0, len(rows), size)]

        def run(batch: np.ndarray) -> torch.Tensor:
            return forward([decoded(images[row], digests[row : row + 1].tobytes()) for row in batch], size)

        parts = []
        for part in in_parallel(run, batches, torch.device(device)):
            parts.append(part)
            advance(len(part))
        return torch.nn.functional.normalize(torch.cat(parts)).cpu().numpy()

    folder = cache and cache / fingerprint(["image", revision, DECODING_VERSION])
    return cached(digests, np.arange(len(digests)), encode, folder, SHARD_IMAGES, "image", params.image_name)


@lru_cache(maxsize=1)
def _load(name: str, source: str, revision: str | None, device: str) -> Callable[[list[Any], int], Any]:
    import torch
    from safetensors import SafetensorError
    from transformers import AutoModel
    from transformers.models.auto.image_processing_auto import AutoImageProcessor
    from transformers.utils import logging as transformers_logging

    transformers_logging.disable_progress_bar()
    options = {"revision": revision, "trust_remote_code": False}
    level = transformers_logging.get_verbosity()
    transformers_logging.set_verbosity_error()  # it reports a classifier's head as unused
    try:
        # Pillow resizes alike everywhere, and torchvision, where it is installed, does not resize like Pillow.
        processor = AutoImageProcessor.from_pretrained(source, backend="pil", **options)
        model, loaded = AutoModel.from_pretrained(source, dtype=torch.float32, output_loading_info=True, **options)
    except (OSError, ValueError, ImportError, LookupError, TypeError, SafetensorError) as error:
        cause = "it needs its own code run, which sidmill never does" if "trust_remote_code" in str(error) else error
        raise InputError(f'encoder.image_name: cannot load "{name}": {str(cause).strip().splitlines()[0]}') from None
    finally:
        transformers_logging.set_verbosity(level)
    run = getattr(model.to(device).eval(), "get_image_features", model)  # models such as CLIP have a text tower too
    pooled = not any("pooler" in key for key in loaded["missing_keys"])  # one that was not saved is random

    @torch.inference_mode()
    def forward(batch: list[Any], size: int) -> torch.Tensor:
        output = run(**processor(images=batch + batch[:1] * (size - len(batch)), return_tensors="pt").to(device))
        vectors = output if isinstance(output, torch.Tensor) else output.get("pooler_output") if pooled else None
        return (output.last_hidden_state[:, 0] if vectors is None else vectors)[: len(batch)].flatten(1)

    return forward
