"""Store tiny models of `dense_descriptors` and `body_vae`: `python make_vision_models.py vision-1.tar.gz`.

Run it with the src/ of commit 51cd8ec on PYTHONPATH. For vision-2.tar.gz use that of 206f824, and import `train_recipe`
from sidmill.commands.train. Each model comes with an input and what it predicted.
"""

import os
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
from sidmill.training import train_recipe
from skimage import data, transform

from sidmill.recipes import load

PARAMS = {
    "dense_descriptors": {
        "data": {"max_side": 96, "crop": 32, "warps": 1},
        "model": {"width": 16, "depth": 1},
        "loss": {"memory": 4},
        "match": {"rotations": 6, "max_zoom": 1.4, "scales": [1, 0.5], "refine": 3},
        "train": {"steps": 80, "warmup_steps": 3},
    },
    "body_vae": {
        "data": {"frames": 60, "vertices": 200},
        "model": {"latent": 2, "width": 8, "basis": 4, "joint_features": 2},
        "train": {"steps": 30, "batch_size": 8, "warmup_steps": 2},
    },
}

if __name__ == "__main__":
    archive = Path(sys.argv[1]).resolve()
    os.chdir(tempfile.mkdtemp())
    for name, params in PARAMS.items():
        train_recipe(name, name, params)
    image, capture = data.astronaut()[:400:4, :480:4], np.load("body_vae/samples/example.npz")
    turned = transform.rotate(image, 70, preserve_range=True).astype(np.uint8)
    inputs = {
        "dense_descriptors": {"image1": image, "image2": turned[10:, 10:]},
        "body_vae": {"poses": capture["poses"][:2], "vertices": capture["vertices"][:2]},
    }
    with tarfile.open(archive, "w:gz") as file:
        for name, given in inputs.items():
            np.savez(f"{name}/input.npz", **given)
            np.savez(f"{name}/output.npz", **load(name)(given))
            for kept in ("model.json", "model.safetensors", "input.npz", "output.npz"):
                file.add(f"{name}/{kept}")
