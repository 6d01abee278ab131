"""The pipeline's stages and the retrain's gate, in this process, on a catalog with sources and a prefix column."""

import json
import shutil

import numpy as np
import polars as pl
from projects import REPOSITORY

import sidmill
from sidmill.project import layout
from sidmill.project.retrain import gate, plan_retrain
from sidmill.project.semantic_ids import SemanticIdsPipeline
from sidmill.release.release import load_predictor


def test_prefixes_and_the_guard_on_retiring_hold_in_a_project(clustered, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(layout, "open_trackers", lambda params, tags: [])
    shutil.copy(REPOSITORY / "dvc.yaml", tmp_path)
    (tmp_path / ".dvc").mkdir()
    columns = {"id": range(200), "kind": ["Hats", "Bags"] * 100, "price": np.arange(200.0), "clip": clustered(200)}
    params = {
        "data": {"path": "items.parquet", "sources": {"clip": 1, "price": 0.1}},
        "model": {"codebook_sizes": [16, 16]},
        "train": {"epochs": 2},
        "release": {"max_churn": 0},
        "retrain": {"max_drift": 1},
    }

    def run(catalog, *stages):
        catalog.write_parquet("items.parquet")
        (tmp_path / "params.yaml").write_text(json.dumps(params))
        if "prepare" in stages:
            shutil.rmtree(layout.PREPARED, ignore_errors=True)
        for stage in stages:
            getattr(SemanticIdsPipeline(), f"_{stage}")()

    run(catalog := pl.DataFrame(columns), "prepare")
    params["model"]["prefix_columns"] = ["kind"]  # for which DVC does not run prepare again
    run(catalog, "train", "assign")
    first = sidmill.load(layout.ASSIGNED)
    assert first.ids[:, 0].tolist() == [1, 0] * 100
    assert (
        load_predictor(tmp_path / "data/models/best-loss")(catalog[:4]).tolist() == first.encode(catalog[:4]).tolist()
    )

    first.save("first")
    params["release"]["previous"] = "first"
    run(catalog.with_columns(kind=pl.Series(["Shoes", "Bags"] * 100)), "prepare")
    outcome = gate(plan_retrain())
    assert outcome.status == "promoted"
    assert "0 added, 0 retired, 100 edited, 100 moved" in outcome.message
    assert outcome.release.ids[:, 0].tolist() == [2, 0] * 100

    run(catalog[:100], "prepare")
    outcome = gate(plan_retrain())
    assert (outcome.status, "50.0% retired, where release.max_retired" in outcome.message) == ("refused", True)
