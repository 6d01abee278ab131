"""Starting a run from other weights: `train.init` for the recipe, and `train.module_init` for each module."""

import argparse
import logging
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sidmill.engine.checkpoint import initial_weights_path, read_tensors
from sidmill.errors import InputError
from sidmill.migrate.models import optional_tensors
from sidmill.params.run import InitParams, TrainParams

if TYPE_CHECKING:
    from torch import Tensor, nn

log = logging.getLogger("sidmill")

TORCH_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin")
WRAPPERS = ("model_state_dict", "state_dict", "model")  # the keys under which trainers save the weights


def sources(train: TrainParams) -> Iterator[tuple[str, str, InitParams]]:
    """For each start, its param, its module ("" for the whole recipe) and its settings. Later ones win."""
    if train.init:
        yield "train.init", "", train.init
    for module in sorted(train.module_init):
        yield f"train.module_init.{module}", module, train.module_init[module]


def _read(path: Path, param: str) -> dict[str, "Tensor"]:
    import torch
    from safetensors import SafetensorError

    if path.suffix.lower() not in TORCH_SUFFIXES:
        try:
            return read_tensors(path)
        except SafetensorError:
            advice = f"If it is from torch.save, end its name in {', '.join(TORCH_SUFFIXES)}."
            raise InputError(f"{param}.path: {path} is not a safetensors file. {advice}") from None

    def flattened(value: Any, name: str) -> Iterator[tuple[str, "Tensor"]]:
        if isinstance(value, torch.Tensor):
            yield name[1:], value.detach()
        elif isinstance(value, Mapping):
            for key, inner in value.items():
                yield from flattened(inner, f"{name}.{key}")

    try:
        with warnings.catch_warnings(action="ignore"), torch.serialization.safe_globals([argparse.Namespace]):
            content = torch.load(path, "cpu", weights_only=True)
        weights = next((content[key] for key in WRAPPERS if isinstance(content.get(key), Mapping)), content)
        return dict(flattened(weights, ""))
    except Exception:  # a damaged pickle fails in many ways
        raise InputError(
            f"{param}.path: {path} is damaged, or holds more than tensors and plain values, so loading it could run "
            "code. If you trust it, save its weights alone, with torch.save(model.state_dict(), path)."
        ) from None


def initial_weights(recipe: "nn.Module", train: TrainParams) -> dict[str, "Tensor"]:
    """The tensors that the params select and that fit `recipe`."""
    own, later = recipe.state_dict(), optional_tensors(type(recipe))
    found: dict[str, Tensor] = {}
    for param, module, init in sources(train):
        found |= _fitting(own, later, param, module, init)
    return found


def _within(name: str, module: str) -> bool:
    return not module or f"{name}.".startswith(f"{module}.")


def _fitting(
    own: Mapping[str, "Tensor"], later: Sequence[str], param: str, module: str, init: InitParams
) -> dict[str, "Tensor"]:
    """If `init` is strict, all that it selects must fit. A file may lack the `later` tensors."""
    for wanted, where in [(module, param), *((each, f"{param}.modules") for each in init.modules)]:
        if not any(_within(name, wanted) for name in own):
            known = ", ".join(dict.fromkeys(name.split(".")[0] for name in own))
            raise InputError(f'{where}: the recipe has no "{wanted}". It has {known}.')

    path = initial_weights_path(init, param)
    stored = _read(path, param)
    if all(name.startswith("module.") and name not in own for name in stored):  # from DistributedDataParallel
        stored = {name.removeprefix("module."): tensor for name, tensor in stored.items()}
    if module and not any(_within(name, module) for name in stored):  # the module's own state_dict
        stored = {f"{module}.{name}": tensor for name, tensor in stored.items()}

    def selected(name: str) -> bool:
        wanted = _within(name, module) and any(_within(name, each) for each in init.modules or [""])
        return wanted and not (init.ignore and re.search(init.ignore, name))

    fitting = {}
    for name in filter(selected, dict.fromkeys([*own, *stored])):
        here, there = (tuple(side[name].shape) if name in side else "absent" for side in (own, stored))
        if here == there:
            fitting[name] = stored[name]
        elif init.strict and (name in stored or not any(_within(name, each) for each in later)):
            raise InputError(
                f'{param}: "{name}" is {here} in the recipe but {there} in {path}. '
                f"Leave it out with {param}.ignore, or set {param}.strict=false."
            )
    if not fitting:
        raise InputError(f"{param}: none of the selected tensors in {path} fits the recipe.")
    total = sum(_within(name, module) for name in own)
    log.info(f"{len(fitting):,} of the {total:,} tensors of {module or 'the recipe'} start from {init.path}.")
    return fitting
