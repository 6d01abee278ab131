"""The recipe as a whole: its step, what it learns, its verdict and its predictor."""

import copy
import json

import numpy as np
import polars as pl
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from sidmill.commands.train import train_recipe
from sidmill.engine import Progress
from sidmill.engine.initial_weights import initial_weights
from sidmill.errors import InputError
from sidmill.recipes.dense_descriptors import recipe as module
from sidmill.recipes.dense_descriptors.losses import RankingLoss, cell_centres, pyramid_loss, training_points
from sidmill.recipes.dense_descriptors.network import PatchNetwork, build
from sidmill.recipes.dense_descriptors.params import ModelParams
from sidmill.recipes.dense_descriptors.real_pairs import read_pairs
from sidmill.recipes.dense_descriptors.recipe import DenseDescriptors
from sidmill.recipes.dense_descriptors.warps import Crops, anchors, project
from sidmill.recipes.models import load, parse

TINY = {
    "data": {"max_side": 64, "crop": 32, "warps": 1},
    "model": {"width": 8, "depth": 1},
    "loss": {"memory": 16, "unsupervised": 0.3},
    "match": {"rotations": 4, "max_zoom": 1, "max_tilt": 1},
    "train": {"steps": 12, "batch_size": 2, "warmup_steps": 2, "eval_every_steps": 12, "ema": {"decay": 0.5}},
}
FULL_STEP = {
    "data": {"max_side": 64, "crop": 64, "warps": 1},
    "match": {"rotations": 1, "max_zoom": 1, "max_tilt": 1},
    "train": {"steps": 1, "batch_size": 1},
}

PHOTOGRAPH = pytest.importorskip("skimage.data").coins()[20:140, 20:170]


@pytest.fixture(scope="module")
def prepared():
    return DenseDescriptors.prepare(parse(DenseDescriptors, TINY, "test"))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    out = tmp_path_factory.mktemp("dense_descriptors")
    train = {"steps": 60, "batch_size": 4, "warmup_steps": 3}
    values = {"model": {"width": 16, "depth": 1}, "loss": {}, "train": train, "tracking": {"tensorboard": False}}
    train_recipe("dense_descriptors", out, TINY | values)
    return out


def ranking_loss(ranking, net, batch):
    torch.manual_seed(1)
    sources, places = training_points(32, batch["homography"])
    first, second = net(batch["views"].flatten(0, 1), torch.cat([sources, places])).chunk(2)
    return ranking(first, second, project(batch["homography"], sources), places, 32)


def built(prepared, **values):
    torch.manual_seed(0)
    return DenseDescriptors(parse(DenseDescriptors, {**TINY, **values}, "test"), prepared)


@pytest.mark.parametrize(("weight", "volume"), [(0.3, 1), (0.3, 2 * 4**4), (2.0, 2**22), (0.0, 1)])
def test_separate_subgraphs_give_the_gradients_of_one_backward(prepared, monkeypatch, weight, volume):
    monkeypatch.setattr(module, "MAX_VOLUME", volume)
    recipe = built(prepared, loss={"unsupervised": weight})
    batch = recipe.data().batch(np.array([0, 300, 900]), np.random.default_rng(0))
    whole = copy.deepcopy(recipe)

    torch.manual_seed(1)
    losses = recipe.step(batch, Progress(0, 0, 1, 1, loss_scale=0.25))
    cells = whole.net(batch["views"].flatten(0, 1), cell_centres(32).flatten(0, 1).expand(6, -1, -1))
    loss = ranking_loss(whole.ranking, whole.net, batch) + weight * pyramid_loss(
        *cells.mT.unflatten(2, (4, 4)).chunk(2)
    )
    (0.25 * loss).backward()

    torch.testing.assert_close(losses["loss"], loss.detach())
    for ours, theirs in zip(recipe.parameters(), whole.parameters(), strict=True):
        assert theirs.grad.any()
        torch.testing.assert_close(ours.grad, theirs.grad, atol=1e-6, rtol=1e-4)


