import json
import math

import numpy as np
import pytest
import torch

from sidmill.commands.train import train_recipe
from sidmill.errors import InputError
from sidmill.recipes import load
from sidmill.recipes.trajectory.evaluation import (
    clustered,
    distance_loss,
    futures_errors,
    futures_losses,
    linear,
    metrics,
    rms_loss,
    stepwise_loss,
    tuned_velocity,
)
from sidmill.recipes.trajectory.network import (
    Forecast,
    GraphAttention,
    Network,
    constant_velocity,
    heading,
    star,
    to_own,
    to_world,
)
from sidmill.recipes.trajectory.params import ModelParams, TrajectoryParams
from sidmill.recipes.trajectory.predictor import predict
from sidmill.recipes.trajectory.recipe import Trajectory
from sidmill.recipes.trajectory.tracks import PEDESTRIANS, VEHICLES, avoidance

TINY = {
    "data": {"episodes": 20},
    "model": {"embedding": 8, "encoder": 8, "decoder": 8, "head_width": 4},
    "train": {"steps": 12, "batch_size": 16, "warmup_steps": 2, "ema": {"decay": 0.9, "start": 2}},
}
FULL_STEP = {"data": {"episodes": 10}, "train": {"batch_size": 16}}


def network(layout=PEDESTRIANS, **params):
    """One whose output layer is not zero, as it is before training."""
    torch.manual_seed(0)
    made = Network(ModelParams(**params), layout).eval()
    torch.nn.init.normal_(made.out.weight, std=0.3)
    return made.requires_grad_(False)


def walks(count, agents, seed=0, layout=PEDESTRIANS):
    rng = np.random.default_rng(seed)
    steps = rng.normal(0, 0.3, (count, agents, 1, 2)) + rng.normal(0, 0.05, (count, agents, layout.history, 2))
    return torch.tensor(rng.normal(0, 1, (count, agents, 1, 2)) + steps.cumsum(2), dtype=torch.float32)


def test_graph_attention_is_the_formula_summed_over_edges_alone():
    torch.manual_seed(0)
    layer, nodes = GraphAttention(5, 2, 3).requires_grad_(False), torch.randn(1, 6, 5)
    edges = (torch.rand(1, 6, 6) < 0.4) | torch.eye(6, dtype=torch.bool)
    found = layer(nodes, edges)[0].view(6, 2, 3)
    for head in range(2):
        values = nodes[0] @ layer.project.weight[3 * head : 3 * head + 3].T
        for i in range(6):
            heard = [j for j in range(6) if edges[0, i, j]]
            scores = [float(layer.receiver[head] @ values[i] + layer.sender[head] @ values[j]) for j in heard]
            weights = [math.exp(max(score, 0.2 * score)) for score in scores]
            expected = sum(weight * values[j] for weight, j in zip(weights, heard, strict=True)) / sum(weights)
            torch.testing.assert_close(found[i, head], expected)


def test_a_node_has_a_gradient_from_just_the_nodes_that_its_mask_lets_it_hear():
    torch.manual_seed(0)
    layer, edges = GraphAttention(3, 4, 2), star(torch.tensor([[True, True, False, True]]))
    jacobian = torch.autograd.functional.jacobian(lambda nodes: layer(nodes[None], edges)[0], torch.randn(4, 3))
    assert jacobian.abs().sum((1, 3)).bool().tolist() == [[1, 1, 0, 1], [1, 1, 0, 0], [0, 0, 1, 0], [1, 0, 0, 1]]


@pytest.mark.parametrize("layout", [PEDESTRIANS, VEHICLES])
@pytest.mark.parametrize("seed", range(3))
def test_the_order_of_neighbours_and_the_padding_among_them_do_not_matter(layout, seed):
    model, histories = network(layout), walks(4, 5, seed, layout)
    padded = torch.cat([histories, torch.full_like(histories[:, :3], torch.nan)], 1)
    order = [0, *1 + np.random.default_rng(seed).permutation(7)]
    torch.testing.assert_close(model(padded[:, order]), model(histories), atol=1e-4, rtol=0)


def test_neighbours_change_the_path_only_through_the_graph_layers():
    histories = walks(4, 5)
    assert (network()(histories).path - network()(histories[:, :1]).path).abs().max() > 1e-3
    assert torch.equal(network(graph_layers=0)(histories).path, network(graph_layers=0)(histories[:, :1]).path)


