"""`train.module_class` and `data.files`, in each recipe."""

import json
import sys
from importlib import import_module

import numpy as np
import pytest
import torch
from PIL import Image
from test_diffusion_planner_auctions import lines
from test_diffusion_planner_logs import episode, written

from sidmill import InputError, params, recipes
from sidmill.commands.train import train_recipe
from sidmill.recipes import models
from sidmill.recipes.body_vae.capture import write_capture
from sidmill.recipes.body_vae.generate import generate

PARTS = ("train", "validation", "test")
OWN = """
from torch import nn

class Gated(nn.Linear):
    def forward(self, rows):
        return super().forward(rows).tanh()
"""
LINEAR = {
    "body_vae": ("surface.second", 16, 16),
    "dense_descriptors": ("net.head", 8, 128),
    "diffusion_planner": ("planner.inverse", 32, 1),
    "trajectory": ("network.embed", 4, 8),
}


def tiny(name, **more):
    return params.overlay(import_module(f"test_{name}").TINY, {"train.steps": 2, "tracking.tensorboard": False} | more)


def with_class(name, named="my_layers:Gated"):
    path, inputs, outputs = LINEAR[name]
    given = {"name": named, "args": {"in_features": inputs, "out_features": outputs}}
    return tiny(name, train={"module_class": {path: given}})


@pytest.fixture
def own(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "my_layers.py").write_text(OWN)
    yield tmp_path / "my_layers.py"
    sys.modules.pop("my_layers", None)


@pytest.mark.parametrize("name", models.CLASSES)
def test_a_named_class_is_trained_and_is_imported_on_loading_only_if_allowed(name, own, tmp_path, monkeypatch):
    monkeypatch.setattr(models.built_in(name), "pictures", lambda *_: {})
    train_recipe(name, tmp_path / "out", with_class(name))
    del sys.modules["my_layers"]
    with pytest.raises(InputError, match="would run the code of my_layers:Gated"):
        recipes.load(tmp_path / "out", allow=["my_layers:Other"])
    assert "my_layers" not in sys.modules

    model, calls = recipes.load(tmp_path / "out", allow=["my_layers:Gated"]), []
    gated = sys.modules["my_layers"].Gated
    monkeypatch.setattr(gated, "forward", lambda self, rows: calls.append(1) or torch.nn.Linear.forward(self, rows))
    model(json.loads((tmp_path / "out/samples/input.json").read_text())["inputs"])
    assert calls
    monkeypatch.setenv("SIDMILL_ALLOW_CLASSES", "torch.nn:GRU, my_layers:Gated")
    assert callable(recipes.load(tmp_path / "out"))


def test_editing_a_named_class_starts_a_new_run(own, tmp_path, monkeypatch):
    monkeypatch.setattr(models.built_in("trajectory"), "pictures", lambda *_: {})
    first = train_recipe("trajectory", tmp_path / "out", with_class("trajectory"))
    own.write_text(OWN.replace("tanh", "sin"))
    assert train_recipe("trajectory", tmp_path / "out", with_class("trajectory"))["fingerprint"] != first["fingerprint"]


@pytest.mark.parametrize(
    ("path", "given", "message"),
    [
        ("network.encodr", {"name": "torch.nn.GRU"}, "no such module. It has network, network.embed, network.encoder"),
        ("network.encoder", {"name": "torch.nn:GRU", "args": {"size": 1}}, "GRU refuses them"),
        ("network.encoder", {"name": "pathlib:Path"}, "no subclass of torch.nn.Module"),
        ("network.encoder", {"name": "absent:Net"}, 'no module "absent"'),
        ("network.encoder", {"name": "GRU"}, "names no class"),
    ],
)
def test_a_class_that_cannot_take_a_modules_place_is_refused(path, given, message, tmp_path):
    with pytest.raises(InputError, match=message):
        train_recipe("trajectory", tmp_path, tiny("trajectory", train={"module_class": {path: given}}))


def test_the_tokenizer_takes_no_class():
    with pytest.raises(InputError, match="a release must load anywhere"):
        params.Params.parse({"train": {"module_class": {"network": {"name": "torch.nn:Identity"}}}})


def prepared(name, files, **data):
    """Of four files, the first and the last are for training."""
    lists = dict(
        zip(PARTS, ([str(file) for file in each] for each in (files[::3], files[1:2], files[2:3])), strict=True)
    )
    kind = models.built_in(name)
    return kind.prepare(models.parse(kind, tiny(name, data={"files": lists, **data}), "params"))


def test_tracks_go_where_they_are_listed(tmp_path):
    files = [tmp_path / f"{number}.txt" for number in range(4)]
    for number, file in enumerate(files):
        file.write_text(lines((frame, 1, (0.3 + number / 10) * frame, 0) for frame in range(21)))
    found = prepared("trajectory", files)
    steps = {part: (found["points"][found[part] + 1] - found["points"][found[part]])[:, 0].tolist() for part in PARTS}
    assert [steps[part] for part in PARTS] == [
        pytest.approx(each) for each in ([0.3, 0.3, 0.6, 0.6], [0.4] * 2, [0.5] * 2)
    ]


def test_meshes_go_where_they_are_listed_and_must_be_of_one_body(tmp_path):
    capture, files = generate(40, 300, 0), [tmp_path / f"{number}.npz" for number in range(4)]
    for file, frames in zip(files, torch.arange(40).split(10), strict=True):
        write_capture(file, capture, frames)
    found = prepared("body_vae", files)
    for part, frames in zip(PARTS, ([*range(10), *range(30, 40)], range(10, 20), range(20, 30)), strict=True):
        assert torch.equal(found["vertices"][found[part]], capture.vertices[list(frames)])
    write_capture(files[2], generate(20, 600, 0), torch.arange(20))
    with pytest.raises(InputError, match=r'2\.npz: "template" is not that of'):
        prepared("body_vae", files)


def test_photographs_go_where_they_are_listed(tmp_path):
    files = [tmp_path / f"{number}.png" for number in range(4)]
    for number, file in enumerate(files):
        Image.fromarray(np.random.default_rng(number).integers(256, size=(32, 40 + number), dtype=np.uint8)).save(file)
    widths = {name: each.shape[-1] for name, each in prepared("dense_descriptors", files).items()}
    names = ("training/0", "validation/images/1/1.png", "test/images/1/2.png", "training/1")
    assert [widths[name] for name in names] == [40, 41, 42, 43]


def test_logs_of_auctions_and_of_bidding_go_where_they_are_listed(tmp_path):
    files = [tmp_path / f"{number}.txt" for number in range(4)]
    for number, file in enumerate(files):
        file.write_text(lines((0, 1 + row % 7, (1 + number) / 8) for row in range(48)))
    found = prepared("diffusion_planner", files, step_auctions=1)
    assert [found[f"{part}.auctions"][:, 0].unique().tolist() for part in PARTS[1:]] == [[2 / 8], [3 / 8]]
    assert found["train.states"][..., 12].unique().tolist() == [1 / 8, 4 / 8]

    for number, file in enumerate(files):
        written(tmp_path, episode(number, 5)).replace(file)
    found = prepared("diffusion_planner", files)
    assert [found[f"{part}.budget"].tolist() for part in PARTS] == [[1000, 1003], [1001], [1002]]
