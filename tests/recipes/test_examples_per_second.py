"""On a clock that only the recipe moves."""

import pytest
import torch

from sidmill.engine import Recipe, Rows, RunParams, checkpoint, recorder, train
from sidmill.engine.tracker import Tracker


def test_trackers_get_the_speed_of_the_steps_alone_and_the_history_does_not(tmp_path, monkeypatch):
    now, speeds, write = [0.0], {}, checkpoint.write

    def taking(seconds, result):
        now[0] += seconds
        return result

    class Slow(Recipe):
        def data(self):
            return Rows(x=torch.ones(20))

        def step(self, batch, progress):
            return taking(2, {"loss": batch["x"].mean()})

        def evaluate(self, progress):
            return taking(100, {"loss": 1.0})

    class Listener(Tracker):
        def log(self, record):
            if "train/loss" in record.metrics:
                speeds[record.step] = record.metrics["train/examples_per_second"]

    monkeypatch.setattr(recorder.time, "perf_counter", lambda: now[0])
    monkeypatch.setattr(checkpoint, "write", lambda *given, **named: taking(50, write(*given, **named)))
    values = {"train": {"epochs": 2, "batch_size": 8, "log_every_steps": 2}, "checkpoint": {"every_steps": 1}}
    result = train(Slow, RunParams.parse(values), tmp_path, trackers=[Listener()])
    assert speeds == pytest.approx({2: 16 / 4, 3: 4 / 2, 4: 8 / 2, 6: 12 / 4})  # an epoch's batches are 8, 8 and 4
    assert {name for record in result.history for name in record.metrics} == {"train/loss", "eval/loss"}
