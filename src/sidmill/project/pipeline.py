"""The one pipeline: prepare, train, evaluate and prune, on files that DVC keeps, with each run shown in MLflow.

A stage imports what it needs when it runs, as the other stages' imports would cost it seconds.
"""

import logging
import math
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from sidmill import engine
from sidmill.addresses import redacted_values
from sidmill.engine.run import DESCRIPTION, Description, Record, Result, flatten
from sidmill.errors import InputError
from sidmill.params import overlay, read_file
from sidmill.project import graph, layout
from sidmill.project.guards import supervised, unedited
from sidmill.project.scaffold import ensure_graph
from sidmill.recipes import models
from sidmill.storage import atomic, file_hash, read_json, write_json
from sidmill.tracking import registry
from sidmill.tracking.mlflow_tracker import send_run, send_unsent, unsent_runs
from sidmill.tracking.store import Store, TrackingError, tolerating_outage

log = logging.getLogger("sidmill")

FORMAT_VERSION = 1
RUN = "run.json"
BEST = "best"  # the folder and the alias of the first of a recipe's named bests


def _refuse_secrets(values: Mapping[str, Any], file: Path) -> None:
    """A params file is committed, and DVC copies its values into dvc.lock once a stage has succeeded."""
    for name, value in flatten(values).items():
        if str(shown := redacted_values(value)) != str(value):
            raise InputError(
                f"{file}, {name}: {shown} holds a password, token or signature, which git and dvc.lock would keep. "
                "Put it in an environment variable, and write $NAME in its place, in capitals and with no braces."
            )


class Pipeline(ABC):
    """A subclass says what its recipe computes. Guards, tracking, the registry and pruning are the same for all."""

    STAGES: tuple[str, ...] = ("prepare", "train", "evaluate", "prune")  # each is a method, with a `_` in front

    def __init__(self, folder: Path, outputs: Path, work: Path) -> None:
        self.params_file, self.work = folder / layout.PARAMS, work
        self.models, self.reports = outputs / "models", outputs / "reports"
        layout.check_project()
        self.values = read_file(self.params_file)
        _refuse_secrets(self.values, self.params_file)
        self.params = self._parse(self.values)

    def stages(self) -> dict[str, list[str]]:
        """DVC's name for each stage, with the stages that it waits for, in an order in which they can run."""
        self._link_inputs()
        graph.add_inputs(layout.RAW)
        return graph.stages(self._graphs())

    def is_current(self, *names: str) -> bool:
        """Whether the stages `names`, or all of them, are up to date. If all are, MLflow is told of their outputs."""
        self._link_inputs()
        graph.add_inputs(layout.RAW)
        if (current := graph.is_current(self._graphs(), names or None)) and not names:
            self._publish()
        return current

    def reproduce(self, stage: str, say: Callable[[str], object]) -> None:
        """Have DVC bring one of `stages()` up to date. Each line that the stage logs goes to `say`."""
        if not graph.reproduce(stage, say) and stage.rpartition(":")[2] == "prune":
            self._publish()  # as prune would have, for MLflow may be behind after `dvc pull` or an outage

    def run(self, stage: str) -> None:
        """The command behind a stage of dvc.yaml."""
        if stage not in self.STAGES:
            raise InputError(f'There is no stage "{stage}". The stages are {", ".join(self.STAGES)}.')
        with supervised(stage):
            if stage == "prepare":  # the links are among its dependencies
                self._link_inputs()
            with unedited(stage, self.values, self._graphs(), self.params_file):
                getattr(self, f"_{stage}")()

    def prune(self, dry_run: bool = False) -> None:
        """Apply `keep_runs`, but keep the run behind the models, those behind an alias, and those that MLflow lacks."""
        try:
            needed = registry.aliased_runs(self.store) | set(unsent_runs(self.work))
        except TrackingError as error:
            log.warning(f"{error} Every run is kept, since it may be behind a registered model.")
            needed = {folder.name for folder in self.work.glob("*")}
        if (self.models / RUN).exists():
            needed.add(self._run()["fingerprint"])
        keep_runs = layout.read_params().prune.keep_runs
        pruned = engine.prune(self.work, keep_runs=keep_runs, protect=needed, dry_run=dry_run)
        for removal in pruned.removals:
            log.info(f"  {os.path.relpath(removal.path)}: {removal.reason}, {removal.size:,} bytes")
        for fingerprint in pruned.live:
            log.info(f"  {os.path.relpath(self.work / fingerprint)}: training, so left alone")
        log.info(f"Prune {'would free' if dry_run else 'freed'} {pruned.bytes_freed:,} bytes.")

    @cached_property
    def store(self) -> Store:
        return layout.open_store(self.params)

    @abstractmethod
    def summary(self) -> str:
        """The result, and where to find it, for people."""

    @abstractmethod
    def _parse(self, values: Mapping[str, Any]) -> Any: ...

    @abstractmethod
    def _graphs(self) -> list[Path]:
        """The dvc.yaml files that hold its stages."""

    @abstractmethod
    def _link_inputs(self) -> None: ...

    @abstractmethod
    def _prepare(self) -> None: ...

    @abstractmethod
    def _fit(self, folder: Path) -> tuple[Result, Sequence[str]]:
        """Train, and write each of the result's bests into `folder`. Returns the result and their names there."""

    @abstractmethod
    def _report(self, history: Sequence[Record]) -> None:
        """Judge the models, and write `self.reports`."""

    @abstractmethod
    def _describe(self, store: Store, run_id: str) -> None:
        """Log the final figures to the MLflow run."""

    @abstractmethod
    def _model(self, folder: Path) -> registry.Model:
        """How to register one of the folders that `_fit` wrote."""

    def _train(self) -> None:
        with atomic(self.models) as draft:
            result, names = self._fit(draft)
            bests = zip(names, result.best.values() or [result.last], strict=True)
            run = {
                "fingerprint": result.fingerprint,
                "params": Description.read(result.folder).params,
                "best": {name: {"step": each.step, **each.metrics} for name, each in bests},
                "history": [[record.step, record.epoch, record.metrics] for record in result.history],
            }
            write_json(draft / RUN, {"format_version": FORMAT_VERSION, **run})

    def _run(self) -> dict[str, Any]:
        return read_json(self.models / RUN, FORMAT_VERSION)

    def _evaluate(self) -> None:
        self._report([Record(*row) for row in self._run()["history"]])
        self._publish()

    def _prune(self) -> None:
        self._publish()  # DVC may have restored evaluate's outputs without running it, but it always runs this stage
        self.prune()

    def _publish(self) -> None:
        """Make MLflow show the outputs that are in the workspace, whether they were just made, restored or pulled."""
        store, run = self.store, self._run()
        folder = self.work / run["fingerprint"]
        with tolerating_outage("The metrics and models will be sent by the next `make train`."):
            send_unsent(store, self.work)
            if (folder / DESCRIPTION).exists() and not store.find_run(folder.name):
                send_run(store, folder)
            run_id = store.ensure_run(folder.name, f"restored {folder.name[:6]}")
            store.log_params(run_id, run["params"])
            self._describe(store, run_id)
            store.log_artifact(run_id, self.reports, "reports")
            in_workspace = layout.home() == Path.cwd().resolve()  # and not in an experiment's copy
            for alias, best in run["best"].items():
                figures = {name: value for name, value in best.items() if name != "step" and math.isfinite(value)}
                model = replace(self._model(self.models / alias), metrics=figures, step=best["step"])
                version = registry.register(store, run_id, model, alias)
                if in_workspace:
                    registry.set_alias(store, alias, version)


