"""The first release's models of `dense_descriptors` and `body_vae`. See make_vision_models.py."""

import tarfile
from pathlib import Path

import numpy as np
import pytest

from sidmill import recipes


@pytest.mark.parametrize("name", ["dense_descriptors", "body_vae"])
def test_a_model_predicts_as_it_did(name, tmp_path):
    with tarfile.open(Path(__file__).parent / "vision-1.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    expected = np.load(tmp_path / name / "output.npz")
    found = recipes.load(tmp_path / name)(dict(np.load(tmp_path / name / "input.npz")))
    assert list(found) == list(expected)
    for key, array in found.items():
        assert array.size > 3
        np.testing.assert_allclose(array, expected[key], atol=2e-3)
