"""Who may write to a project on a shared MLflow. With MLflow's own authentication, at first only its creator may."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from sidmill.errors import InputError
from sidmill.tracking.store import Store

_WRITER = "sidmill.writer"  # a tag that says nothing but that sidmill writes here


def check_may_write(stores: Sequence[Store]) -> None:
    """Raise `AccessError` unless this user may write to the stores' one experiment, and to each one's model.

    It tries, because every kind of server answers that, whatever it keeps its permissions in.
    """
    with stores[0].open() as client:
        client.set_experiment_tag(stores[0].experiment_id(), _WRITER, "sidmill")
    for store in stores:
        with store.open() as client, _ignoring("RESOURCE_DOES_NOT_EXIST"):
            client.set_registered_model_tag(store.model, _WRITER, "sidmill")


def grant(stores: Sequence[Store], users: Sequence[str]) -> None:
    """As the server's admin, let `users` edit the stores' one experiment and their models.

    Those that do not exist yet are created, or each would belong to whoever came to need it first.
    """
    first = stores[0]
    if not first.uri.startswith(("http://", "https://")):
        raise InputError("Set MLFLOW_TRACKING_URI to your team's MLflow server.")
    with first.open() as client:
        from mlflow.exceptions import MlflowException

        with warnings.catch_warnings(action="ignore"):  # the client imports the whole server, with its deprecations
            from mlflow.server import get_app_client

            accounts = get_app_client("basic-auth", first.uri)
        for user in users:
            try:
                accounts.get_user(user)
            except MlflowException as error:
                advice = {
                    "RESOURCE_DOES_NOT_EXIST": f'MLflow has no user "{user}". Create the account on its page /signup.',
                    "PERMISSION_DENIED": "Only MLflow's admin can grant. Name it in MLFLOW_TRACKING_USERNAME.",
                    "ENDPOINT_NOT_FOUND": "This MLflow keeps no accounts, as it runs without `--app-name basic-auth`.",
                }
                if error.error_code in advice:
                    raise InputError(advice[error.error_code]) from None
                raise
        resources = [("experiment", first.experiment_id())]
        for store in stores:
            with _ignoring("RESOURCE_ALREADY_EXISTS"):
                client.create_registered_model(store.model)
            resources.append(("registered_model", store.model))
        for user in users:
            for resource in resources:
                if accounts.get_user_permission(user, *resource).permission not in ("EDIT", "MANAGE"):
                    with _ignoring("RESOURCE_DOES_NOT_EXIST"):  # a lesser grant cannot be changed in place
                        accounts.revoke_user_permission(user, *resource)
                    accounts.grant_user_permission(user, *resource, "EDIT")


@contextmanager
def _ignoring(code: str) -> Iterator[None]:
    from mlflow.exceptions import MlflowException

    try:
        yield
    except MlflowException as error:
        if error.error_code != code:
            raise
