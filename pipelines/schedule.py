"""The retrain flow's deployment."""

from pathlib import Path

from prefect.client.schemas.objects import ConcurrencyLimitConfig, ConcurrencyLimitStrategy
from prefect.deployments.runner import EntrypointType
from prefect.schedules import Cron

from pipelines.retrain import retrain
from sidmill.project import InputError


def serve(cron: str, address: str) -> None:
    """Run the flow on `cron` until stopped. A run that falls due while another is at work is cancelled."""
    try:
        schedule = Cron(cron, timezone="UTC")
    except ValueError:
        raise InputError(
            f'params.yaml, retrain.cron: {cron!r} is not a cron line. "0 3 * * *" is 03:00 daily.'
        ) from None
    print(f'Retraining on the cron "{cron}", in UTC, until Ctrl-C. Prefect\'s UI: {address}', flush=True)
    retrain.serve(
        name="".join(each if each.isalnum() else "-" for each in Path.cwd().name),
        schedule=schedule,
        global_limit=ConcurrencyLimitConfig(limit=1, collision_strategy=ConcurrencyLimitStrategy.CANCEL_NEW),
        entrypoint_type=EntrypointType.MODULE_PATH,
        print_starting_message=False,
    )
