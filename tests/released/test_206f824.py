"""All that commit 206f824 stored opens whole, and its lineages go on with no ID given twice."""

import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import sidmill
from sidmill.params import parse, read_file
from sidmill.project import champion
from sidmill.release.diff import diff
from sidmill.release.ledger import related

pytestmark = pytest.mark.usefixtures("released_2")


def owners(release):
    return {release[key]: key for key in release}


@pytest.mark.parametrize("name", ["parent", "child", "project/releases/champion"])
def test_a_release_opens_whole_and_saves_to_the_same_bytes(name):
    release, index = sidmill.load(name), json.loads(Path(name, "index.json").read_text())
    assert {key: release.tokens(key) for key in release} == index
    release.save("copy")
    assert {file.name: file.read_bytes() for file in Path("copy").iterdir()} == {
        file.name: file.read_bytes() for file in Path(name).iterdir()
    }


def test_the_command_that_made_a_release_finds_it_done():
    small = {"model": {"codebook_sizes": [8, 8, 8]}, "train": {"epochs": 3}}
    assert sidmill.fit("parent.parquet", "parent", **small).name == sidmill.load("parent").name


def test_the_ids_that_its_moves_vacated_stay_reserved_and_its_pins_hold():
    parent, child = sidmill.load("parent"), sidmill.load("child")
    vectors = dict(pl.read_parquet("parent.parquet").select("id", "vector").iter_rows())
    moved = [key for key in parent if key in child and parent[key] != child[key]]
    copies = sidmill.add(child, np.array([vectors[key] for key in moved]), keys=[f"copy of {key}" for key in moved])
    retrained = sidmill.fit("grown.parquet", previous=child, train={"epochs": 2}, release={"max_churn": 1})
    for release in (copies, retrained):
        assert all(owners(parent).get(codes, key) == key for codes, key in owners(release).items())
        assert diff(child, release)["edited"] == 0
        assert release.manifest["pinned"] == ["k10", "k11", "k12"]
        assert related(parent, release)


def test_a_rolled_back_project_reserves_what_its_abandoned_champion_served(monkeypatch):
    monkeypatch.chdir("project")
    current = champion.champion()
    (path,) = champion.to_reserve(current.name)
    assert len(sidmill.load(path)) == len(current) + 20


def test_models_predict_through_mlflow():
    from mlflow.pyfunc import load_model

    vectors = pl.read_parquet("grown.parquet")["vector"].to_numpy()
    codes = load_model("mlflow/sidmill").predict(vectors)
    assert (codes == sidmill.load("project/releases/champion").encode(vectors)).all()
    expected = sidmill.Recommender.load("project/releases/recommender").recommend([["k8", "k16"]])
    assert load_model("mlflow/sidmill-recommender").predict([["k8", "k16"]]) == expected


def test_a_params_file_means_what_it_meant():
    params = parse(read_file(Path("project/params.yaml")))
    assert (params.model.codebook_sizes, params.train.epochs, params.retrain.max_drift) == ((8, 8, 8), 3, 1)
