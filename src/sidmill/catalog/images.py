"""An item's image: its bytes, their hash, and the picture that they decode to."""

import hashlib
import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from sidmill.addresses import redacted
from sidmill.catalog.hashes import DIGEST
from sidmill.catalog.image_roots import ImageFile
from sidmill.errors import InputError, SidmillError
from sidmill.tables.downloads import Missing, http_blocks, retried

SUFFIX = r"(?i)\.(jpe?g|png|webp|gif|bmp|tiff?|avif|ppm)(\?.*)?$"
MAX_BYTES = 256 * 2**20
MAX_PIXELS = 70_000_000
MAX_ASPECT = 1_000  # a model's processor enlarges the short side, and the long one with it
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM", "JPEG2000")  # for EPS, Pillow runs Ghostscript
DECODING_VERSION = 2  # in the cache's key, so that no vector is reused of an image that was decoded otherwise

Image = ImageFile | bytes


def content(image: Image) -> bytes:
    if isinstance(image, bytes):
        return image

    def read() -> bytes:
        data = io.BytesIO()
        for block in _blocks(image):
            if data.tell() + len(block) > MAX_BYTES:
                raise InputError(f"image {image.name} is over the limit of {MAX_BYTES // 2**20} MiB.")
            data.write(block)
        return data.getvalue()

    try:
        return retried(read, image.name, str(image.address))
    except Missing:
        raise InputError(f"there is no image {image.name}. Fix the path, or leave the cell empty.") from None


def _blocks(image: ImageFile) -> Iterator[bytes]:
    address = image.address
    if isinstance(address, str) and address.lower().startswith(("http://", "https://")):
        yield from http_blocks(
            address, lambda to: image.roots.check_address(to, f"{image.name}, redirected to {redacted(to)}")
        )
        return
    import fsspec

    if isinstance(address, Path) and not address.is_file():  # a pipe or a device might never end
        raise FileNotFoundError(address)
    with address.open("rb") if isinstance(address, Path) else fsspec.open(address, expand=False) as file:
        while block := file.read(2**22):
            yield block


def digest(image: Image) -> bytes:
    """The hash of the file's bytes. What is no image, or too large a one, is refused now, before any is embedded."""
    data = content(image)
    with warnings.catch_warnings(action="ignore"), _header(image, data):  # Pillow warns of its own, higher limit
        return _hashed(data)


def _hashed(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=DIGEST.itemsize).digest()


@contextmanager
def _header(image: Image, data: bytes) -> Iterator[Any]:
    """The picture, not yet decoded. A failure to decode it in the block becomes one line."""
    from PIL import Image as Picture

    name = "An image in the catalog" if isinstance(image, bytes) else image.name
    too_large = f"over the limit of {MAX_PIXELS:,} pixels"
    Picture.init()
    try:
        picture = Picture.open(io.BytesIO(data), formats=[each for each in FORMATS if each in Picture.OPEN])
        if picture.width * picture.height > MAX_PIXELS:
            raise ValueError(f"{picture.width:,} × {picture.height:,} is {too_large}")
        if max(picture.size) > MAX_ASPECT * min(picture.size):
            raise ValueError(f"one side is over {MAX_ASPECT:,} times the other")
        yield picture
    except (OSError, ValueError, SyntaxError, Picture.DecompressionBombError) as error:
        causes = {Picture.UnidentifiedImageError: "not an image", Picture.DecompressionBombError: too_large}
        cause = causes.get(type(error), error)
        raise InputError(f"{name}: cannot be read ({cause}). Replace it, or leave its cell empty.") from None


def decoded(image: Image, known: bytes) -> Any:
    """Upright, in RGB, and on white where it is transparent. `known` is its digest, by which its vector is cached."""
    from PIL import Image as Picture
    from PIL import ImageOps

    data = content(image)
    if isinstance(image, ImageFile) and _hashed(data) != known:  # such as a server's placeholder during an outage
        raise SidmillError(f"image {image.name} changed while the catalog was read. Run the same command again.")
    with _header(image, data) as header:
        picture = ImageOps.exif_transpose(header)
        if picture.mode[0] in "IF":  # a plain conversion would clip it to white or black
            picture = Picture.fromarray(_eight_bits(np.asarray(picture, np.float32)))
        white = Picture.new("RGBA", picture.size, "white")
        return Picture.alpha_composite(white, picture.convert("RGBA")).convert("RGB")


def _eight_bits(values: np.ndarray) -> np.ndarray:
    """Grey values of 0 to 1, of 8 bits or of 16 keep their brightness. Any other range is stretched to fill 8 bits."""
    finite = values[np.isfinite(values)]
    low, high = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)
    for top, factor in [(1, 255), (255, 1), (65_535, 1 / 256)]:
        if low >= 0 and high <= top and (high > top / 16 or low == high):
            scaled = values * factor
            break
    else:
        scaled = (values - low) * (255 / (high - low or 1))
    return np.nan_to_num(scaled).clip(0, 255).astype(np.uint8)
