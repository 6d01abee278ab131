"""The diffusion planner at its small preset: closed-loop scores on fresh days of the simulator.

    python -m benchmarks.diffusion_planner

It needs no outside data. The runs are kept in work/bench-diffusion_planner, so the same command resumes.
"""

import argparse
import json
import statistics
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from sidmill.commands.train import train_recipe
from sidmill.storage import write_json

WORK = Path("work/bench-diffusion_planner")
SEEDS = (0, 1, 2)
ROWS = {
    "score_at_return_90": "planner, asked for 0.9",
    "score_at_return_70": "planner, asked for 0.7",
    "score_at_return_50": "planner, asked for 0.5",
    "score_at_return_10": "planner, asked for 0.1",
    "logging_policies": "logging policies",
    "behaviour_cloning": "behaviour cloning",
    "fixed_multiplier": "best fixed multiplier",
    "pid_pacer": "PID pacer",
    "hindsight_score": "each day's best multiplier, in hindsight",
}


def score(seed: int) -> dict[str, float]:
    out, began = WORK / f"seed{seed}", time.process_time()
    metrics = train_recipe("diffusion_planner", out, {"seed": seed})
    cost = out / f"seconds-{metrics['fingerprint']}.json"  # of the attempt that finished the run
    if not cost.exists():
        write_json(cost, {"seconds": time.process_time() - began})
    headline = metrics["headline"]
    return {"model": headline["model"], **headline["baselines"], **metrics["details"], **json.loads(cost.read_bytes())}


def spread(values: Sequence[float], form: str) -> str:
    return f"{statistics.mean(values):{form}} ± {statistics.stdev(values):{form.lstrip('+')}}"


def table(runs: Sequence[dict[str, float]]) -> Iterator[str]:
    """Each seed has days of its own, so the differences within a seed vary less than the scores."""
    yield "| policy | score | difference from the first row |"
    yield "|---|---|---|"
    for name, label in ROWS.items():
        differences = [run[name] - run["model"] for run in runs]
        gap = spread(differences, "+.1f") if any(differences) else ""
        yield f"| {label} | {spread([run[name] for run in runs], '.1f')} | {gap} |"
    yield ""
    for name, form in (("budget_spent", ".1%"), ("days_over_target_cpa", ".1%"), ("seconds", ".0f")):
        yield f"{name.replace('_', ' ').replace('seconds', 'CPU seconds')}: {spread([run[name] for run in runs], form)}"


def main() -> None:
    argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter).parse_args()
    print(*table([score(seed) for seed in SEEDS]), sep="\n")


if __name__ == "__main__":
    main()
