"""The diffusion planner at its small preset, in closed loop: on iPinYou's real auctions, and on the simulated market.

    SIDMILL_DATA=FOLDER python -m benchmarks.diffusion_planner

FOLDER holds `ipinyou`. The runs are kept in work/bench-diffusion_planner, so the same command resumes.
"""

import argparse
import json
import os
import statistics
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from sidmill.commands.train import train_recipe
from sidmill.recipes.diffusion_planner.evaluation import mean_score, over_target, play_one_plan
from sidmill.recipes.diffusion_planner.market import play
from sidmill.recipes.diffusion_planner.recipe import DiffusionPlanner
from sidmill.recipes.models import parse
from sidmill.storage import write_json

WORK = Path("work/bench-diffusion_planner")
SEEDS = (0, 1, 2)
ROWS = {
    "model": "planner",
    "pid_pacer": "tuned PID pacer",
    "fixed_multiplier": "tuned linear bid",
    "behaviour_cloning": "behaviour cloning",
    "logging_policies": "logging policies",
    "score_at_return_90": "one plan and no critic, asked for a return of 0.9",
    "score_at_return_10": "one plan and no critic, asked for 0.1",
    "critic_alone": "no plan: the critic chooses among 97 multipliers",
    "hindsight_score": "each day's best multiplier, in hindsight",
}
OTHERS = (
    *("budget_spent", "days_over_target_cpa", "pid_pacer_days_over_target_cpa"),
    *("over_if_asked_to_keep", "over_if_asked_to_exceed"),
    *("clicks", "pid_pacer_clicks", "fixed_multiplier_clicks", "cpu_seconds"),
)


@torch.no_grad()
def ablations(out: Path, values: dict[str, Any]) -> dict[str, float]:
    """The trained planner's parts, each alone on the test days."""
    prepared = max((out / "prepared").iterdir(), key=os.path.getmtime)
    recipe = DiffusionPlanner(parse(DiffusionPlanner, values, "params"), load_file(prepared))
    recipe.load_state_dict(load_file(out / "model.safetensors"))
    planner, days = recipe.planner, recipe.test
    grid = days.usual_multiplier[:, None] * torch.linspace(-1.2, 1.2, 97).exp()

    def critic_alone(states: torch.Tensor, *campaign: torch.Tensor) -> torch.Tensor:
        scores = planner.critic(states, planner.state_scale(states[:, -1]), *campaign, grid)
        return grid.gather(1, scores.argmax(1, keepdim=True))[:, 0]

    return {
        "critic_alone": mean_score(play(days, critic_alone)),
        "over_if_asked_to_keep": over_target(play_one_plan(planner, days, 0.9, 1), days),
        "over_if_asked_to_exceed": over_target(play_one_plan(planner, days, 0.9, 0), days),
    }


def score(market: str, path: str | None, seed: int) -> dict[str, float]:
    out, values, began = WORK / f"{market}-seed{seed}", {"seed": seed, "data": {"path": path}}, time.process_time()
    metrics = train_recipe("diffusion_planner", out, values)
    more = out / f"more-{metrics['fingerprint']}.json"  # the seconds are of the attempt that finished the run
    if not more.exists():
        write_json(more, {"cpu_seconds": time.process_time() - began} | ablations(out, values))
    headline = metrics["headline"]
    return {"model": headline["model"], **headline["baselines"], **metrics["details"], **json.loads(more.read_bytes())}


def spread(values: Sequence[float], form: str) -> str:
    return f"{statistics.mean(values):{form}} ± {statistics.stdev(values):{form.lstrip('+')}}"


def table(market: str, runs: Sequence[dict[str, float]]) -> Iterator[str]:
    """Each seed has days of its own, so the ratios within a seed vary less than the scores."""
    yield f"| policy | score on {market} | against the planner |"
    yield "|---|---|---|"
    for name, label in ROWS.items():
        gap = spread([run[name] / run["model"] - 1 for run in runs], "+.2%") if name != "model" else ""
        yield f"| {label} | {spread([run[name] for run in runs], '.4g')} | {gap} |"
    yield ""
    yield from (f"{name}: {spread([run[name] for run in runs], '.3g')}" for name in OTHERS if name in runs[0])
    yield ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.parse_args()
    if "SIDMILL_DATA" not in os.environ:
        parser.error("set SIDMILL_DATA")
    markets = {"ipinyou": str(Path(os.environ["SIDMILL_DATA"], "ipinyou", "2997.txt.gz")), "simulated": None}
    for market, path in markets.items():
        print(*table(market, [score(market, path, seed) for seed in SEEDS]), sep="\n", flush=True)


if __name__ == "__main__":
    main()
