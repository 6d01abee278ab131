import json
import shutil
import subprocess
import sys

import numpy as np
import polars as pl
import pytest

import sidmill
from sidmill import InputError

KINDS = ["rqvae", "rqkmeans"]


def distinct(release):
    return len(np.unique(release.ids, axis=0)) == len(release)


@pytest.fixture(scope="module")
def saved(fit, clustered, tmp_path_factory):
    out = tmp_path_factory.mktemp("fit") / "release"
    fit(clustered(), out=out)
    return out


def test_a_release_holds_the_documented_files_and_they_agree(saved):
    release = sidmill.load(saved)
    index, ids = json.loads((saved / "index.json").read_text()), pl.read_parquet(saved / "ids.parquet")
    assert list(index) == ids["key"].to_list() == release.keys == [str(row) for row in range(600)]
    assert list(index.values()) == [[f"<a_{a}>", f"<b_{b}>", f"<c_{c}>"] for _, a, b, c in ids.rows()]
    assert release["7"] == release[7] == ids.row(7)[1:]
    metrics = json.loads((saved / "metrics.json").read_text())
    assert metrics["collision_rate"] == 0 < metrics["raw_collision_rate"]
    assert json.loads((saved / "manifest.json").read_text())["format_version"] == 2


def test_encode_gives_the_codes_that_assignment_began_from(saved, clustered):
    release = sidmill.load(saved)
    codes = release.encode(clustered())
    assert 1 - len(np.unique(codes, axis=0)) / 600 == pytest.approx(release.metrics["raw_collision_rate"])
    assert (
        release.encode(clustered()[3]).tolist() == release.encode(clustered()[3].tolist()).tolist() == codes[3].tolist()
    )
    assert release.encode([]).shape == (0, 3)
    with pytest.raises(InputError, match=r"5 dimensions, but release .* has 16"):
        release.encode(np.ones((2, 5)))
    with pytest.raises(InputError, match="no text encoder"):
        release.encode(["a title"])


def test_two_fits_give_the_same_bytes_and_another_seed_does_not(saved, fit, clustered, tmp_path):
    fit(clustered()).save(tmp_path / "again")
    for name in ("index.json", "tokenizer.safetensors", "manifest.json"):
        assert (tmp_path / "again" / name).read_bytes() == (saved / name).read_bytes()
    assert (fit(clustered(), seed=1).ids != sidmill.load(saved).ids).any()


def test_a_release_is_never_overwritten(saved, fit, clustered, tmp_path):
    assert fit(clustered(), out=saved).name == sidmill.load(saved).name
    with pytest.raises(InputError, match="holds another release"):
        fit(clustered(), out=saved, seed=1)
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match="holds other files"):
        fit(clustered(), out=tmp_path)
    with pytest.raises(InputError, match="is a file"):
        fit(clustered(), out=tmp_path / "notes.txt" / "release")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("index.json", b"{}", "comes from another release"),
        ("ids.parquet", None, "ids.parquet is missing"),
        ("manifest.json", None, "not a release"),
        ("manifest.json", b"[", "damaged"),
        ("manifest.json", b'{"format_version": 3}', "Upgrade sidmill"),
    ],
)
def test_a_damaged_release_is_refused(saved, tmp_path, name, content, message):
    path = shutil.copytree(saved, tmp_path / "copy") / name
    path.unlink() if content is None else path.write_bytes(content)
    with pytest.raises(InputError, match=message):
        sidmill.load(path.parent)


def test_the_order_of_a_table_does_not_change_any_id_and_odd_keys_survive(fit, table, clustered, tmp_path):
    keys = np.array(['a"b', "back\\slash", "é\n}", "007", *map(str, range(596))])
    vectors, order = clustered(), np.random.default_rng(0).permutation(600)
    vectors[10:30] = vectors[10]
    one, other = fit(table(keys, vectors), out=tmp_path / "one"), fit(table(keys[order], vectors[order]))
    np.testing.assert_array_equal(one.ids[order], other.ids)
    assert list(json.loads((tmp_path / "one" / "index.json").read_bytes())) == keys.tolist()


@pytest.mark.parametrize("kind", KINDS)
def test_341_items_with_one_vector_get_ids_of_their_own(fit, clustered, kind):
    vectors = clustered(1500)
    vectors[:341] = vectors[0]
    release = fit(vectors, {"model.kind": kind, "model.codebook_sizes": [256, 256, 256]})
    assert distinct(release)
    assert release.ids.shape == (1500, 3)
    assert len(set(release.ids[:341, 0])) == 1


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "vectors",
    [np.ones((1, 4)), np.eye(3), np.zeros((40, 8)), np.arange(70.0)[:, None], np.eye(2).repeat(300, 0)],
    ids=["one item", "three items", "all zero", "one dimension", "two distinct"],
)
def test_degenerate_catalogs_get_distinct_ids(fit, kind, vectors):
    assert distinct(fit(vectors, {"model.kind": kind, "model.codebook_sizes": [256, 256, 256]}))


@pytest.mark.parametrize("sizes", [[600], [1, 600], [30, 20], [3, 5, 7, 11], [64] * 12])
def test_codebooks_of_any_sizes_work_up_to_their_last_id(fit, clustered, sizes):
    release = fit(clustered(), {"model.codebook_sizes": sizes})
    assert distinct(release)
    assert (release.ids < sizes).all()


def test_more_items_than_ids_are_refused_before_training(fit, clustered, tmp_path):
    with pytest.raises(InputError, match=r"can name 64 items, but there are 600. Use \[64, 64\]"):
        fit(clustered(), {"model.codebook_sizes": [8, 8]}, out=tmp_path / "out")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("kind", KINDS)
def test_the_scale_of_the_vectors_does_not_change_quality(fit, clustered, kind):
    found = [fit(clustered() * scale, {"model.kind": kind}).metrics for scale in (1, 0.01, 100)]
    for name in ("explained_variance", "neighbour_recall"):
        assert np.ptp([metrics[name] for metrics in found]) < 0.01
    assert found[0]["explained_variance"] > 0.85  # the centres hold 1 / (1 + 0.4²) of it


def test_text_is_embedded_and_encodes_to_its_own_prefix(fit, tmp_path):
    titles = [f"{colour} {thing}" for colour in ("red", "blue", "green") for thing in ("car", "soup", "sofa", "flute")]
    pl.DataFrame({"id": range(12), "title": titles}).write_csv(tmp_path / "items.csv")
    release = fit(tmp_path / "items.csv", {"model.codebook_sizes": [4, 16]})
    np.testing.assert_array_equal(release.encode(titles)[:, 0], release.ids[:, 0])
    assert release.encode("<b>red</b> car").tolist() == release.encode(titles)[0].tolist()


def test_the_command_fits_without_the_pipeline_libraries(clustered, tmp_path):
    np.save(tmp_path / "vectors.npy", clustered())
    script = "import sys; sys.modules.update(dvc=None, mlflow=None, prefect=None); from sidmill.cli import main; main()"
    command = [sys.executable, "-c", script, "fit", "vectors.npy", "--out", "out", "--set", "train.epochs=2"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert f"Release {sidmill.load(tmp_path / 'out').name}: 600 items" in done.stdout

    wrong = subprocess.run([*command, "--set", "train.epoch=1"], cwd=tmp_path, capture_output=True, text=True)
    assert (wrong.returncode, wrong.stderr) == (2, '--set, train: unknown key "epoch". Did you mean "epochs"?\n')