class BuiltInPipeline(Pipeline):
    """Any recipe but semantic IDs. Its params and graph are in recipes/NAME/, and its outputs in data/recipes/NAME/."""

    def __init__(self, name: str) -> None:
        self.name, self.prepared = name, Path("data/recipes", name, "prepared.safetensors")
        super().__init__(Path("recipes", name), self.prepared.parent, layout.work() / name)

    def _graphs(self) -> list[Path]:
        return [ensure_graph(self.name)]

    def summary(self) -> str:
        from sidmill.evaluate.summary import headline_text

        return (
            f"{headline_text(self._metrics()['headline'])}\n\n"
            f"The model is in {self.models / BEST}, and in MLflow as models:/{self.store.model}@{BEST}.\n"
            f"Its figures and samples are in {self.reports}. `make ui` and `make tensorboard` show its pictures."
        )

    def _parse(self, values: Mapping[str, Any]) -> Any:
        tracking = overlay({"experiment": self.name}, values.get("tracking") or {})
        return models.parse(models.built_in(self.name), {**values, "tracking": tracking}, str(self.params_file))

    def _link_inputs(self) -> None:
        from sidmill.engine.classes import module_classes
        from sidmill.engine.code_hash import class_files

        linked, given = self.params_file.with_name("linked"), models.built_in(self.name).inputs(self.params)
        given += sorted(class_files(module_classes(self.params.train.module_class).values()))
        names = [f"{index or '.'}/{path.name if path.is_file() else ''}" for index, path in enumerate(given)]
        layout.link_files(linked / "data", dict(zip(names, given, strict=True)))
        linked.mkdir(exist_ok=True)
        (linked / ".gitignore").write_text("/data\n")

    def _prepare(self) -> None:
        models.built_in(self.name).write_prepared(self.params, self.prepared)

    def _fit(self, folder: Path) -> tuple[Result, Sequence[str]]:
        from sidmill.stages.train import train_recipe

        result = train_recipe(
            models.built_in(self.name), self.params, self.prepared, self.work, layout.open_trackers(self.params, {})
        )
        names = [BEST, *list(result.best)[1:]]
        for name, checkpoint in zip(names, result.best.values() or [result.last], strict=True):
            models.save(folder / name, self.name, self.params, checkpoint.weights_path)
        return result, names

    def _report(self, history: Sequence[Record]) -> None:
        from sidmill.engine.checkpoint import read_tensors
        from sidmill.stages.evaluate import evaluate_recipe, headline_json

        kind, weights = models.built_in(self.name), read_tensors(self.models / BEST / models.WEIGHTS)
        curves = [
            {"step": row.step, "loss": row.metrics["train/loss"]} for row in history if "train/loss" in row.metrics
        ]
        with atomic(self.reports) as draft:
            headline = evaluate_recipe(kind, self.params, self.prepared, weights, draft / "samples")
            write_json(draft / "metrics.json", {"format_version": FORMAT_VERSION, **headline_json(headline)})
            write_json(draft / "curves.json", {"format_version": FORMAT_VERSION, "rows": curves})

    def _model(self, folder: Path) -> registry.Model:
        return registry.Model(folder, "recipe")

    def _metrics(self) -> dict[str, Any]:
        return read_json(self.reports / "metrics.json", FORMAT_VERSION)

    def _describe(self, store: Store, run_id: str) -> None:
        metrics = self._metrics()
        headline, path = metrics["headline"], self.params.data.path
        store.log_dataset(run_id, Path(path or "generated").name, path or "", file_hash(self.prepared)[:12], {})
        own = {headline["metric"]: headline["model"], **metrics["details"]}
        store.log_metrics(run_id, {f"test/{name}": value for name, value in own.items()})
        store.log_metrics(run_id, {f"baseline/{name}": value for name, value in headline["baselines"].items()})
