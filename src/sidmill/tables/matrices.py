"""Matrix files and arrays as tables, and as checked N × d arrays that are never all in memory when they are large."""

import json
import pickle
import re
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from sidmill.errors import InputError, SidmillError, listed, quoted
from sidmill.tables import limits
from sidmill.tables.files import Address, suffix
from sidmill.tables.names import plain
from sidmill.tables.records import ENTRY_KEY
from sidmill.tables.table import Layout, Table

VECTOR = ("embedding", "embeddings", "vector", "emb", "itememb", "itemembedding")  # the usual names of a matrix
BARE = "vectors"  # the column of a matrix that has no name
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


def read_arrays(file: Path, path: Address, layout: Layout) -> Table:
    if not file.stat().st_size:
        raise InputError(f"{path}: the file is empty.")
    load = {".npy": _load_numpy, ".npz": _load_numpy, ".fvecs": _load_fvecs}.get(suffix(path), _load_tensors)
    return from_arrays(load(file, path), path)


def from_arrays(content: Any, path: Address) -> Table:
    """A matrix, `{key: vector}`, or named matrices with the keys and other columns that lie beside them."""
    arrays = {str(name): value for name, value in content.items()} if isinstance(content, Mapping) else {BARE: content}
    if not isinstance(content, Mapping):
        matrices = {BARE: content if hasattr(content, "ndim") else checked(content, str(path))}
    else:
        matrices = {name: value for name, value in arrays.items() if _is_matrix(value)}
    if not matrices and arrays and all(_is_matrix([value]) and _floats(value) for value in arrays.values()):
        rows = [value.detach().cpu().float() if hasattr(value, "detach") else value for value in arrays.values()]
        if len(arrays) > 1:
            return from_arrays({ENTRY_KEY: list(arrays), BARE: checked(rows, str(path))}, path)
    main = [name for name in matrices if plain(name) in VECTOR] or list(matrices)
    if main and matrices[main[0]] is content and (content.ndim != 2 or not len(content)):
        checked(content, str(path))
    height = len(matrices[main[0]]) if main else max((len(v) for v in arrays.values() if _is_column(v)), default=0)
    if not height:
        raise InputError(f"{path}: needs an N × d matrix, but holds {listed(list(arrays))}.")
    limits.check_count(path, height, limits.MAX_ITEMS, "items")
    matrices = {name: matrix for name, matrix in matrices.items() if len(matrix) == height}
    found = [pl.int_range(height, dtype=pl.UInt32, eager=True).alias(name) for name in matrices]
    for name, value in arrays.items():
        if (
            isinstance(value, Mapping) and len(value) == height and re.search(r"id|key|item|asin|sku|map", plain(name))
        ):  # {key: row} or {row: key}
            by_row = [each for each in ({str(row): key for key, row in value.items()}, value) if _numbered(each)]
            value = [key for _, key in sorted(by_row[0].items(), key=lambda pair: int(pair[0]))] if by_row else None
            if value is None:
                raise InputError(
                    f"{path}: {quoted(name)} may hold keys, but not for rows 0 to {height - 1}. Save a list."
                )
        if name in matrices or not _is_column(value):
            continue
        if len(value) == height:
            found.append(as_column(value, name, path))
        elif re.search(r"(id|key)s?$", plain(name)):
            raise InputError(f"{path}: {quoted(name)} has {len(value):,} values, but there are {height:,} rows.")
    frame = pl.DataFrame(found)
    return Table(path, frame.lazy(), frame.schema, height, matrices=matrices)


def _numbered(by_row: Mapping[Any, Any]) -> bool:
    return set(map(str, by_row)) == set(map(str, range(len(by_row))))


def _is_matrix(value: Any) -> bool:
    if isinstance(value, list | tuple) and value:
        return isinstance(value[0], list | tuple) or getattr(value[0], "ndim", 0) == 1
    return getattr(value, "ndim", 0) == 2 and not (value.shape[1] == 1 and not _floats(value))


def _is_column(value: Any) -> bool:
    return isinstance(value, list | tuple | range | pl.Series) or getattr(value, "ndim", 0) in (1, 2)


def _floats(value: Any) -> bool:
    return "float" in str(getattr(value, "dtype", None) or type(next(iter(value), None)))


