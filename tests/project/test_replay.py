import json

from sidmill.catalog.demo import films
from sidmill.params import parse
from sidmill.project.replay import replay


def test_the_replay_follows_the_growing_catalog_within_the_budget(tmp_path):
    params = parse({"model": {"kind": "rqkmeans", "codebook_sizes": [16, 16, 16]}, "train": {"epochs": 3}})
    text = replay(params, tmp_path, years=[1996, 1997])
    rows = {(row["year"], row["way"]): row for row in json.loads((tmp_path / "replay.json").read_text())["rows"]}
    assert rows[1996, "budgeted"]["items"] < rows[1997, "budgeted"]["items"] < len(films(None))
    assert rows[1997, "frozen"]["churn"] == 0
    assert rows[1997, "budgeted"]["churn"] <= 0.05 < rows[1997, "from scratch"]["churn"]
    gap = rows[1997, "budgeted"]["neighbour_recall"] - rows[1997, "from scratch"]["neighbour_recall"]
    assert f"budgeted {gap:+.4f}" in text
    assert (tmp_path / "replay.png").read_bytes().startswith(b"\x89PNG")
