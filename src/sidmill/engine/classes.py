"""Classes that a user names as `package.module:Class`: a recipe, or a submodule in `train.module_class`."""

import sys
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import TypeVar

from torch import nn

from sidmill.errors import InputError
from sidmill.params.run import ModuleClass

Base = TypeVar("Base")


def find_class(name: str, base: type[Base], where: str) -> type[Base]:
    """Importing runs the module's code, so `name` must come from the user and never from a stored file."""
    module, _, attribute = name.partition(":")
    if str(Path.cwd()) not in sys.path:  # as `python -m` would have it, but without hiding an installed package
        sys.path.append(str(Path.cwd()))
    try:
        found = getattr(import_module(module), attribute, None)
    except ModuleNotFoundError as error:
        raise InputError(f'{where}: no module "{error.name}". Install it, or run from its folder.') from None
    if not (isinstance(found, type) and issubclass(found, base)):
        wanted = "torch.nn.Module" if base is nn.Module else f"sidmill.engine.{base.__name__}"
        raise InputError(f'{where}: {module} has no subclass of {wanted} named "{attribute}".')
    return found


def module_classes(named: Mapping[str, ModuleClass]) -> dict[str, type[nn.Module]]:
    return {path: find_class(each.name, nn.Module, f"train.module_class.{path}") for path, each in named.items()}


def replace_modules(recipe: nn.Module, named: Mapping[str, ModuleClass]) -> None:
    """Put the named classes in the place of the recipe's modules, outer ones first."""
    for path, kind in sorted(module_classes(named).items()):
        where, known = f"train.module_class.{path}", [name for name, _ in recipe.named_modules() if name]
        if path not in known:
            near = ", ".join(name for name in known if name.count(".") <= max(1, path.count(".")))
            raise InputError(f"{where}: the recipe has no such module. It has {near[:400] or 'none'}.")
        try:
            recipe.set_submodule(path, kind(**named[path].args))
        except (TypeError, ValueError) as error:
            raise InputError(f"{where}.args: {kind.__name__} refuses them: {error}.") from None
