import json
import re
from pathlib import Path

import numpy as np

import sidmill
from examples import finetune

MANUAL = (Path(__file__).parents[2] / "docs/language-models.md").read_text()


def test_the_manuals_code_trains_with_trl_on_the_export_as_it_is(shop, tiny, run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    for part in tiny("gpt2"):
        part.save_pretrained("distilbert/distilgpt2")  # a folder comes before the hub's model of that name
    release, names = sidmill.load(shop), {}
    release.save("v1")
    run("export", "v1", "--format", "sft", "--out", "data")
    exec("".join(re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL)), names)

    assert list(names["data"]) == ["train", "validation", "test"]
    (state,) = (json.loads(path.read_bytes()) for path in Path("run").glob("*/trainer_state.json"))
    losses = [entry["loss"] for entry in state["log_history"]]
    assert losses[-1] < losses[0]
    for history, keys, sampled in zip(names["cases"]["history"], names["keys"], names["sampled"], strict=True):
        assert len(set(keys)) == 10
        assert sampled
        assert {*keys, *sampled} <= set(release.keys) - set(history)
    assert set(names["best"]) <= set(release.keys)


def test_the_example_learns_to_follow_a_cluster_and_carries_that_over(tiny, tmp_path):
    rng, clusters = np.random.default_rng(0), np.arange(96) % 8
    np.save(tmp_path / "Shop.npy", 10 * np.eye(8)[clusters] + rng.normal(size=(96, 8)))
    titles = {n: {"title": f"thing {cluster}"} for n, cluster in enumerate(clusters)}
    users = {n: (8 * rng.choice(12, 6, replace=False) + n % 8).tolist() for n in range(240)}
    params = {"model": {"kind": "rqkmeans", "codebook_sizes": [8, 4, 8]}, "train": {"epochs": 1}}
    for name, content in {"Shop.item.json": titles, "Shop.inter.json": users, "params.yaml": params}.items():
        (tmp_path / name).write_text(json.dumps(content))
    for part in tiny("gpt2"):
        part.save_pretrained(tmp_path / "gpt2")

    options = [
        f"--model={tmp_path}/gpt2",
        f"--params={tmp_path}/params.yaml",
        "--epochs=20",
        "--lr=0.01",
        "--users=100",
    ]
    finetune.main([str(tmp_path), str(tmp_path / "out"), *options])
    results = json.loads((tmp_path / "out/results.json").read_bytes())
    assert all(figures["real"] == 1 for figures in results.values())
    for stage in ("fine-tuned", "retrained IDs", "updated"):
        assert results[stage]["recall_10"] > 0.6 > 2 * results[stage]["popularity"]
    assert results["updated, new and moved"]["recall_10"] > 0.6
