import json

import numpy as np
import polars as pl
import pytest
import torch
from safetensors.torch import save_file

from sidmill.catalog.items import read_catalog
from sidmill.params.data import DataParams
from sidmill.tables import matrices

MATRIX = np.random.default_rng(0).integers(-64, 64, (50, 6)).astype(np.float32) / 8  # exact in every float type


def from_vectors(array):
    return read_catalog(DataParams(), array)


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(matrices, "BLOCK_VALUES", 24)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_a_npy_file_stays_mapped_and_is_keyed_by_row(dtype, tmp_path, read):
    np.save(tmp_path / "a.npy", MATRIX.astype(dtype))
    catalog = read(tmp_path / "a.npy")
    assert (catalog.vectors.filename, catalog.vectors.dtype) == (tmp_path / "a.npy", dtype)
    assert catalog.positional
    assert catalog.keys.to_list() == [str(row) for row in range(50)]


SAVERS = {
    "double.npy": lambda path: np.save(path, MATRIX.astype(np.float64)),
    "big-endian.npy": lambda path: np.save(path, MATRIX.astype(">f4")),
    "fortran.npy": lambda path: np.save(path, np.asfortranarray(MATRIX)),
    "tensor.pt": lambda path: torch.save(torch.tensor(MATRIX, requires_grad=True), path),
    "legacy.pt": lambda path: torch.save(torch.tensor(MATRIX), path, _use_new_zipfile_serialization=False),
    "named.pth": lambda path: torch.save({"embeddings": torch.tensor(MATRIX), "other": torch.eye(2)}, path),
    "bfloat16.safetensors": lambda path: save_file({"x": torch.tensor(MATRIX).bfloat16()}, path),
    "openonerec.parquet": lambda path: pl.DataFrame({"pid": range(50), "embedding": MATRIX.tolist()}).write_parquet(
        path
    ),
    "fixed.parquet": lambda path: pl.DataFrame({"id": range(50), "clip": MATRIX}).write_parquet(path),
    "lists.csv": lambda path: pl.DataFrame({"id": range(50), "Vector": map(str, MATRIX.tolist())}).write_csv(path),
    "lists.jsonl": lambda path: path.write_text(
        "\n".join(json.dumps({"id": key, "features": row}) for key, row in enumerate(MATRIX.tolist()))
    ),
}


@pytest.mark.parametrize("name", SAVERS)
def test_vectors_read_the_same_from_every_format(name, tmp_path, read):
    SAVERS[name](tmp_path / name)
    catalog = read(tmp_path / name)
    assert catalog.vectors.dtype == np.float32
    assert np.array_equal(catalog.vectors, MATRIX)
    assert catalog.texts is None


def test_a_large_vector_column_is_mapped(tmp_path, read, monkeypatch):
    monkeypatch.setattr(matrices, "IN_MEMORY_BYTES", 100)
    SAVERS["openonerec.parquet"](tmp_path / "a.parquet")
    catalog = read(tmp_path / "a.parquet")
    assert isinstance(catalog.vectors, np.memmap)
    assert np.array_equal(catalog.vectors, MATRIX)
    assert not catalog.positional


def test_vectors_win_over_text_unless_the_params_name_text(write, read):
    path = write("a.csv", "id,title,embedding\n1,Up,0.5 2\n")
    assert (read(path).vectors.tolist(), read(path).titles.to_list()) == ([[0.5, 2]], ["Up"])
    assert read(path, text_columns="title").texts.to_list() == ["Up"]


@pytest.mark.parametrize("seed", range(9))
def test_the_first_row_that_is_not_finite_is_named(seed, refusal):
    row, column = np.random.default_rng(seed).integers(MATRIX.shape)
    matrix = MATRIX.astype([np.float16, np.float32, np.float64][seed % 3])
    matrix[row:, column] = [np.nan, np.inf, -np.inf][seed // 3]
    assert f"row {row} (counting from 0)" in refusal(from_vectors, matrix)


@pytest.mark.parametrize(
    ("vector", "cause"),
    [
        ([1.0], "has 1 numbers, but the first has 6"),
        (None, "has 0 numbers"),
        ([np.nan] * 6, "NaN"),
        ([None] * 6, "NaN"),
    ],
)
def test_a_faulty_vector_in_a_column_is_refused_with_its_row(vector, cause, tmp_path, read, refusal):
    pl.DataFrame({"pid": range(51), "embedding": [*MATRIX.tolist(), vector]}).write_parquet(tmp_path / "a.parquet")
    message = refusal(read, tmp_path / "a.parquet")
    assert "row 51: " in message
    assert cause in message


def test_a_vector_that_numpy_printed_with_an_ellipsis_is_refused(write, read, refusal):
    assert "line 2: " in refusal(read, write("a.csv", "id,embedding\n1,[0.1 0.2 ... 0.3]\n"))


@pytest.mark.parametrize(
    ("array", "cause"),
    [
        (np.zeros(3), "the shape is (3,)"),
        (np.zeros((0, 3)), "the shape is (0, 3)"),
        (np.array([["a"]]), "real numbers"),
        (np.array([[1e300]]), "too large to square"),
        ([[1.0], [1.0, 2.0]], "differ in length"),
        (np.zeros((1, 70_000)), "the limit is 65,536"),
    ],
)
def test_what_is_not_a_matrix_of_vectors_is_refused(array, cause, refusal):
    assert cause in refusal(from_vectors, array)


def test_an_array_or_tensor_in_memory_is_not_copied():
    assert np.shares_memory(from_vectors(MATRIX).vectors, MATRIX)
    assert np.shares_memory(from_vectors(torch.from_numpy(MATRIX)).vectors, MATRIX)


@pytest.mark.parametrize("name", ["double.npy", "tensor.pt", "legacy.pt", "bfloat16.safetensors"])
@pytest.mark.parametrize("kept", [0, 3, 40, -20])
def test_a_cut_matrix_file_is_refused(name, kept, tmp_path, write, read, refusal):
    SAVERS[name](tmp_path / name)
    path = write(name, (tmp_path / name).read_bytes()[:kept])
    assert refusal(read, path).startswith(str(path))


def test_a_pickle_that_would_run_code_is_refused_unrun(tmp_path, read, refusal):
    class Toucher:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    torch.save(Toucher(), tmp_path / "a.pt")
    np.save(tmp_path / "a.npy", np.array([[Toucher()]]))
    assert "could run code" in refusal(read, tmp_path / "a.pt")
    assert "matrix of numbers" in refusal(read, tmp_path / "a.npy")
    assert not (tmp_path / "ran").exists()


def test_a_tiny_file_of_a_huge_expanded_tensor_is_refused(tmp_path, read, refusal):
    torch.save(torch.zeros(1, 1).expand(10**8, 4096), tmp_path / "a.pt")
    assert "more values than the file holds" in refusal(read, tmp_path / "a.pt")
