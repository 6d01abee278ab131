"""The first release's planners and trajectory models. See make_planner_and_trajectory.py."""

import json
import tarfile
from pathlib import Path

import numpy as np
import pytest

from sidmill import recipes
from sidmill.commands.train import train_recipe


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    with tarfile.open(Path(__file__).with_name("planner-and-trajectory-1.tar.gz")) as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.mark.parametrize("name", ["planner", "pedestrians", "vehicles"])
def test_a_model_predicts_what_it_did_and_nothing_untrained(stored, name):
    found = recipes.load(stored / name)(json.loads((stored / name / "samples/input.json").read_text())["inputs"])
    expected = np.load(stored / name / "output.npz")
    assert list(found) == list(expected)
    for key in expected:
        np.testing.assert_allclose(found[key], expected[key], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", ["planner", "pedestrians"])
def test_its_params_and_weights_start_a_run_that_reports_all_that_it_did(stored, name, tmp_path):
    model, before = (json.loads((stored / name / file).read_text()) for file in ("model.json", "metrics.json"))
    init = {"path": str(stored / name / "model.safetensors")}
    train = model["params"]["train"] | {"steps": 1, "lr": 1e-9, "init": init}
    now = train_recipe(
        model["recipe"], tmp_path, model["params"] | {"train": train, "tracking": {"tensorboard": False}}
    )
    assert now["details"].keys() >= before["details"].keys()
    assert now["headline"]["baselines"].keys() == before["headline"]["baselines"].keys()
    if name == "pedestrians":  # the planner's old figures came from a plan that started from noise
        assert now["details"]["ade"] == pytest.approx(before["details"]["ade"], rel=1e-4)
