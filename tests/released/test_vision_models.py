"""Models of `dense_descriptors` and `body_vae` in formats 1 and 2. See make_vision_models.py."""

import json
import tarfile
from pathlib import Path

import numpy as np
import pytest
from safetensors.torch import load_file

from sidmill import recipes
from sidmill.engine.initial_weights import initial_weights
from sidmill.params import overlay
from sidmill.recipes.models import built_in, parse


@pytest.fixture(scope="module", params=[1, 2])
def stored(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("vision")
    with tarfile.open(Path(__file__).parent / f"vision-{request.param}.tar.gz") as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.mark.parametrize("name", ["dense_descriptors", "body_vae"])
def test_a_model_predicts_as_it_did(name, stored):
    expected = np.load(stored / name / "output.npz")
    found = recipes.load(stored / name)(dict(np.load(stored / name / "input.npz")))
    assert list(found) == list(expected)
    for key, array in found.items():
        assert array.size > 3
        np.testing.assert_allclose(array, expected[key], atol=2e-3)


@pytest.mark.parametrize("name", ["dense_descriptors", "body_vae"])
def test_its_params_and_all_its_weights_start_a_run(name, stored):
    kind, weights = built_in(name), stored / name / "model.safetensors"
    values = json.loads((stored / name / "model.json").read_text())["params"]
    params = parse(kind, overlay(values, {"preset": "small", "train.init": {"path": str(weights)}}), "params")
    assert initial_weights(kind(params, kind.prepare(params)), params.train).keys() == load_file(weights).keys()
