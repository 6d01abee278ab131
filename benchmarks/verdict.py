"""What the verdict says of sound and of spoilt IDs on the public catalogs, and what its baselines cost.

SIDMILL_DATA=FOLDER python -m benchmarks.verdict
"""

import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import polars as pl

from benchmarks.catalogs import generate, public
from sidmill.catalog.log import Log
from sidmill.commands.fit import fit_prepared
from sidmill.evaluate.baselines import baselines
from sidmill.evaluate.quality import score
from sidmill.evaluate.verdict import verdict
from sidmill.params import parse
from sidmill.stages.prepare import prepare


def fitted(data, weight=None):
    """The prepared catalog, and its IDs at the defaults."""
    values = {"data": data, "runtime": {"progress": False}}
    params = parse(values | ({} if weight is None else {"prepare": {"collaborative_weight": weight}}), "params")
    with TemporaryDirectory() as work:
        prepared = prepare(params)
        return prepared, fit_prepared(params, prepared, None, Path(work)).ids


def shifted(histories, rows, items):
    return Log.from_events(histories.events.with_columns((pl.col("item").cast(pl.Int64) + rows) % items))


def row(label, vectors, ids, histories):
    figures = score(vectors, ids, histories) | {"baselines": baselines(vectors, ids, histories)}
    content, use = (figures["baselines"][name] for name in ("neighbour_recall", "next_item_recall"))
    judged = verdict(figures, [])
    cause = "" if judged.grade == "good" else f". {judged.findings[0].text.partition(':')[0]}"
    cells = [f"{each:.3f}" for each in (content["ids"], content["kmeans"], use["ids"], use["kmeans"], use["histories"])]
    print(f"| {label} | {' | '.join(cells)} | {judged.grade}{cause} |", flush=True)


def judge(name, data):
    print(f"| **{name}** | | | | | | |")
    prepared, ids = fitted(data, weight=0)
    vectors, histories = np.asarray(prepared.content), prepared.interactions
    row("from content", vectors, ids, histories)
    row("the same, histories shifted by 1", vectors, ids, shifted(histories, 1, len(ids)))
    row("the same, histories shifted by 50", vectors, ids, shifted(histories, 50, len(ids)))
    random = np.random.default_rng(0)
    rows, some = np.arange(len(ids)), random.permutation(len(ids))[: len(ids) // 3]
    rows[some] = random.permutation(some)
    row("the same, a third of the IDs swapped", vectors, ids[rows], histories)
    row("blended with behaviour", vectors, fitted(data)[1], histories)


def cost(items=1_000_000):
    """Beside the scoring that every fit does. The histories are ten million random interactions."""
    random = np.random.default_rng(0)
    histories = Log.from_events(
        pl.DataFrame({"user": np.arange(10 * items) // 10, "item": random.integers(items, size=10 * items)})
    )
    with TemporaryDirectory() as folder:
        vectors = np.load(generate(Path(folder) / "vectors.npy", items, 384), mmap_mode="r")
        ids = random.integers(256, size=(items, 3))
        for used in (None, histories):
            times = []
            for work in (score, baselines):
                start = time.process_time()
                work(vectors, ids, used)
                times.append(time.process_time() - start)
            print(
                f"{items:,} items, {'without' if used is None else 'with'} histories: the baselines take "
                f"{times[1]:.1f} CPU-seconds, {times[1] / times[0]:.2f} of the scoring's."
            )


def main():
    print("| | neighbour recall | of k-means | next-item recall | of k-means | of counting | verdict |")
    print("|---|---|---|---|---|---|---|")
    for name in ("Beauty", "Scientific"):
        stem = public(f"{name.lower()}/{name}")
        judge(name, {"path": f"{stem}.emb-minilm-td.npy", "interactions": f"{stem}.inter.json"})
    judge("The demo", {"interactions": "demo"})
    print()
    cost()


if __name__ == "__main__":
    main()