def test_windows_of_one_batch_do_not_hear_each_other():
    histories = walks(3, 4)
    torch.testing.assert_close(
        [each[1:2] for each in network()(histories)], list(network()(histories[1:2])), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("precision", [torch.float32, torch.bfloat16])
def test_standing_still_and_unseen_steps_leave_the_gradients_finite(precision):
    model, histories = network().requires_grad_().train(), torch.zeros(2, 3, 8, 2)
    histories[0, 1, :7] = histories[1, 1:] = torch.nan
    with torch.autocast("cpu", torch.bfloat16, enabled=precision == torch.bfloat16):
        forecast = model(histories)
    path = forecast.path.detach()
    sum(futures_losses(forecast, path).values(), distance_loss(forecast.path - path, PEDESTRIANS)).backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


def test_the_untrained_network_goes_on_at_constant_velocity():
    history = torch.tensor([[1.0 + 0.3 * time, -0.01 * time**2] for time in range(8)])
    expected = torch.tensor([[3.1 + 0.3 * ahead, -0.49 - 0.13 * ahead] for ahead in range(1, 13)])
    torch.testing.assert_close(Network(ModelParams(), PEDESTRIANS)(history[None, None]).path[0], expected)


def test_the_own_frame_has_the_heading_as_y_and_its_right_as_x():
    east = heading(torch.tensor([[[0.0, 0.0], [1.0, 0.0], [2.0, 0.0]]]), PEDESTRIANS)
    world = torch.tensor([[[3.0, 0.0], [0.0, -2.0]]])
    assert to_own(world, east).tolist() == [[[0, 3], [2, 0]]]
    assert torch.equal(to_world(to_own(world, east), east), world)


def test_losses_and_metrics_match_their_closed_forms():
    errors = torch.zeros(2, 25, 2)
    errors[0] = torch.tensor([3.0, 4.0])
    assert rms_loss(errors, VEHICLES) == pytest.approx(math.sqrt((20 * 9 + 0.5 * 16) / 2))
    assert distance_loss(errors, PEDESTRIANS) == pytest.approx(2.5, abs=1e-3)
    errors[0] *= torch.arange(1, 26)[:, None] / 5  # 5 m off for each second
    assert stepwise_loss(errors, VEHICLES) == pytest.approx(13 / math.sqrt(2))
    expected = {"ade": 6.5, "fde": 12.5} | {f"rmse_{second}s": 5 * second / math.sqrt(2) for second in range(1, 6)}
    assert metrics(errors, VEHICLES) == pytest.approx(expected)


def test_the_linear_baseline_learns_constant_acceleration_in_any_direction():
    torch.manual_seed(0)
    time = torch.arange(20.0)[:, None]
    tracks = torch.randn(300, 1, 2) + torch.randn(300, 1, 2) * time + 0.02 * torch.randn(300, 1, 2) * time**2
    fitted = linear(tracks[:200, :8], tracks[:200, 8:], PEDESTRIANS)
    torch.testing.assert_close(fitted(tracks[200:, :8]), tracks[200:, 8:], atol=0.01, rtol=0)


def test_the_tuned_baseline_smooths_away_jitter():
    torch.manual_seed(0)
    tracks = torch.randn(200, 1, 2) * torch.arange(20.0)[:, None]
    history = tracks[:, :8] + 0.1 * torch.randn(200, 8, 2)
    tuned = tuned_velocity(history, tracks[:, 8:], PEDESTRIANS)
    torch.testing.assert_close(tuned(history), constant_velocity(history, 12, span=7))


def test_simulated_people_on_a_collision_course_step_apart_and_others_do_not():
    position, velocity = np.array([[-2 + 0.1j, 2 - 0.1j, 30j]]), np.array([[1, -1, 1j]])
    push = avoidance(position, velocity)[0]
    assert push[0].imag > 0.1
    assert push[1] == pytest.approx(-push[0])
    assert push[2] == pytest.approx(0)


@pytest.mark.parametrize("mirror", [1, -1])
def test_the_predictor_turns_mirrors_and_moves_with_the_world_even_in_map_coordinates(mirror):
    def moved(points):
        return points @ (np.array([[0.6, 0.8], [-0.8, 0.6]]) * [mirror, 1]) + [512_345.678, 5_412_345.678]

    def path(agents):
        return predict(network(), True, {"history": agents[:, 0].tolist(), "neighbours": agents[:, 1:]})["path"]

    agents = walks(3, 4).double().numpy()
    np.testing.assert_allclose(path(moved(agents)), moved(path(agents)), atol=1e-3, rtol=0)


def test_the_predictor_uses_the_nearest_eight_within_reach():
    history = walks(1, 1)[:, 0].numpy()

    def path(*offsets):
        neighbours = {"neighbours": np.stack([history + offset for offset in offsets], 1)} if offsets else {}
        return predict(network(), False, {"history": history, **neighbours})["path"]

    near = np.linspace(0.5, 2, 8)
    np.testing.assert_allclose(path(3, np.nan, *near), path(*near), atol=1e-5)
    np.testing.assert_allclose(path(50), path(), atol=1e-5)
    assert np.abs(path(*near) - path(*near[1:])).max() > 1e-4


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({}, 'needs "history"'),
        ({"history": np.zeros((1, 7, 2))}, r"takes \(targets, 8, 2\)"),
        ({"history": np.full((1, 8, 2), np.nan)}, "not a finite number"),
        ({"history": np.zeros((1, 8, 2)), "neighbours": np.zeros((2, 1, 8, 2))}, r"takes \(1, agents, 8, 2\)"),
        ({"history": np.zeros((1, 8, 2)), "neighbors": np.zeros((1, 1, 8, 2))}, 'takes no "neighbors"'),
    ],
)
def test_the_predictor_says_what_is_wrong_with_its_input(inputs, message):
    with pytest.raises(InputError, match=message):
        predict(network(), True, inputs)


