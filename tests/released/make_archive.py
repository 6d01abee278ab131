"""Store one of everything with a released sidmill: `python make_archive.py CHECKOUT format-N.tar.gz`.

Run it with that checkout and its src/ on PYTHONPATH. format-1.tar.gz comes from commit 51cd8ec.
"""

import json
import os
import shutil
import string
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path

import mlflow
import numpy as np
import polars as pl
import torch
from sentence_transformers import SentenceTransformer
from transformers import BertConfig, BertModel, BertTokenizer

import sidmill

SMALL = {"model": {"codebook_sizes": [8, 8, 8]}, "train": {"epochs": 3}}


def run(*command, cwd="."):
    subprocess.run([sys.executable, "-m", *map(str, command)], cwd=cwd, check=True)


def text_releases(rng):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *string.ascii_lowercase]
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    with tempfile.TemporaryDirectory() as bare:
        BertTokenizer(vocab={word: index for index, word in enumerate(words)}).save_pretrained(bare)
        torch.manual_seed(0)
        BertModel(BertConfig(vocab_size=len(words), max_position_embeddings=128, **sizes)).save_pretrained(bare)
        SentenceTransformer(bare).save("encoder", create_model_card=False)
    titles = [" ".join(rng.choice(words[5:], 6)) for _ in range(140)]
    items = pl.DataFrame({"id": [f"k{n}" for n in range(140)], "title": titles})
    items[:120].write_csv("text.csv")
    items[5:130].write_csv("child.csv")
    items.write_csv("grown.csv")
    sidmill.fit("text.csv", "text", encoder={"name": "encoder", "precision": "float32"}, **SMALL)
    sidmill.fit("child.csv", "child", previous="text", train=SMALL["train"])


def matrix_release(vectors):
    np.save("vectors.npy", vectors)
    np.save("matrix.npy", vectors[:200])
    run("sidmill", "fit", "matrix.npy", "--out", "matrix", "--set=model.codebook_sizes=[8,8,8]", "--set=train.epochs=3")
    np.save("codes.npy", sidmill.load("matrix").encode(vectors))


def stopped_run(checkout):
    sys.path.insert(0, str(checkout / "tests/engine"))
    import toy

    result = sidmill.engine.train(toy.Line, toy.params({"every_steps": 7, "keep_newest": 3}), "runs")
    shutil.copy(result.last.weights_path, "finished.safetensors")
    shutil.rmtree(result.last.weights_path.parent)


def project(vectors):
    """With a champion, and with the recipe `trajectory` trained."""
    run("sidmill", "init", "project")
    keys = [f"item-{n}" for n in range(200)]
    pl.DataFrame({"id": keys, "vector": vectors[:200]}).write_parquet("project/data/raw/items.parquet")
    params = Path("project/params.yaml").read_text().replace("[256, 256, 256]", "[8, 8, 8]")
    params = params.replace("path: null", "path: data/raw/items.parquet").replace("epochs: null", "epochs: 3")
    Path("project/params.yaml").write_text(params)
    with Path("project/recipes/trajectory/params.yaml").open("a") as file:
        file.write("\ntrain: {steps: 4, batch_size: 16}\n")
    run("pipelines", "retrain", cwd="project")
    run("pipelines", "train", "--recipe", "trajectory", cwd="project")

    shutil.copytree("project/data/recipes/trajectory/models/best", "trajectory")
    shutil.copy("project/data/recipes/trajectory/reports/samples/input.json", "trajectory-input.json")
    example = json.loads(Path("trajectory-input.json").read_text())["inputs"]
    np.savez("trajectory-output.npz", **sidmill.recipes.load("trajectory")(example))
    mlflow.set_tracking_uri(f"sqlite:///{Path('project/mlflow.db').resolve()}")
    for name, alias in [("sidmill", "champion"), ("sidmill", "best-loss"), ("trajectory", "best")]:
        mlflow.artifacts.download_artifacts(f"models:/{name}@{alias}", dst_path=f"mlflow/{alias}")

    shutil.copytree("project", os.environ.get("WHOLE_PROJECT") or tempfile.mkdtemp(), symlinks=True, dirs_exist_ok=True)
    for name in (".git", ".prefect", ".dvc/cache", ".dvc/tmp", "mlartifacts", "work", "data/recipes"):
        shutil.rmtree(Path("project", name))
    Path("project/mlflow.db").unlink()
    (wheel,) = Path("project/vendor").glob("*.whl")
    with zipfile.ZipFile(wheel) as whole:
        kept = {name: whole.read(name) for name in whole.namelist() if "/template/" in name or name.endswith(".yaml")}
    with zipfile.ZipFile(wheel, "w") as cut:  # only the files that `init` generates from
        for name, content in kept.items():
            cut.writestr(name, content)


if __name__ == "__main__":
    checkout, archive = (Path(each).resolve() for each in sys.argv[1:])
    os.chdir(tempfile.mkdtemp())
    rng = np.random.default_rng(0)
    vectors = (rng.normal(size=(8, 8))[np.arange(240) % 8] + 0.4 * rng.normal(size=(240, 8))).astype("f4")
    text_releases(rng)
    matrix_release(vectors)
    stopped_run(checkout)
    project(vectors)
    left_out = ("__pycache__", "tensorboard", "text.work", "child.work")
    with tarfile.open(archive, "w:gz") as file:
        file.add(".", filter=lambda entry: None if Path(entry.name).name in left_out else entry)
