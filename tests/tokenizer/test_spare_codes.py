"""A small catalog uses only the codes that it can fill, and grows into the rest."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import sidmill
from sidmill.commands.add import add
from sidmill.evaluate.verdict import verdict
from sidmill.params.model import ModelParams, codes_to_use

KINDS = ["rqvae", "rqkmeans"]
DEFAULT_SIZES = {"model.codebook_sizes": [256, 256, 256], "train.epochs": 10}


@settings(max_examples=100, deadline=None, derandomize=True)
@given(st.lists(st.integers(1, 300), min_size=1, max_size=4), st.integers(1, 6000))
def test_the_codes_in_use_can_name_every_item_and_are_all_of_them_once_it_fills_them(sizes, items):
    used = codes_to_use(ModelParams(codebook_sizes=sizes), items)
    assert all(1 <= count <= size for count, size in zip(used, sizes, strict=True))
    assert math.prod(used) >= min(4 * items, math.prod(sizes))
    assert list(codes_to_use(ModelParams(codebook_sizes=sizes), 16 * max(sizes))) == sizes
    assert list(codes_to_use(ModelParams(codebook_sizes=sizes, items_per_code=None), items)) == sizes


@pytest.fixture(scope="module", params=KINDS)
def small(request, fit, clustered):
    """A release of the first 400 of 1,600 items, and all their vectors."""
    vectors = clustered(1600, clusters=6)
    return fit(vectors[:400], DEFAULT_SIZES | {"model.kind": request.param}), vectors


def test_a_small_catalog_keeps_its_vocabulary_and_its_neighbours_together(small, fit):
    release, vectors = small
    crowded = {"model.kind": release.manifest["params"]["model"]["kind"], "model.items_per_code": None}
    assert release.manifest["codebook_sizes"] == [256, 256, 256]
    assert release.metrics["spare_codes"] == [256 - 7, 256 - 25, 256 - 25]
    assert release.metrics["neighbour_recall"] > 0.9
    assert fit(vectors[:400], DEFAULT_SIZES | crowded).metrics["neighbour_recall"] < 0.5
    assert verdict(release.metrics, [256] * 3).grade == "good"


def test_encode_never_gives_a_spare_code(small, tmp_path):
    small[0].save(tmp_path / "release")
    anywhere = np.random.default_rng(0).standard_normal((3000, 16)) * np.logspace(-2, 6, 3000)[:, None]
    assert (sidmill.load(tmp_path / "release").encode(anywhere) < [7, 25, 25]).all()


def test_add_names_more_items_than_the_codes_in_use_could(fit, clustered):
    parent = fit(clustered(10), {"model.codebook_sizes": [16, 8, 8]})
    assert parent.metrics["spare_codes"] == [12, 4, 5]
    full = add(parent, clustered(1014, seed=1))
    assert len(np.unique(full.ids, axis=0)) == 16 * 8 * 8
    assert full.metrics["spare_codes"] == [12, 4, 5]


@pytest.mark.parametrize("appended", [False, True], ids=["new items", "appended items"])
def test_a_retrain_on_a_grown_catalog_uses_more_codes_within_the_budget(small, appended):
    parent, vectors = small
    grown = add(parent, vectors)
    assert not [each for each in verdict(grown.metrics, [256] * 3).findings if "uses only" in each.text]
    previous = grown if appended else parent
    child = sidmill.fit(vectors, previous=previous, train={"epochs": 10}, release={"max_churn": 0.1})
    assert (child.ids[: len(previous)] != previous.ids).any(1).mean() <= 0.1
    assert all(np.less(child.metrics["spare_codes"], parent.metrics["spare_codes"]))
    more = np.subtract(child.metrics["codes_used"], parent.metrics["codes_used"])
    assert all(more >= ([0, 1, 1] if appended else [20, 60, 60]))  # old items move only where they gain by it


def test_a_run_starts_from_the_weights_of_a_smaller_catalogs(fit, clustered, tmp_path):
    first = fit(clustered(200), DEFAULT_SIZES, out=tmp_path / "first")
    init = {"path": str(next((tmp_path / "first.work").glob("*/checkpoints")).parent), "modules": ["network"]}
    second = fit(clustered(300), DEFAULT_SIZES | {"train.init": init})
    assert second.metrics["spare_codes"] == first.metrics["spare_codes"]


@pytest.mark.parametrize(("items", "kind", "least"), [(1000, "rqvae", 0.72), (400, "rqkmeans", 0.68)])
def test_a_part_of_a_real_catalog_is_far_above_chance_at_the_defaults(data, items, kind, least):
    vectors = np.load(data / "scientific/Scientific.emb-minilm-td.npy")
    vectors = vectors[np.random.default_rng(0).permutation(len(vectors))[:items]]
    assert sidmill.fit(vectors, model={"kind": kind}).metrics["neighbour_recall"] > least
