"""The hash of a recipe's code, which goes into the fingerprint of its runs."""

import ast
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import ModuleType

from sidmill.storage import file_hash, fingerprint

PACKAGE = Path(__file__).parents[1]
# Besides its own folder, all the code that a built-in model's weights can follow from.
SHARED_CODE = (
    "[!_]*.py",
    "catalog/*.py",
    "embed/*.py",
    "engine/**/*.py",
    "migrate/*.py",
    "recipes/*.py",
    "search/*.py",
    "tables/*.py",
)


def code_files(recipe: type) -> set[Path]:
    """For a user's recipe, only their own files, so that its runs resume after an upgrade of sidmill."""
    modules = [sys.modules[base.__module__] for base in recipe.__mro__]
    modules = modules[: modules.index(sys.modules["sidmill.engine.recipe"])]
    files = {Path(file) for module in modules if (file := getattr(module, "__file__", None))}
    if own := [file for file in files if file.is_relative_to(PACKAGE)]:
        files |= {each for file in own for each in file.parent.glob("*.py")}
        files |= {each for pattern in SHARED_CODE for each in PACKAGE.glob(pattern)}
    return files.union(*map(_own_imports, modules))


def _own_imports(module: ModuleType) -> set[Path]:
    """The files that a user's module imports, however indirectly, from its folder or, if installed, its package."""
    file = Path(getattr(module, "__file__", None) or "")
    if file.suffix != ".py" or file.is_relative_to(PACKAGE):
        return set()
    root = file.parents[module.__name__.count(".") + (file.stem == "__init__")]
    within = root / module.__name__.partition(".")[0] if root.name.endswith("-packages") else root
    found, waiting = {file}, [file]
    while waiting:
        for path in _imported_paths(waiting.pop(), root):
            for each in {path / "__init__.py", path.parent / f"{path.name}.py"} - found:
                if each.is_file() and each.is_relative_to(within) and not each.is_relative_to(PACKAGE):
                    found.add(each)
                    waiting.append(each)
    return found


def _imported_paths(file: Path, root: Path) -> Iterator[Path]:
    """Where each module that `file` names in an import would lie, without its suffix."""
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (root.joinpath(*each.name.split(".")) for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            source = (file.parents[node.level - 1] if node.level else root).joinpath(*(node.module or "").split("."))
            yield from (source, *(source / each.name for each in node.names))


def class_files(classes: Iterable[type]) -> set[Path]:
    """The user's own code behind these classes. An installed package, such as torch, is left out."""
    modules = {sys.modules[base.__module__] for each in classes for base in each.__mro__}
    own = [module for module in modules if "-packages" not in (getattr(module, "__file__", None) or "")]
    return {file for module in own for file in _own_imports(module)}


def code_hash(recipe: type, submodules: Iterable[type] = ()) -> str:
    return fingerprint(sorted(map(file_hash, code_files(recipe) | class_files(submodules))))
