import math

import numpy as np
import polars as pl
import pytest
import torch
from scipy import stats

from sidmill.commands.train import train_recipe
from sidmill.errors import InputError
from sidmill.recipes import load
from sidmill.recipes.diffusion_planner import baselines, evaluation, market
from sidmill.recipes.diffusion_planner.data import open_log, read_log
from sidmill.recipes.diffusion_planner.diffusion import Convolution, cosine_schedule, sample
from sidmill.recipes.diffusion_planner.episodes import STATE, conversions_so_far, outcomes, returns, score
from sidmill.recipes.diffusion_planner.recipe import DiffusionPlanner
from sidmill.recipes.models import parse

TINY = {
    "data": {"episodes": 8, "validation": 2, "test": 2},
    "model": {"history": 2, "horizon": 2, "width": 8, "levels": [1, 1], "noise_steps": 2},
    "plan": {"passes": 2, "candidates": 3},
    "train": {"steps": 12, "batch_size": 32, "warmup_steps": 2, "eval_every_steps": 6, "ema": {"start": 4, "every": 2}},
}
FULL_STEP = {
    "data": {"episodes": 4, "validation": 1, "test": 1},
    "plan": {"passes": 1},
    "train": {"steps": 1, "batch_size": 2},
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def built(**values):
    params = parse(DiffusionPlanner, TINY | values, "test")
    return DiffusionPlanner(params, DiffusionPlanner.prepare(params))


def fixed(multiplier):
    return lambda states, budget, target_cpa: multiplier * torch.ones_like(budget)


@pytest.mark.parametrize("steps", [4, 200])
def test_schedule_is_the_squared_cosine_with_its_last_step_capped(steps):
    curve = [math.cos((step / steps + 0.008) / 1.008 * math.pi / 2) ** 2 for step in range(steps)]
    expected = [value / curve[0] for value in curve[1:]]
    assert cosine_schedule(steps).tolist() == pytest.approx([*expected, expected[-1] / 1000], rel=1e-5)


def gaussian_denoiser(schedule, with_return, without, spread):
    """The exact expected noise, for normal data whose mean depends on whether the return is given."""

    def denoiser(sequence, step):
        signal = schedule[step]
        gain = (1 - signal).sqrt() / (signal * spread**2 + 1 - signal)
        return tuple(gain * (sequence - signal.sqrt() * mean) for mean in (with_return, without))

    return denoiser


@pytest.mark.parametrize(("guidance", "mean"), [(0, 1), (1, 3), (1.2, 3.4)])
def test_guided_sampling_of_normal_data_gives_the_extrapolated_normal(guidance, mean):
    schedule, start = cosine_schedule(200).double(), torch.randn(5, 3, 2).double()
    found = sample(gaussian_denoiser(schedule, 3, 1, 0.5), start[:, :0], start, schedule, 200, guidance)
    torch.testing.assert_close(found, mean + 0.5 * start, atol=0.02, rtol=0)


def test_known_states_are_clamped_in_every_pass_and_in_the_plan():
    known, seen = torch.randn(3, 2, 4), {}

    def denoiser(sequence, step):
        seen[step] = sequence[:, :2]
        return torch.randn_like(sequence), torch.randn_like(sequence)

    plan = sample(denoiser, known, torch.randn(3, 6, 4), cosine_schedule(20), 4, 1.2)
    assert list(seen) == [19, 14, 9, 4]
    assert all(torch.equal(each, known) for each in (*seen.values(), plan[:, :2]))


def test_convolution_equals_torchs():
    layer, sequence = Convolution(3, 5), torch.randn(2, 7, 3)
    expected = torch.conv1d(sequence.mT, layer.weight.view(5, 3, 3).mT, layer.bias, padding=1).mT
    torch.testing.assert_close(layer(sequence), expected)


def test_score_is_cut_by_the_squared_excess_of_the_cpa():
    conversions, cost = torch.tensor([100.0, 100, 0, 0]), torch.tensor([500.0, 1600, 10, 0])
    assert score(conversions, cost, torch.tensor(8.0)).tolist() == [100, 25, 0, 0]


@pytest.mark.parametrize("multiplier", [8.0, 20.0])
def test_auction_matches_bidding_on_each_impression(multiplier):
    first, second = np.random.default_rng(0).standard_normal((2, 400_000))
    second = market.CORRELATION * first + math.sqrt(1 - market.CORRELATION**2) * second
    value, price = np.exp(market.VALUE_SPREAD * first), np.exp(market.PRICE_SPREAD * second)
    value, price = 0.007 * value / value.mean(), 0.1 * price / price.mean()
    won = multiplier * value > price
    found = market.auction(*torch.tensor([multiplier, 0.007, 0.1]))
    assert list(map(float, found)) == pytest.approx([won.mean(), (won * price).mean(), (won * value).mean()], rel=0.02)


def test_bidding_stops_with_the_budget_and_conversions_are_poisson():
    played = market.play(market.draw_days(300), fixed(11))
    assert (played.cost <= played.budget).all()
    assert torch.equal(played.live, played.states[..., STATE.index("budget_left")] > 0)
    assert not played.live.all() and not played.actions[~played.live].any()
    surprise = (played.conversions - played.expected_conversions) / played.expected_conversions.sqrt()
    assert stats.kstest(surprise, "norm").pvalue > 0.01


def test_a_day_plays_the_same_among_other_bidders_as_alone():
    days = market.draw_days(3)
    together = baselines.pace(days, {"level": torch.tensor([0.8, 1.1]).log()}, days)
    alone = market.play(days, fixed(1.1 * days.target_cpa))
    torch.testing.assert_close(together.cost[:, 1], alone.cost, rtol=1e-4, atol=0)
    assert together.conversions[:, 1].tolist() == alone.conversions.tolist()


def test_each_steps_cost_and_conversions_are_recovered_from_the_states(data):
    real = read_log(open_log(data / "bidding" / "trajectory_data.csv"))
    logged = pl.read_csv(data / "bidding" / "trajectory_data.csv").sort("timeStepIndex")["reward"].cum_sum()
    assert conversions_so_far(torch.tensor(real["states"]))[0, 1:].tolist() == pytest.approx(
        list(logged[:-1]), abs=0.01
    )

    days = market.draw_days(20)
    played = market.play(days, fixed(11))
    costs, paid = played.costs()
    full = days.traffic * market.auction(torch.tensor(11.0), days.value, days.price)[1]
    torch.testing.assert_close(costs[paid], full[paid], atol=0.01, rtol=1e-3)
    assert paid.sum(1).tolist() == (played.live.sum(1) - 1).tolist()


def test_tuning_finds_a_linear_bid_no_worse_than_a_grid_does():
    days = market.draw_days(12)
    levels = baselines.pace(days, {"level": torch.linspace(-0.7, 0.7, 15)}, days).scores().mean(0)
    assert baselines.tuned(baselines.LINEAR, days)(days).scores().mean() >= levels.max()


def test_the_pacers_controllers_even_out_the_spending_and_hold_down_the_cpa():
    days, high = market.draw_days(40), {"level": torch.tensor([0.5])}
    plain, paced = (baselines.pace(days, high | gains, days) for gains in ({}, {"proportional": 4, "integral": 0.2}))
    assert (plain.multipliers[36] > 0).float().mean() < 0.3 and (paced.multipliers[36] > 0).float().mean() > 0.9
    capped = baselines.pace(days, high | {"cap": 0.2, "cap_proportional": 1, "cap_integral": 0.1}, days)
    excess = [(each.cost / each.conversions / days.target_cpa[:, None]).median() for each in (plain, capped)]
    assert excess[0] > 1.15 and excess[1] < 1.05


def test_simulated_states_follow_the_rules_of_the_real_log(data):
    real = read_log(open_log(data / "bidding" / "trajectory_data.csv"))
    simulated = baselines.logged(market.draw_days(1))
    for states, actions in ((real["states"], real["actions"]), (simulated.states.numpy(), simulated.actions.numpy())):
        state = dict(zip(STATE, states[0].T, strict=True))
        for step in (1, 2, 20, 47):
            recent, bids = slice(max(0, step - 3), step), actions[0] * state["value"]
            expected = {
                "time_left": 1 - step / 48,
                "mean_bid": bids[:step].mean(),
                "recent_bid": bids[recent].mean(),
                "mean_value": state["value"][:step].mean(),
                "recent_value": state["value"][recent].mean(),
                "recent_traffic": state["traffic"][recent].sum(),
                "total_traffic": state["traffic"][:step].sum(),
            }
            assert {name: state[name][step] for name in expected} == pytest.approx(expected, rel=1e-4)


def test_return_follows_the_bidder_and_not_the_day():
    log = baselines.logged(market.draw_days(60)[torch.arange(60).repeat_interleave(8)])
    found, scores = returns(log, log), log.scores().view(60, 8)
    assert found.sort().values.tolist() == pytest.approx((np.arange(480) + 0.5) / 480)
    assert stats.spearmanr(found, (scores / scores.amax(1, keepdim=True)).flatten()).statistic > 0.6
    assert (
        abs(stats.spearmanr(found, log.budget).statistic) < 0.15 < stats.spearmanr(log.scores(), log.budget).statistic
    )


def test_training_windows_hold_what_the_planner_sees_when_it_bids():
    recipe = built(model={"history": 4, "horizon": 4, "width": 8})
    first = recipe.log[:1]
    for step in (0, 2, 9):
        batch = recipe.data().batch(np.array([step]), None)
        seen, campaign = recipe.planner.seen(first.states[:, : step + 1], first.budget, first.target_cpa)
        torch.testing.assert_close((batch["window"][:, :4], batch["campaign"]), (seen, campaign))
        torch.testing.assert_close(batch["window"][:, 4], recipe.planner.state_scale(first.states[:, step + 1]))
        torch.testing.assert_close(recipe.planner.multiplier(batch["action"]), first.actions[:, step])


def test_cloning_and_the_critic_leave_the_planners_gradients_alone():
    recipe = built()
    losses = recipe.step(recipe.data().batch(np.arange(16), None), None)
    weights = [each for name, each in recipe.planner.named_parameters() if not name.startswith("critic.")]
    expected = torch.autograd.grad((losses["noise"] + losses["action"]) / 2, weights, retain_graph=True)
    torch.testing.assert_close(torch.autograd.grad(losses["loss"], weights), expected)


def test_a_quarter_of_the_returns_are_dropped_in_training():
    recipe, flags = built(), []
    recipe.planner.condition.register_forward_pre_hook(lambda _, given: flags.append(given[0][:, -1]))
    recipe.step(recipe.data().batch(np.zeros(2000, int), None), None)
    assert flags[0].mean() == pytest.approx(0.25, abs=0.03)


def fit(parameters, loss, steps, rate):
    optimizer = torch.optim.Adam(parameters, rate, fused=True)
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = rate * min(1, 2 - 2 * step / steps)
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()


@pytest.mark.parametrize("outcomes", [[[0.1, 1], [0.9, 1]], [[0.5, 1], [0.5, 0]]], ids=["return", "constraint"])
def test_short_training_learns_to_bid_as_the_days_with_the_wanted_outcome_did(outcomes):
    """In a log where each day is played at 4 and at 8, only the outcome tells which to open with."""
    recipe, days = built(), market.draw_days(16)[torch.arange(32) // 2]
    recipe.log = log = market.play(days, fixed(torch.tensor([4.0, 8] * 16)))
    (planner := recipe.planner).fit_scales(log)
    data, wanted = recipe.data(), torch.tensor(outcomes * 16)
    batch = data.batch(np.flatnonzero(data.bids[:, 1] == 0), None)

    def loss():
        action = (planner.action(batch["window"]) - batch["action"]).square().mean()
        return action + planner.noise_loss(batch["window"], batch["campaign"], wanted)

    fit(planner.parameters(), loss, 200, 0.01)
    with torch.no_grad():
        bids = evaluation.imitation(planner, wanted)(log.states[:, :1], log.budget, log.target_cpa)
    assert bids.view(16, 2).mean(0).tolist() == pytest.approx([4, 8], abs=0.8)


def test_an_outcome_says_whether_the_cpa_was_kept():
    days = market.draw_days(1)[[0, 0]]
    played = market.play(days, fixed(days.target_cpa * torch.tensor([0.9, 3])))
    assert outcomes(played, played)[:, 1].tolist() == [1, 0]  # a second price is never above the bid


def test_the_critic_learns_from_a_log_to_bid_better_than_the_tuned_linear_bid():
    recipe = built(data={"episodes": 200, "validation": 32, "test": 2})
    planner, data, days, rng = recipe.planner, recipe.data(), recipe.validation, np.random.default_rng(0)
    critic, grid = planner.critic, torch.linspace(3, 20, 60).expand(len(days), -1)

    def loss():
        return sum(critic.losses(data.batch(rng.integers(len(data), size=32), rng)["day"]).values())

    def policy(states, *campaign):
        return grid[0, critic(states, planner.state_scale(states[:, -1]), *campaign, grid).argmax(1)]

    fit(critic.parameters(), loss, 150, 0.01)
    with torch.no_grad():
        found = market.play(days, policy).scores().mean()
    assert found > 1.05 * baselines.tuned(baselines.LINEAR, days)(days).scores().mean()


def test_below_the_logged_bids_the_critic_never_promises_more_for_less():
    recipe = built()
    planner, states = recipe.planner, recipe.log.states[:, :1]
    low = planner.critic.trusted[0] * torch.linspace(0, 1, 20).expand(len(states), -1)
    unlimited = torch.full((len(states),), 1e9)
    scores = planner.critic(states, planner.state_scale(states[:, -1]), unlimited, unlimited, low)
    assert (scores[:, 0] == 0).all() and (scores.diff() > 0).all()


@torch.no_grad()
def test_the_bid_is_that_of_the_candidate_that_the_critic_scores_highest():
    recipe, offered = built(plan={"candidates": 5}), []
    planner, log = recipe.planner, recipe.log

    def prefer_the_highest(critic, given, scores):
        offered.append(given[-1])
        return given[-1]

    planner.critic.register_forward_hook(prefer_the_highest)
    bids, _ = planner(log.states[:, :6], log.budget, log.target_cpa, torch.full((8,), 0.9))
    assert all(len(set(row)) == 5 for row in offered[0].tolist())
    assert torch.equal(bids, offered[0].amax(1))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    out = tmp_path_factory.mktemp("planner")
    values = TINY | {"train": TINY["train"] | {"eval_every_steps": 12}, "tracking": {"tensorboard": False}}
    return train_recipe("diffusion_planner", out, values), load(out)


@pytest.fixture(scope="module")
def inputs():
    torch.manual_seed(0)
    played = market.play(market.draw_days(3), fixed(8))
    campaign = {"budget": played.budget.tolist(), "target_cpa": played.target_cpa.tolist()}
    return {"states": played.states.numpy(), "requested_return": [0.9] * 3, **campaign}


def test_headline_is_the_closed_loop_score_beside_four_baselines(trained):
    headline, details = trained[0]["headline"], trained[0]["details"]
    assert (headline["metric"], headline["higher_is_better"]) == ("score", True)
    assert set(headline["baselines"]) == {"logging_policies", "behaviour_cloning", "fixed_multiplier", "pid_pacer"}
    assert 0 < headline["baselines"]["logging_policies"] < details["hindsight_score"]
    assert 0 < headline["model"] != details["score_at_return_90"]


@pytest.mark.parametrize("steps", [1, 5, 48])
def test_a_bid_does_not_depend_on_the_rest_of_the_batch(trained, inputs, steps):
    inputs = inputs | {"states": inputs["states"][:, :steps]}
    together, alone = trained[1](inputs), trained[1]({name: value[2:] for name, value in inputs.items()})
    assert together["plan"].shape == (3, 2, 16)
    assert alone["multiplier"] == pytest.approx(together["multiplier"][2:], rel=1e-3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"states": np.ones((3, 49, 16))}, "a day has 48"),
        ({"states": np.ones((3, 16))}, "episodes, steps, 16"),
        ({"budget": [1, 2]}, r'"budget" has shape \(2,\)'),
        ({"target_cpa": [8, 0, 8]}, "above 0"),
        ({"requested_return": [0.5, 0.5, 150]}, "from 0 to 1"),
    ],
)
def test_predictor_names_what_is_wrong(trained, inputs, change, message):
    with pytest.raises(InputError, match=message):
        trained[1](inputs | change)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"model": {"horizon": 11}}, "multiple of 4"),
        ({"plan": {"passes": 5}}, "noise_steps"),
        ({"data": {"budget_shares": [0.5, 0.1]}}, "the least share"),
    ],
)
def test_params_that_do_not_fit_together_are_refused(values, message):
    with pytest.raises(InputError, match=message):
        parse(DiffusionPlanner, values, "test")
