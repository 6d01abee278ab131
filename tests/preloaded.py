"""What the fork server does once, so that no fork has to: the slow imports and first calls. Nothing of sidmill."""

import logging
from importlib import import_module

from mlflow.utils.requirements_utils import _init_packages_to_modules_map
from sqlalchemy.orm import configure_mappers

for name in (
    *(f"dvc.{name}" for name in ("cli.parser", "data_cloud", "repo.index", "repo.plots", "repo.reproduce")),
    *(f"matplotlib.{name}" for name in ("backends.backend_agg", "figure")),
    *(f"mlflow.store.{name}.sqlalchemy_store" for name in ("model_registry", "tracking")),
    *(f"prefect.{name}" for name in ("artifacts", "flow_engine", "main", "task_engine", "utilities.visualization")),
    "filelock",
    "mlflow.pyfunc",
    "networkx",
    "polars",
    "ruamel.yaml",
    "scipy.optimize",
    "scipy.stats",
    "scmrepo.git.backend.dulwich",
    "sqlalchemy.dialects.sqlite",
    "tensorboard.summary.writer.record_writer",
    "torch._dynamo",
    "typer",
    "wcwidth",
):
    import_module(name)
logging.getLogger().handlers.clear()  # Prefect has put its own there
configure_mappers()
_init_packages_to_modules_map()  # or MLflow reads every installed package's list of files for the first model it saves
