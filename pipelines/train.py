"""The train flow: the graph of a dvc.yaml, one task per stage. DVC is the cache, so Prefect keeps none."""

from collections.abc import Iterable
from typing import Any

from prefect import Task, flow, get_run_logger, task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas import State, TaskRun

from sidmill import project


def _can_retry(_task: Task, _run: TaskRun, state: State) -> bool:
    """Trying again cannot help with bad input, and is not wanted after a request to stop."""
    return not isinstance(state.data, project.InputError | project.GateError | project.Interrupted)


step: Any = task(cache_policy=NO_CACHE, retries=2, retry_delay_seconds=[2, 20], retry_condition_fn=_can_retry)


@step
def reproduce(pipeline: project.Pipeline, stage: str) -> None:
    pipeline.reproduce(stage, get_run_logger().info)


class Stages:
    """A pipeline's stages, each of which runs at most once."""

    def __init__(self, pipeline: project.Pipeline) -> None:
        self.pipeline, self.graph = pipeline, pipeline.stages()
        self.done: dict[str, State] = {}

    def run(self, names: Iterable[str]) -> None:
        """Run the stages `names` after those that they need, one at a time."""
        for name in names:
            if name not in self.done:
                self.run(self.graph[name])
                short, needed = name.rpartition("dvc.yaml:")[2], [self.done[each] for each in self.graph[name]]
                run = reproduce.with_options(name=short, task_run_name=short.replace("{", "{{").replace("}", "}}"))
                self.done[name] = run(self.pipeline, name, wait_for=needed, return_state=True)
                self.done[name].result()  # raises the stage's error


@flow
def train(recipe: str = "semantic_ids", share: bool = False) -> None:
    """Turn the catalog in params.yaml into a release in data/release, or train another recipe into data/recipes.

    `share` is for a worker's fresh clone: pull the data first, and push the result.
    """
    with project.exclusive():
        if share:
            step(project.pull)()
        stages = Stages(project.open_pipeline(recipe))
        stages.run(stages.graph)
        if share:
            step(project.push)(f"Train {recipe}")