def as_column(values: Any, name: str, path: Address) -> pl.Series:
    """A list, array or tensor of one value for each row."""
    try:
        if hasattr(values, "tolist"):
            values = (values.reshape(len(values)) if values.ndim == 2 else values).tolist()
        column = pl.Series(name, list(values))
        return column.cast(pl.String) if column.dtype == pl.Binary else column
    except (TypeError, ValueError, OverflowError, RuntimeError, pl.exceptions.PolarsError):
        raise InputError(f"{path}: {quoted(name)} must be all text or all numbers, with one for each row.") from None


def only_matrix(table: Table) -> str:
    names = [name for name in table.matrices if plain(name) in VECTOR] or list(table.matrices)
    if len(names) != 1:
        raise InputError(
            f'{table.path}: needs one matrix, or one named "embeddings", but holds {listed(table.columns)}. '
            "Choose with data.vector_column."
        )
    return names[0]


def _load_numpy(file: Path, path: Address) -> Any:
    try:
        if suffix(path) == ".npy":
            return np.lib.format.open_memmap(file, mode="r")
        with zipfile.ZipFile(file) as archive:
            limits.check_unpacked(path, file.stat().st_size, sum(member.file_size for member in archive.infolist()))
        with np.load(file, allow_pickle=False) as arrays:
            return dict(arrays)
    except InputError:
        raise
    except (ValueError, OverflowError, SyntaxError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        if "allow_pickle" in str(error):
            advice = "which could run code, so it is not loaded. Save keys as np.array(keys, dtype=str)."
            raise InputError(f"{path}: holds Python objects, {advice}") from None
        raise InputError(f"{path}: not a whole {suffix(path)} matrix of numbers ({str(error)[:80]!r}).") from None


def _load_fvecs(file: Path, path: Address) -> np.ndarray:
    """Each vector is its length as an int32, and then its float32 values."""
    size = file.stat().st_size
    width = int(np.fromfile(file, "<i4", 1)[0]) if size >= 4 else 0
    if width > 0 and not size % (4 * (width + 1)):
        rows = np.memmap(file, "<i4", "r").reshape(-1, width + 1)
        if (rows[:, 0] == width).all():
            return rows[:, 1:].view("<f4")
    raise InputError(f"{path}: not a whole .fvecs file of vectors of one length.")


def _load_tensors(file: Path, path: Address) -> Any:
    import torch
    from safetensors import SafetensorError, safe_open
    from safetensors.torch import load_file

    content: Any
    try:
        if suffix(path) == ".safetensors":
            content = load_file(file)
            with safe_open(file, "pt") as opened:  # it has no tensors of text, so keys go into its metadata as JSON
                notes = opened.metadata() or {}
            content |= {name: json.loads(text) for name, text in notes.items() if re.search(r"(id|key)s$", name)}
        else:
            if zipped := zipfile.is_zipfile(file):
                with zipfile.ZipFile(file) as archive:
                    members = archive.infolist()
                limits.check_unpacked(path, file.stat().st_size, sum(member.file_size for member in members))
                zipped = all(member.compress_type == zipfile.ZIP_STORED for member in members)
            content = torch.load(file, map_location="cpu", weights_only=True, mmap=zipped)
    except pickle.UnpicklingError:
        raise InputError(
            f"{path}: holds something other than tensors, which could run code, so it is not loaded. "
            "Save just tensors and lists, as in torch.save({'ids': keys, 'embeddings': tensor}, path)."
        ) from None
    except (SafetensorError, RuntimeError, EOFError, LookupError, ValueError, zipfile.BadZipFile):
        raise InputError(f"{path}: not a whole {suffix(path)} file. Save or copy it again.") from None
    if not isinstance(content, dict | torch.Tensor):
        raise InputError(f"{path}: holds a {type(content).__name__}, not an N × d tensor.")
    for tensor in content.values() if isinstance(content, dict) else [content]:
        if getattr(tensor, "layout", None) == torch.strided and tensor.numel() > tensor.untyped_storage().nbytes():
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
        if (row := first_not_finite(matrix[block])) is not None:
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


def first_not_finite(block: np.ndarray) -> int | None:
    if block.dtype != np.float16 and max(abs(block.max(initial=0)), abs(block.min(initial=0))) <= limits.MAX_VALUE:
        return None
    # NaN and infinity have every exponent bit set. numpy's own test takes float16 values one at a time.
    finite = (block.view(np.uint16) & 0x7C00) != 0x7C00 if block.dtype == np.float16 else abs(block) <= limits.MAX_VALUE
    return None if finite.all() else int(finite.all(axis=1).argmin())
