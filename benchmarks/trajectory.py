"""The trajectory recipe at its small preset, with each ETH/UCY scene left out in turn.

    SIDMILL_DATA=FOLDER python -m benchmarks.trajectory

For each scene, the settings are those that do best on the other recordings' validation windows with the first seed.
FOLDER holds `eth_ucy`. The runs are kept in work/bench-trajectory, so the same command resumes.
"""

import argparse
import json
import os
import statistics
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from sidmill.commands.train import train_recipe
from sidmill.storage import write_json

WORK = Path("work/bench-trajectory")
SEEDS = (0, 1, 2)
SCENES = ("eth", "hotel", "univ", "zara1", "zara2")
SETTINGS = {
    "default": {},
    "unaugmented": {"augment": {"scale": 1, "noisy_share": 0}},
    "graphless": {"model": {"graph_layers": 0}},
}
PATHS = {
    "model": "",
    "constant velocity": "constant_velocity_",
    "tuned velocity": "tuned_velocity_",
    "linear": "linear_",
}
FUTURES = {"model": "", "clustered errors": "clustered_"}

Run = dict[str, float]


def score(scene: str, settings: str, seed: int, folder: Path) -> Run:
    out, began = WORK / f"{scene}-{settings}-seed{seed}", time.process_time()
    values = {"seed": seed, "data": {"path": str(folder), "test_scene": scene}, **SETTINGS[settings]}
    metrics = train_recipe("trajectory", out, values)
    cost = out / f"seconds-{metrics['fingerprint']}.json"  # of the attempt that finished the run
    if not cost.exists():
        write_json(cost, {"seconds": time.process_time() - began})
    validation = metrics["best"]["best-error"]["metrics"]["error"]
    return metrics["details"] | json.loads(cost.read_bytes()) | {"validation": validation}


def chosen_runs(scene: str, folder: Path) -> list[Run]:
    tried = {name: score(scene, name, SEEDS[0], folder) for name in SETTINGS}
    best = min(tried, key=lambda name: tried[name]["validation"])
    figures = ", ".join(f"{name} {run['validation']:.3f} ({run['ade']:.3f})" for name, run in tried.items())
    print(f"{scene}: chose {best}. ADE on validation (and on the test): {figures}", flush=True)
    return [tried[best], *(score(scene, best, seed, folder) for seed in SEEDS[1:])]


def table(runs: Mapping[str, Sequence[Run]], columns: Mapping[str, str], metrics: Sequence[str]) -> Iterator[str]:
    def cell(scenes: Sequence[str], prefix: str, metric: str) -> str:
        """The mean over the scenes, and then over the seeds."""
        values = [
            statistics.mean(run[prefix + metric] for run in seed) for seed in zip(*map(runs.get, scenes), strict=True)
        ]
        return f"{statistics.mean(values):.3f}" + ("" if prefix else f" ± {statistics.stdev(values):.3f}")

    yield f"\n{' / '.join(metrics)}\n\n| test scene | {' | '.join(columns)} |"
    yield "|---" * (1 + len(columns)) + "|"
    for name, scenes in ({scene: [scene] for scene in SCENES} | {"**mean**": SCENES}).items():
        cells = [" / ".join(cell(scenes, prefix, metric) for metric in metrics) for prefix in columns.values()]
        yield f"| {name} | {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.parse_args()
    if "SIDMILL_DATA" not in os.environ:
        parser.error("set SIDMILL_DATA")
    runs = {scene: chosen_runs(scene, Path(os.environ["SIDMILL_DATA"]) / "eth_ucy") for scene in SCENES}
    print(*table(runs, PATHS, ("ade", "fde")), *table(runs, FUTURES, ("min_ade", "min_fde", "brier_min_fde")), sep="\n")
    print(f"\nCPU seconds a run: {statistics.median(run['seconds'] for each in runs.values() for run in each):.0f}")


if __name__ == "__main__":
    main()