def test_a_short_training_on_a_road_learns_that_vehicles_keep_accelerating(tmp_path):
    def track(vehicle, frames):
        return np.stack([12.0 * (vehicle % 3) + 0 * frames, 4 * frames + 0.001 * (vehicle % 7 - 3) * frames**2], 1)

    rows = [
        f"{vehicle},{20 * vehicle + frame},{x},{y}"
        for vehicle in range(70)
        for frame, (x, y) in enumerate(track(vehicle, np.arange(90)))
    ]
    (tmp_path / "road.csv").write_text("\n".join(["Vehicle_ID,Frame_ID,Local_X,Local_Y", *rows]))
    train = {"steps": 60, "batch_size": 16, "lr": 0.01, "warmup_steps": 5, "ema": None}
    params = {"data": {"path": str(tmp_path / "road.csv")}, "train": train, "tracking": {"tensorboard": False}}
    result = train_recipe("trajectory", tmp_path / "out", params | {"model": {"graph_layers": 1, "encoder": 16}})
    assert result["headline"]["metric"] == "rmse_5s"
    assert result["headline"]["model"] < result["headline"]["baselines"]["constant_velocity"] / 2

    fastest = 0.3048 * track(6, np.arange(0, 82, 2))
    path = load(tmp_path / "out")({"history": fastest[None, :16]})["path"][0]
    steady = fastest[15] + 25 * (fastest[15] - fastest[14])
    assert np.linalg.norm(path[-1] - fastest[-1]) < np.linalg.norm(steady - fastest[-1]) / 2

    def sees_200_metres():
        inputs = {"history": fastest[None, :16], "neighbours": fastest[None, None, :16] + [0, 200]}
        return not np.allclose(load(tmp_path / "out")(inputs)["path"][0], path, atol=1e-4, rtol=0)

    assert sees_200_metres()
    stored = json.loads((tmp_path / "out/model.json").read_text())
    del stored["params"]["data"]["road_reach"]
    (tmp_path / "out/model.json").write_text(json.dumps(stored | {"format_version": 2}))
    assert not sees_200_metres()  # as it was trained


def test_the_simulated_data_depend_on_the_seed_alone():
    def points(seed):
        return Trajectory.prepare(TrajectoryParams.parse({"seed": seed, "data": {"episodes": 10}}))["points"]

    assert torch.equal(points(1), points(1))
    assert not torch.equal(points(1), points(2))


def test_the_best_of_several_futures_is_taken_apart_for_each_metric():
    futures = torch.tensor([[[[0.0, 0], [3, 4]], [[6, 8], [0, 1]], [[9, 9], [9, 9]]]])  # off by 0, 5 and by 10, 1
    forecast = Forecast(futures[:, 0], futures, torch.tensor([[0.5, 0.2, 0.3]]))
    assert futures_errors(forecast, torch.zeros(1, 2, 2))[0].tolist() == pytest.approx([2.5, 1, 1 + 0.8**2])
    losses = futures_losses(forecast, torch.zeros(1, 2, 2))
    assert list(map(float, losses.values())) == pytest.approx([2.5 + 1 / 2, -math.log(0.2)], abs=1e-3)


