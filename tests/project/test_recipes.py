"""`make train RECIPE=name`, with real DVC, Prefect and MLflow."""

import re

import numpy as np

from sidmill import recipes
from sidmill.tracking import registry
from sidmill.tracking.store import Store

PARAMS = """
seed: 0
preset: small
data: {{path: {path}}}
train: {{steps: 12, batch_size: 16}}
"""


def write_tracks(path, speed):
    rows = [(10 * t, agent, speed * t, agent + np.sin(t / 10)) for t in range(400) for agent in range(3)]
    np.savetxt(path, rows, delimiter="\t", fmt="%g")


def test_a_recipe_runs_through_the_flow_apart_from_semantic_ids(project, tmp_path):
    write_tracks(tmp_path / "plaza.txt", 0.5)
    (project / "recipes/trajectory/params.yaml").write_text(PARAMS.format(path=tmp_path / "plaza.txt"))
    output = project.run("make", "train", "RECIPE=trajectory")
    assert re.findall(r"Running stage '.+:(\w+)'", output) == ["prepare", "train", "evaluate", "prune"]

    store, reports = Store(project.folder, "trajectory"), "data/recipes/trajectory/reports"
    headline = project.read(f"{reports}/metrics.json")["headline"]
    with store.open() as client:
        run = client.get_run(registry.aliased(store, "best").run_id)
        pictures = client.list_artifacts(run.info.run_id, "pictures")
    assert (run.info.status, run.data.metrics[f"test/{headline['metric']}"]) == ("FINISHED", headline["model"])
    assert pictures
    predict = recipes.load(project / "data/recipes/trajectory/models/best")
    predicted = predict(project.read(f"{reports}/samples/input.json")["inputs"])
    assert [np.isfinite(each).all() for each in predicted.values()] == [True] * 3

    write_tracks(tmp_path / "plaza.txt", 0.6)
    assert "recipes/trajectory/linked" in project.run("dvc", "status")
    assert "Running stage" not in project.run("dvc", "repro")
    assert 'Did you mean "trajectory"' in project.run("make", "train", "RECIPE=trajectry", status=2)
