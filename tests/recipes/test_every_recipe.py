"""What holds for all four recipes alike."""

import json
import math
import re
import shutil
import signal
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
import torch
from killing import Killer
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from sidmill import InputError, recipes
from sidmill.commands.train import train_recipe
from sidmill.engine import Progress
from sidmill.params import overlay, read_file
from sidmill.recipes import models
from sidmill.recipes.models import parse
from sidmill.tracking import registry
from sidmill.tracking.store import Store

REPOSITORY = Path(__file__).resolve().parents[2]
each_recipe = pytest.mark.parametrize("name", models.CLASSES)


def tiny(name):
    often = {"train.log_every_steps": 1, "checkpoint.every_steps": 5, "runtime.progress": False}
    return overlay(import_module(f"test_{name}").TINY, often)


@pytest.fixture(scope="module")
def outs(tmp_path_factory):
    """Each recipe's --out, after a run that nothing interrupted."""
    folders = {name: tmp_path_factory.mktemp(name) for name in models.CLASSES}
    for name, folder in folders.items():
        train_recipe(name, folder, tiny(name))
    return folders


@each_recipe
def test_a_killed_run_resumes_to_the_same_bytes(name, outs, forkserver, tmp_path):
    victim = forkserver.Process(None, train_recipe, args=(name, tmp_path, tiny(name)), kwargs={"trackers": [Killer(7)]})
    victim.start()
    victim.join()
    assert victim.exitcode == -signal.SIGKILL
    train_recipe(name, tmp_path, tiny(name), trackers=[witness := Killer(math.inf)])
    assert 5 <= witness.resumed_at <= 7
    for file in ("model.safetensors", "last.safetensors", "metrics.json"):
        assert (tmp_path / file).read_bytes() == (outs[name] / file).read_bytes()


@each_recipe
def test_a_run_leaves_a_headline_with_baselines_and_a_picture(name, outs):
    headline = json.loads((outs[name] / "metrics.json").read_text())["headline"]
    assert list(headline) == ["metric", "higher_is_better", "model", "baselines"]
    assert np.isfinite([headline["model"], *headline["baselines"].values()]).sum() == 1 + len(headline["baselines"]) > 1
    (events,) = (outs[name] / "tensorboard").iterdir()
    assert EventAccumulator(str(events)).Reload().Tags()["images"]


@each_recipe
def test_the_full_preset_takes_a_step(name):
    kind = models.built_in(name)
    params = parse(kind, {"preset": "full", **import_module(f"test_{name}").FULL_STEP}, "params")
    assert params.model == parse(kind, {"preset": "full"}, "params").model != kind.Params().model
    torch.manual_seed(0)
    recipe = kind(params, kind.prepare(params))
    with torch.no_grad():
        recipe.initialize()
    batch = recipe.data().batch(np.arange(params.train.batch_size), np.random.default_rng(0))
    losses = recipe.step(batch, Progress(epoch=0, step=0, epochs=1, steps=1))
    if (total := losses.get("loss", sum(losses.values()))).requires_grad:
        total.backward()
    norm = torch.stack([each.grad.norm() for each in recipe.parameters() if each.grad is not None]).norm()
    assert total.isfinite() and 0 < norm < torch.inf


def test_the_registered_models_load_in_a_new_process_and_predict(outs, empty_mlflow_project, run_python, tmp_path):
    shutil.copytree(empty_mlflow_project, tmp_path, dirs_exist_ok=True)
    for name, out in outs.items():
        params = parse(models.built_in(name), tiny(name), "params")
        models.save(tmp_path / name, name, params, out / "model.safetensors")
        store = Store(tmp_path, name)
        model = registry.Model(tmp_path / name, "recipe")
        registry.set_alias(store, "best", registry.register(store, store.ensure_run(name), model, "best"))
    inputs = {name: json.loads((out / "samples/input.json").read_text())["inputs"] for name, out in outs.items()}
    script = """
import json, mlflow
inputs = json.load(open("inputs.json"))
answers = {name: mlflow.pyfunc.load_model(f"models:/{name}@best").predict(inputs[name]) for name in inputs}
print(json.dumps(answers, default=lambda array: array.tolist()))
"""
    (tmp_path / "inputs.json").write_text(json.dumps(inputs))
    status, printed = run_python(script, tmp_path)
    assert status == 0
    answers = json.loads(printed)
    for name, out in outs.items():
        expected = recipes.load(out)(inputs[name])
        assert answers[name] == {key: array.tolist() for key, array in expected.items()} != {}


def test_weights_from_another_run_are_refused(outs, tmp_path):
    (tmp_path / "model.json").write_bytes((outs["trajectory"] / "model.json").read_bytes())
    (tmp_path / "model.safetensors").write_bytes((outs["body_vae"] / "model.safetensors").read_bytes())
    with pytest.raises(InputError, match="from another run"):
        recipes.load(tmp_path)


def test_a_users_own_samples_folder_is_left_alone(tmp_path):
    (tmp_path / "samples").mkdir()
    (tmp_path / "samples/mine.txt").write_text("kept")
    with pytest.raises(InputError, match="not from an earlier run"):
        train_recipe("trajectory", tmp_path, tiny("trajectory"))
    assert (tmp_path / "samples/mine.txt").read_text() == "kept"


@each_recipe
def test_the_params_file_gives_the_small_preset_and_epochs_take_the_place_of_its_steps(name):
    kind = models.built_in(name)
    assert parse(kind, read_file(REPOSITORY / "recipes" / name / "params.yaml"), "params") == kind.Params()
    assert parse(kind, {"train.epochs": 1}, "params").train.steps is None


@each_recipe
def test_no_recipe_has_a_loop_checkpoints_or_tracking_of_its_own(name):
    own = re.compile(r"torch\.optim|torch\.save|safetensors|tensorboard|mlflow|engine\.checkpoint|sidmill\.tracking")
    files = list((REPOSITORY / "src/sidmill/recipes" / name).glob("*.py"))
    assert files and [file.name for file in files if own.search(file.read_text())] == []
