"""The diffusion planner at its small preset, in closed loop: on iPinYou's real auctions, and on the simulated market.

    SIDMILL_DATA=FOLDER python -m benchmarks.diffusion_planner [--narrow]

FOLDER holds `ipinyou`. The runs are kept in work/bench-diffusion_planner, so the same command resumes. With --narrow,
it trains one seed on a simulated log in which every bidder stays near the usual multiplier.
"""

import argparse
import json
import os
import statistics
import time
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from sidmill import engine
from sidmill.commands.train import train_recipe
from sidmill.recipes.diffusion_planner.baselines import PID, pace, tuned
from sidmill.recipes.diffusion_planner.evaluation import mean_score, over_target, play_one_plan, play_planner
from sidmill.recipes.diffusion_planner.market import Accounts, Days, draw_days, play
from sidmill.recipes.diffusion_planner.params import STEPS
from sidmill.recipes.diffusion_planner.planner import Planner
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
GRID = torch.linspace(-1.2, 1.2, 97).exp()  # times the usual multiplier
NARROW = 0.03  # the spread of the log multiplier, between days and between steps
OTHERS = (
    *("budget_spent", "days_over_target_cpa", "pid_pacer_days_over_target_cpa"),
    *("over_if_asked_to_keep", "over_if_asked_to_exceed"),
    *("clicks", "pid_pacer_clicks", "fixed_multiplier_clicks", "cpu_seconds"),
)


def critic_alone(planner: Planner, days: Days, grid: torch.Tensor) -> float:
    def policy(states: torch.Tensor, *campaign: torch.Tensor) -> torch.Tensor:
        scores = planner.critic(states, planner.state_scale(states[:, -1]), *campaign, grid)
        return grid.gather(1, scores.argmax(1, keepdim=True))[:, 0]

    return mean_score(play(days, policy))


def narrow() -> dict[str, float]:
    def timid(days: Days) -> Accounts:
        level, jitter = NARROW * torch.randn(len(days), 1), (NARROW * torch.randn(len(days), 1, STEPS)).exp()
        return pace(days, {"level": level}, days, jitter)

    torch.manual_seed(0)
    params = DiffusionPlanner.Params()
    train, validation, test = map(draw_days, (params.data.episodes, params.data.validation, params.data.test))
    bids = timid(train).multipliers
    log = play(train, lambda states, *_: bids[states.shape[1] - 1][:, 0])
    build = partial(
        DiffusionPlanner, prepared=log.named("train.") | validation.named("validation.") | test.named("test.")
    )
    recipe = build(params).eval().requires_grad_(False)
    recipe.load_state_dict(engine.train(build, params, WORK, identity={"narrow": NARROW}).best["best-score"].weights())
    planner, grid = recipe.planner, test.usual_multiplier[:, None] * GRID
    return {
        "planner": mean_score(play_planner(planner, test)),
        "the critic on a grid": critic_alone(planner, test, grid),
        "the critic on the part of it that the log covers": critic_alone(planner, test, grid[:, 45:52]),
        "one plan and no critic": mean_score(play_one_plan(planner, test, 0.9)),
        "logging policies": mean_score(timid(test)),
        "tuned PID pacer": mean_score(tuned(PID, validation)(test)),
    }


@torch.no_grad()
def ablations(out: Path, values: dict[str, Any]) -> dict[str, float]:
    """The trained planner's parts, each alone on the test days."""
    prepared = max((out / "prepared").iterdir(), key=os.path.getmtime)
    recipe = DiffusionPlanner(parse(DiffusionPlanner, values, "params"), load_file(prepared))
    recipe.load_state_dict(load_file(out / "model.safetensors"))
    planner, days = recipe.planner, recipe.test
    return {
        "critic_alone": critic_alone(planner, days, days.usual_multiplier[:, None] * GRID),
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
    parser.add_argument("--narrow", action="store_true")
    if parser.parse_args().narrow:
        print(*(f"| {name} | {value:.1f} |" for name, value in narrow().items()), sep="\n")
        return
    if "SIDMILL_DATA" not in os.environ:
        parser.error("set SIDMILL_DATA")
    markets = {"ipinyou": str(Path(os.environ["SIDMILL_DATA"], "ipinyou", "2997.txt.gz")), "simulated": None}
    for market, path in markets.items():
        print(*table(market, [score(market, path, seed) for seed in SEEDS]), sep="\n", flush=True)


if __name__ == "__main__":
    main()
