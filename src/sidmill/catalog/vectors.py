"""Matrix files and vector columns as checked N × d arrays, never all in memory when they are large."""

import pickle
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from sidmill.catalog import limits
from sidmill.catalog.columns import VECTOR, listed, plain, quoted
from sidmill.catalog.tables import Table, first, readable
from sidmill.errors import InputError, SidmillError

MATRICES = (".npy", ".pt", ".pth", ".safetensors")
BLOCK_VALUES = 2**20
IN_MEMORY_BYTES = 256 * 2**20


def allocate(rows: int, width: int, dtype: Any, folder: Path | None = None) -> np.ndarray:
    """An array to fill. A large one is mapped to a nameless file, which even a kill cannot leave behind."""
    size = rows * width * np.dtype(dtype).itemsize
    if size <= IN_MEMORY_BYTES:
        return np.empty((rows, width), dtype)
    folder = folder or Path(tempfile.gettempdir())
    if size > shutil.disk_usage(folder).free:  # a full disk under a mapped file kills the process with no message
        raise SidmillError(f"{folder}: the vectors need {size / 2**30:.1f} GiB of free disk here.")
    with tempfile.TemporaryFile(dir=folder) as file:
        return np.memmap(file, dtype, "w+", shape=(rows, width))


def _blocks(rows: int, width: int) -> Iterator[slice]:
    step = max(1, BLOCK_VALUES // width)
    return (slice(start, start + step) for start in range(0, rows, step))


def read_matrix(path: Path) -> np.ndarray:
    with readable(path):
        if not path.stat().st_size:
            raise InputError(f"{path}: the file is empty.")
        matrix = _load_numpy(path) if path.suffix.lower() == ".npy" else _load_tensor(path)
    return checked(matrix, str(path))


def _load_numpy(path: Path) -> np.ndarray:
    try:
        return np.lib.format.open_memmap(path, mode="r")
    except (ValueError, OverflowError, SyntaxError) as error:
        raise InputError(f"{path}: not a whole .npy matrix of numbers ({str(error).splitlines()[0]}).") from None


def _load_tensor(path: Path) -> Any:
    import torch
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    content: Any
    try:
        if path.suffix.lower() == ".safetensors":
            content = load_file(path)
        else:
            if zipped := zipfile.is_zipfile(path):
                with zipfile.ZipFile(path) as archive:
                    members = archive.infolist()
                limits.check_unpacked(path, path.stat().st_size, sum(member.file_size for member in members))
                zipped = all(member.compress_type == zipfile.ZIP_STORED for member in members)
            content = torch.load(path, map_location="cpu", weights_only=True, mmap=zipped)
    except pickle.UnpicklingError:
        raise InputError(
            f"{path}: holds something other than tensors, which could run code, so it is not loaded. "
            "Save just the matrix, with torch.save(tensor, path)."
        ) from None
    except (SafetensorError, RuntimeError, EOFError, LookupError, ValueError, zipfile.BadZipFile):
        raise InputError(f"{path}: not a whole {path.suffix} file. Save or copy it again.") from None
    if isinstance(content, dict):
        found = {str(name): value for name, value in content.items() if getattr(value, "ndim", 0) == 2}
        names = [name for name in found if plain(name) in VECTOR] or list(found)
        if len(names) != 1:
            held = listed([str(name) for name in content])
            raise InputError(f'{path}: needs one matrix, or one named "embeddings", but holds {held}.')
        content = found[names[0]]
    if not isinstance(content, torch.Tensor):
        raise InputError(f"{path}: holds a {type(content).__name__}, not an N × d tensor.")
    if content.layout == torch.strided and content.numel() > content.untyped_storage().nbytes():
        raise InputError(f"{path}: the tensor is an expanded view, with more values than the file holds.")
    return content


def checked(matrix: Any, source: str) -> np.ndarray:
    """An array or tensor as finite float16 or float32 rows. One that already is that is not copied."""
    tensor = hasattr(matrix, "detach")
    if not tensor:
        try:
            matrix = np.asanyarray(matrix)
        except ValueError:
            raise InputError(f"{source}: the rows differ in length. Vectors must form an N × d matrix.") from None
    if matrix.ndim != 2 or 0 in matrix.shape:
        raise InputError(f"{source}: the shape is {tuple(matrix.shape)}, but vectors must be N × d, one row an item.")
    limits.check_count(source, matrix.shape[0], limits.MAX_ITEMS, "items")
    limits.check_count(source, matrix.shape[1], limits.MAX_DIMENSIONS, "dimensions")
    if tensor:
        matrix = _from_tensor(matrix)
    if matrix.dtype.kind not in "fiub":
        raise InputError(f"{source}: the values are {matrix.dtype}, but vectors must be real numbers.")
    if matrix.dtype not in (np.float16, np.float32) or not matrix.flags.c_contiguous:
        matrix = _copied(matrix, lambda block: block)
    for block in _blocks(*matrix.shape):
        if (row := _first_not_finite(matrix[block])) is not None:
            raise InputError(
                f"{source}, row {block.start + row} (counting from 0): the vector holds NaN, infinity or a number "
                f"too large to square, over {limits.MAX_VALUE:g}. Fix or remove the item, or scale the vectors down."
            )
    return matrix


def _from_tensor(tensor: Any) -> np.ndarray:
    tensor = tensor.detach().cpu().to_dense()
    try:
        return tensor.numpy()
    except TypeError:  # numpy has no bfloat16 or float8
        return _copied(tensor, lambda block: block.float().numpy())


def _copied(matrix: Any, convert: Callable[[Any], np.ndarray]) -> np.ndarray:
    rows, width = matrix.shape
    copy = allocate(rows, width, np.float32)
    with np.errstate(over="ignore"):
        for block in _blocks(rows, width):
            copy[block] = convert(matrix[block])
    return copy


def _first_not_finite(block: np.ndarray) -> int | None:
    # NaN and infinity have every exponent bit set. numpy's own test takes float16 values one at a time.
    finite = (block.view(np.uint16) & 0x7C00) != 0x7C00 if block.dtype == np.float16 else abs(block) <= limits.MAX_VALUE
    return None if finite.all() else int(finite.all(axis=1).argmin())


def holds_vectors(table: Table, name: str) -> bool:
    """Whether a column is lists of floats, or starts with text that spells one."""
    dtype = table.schema[name]
    if dtype == pl.String:
        spelled = r"^[\[{(]?\s*(-?\d+(\.\d+)?([eE][-+]?\d+)?[\s,]+){3}-?\d+\.\d"
        return bool(next(table.blocks(name, 1)).str.contains(spelled).any())
    return isinstance(dtype, pl.List | pl.Array) and dtype.inner.is_float()


def read_column(table: Table, name: str) -> np.ndarray:
    """A column of lists, or of text such as `[0.1, 0.2]`, read a block at a time."""
    dtype = table.schema[name]
    if dtype != pl.String and not (isinstance(dtype, pl.List | pl.Array) and dtype.inner.is_numeric()):
        raise InputError(f"{table.path}: column {quoted(name)} holds {dtype}, but a vector is a list of numbers.")
    width = _as_lists(next(table.blocks(name, 1))).list.len()[0]
    if not width:
        raise table.error(0, f"the vector in column {quoted(name)} is empty.")
    limits.check_count(table.path, width, limits.MAX_DIMENSIONS, "dimensions")
    table.check_unpacked(4 * table.height * width)
    vectors, start = allocate(table.height, width, np.float32), 0
    for lists in map(_as_lists, table.blocks(name, max(1, BLOCK_VALUES // width))):
        lengths = lists.list.len().fill_null(0)
        if (row := first(lengths != width)) is not None:
            raise table.error(start + row, f"the vector has {lengths[row]} numbers, but the first has {width}.")
        block = lists.explode(empty_as_null=False).to_numpy().reshape(-1, width)
        if (row := _first_not_finite(block)) is not None:
            fault = f"holds NaN, infinity or something that is not a number of at most {limits.MAX_VALUE:g}."
            raise table.error(start + row, f"the vector in column {quoted(name)} {fault}")
        vectors[start : start + len(block)] = block
        start += len(block)
    return vectors


def _as_lists(cells: pl.Series) -> pl.Series:
    if cells.dtype == pl.String:
        cells = cells.str.extract_all(r"[^\s,\[\]{}()]+")
    return cells.cast(pl.List(pl.Float32), strict=False)
