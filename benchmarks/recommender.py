"""How well the recommender that is kept does: beside baselines, on items that it never met, and over the years.

    SIDMILL_DATA=FOLDER python -m benchmarks.recommender WORK [PART]... [--seeds 0 1 2]

The parts are Beauty, Scientific, MovieLens, new-items and replay. WORK keeps the releases, models and scores, so the
same command resumes. Start a new WORK after changing the code. A seed changes every model, and all seeds share the
releases. Times are CPU seconds, so set OMP_NUM_THREADS=1.
"""

import argparse
import json
import statistics
import time
from datetime import date
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import polars as pl

import sidmill
from benchmarks import sasrec
from benchmarks.catalogs import public, public_vectors
from sidmill import params as schema
from sidmill.catalog import demo
from sidmill.catalog.interactions import read_interactions
from sidmill.catalog.split import TEST, TRAIN, VALIDATION, roles
from sidmill.commands.add import add
from sidmill.commands.fit import fit_values
from sidmill.params.data import DEMO, DataParams
from sidmill.recommender import baselines
from sidmill.recommender.histories import cases, windows
from sidmill.recommender.metrics import gains, means
from sidmill.recommender.model import Model
from sidmill.stages import recommender as stage
from sidmill.stages.recommend import MOST_TEST_CASES, groups_of
from sidmill.storage import write_json

# The best of those tried on each set's validation cases.
SASREC = {"Beauty": sasrec.Settings(), "Scientific": sasrec.Settings(), "MovieLens": sasrec.Settings()}
COLUMNS = {"recall_10": "Recall@10", "ndcg_10": "NDCG@10", "rare_recall_10": "rare Recall@10"}
HIDDEN = 0.1
YEARS = range(2012, 2015)  # a model learns up to the end of a year, and is tested on the next
WAYS = ("frozen", "carried", "fresh")


def kept(path, make):
    """The JSON that `make` gives, made only once."""
    if not path.exists():
        write_json(path, make())
    return json.loads(path.read_bytes())


def release_at(path, catalog, log, previous=None, **values):
    return sidmill.load(path) if path.exists() else fit_values(catalog, path, log, previous, values, "params")


def model_at(path, release, interactions, values, previous=None):
    """The model, and the CPU seconds of its training."""
    clock = path.with_suffix(".seconds")
    if not clock.exists():
        start = time.process_time()
        model = stage.fit_recommender(release, interactions, schema.parse(values), path.parent / "runs", (), previous)
        seconds = time.process_time() - start
        model.save(path)
        write_json(clock, seconds)
    return Model.load(path), json.loads(clock.read_bytes())


def log_of(path, release):
    return read_interactions(DataParams(interactions=str(path)), pl.Series(release.keys))


def amazon(name):
    return [public(f"{name.lower()}/{name}.{kind}") for kind in ("emb-minilm-td.npy", "inter.json")]


def against_baselines(name, work, seed):
    """The figures of each method, with the filter of seen items, and for seed 0 without it too."""
    split, (catalog, log) = ("time", (None, DEMO)) if name == "MovieLens" else ("leave-one-out", amazon(name))
    release = release_at(work.parent / "release", catalog, log, prepare={"split": split})
    interactions = log_of(log, release)
    role = roles(interactions, split)
    train, test = windows(interactions, role), cases(interactions, role, TEST, MOST_TEST_CASES)
    uses = np.bincount(train.items, minlength=len(release))
    popular = baselines.by_popularity(uses, seed)
    similar = baselines.similarities(train, popular)
    if not (rival := work / "sasrec.npz").exists():
        start = time.process_time()
        model = sasrec.train(train, len(release), SASREC[name], seed)
        seconds = time.process_time() - start
        np.savez(rival, filtered=model.rank(test, True), unfiltered=model.rank(test, False), seconds=seconds)

    found = {}
    for rule, filter_seen in (("filtered", True), ("unfiltered", False))[: 1 + (seed == 0)]:
        values = {"seed": seed, "prepare": {"split": split}, "recommender": {"filter_seen": filter_seen}}
        model, seconds = model_at(work / rule, release, interactions, values)
        ranked = {
            "sidmill": model.rank(test, 10),
            "SASRec": np.load(rival)[rule],
            "item-kNN": baselines.item_knn(similar, popular, test, filter_seen),
        }
        found[rule] = {key: means(gains(each, test.targets), groups_of(test, uses)) for key, each in ranked.items()}
        found[rule]["sidmill"]["seconds"], found[rule]["SASRec"]["seconds"] = seconds, float(np.load(rival)["seconds"])
    return found


