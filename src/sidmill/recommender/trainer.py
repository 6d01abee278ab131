"""What the sources and the ranker learn with: the user's params, and runs on the engine."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from sidmill import engine
from sidmill.catalog.log import Log
from sidmill.engine.code_hash import code_hash
from sidmill.engine.tracker import Tracker
from sidmill.params import Params
from sidmill.params.recommender import ModelParams
from sidmill.recommender.distillation import Teacher
from sidmill.recommender.histories import Histories
from sidmill.storage import array_hash

FEWEST_USERS = 3

Arrays = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Trainer:
    params: Params
    work: Path
    trackers: Sequence[Tracker] = ()
    auditing: bool = False  # the model only judges IDs, so it takes `recommender.audit` and is never served
    validation: Histories | None = None  # cases by which the retriever chooses its best weights
    teacher: Teacher | None = None  # whose choices the retriever learns, beside the log's

    @property
    def model_params(self) -> ModelParams:
        return ModelParams.from_section(self.params.recommender.audit if self.auditing else self.params.recommender)

    def supported(self, interactions: Log) -> np.ndarray:
        """For each row, whether a model may learn what goes with its item. With few users, it would replay theirs."""
        fewest = 1 if self.auditing else FEWEST_USERS
        return interactions.events.select(pl.col("user").n_unique().over("item") >= fewest).to_series().to_numpy()

    def run(
        self, recipe: type[engine.Recipe], data: Any, arrays: Sequence[np.ndarray], **own: Any
    ) -> dict[str, np.ndarray]:
        """The weights of `recipe.network` after training on `data`, which `arrays` identify. `own` are its params.

        The run lies in `<work>/<fingerprint>/`, resumes there, and is not repeated once it has finished.
        """
        shared = {name: getattr(self.params, name) for name in ("seed", "checkpoint", "runtime", "tracking")}
        sizes = np.array([each.size for each in arrays])
        identity = {"data": array_hash(sizes, *arrays)[:12], "code": code_hash(recipe)}
        # The ranker's own rate is fixed, but it learns from the retriever's scores.
        rate_param = f"recommender{'.audit' * self.auditing}.lr (now {self.model_params.lr:g})"
        make: Callable[..., engine.Recipe] = recipe
        result = engine.train(
            partial(make, data=data, rate_param=rate_param),
            recipe.Params(**shared, **own),
            self.work,
            identity=identity,
            trackers=self.trackers,
        )
        weights = result.best.get("best", result.last).weights()
        return {name.removeprefix("network."): tensor.numpy().copy() for name, tensor in weights.items()}