def test_real_pairs_are_cropped_where_they_overlap_and_feed_the_unsupervised_loss_alone(tmp_path):
    (tmp_path / "coins").mkdir()
    Image.fromarray(PHOTOGRAPH[:, :120]).save(tmp_path / "coins/a.png")
    values = {"data": {**TINY["data"], "max_side": 128, "pairs": str(tmp_path)}, "loss": {}}
    with pytest.raises(InputError, match="holds no pair"):
        read_pairs(tmp_path, parse(DenseDescriptors, values, "test").data)

    Image.fromarray(np.rot90(PHOTOGRAPH[:, 30:])).save(tmp_path / "coins/b.png")
    recipe = built(DenseDescriptors.prepare(parse(DenseDescriptors, values, "test")), **values)
    assert DenseDescriptors.inputs(recipe.params) == [tmp_path]
    batch = recipe.data().batch(np.arange(12), np.random.default_rng(0))
    first, second = batch["real"][:, :, 0].flatten(2)
    assert np.median(np.corrcoef(first, second).diagonal(12)) > 0.4

    def losses(**changed):
        torch.manual_seed(1)
        return copy.deepcopy(recipe).step(batch | changed, Progress(0, 0, 1, 1))

    usual, other = losses(), losses(real=batch["views"])
    assert usual["ranking"] == other["ranking"]
    assert usual["pyramid"] != other["pyramid"]


def test_the_memory_of_the_loss_counts_and_is_in_the_state_dict(prepared):
    recipe, restored, forgetful = (built(prepared) for _ in range(3))
    batch = recipe.data().batch(np.array([0, 300]), np.random.default_rng(0))

    def loss(recipe):
        torch.manual_seed(1)
        return recipe.step(batch, Progress(0, 0, 1, 1))["ranking"]

    loss(recipe)
    restored.load_state_dict(recipe.state_dict())
    assert loss(recipe) == loss(restored) > loss(forgetful)


def test_training_lowers_the_loss_on_photographs_it_never_saw(prepared, trained):
    rng, photograph = np.random.default_rng(0), torch.from_numpy(PHOTOGRAPH.copy())[None]
    batch = Crops([photograph], anchors(photograph, rng)[None], 32, True).batch(np.arange(24), rng)
    recipe = built(prepared, model={"width": 16, "depth": 1}, loss={})
    recipe.load_state_dict(load_file(trained / "model.safetensors"))

    after, before = (ranking_loss(RankingLoss(0), net, batch) for net in (recipe.net.eval(), recipe.untrained()))
    assert after < before - 0.02


@pytest.mark.parametrize("network", ["patches", "convmixer"])
def test_colours_of_one_brightness_are_told_apart_and_grey_is_as_grey_rgb(network):
    torch.manual_seed(0)
    net = build(parse(DenseDescriptors, {"model": {"network": network, "width": 16}}, "test")).eval()
    grey, points = torch.rand(1, 40, 40), 10 + 20 * torch.rand(9, 2)
    tinted = grey + torch.tensor([0.587, -0.299, 0])[:, None, None] * torch.randn(40, 40)
    torch.testing.assert_close(net.describe(grey, points), net.describe(grey.expand(3, -1, -1), points))
    assert (net.describe(grey, points) - net.describe(tinted, points)).norm(dim=1).min() > 0.02


def test_the_pretrained_preset_takes_the_published_names_and_trains_its_backbone(prepared, tmp_path, monkeypatch):
    preset, published, unused = "resnet18", "layer2.0.downsample.1.running_var", ["layer3.0.conv1.weight", "fc.bias"]
    weights = built(prepared, preset=preset).net.backbone.state_dict()
    weights[published] += 1
    save_file(weights | {name: torch.ones(1) for name in unused}, tmp_path / "model.safetensors")
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda _, file, **__: tmp_path / file)
    recipe = built(prepared, preset=preset)
    given = initial_weights(recipe, recipe.params.train)
    torch.testing.assert_close(given, {f"net.backbone.{name}": tensor for name, tensor in weights.items()})
    recipe.step(recipe.data().batch(np.array([0]), np.random.default_rng(0)), Progress(0, 0, 1, 1))
    assert all(parameter.grad is not None for parameter in recipe.net.backbone.parameters())


