"""Which IDs recommend best: sidmill's beside published and random ones, under the same retriever and budget.

    SIDMILL_DATA=FOLDER python benchmarks/recommend.py WORK [--only TEXT] [--set key=value]...

FOLDER holds `beauty` and `scientific`. WORK keeps the releases, the checkpoints and the finished scores, so the same
command resumes. Start a new WORK after changing the code or the params. A seed changes both sidmill's IDs and the
retriever.
"""

import argparse
import json
import os
import statistics
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import torch

import sidmill
from sidmill import params as schema
from sidmill.catalog.interactions import read_interactions
from sidmill.engine.run import Record, Run
from sidmill.engine.tracker import Outcome, Tracker
from sidmill.ids import collision_rate
from sidmill.params.data import DataParams
from sidmill.recommender.audit import audit_ids, random_ids
from sidmill.recommender.table import LABELS
from sidmill.storage import fingerprint, write_json

COLLABORATIVE, TEXT, RANDOM = "sidmill, collaborative", "sidmill, text only", "random IDs"
STATIC = "sidmill, static token vectors"
PUBLISHED = ("rkmeans_zcr_cf", "letter", "rkmeans_native", "rqvae_native")
COLUMNS = {
    "recall_5": "Recall@5",
    "recall_10": "Recall@10",
    "ndcg_5": "NDCG@5",
    "ndcg_10": "NDCG@10",
    "rare_recall_10": "rare Recall@10",
}


@dataclass(frozen=True)
class Entry:
    """One row of a table."""

    ids: str
    seeds: tuple[int, ...] = (0,)
    filter_seen: bool = True

    @property
    def label(self) -> str:
        name = f"published: `{self.ids}`" if self.ids in PUBLISHED else self.ids
        return name if self.filter_seen else f"{name}, seen items allowed"


TABLES = {
    "Beauty": [
        Entry(COLLABORATIVE, (0, 1, 2)),
        Entry(TEXT, (0, 1, 2)),
        Entry(PUBLISHED[0], (0, 1, 2)),  # the closest rival
        *map(Entry, PUBLISHED[1:]),
        Entry(RANDOM),
        Entry(COLLABORATIVE, (0, 1, 2), filter_seen=False),
    ],
    "Scientific": [Entry(COLLABORATIVE, (0, 1, 2)), Entry(TEXT, (0, 1, 2)), Entry(STATIC, (0, 1, 2))],
}


class Clock(Tracker):
    """The CPU time of training and its validation. None unless this process saw the run from its start."""

    seconds: float | None = None

    def start(self, run: Run, history: Sequence[Record]) -> None:
        self.began = None if history else time.process_time()

    def finish(self, outcome: Outcome) -> None:
        self.seconds = self.began and time.process_time() - self.began


class Bench:
    def __init__(self, name: str, data: Path, work: Path, values: Mapping[str, Any]) -> None:
        self.folder, self.work, self.values = data / name.lower(), work / name.lower(), values
        self.vectors, self.log = self.folder / f"{name}.emb-minilm-td.npy", self.folder / f"{name}.inter.json"
        self.texts = self.folder / f"{name}.item.json"
        self.keys = pl.Series(np.arange(len(np.load(self.vectors, mmap_mode="r")))).cast(pl.String)
        self.interactions = read_interactions(DataParams(interactions=str(self.log)), self.keys)

    def codes(self, ids: str, seed: int) -> np.ndarray:
        if ids == RANDOM:
            return random_ids(self.codes(COLLABORATIVE, seed), seed)
        if ids in PUBLISHED:
            index = json.loads((self.folder / "published" / f"{ids}.index.json").read_bytes())
            return np.array([[int(token[3:-1]) for token in index[key]] for key in self.keys])
        if ids == STATIC:
            values = schema.overlay(self.values, {"encoder.static": True})
            release = sidmill.fit(self.texts, params=values, seed=seed)
            return np.array([release[key] for key in self.keys])
        log = self.log if ids == COLLABORATIVE else None
        out = self.work / f"release-{'collaborative' if log else 'text'}-{seed}"
        if out.exists():
            return sidmill.load(out).ids
        return sidmill.fit(self.vectors, out, interactions=log, params=self.values, seed=seed).ids

    def score(self, entry: Entry, seed: int) -> dict[str, Any]:
        codes = self.codes(entry.ids, seed)
        own = {"seed": seed, "recommender.audit.filter_seen": entry.filter_seen}
        params = schema.parse(schema.overlay(self.values, own))
        audit = params.recommender.audit.model_dump()
        kept = self.work / f"score-{fingerprint([codes.tolist(), seed, audit])}.json"
        if not kept.exists():
            clock = Clock()
            result = audit_ids(codes, self.interactions, params, self.work / "runs", [clock])
            facts = {"ids": entry.ids, "seed": seed, "tokens": codes.shape[1], "collisions": collision_rate(codes)}
            write_json(kept, result | facts | {"seconds": clock.seconds})
        return json.loads(kept.read_bytes())


def table(scores: Mapping[Entry, list[dict[str, Any]]]) -> Iterator[str]:
    names = ["method", "tokens", "collisions", "seeds", *COLUMNS.values(), "training CPU s"]
    yield f"| {' | '.join(names)} |"
    yield "|---" * len(names) + "|"
    for entry, runs in scores.items():
        seconds = [run["seconds"] for run in runs if run["seconds"]]
        facts = f"{runs[0]['tokens']} | {statistics.mean(run['collisions'] for run in runs):.1%} | {len(runs)}"
        cost = f"{statistics.mean(seconds):.0f}" if seconds else ""
        yield f"| {entry.label} | {facts} | {cells([run['retriever'] for run in runs])} | {cost} |"
    first = next(iter(scores.values()))[0]
    for method in ("item_knn", "popularity"):
        yield f"| {LABELS.get(method, method)} | | | | {cells([first[method]])} | |"
    yield f"\n{', '.join(f'{name}: {value}' for name, value in first['protocol'].items())}"


def cells(runs: list[dict[str, float]]) -> str:
    """The mean of each metric, and with several runs their standard deviation."""
    columns = [[run[name] for run in runs] for name in COLUMNS]
    return " | ".join(
        f"{statistics.mean(values):.4f}" + (f" ± {statistics.stdev(values):.4f}" if len(runs) > 1 else "")
        for values in columns
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", type=Path)
    parser.add_argument("--only", default="", help='the rows whose table or label has this text, such as "published"')
    parser.add_argument("--set", action="append", default=[], dest="settings", metavar="KEY=VALUE")
    arguments = parser.parse_args()
    if "SIDMILL_DATA" not in os.environ:
        parser.error("set SIDMILL_DATA")

    values = schema.gather(None, arguments.settings).values
    print(f"{schema.parse(values).recommender.audit}, threads: {torch.get_num_threads()}")
    for name, entries in TABLES.items():
        if chosen := [entry for entry in entries if arguments.only in f"{name} {entry.label}"]:
            bench = Bench(name, Path(os.environ["SIDMILL_DATA"]), arguments.work, values)
            scores = {entry: [bench.score(entry, seed) for seed in entry.seeds] for entry in chosen}
            print(f"\n### {name}\n", *table(scores), sep="\n", flush=True)


if __name__ == "__main__":
    main()
