"""Store tiny trained models with a released sidmill: `python make_planner_and_trajectory.py ARCHIVE.tar.gz`.

Run it with that checkout's src/ on PYTHONPATH. planner-and-trajectory-1.tar.gz comes from commit 51cd8ec.
"""

import json
import os
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
from sidmill.training import train_recipe

from sidmill import recipes

TRAIN = {"steps": 20, "batch_size": 16, "lr": 0.02, "warmup_steps": 0, "ema": None}
NETWORK = {"embedding": 4, "encoder": 4, "decoder": 4, "head_width": 2}
PLANNER = {
    "data": {"episodes": 8, "validation": 2, "test": 2},
    "model": {"history": 2, "horizon": 2, "width": 4, "levels": [1, 1]},
    "plan": {"temperature": 0.5},
}
MODELS = {
    "planner": ("diffusion_planner", PLANNER),
    "pedestrians": ("trajectory", {"data": {"episodes": 10}, "model": NETWORK}),
    "vehicles": ("trajectory", {"data": {"path": "road.csv"}, "model": NETWORK}),
}

if __name__ == "__main__":
    archive = Path(sys.argv[1]).resolve()
    os.chdir(tempfile.mkdtemp())
    rows = [
        f"{car},{t},{12 * (car % 3)},{4 * t + 0.001 * car * t * t},{car % 3}" for car in range(9) for t in range(90)
    ]
    Path("road.csv").write_text("\n".join(["Vehicle_ID,Frame_ID,Local_X,Local_Y,Lane_ID", *rows]))
    with tarfile.open(archive, "w:gz") as file:
        for name, (recipe, params) in MODELS.items():
            train_recipe(recipe, name, params | {"train": TRAIN})
            example = json.loads(Path(name, "samples/input.json").read_text())["inputs"]
            np.savez(f"{name}/output.npz", **recipes.load(name)(example))
            for kept in ("model.json", "model.safetensors", "metrics.json", "samples/input.json", "output.npz"):
                file.add(f"{name}/{kept}")
