import gzip
import json

import polars as pl
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sidmill.catalog.items import Catalog
from sidmill.errors import InputError
from sidmill.formats.index import catalog_rows, read_index


def spelled(index):
    return {key: index.spelled(row) for row, key in enumerate(index.keys)}


tokens = st.sampled_from(["<a_0>", "<a_10>", "<b_2>", "7", "é"])


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.dictionaries(st.text(max_size=5), st.lists(tokens, min_size=1, max_size=4), min_size=1, max_size=8))
def test_any_index_is_read_as_written(tmp_path_factory, written):
    path = tmp_path_factory.getbasetemp() / "any.index.json"
    path.write_text(json.dumps(written))
    assert spelled(read_index(path)) == written


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.json", b'\xef\xbb\xbf{\r\n"007": ["<a_1>", "<b_2>"]\r\n}', ["<a_1>", "<b_2>"]),
        ("a.json.gz", gzip.compress(b'{"007": ["<a_1>", "<b_2>"]}'), ["<a_1>", "<b_2>"]),
        ("a.json", b'{"007": [1, 2]}', ["1", "2"]),
        ("a.json", b'{"007": "<|sid_begin|><s_a_1><s_b_2><|sid_end|>"}', ["<s_a_1>", "<s_b_2>"]),
    ],
    ids=["windows", "gzip", "numbers", "text"],
)
def test_the_usual_spellings_give_the_same_codes(tmp_path, name, content, expected):
    (tmp_path / name).write_bytes(content)
    index = read_index(tmp_path / name)
    assert spelled(index) == {"007": expected}
    assert index.numbers().tolist() == [[1, 2]]


def test_grids_tensor_and_openonerecs_parquet_are_indexes(tmp_path):
    torch.save(torch.tensor([[5, 5, 9], [7, 7, 0], [1, 2, 0]]), tmp_path / "merged.pt")
    assert read_index(tmp_path / "merged.pt").numbers().tolist() == [[5, 7, 1], [5, 7, 2], [9, 0, 0]]
    pl.DataFrame({"pid": [31, 4], "codes": [[8191, 2], [10, 3]]}).write_parquet(tmp_path / "codes.parquet")
    assert spelled(read_index(tmp_path / "codes.parquet")) == {"31": ["8191", "2"], "4": ["10", "3"]}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "the file is empty"),
        (b"{}", "no items"),
        (b'[["<a_1>"]]', "not an index"),
        (b'{"0": ["<a_1>"],\n"1": [', "line 2, column 7: not valid JSON"),
        (b'{"0": ["<a_1>"], "0": ["<a_2>"]}', 'entry 2: key "0" appears twice'),
        (b'{"0": ["<a_1>"], "1": []}', 'entry 2: "1" must hold a list of tokens'),
        (b'{"0": [1.5]}', "must hold a list of tokens"),
        (b'{"0": [null]}', "must hold a list of tokens"),
        (b'{"0": {"title": "a catalog"}}', "must hold a list of tokens"),
        (b'{"0": "<|sid_begin|>"}', "must hold a list of tokens"),
        (b'{"0": ["<a_1>", ""]}', 'token 2 of item "0" is empty'),
        (b'{"\\ud800": ["<a_1>"]}', "surrogate"),
        (json.dumps({"0": [1] * 65}).encode(), "has 65 tokens"),
        ('{"0": ["<a_1>"]}'.encode("utf-16"), "not utf-8 text"),
        (b"[" * 100_000, "nested too deeply"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_faulty_index_is_refused_with_its_cause(tmp_path, content, message):
    (tmp_path / "a.json").write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_index(tmp_path / "a.json")


def test_keys_that_count_from_one_are_matched_to_rows_by_number_in_any_order():
    catalog = Catalog(pl.Series(["0", "1", "2"]), positional=True)
    assert catalog_rows(pl.Series(["3", "1", "2"]), catalog, "vectors.npy").tolist() == [2, 0, 1]
