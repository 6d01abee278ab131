"""Store what commit 206f824 stores: `python make_206f824.py 206f824.tar.xz`, with that commit's src/ on PYTHONPATH."""

import json
import os
import shutil
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path

import mlflow
import numpy as np
import polars as pl

import sidmill
from sidmill import project
from sidmill.project import champion, scaffold

SMALL = {"model": {"codebook_sizes": [8, 8, 8]}, "train": {"epochs": 3}}


def catalog(vectors, rows):
    rows = list(rows)
    return pl.DataFrame({"id": [f"k{n}" for n in rows], "title": [f"Item {n}" for n in rows], "vector": vectors[rows]})


def log(rng):
    """80 users who each keep to one cluster. The items k150 to k155 are used by one more user alone."""
    rows = [(f"u{user}", f"k{user % 8 + 8 * n}") for user in range(80) for n in rng.choice(15, 8, replace=False)]
    rows += [("loner", f"k{n}") for n in range(150, 156)]
    return pl.DataFrame(rows, ["user", "item"], orient="row").with_columns(time=1_600_000_000 + pl.int_range(pl.len()))


def releases_and_recommender(vectors):
    """`child` retires five of `parent`'s items, adds twenty, moves some and pins three."""
    catalog(vectors, range(180)).write_parquet("parent.parquet")
    catalog(vectors, range(5, 200)).write_parquet("child.parquet")
    catalog(vectors, range(240)).write_parquet("grown.parquet")
    sidmill.fit("parent.parquet", "parent", **SMALL)
    release = {"max_churn": 0.2, "pinned": ["k10", "k11", "k12"]}
    child = sidmill.fit("child.parquet", "child", interactions="log.csv", previous="parent", release=release, **SMALL)
    assert child.metrics["moved"]
    model = sidmill.Recommender.fit("child", "log.csv", "recommender", params={"recommender.epochs": 4})
    histories = [[f"k{n}", f"k{n + 8}"] for n in range(8, 24)]
    Path("recommended.json").write_text(json.dumps({"histories": histories, "keys": model.recommend(histories)}))


def retrain(items):
    items.write_parquet("data/raw/items.parquet")
    pipeline = project.open_pipeline()
    stages = pipeline.stages()
    pipeline.reproduce("prepare", print)
    plan = project.plan_retrain()
    for stage in stages if plan.action == "train" else ():
        pipeline.reproduce(stage, print)
    project.promote(project.gate(plan))


def rolled_back_project(vectors):
    """Its second champion added the items k200 to k219, and was rolled back."""
    scaffold.create(Path("project"))
    shutil.copy("log.csv", "project/data/raw")
    os.chdir("project")
    params = Path("params.yaml").read_text()
    for old, new in {
        "path: null": "path: data/raw/items.parquet",
        "interactions: null": "interactions: data/raw/log.csv",
        "[256, 256, 256]\n": "[8, 8, 8]\n",
        "epochs: null": "epochs: 3",
        "keep: false": "keep: true",
        "max_drift: 0.01": "max_drift: 1\n  max_recall_loss: 1",
    }.items():
        params = params.replace(old, new)
    Path("params.yaml").write_text(params)
    retrain(catalog(vectors, range(200)))
    retrain(catalog(vectors, range(220)))
    champion.roll_back()

    mlflow.set_tracking_uri(f"sqlite:///{Path('mlflow.db').resolve()}")
    for name in ("sidmill", "sidmill-recommender"):
        mlflow.artifacts.download_artifacts(f"models:/{name}@champion", dst_path=f"../mlflow/{name}")
    os.chdir("..")
    shutil.copytree("project", os.environ.get("WHOLE_PROJECT") or tempfile.mkdtemp(), symlinks=True, dirs_exist_ok=True)
    for name in (".git", ".dvc/cache", ".dvc/tmp", "mlartifacts", "work", "data/assigned", "data/reports"):
        shutil.rmtree(Path("project", name))
    Path("project/mlflow.db").unlink()
    (wheel,) = Path("project/vendor").glob("*.whl")
    with zipfile.ZipFile(wheel) as whole:
        kept = {name: whole.read(name) for name in whole.namelist() if "/template/" in name or name.endswith(".yaml")}
    with zipfile.ZipFile(wheel, "w", zipfile.ZIP_DEFLATED) as cut:  # only the files that `init` generates from
        for name, content in kept.items():
            cut.writestr(name, content)


if __name__ == "__main__":
    archive = Path(sys.argv[1]).resolve()
    os.chdir(tempfile.mkdtemp())
    rng = np.random.default_rng(0)
    vectors = (rng.normal(size=(8, 8))[np.arange(240) % 8] + 0.4 * rng.normal(size=(240, 8))).astype("f4")
    log(rng).write_csv("log.csv")
    releases_and_recommender(vectors)
    rolled_back_project(vectors)

    def kept(entry):
        return None if entry.name.endswith(("__pycache__", ".work", "mlflow.db.lock")) else entry

    with tarfile.open(archive, "w:xz") as file:
        file.add(".", filter=kept)
