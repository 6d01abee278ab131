"""`make sweep`: each combination of the params under `sweep` as a DVC experiment, and then their trade-offs."""

import json
import logging
import math
from collections.abc import Mapping
from itertools import product
from pathlib import Path
from typing import Any

import polars as pl

from sidmill.engine.run import flatten
from sidmill.errors import InputError
from sidmill.params import overlay, parse
from sidmill.project import graph, layout
from sidmill.project.semantic_ids import SemanticIdsPipeline
from sidmill.storage import atomic, fingerprint
from sidmill.tracking.store import tolerating_outage

log = logging.getLogger("sidmill")

MOST_RUNS = 256
FIGURES = ("next_item_recall", "neighbour_recall", "explained_variance", "raw_collision_rate")


def sweep(pipeline: SemanticIdsPipeline) -> str:
    """Run the grid, write its table and plot, send them to MLflow, and return the table as text."""
    grid = combinations(pipeline)
    pipeline.stages()
    pipeline.reproduce("prepare", lambda _: None)  # once: each experiment takes it from DVC's cache
    rows = []
    for number, values in enumerate(grid, 1):
        label = " ".join(f"{key}={_spelled(value)}" for key, value in values.items())
        log.info(f"Experiment {number} of {len(grid)}: {label}")
        # From scratch, since a parent would hold the IDs where they are, and forbid other sizes.
        settings = [f"++{key}={_spelled(value)}" for key, value in {"release.previous": None, **values}.items()]
        name, metrics = graph.experiment("evaluate", settings, pipeline.reports / "metrics.json")
        chosen = {key: _spelled(value).strip('"') for key, value in values.items()}
        rows.append({"experiment": name, **chosen, **{each: metrics[each] for each in FIGURES if each in metrics}})
    table = pl.DataFrame(rows)
    figures = [each for each in FIGURES if each in table.columns]
    table, folder = table.sort(figures[0], descending=True), layout.work() / "sweep"
    with atomic(folder / "sweep.csv") as draft:
        table.write_csv(draft)
    _draw(folder / "sweep.png", table, list(grid[0]), figures)

    store = pipeline.store
    with tolerating_outage("Run `make sweep` again to send the table."):
        run_id = store.ensure_run(fingerprint(rows), f"sweep of {len(rows)} runs")
        store.log_params(run_id, {"sweep": pipeline.params.sweep})
        store.log_metrics(run_id, {f"best/{figures[0]}": table[figures[0]][0]})
        store.log_artifact(run_id, folder)
    with pl.Config(tbl_formatting="NOTHING", tbl_rows=-1, tbl_cols=-1, tbl_width_chars=200, float_precision=4) as shown:
        shown.set_tbl_hide_column_data_types().set_tbl_hide_dataframe_shape()
        return f"\n{table}\n\nThe plot is {folder / 'sweep.png'}. `dvc exp apply EXPERIMENT` takes one over."


def combinations(pipeline: SemanticIdsPipeline) -> list[dict[str, Any]]:
    """Each is checked here, so that a wrong one does not end the sweep halfway."""
    grid, source = flatten(pipeline.params.sweep), f"{layout.PARAMS}, sweep"
    if not grid or not all(isinstance(values, list | tuple) and values for values in grid.values()):
        raise InputError(f'{source}: give each param a list of values, as in "train: {{lr: [0.001, 0.003]}}".')
    if (count := math.prod(map(len, grid.values()))) > MOST_RUNS:
        raise InputError(f"{source}: {count:,} combinations, but the limit is {MOST_RUNS}.")
    found = [dict(zip(grid, values, strict=True)) for values in product(*grid.values())]
    for values in found:
        parse(overlay(pipeline.values, values), source)
    return found


def _spelled(value: Any) -> str:
    return json.dumps(dict(value) if isinstance(value, Mapping) else value, separators=(",", ":"), default=str)


def _draw(path: Path, table: pl.DataFrame, keys: list[str], figures: list[str]) -> None:
    from matplotlib.figure import Figure

    main, *others = figures
    figure = Figure(figsize=(4 * len(others) + 3, 4), layout="constrained")
    for axes, other in zip(figure.subplots(1, len(others)), others, strict=True):
        for row in table.iter_rows(named=True):
            axes.scatter(row[other], row[main], label=" ".join(row[key] for key in keys).replace("$", r"\$"))
        axes.set(xlabel=other.replace("_", " "), ylabel=main.replace("_", " "))
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right upper", title=", ".join(keys))
    figure.savefig(path)
