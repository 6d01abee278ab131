"""Dense descriptors on Oxford's sequences, with and without the unsupervised loss, beside their baselines.

    SIDMILL_DATA=FOLDER python -m benchmarks.dense_descriptors

FOLDER holds `oxford`. The runs are kept in work/bench-dense_descriptors, so the same command resumes.
"""

import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import polars as pl
import torch

from sidmill.commands.train import train_recipe

WORK = Path("work/bench-dense_descriptors")
SEEDS = (0, 1, 2)
WEIGHTS = (0.3, 0.0)  # of the unsupervised loss
DENSE = {
    "model": ("model", 0.3),
    "without the unsupervised loss": ("model", 0.0),
    "raw patches": ("raw_patches", 0.3),
    "untrained net": ("untrained", 0.3),
}
STAGES = {"Refined": "", "At the keypoints": "_unrefined", "In a single pass": "_single_pass"}
ROWS = {
    f"{stage}: {label}": (method + suffix, weight)
    for stage, suffix in STAGES.items()
    for label, (method, weight) in DENSE.items()
} | {"SIFT": ("sift", 0.3), "RootSIFT": ("root_sift", 0.3)}


def run(oxford: Path, weight: float, seed: int) -> pl.DataFrame:
    """The run's score for each pair and method, and the CPU time of the call that finished it."""
    out, began = WORK / f"unsupervised-{weight}-seed-{seed}", time.process_time()
    values = {"seed": seed, "data": {"path": str(oxford)}, "loss": {"unsupervised": weight}}
    clock = out / f"seconds-{train_recipe('dense_descriptors', out, values)['fingerprint']}"
    if not clock.exists():
        clock.write_text(f"{time.process_time() - began:.0f}")
    return pl.read_csv(out / "samples" / "pairs.csv").with_columns(
        pair=pl.format("{} 1→{}", "sequence", "image"), weight=weight, seed=seed, seconds=int(clock.read_text())
    )


def spread(rows: pl.DataFrame, column: str, digits: int) -> str:
    """The mean over the pairs, as a mean and standard deviation over the seeds."""
    values = rows.group_by("seed").agg(pl.mean(column))[column].to_numpy()
    return f"{values.mean():.{digits}f}" + (f" ± {values.std(ddof=1):.{digits}f}" if values.std() > 1e-9 else "")


def table(scores: pl.DataFrame, column: str, digits: int) -> Iterator[str]:
    groups = {"all pairs": pl.lit(True), "1→2 pairs": pl.col("image") == 2}
    groups |= {pair: pl.col("pair") == pair for pair in scores["pair"].unique(maintain_order=True)}
    yield f"| {column} | {' | '.join(groups)} |"
    yield "|---" * (len(groups) + 1) + "|"
    for label, (method, weight) in ROWS.items():
        rows = scores.filter(method=method, weight=weight)
        yield f"| {label} | {' | '.join(spread(rows.filter(group), column, digits) for group in groups.values())} |"
    yield ""


def main() -> None:
    if "SIDMILL_DATA" not in os.environ:
        sys.exit("Set SIDMILL_DATA to the folder that holds oxford.")
    oxford = Path(os.environ["SIDMILL_DATA"]) / "oxford"
    scores = pl.concat([run(oxford, weight, seed) for seed in SEEDS for weight in WEIGHTS])
    print(*table(scores, "mma_3", 3), *table(scores, "matches", 0), sep="\n")
    for weight in WEIGHTS:
        seconds = spread(scores.filter(weight=weight), "seconds", 0)
        print(f"Unsupervised weight {weight}: {seconds} CPU seconds a run, threads: {torch.get_num_threads()}")


if __name__ == "__main__":
    main()
