"""Fit semantic IDs on one process, two gloo processes and a local two-worker Ray cluster, and compare the scores.

    python benchmarks/distributed.py [--data FOLDER] [--epochs N]

FOLDER (or SIDMILL_DATA) is the public evaluation data. Half way through the Ray run, one worker is killed with SIGKILL.
The ranks' codebooks are compared in every step, before the engine copies any buffer from rank 0.
"""

import argparse
import os
import signal
import tempfile
import zlib
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch

import sidmill
from sidmill.engine import checkpoint, gather_over_ranks
from sidmill.tokenizer.recipe import SemanticIds

SETUPS = {
    "one process": {},
    "two gloo processes": {"workers": 2},
    "two Ray workers, one killed": {"workers": 2, "launcher": "ray"},
}


class Observed(SemanticIds):
    def __init__(self, params, examples, killed):
        super().__init__(params, examples)
        self.killed = killed
        self.register_buffer("agreeing_steps", torch.zeros((), dtype=torch.int64))

    def step(self, batch, progress):
        losses = super().step(batch, progress)
        checksums = [zlib.crc32(level.vectors.detach().contiguous().numpy()) for level in self.levels]
        self.agreeing_steps += len(gather_over_ranks(torch.tensor([checksums])).unique(dim=0)) == 1
        doomed = self.params.runtime.launcher == "ray" and torch.distributed.get_rank() == 1
        if doomed and progress.step == progress.steps // 2 and not self.killed.exists():
            self.killed.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return losses


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", default=os.environ.get("SIDMILL_DATA"), required="SIDMILL_DATA" not in os.environ)
    parser.add_argument("--epochs", type=int, help="the recipe's default if unset")
    arguments = parser.parse_args()
    print("| setup | explained variance | neighbour recall | steps with identical codebooks |\n|---|---|---|---|")
    for name, runtime in SETUPS.items():
        with tempfile.TemporaryDirectory() as scratch:
            killed = Path(scratch) / "killed"
            with patch("sidmill.stages.train.SemanticIds", partial(Observed, killed=killed)):
                metrics = sidmill.fit(
                    Path(arguments.data) / "beauty/Beauty.emb-minilm-td.npy",
                    Path(scratch) / "release",
                    train={"epochs": arguments.epochs},
                    checkpoint={"every_steps": 100},
                    runtime={"device": "cpu", **runtime},
                ).metrics
            if "launcher" in runtime and not killed.exists():
                raise SystemExit("No Ray worker was killed.")
            last = checkpoint.scan(next(Path(scratch).glob("*/*/checkpoints")))[0][-1]
            agreeing = f"{int(last.weights()['agreeing_steps'])} of {last.step}"
        scores = f"{metrics['explained_variance']:.4f} | {metrics['neighbour_recall']:.4f}"
        print(f"| {name} | {scores} | {agreeing} |", flush=True)


if __name__ == "__main__":
    main()
