"""`train.module_init`, and weights from `torch.save`. Starts from a run's folder are in test_resume.py."""

import argparse
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from toy import Noisy, params

from sidmill.engine import train
from sidmill.engine.initial_weights import initial_weights
from sidmill.errors import InputError


def recipe(seed):
    torch.manual_seed(seed)
    return Noisy(params())


def taken(**train):
    return initial_weights(recipe(0), params(**train).train)


@pytest.mark.parametrize(
    "saved",
    [
        lambda source: source.body.state_dict(),
        lambda source: source.state_dict(),
        lambda source: {"body": source.body.state_dict(), "head": source.head.state_dict()},
        lambda source: {"model": source.state_dict(), "step": 3, "args": argparse.Namespace(lr=1)},
        lambda source: {"state_dict": {f"module.{name}": each for name, each in source.body.state_dict().items()}},
    ],
)
def test_a_module_starts_from_a_pt_file_as_trainers_save_it(saved, tmp_path):
    torch.save(saved(recipe(1)), tmp_path / "body.PT")
    found = taken(module_init={"body": {"path": str(tmp_path / "body.PT")}})
    torch.testing.assert_close(found, recipe(1).body.state_dict(prefix="body."))


def test_each_module_has_its_own_file_which_wins_and_names_the_run(tmp_path):
    whole, head = tmp_path / "whole.safetensors", tmp_path / "head.pt"
    save_file(recipe(1).state_dict(), whole)
    torch.save(recipe(2).head.state_dict(), head)
    chosen = params(steps=1, lr=1e-9, init={"path": str(whole)}, module_init={"head": {"path": str(head)}})
    result = train(Noisy, chosen, tmp_path)
    torch.testing.assert_close(result.last.weights()["head.bias"], recipe(2).head.bias)
    torch.testing.assert_close(result.last.weights()["late.bias"], recipe(1).late.bias)
    torch.save(recipe(3).head.state_dict(), head)
    assert train(Noisy, chosen, tmp_path).fingerprint != result.fingerprint


def test_a_pt_file_that_would_run_code_is_refused_and_runs_none(tmp_path):
    class Touches:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    torch.save({"weight": torch.ones(1, 8), "bias": Touches()}, tmp_path / "head.pt")
    with pytest.raises(InputError, match="could run code"):
        taken(module_init={"head": {"path": str(tmp_path / "head.pt")}})
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("module", "file", "message"),
    [
        ("tail", "body.pt", 'train.module_init.tail: the recipe has no "tail"'),
        ("head", "body.pt", r'"head.weight" is \(1, 8\) in the recipe but absent'),
        ("head", "cut.pt", "cut.pt is damaged"),
        ("head", "body.weights", "not a safetensors file. If it is from torch.save"),
        ("head", "none.pt", "train.module_init.head.path: no intact checkpoint"),
    ],
)
def test_a_wrong_module_or_file_is_named(module, file, message, tmp_path):
    torch.save(recipe(1).body.state_dict(), tmp_path / "body.pt")
    (tmp_path / "body.weights").write_bytes((tmp_path / "body.pt").read_bytes())
    (tmp_path / "cut.pt").write_bytes((tmp_path / "body.pt").read_bytes()[:500])
    with pytest.raises(InputError, match=message):
        taken(module_init={module: {"path": str(tmp_path / file)}})


def test_a_model_that_the_hub_does_not_give_is_named(monkeypatch):
    def unreachable(*_, **__):
        raise OSError

    monkeypatch.setattr("huggingface_hub.hf_hub_download", unreachable)
    with pytest.raises(InputError, match='could not be fetched from "a/b"'):
        taken(init={"path": "hf://a/b"})