def test_of_two_futures_that_are_nearly_as_near_the_likely_one_learns():
    futures = torch.tensor([[[[0.0, 0.10]], [[0.0, 0.11]]]], requires_grad=True)
    forecast = Forecast(futures[:, 0], futures, torch.tensor([[0.1, 0.9]]))
    futures_losses(forecast, torch.zeros(1, 1, 2))["futures"].backward()
    assert futures.grad.abs().sum((0, 2, 3)).bool().tolist() == [False, True]


def test_the_tuned_baseline_is_not_misled_by_a_validation_stretch_in_which_all_slow_down(tmp_path):
    def tracks(name, braking):
        (tmp_path / name).write_text("".join(f"{t} 1 {0.5 * t - braking * t * t} 0\n" for t in range(21)))
        return [str(tmp_path / name)]

    files = {"train": tracks("a.txt", 0), "validation": tracks("b.txt", 0.01), "test": tracks("c.txt", 0)}
    params = TrajectoryParams.parse({"data": {"files": files}})
    with torch.no_grad():
        assert Trajectory(params, Trajectory.prepare(params)).headline().baselines["tuned_velocity"] < 1e-5


def fork(count):
    """People who walk north, and then turn: a quarter of them west, and the rest east."""
    time, side = torch.arange(1.0, 13)[:, None], torch.where(torch.arange(count) % 4 == 0, -1.0, 1.0)
    history = (torch.arange(-7.0, 1)[:, None] * torch.tensor([0, 0.4])).expand(count, -1, -1)
    return history, time * torch.stack([0.2 * side, torch.full_like(side, 0.3)], 1)[:, None]


def test_the_futures_learn_both_ways_of_a_fork_and_how_often_each_is_taken():
    torch.manual_seed(0)
    model, (history, future) = Network(ModelParams(futures=4, graph_layers=0), PEDESTRIANS), fork(4)
    optimizer = torch.optim.Adam(model.futures.parameters(), 0.003, fused=True)
    for _ in range(120):
        optimizer.zero_grad()
        sum(futures_losses(model(history[:, None]), future).values()).backward()
        optimizer.step()
    found = predict(model, True, {"history": history[:1].numpy() + 100})
    assert found["probabilities"][0].tolist() == pytest.approx([0.75, 0.25, 0, 0], abs=0.05)
    np.testing.assert_allclose(found["futures"][0, :2], future[[1, 0]] + 100, atol=0.2)


def test_the_clustered_baseline_finds_both_ways_of_a_fork():
    torch.manual_seed(0)
    history, future = fork(40)
    forecast = clustered(lambda seen: constant_velocity(seen, 12), history, future, 20, PEDESTRIANS)(history[:2])
    assert futures_errors(forecast, future[:2])[:, :2].max() < 1e-4
    assert (forecast.probabilities * (forecast.futures[:, :, -1, 0] < 0)).sum(1).tolist() == pytest.approx([0.25] * 2)


def test_a_short_training_learns_that_one_lane_merges_and_still_predicts_without_lanes(tmp_path):
    """Every vehicle has the same past, and those in lane 3 then move 12 feet to the left."""
    rows = [
        f"{car},{100 * car + frame},{12 * lane - 12 * (lane == 3) * max(0, frame - 30) / 50},{4 * frame},{lane}"
        for car, lane in enumerate([1, 2, 3] * 20)
        for frame in range(81)
    ]
    (tmp_path / "road.csv").write_text("\n".join(["Vehicle_ID,Frame_ID,Local_X,Local_Y,Lane_ID", *rows]))
    train = {"steps": 60, "batch_size": 16, "lr": 0.01, "warmup_steps": 5, "ema": None}
    params = {"data": {"path": str(tmp_path / "road.csv")}, "train": train, "tracking": {"tensorboard": False}}
    train_recipe("trajectory", tmp_path / "out", params | {"model": {"graph_layers": 1, "encoder": 16}})

    model = load(tmp_path / "out")
    history = np.array([[(0, 8 * 0.3048 * step, lane) for step in range(16)] for lane in (2, 3, np.nan)])
    paths = model({"history": history})["path"]
    assert paths[:2, -1, 0] == pytest.approx([0, -12 * 0.3048], abs=0.6)
    assert model({"history": history[:1, :, :2]})["path"] == pytest.approx(paths[2:], abs=1e-4)
    with pytest.raises(InputError, match="its lane: a whole number"):
        model({"history": history + 0.5})
    with pytest.raises(InputError, match="Only its lanes may be NaN"):
        model({"history": history[..., ::-1]})
