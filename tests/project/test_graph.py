"""dvc.yaml and params.yaml against the code that they describe."""

import re
from pathlib import Path

import grimp
import pytest
from projects import REPOSITORY
from ruamel.yaml import YAML

from sidmill.engine.code_hash import PACKAGE, code_files
from sidmill.engine.run import flatten
from sidmill.migrate.params import current
from sidmill.params import Params, parse, read_file
from sidmill.recipes.models import CLASSES, built_in
from sidmill.recommender.recipe import NextId
from sidmill.tokenizer.recipe import SemanticIds

GRAPHS = [
    YAML(typ="safe").load(REPOSITORY / name) for name in ("dvc.yaml", "src/sidmill/project/recommender_graph.yaml")
]
STAGES = {name: stage.get("do", stage) for graph in GRAPHS for name, stage in graph["stages"].items()}
MODULES = {"recommend": "sidmill.recommender.audit", "recommender": "sidmill.recommender.training"}
PLUMBING = {"sidmill.errors", "sidmill.storage"}  # they decide no result


@pytest.fixture(scope="module")
def imported():
    """The files of a module and of all that it imports, however indirectly."""
    graph = grimp.build_graph("sidmill", cache_dir=None)

    def files(module):
        paths = [Path("src", *name.split(".")) for name in {module, *graph.find_upstream_modules(module)} - PLUMBING]
        return [path / "__init__.py" if (REPOSITORY / path).is_dir() else path.with_suffix(".py") for path in paths]

    return files


@pytest.mark.parametrize("stage", sorted(STAGES.keys() - {"prune"}))
def test_a_stage_depends_on_every_module_that_its_function_can_reach(stage, imported):
    needed = imported(MODULES.get(stage, f"sidmill.stages.{stage}"))
    assert [file for file in needed if not any(map(file.is_relative_to, STAGES[stage]["deps"]))] == []


@pytest.mark.parametrize("kind", [SemanticIds, NextId, *map(built_in, CLASSES)])
def test_a_runs_fingerprint_covers_the_engine_and_all_the_code_that_its_recipe_can_reach(kind, imported):
    needed = {*imported(kind.__module__), *imported("sidmill.engine.launch")}
    hashed = {Path("src/sidmill", file.relative_to(PACKAGE)) for file in code_files(kind)}
    assert {file for file in needed - hashed if file.parent.name != "params"} == set()  # their values are hashed


def test_the_params_file_gives_the_defaults():
    assert parse(read_file(REPOSITORY / "params.yaml")) == Params()


def test_assign_depends_on_every_param_that_a_manifest_records():
    from sidmill.stages.identity import RECORDED

    assert set(RECORDED) == set(STAGES["assign"]["params"])


def test_the_flows_import_nothing_of_sidmill_but_the_project_module():
    graph = grimp.build_graph("sidmill", "pipelines", cache_dir=None)
    used = {
        name for flow in graph.find_descendants("pipelines") for name in graph.find_modules_directly_imported_by(flow)
    }
    assert {name for name in used if name.startswith("sidmill")} == {"sidmill.project"}


def test_todays_graph_needs_no_param_that_the_first_releases_file_lacks_after_an_upgrade(released):
    given = flatten(current(read_file(released / "project/params.yaml")))
    needed = set(re.findall(r"foreach: \$\{(.+?)\}", (REPOSITORY / "dvc.yaml").read_text()))
    needed |= {key for stage in GRAPHS[0]["stages"].values() for key in stage.get("do", stage).get("params", ())}
    assert {key for key in needed if not any(f"{each}.".startswith(f"{key}.") for each in given)} == set()
