"""Kill training with SIGKILL at seeded random moments, resume it, and compare it with a run that was never killed.

    python benchmarks/faults.py [--kills 50] [--seed 0]

Each trial is a run of its own, with dropout, EMA, accumulation and a loader process, tracked in a real MLflow database.
A moment is the n-th line that Python executes inside a step, a save, the deletion of a checkpoint, a send to MLflow, or
`prune`. That reaches the gaps between two file operations, which a timer would almost never hit, and it is repeatable.
Trials are forked from this process, so that torch and MLflow are imported once.
"""

import argparse
import multiprocessing
import os
import random
import shutil
import signal
import sys
import tempfile
from collections import Counter
from pathlib import Path

import torch
from torch import nn

from sidmill.engine import Recipe, Rows, RunParams, Watch, checkpoint, prune, train, update
from sidmill.engine.recorder import SPEED
from sidmill.engine.run import Run
from sidmill.tracking.mlflow_tracker import MlflowTracker
from sidmill.tracking.store import Store
from sidmill.tracking.tensorboard import TensorBoardTracker

PARAMS = RunParams.parse(
    {
        "train": {
            "epochs": 6,
            "batch_size": 16,
            "accumulate": 3,
            "lr": 0.02,
            "schedule": "cosine",
            "warmup_steps": 4,
            "clip": 1.0,
            "ema": {"decay": 0.9, "start": 3, "every": 2},
            "log_every_steps": 2,
        },
        # Saving by the clock makes each attempt's checkpoints depend on timing. What is left at the end must not.
        "checkpoint": {"every_steps": 4, "every_seconds": 0.02, "keep_newest": 2, "keep_best": 2},
        "runtime": {"device": "cpu", "loader_workers": 1, "progress": False},
    }
)

PHASES = {
    "step": update.update,
    "save": checkpoint.write,
    "retention": checkpoint.remove,
    "mlflow": MlflowTracker._send,
    "prune": prune,
}


class Regression(Recipe):
    watch = {"best-loss": Watch("loss"), "best-luck": Watch("luck")}  # noqa: RUF012

    def __init__(self, params):
        super().__init__(params)
        self.x = torch.randn(200, 8)
        self.y = self.x[:, :1].sin() + self.x[:, 1:2]
        self.net = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.2), nn.Linear(16, 1))

    def data(self):
        return Rows(x=self.x, y=self.y)

    def start_epoch(self, progress):
        self.net[0].bias.add_(0.01 * torch.randn(16))

    def step(self, batch, progress):
        return {"loss": (self.net(batch["x"]) - batch["y"]).square().mean()}

    def evaluate(self, progress):
        loss = (self.net(self.x) - self.y).square().mean()
        return {"loss": loss, "luck": loss * 1000 % 1}  # a metric whose best steps are scattered

    def pictures(self, progress):
        return {"weights": self.net[0].weight.sigmoid()}


class Assassin:
    """Counts the lines executed in each phase, in sidmill and `shutil`, and kills this process at one of them."""

    def __init__(self, moment):
        self.moment, self.lines, self.stack, self.pid = moment, Counter(), [], os.getpid()
        self.phases = {function.__code__: name for name, function in PHASES.items()}

    def call(self, frame, event, argument):
        if frame.f_code in self.phases:
            self.stack.append(frame)
        watched = frame.f_globals.get("__name__", "").partition(".")[0] in ("sidmill", "shutil")
        return self.line if self.stack and watched and os.getpid() == self.pid else None

    def line(self, frame, event, argument):
        if event == "line" and self.stack:
            phase = self.phases[self.stack[0].f_code]
            self.lines[phase] += 1
            if (phase, self.lines[phase]) == self.moment:
                os.kill(self.pid, signal.SIGKILL)
        elif event == "return" and self.stack and frame is self.stack[-1]:
            self.stack.pop()
        return self.line


