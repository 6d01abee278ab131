"""Reading a folder of photographs and of sequences in Oxford's or HPatches' layout, and splitting it."""

import logging
import math
import re
import warnings
from collections.abc import Mapping, Sequence
from importlib.resources import files
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from sidmill.engine.files import FileLists
from sidmill.errors import InputError
from sidmill.recipes.dense_descriptors.params import DataParams
from sidmill.recipes.dense_descriptors.warps import (
    CHANGES,
    MIN_SIDE,
    anchors,
    channels,
    fit,
    held_out_pair,
    normalize_range,
)

log = logging.getLogger("sidmill")

MAX_BYTES = 10_000  # of a homography's file
_EXPECTED = "A homography is three rows of three numbers, with decimal points, and nothing else."


def read_homography(path: Path) -> np.ndarray:
    """Spaces, commas or semicolons separate the numbers, and # starts a comment."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path} is over {MAX_BYTES:,} bytes long. {_EXPECTED}")
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as that.") from None
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    rows = []
    for number, line in enumerate(text.splitlines(), 1):
        if words := re.findall(r'[^\s,;"]+', line.partition("#")[0]):
            rows.append([_number(word, f"{path}, line {number}") for word in words])
            if len(words) != 3:
                raise InputError(f"{path}, line {number} has {len(words)} numbers. {_EXPECTED}")
    if len(rows) != 3:
        raise InputError(f"{path} has {len(rows)} rows. {_EXPECTED}")
    if np.linalg.matrix_rank(rows) < 3:
        raise InputError(f"{path}: the matrix has no inverse, so it is no homography. Check its numbers.")
    return np.array(rows) / np.abs(rows).max()


def _number(word: str, where: str) -> float:
    try:
        value = float(word)
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise InputError(f"{where}: {word[:40]!r} is not a finite number. {_EXPECTED}")
    return value


SUFFIXES = (".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".pnm", ".ppm", ".tif", ".tiff", ".webp")
MAX_IMAGES = 2000
_HOMOGRAPHY = re.compile(r"(?:H1to(\d+)p?|H_1_(\d+))(?:\.txt|\.csv)?", re.IGNORECASE)
_NUMBERED = re.compile(r"(?:img)?(\d+)", re.IGNORECASE)


class Scene(NamedTuple):
    """A sequence: uint8 images by their number, and for each but image 1 the homography from image 1."""

    images: dict[int, Tensor]
    homographies: dict[int, Tensor]


class Folder(NamedTuple):
    photographs: dict[str, Tensor]
    sequences: dict[str, Scene]


def visible_files(path: Path) -> tuple[list[Path], list[Path]]:
    """The files under `path`, which may also be one, and the images among them. Hidden files are passed over."""
    if not path.exists():
        raise InputError(f"{path}: no such file or folder.")
    found = sorted(path.rglob("*")) if path.is_dir() else [path]
    visible = [file for file in found if not any(part.startswith(".") for part in file.relative_to(path).parts)]
    _warn_left_out([link for link in found if link.is_symlink() and link.is_dir()], "a link to a folder")
    files = [file for file in visible if file.is_file()]
    images = [file for file in files if file.suffix.lower() in SUFFIXES]
    if not images:
        raise InputError(f"{path} has no images. Give a folder with files that end in {', '.join(SUFFIXES)}.")
    if len(images) > MAX_IMAGES:
        raise InputError(f"{path} has {len(images):,} images, and the limit is {MAX_IMAGES:,}. Give a sample of them.")
    return files, images


def read_folder(path: Path, max_side: int, colour: bool) -> Folder:
    (files, images), root = visible_files(path), path if path.is_dir() else path.parent
    matrices = [file for file in files if _HOMOGRAPHY.fullmatch(file.name)]
    folders = dict.fromkeys(file.parent for file in matrices)
    numbered = [file for file in images if file.parent in folders and _NUMBERED.fullmatch(file.stem)]
    sequences = {}
    for folder in folders:
        name = root.resolve().name if folder == root else folder.relative_to(root).as_posix()
        sequences[name] = _sequence(_by_number(numbered, folder), _by_number(matrices, folder), max_side, colour)

    tested = {_pixel_hash(image) for scene in sequences.values() for image in scene.images.values()}
    photographs, blank, copies = {}, [], []
    for file in sorted(set(images) - set(numbered)):
        image, _ = read_image(file, max_side, colour)
        if min(image.shape[1:]) < MIN_SIDE or (image == image[:, :1, :1]).all():
            blank.append(file)
        elif _pixel_hash(image) in tested:
            copies.append(file)
        else:
            photographs[file.relative_to(root).as_posix()] = image
    if not photographs and not sequences:
        raise InputError(f"{path}: every image is blank or under {MIN_SIDE} pixels on a side. Give photographs.")
    _warn_left_out(blank, f"blank, or under {MIN_SIDE} pixels on a side")
    _warn_left_out(copies, "a copy of a test image")
    _warn_left_out(sorted(set(files) - {*images, *matrices}), "neither a known kind of image nor a homography")
    return Folder(photographs, sequences)


def _pixel_hash(image: Tensor) -> int:
    return hash(image.numpy().tobytes())


def _warn_left_out(files: Sequence[Path], why: str) -> None:
    if files:
        more = f" and {len(files) - 1:,} more" if len(files) > 1 else ""
        log.warning(f"Left out {files[0]}{more}: {why}.")


def _by_number(files: Sequence[Path], folder: Path) -> dict[int, Path]:
    """The files in `folder`, by the last number in their names."""
    found: dict[int, Path] = {}
    for file in (file for file in files if file.parent == folder):
        number = int(re.findall(r"\d+", file.stem)[-1])
        if found.setdefault(number, file) != file:
            raise InputError(f"{folder}: {found[number].name} and {file.name} are both number {number}. Keep one.")
    return found


def _sequence(files: dict[int, Path], matrices: dict[int, Path], max_side: int, colour: bool) -> Scene:
    images, shrinking = {}, {}
    for number in sorted({1, *matrices}):
        if number not in files:
            matrix = matrices.get(number, min(matrices.values()))
            raise InputError(f"{matrix} needs image {number} beside it, such as img{number}.png or {number}.ppm.")
        images[number], shrinking[number] = read_image(files[number], max_side, colour)
        if min(images[number].shape[1:]) < MIN_SIDE:
            raise InputError(f"{files[number]} is under {MIN_SIDE} pixels on a side, too small to test on. Remove it.")
    shrunk = [files[number] for number, change in shrinking.items() if not change.equal(torch.eye(3))]
    if shrunk:
        notice = f"{shrunk[0].parent}: images are shrunk to data.max_side, and errors are in the pixels that remain."
        log.warning(notice)
    _warn_left_out([files[number] for number in files if number not in images], "in a sequence, with no homography")
    back = shrinking[1].double().inverse()
    others = sorted(set(matrices) - {1})
    if not others:
        raise InputError(f"{matrices[1]} leads from image 1 to itself. Add a homography to another, such as H_1_2.")
    return Scene(images, {n: shrinking[n].double() @ torch.tensor(read_homography(matrices[n])) @ back for n in others})


def read_image(path: Path, max_side: int, colour: bool) -> tuple[Tensor, Tensor]:
    """The image as a viewer shows it, in uint8 and at most `max_side` long; and the homography that shrank it."""
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path) as opened:
            picture = ImageOps.exif_transpose(opened)
            if picture.mode.startswith(("I", "F")):  # those are grey, in 16 or 32 bits
                picture = picture.convert("F")
            else:
                picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
            image = torch.from_numpy(np.atleast_3d(np.array(picture, np.float32))[..., :3]).permute(2, 0, 1)
    except Image.DecompressionBombError:
        raise InputError(f"{path} has more pixels than Pillow will open. Save a smaller copy.") from None
    except Exception as error:  # each of Pillow's decoders fails in its own way
        raise InputError(f"{path} is damaged, or not an image: {error}. Replace or remove it.") from None
    if not image.isfinite().all():
        raise InputError(f"{path} has pixels that are not finite numbers. Fill them in, or remove it.")
    image, shrinking = fit(normalize_range(channels(image, colour)), max_side)
    return (image * 255).round().byte(), shrinking


# In scikit-image's wheel, and by its documentation CC0, in the public domain, or without known restrictions.
TRAINING = (
    "astronaut.png",
    "brick.png",
    "grass.png",
    "gravel.png",
    "hubble_deep_field.jpg",
    "ihc.png",
    "rocket.jpg",
    "text.png",
)
VALIDATION = ("camera.png", "coffee.png")
TEST = ("chelsea.png", "coins.png")

MIN_TO_SPLIT = 5  # with fewer photographs, none is held out
HELD_OUT_SIDE = 640


def split(data: DataParams, seed: int) -> dict[str, Tensor]:
    rng = np.random.default_rng(seed)
    training, validation, test = _as_listed(data.files, data, rng) if data.files else _chosen(data, rng)
    return {
        **{f"training/{index}": image for index, image in enumerate(training)},
        "anchors": torch.stack([anchors(image, rng) for image in training]),
        **_flatten_scenes("validation", validation),
        **_flatten_scenes("test", test),
    }


Parts = tuple[list[Tensor], dict[str, Scene], dict[str, Scene]]  # photographs to train on; validation and test


def _as_listed(lists: FileLists, data: DataParams, rng: np.random.Generator) -> Parts:
    training: list[Tensor] = []
    held_out: dict[str, dict[str, Scene]] = {"validation": {}, "test": {}}
    for part, path in [(part, path) for part, paths in lists.parts().items() for path in paths]:
        folder = read_folder(path, data.max_side, data.colour)
        if part == "train":
            training += [*folder.photographs.values()]
            training += [image for scene in folder.sequences.values() for image in scene.images.values()]
        else:
            warped = {name: _warped(image, data.warps, rng) for name, image in folder.photographs.items()}
            for name, scene in (folder.sequences | warped).items():
                held_out[part][f"{path}: {name}" if name in held_out[part] else name] = scene
    counts = len(training), *map(len, held_out.values())
    log.info("Training on {:,} images, validating on {:,} scene(s) and testing on {:,}, as listed.".format(*counts))
    return training, held_out["validation"], held_out["test"]


def _chosen(data: DataParams, rng: np.random.Generator) -> Parts:
    folder = read_folder(Path(data.path).expanduser(), data.max_side, data.colour) if data.path else Folder({}, {})

    def bundled(names: Sequence[str]) -> dict[str, Tensor]:
        root = Path(str(files("skimage") / "data"))
        return {name: read_image(root / name, data.max_side, data.colour)[0] for name in names}

    training = dict(folder.photographs) or bundled(TRAINING)
    held_out_count = min(3, max(1, len(training) // 10)) if len(folder.photographs) >= MIN_TO_SPLIT else 0

    def held_out(otherwise: Sequence[str]) -> dict[str, Scene]:
        chosen = {str(name): training.pop(name) for name in rng.choice(list(training), held_out_count, replace=False)}
        return {name: _warped(image, data.warps, rng) for name, image in (chosen or bundled(otherwise)).items()}

    validation = held_out(VALIDATION)
    test = folder.sequences or held_out(TEST)

    pairs = sum(len(scene.homographies) for scene in test.values())
    whose = {True: "your", False: "scikit-image's"}
    warps = f"warps of {whose[bool(held_out_count)]} held-out photographs"
    log.info(
        f"Training on {len(training):,} of {whose[bool(folder.photographs)]} photographs, validating on {warps}, "
        f"and testing on {'your sequences' if folder.sequences else warps} (pairs: {pairs:,})."
    )
    return list(training.values()), validation, test


def _warped(photograph: Tensor, count: int, rng: np.random.Generator) -> Scene:
    scene = Scene({1: fit(photograph.float(), HELD_OUT_SIDE)[0].round().byte()}, {})
    for number, change in enumerate(islice(cycle(CHANGES.values()), count), 2):
        scene.images[number], scene.homographies[number] = held_out_pair(scene.images[1], change, rng)
    return scene


def _flatten_scenes(part: str, scenes: Mapping[str, Scene]) -> dict[str, Tensor]:
    return {
        f"{part}/{field}/{number}/{name}": tensor
        for name, scene in scenes.items()
        for field, tensors in scene._asdict().items()
        for number, tensor in tensors.items()
    }


def scenes(prepared: Mapping[str, Tensor], part: str) -> dict[str, Scene]:
    """The "validation" or "test" sequences in what `split` gave, by name."""
    found: dict[str, Scene] = {}
    for key in prepared:
        if key.startswith(f"{part}/"):
            _, field, number, name = key.split("/", 3)
            getattr(found.setdefault(name, Scene({}, {})), field)[int(number)] = prepared[key]
    return dict(sorted(found.items()))
