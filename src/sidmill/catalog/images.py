"""Image files to vectors, by a Hugging Face vision model. They are cached by the bytes of each file."""

import hashlib
import io
from collections.abc import Callable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from sidmill.catalog.cache import DIGEST
from sidmill.catalog.embed import cached, resolve
from sidmill.catalog.source import is_remote
from sidmill.errors import InputError
from sidmill.params.data import EncoderParams
from sidmill.storage import fingerprint

SUFFIX = r"(?i)\.(jpe?g|png|webp|gif|bmp|tiff?|avif|ppm)(\?.*)?$"
SHARD_IMAGES = 512  # the most that a kill can lose
GPU_BATCH = 32
MAX_BYTES = 256 * 2**20

Image = str | bytes  # the address of a file, or its content


def content(image: Image) -> bytes:
    if isinstance(image, bytes):
        return image
    import fsspec

    try:
        with fsspec.open(image, expand=False) if is_remote(image) else Path(image).open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except FileNotFoundError:
        raise InputError(f"there is no image {image}. Fix the path, or leave the cell empty.") from None
    except Exception as error:  # each file system has errors of its own
        raise InputError(f"image {image} cannot be read ({(str(error) or repr(error)).splitlines()[0]}).") from None
    if len(data) > MAX_BYTES:
        raise InputError(f"image {image} is over the limit of {MAX_BYTES // 2**20} MiB.")
    return data


def digest(image: Image) -> bytes:
    return hashlib.blake2b(content(image), digest_size=DIGEST.itemsize).digest()


def image_revision(params: EncoderParams) -> str:
    return resolve(params.image_name, params.image_revision, "encoder.image_")[1]


def embed_images(
    images: Sequence[Image], digests: np.ndarray, params: EncoderParams, cache: Path | None, device: str
) -> np.ndarray:
    """One unit-length float32 vector per image."""
    source, revision = resolve(params.image_name, params.image_revision, "encoder.image_")

    def encode(rows: np.ndarray, advance: Callable[[int], object]) -> np.ndarray:
        import torch

        from sidmill.quantize.tiles import in_parallel

        forward = _load(params.image_name, source, None if Path(source).is_dir() else revision, device)
        # Every batch has one shape, so that an image's vector does not depend on the others.
        size = 1 if device == "cpu" else GPU_BATCH
        batches = [[images[row] for row in rows[start : start + size]] for start in range(0, len(rows), size)]
        parts = []
        for part in in_parallel(lambda batch: forward(batch, size), batches, torch.device(device)):
            parts.append(part)
            advance(len(part))
        return torch.nn.functional.normalize(torch.cat(parts)).cpu().numpy()

    folder = cache and cache / fingerprint(["image", revision])
    return cached(digests, np.arange(len(digests)), encode, folder, SHARD_IMAGES, "image", params.image_name)


def _opened(image: Image) -> Any:
    """Upright, in RGB, and on white where it is transparent."""
    from PIL import Image as Picture
    from PIL import ImageOps

    try:
        picture = ImageOps.exif_transpose(Picture.open(io.BytesIO(content(image))))
        if picture.mode.startswith("I;16"):  # a plain conversion would clip it to white
            picture = Picture.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
        return Picture.alpha_composite(Picture.new("RGBA", picture.size, "white"), picture.convert("RGBA")).convert(
            "RGB"
        )
    except (OSError, ValueError, SyntaxError, Picture.DecompressionBombError) as error:
        name = image if isinstance(image, str) else "An image in the catalog"
        cause = "not an image" if isinstance(error, Picture.UnidentifiedImageError) else error
        raise InputError(f"{name}: cannot be read ({cause}). Replace it, or leave its cell empty.") from None


@lru_cache(maxsize=1)
def _load(name: str, source: str, revision: str | None, device: str) -> Callable[[list[Image], int], Any]:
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
    run = getattr(model.to(device).eval(), "get_image_features", model)  # CLIP and its kin have a text tower too
    pooled = not any("pooler" in key for key in loaded["missing_keys"])  # one that was not saved is random

    @torch.inference_mode()
    def forward(batch: list[Image], size: int) -> torch.Tensor:
        pictures = list(map(_opened, batch))
        output = run(**processor(images=pictures + pictures[:1] * (size - len(batch)), return_tensors="pt").to(device))
        vectors = output if isinstance(output, torch.Tensor) else output.get("pooler_output") if pooled else None
        return (output.last_hidden_state[:, 0] if vectors is None else vectors)[: len(batch)].flatten(1)

    return forward
