"""The retrain flow: notice changed data, append or retrain, gate, promote, prune."""

import sys
from contextlib import ExitStack

from prefect import Flow, flow, get_run_logger
from prefect.artifacts import create_markdown_artifact
from prefect.client.schemas import FlowRun, State
from prefect.states import Cancelled

from pipelines.train import Stages, step
from sidmill import project


def _say_why(_flow: Flow, run: FlowRun, state: State) -> None:
    if run.deployment_id:  # otherwise the command that ran the flow says it
        print(f"Run {run.name} failed. {state.message}", file=sys.stderr, flush=True)


@flow(on_failure=[_say_why])
def retrain(force: bool = False, share: bool = False, accept: bool = False) -> str | State:
    """Keep the champion in step with the data. With `force`, train even if nothing has changed or drifted.

    `share` is for a worker's fresh clone: pull the data first, and push the new champion. With `accept`, a log that the
    gate finds unusual is taken to be right.
    """
    with ExitStack() as locks:
        try:
            locks.enter_context(project.exclusive())
        except project.Busy:  # the deployment's limit knows nothing of `make train`, and can let a second run through
            print("A run fell due while another is at work, and is skipped.", flush=True)
            return Cancelled(message="Another run is at work.")
        with project.noting_outcome():
            return _retrain(force, share, accept)


def _retrain(force: bool, share: bool, accept: bool) -> str:
    if share:
        step(project.pull)()
    step(project.sync_champion)(share)
    stages = Stages(project.open_pipeline())
    stages.run(["prepare"])
    plan = step(project.plan_retrain)(force, accept)
    if plan.action == "train":
        stages.run(name for name in stages.graph if name != "prune")
    outcome = step(project.gate)(plan)
    if outcome.status == "promoted":
        step(project.promote)(outcome, share)
        if plan.action == "train":
            stages.run(stages.graph)
        else:  # a recommender's update leaves runs in work/ too
            stages.pipeline.prune()

    get_run_logger().info(outcome.message)
    markdown = f"# Retrain: {outcome.status}\n\n{outcome.message}\n\n{outcome.details}"
    create_markdown_artifact(markdown, key="retrain-summary", description=outcome.status)
    if outcome.status == "refused":
        raise project.GateError(outcome.message)
    print(outcome.message, flush=True)
    return outcome.status
