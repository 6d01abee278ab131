"""Mean vertex error of `body_vae` and its baselines: on actions that training never saw, and on the mannequin.

    SIDMILL_DATA=FOLDER python -m benchmarks.body_vae [--seeds 3] [mocap] [mannequin]

FOLDER holds `mocap`. The runs stay in work/bench-body_vae, so the same command resumes. A seed changes the training
and the scanner's noise, and the mannequin's motion.
"""

import argparse
import json
import os
import statistics
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from sidmill.commands.train import train_recipe
from sidmill.engine.run import Record, Run
from sidmill.engine.tracker import Tracker
from sidmill.storage import write_json

WORK = Path("work/bench-body_vae")
ROWS = {
    "model": ("`body_vae`", "pose and latent"),
    "linear_pose_root_pca": ("linear correctives, and PCA in the root's frame", "pose and latent"),
    "linear_pose_pca": ("linear pose correctives, and PCA of their residual", "pose and latent"),
    "pca": ("PCA of the unskinned offsets", "pose and latent"),
    "pose_alone": ("`body_vae` with the latent at zero", "pose"),
    "linear_pose_alone": ("linear pose correctives", "pose"),
    "skinning": ("skinning alone", "pose"),
}


class FromScratch(Tracker):
    """Whether this process trained the run from its first step."""

    seen = False

    def start(self, run: Run, history: Sequence[Record]) -> None:
        self.seen = not history


def score(data: str, seed: int) -> dict[str, Any]:
    out, whole, began = WORK / f"{data}-seed{seed}", FromScratch(), time.process_time()
    values = {"seed": seed, "data.path": str(Path(os.environ["SIDMILL_DATA"], data)) if data == "mocap" else None}
    metrics = train_recipe("body_vae", out, values, trackers=[whole])
    clock = out / f"seconds-{metrics['fingerprint']}.json"
    if whole.seen:
        write_json(clock, time.process_time() - began)
    seconds = json.loads(clock.read_bytes()) if clock.exists() else None
    headline = metrics["headline"]
    return {"model": headline["model"], **headline["baselines"], **metrics["details"], "seconds": seconds}


def spread(values: list[float], digits: int) -> str:
    return f"{statistics.mean(values):.{digits}f}" + (f" ± {statistics.stdev(values):.{digits}f}" if values[1:] else "")


def report(runs: Sequence[dict[str, Any]]) -> None:
    print("| method | mesh made from | vertex error, mm | against linear correctives and PCA |\n|---|---|---|---|")
    for key, (name, inputs) in ROWS.items():
        share = statistics.mean(run[key] / run["linear_pose_pca"] - 1 for run in runs)
        print(f"| {name} | {inputs} | {spread([run[key] for run in runs], 3)} | {share:+.1%} |")
    print(f"\nRoot mean square of the held-out latents: {spread([run['latent_rms'] for run in runs], 2)}")
    if seconds := [run["seconds"] for run in runs if run["seconds"]]:
        print(f"CPU seconds a seed, all stages: {statistics.mean(seconds):.0f}, threads: {torch.get_num_threads()}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", nargs="*", default=["mocap", "mannequin"])
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    if "mocap" in arguments.data and "SIDMILL_DATA" not in os.environ:
        parser.error("set SIDMILL_DATA")
    for data in arguments.data:
        print(f"\n{data}\n")
        report([score(data, seed) for seed in range(arguments.seeds)])


if __name__ == "__main__":
    main()
