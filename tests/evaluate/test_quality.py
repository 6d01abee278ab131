import importlib.util
import json

import numpy as np
import polars as pl
import pytest
from scipy.spatial.distance import cdist

import sidmill
from sidmill.catalog.log import Log
from sidmill.evaluate import quality
from sidmill.ids import usage


def test_explained_variance_is_that_of_least_squares(clustered):
    vectors = clustered() + 50
    codes = np.abs(vectors[:, :3] * 3 - 150).astype(int) * 2  # odd codes are unused
    design = np.hstack([np.eye(column.max() + 1)[column] for column in codes.T])
    missed = vectors - design @ np.linalg.lstsq(design, vectors.astype(float))[0]
    expected = 1 - np.square(missed).mean(0).sum() / vectors.var(0).sum()
    assert quality.explained_variance(vectors, codes) == pytest.approx(expected, abs=1e-4)


def test_neighbour_recall_is_that_of_ranking_every_item(clustered):
    vectors = clustered(400)
    codes = (vectors[:, :3] > 0).astype(int)
    found = []
    for row, neighbours in enumerate(np.argsort(cdist(vectors, vectors, "cosine"))[:, 1:11]):
        shared = np.cumprod(codes == codes[row], 1).sum(1)
        others = np.delete(shared, row)
        found += [np.clip((100 - (others > shared[n]).sum()) / (others == shared[n]).sum(), 0, 1) for n in neighbours]
    assert quality.neighbour_recalls(vectors, codes).mean() == pytest.approx(np.mean(found))


def test_the_neighbours_of_a_large_search_are_those_of_brute_force(clustered, monkeypatch):
    monkeypatch.setattr(quality, "LARGE_SEARCH", 0)
    monkeypatch.setattr(quality, "BLOCK", 256)
    vectors, queries = clustered(2000, 64), np.arange(0, 2000, 10)
    expected = np.argsort(cdist(vectors[queries], vectors, "cosine"))[:, 1:11]
    found = quality.neighbour_pairs(vectors, queries)[1].reshape(-1, 10)
    np.testing.assert_array_equal(np.sort(found), np.sort(expected))


def test_figures_from_samples_lie_within_their_margins(clustered, monkeypatch):
    vectors = clustered(4000)
    codes = np.abs(vectors[:, :3] * 20).astype(int)
    whole = quality.score(vectors, codes)
    assert "neighbour_recall_margin" not in whole
    for name, value in {"QUERIES": 400, "FITTED": 1000, "FITTED_PER_TOKEN": 1}.items():
        monkeypatch.setattr(quality, name, value)
    sampled = quality.score(vectors, codes)
    assert 0 < abs(sampled["neighbour_recall"] - whole["neighbour_recall"]) < sampled["neighbour_recall_margin"] < 0.05
    assert 0 < abs(sampled["explained_variance"] - whole["explained_variance"]) < 0.015


def test_usage_counts_collisions_codes_and_perplexity():
    found = usage(np.array([[0, 5], [0, 5], [3, 5], [3, 1]]))
    assert found == {"items": 4, "collision_rate": 0.25, "codes_used": [2, 2], "perplexity": [2, round(4 / 3**0.75, 2)]}


def test_defaults_beat_level_by_level_kmeans_and_the_figures_are_the_reference_scorers(data, tmp_path):
    path, inter = data / "scientific/Scientific.emb-minilm-td.npy", data / "scientific/Scientific.inter.json"
    release = sidmill.fit(path, tmp_path / "out", interactions=inter, prepare={"collaborative_weight": 0})
    assert release.metrics["explained_variance"] > 0.614
    assert release.metrics["neighbour_recall"] > 0.606

    if not (script := data.parent / "tools/score_ids.py").exists():
        pytest.skip("the reference scorer is not beside the data")
    spec = importlib.util.spec_from_file_location("score_ids", script)
    spec.loader.exec_module(scorer := importlib.util.module_from_spec(spec))
    codes = scorer.as_codes(scorer.read_index(tmp_path / "out/index.json"))
    expected = scorer.score(np.load(path).astype("f4"), codes)
    expected["next_item_recall"] = scorer.next_item_recall(json.loads(inter.read_bytes()), codes)
    for name, value in expected.items():
        assert release.metrics[name] == pytest.approx(value, abs=3e-4), name


def test_next_item_recall_takes_each_users_last_pair():
    codes = np.arange(1000)[:, None] // 50
    interactions = Log.from_events(
        pl.DataFrame({"user": [0, 0, 0, 1, 1, 2, 3, 3], "item": [900, 1, 2, 1, 900, 901, 5, 5]})
    )
    assert quality.next_item_recall(interactions, codes) == pytest.approx((1 + 51 / 950) / 2)