def test_dinov2_starts_no_new_run_but_describes_as_it_did_in_stored_models(prepared):
    with pytest.raises(InputError, match="only stored models have it"):
        built(prepared, model={"network": "dinov2"})
    net = PatchNetwork(ModelParams(network="dinov2", width=8, depth=1)).eval().requires_grad_(False)
    for index, (_, tensor) in enumerate(sorted(net.named_parameters())):
        tensor.copy_((torch.arange(tensor.numel()) % 97 + index).sin().view_as(tensor) / 10)
    image = (torch.arange(30 * 40.0) ** 2 % 251).view(1, 30, 40) / 251
    as_released = [-0.04083, 0.02083, -0.12994, 0.02511]
    assert net.describe(image, torch.tensor([[20.5, 11.0]]))[0, :4].tolist() == pytest.approx(as_released, abs=1e-4)


def test_the_headline_is_the_mean_over_the_exported_pairs(trained):
    headline = json.loads((trained / "metrics.json").read_text())["headline"]
    rows = pl.read_csv(trained / "samples" / "pairs.csv")
    assert set(rows["sequence"]) == {"chelsea.png", "coins.png"}
    assert set(headline["baselines"]) == {"raw_patches", "untrained", "sift", "root_sift"}
    for method, figure in {"model": headline["model"], **headline["baselines"]}.items():
        assert figure == pytest.approx(np.mean(rows.filter(method=method)["mma_3"].to_list()))


def test_the_predictor_matches_a_turned_copy_in_the_pixels_it_was_given(trained):
    colour = np.repeat(np.rot90(PHOTOGRAPH)[:, :, None], 3, 2) * 257.0  # larger than data.max_side, and in 16 bits
    found = load(trained)({"image1": PHOTOGRAPH.tolist(), "image2": colour})
    x, y = found["points1"].T
    distances = np.linalg.norm(found["points2"] - np.stack([y, PHOTOGRAPH.shape[1] - 1 - x], 1), axis=1)
    assert len(distances) >= 5
    assert np.median(distances) < 0.5
    assert (np.diff(found["scores"]) <= 0).all()
    assert 0.9 < found["scores"][0] < 1.001


def test_the_predictor_takes_keypoints_of_ones_own(trained):
    points = np.random.default_rng(0).uniform(10, 54, (30, 2)).astype("f4")
    image = PHOTOGRAPH[:64, :64]
    found = load(trained)({"image1": image, "image2": image, "keypoints1": points, "keypoints2": points[::-1]})
    np.testing.assert_array_equal(found["points1"], found["points2"])
    beside = load(trained)({"image1": image, "image2": image, "keypoints1": points[:1], "keypoints2": points[:1] + 2})
    np.testing.assert_array_equal(beside["points2"], points[:1] + 2)
    np.testing.assert_array_equal(np.sort(found["points1"], 0), np.sort(points, 0))


def test_a_blank_image_has_no_matches(trained):
    found = load(trained)({"image1": PHOTOGRAPH, "image2": np.ones((17, 30))})
    assert [array.shape for array in found.values()] == [(0, 2), (0, 2), (0,)]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"image1": [[1, 2], [3]]}, "not an array of numbers"),
        ({"image1": np.zeros((3, 40, 40))}, "grey, RGB or RGBA"),
        ({"image1": np.zeros((5, 40))}, "too small"),
        ({"image1": np.full((40, 40), np.nan)}, "not a finite number"),
        ({"keypoints1": [[100, 140]]}, "outside its image"),
    ],
)
def test_the_predictor_names_what_is_wrong(trained, change, message):
    with pytest.raises(InputError, match=message):
        load(trained)({"image1": PHOTOGRAPH, "image2": PHOTOGRAPH, **change})
