"""dvc.yaml and params.yaml against the code that they describe."""

import ast
from pathlib import Path

import pytest
from projects import REPOSITORY
from ruamel.yaml import YAML

from sidmill.params import Params, parse, read_file

STAGES = {
    name: stage.get("do", stage) for name, stage in YAML(typ="safe").load(REPOSITORY / "dvc.yaml")["stages"].items()
}
COMPUTING = ("catalog", "evaluate", "ids", "quantize", "recipes")
# Imported to check inputs, to read what a stage wrote, or for a default: they decide nothing in the importing stage.
INCIDENTAL = {
    "prepare": set(),
    "train": {"ids/release.py", "ids/unique.py"},
    "assign": set(),
    "evaluate": {"ids/release.py"},
    "recommend": set(),
}


@pytest.mark.parametrize("stage", INCIDENTAL)
def test_a_stage_depends_on_the_modules_that_its_function_imports(stage):
    source = Path("src/sidmill/stages") / f"{stage}.py"
    needed = {source}
    for node in ast.walk(ast.parse((REPOSITORY / source).read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.partition(".")[2].startswith(COMPUTING):
            module = Path("src", *node.module.split("."))
            files = [module / alias.name for alias in node.names] if (REPOSITORY / module).is_dir() else [module]
            needed |= {file.with_suffix(".py") for file in files}
    needed -= {Path("src/sidmill") / name for name in INCIDENTAL[stage]}
    assert [file for file in needed if not any(map(file.is_relative_to, STAGES[stage]["deps"]))] == []


def test_the_params_file_gives_the_defaults():
    assert parse(read_file(REPOSITORY / "params.yaml")) == Params()


def test_assign_depends_on_every_param_that_a_manifest_records():
    from sidmill.stages.identity import RECORDED

    assert set(RECORDED) == set(STAGES["assign"]["params"])
