"""The trajectory recipe at its small preset: on the highway US-101, and with each ETH/UCY scene left out in turn.

    SIDMILL_DATA=FOLDER python -m benchmarks.trajectory [--seeds 3] [us101] [eth_ucy]

FOLDER holds `ngsim` and `eth_ucy`. The runs are kept in work/bench-trajectory, so the same command resumes.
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
DATA = {  # the path, the scenes to leave out, and the figures of the single path
    "us101": ("ngsim/us101.parquet", [None], [f"rmse_{second}s" for second in range(1, 6)]),
    "eth_ucy": ("eth_ucy", ["eth", "hotel", "univ", "zara1", "zara2"], ["ade", "fde"]),
}
PATHS = {
    "model": "",
    "linear": "linear_",
    "tuned velocity": "tuned_velocity_",
    "constant velocity": "constant_velocity_",
}
FUTURES = {"model": "", "clustered errors": "clustered_"}

Run = dict[str, float]


def score(path: Path, scene: str | None, seed: int) -> Run:
    out, began = WORK / f"{scene or path.stem}-seed{seed}", time.process_time()
    metrics = train_recipe("trajectory", out, {"seed": seed, "data": {"path": str(path), "test_scene": scene}})
    cost = out / f"seconds-{metrics['fingerprint']}.json"  # of the attempt that finished the run
    if not cost.exists():
        write_json(cost, {"seconds": time.process_time() - began})
    return metrics["details"] | json.loads(cost.read_bytes())


def table(runs: Mapping[str, Sequence[Run]], columns: Mapping[str, str], metrics: Sequence[str]) -> Iterator[str]:
    def cell(scenes: Sequence[str], prefix: str, metric: str) -> str:
        """The mean over the scenes, and then over the seeds."""
        values = [
            statistics.mean(run[prefix + metric] for run in seed) for seed in zip(*map(runs.get, scenes), strict=True)
        ]
        spread = f" ± {statistics.stdev(values):.3f}" if len(values) > 1 and not prefix else ""
        return f"{statistics.mean(values):.3f}{spread}"

    yield f"\n{' / '.join(metrics)}\n\n| test scene | {' | '.join(columns)} |"
    yield "|---" * (1 + len(columns)) + "|"
    rows = {scene: [scene] for scene in runs} | ({"**mean**": list(runs)} if len(runs) > 1 else {})
    for name, scenes in rows.items():
        cells = [" / ".join(cell(scenes, prefix, metric) for metric in metrics) for prefix in columns.values()]
        yield f"| {name} | {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", nargs="*", default=list(DATA))
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    if "SIDMILL_DATA" not in os.environ:
        parser.error("set SIDMILL_DATA")
    for name in arguments.data:
        path, scenes, metrics = DATA[name]
        path = Path(os.environ["SIDMILL_DATA"], path)
        runs = {scene or name: [score(path, scene, seed) for seed in range(arguments.seeds)] for scene in scenes}
        print(*table(runs, PATHS, metrics), *table(runs, FUTURES, ("min_ade", "min_fde", "brier_min_fde")), sep="\n")
        seconds = statistics.median(run["seconds"] for each in runs.values() for run in each)
        print(f"\nCPU seconds a run: {seconds:.0f}", flush=True)


if __name__ == "__main__":
    main()
