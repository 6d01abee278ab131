"""Which IDs recommend best: sidmill's beside published and shuffled ones, under the same retriever and budget.

    SIDMILL_DATA=FOLDER python -m benchmarks.recommend WORK [--only TEXT] [--seeds 0 1 2] [--set key=value]...

The split is leave-one-out, and neither the IDs nor the retriever learn the validation items. WORK keeps the releases,
the checkpoints and the finished scores, so the same command resumes. Start a new WORK after changing the code or the
params. A seed changes both sidmill's IDs and the retriever. Times are CPU seconds, so set OMP_NUM_THREADS=1.
"""

import argparse
import json
import time
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks.catalogs import public
from benchmarks.recommender import files, kept, release_at, show
from sidmill import params as schema
from sidmill.catalog.interactions import read_interactions
from sidmill.params.data import DataParams
from sidmill.recommender.audit import audit_ids, random_ids
from sidmill.recommender.table import LABELS

WEIGHTS = {"sidmill": 0.4, "sidmill, the default weight": 0.6}  # of behaviour in the IDs
SHUFFLED = "sidmill, shuffled"
PUBLISHED = ("rkmeans_zcr_cf", "letter", "rqvae_native")
ROWS = {"Beauty": (*WEIGHTS, SHUFFLED, *PUBLISHED), "Sports": ("sidmill",)}
COLUMNS = {"recall_10": "Recall@10", "ndcg_10": "NDCG@10", "rare_recall_10": "rare Recall@10"}
BASELINES = ("transitions", "item_knn", "popularity")


def codes_of(name, ids, work, values):
    """A row for each item, in order of number."""
    if ids in PUBLISHED:
        index = json.loads(public(f"{name.lower()}/published/{ids}.index.json").read_bytes())
        return np.array([[int(token[3:-1]) for token in index[str(item)]] for item in range(len(index))])
    if ids == SHUFFLED:
        return random_ids(codes_of(name, "sidmill", work, values), values["seed"])
    values = schema.overlay(values, {"prepare.collaborative_weight": WEIGHTS[ids]})
    release = release_at(work / f"release-{WEIGHTS[ids]}", *files(name), **values)
    return release.ids[np.argsort(np.array(release.keys, int))]


def score(name, ids, work, values):
    codes = codes_of(name, ids, work, values)
    keys = pl.Series(np.arange(len(codes))).cast(pl.String)
    log, start = read_interactions(DataParams(interactions=str(files(name)[1])), keys), time.process_time()
    result = audit_ids(codes, log, schema.parse(values), work / "runs")
    rows = {ids: result["retriever"]} | {LABELS.get(each, each): result[each] for each in BASELINES}
    found = {row: {label: figures[key] for key, label in COLUMNS.items()} for row, figures in rows.items()}
    found[ids]["CPU s"] = time.process_time() - start
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", type=Path)
    parser.add_argument("--only", default="", help='the rows that end in this text, such as "Beauty letter"')
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--set", action="append", default=[], dest="settings", metavar="KEY=VALUE")
    arguments = parser.parse_args()
    for name, rows in ROWS.items():
        if not (chosen := [ids for ids in rows if f"{name} {ids}".endswith(arguments.only)]):
            continue
        runs = [{ids: {} for ids in chosen} for _ in arguments.seeds]
        for run, seed in zip(runs, arguments.seeds, strict=True):
            work = arguments.work / name / str(seed)
            work.mkdir(parents=True, exist_ok=True)
            values = schema.gather({"seed": seed, "prepare": {"split": "leave-one-out"}}, arguments.settings).values
            for ids in chosen:
                run |= kept(work / f"{ids}.json", partial(score, name, ids, work, values))
        print(f"\n### {name}, seeds {arguments.seeds}\n")
        show(runs)


if __name__ == "__main__":
    main()
