"""Dense descriptors beside their baselines, on Oxford's sequences and on hard warps of two held-out photographs.

    SIDMILL_DATA=FOLDER python -m benchmarks.dense_descriptors [--seeds 3] [--variants [NAME ...]]

FOLDER holds `oxford`. With --variants it trains one seed of each variant for 300 steps, and matches under the true
view. Runs and scores are kept in work/bench-dense_descriptors, so the same command resumes.
"""

import argparse
import os
import time
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import polars as pl
import torch

from sidmill import engine
from sidmill.recipes.dense_descriptors.data import scenes
from sidmill.recipes.dense_descriptors.evaluation import Pair, baselines, learnt, pairs, scores
from sidmill.recipes.dense_descriptors.matching import Matches, match
from sidmill.recipes.dense_descriptors.recipe import DenseDescriptors
from sidmill.recipes.dense_descriptors.warps import CHANGES
from sidmill.recipes.models import parse

WORK = Path("work/bench-dense_descriptors")
OXFORD = Path(os.environ.get("SIDMILL_DATA", ""), "oxford")
VARIANTS: dict[str, dict[str, Any]] = {
    "small": {},
    "resnet18": {"preset": "resnet18"},
    "unsupervised": {"loss.unsupervised": 0.3},
    **{f"pairs_{name}": {"data.pairs": str(OXFORD / name)} for name in ("boat", "graf")},  # no homography is read
}


@cache
def test_pairs() -> list[Pair]:
    """The same for every run."""
    oxford = {"data.path": str(OXFORD)}
    prepared = (DenseDescriptors.prepare(parse(DenseDescriptors, values, "params")) for values in (oxford, {}))
    return [pair for each in prepared for pair in pairs(scenes(each, "test"), torch.device("cpu"))]


@torch.no_grad()
def scored(name: str, methods: Callable[[Pair], dict[str, Matches]]) -> pl.DataFrame:
    if not (path := WORK / f"{name}.csv").exists():
        chosen, began = test_pairs(), time.process_time()
        pl.DataFrame([row for pair in chosen for row in scores(pair, methods(pair))]).write_csv(path)
        print(f"{name}: scored in {time.process_time() - began:.0f} CPU seconds", flush=True)
    return pl.read_csv(path)


def trained(name: str, values: dict[str, Any]) -> DenseDescriptors:
    params, began = parse(DenseDescriptors, values, "params"), time.process_time()
    build = partial(DenseDescriptors, prepared=DenseDescriptors.prepare(params))
    recipe, last = build(params).eval(), engine.train(build, params, WORK).last
    recipe.load_state_dict(last.weights())
    print(f"{name}: trained in {time.process_time() - began:.0f} CPU seconds. Validation: {last.metrics}", flush=True)
    return recipe


def model(seed: int) -> pl.DataFrame:
    recipe = trained(name := f"model-{seed}", {"seed": seed})
    return scored(name, partial(learnt, "model", recipe.net.describe, params=recipe.params.match)).with_columns(
        seed=seed
    )


def variant(name: str) -> pl.DataFrame:
    recipe = trained(name, {**VARIANTS[name], "train.steps": 300, "match.scales": [1]})

    def methods(pair: Pair) -> dict[str, Matches]:
        return {name: match(recipe.net.describe, pair.first, pair.second, pair.true_view, recipe.params.match)}

    return scored(name, methods).with_columns(seed=0)


def spread(rows: pl.DataFrame, column: str, digits: int) -> str:
    """The mean over the pairs, as a mean and standard deviation over the seeds."""
    values = rows.group_by("seed").agg(pl.mean(column))[column].to_numpy()
    return f"{values.mean():,.{digits}f}" + (f" ± {values.std(ddof=1):.{digits}f}" if len(values) > 1 else "")


def table(rows: pl.DataFrame) -> Iterator[str]:
    """MMA@3 of all pairs and of each kind, and the right matches in a pair."""
    kinds = rows["kind"].unique(maintain_order=True)
    yield f"| method | all pairs | right matches | {' | '.join(kinds)} |"
    yield "|---" * (len(kinds) + 3) + "|"
    for (method,), own in rows.group_by("method", maintain_order=True):
        cells = [spread(own, "mma_3", 3), spread(own, "right_matches", 0)]
        yield f"| {method} | {' | '.join(cells + [spread(own.filter(kind=kind), 'mma_3', 3) for kind in kinds])} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--variants", nargs="*", choices=list(VARIANTS))
    arguments = parser.parse_args()
    if "SIDMILL_DATA" not in os.environ:
        parser.error("Set SIDMILL_DATA to the folder that holds oxford.")
    WORK.mkdir(parents=True, exist_ok=True)
    if arguments.variants is not None:
        rows = pl.concat(map(variant, arguments.variants or VARIANTS))
    else:
        fixed = scored("baselines", partial(baselines, params=DenseDescriptors.Params().match)).with_columns(seed=0)
        rows = pl.concat([*map(model, range(arguments.seeds)), fixed])

    warped = pl.col("sequence").str.ends_with(".png")
    print(*table(rows.filter(~warped).with_columns(kind=pl.format("{} 1→{}", "sequence", "image"))), "", sep="\n")
    change = pl.col("image").replace_strict(dict(enumerate(CHANGES, 2)))
    print(*table(rows.filter(warped).with_columns(kind=change)), sep="\n")


if __name__ == "__main__":
    main()
