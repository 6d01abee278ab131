import math

import numpy as np
import pytest
import torch
from scipy import stats

from sidmill.commands.train import train_recipe
from sidmill.errors import InputError
from sidmill.recipes import load
from sidmill.recipes.diffusion_planner import evaluation, market
from sidmill.recipes.diffusion_planner.data import read_log
from sidmill.recipes.diffusion_planner.episodes import STATE, returns, score
from sidmill.recipes.diffusion_planner.planner import Convolution, cosine_schedule, sample
from sidmill.recipes.diffusion_planner.recipe import DiffusionPlanner
from sidmill.recipes.models import parse

TINY = {
    "data": {"episodes": 8, "validation": 2, "test": 2},
    "model": {"history": 2, "horizon": 2, "width": 8, "levels": [1, 1], "noise_steps": 2},
    "plan": {"passes": 1, "temperature": 0.5},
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


def test_a_day_plays_the_same_among_copies_as_alone():
    days = market.draw_days(3)
    together = market.play(days.repeated(2), fixed(torch.tensor([7.0, 10] * 3)))
    torch.testing.assert_close(together[1::2].states, market.play(days, fixed(10)).states)


def test_simulated_states_follow_the_rules_of_the_real_log(data):
    real = read_log(data / "bidding" / "trajectory_data.csv")
    simulated = market.play(market.draw_days(1), market.logging_policies(1))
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
    days = market.draw_days(60).repeated(8)
    log = market.play(days, market.logging_policies(len(days)))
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


def test_cloning_leaves_the_planners_gradients_alone():
    recipe = built()
    losses, weights = recipe.step(recipe.data().batch(np.arange(16), None), None), list(recipe.planner.parameters())
    expected = torch.autograd.grad((losses["noise"] + losses["action"]) / 2, weights, retain_graph=True)
    torch.testing.assert_close(torch.autograd.grad(losses["loss"], weights), expected)


def test_a_quarter_of_the_returns_are_dropped_in_training():
    recipe, flags = built(), []
    recipe.planner.condition.register_forward_pre_hook(lambda _, given: flags.append(given[0][:, -1]))
    recipe.step(recipe.data().batch(np.zeros(2000, int), None), None)
    assert flags[0].mean() == pytest.approx(0.25, abs=0.03)


def test_short_training_learns_to_bid_as_the_requested_return_did():
    """In a log where each day is played at 4 and at 8, only the return tells which to open with."""
    recipe, days = built(plan={"passes": 2}), market.draw_days(16)
    recipe.log = market.play(days.repeated(2), fixed(torch.tensor([4.0, 8] * 16)))
    recipe.planner.fit_scales(recipe.log)
    data = recipe.data()
    batch = data.batch(np.flatnonzero(data.bids[:, 1] == 0), None) | {"return": torch.tensor([0.1, 0.9] * 16)}
    optimizer = torch.optim.Adam(recipe.parameters(), 5e-3, fused=True)
    for _ in range(150):
        optimizer.zero_grad()
        recipe.step(batch, None)["loss"].backward()
        optimizer.step()
    with torch.no_grad():
        policy = evaluation.planner_policy(recipe.planner, batch["return"])
        bids = policy(recipe.log.states[:, :1], recipe.log.budget, recipe.log.target_cpa)
    assert bids.view(16, 2).mean(0).tolist() == pytest.approx([4, 8], abs=0.7)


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
    assert (headline["metric"], headline["model"]) == ("score", details["score_at_return_90"])
    assert set(headline["baselines"]) == {"logging_policies", "behaviour_cloning", "fixed_multiplier", "pid_pacer"}
    assert 0 < headline["baselines"]["logging_policies"] < details["hindsight_score"]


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
    ("values", "message"), [({"model": {"horizon": 11}}, "multiple of 4"), ({"plan": {"passes": 5}}, "noise_steps")]
)
def test_params_that_do_not_fit_together_are_refused(values, message):
    with pytest.raises(InputError, match=message):
        parse(DiffusionPlanner, values, "test")
