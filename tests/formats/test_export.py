import csv
import json

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from safetensors.numpy import load_file

import sidmill
from sidmill.commands.export import export
from sidmill.errors import InputError
from sidmill.formats.static import static_arrays


def index_of(folder):
    return json.loads((folder / "index.json").read_bytes())


def item2id(path):
    return dict(line.split("\t") for line in path.read_text("utf-8").splitlines())


@pytest.fixture(scope="module")
def numbered(release_of):
    """Its keys are the item numbers from 0, out of order."""
    return release_of([str(n) for n in np.random.default_rng(0).permutation(40)])


def test_lcrec_renumbers_keys_and_item2id_leads_back(named, run, tmp_path):
    run("export", named, "--format", "lcrec", "--out", tmp_path / "Shop")
    index = json.loads((tmp_path / "Shop/Shop.index.json").read_bytes())
    assert list(index) == [str(n) for n in range(60)]
    assert {key: index[number] for key, number in item2id(tmp_path / "Shop/Shop.item2id").items()} == index_of(named)


def test_lcrec_keeps_keys_that_are_item_numbers(numbered, run, tmp_path):
    run("export", numbered, "--format", "lcrec", "--out", tmp_path / "Shop.index.json")
    assert json.loads((tmp_path / "Shop.index.json").read_bytes()) == index_of(numbered)
    assert item2id(tmp_path / "Shop.item2id") == {str(n): str(n) for n in range(40)}


def test_the_users_own_item2id_is_never_replaced(named, run, tmp_path):
    (tmp_path / "Shop").mkdir()
    (tmp_path / "Shop/Shop.item2id").write_text("B0091\t0\n")
    with pytest.raises(InputError, match=r"Shop\.item2id is there already"):
        run("export", named, "--format", "lcrec", "--out", tmp_path / "Shop")
    assert {file.name: file.read_text() for file in (tmp_path / "Shop").iterdir()} == {"Shop.item2id": "B0091\t0\n"}


def test_grid_has_a_column_per_item_number_and_a_last_row_of_zeros(numbered, run, tmp_path):
    run("export", numbered, "--format", "grid", "--out", tmp_path / "merged.pt")
    tensor, release = torch.load(tmp_path / "merged.pt", weights_only=True), sidmill.load(numbered)
    assert tensor.dtype == torch.int64
    assert tensor.T.tolist() == [[*release[number], 0] for number in range(40)]
    assert [file.name for file in tmp_path.iterdir()] == ["merged.pt"]


def test_grid_says_which_column_is_whose_when_keys_are_not_numbers(named, run, tmp_path):
    run("export", named, "--format", "grid", "--out", tmp_path / "merged.pt")
    tensor, release = torch.load(tmp_path / "merged.pt", weights_only=True), sidmill.load(named)
    columns = item2id(tmp_path / "merged.item2id")
    assert [tensor[:3, int(columns[key])].tolist() for key in release] == release.ids.tolist()


def test_flashrecs_catalog_leads_from_codes_to_keys(named, run, tmp_path):
    run("export", named, "--format", "flashrec", "--out", tmp_path / "catalog.json")
    release = sidmill.load(named)
    expected = {",".join(map(str, release[key])): {"key": key} for key in release}
    assert json.loads((tmp_path / "catalog.json").read_bytes()) == expected
    with pytest.raises(InputError, match=r"ends in \.json"):
        export(release, "flashrec", tmp_path / "catalog.txt")


def allowed_by_static(arrays):
    """Every ID that a decoder can reach through the dense table and then the sparse rows."""
    starts, rows = arrays["csr_indptr"], arrays["packed_csr"]
    paths = {tuple(codes): arrays["dense_states"][tuple(codes)] for codes in np.argwhere(arrays["dense_mask"]).tolist()}
    assert {codes[0] for codes in paths} == set(np.flatnonzero(arrays["start_mask"]))
    for limit in arrays["max_branch_factors"][int(arrays["d_dense"]) :]:
        assert limit == max(starts[state + 1] - starts[state] for state in paths.values())
        paths = {
            (*codes, code): after
            for codes, state in paths.items()
            for code, after in rows[starts[state] : starts[state + 1]].tolist()
        }
    assert set(paths.values()) == {0}
    return sorted(paths)


@pytest.mark.parametrize(("levels", "codes"), [(2, 9), (3, 9), (5, 4), (3, 5000)])
def test_statics_arrays_allow_exactly_the_ids(levels, codes):
    ids = np.random.default_rng(levels).integers(1, codes, size=(50, levels))
    assert allowed_by_static(static_arrays(ids, codes)) == sorted(set(map(tuple, ids.tolist())))


def test_static_exports_a_releases_arrays(named, run, tmp_path):
    run("export", named, "--format", "static", "--out", tmp_path / "trie.safetensors")
    allowed = allowed_by_static(load_file(tmp_path / "trie.safetensors"))
    assert allowed == sorted(map(tuple, sidmill.load(named).ids.tolist()))


def test_openonerec_has_integer_pids_only_where_that_loses_nothing(named, numbered, run, tmp_path):
    for folder, kind in [(named, str), (numbered, int)]:
        run("export", folder, "--format", "openonerec", "--out", tmp_path / "codes.parquet")
        release = sidmill.load(folder)
        expected = [{"pid": kind(key), "codes": list(release[key])} for key in release]
        assert pq.read_table(tmp_path / "codes.parquet").to_pylist() == expected


def test_no_cell_of_the_csv_is_a_formula(release_of, run, tmp_path):
    keys = ["=1+1", "@SUM(A1)", "-2+3", " +A1", "\t=A1", "a;=A1", "007", 'plain, "é"']
    folder = release_of(keys, ['=HYPERLINK("x")', *keys[1:]], data={"exact_keys": True})
    run("export", folder, "--format", "csv", "--out", tmp_path / "ids.csv")
    lines = (tmp_path / "ids.csv").read_text("utf-8-sig").splitlines()
    for delimiter in ",;\t":
        cells = [cell for row in csv.reader(lines, delimiter=delimiter) for cell in row]
        assert not [cell for cell in cells if cell.lstrip().startswith(("=", "+", "-", "@"))]
    rows = list(csv.DictReader(lines))
    assert [row["key"] for row in (rows[0], *rows[-2:])] == ["'=1+1", "007", 'plain, "é"']
    assert [row["id"] for row in rows] == ["".join(index_of(folder)[key]) for key in keys]


def test_hf_tokens_lists_every_code_of_every_level(named, run, tmp_path):
    run("export", named, "--format", "hf-tokens", "--out", tmp_path / "tokens.json")
    expected = [f"<{level}_{code}>" for level, size in [("a", 6), ("b", 5), ("c", 7)] for code in range(size)]
    assert json.loads((tmp_path / "tokens.json").read_bytes()) == expected


def test_a_key_with_a_tab_is_refused_where_it_would_break_item2id(release_of, run, tmp_path):
    with pytest.raises(InputError, match="holds a tab"):
        run("export", release_of(["a\tb", "c", "d"]), "--format", "lcrec", "--out", tmp_path / "Shop")
    assert not list(tmp_path.iterdir())


def test_a_wrong_format_or_place_is_refused(named, run, tmp_path):
    for name, out, message in [
        ("excel", tmp_path / "ids", "the formats are lcrec, grid"),
        ("csv", tmp_path, "is a folder"),
        ("lcrec", named / "index.json", "is never changed"),
    ]:
        with pytest.raises(InputError, match=message):
            run("export", named, "--format", name, "--out", out)
    assert len(sidmill.load(named)) == 60