def print_against_baselines(runs):
    print(f"| method | {' | '.join(COLUMNS.values())} | Recall@10, no filter | NDCG@10, no filter | training CPU s |")
    print("|---" * 7 + "|")
    for method, first in runs[0]["filtered"].items():
        columns = [("filtered", name) for name in COLUMNS] + [("unfiltered", "recall_10"), ("unfiltered", "ndcg_10")]
        cells = [cell([run[rule][method][name] for run in runs if rule in run]) for rule, name in columns]
        cost = statistics.mean(run["filtered"][method]["seconds"] for run in runs) if "seconds" in first else None
        print(f"| {method} | {' | '.join(cells)} | {f'{cost:.0f}' if cost else ''} |")


def new_item_trial(work, seed):
    """A model that never met a random tenth of Beauty, the releases that gain it, and the keys of that tenth."""
    vectors, source = public_vectors("Beauty"), amazon("Beauty")[1]
    hidden, keys = np.random.default_rng(0).random(len(vectors)) < HIDDEN, pl.Series(range(len(vectors))).cast(str)
    old, whole, log = (work.parent / f"{name}.parquet" for name in ("old", "whole", "log"))
    catalog = pl.DataFrame({"key": keys, "embedding": vectors})
    catalog.write_parquet(whole)
    catalog.filter(~hidden).write_parquet(old)
    used = read_interactions(DataParams(interactions=str(source)), keys)
    used = used.filter((roles(used, "leave-one-out") == TRAIN) & ~hidden[used["item"].to_numpy()])
    used.select("user", "item").write_parquet(log)

    first = release_at(work.parent / "first", old, log, prepare={"split": "none"})
    model, _ = model_at(work / "model", first, log_of(log, first), {"seed": seed, "prepare": {"split": "none"}})
    added = add(first, whole, work.parent / "added")
    retrained = release_at(work.parent / "retrained", whole, log, added)
    return model, {"after `sidmill add`": added, "after a retrain": retrained}, keys.filter(hidden)


def on_new_items(work, seed):
    model, releases, hidden = new_item_trial(work, seed)
    found = {}
    for label, release in releases.items():
        interactions = log_of(amazon("Beauty")[1], release)
        test = cases(interactions, roles(interactions, "leave-one-out"), TEST, MOST_TEST_CASES)
        new = pl.Series(release.keys).is_in(hidden.implode()).to_numpy()[test.targets]
        found[label] = means(gains(model.on(release).rank(test, 10), test.targets), {"old": ~new, "hidden": new})
    return found


def print_on_new_items(runs):
    print("| Recall@10 | old items | the hidden tenth |\n|---|---|---|")
    for label in runs[0]:
        cells = [cell([run[label][f"{group}_recall_10"] for run in runs]) for group in ("old", "hidden")]
        print(f"| {label} | {' | '.join(cells)} |")


