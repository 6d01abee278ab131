"""Evaluate: how good a release's IDs are, or another recipe's weights."""

import json
import math
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from sidmill.engine import Headline, Recipe, RunParams
from sidmill.engine.classes import replace_modules
from sidmill.engine.rng import Stream, preserved, reseed
from sidmill.engine.run import Record
from sidmill.evaluate.baselines import baselines
from sidmill.evaluate.quality import score
from sidmill.evaluate.report import with_report
from sidmill.hardware import local_device
from sidmill.recipes.built_in import BuiltIn, Tensors, build
from sidmill.release.release import Release
from sidmill.release.scratch import codes_before_last_orders
from sidmill.stages.prepare import Prepared
from sidmill.storage import atomic

EXAMPLE = "input.json"  # among the samples: a request as `mlflow models serve` takes it


def evaluate(params: RunParams, prepared: Prepared, release: Release, history: Sequence[Record] = ()) -> Release:
    """The release, with the figures that judge any tokenizer and with its report."""
    judged = np.asarray(prepared.content), release.ids, prepared.interactions
    unseen = None if prepared.interactions is None else codes_before_last_orders(release, prepared.interactions)
    metrics = release.metrics | score(*judged, local_device(params), unseen) | {"baselines": baselines(*judged, unseen)}
    if prepared.interactions is not None:
        metrics["interactions"] = len(prepared.interactions)
    return with_report(release, metrics, prepared.vectors, history, prepared.source)


def evaluate_recipe(
    kind: type[Recipe], params: RunParams, prepared: Path | None, weights: Tensors, samples: Path
) -> Headline | None:
    """The recipe's own test of `weights`. Whatever it exports takes the place of the folder `samples`."""
    device = local_device(params)
    with preserved():
        reseed(params.seed, Stream.BUILD, 0, device.type)
        recipe = build(kind, prepared)(params)
        replace_modules(recipe, params.train.module_class)
        recipe.load_state_dict(weights)
        reseed(params.seed, Stream.EVALUATE, 0, device.type)
        with torch.no_grad():
            headline = recipe.to(device).eval().headline()
            if isinstance(recipe, BuiltIn):
                shutil.rmtree(samples, ignore_errors=True)
                with atomic(samples) as draft:
                    draft.mkdir()
                    recipe.export(draft)
                    example = {name: array.tolist() for name, array in recipe.example().items()}
                    (draft / EXAMPLE).write_text(json.dumps({"inputs": example}))
    return headline


def headline_json(headline: Headline | None) -> dict[str, Any]:
    """The keys `headline` and `details` of metrics.json. A figure that is not finite is null."""

    def numbers(figures: Mapping[str, float]) -> dict[str, float | None]:
        return {name: float(value) if math.isfinite(value) else None for name, value in figures.items()}

    if headline is None:
        return {"headline": None, "details": {}}
    judged = {"metric": headline.metric, "higher_is_better": headline.higher_is_better}
    figures = {**numbers({"model": headline.model}), "baselines": numbers(headline.baselines)}
    return {"headline": judged | figures, "details": numbers(headline.details)}
