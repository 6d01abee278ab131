"""Starting a run from another one's weights alone, as `train.init` asks."""

import re
from pathlib import Path
from typing import TYPE_CHECKING

from sidmill.engine import checkpoint
from sidmill.errors import InputError
from sidmill.params.run import InitParams

if TYPE_CHECKING:
    from torch import Tensor, nn


def source_of(init: InitParams) -> Path:
    """The weights file that `init` names."""
    path = Path(init.path)
    if path.is_file():
        return path
    if (path / checkpoint.INDEX).is_file():
        sound = [each for each in checkpoint.survey(path.parent)[0] if each.folder.name == path.name]
    else:
        sound = checkpoint.survey(path / "checkpoints")[0]
    if not sound:
        raise InputError(f"train.init.path: no sound checkpoint in {path}. Name a run folder or a .safetensors file.")
    chosen = [each for each in sound if init.step in (None, each.step)]
    if not chosen:
        steps = ", ".join(str(each.step) for each in sound)
        raise InputError(f"train.init.step: {path} has no checkpoint at step {init.step}. It has {steps}.")
    return chosen[-1].weights_path


def chosen_weights(recipe: "nn.Module", init: InitParams) -> dict[str, "Tensor"]:
    """The tensors that `init` selects and that fit `recipe`. If it is strict, all that it selects must fit."""
    from safetensors import SafetensorError

    path, own = source_of(init), recipe.state_dict()
    try:
        stored = checkpoint.read_tensors(path)
    except SafetensorError:
        raise InputError(f"train.init.path: {path} is not a safetensors file, the only kind that is read.") from None

    def within(name: str, module: str) -> bool:
        return name == module or name.startswith(f"{module}.")

    def selected(name: str) -> bool:
        wanted = not init.modules or any(within(name, module) for module in init.modules)
        return wanted and not (init.ignore and re.search(init.ignore, name))

    for module in init.modules:
        if not any(within(name, module) for name in own):
            known = ", ".join(dict.fromkeys(name.split(".")[0] for name in own))
            raise InputError(f'train.init.modules: the recipe has no "{module}". It has {known}.')
    fitting = {}
    for name in filter(selected, dict.fromkeys([*own, *stored])):
        here, there = (tuple(side[name].shape) if name in side else "absent" for side in (own, stored))
        if here == there:
            fitting[name] = stored[name]
        elif init.strict:
            raise InputError(
                f'train.init: "{name}" is {here} in the recipe but {there} in {path}. '
                "Leave it out with train.init.ignore, or set train.init.strict=false."
            )
    if not fitting:
        raise InputError(f"train.init: none of the selected tensors in {path} fits the recipe.")
    return fitting