def replay(work, seed):
    """Each year's release holds the films of the next year too, with no rating yet, so every target can be hit."""
    rows, last = [], {}
    for year in YEARS:
        folder, until, then = work.parent / str(year), date(year, 12, 31), date(year + 1, 12, 31)
        folder.mkdir(parents=True, exist_ok=True)
        past, longer = folder / "past.parquet", folder / "longer.parquet"
        for path, day in ((past, until), (longer, then)):
            demo.ratings(day).select("user", item="key", timestamp="time").write_parquet(path)
        values = {"seed": seed, "prepare": {"split": "none"}}
        for ids in ("budgeted", "from scratch")[: 1 + (year != YEARS[0])]:
            parent = last[ids]["release"] if last and ids == "budgeted" else None
            name = ids.split()[-1]
            place = work / f"{year}-{name}"
            release = release_at(folder / name, None, past, parent, data={"as_of": then}, prepare=values["prepare"])
            learnt, everything = log_of(past, release), log_of(longer, release)
            models = {"fresh": model_at(place / "fresh", release, learnt, values)}
            if year == YEARS[0]:
                start = {"release": release, "carried": models["fresh"][0]}
                frozen, last = models["fresh"][0], {"budgeted": start, "from scratch": start}
            else:
                with patch.object(stage, "MOST_MOVED", 2):  # sidmill would refuse to carry it over IDs from scratch
                    models["carried"] = model_at(place / "carried", release, learnt, values, last[ids]["carried"])
                models["frozen"] = frozen.on(release), 0.0
                last[ids] = {"release": release, "carried": models["carried"][0]}
            role = np.where(everything["time"] > learnt["time"].max(), VALIDATION, TRAIN)
            test = cases(everything, role, VALIDATION, MOST_TEST_CASES)
            for way, (model, seconds) in models.items():
                figures = kept(place / f"{way}.json", partial(figures_of, model, test))
                rows.append({"year": year + 1, "ids": ids, "way": way, "seconds": seconds, **figures})
    draw(pl.DataFrame(rows), work / "replay.png")
    return rows


def figures_of(model, test):
    return means(gains(model.rank(test, 10), test.targets), {}) | {"cases": len(test)}


def draw(rows, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.4), layout="constrained")
    for axes, ids in zip(figure.subplots(1, 2, sharey=True), ("budgeted", "from scratch"), strict=True):
        for way in WAYS:
            shown = rows.filter(((pl.col("ids") == ids) & (pl.col("way") == way)) | (pl.col("year") == YEARS[0] + 1))
            axes.plot(shown["year"], shown["recall_10"], marker="o", label=way)
        axes.set(title=f"IDs {ids}", xticks=[year + 1 for year in YEARS], xlabel="the year that is predicted")
    figure.axes[0].set(ylabel="Recall@10", ylim=(0, None))
    figure.axes[0].legend()
    figure.savefig(path)


def print_replay(runs):
    rows = pl.DataFrame([row for run in runs for row in run]).filter(pl.col("year") > YEARS[0] + 1)
    recall = (pl.col("recall_10") * pl.col("cases")).sum() / pl.col("cases").sum()
    print("| IDs | model | Recall@10 | of the fresh model's | training CPU s a year |\n|---|---|---|---|---|")
    for (ids,), part in rows.group_by("ids", maintain_order=True):
        ways = {way: part.filter(way=way).select(recall, pl.col("seconds").mean()).row(0) for way in WAYS}
        for way, (found, seconds) in ways.items():
            print(f"| {ids} | {way} | {found:.4f} | {found / ways['fresh'][0]:.1%} | {seconds:.1f} |")


def cell(values):
    """The mean, and with several runs their standard deviation."""
    if not values:
        return ""
    return f"{statistics.mean(values):.4f}" + (f" ± {statistics.stdev(values):.4f}" if len(values) > 1 else "")


PARTS = {name: (partial(against_baselines, name), print_against_baselines) for name in SASREC}
PARTS |= {"new-items": (on_new_items, print_on_new_items), "replay": (replay, print_replay)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", type=Path)
    parser.add_argument("parts", nargs="*", metavar="PART", default=list(PARTS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"no part is named {unknown.pop()}")
    for name in arguments.parts:
        (measure, show), runs = PARTS[name], []
        for seed in arguments.seeds:
            work = arguments.work / name.lower() / str(seed)
            work.mkdir(parents=True, exist_ok=True)
            runs.append(kept(work / "figures.json", partial(measure, work, seed)))
        print(f"\n### {name}, seeds {arguments.seeds}\n")
        show(runs)


if __name__ == "__main__":
    main()
