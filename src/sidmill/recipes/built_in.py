"""What a recipe that ships with sidmill adds to `Recipe`, so that one pipeline prepares, serves and exports it."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any, ClassVar, TypeVar, cast

import numpy as np
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from sidmill.engine import Recipe
from sidmill.engine.classes import replace_modules
from sidmill.engine.rng import Stream, preserved, reseed
from sidmill.errors import InputError
from sidmill.storage import atomic

FORMAT_VERSION = 1

Tensors = dict[str, Tensor]
Predictor = Callable[[Mapping[str, Any]], dict[str, np.ndarray]]
Module = TypeVar("Module", bound=nn.Module)


class BuiltIn(Recipe):
    """Its params have a section `data` that derives from `DataFiles`."""

    extra_modules: ClassVar[tuple[str, ...]] = ("matplotlib",)  # what training imports from the recipe's extra

    def __init__(self, params: Any, prepared: Tensors) -> None:
        """Build the modules, for the tensors that `prepare` gave."""
        super().__init__(params)

    @classmethod
    @abstractmethod
    def prepare(cls, params: Any) -> Tensors:
        """Read or generate the data, and split it. It depends on `params.seed` and `params.data` alone."""

    @classmethod
    @abstractmethod
    def predictor(cls, params: Any, weights: Tensors) -> Predictor:
        """The trained model as a function from named arrays to named arrays, made without the data.

        It takes nested lists too, as they come from JSON, and answers wrong input with an `InputError`.
        """

    @abstractmethod
    def example(self) -> dict[str, np.ndarray]:
        """A small input for the predictor."""

    def export(self, folder: Path) -> None:
        """Write samples for people to open, such as meshes, into the existing `folder`. Runs after `headline`."""

    @classmethod
    def write_prepared(cls, params: Any, path: Path) -> None:
        """Write what `prepare` gives to the file `path`."""
        if missing := [module for module in cls.extra_modules if not find_spec(module)]:
            extra = cls.__module__.split(".")[-2].replace("_", "-")
            raise InputError(f'This recipe needs {" and ".join(missing)}. Run `pip install "sidmill[{extra}]"`.')
        if absent := [given for given in cls.inputs(params) if not given.exists()]:
            raise InputError(f"{absent[0]}: no such file or folder.")
        with preserved():
            reseed(params.seed, Stream.BUILD, 1, "cpu")
            tensors = {name: tensor.contiguous().clone() for name, tensor in cls.prepare(params).items()}
        with atomic(path) as draft:
            save_file(tensors, draft, {"format_version": str(FORMAT_VERSION)})

    @classmethod
    def inputs(cls, params: Any) -> list[Path]:
        if params.data.files:
            return params.data.files.paths()
        return [Path(params.data.path).expanduser()] if params.data.path else []


def restored(module: Module, params: Any, weights: Tensors, name: str = "") -> Module:
    """The recipe's module `name` in eval mode, with the user's classes, and with those of its weights that are given.

    With no name, the children of `module` are the recipe's.
    """
    owner = nn.ModuleDict({name: module}) if name else module
    named = params.train.module_class
    replace_modules(owner, {path: each for path, each in named.items() if hasattr(owner, path.split(".")[0])})
    own = {key: tensor for key, tensor in weights.items() if key.startswith(f"{name}." if name else "")}
    owner.load_state_dict(owner.state_dict() | own)
    return cast(Module, owner.get_submodule(name).eval())


def build(kind: type[Recipe], prepared: Path | None) -> Callable[[Any], Recipe]:
    """What the engine calls to make the recipe. The worker reads `prepared`, so no data is pickled on the way there."""
    return _FromFile(kind, prepared) if prepared else kind


class _FromFile:
    def __init__(self, kind: Any, prepared: Path) -> None:
        self.kind, self.prepared, self.__name__ = kind, prepared.resolve(), kind.__name__

    def __call__(self, params: Any) -> Recipe:
        return self.kind(params, load_file(self.prepared))
