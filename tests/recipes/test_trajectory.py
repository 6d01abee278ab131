import math

import numpy as np
import pytest
import torch

from sidmill.commands.train import train_recipe
from sidmill.errors import InputError
from sidmill.recipes import load
from sidmill.recipes.trajectory.evaluation import distance_loss, linear, metrics, rms_loss, tuned_velocity
from sidmill.recipes.trajectory.network import (
    GraphAttention,
    Network,
    constant_velocity,
    heading,
    predict,
    star,
    to_own,
    to_world,
)
from sidmill.recipes.trajectory.params import ModelParams, TrajectoryParams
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
    assert (network()(histories) - network()(histories[:, :1])).abs().max() > 1e-3
    assert torch.equal(network(graph_layers=0)(histories), network(graph_layers=0)(histories[:, :1]))


def test_windows_of_one_batch_do_not_hear_each_other():
    histories = walks(3, 4)
    torch.testing.assert_close(network()(histories)[1:2], network()(histories[1:2]), atol=1e-4, rtol=0)


@pytest.mark.parametrize("precision", [torch.float32, torch.bfloat16])
def test_standing_still_and_unseen_steps_leave_the_gradients_finite(precision):
    model, histories = network().requires_grad_().train(), torch.zeros(2, 3, 8, 2)
    histories[0, 1, :7] = histories[1, 1:] = torch.nan
    with torch.autocast("cpu", torch.bfloat16, enabled=precision == torch.bfloat16):
        path = model(histories)
    distance_loss(path - path.detach(), PEDESTRIANS).backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


def test_the_untrained_network_goes_on_at_constant_velocity():
    history = torch.tensor([[1.0 + 0.3 * time, -0.01 * time**2] for time in range(8)])
    expected = torch.tensor([[3.1 + 0.3 * ahead, -0.49 - 0.13 * ahead] for ahead in range(1, 13)])
    torch.testing.assert_close(Network(ModelParams(), PEDESTRIANS)(history[None, None])[0], expected)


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


def test_the_simulated_data_depend_on_the_seed_alone():
    def points(seed):
        return Trajectory.prepare(TrajectoryParams.parse({"seed": seed, "data": {"episodes": 10}}))["points"]

    assert torch.equal(points(1), points(1))
    assert not torch.equal(points(1), points(2))
