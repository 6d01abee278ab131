"""What a file of queries, or of related pairs, is worth to the IDs, on Home Depot's products and searches.

SIDMILL_DATA=FOLDER python -m benchmarks.signals [rqkmeans] [rqvae]
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import polars as pl

import sidmill
from benchmarks.catalogs import public
from benchmarks.measuring import heading
from sidmill.catalog.items import read_catalog
from sidmill.catalog.related import read_queries
from sidmill.catalog.split import TRAIN
from sidmill.evaluate.queries import query_figures
from sidmill.params.data import DataParams
from sidmill.release.encoding import query_codes

SEEDS = (0, 1, 2)
COLUMNS = [(part, name) for part in ("test", "train") for name in ("query_recall", "same_query_recall")]


def main(kind, folder):
    data = DataParams(path=str(public("home_depot/products.csv.gz")), queries=str(public("home_depot/queries.csv.gz")))
    catalog = read_catalog(data)
    queries = read_queries(data, catalog)
    # The data has no pairs of its own. These are every two items that answer one training query.
    answers = queries.select("group", "role", item=catalog.keys.gather(queries["item"])).filter(role=TRAIN)
    pairs = answers.join(answers, "group").filter(pl.col("item") < pl.col("item_right"))
    pairs.select("item", "item_right").write_csv(folder / "pairs.csv")

    files = {
        "text only": {},
        "with queries": {"queries": data.queries},
        "with pairs": {"related": folder / "pairs.csv"},
    }
    found = {name: [] for name in [*files, "shuffled"]}
    for seed in SEEDS:
        for name, given in files.items():
            release = sidmill.fit(data.path, seed=seed, data=given, model={"kind": kind}, runtime={"progress": False})
            rows = {name: release.ids} | (
                {} if given else {"shuffled": np.random.default_rng(seed).permutation(release.ids)}
            )
            for label, ids in rows.items():
                figures = query_figures(queries, ids, lambda texts, release=release: query_codes(release, texts))
                found[label].append([figures[part][figure] for part, figure in COLUMNS])

    print(f"\n`{kind}`, {figures['test']['queries']:,} test queries, {len(pairs):,} pairs. Mean (lowest to highest).")
    heading("IDs", *(f"{part}: {name}" for part, name in COLUMNS))
    for name, runs in found.items():
        cells = (f"{each.mean():.3f} ({each.min():.3f} to {each.max():.3f})" for each in np.transpose(runs))
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    for kind in sys.argv[1:] or ["rqkmeans", "rqvae"]:
        with TemporaryDirectory() as folder:
            main(kind, Path(folder))
