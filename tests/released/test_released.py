"""All that the first release stored still opens, and all that it offered is still there."""

import json
import sys
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from typer.testing import CliRunner

import sidmill
from sidmill import engine, recipes
from sidmill.cli import app
from sidmill.params import parse, read_file
from sidmill.release.diff import diff

TESTS = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(TESTS / "released"), str(TESTS / "engine")]

pytestmark = pytest.mark.usefixtures("released")


def run(*words):
    result = CliRunner().invoke(app, words, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


@pytest.mark.parametrize("name", ["text", "child", "matrix"])
def test_a_release_opens_whole_and_saves_to_the_same_bytes(name):
    release, index = sidmill.load(name), json.loads(Path(name, "index.json").read_text())
    assert {key: [f"<{a}_{code}>" for a, code in zip("abc", release[key], strict=True)] for key in release} == index
    release.save("copy")
    assert {file.name: file.read_bytes() for file in Path("copy").iterdir()} == {
        file.name: file.read_bytes() for file in Path(name).iterdir()
    }


def test_old_releases_give_the_codes_that_they_gave():
    assert (sidmill.load("matrix").encode(np.load("vectors.npy")) == np.load("codes.npy")).all()
    items = pl.read_parquet("child/items.parquet")
    assert (sidmill.load("child").encode(items["title"].to_list()) == items.select("^nearest_.$").to_numpy()).all()


@pytest.mark.parametrize(("parent", "catalog", "added"), [("child", "grown.csv", 15), ("matrix", "vectors.npy", 40)])
def test_add_and_a_retrain_continue_from_a_release(parent, catalog, added):
    run("add", parent, catalog, "--out", "added")
    retrained = sidmill.fit(catalog, previous=parent, train={"epochs": 2}, release={"max_churn": 0})
    for release in (sidmill.load("added"), retrained):
        change = diff(sidmill.load(parent), release)
        assert [change[name] for name in ("is_parent", "added", "removed", "edited", "moved")] == [True, added, 0, 0, 0]
        assert parent != "child" or release["k0"] == sidmill.load("text")["k0"]  # it was retired, and came back


@pytest.mark.parametrize(("parent", "key"), [("child", "k20"), ("matrix", "20")])
def test_an_item_of_an_old_release_is_retired(parent, key):
    run("add", parent, "--retire", key, "--out", "fewer")
    assert set(sidmill.load(parent)) - set(sidmill.load("fewer")) == {key}


def test_the_command_that_made_a_release_finds_it_done():
    settings = ["--set=model.codebook_sizes=[8,8,8]", "--set=train.epochs=3"]
    assert sidmill.load("matrix").name in run("fit", "matrix.npy", "--out", "matrix", *settings)


@pytest.mark.parametrize(
    ("key", "value"), [("codebook_sizes", [8, 8, 9]), ("dimensions", 9), ("items", 1), ("parent", "a")]
)
def test_an_edited_manifest_is_refused_though_it_has_no_checksum(key, value):
    manifest = Path("matrix/manifest.json")
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {key: value}))
    with pytest.raises(sidmill.InputError, match="edited or damaged"):
        sidmill.load("matrix")


def test_a_stopped_run_resumes_from_its_checkpoint(caplog):
    import toy
    from safetensors.torch import load_file

    caplog.set_level("INFO", "sidmill")
    result = engine.train(toy.Line, toy.params({"every_steps": 7, "keep_newest": 3}), "runs")
    assert "at step 14" in caplog.text
    for name, tensor in load_file("finished.safetensors").items():
        assert result.last.weights()[name].numpy() == pytest.approx(tensor.numpy(), rel=1e-5)


def test_a_tokenizers_checkpoint_starts_a_new_run():
    (folder,) = Path("matrix.work").glob("[0-9a-f]*")
    train = {"epochs": 1, "lr": 1e-9, "init": {"path": str(folder)}}
    release = sidmill.fit("matrix.npy", seed=1, model={"codebook_sizes": [8, 8, 8], "revive": False}, train=train)
    assert np.mean(release.encode(np.load("vectors.npy"))[:, 0] == np.load("codes.npy")[:, 0]) > 0.95


def test_models_predict_as_they_did_from_their_folder_and_through_mlflow():
    from mlflow.pyfunc import load_model

    example = json.loads(Path("trajectory-input.json").read_text())["inputs"]
    for predict in (recipes.load("trajectory"), load_model("mlflow/best").predict):
        for name, expected in np.load("trajectory-output.npz").items():
            assert predict(example)[name] == pytest.approx(expected, abs=1e-4)
    vectors = np.load("vectors.npy")
    for alias in ("champion", "best-loss"):
        codes = load_model(f"mlflow/{alias}").predict(vectors)
        assert (codes == sidmill.load("project/releases/champion").encode(vectors)).all()


def test_a_params_file_means_what_it_meant():
    recorded = sidmill.load("project/releases/champion").manifest["params"]
    now = parse(read_file(Path("project/params.yaml"))).model_dump(mode="json")
    for section in ("data", "encoder", "model", "train"):
        assert now[section].items() >= recorded[section].items()
