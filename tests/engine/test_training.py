import json
import re
import sys
from pathlib import Path

import pytest

from sidmill.commands.train import train_recipe
from sidmill.engine.checkpoint import read_tensors
from sidmill.errors import InputError

RECIPE, FROM_PYTHON = re.findall(
    r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/recipes.md").read_text(), re.S
)

MORE = """
class Preset(Spirals):
    presets = {"tiny": {"width": 4, "train": {"epochs": 1, "batch_size": 1000}}}

    @classmethod
    def inputs(cls, params):
        return ["table.csv"]
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "spirals.py").write_text(RECIPE + MORE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    yield tmp_path
    sys.modules.pop("spirals", None)


def test_the_manuals_recipe_trains_and_beats_its_baseline(folder):
    metrics = train_recipe("spirals:Spirals", "out", {"width": 32})
    headline = json.loads((folder / "out/metrics.json").read_text())["headline"]
    assert headline["metric"] == "accuracy" and headline["higher_is_better"]
    assert headline["model"] == metrics["best"]["best-accuracy"]["metrics"]["accuracy"] > 0.95
    assert 0.5 <= headline["baselines"]["majority"] < 0.6
    assert read_tensors(folder / "out/model.safetensors")["net.0.weight"].shape == (32, 2)
    assert list(folder.glob("out/tensorboard/Spirals width=32 ??????/events.*"))

    scope = {}
    exec(FROM_PYTHON, scope)
    assert scope["best"].weights_path.read_bytes() == (folder / "out/best-accuracy.safetensors").read_bytes()


def test_params_lie_over_the_preset_and_the_defaults_and_changed_inputs_start_a_new_run(folder):
    def run(content):
        (folder / "table.csv").write_text(content)
        return train_recipe("spirals:Preset", "out", {"preset": "tiny", "train": {"epochs": 2}})["fingerprint"]

    assert run("a") == run("a") != run("b")
    used = json.loads((folder / "out/runs" / run("b") / "run.json").read_text())["params"]
    assert (used["width"], *(used["train"][key] for key in ("epochs", "batch_size", "lr"))) == (4, 2, 1000, 1e-2)


@pytest.mark.parametrize(
    ("recipe", "params", "message"),
    [
        ("spirals.py", {}, "Unknown recipe"),
        ("spiral:Spirals", {}, 'no module "spiral"'),
        ("spirals:spirals", {}, "no subclass of sidmill.engine.Recipe"),
        ("spirals:Recipe", {}, "must define data and step"),
        ("spirals:Spirals", {"train": {"epoch": 1}}, 'Did you mean "epochs"'),
        ("spirals:Spirals", {"train": {"optimizer": "lion"}}, "train.optimizer: Input should be 'adam'"),
        ("spirals:Preset", {"preset": "huge"}, "It has tiny"),
        ("spirals:Preset", {}, "table.csv: no such file"),
    ],
)
def test_bad_input_gets_one_clear_line_and_writes_nothing(recipe, params, message, folder):
    with pytest.raises(InputError, match=message):
        train_recipe(recipe, "out", params)
    assert not (folder / "out").exists()
