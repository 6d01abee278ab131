"""The trajectory recipe at its small preset: each ETH/UCY scene left out in turn, and the simulated crowds.

    SIDMILL_DATA=FOLDER python -m benchmarks.trajectory

FOLDER holds `eth_ucy`. The runs are kept in work/bench-trajectory, so the same command resumes.
"""

import argparse
import json
import os
import statistics
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from sidmill.commands.train import train_recipe
from sidmill.storage import write_json

WORK = Path("work/bench-trajectory")
SEEDS = (0, 1, 2)
SCENES = ("eth", "hotel", "univ", "zara1", "zara2")
SIMULATED = "simulated"
MODELS = {"model": 2, "model without graph layers": 0}
BASELINES = {"constant velocity": "constant_velocity_", "tuned velocity": "tuned_velocity_", "linear": "linear_"}

Scores = dict[tuple[int, str, int], dict[str, Any]]  # by graph layers, scene and seed


def score(layers: int, scene: str, seed: int, folder: Path) -> dict[str, Any]:
    out = WORK / f"{scene}-graph{layers}-seed{seed}"
    data = {} if scene == SIMULATED else {"path": str(folder), "test_scene": scene}
    began = time.process_time()
    metrics = train_recipe("trajectory", out, {"seed": seed, "data": data, "model": {"graph_layers": layers}})
    cost = out / f"seconds-{metrics['fingerprint']}.json"  # of the attempt that finished the run
    if not cost.exists():
        write_json(cost, {"seconds": time.process_time() - began})
    return metrics["details"] | json.loads(cost.read_bytes())


def cell(scores: Scores, layers: int, prefix: str, scenes: Sequence[str], spread: bool) -> str:
    """ADE / FDE, as the mean over the scenes and then over the seeds."""
    texts = []
    for metric in ("ade", "fde"):
        values = [statistics.mean(scores[layers, scene, seed][prefix + metric] for scene in scenes) for seed in SEEDS]
        texts.append(f"{statistics.mean(values):.3f}" + (f" ± {statistics.stdev(values):.3f}" if spread else ""))
    return " / ".join(texts)


def table(scores: Scores) -> Iterator[str]:
    yield f"| test scene | {' | '.join([*MODELS, *BASELINES])} |"
    yield "|---" * (1 + len(MODELS) + len(BASELINES)) + "|"
    for name, scenes in ({scene: [scene] for scene in SCENES} | {"**mean**": SCENES, SIMULATED: [SIMULATED]}).items():
        cells = [cell(scores, layers, "", scenes, True) for layers in MODELS.values()]
        cells += [cell(scores, 0, prefix, scenes, False) for prefix in BASELINES.values()]
        yield f"| {name} | {' | '.join(cells)} |"
    costs = [[run["seconds"] for key, run in scores.items() if key[0] == layers] for layers in MODELS.values()]
    yield f"| CPU seconds a run | {' | '.join(f'{statistics.median(each):.0f}' for each in costs)} | | | |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.parse_args()
    if "SIDMILL_DATA" not in os.environ:
        parser.error("set SIDMILL_DATA")
    folder = Path(os.environ["SIDMILL_DATA"]) / "eth_ucy"
    runs = [(layers, scene, seed) for seed in SEEDS for scene in (*SCENES, SIMULATED) for layers in MODELS.values()]
    print(*table({run: score(*run, folder) for run in runs}), sep="\n")


if __name__ == "__main__":
    main()
