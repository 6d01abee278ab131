"""The engine's cost over a bare torch loop that trains the same recipe, in CPU time on one thread.

    python benchmarks/overhead.py [--data FOLDER] [--repeats 9]

Both sides build the recipe, call its hooks, shuffle, clip, step fused AdamW and evaluate after each epoch. The engine
also seeds, guards against non-finite values, keeps the history, writes TensorBoard events and saves checkpoints, all at
its defaults. The sides alternate, and the figure is the median of the pairs' ratios. With --data (or SIDMILL_DATA), the
folder of public evaluation data, semantic IDs on Beauty are measured too.
"""

import argparse
import os
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import nn

from sidmill.engine import Progress, Recipe, Rows, RunParams, Watch, train
from sidmill.params.model import SemanticParams
from sidmill.tokenizer.recipe import Examples, SemanticIds
from sidmill.tracking.tensorboard import TensorBoardTracker


class Autoencoder(Recipe):
    watch = {"best-loss": Watch("loss")}  # noqa: RUF012

    def __init__(self, params, width, items):
        super().__init__(params)
        self.vectors = torch.randn(items, 128)
        self.net = nn.Sequential(
            nn.Linear(128, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 128)
        )

    def data(self):
        return Rows(vectors=self.vectors)

    def step(self, batch, progress):
        return {"loss": nn.functional.mse_loss(self.net(batch["vectors"]), batch["vectors"])}

    def evaluate(self, progress):
        return self.step({"vectors": self.vectors[:1024]}, progress)


class Initialized(SemanticIds):
    """Takes its start from `first`, so that seconds of k-means on both sides do not hide the loop's cost."""

    def __init__(self, params, first):
        super().__init__(params, first.examples)
        self.start = first.state_dict()

    def initialize(self):
        self.load_state_dict(self.start)


def bare(build, params):
    recipe, options = build(params), params.train
    with torch.no_grad():
        recipe.initialize()
    parameters = [parameter for parameter in recipe.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, options.lr, weight_decay=0, fused=True)
    data, rng, step = recipe.data(), np.random.default_rng(0), 0
    starts = range(0, len(data), options.batch_size)
    steps = options.epochs * len(starts)
    for epoch in range(options.epochs):
        with torch.no_grad():
            recipe.start_epoch(Progress(epoch, step, options.epochs, steps))
        order = rng.permutation(len(data))
        for start in starts:
            batch = data.batch(order[start : start + options.batch_size], rng)
            optimizer.zero_grad()
            recipe.step(batch, Progress(epoch, step, options.epochs, steps))["loss"].backward()
            if options.clip:
                nn.utils.clip_grad_norm_(parameters, options.clip)
            optimizer.step()
            step += 1
        with torch.no_grad():
            recipe.eval().evaluate(Progress(epoch, step, options.epochs, steps))
        recipe.train()
    return step


def engine(build, params):
    with tempfile.TemporaryDirectory() as work:
        return train(build, params, work, trackers=[TensorBoardTracker()]).last.step


def milliseconds_per_step(side, build, params):
    start = time.process_time()
    steps = side(build, params)
    return 1000 * (time.process_time() - start) / steps


def cases(data):
    runtime = {"device": "cpu", "progress": False}
    for width, steps in ((128, 1000), (512, 200)):
        params = RunParams.parse({"train": {"epochs": 1, "clip": 1.0}, "runtime": runtime})
        yield f"autoencoder, width {width}", partial(Autoencoder, width=width, items=256 * steps), params
    if data:
        vectors = np.load(Path(data) / "beauty/Beauty.emb-minilm-td.npy").astype(np.float32)
        params = SemanticParams.parse({"train": {"epochs": 5, "schedule": "constant"}, "runtime": runtime})
        first = SemanticIds(params, Examples(vectors[600:], vectors[:600]))
        with torch.no_grad():
            first.initialize()
        yield "semantic IDs, Beauty", partial(Initialized, first=first), params


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", default=os.environ.get("SIDMILL_DATA"))
    parser.add_argument("--repeats", type=int, default=9)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    print("| model | bare, ms a step | engine, ms a step | overhead | quartiles |\n|---|---|---|---|---|")
    for name, build, params in cases(arguments.data):
        engine(build, params)  # pays for the imports
        times = {bare: [], engine: []}
        for repeat in range(arguments.repeats):
            for side in (bare, engine) if repeat % 2 else (engine, bare):
                times[side].append(milliseconds_per_step(side, build, params))
        low, middle, high = statistics.quantiles([e / b - 1 for b, e in zip(*times.values(), strict=True)], n=4)
        medians = " | ".join(f"{statistics.median(each):.2f}" for each in times.values())
        print(f"| {name} | {medians} | {middle:+.1%} | {low:+.1%} to {high:+.1%} |", flush=True)


if __name__ == "__main__":
    main()
