"""sidmill inside a DVC project. The flows in `pipelines/` import this module and no other of sidmill.

Everything here runs in the project's folder. docs/python.md describes each name.
"""

import difflib

from sidmill.engine.run import Busy
from sidmill.engine.stopping import Interrupted
from sidmill.errors import GateError, InputError, SidmillError, run_command_line
from sidmill.project.champion import sync_champion
from sidmill.project.deployment import source
from sidmill.project.guards import child_command, exclusive
from sidmill.project.pipeline import BuiltInPipeline, Pipeline
from sidmill.project.retrain import Outcome, Plan, gate, nothing_to_retrain, plan_retrain, promote
from sidmill.project.semantic_ids import SemanticIdsPipeline
from sidmill.project.status import noting_outcome, serve_status
from sidmill.project.team import pull, push
from sidmill.project.warm_up import warming_up
from sidmill.recipes.models import CLASSES

__all__ = [
    "Busy",
    "GateError",
    "InputError",
    "Interrupted",
    "Outcome",
    "Pipeline",
    "Plan",
    "SidmillError",
    "child_command",
    "exclusive",
    "gate",
    "nothing_to_retrain",
    "noting_outcome",
    "open_pipeline",
    "plan_retrain",
    "promote",
    "pull",
    "push",
    "run_command_line",
    "serve_status",
    "source",
    "sync_champion",
    "warming_up",
]


def open_pipeline(recipe: str = "semantic_ids") -> Pipeline:
    """The pipeline of `recipe`, on the params as they are now."""
    if recipe == "semantic_ids":
        return SemanticIdsPipeline()
    if recipe not in CLASSES:
        near = difflib.get_close_matches(recipe.lower(), CLASSES, n=1)
        hint = f'Did you mean "{near[0]}"?' if near else f"Give one of semantic_ids, {', '.join(CLASSES)}."
        raise InputError(f'RECIPE: there is no recipe "{recipe}". {hint}')
    return BuiltInPipeline(recipe)
