"""Scores and pictures of the planner and its baselines: in closed loop on a market, or offline on a bidding log."""

import numpy as np
import torch
from torch import Tensor

from sidmill.engine import Headline
from sidmill.recipes.diffusion_planner.baselines import LINEAR, PID, hindsight_scores, mixed_bidders, tuned
from sidmill.recipes.diffusion_planner.episodes import BUDGET_LEFT, Episodes, Policy, outcomes
from sidmill.recipes.diffusion_planner.market import Accounts, Days, play
from sidmill.recipes.diffusion_planner.planner import Planner
from sidmill.recipes.diffusion_planner.replay import ReplayedDays
from sidmill.recipes.pictures import figure, pixels

REPORTED_RETURNS = (0.1, 0.5, 0.7, 0.9)
LOGGING_DRAWS = 16  # bidders for each day


def play_planner(planner: Planner, days: Days) -> Episodes:
    device, requested = planner.schedule.device, torch.full((len(days),), planner.sampling.requested_return)
    return play(days, lambda *given: planner(*(each.to(device) for each in (*given, requested)))[0].cpu())


def imitation(planner: Planner, wanted: Tensor) -> Policy:
    """One plan and no choice. `wanted` has the outcome for each episode."""
    return lambda *given: planner.imitate(*(each.to(planner.schedule.device) for each in (*given, wanted))).cpu()


def play_one_plan(planner: Planner, days: Days, requested: float, keeps: float = torch.nan) -> Episodes:
    return play(days, imitation(planner, torch.tensor([requested, keeps]).expand(len(days), 2)))


def mean_score(played: Episodes | Accounts) -> float:
    return float(played.scores().mean())


def over_target(played: Episodes | Accounts, days: Days) -> float:
    return float((played.cost.flatten() > days.target_cpa * played.conversions.flatten()).float().mean())


def closed_loop(planner: Planner, cloner: Policy, validation: Days, test: Days) -> Headline:
    main = play_planner(planner, test)
    rivals = {"fixed_multiplier": tuned(LINEAR, validation)(test), "pid_pacer": tuned(PID, validation)(test)}
    baselines = {
        "logging_policies": mean_score(mixed_bidders(test, LOGGING_DRAWS)),
        "behaviour_cloning": mean_score(play(test, cloner)),
        **{name: mean_score(accounts) for name, accounts in rivals.items()},
    }
    single = {each: play_one_plan(planner, test, each) for each in REPORTED_RETURNS}
    details = {f"score_at_return_{round(100 * each)}": mean_score(played) for each, played in single.items()} | {
        "hindsight_score": float(hindsight_scores(test).mean()),
        "budget_spent": float((main.cost / main.budget).mean()),
        "days_over_target_cpa": over_target(main, test),
        "pid_pacer_days_over_target_cpa": over_target(rivals["pid_pacer"], test),
    }
    if isinstance(test, ReplayedDays) and not test.auctions.isnan().any():
        bids = {f"{name}_": torch.cat(accounts.multipliers, 1) for name, accounts in rivals.items()}
        details |= {
            f"{name}clicks": float(test.clicks(each).mean()) for name, each in {"": main.actions, **bids}.items()
        }
    return Headline("score", True, mean_score(main), baselines, details)


def bids_offline(episodes: Episodes, policy: Policy) -> Tensor:
    """What `policy` would have bid after the logged states, at each step in which some episode is live."""
    actions = torch.zeros_like(episodes.actions)
    for step in episodes.live.any(0).nonzero().flatten().tolist():
        actions[:, step] = policy(episodes.states[:, : step + 1], episodes.budget, episodes.target_cpa)
    return actions


def planner_offline(planner: Planner, episodes: Episodes, log: Episodes) -> Tensor:
    """The planner's bids when it is asked for the outcome that each episode had."""
    return bids_offline(episodes, imitation(planner, outcomes(episodes, log)))


def action_error(episodes: Episodes, actions: Tensor) -> float:
    return float((actions - episodes.actions)[episodes.live].abs().mean())


def offline(planner: Planner, cloner: Policy, log: Episodes, test: Episodes) -> Headline:
    usual = log.actions[log.live].median()
    baselines = {
        "behaviour_cloning": action_error(test, bids_offline(test, cloner)),
        "previous_multiplier": action_error(test, torch.cat([usual.expand(len(test), 1), test.actions[:, :-1]], 1)),
        "median_multiplier": action_error(test, usual),
    }
    details = {"test_episodes": len(test), "test_bids": int(test.live.sum())}
    return Headline("action_error", False, action_error(test, planner_offline(planner, test, log)), baselines, details)


def closed_loop_picture(planner: Planner, cloner: Policy, days: Days) -> np.ndarray:
    """The critic's choice should score above the single plan, and make the budget last the day."""
    played = {
        "planner": play_planner(planner, days),
        "one plan": play_one_plan(planner, days, planner.sampling.requested_return),
        "cloning": play(days, cloner),
    }
    drawn = figure(11, 3.4)
    scores, budget, bids = drawn.subplots(1, 3)
    for (name, episodes), colour in zip(played.items(), ("tab:blue", "tab:orange", "grey"), strict=True):
        scores.bar_label(scores.bar(name, mean_score(episodes), color=colour), fmt="%.4g")
        budget.plot(episodes.states[..., BUDGET_LEFT].mean(0), color=colour)
        bids.plot(episodes.actions[0], color=colour)
    scores.set(title=f"Mean score on {len(days)} validation days", ymargin=0.1)
    budget.set(title="Mean share of the budget left", xlabel="step")
    bids.set(title="Multiplier on the first day", xlabel="step")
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
