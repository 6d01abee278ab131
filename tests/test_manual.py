"""The manual's links, and its two references, against the tree and the code."""

import inspect
import pkgutil
import re
from importlib import import_module
from pathlib import Path
from typing import get_args, get_origin

import pytest
from pydantic import BaseModel
from pydantic_core import to_jsonable_python
from ruamel.yaml import YAML

from sidmill.params.run import TrainParams
from sidmill.params.schema import Params

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
PUBLIC_MODULES = ("sidmill", "sidmill.lm", "sidmill.engine", "sidmill.recipes", "sidmill.project")


def resolves(target, anchor):
    if not anchor or not target.exists():
        return target.exists()
    headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
    return anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]


def test_every_link_leads_to_a_page_and_heading():
    broken = [
        (page.name, path, anchor)
        for page in PAGES
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text())
        if not resolves(page.parent / path if path else page, anchor)
    ]
    assert not broken


def test_every_page_that_the_source_names_exists():
    named = {
        found
        for file in [*ROOT.glob("src/**/*.py"), *ROOT.glob("pipelines/*.py"), ROOT / "params.yaml"]
        for found in re.findall(r"(docs/[\w/-]+\.md)#?([\w-]*)", file.read_text())
    }
    assert named
    assert not [(path, anchor) for path, anchor in named if not resolves(ROOT / path, anchor)]


def test_every_source_file_that_the_manual_names_exists():
    named = {path for page in PAGES for path in re.findall(r"`(src/[\w/.]+)`", page.read_text())}
    architecture = (ROOT / "docs/architecture.md").read_text()
    named |= {f"src/sidmill/{path}" for path in re.findall(r"`(?!tests/|src/)([a-z_/]+\.py)`", architecture)}
    assert not [path for path in named if not (ROOT / path).exists()]


def table_rows(page):
    """For each row that starts with code, the pieces of code in its first cell, and its second cell."""
    for first, second in re.findall(r"^\| (`.*?) \|(.*?)\|", (ROOT / "docs" / page).read_text(), re.MULTILINE):
        yield re.findall(r"`(.*?)`", first), second.strip()


def defaults(model, prefix=""):
    """Each dotted key with its default. A section that is off by default is a key too."""
    for name, field in model.model_fields.items():
        key = prefix + name
        default = "required" if field.is_required() else field.get_default(call_default_factory=True)
        if not isinstance(default, BaseModel):
            yield key, to_jsonable_python(default)
        for kind in (field.annotation, *get_args(field.annotation)):
            if (
                inspect.isclass(kind) and issubclass(kind, BaseModel) and not name.startswith("module_")
            ):  # see engine.md
                yield from defaults(kind, f"{key}.")
            elif (
                kind is not field.annotation and get_origin(kind) is dict and hasattr(get_args(kind)[1], "model_fields")
            ):
                yield from defaults(get_args(kind)[1], f"{key}.NAME.")


def test_the_params_reference_has_every_key_with_its_default_and_no_other():
    listed = {}
    for keys, cell in table_rows("params.md"):
        values = [YAML(typ="safe").load(value) for value in re.findall(r"`(.*?)`", cell) or [cell]]
        listed |= dict(zip(keys, values * len(keys) if len(values) == 1 else values, strict=True))
    assert listed == dict(defaults(Params))


def test_the_params_reference_says_how_a_recipes_defaults_differ():
    shown = re.search(r"starts from `(.*?)`", (ROOT / "docs/params.md").read_text())[1]
    semantic = Params().train.model_dump()
    differing = {key: value for key, value in TrainParams().model_dump().items() if value != semantic[key]}
    assert YAML(typ="safe").load(shown) == differing


NAMES = [name for names, _ in table_rows("python.md") for name in names]
FULL_NAMES = [name.partition("(")[0] for name in NAMES if name.startswith("sidmill.")]


@pytest.mark.parametrize("module", PUBLIC_MODULES)
def test_the_python_reference_has_every_exported_name(module):
    assert {f"{module}.{name}" for name in import_module(module).__all__} <= set(FULL_NAMES)


def signature(function):
    """As the page writes it: with no `self` and no annotations."""
    parameters = inspect.signature(function).parameters.values()
    plain = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    return str(inspect.Signature(plain)).replace("'", '"')


def has_attribute(owner, name):
    return hasattr(owner, name) or any(
        re.search(rf"self\.{name}\b[^=\n(]*= |^    {name}: ", inspect.getsource(each), re.MULTILINE)
        for each in owner.__mro__
        if each.__module__.startswith("sidmill")
    )


@pytest.mark.parametrize("entry", NAMES)
def test_each_name_in_the_python_reference_exists_with_that_signature(entry):
    name, bracket, arguments = entry.partition("(")
    owner, _, member = name.rpartition(".")
    if not name.startswith("sidmill."):
        owner = next(each for each in FULL_NAMES if each.endswith(f".{owner}"))
    owner = pkgutil.resolve_name(owner)
    if bracket:
        assert signature(getattr(owner, member)) == bracket + arguments
    else:
        assert has_attribute(owner, member) if inspect.isclass(owner) else hasattr(owner, member)
        assert not inspect.isfunction(getattr(owner, member, None)), "give its signature"
