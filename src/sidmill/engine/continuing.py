"""Continuing a finished run for longer: a new run starts from copies of its checkpoints, and resumes as any other."""

import json
import logging
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sidmill.engine import checkpoint
from sidmill.engine.checkpoint import Checkpoint
from sidmill.engine.run import DESCRIPTION, Description, Run, flatten
from sidmill.errors import InputError
from sidmill.storage import atomic

log = logging.getLogger("sidmill")

# These leave the meaning of a checkpoint as it is.
MAY_CHANGE = ("epochs", "steps", "patience", "schedule", "milestones", "milestone_factor", "continue_from")


def start_from_shorter_run(run: Run, path: Path) -> None:
    """Give `run` the state that it would have had at the last step of the run that `path` holds."""
    *earlier, last = _longest_fitting(run, path)
    source, progress = last.folder.parents[1], last.progress()
    if (patience := run.params.train.patience) and progress["stale_evaluations"] >= patience:
        raise InputError(f"train.continue_from: {source} ran out of patience. Raise train.patience, or unset it.")
    progress["stopped_early"] = False
    if last.off_schedule:  # a longer run makes no evaluation at that step
        progress["history"] = [row for row in progress["history"] if row[0] < last.step or "train/loss" in row[2]]
    files = {name: (last.folder / name).read_bytes() for name in last.hashes}
    files[checkpoint.PROGRESS] = json.dumps(progress).encode()

    if (source / "pictures").exists():
        shutil.copytree(source / "pictures", run.folder / "pictures", dirs_exist_ok=True)
    shutil.rmtree(run.checkpoints, ignore_errors=True)  # it holds none that is intact
    with atomic(run.checkpoints) as draft:
        for each in earlier:
            shutil.copytree(each.folder, draft / each.folder.name)
        checkpoint.write(
            draft, files, step=last.step, epoch=last.epoch, metrics={} if last.off_schedule else last.metrics
        )
    log.info("Continuing run %s from its last step, %d.", source.name, last.step)


def _longest_fitting(run: Run, path: Path) -> list[Checkpoint]:
    """Its checkpoints. `path` is a run's folder, or one with runs up to two levels below it."""
    train, wanted = run.params.train, _settings(run.recipe, run.params.decisive(), run.identity)
    folders = [file.parent.parent for depth in range(3) for file in sorted(path.glob("*/" * depth + "checkpoints/*"))]
    fitting, fault = [], f"{path} holds no finished run. Name the --out or the folder of one."
    for folder in dict.fromkeys(folders):
        checkpoints = checkpoint.scan(folder / "checkpoints")[0] if (folder / DESCRIPTION).exists() else []
        if not checkpoints or not (last := checkpoints[-1]).final:
            continue
        stored = Description.read(folder)
        found = _settings(stored.recipe, stored.params, stored.identity)
        if differing := [key for key in wanted | found if wanted.get(key) != found.get(key)]:
            fault = f"{folder} differs in {differing[0]}. Only the length, the schedule and the patience may change."
        elif last.step >= train.steps if train.steps else last.epoch + 1 >= train.epochs:
            fault = f"{folder} reached step {last.step}, in epoch {last.epoch + 1}. Give the new total, which is more."
        else:
            fitting.append(checkpoints)
    if not fitting:
        raise InputError(f"train.continue_from: {fault}")
    return max(fitting, key=lambda checkpoints: checkpoints[-1].step)


def _settings(recipe: str, params: Mapping[str, Any], identity: Mapping[str, Any]) -> dict[str, Any]:
    """All that two runs must share. The code may have changed, as long as the weights still fit it."""
    own = {key: value for key, value in flatten(params).items() if key.removeprefix("train.") not in MAY_CHANGE}
    inputs = {f"its {key}": json.dumps(value, default=str) for key, value in identity.items() if key != "code"}
    return {"its recipe": recipe, **own, **inputs}
