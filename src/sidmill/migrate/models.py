"""The built-in recipes' models of formats 1 and 2, and the names that MLflow models hold."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

LOADERS = {"sidmill.pipeline.models:predictor": "tokenizer", "sidmill.recipes.models:load": "recipe"}


@dataclass(frozen=True)
class _Format1:
    params: Mapping[str, Mapping[str, Any]]  # those that came later, with the values that such a model implies
    lacks: tuple[str, ...] = ()  # the modules and tensors that came later
    preset: str | None = None  # the preset that has its network today, if "small" no longer does
    known_by: str | None = None  # a tensor of that network


_BODY = {"encoder": "mlp", "decoder": "mlp", "correctives": "none", "surface": "none", "frame": "rest", "refine": 0}
_FORMAT_1 = {
    "body_vae": _Format1(
        {"model": _BODY, "loss": {"vertex": "squared"}},
        lacks=("basis.root_frame", "basis.slopes"),
        preset="mlp",
        known_by="decoder.deep.0.weight",
    ),
    "dense_descriptors": _Format1(
        {"data": {"colour": False}, "model": {"network": "convmixer"}, "match": {"max_tilt": 1, "contrast": 0}},
        preset="convmixer",
        known_by="net.mixers.0.space.weight",
    ),
    "diffusion_planner": _Format1(
        {"plan": {"candidates": 1}}, lacks=("planner.critic", "planner.constraint", "planner.change_scale")
    ),
    "trajectory": _Format1({"model": {"futures": 0}}, lacks=("network.futures", "network.lanes")),
}
_BEFORE_FORMAT_3 = {"trajectory": {"data": {"road_reach": 100}}}


def loader(name: str) -> str:
    """Today's name of an MLflow model's loader. The first models stored a module path."""
    return LOADERS.get(name, name)


def implied_params(recipe: str, format_version: int) -> Mapping[str, Any]:
    """The values to lay a stored model's params over, in place of today's defaults."""
    later = _BEFORE_FORMAT_3.get(recipe, {}) if format_version < 3 else {}
    return {**later, **(_FORMAT_1[recipe].params if format_version == 1 else {})}


def optional_tensors(kind: type) -> tuple[str, ...]:
    """What a file of the recipe's weights may lack. Their initial values must change nothing."""
    return _format_1(kind).lacks


def preset(kind: type, named: str | None, initial_tensors: Callable[[], Collection[str]]) -> str | None:
    """The preset `named`, unless `train.init` holds a network of format 1 that the default preset no longer has."""
    old = _format_1(kind)
    if not old.preset or named not in (None, "small"):
        return named
    tensors = initial_tensors()
    return old.preset if old.known_by in tensors and not any(name in tensors for name in old.lacks) else named


def _format_1(kind: type) -> _Format1:
    """A user's subclass of a built-in recipe takes the same weights."""
    modules = {base.__module__ for base in kind.__mro__}
    found = (old for name, old in _FORMAT_1.items() if f"sidmill.recipes.{name}.recipe" in modules)
    return next(found, _Format1({}))
