"""Running the flows with nobody present: on a schedule in this folder, or on a team's workers."""

from pathlib import Path
from uuid import UUID

import prefect
from prefect import get_client
from prefect.automations import Automation, EventTrigger, SendNotification
from prefect.blocks.core import Block
from prefect.client.schemas.actions import DeploymentScheduleCreate, WorkPoolCreate
from prefect.client.schemas.objects import ConcurrencyLimitConfig, ConcurrencyLimitStrategy, ConcurrencyOptions
from prefect.deployments.runner import EntrypointType
from prefect.exceptions import ObjectNotFound
from prefect.schedules import Cron, Schedule
from prefect.workers.process import ProcessWorker

from pipelines.retrain import retrain
from pipelines.train import train
from sidmill import project

ONE_AT_A_TIME = ConcurrencyLimitStrategy.CANCEL_NEW  # a run that falls due while another is at work is cancelled


def serve(pipeline: project.Pipeline, address: str) -> None:
    """Run the retrain flow here on its cron, until stopped."""
    deployment = retrain.to_deployment(
        name="".join(each if each.isalnum() else "-" for each in Path.cwd().name),
        schedule=_schedule(pipeline),
        concurrency_limit=ConcurrencyLimitConfig(limit=1, collision_strategy=ONE_AT_A_TIME),
        entrypoint_type=EntrypointType.MODULE_PATH,
    )
    _notify(pipeline, [deployment.apply()])
    cron = pipeline.params.retrain.cron
    print(f'Retraining on the cron "{cron}", in UTC, until Ctrl-C. Prefect\'s UI: {address}', flush=True)
    prefect.serve(deployment, print_starting_message=False)


def deploy(pipeline: project.Pipeline, pool: str) -> None:
    """Register both flows in the work pool, and retrain's cron. Each run starts from a fresh clone."""
    source, name, ids = project.source(), pipeline.store.model, []
    cron = DeploymentScheduleCreate.from_schedule(_schedule(pipeline))
    clone = {"id": "clone", "repository": source.repository, "branch": source.branch}
    steps = [
        {"prefect.deployments.steps.git_clone": clone},
        {"prefect.deployments.steps.set_working_directory": {"directory": "{{ clone.directory }}/" + source.folder}},
    ]
    with get_client(sync_client=True) as client:
        try:
            client.read_work_pool(pool)
        except ObjectNotFound:
            template = ProcessWorker.get_default_base_job_template()
            client.create_work_pool(WorkPoolCreate(name=pool, type="process", base_job_template=template))
        for flow in (train, retrain):
            ids.append(
                client.create_deployment(
                    client.create_flow(flow),
                    name,
                    entrypoint=f"pipelines/{flow.name}.py:{flow.name}",
                    pull_steps=steps,
                    work_pool_name=pool,
                    parameters={"share": True},
                    parameter_openapi_schema=flow.parameters.model_dump_for_openapi(),
                    schedules=[cron] if flow is retrain else [],
                    concurrency_limit=1,
                    concurrency_options=ConcurrencyOptions(collision_strategy=ONE_AT_A_TIME),
                )
            )
    _notify(pipeline, ids)
    print(f'Deployed train/{name} and retrain/{name}, which runs on the cron "{pipeline.params.retrain.cron}" in UTC.')
    print(f"Start a worker in any clone with `make worker POOL={pool}`.")


def _schedule(pipeline: project.Pipeline) -> Schedule:
    cron = pipeline.params.retrain.cron
    try:
        return Cron(cron, timezone="UTC")
    except ValueError:
        message = f'params.yaml, retrain.cron: {cron!r} is not a cron line. "0 3 * * *" is 03:00 daily.'
        raise project.InputError(message) from None


def _notify(pipeline: project.Pipeline, deployments: list[UUID]) -> None:
    """Have the server tell `retrain.notify` of each run that is refused, fails or crashes."""
    name, block = f"sidmill {deployments[-1]}", pipeline.params.retrain.notify
    try:
        block_id = Block.load(block)._block_document_id if block else None
    except (ValueError, KeyError):
        message = f'params.yaml, retrain.notify: Prefect has no block "{block}". Give TYPE/NAME, as "slack-webhook/ml".'
        raise project.InputError(message) from None
    with get_client(sync_client=True) as client:
        for old in client.read_automations_by_name(name):
            client.delete_automation(old.id)
    if block_id is None:
        print("Nobody is told of a refusal or failure. Name a notification block in retrain.notify.")
        return
    trigger = EventTrigger(
        expect={"prefect.flow-run.Failed", "prefect.flow-run.Crashed"},
        match_related={"prefect.resource.id": [f"prefect.deployment.{each}" for each in deployments]},
    )
    action = SendNotification(
        block_document_id=block_id,
        subject="{{ flow.name }}/{{ deployment.name }}: {{ flow_run.state.name }}",
        body="{{ flow_run.state.message }}\n{{ flow_run|ui_url }}",
    )
    Automation(name=name, trigger=trigger, actions=[action]).create()
