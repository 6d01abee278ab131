import json

import numpy as np

from examples import finetune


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