def attempt(project, params, moment, report):
    """The job that is killed and run again: train, then prune."""
    assassin = Assassin(moment)
    if moment:
        sys.settrace(assassin.call)
    train(Regression, params, project / "work", trackers=[MlflowTracker(Store(project)), TensorBoardTracker()])
    prune(project / "work", keep_runs=1)
    sys.settrace(None)
    report.put(assassin.lines)


def in_a_fork(project, moment=None, params=PARAMS):
    """The lines that the attempt counted, or None if it was killed."""
    context = multiprocessing.get_context("fork")
    report = context.SimpleQueue()
    process = context.Process(target=attempt, args=(project, params, moment, report))
    process.start()
    process.join()
    if process.exitcode not in (0, -signal.SIGKILL):
        raise SystemExit(f"An attempt failed with exit code {process.exitcode}.")
    return None if process.exitcode else report.get()


def outcome(project):
    """All that must not depend on the kill."""
    work, store = project / "work", Store(project)
    run = Run.of(Regression, PARAMS, work, {})
    with store.open() as client:
        runs = client.search_runs([store.experiment_id()])
        run_id = runs[0].info.run_id
        history = [
            metric for key in runs[0].data.metrics.keys() - {SPEED} for metric in client.get_metric_history(run_id, key)
        ]
        pictures = [(file.path, file.file_size) for file in client.list_artifacts(run_id, "pictures/weights")]
    return {
        "weights and checkpoints": {
            p.relative_to(work): p.is_file() and p.read_bytes() for p in run.checkpoints.rglob("*")
        },
        "runs after prune": sorted(path.name for path in work.iterdir()),
        "MLflow history": sorted((metric.key, metric.step, metric.value) for metric in history),
        "MLflow runs": [(each.info.status, each.data.params) for each in runs],
        "MLflow pictures": pictures,
    }


def trials(kills, seed, root):
    """Yield each kill's moment, and the names of the outcomes that differ from the unbroken run's."""
    template = root / "template"  # an empty database, and an older run for `prune` to clear
    Store(template).experiment_id()
    older = RunParams.parse({"train": {"epochs": 2}, "runtime": {"device": "cpu", "progress": False}})
    train(Regression, older, template / "work")

    # Without saves by the clock, so that no trial executes fewer lines than were counted.
    untimed = PARAMS.model_copy(update={"checkpoint": PARAMS.checkpoint.model_copy(update={"every_seconds": None})})
    lines = in_a_fork(shutil.copytree(template, root / "unbroken"), ("never", 0), untimed)
    expected, rng = outcome(root / "unbroken"), random.Random(seed)
    for trial in range(kills):
        phase = list(PHASES)[trial % len(PHASES)]
        for retry in range(10):  # how much is sent to MLflow at once depends on timing, so a moment may not come
            moment = (phase, rng.randint(1, lines[phase]))
            project = shutil.copytree(template, root / f"trial-{trial}-{retry}")
            if in_a_fork(project, moment) is None:
                break
        else:
            raise SystemExit(f"No kill landed in the phase {phase}.")
        in_a_fork(project)
        yield moment, [name for name, value in outcome(project).items() if value != expected[name]]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    os.environ.pop("MLFLOW_TRACKING_URI", None)
    torch.set_num_threads(1)  # a thread pool does not survive a fork
    killed, identical = Counter(), Counter()
    with tempfile.TemporaryDirectory() as root:
        for (phase, line), differences in trials(arguments.kills, arguments.seed, Path(root)):
            killed[phase] += 1
            identical[phase] += not differences
            print(f"killed in {phase} at line {line}: {', '.join(differences) or 'nothing'} differs", file=sys.stderr)
    print("| killed during | kills | identical after resuming |\n|---|---|---|")
    for phase in killed:
        print(f"| {phase} | {killed[phase]} | {identical[phase]} |")
    print(f"| all | {killed.total()} | {identical.total()} |")
    sys.exit(killed != identical)


if __name__ == "__main__":
    main()
