"""Scores and pictures of the planner and its baselines: in closed loop on the simulator, or offline on a user's log."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from sidmill.engine import Headline
from sidmill.recipes.diffusion_planner.episodes import BUDGET_LEFT, Episodes, Policy, returns
from sidmill.recipes.diffusion_planner.market import (
    Days,
    best_fixed,
    best_pacer,
    hindsight_scores,
    logging_policies,
    pacer,
    play,
)
from sidmill.recipes.diffusion_planner.planner import Planner
from sidmill.recipes.pictures import figure, pixels

REPORTED_RETURNS = (0.1, 0.5, 0.7, 0.9)
LOGGING_DRAWS = 16  # bidders for each day


def planner_policy(planner: Planner, requested: Tensor) -> Policy:
    """`requested` has a return for each episode."""
    device = planner.schedule.device
    return lambda *given: planner(*(each.to(device) for each in (*given, requested)))[0].cpu()


def play_returns(planner: Planner, days: Days, requested: Sequence[float]) -> list[Episodes]:
    """The same days, once for each requested return."""
    count = len(requested)
    played = play(days.repeated(count), planner_policy(planner, torch.tensor(requested).repeat(len(days))))
    return [played[index::count] for index in range(count)]


def mean_score(episodes: Episodes) -> float:
    return float(episodes.scores().mean())


def logging_score(days: Days) -> float:
    return mean_score(play(days.repeated(LOGGING_DRAWS), logging_policies(LOGGING_DRAWS * len(days))))


def closed_loop(planner: Planner, cloner: Policy, validation: Days, test: Days) -> Headline:
    requested = sorted({*REPORTED_RETURNS, planner.sampling.requested_return})
    played = dict(zip(requested, play_returns(planner, test, requested), strict=True))
    main = played[planner.sampling.requested_return]
    baselines = {
        "logging_policies": logging_score(test),
        "behaviour_cloning": mean_score(play(test, cloner)),
        "fixed_multiplier": mean_score(play(test, pacer(best_fixed(validation)))),
        "pid_pacer": mean_score(play(test, pacer(best_pacer(validation)))),
    }
    details = {f"score_at_return_{round(100 * each)}": mean_score(played[each]) for each in REPORTED_RETURNS} | {
        "hindsight_score": float(hindsight_scores(test).mean()),
        "budget_spent": float((main.cost / main.budget).mean()),
        "days_over_target_cpa": float((main.cost > main.target_cpa * main.conversions).float().mean()),
    }
    return Headline("score", True, mean_score(main), baselines, details)


def replay(episodes: Episodes, policy: Policy) -> Tensor:
    """What `policy` would have bid after the logged states, at each step in which some episode is live."""
    actions = torch.zeros_like(episodes.actions)
    for step in episodes.live.any(0).nonzero().flatten().tolist():
        actions[:, step] = policy(episodes.states[:, : step + 1], episodes.budget, episodes.target_cpa)
    return actions


def replay_planner(planner: Planner, episodes: Episodes, log: Episodes) -> Tensor:
    """The planner's bids when it is asked for the return that each episode had."""
    return replay(episodes, planner_policy(planner, returns(episodes, log)))


def action_error(episodes: Episodes, actions: Tensor) -> float:
    return float((actions - episodes.actions)[episodes.live].abs().mean())


def offline(planner: Planner, cloner: Policy, log: Episodes, test: Episodes) -> Headline:
    usual = log.actions[log.live].median()
    baselines = {
        "behaviour_cloning": action_error(test, replay(test, cloner)),
        "previous_multiplier": action_error(test, torch.cat([usual.expand(len(test), 1), test.actions[:, :-1]], 1)),
        "median_multiplier": action_error(test, usual),
    }
    details = {"test_episodes": len(test), "test_bids": int(test.live.sum())}
    return Headline("action_error", False, action_error(test, replay_planner(planner, test, log)), baselines, details)


COLOURS = {0.1: "tab:red", 0.5: "tab:orange", 0.9: "tab:blue"}  # by requested return


def closed_loop_picture(planner: Planner, cloner: Policy, days: Days) -> np.ndarray:
    """The score should rise with the requested return, and a high one should make the budget last the day."""
    played, cloned = play_returns(planner, days, list(COLOURS)), play(days, cloner)
    drawn = figure(11, 3.4)
    scores, budget, bids = drawn.subplots(1, 3)
    scores.plot(list(COLOURS), [mean_score(each) for each in played], "o-", color="black", label="planner")
    scores.axhline(mean_score(cloned), color="grey", linestyle="--", label="behaviour cloning")
    scores.axhline(logging_score(days), color="grey", linestyle=":", label="logging policies")
    scores.set(title=f"Mean score on {len(days)} validation days", xlabel="requested return")
    for (requested, colour), episodes in zip(COLOURS.items(), played, strict=True):
        budget.plot(episodes.states[..., BUDGET_LEFT].mean(0), color=colour, label=f"return {requested}")
        bids.plot(episodes.actions[0], color=colour)
    budget.plot(cloned.states[..., BUDGET_LEFT].mean(0), "--", color="grey", label="behaviour cloning")
    bids.plot(cloned.actions[0], "--", color="grey")
    budget.set(title="Mean share of the budget left", xlabel="step")
    bids.set(title="Multiplier on the first day", xlabel="step")
    scores.legend()
    budget.legend()
    return pixels(drawn)


def offline_picture(episodes: Episodes, actions: Tensor) -> np.ndarray:
    """The planner's bids should follow the logged ones."""
    drawn = figure(3.6 * max(2, len(episodes)), 3.4)
    for index, axes in enumerate(drawn.subplots(1, len(episodes), squeeze=False)[0]):
        steps = episodes.live[index].nonzero().flatten()
        axes.plot(episodes.actions[index, : episodes.length[index]], color="grey", label="logged")
        axes.plot(steps, actions[index, steps], ".-", color="tab:blue", label="planner")
        axes.set(title=f"Multiplier in validation episode {index + 1}", xlabel="step")
        axes.legend()
    return pixels(drawn)
