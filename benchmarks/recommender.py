"""How well the recommender does: on a shop's next orders, on review sequences, and on items that it never met.

    SIDMILL_DATA=FOLDER python -m benchmarks.recommender WORK [PART]... [--seeds 0 1 2]

WORK keeps the releases, models and scores, so the same command resumes. Start a new WORK after changing the code. A
seed changes every model, and all seeds share the releases. Times are CPU seconds, so set OMP_NUM_THREADS=1.
"""

import argparse
import json
import statistics
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

import sidmill
from benchmarks import sasrec
from benchmarks.catalogs import public
from sidmill import params as schema
from sidmill.catalog.interactions import read_interactions
from sidmill.catalog.split import TEST, TRAIN, roles
from sidmill.commands.fit import fit_catalog
from sidmill.params.data import DEMO, DataParams
from sidmill.recommender import training
from sidmill.recommender.audit import random_ids
from sidmill.recommender.baselines import BASELINES, affordable
from sidmill.recommender.cases import next_orders
from sidmill.recommender.files import load_model, save_model
from sidmill.recommender.histories import Histories, windows
from sidmill.recommender.items import Items
from sidmill.recommender.metrics import PLACES, gains
from sidmill.recommender.query import Query
from sidmill.recommender.ranker import Ranker
from sidmill.recommender.sources import SOURCES
from sidmill.recommender.sources.contract import unit
from sidmill.recommender.trainer import Trainer
from sidmill.search.scan import scan
from sidmill.storage import write_json

HIDDEN = 0.1
RETAIL_CUT = 0.8
DAY = 86_400


def kept(path, make):
    """The JSON that `make` gives, made only once."""
    if not path.exists():
        write_json(path, make())
    return json.loads(path.read_bytes())


def files(name):
    """A set's catalog and log."""
    if name == "MovieLens":
        return None, DEMO
    catalog = f"{name}.item.json" if name == "Sports" else f"{name}.emb-minilm-td.npy"
    log = "log.parquet" if name == "Retail" else f"{name}.inter.json"
    return public(f"{name.lower()}/{catalog}"), public(f"{name.lower()}/{log}")


def split_of(name):
    return "time" if name == "MovieLens" else "leave-one-out"


def release_at(path, catalog, log, **values):
    return sidmill.load(path) if path.exists() else fit_catalog(schema.gather(values), path, catalog, None, log)


def log_of(name, release):
    return read_interactions(DataParams(interactions=str(files(name)[1])), pl.Series(release.keys))


def model_at(path, make, seed, split="auto"):
    """The model that `make` gives for a trainer, and the CPU seconds that it took."""

    def seconds():
        start = time.process_time()
        model = make(Trainer(schema.parse({"seed": seed, "prepare.split": split}), path.with_suffix(".work")))
        seconds = time.process_time() - start
        save_model(model, path)
        return seconds

    taken = kept(path.with_suffix(".seconds"), seconds)
    return load_model(path), taken


def unmeasured(items, learnt):
    """Training as `recommender fit` does it under a research split, without its table of figures."""
    return lambda trainer: training.train(items, learnt, trainer, SOURCES, Ranker)


def figures(ranked, orders, label=""):
    found = gains(ranked, orders)
    return {f"{label}Recall@10": found["recall_10"].mean(), f"{label}NDCG@10": found["ndcg_10"].mean()}


def only(cases, items, keep):
    """The cases whose order has a pair of history and item that `keep` holds true, and those items of each."""
    pairs = cases.orders.pairs(items)
    owner, item = np.divmod(pairs[keep(pairs)], items)
    chosen, sizes = np.unique(owner, return_counts=True)
    return cases.histories[chosen], Histories.from_lengths(item, sizes)


def on_orders(work, seed):
    """Retail, cut in time. The release and the model are fitted at the defaults on the rows before the cut."""
    catalog, log = files("Retail")
    rows = pl.read_parquet(log)
    cut = rows["timestamp"].sort().dt.epoch("s")[int(RETAIL_CUT * len(rows))]
    release = release_at(work.parent / "release", catalog, rows.filter(pl.col("timestamp").dt.epoch("s") < cut))
    everything, items = log_of("Retail", release), len(release)
    learnt, cases = everything.before(cut), next_orders(everything, everything.time >= cut)
    unseen, wanted = only(cases, items, lambda pairs: ~np.isin(pairs, cases.histories.pairs(items)))
    model, seconds = model_at(work / "model", partial(training.fit, release, learnt), seed)
    night = partial(training.fit, release, everything.before(cut + DAY), previous=model)

    def bare(histories):
        return replace(histories, orders=None, times=None)

    methods = {
        "sidmill": lambda asked, filtered: model.rank(asked, PLACES, filter_seen=filtered).items,
        "sidmill, given bare keys": lambda asked, filtered: model.rank(bare(asked), PLACES, filter_seen=filtered).items,
    }
    if seed == 0:
        methods |= {name: partial(BASELINES[name], learnt, items) for name in affordable(items)}
    found = {
        name: figures(rank(cases.histories, False), cases.orders) | figures(rank(unseen, True), wanted, "unseen ")
        for name, rank in methods.items()
    }
    found["sidmill"] |= {"training s": seconds, "update s": model_at(work / "updated", night, seed)[1]}
    return found


def sequences(name, work):
    """The release, the rows to learn and the test cases. Only Sports's validation items are learnt, as in its paper."""
    catalog, log = files(name)
    release = release_at(work.parents[1] / name / "release", catalog, log, prepare={"split": split_of(name)})
    everything = log_of(name, release)
    role = roles(everything, split_of(name))
    learnt = everything.filter(role < TEST if name == "Sports" else role == TRAIN)
    return release, learnt, next_orders(everything, role == TEST, every=True)


def on_sequences(name, work, seed):
    release, learnt, cases = sequences(name, work)
    model, seconds = model_at(work / "model", unmeasured(Items.from_release(release), learnt), seed, split_of(name))
    found = {"sidmill": figures(model.rank(cases.histories, PLACES).items, cases.orders) | {"training s": seconds}}
    for baseline in ("popularity", "item_knn", "transitions", *["ease"] * (name == "MovieLens")) if seed == 0 else ():
        found[baseline] = figures(BASELINES[baseline](learnt, len(release), cases.histories, True), cases.orders)
    return found


def with_shuffled_ids(work, seed):
    release, learnt, cases = sequences("Beauty", work)
    items = replace(Items.from_release(release), ids=random_ids(release.ids, seed))
    model, _ = model_at(work / "model", unmeasured(items, learnt), seed, "leave-one-out")
    return {"sidmill, IDs shuffled": figures(model.rank(cases.histories, PLACES).items, cases.orders)}


def with_sasrec(name, work, seed):
    release, learnt, cases = sequences(name, work)
    start = time.process_time()
    model = sasrec.train(windows(learnt), len(release), sasrec.Settings(), seed)
    seconds = time.process_time() - start
    return {"SASRec": figures(model.rank(cases.histories, True), cases.orders) | {"training s": seconds}}


def on_hidden_items(name, work, seed):
    """No interaction with a tenth of the items reaches the IDs or the model, which meets them on a later release."""
    first, learnt, cases = sequences(name, work)
    keys, hidden = pl.Series(first.keys), np.random.default_rng(0).random(len(first)) < HIDDEN
    events = learnt.filter(~hidden[learnt.item]).events
    events = events.select("user", "order", "time", item=keys.gather(events["item"]))
    events = events.drop("order", "time") if learnt.time is None else events
    whole = release_at(work.parent / "release", files(name)[0], events, model={"kind": "rqkmeans"})
    old = sidmill.add(whole, retire=keys.filter(hidden))
    learnt = read_interactions(DataParams(), pl.Series(old.keys), events)
    model = model_at(work / "model", unmeasured(Items.from_release(old), learnt), seed, split_of(name))[0].on(whole)
    assert whole.keys == first.keys

    found = {"sidmill": {}, "content search": {}}
    for label, mask in (("old", ~hidden), ("hidden", hidden)):
        asked, wanted = only(cases, len(keys), lambda pairs, mask=mask: mask[pairs % len(keys)])
        by_content = max(gains(each, wanted)["recall_10"].mean() for each in content_searches(model.items, asked))
        found["sidmill"][f"{label} Recall@10"] = gains(model.rank(asked, PLACES).items, wanted)["recall_10"].mean()
        found["content search"][f"{label} Recall@10"] = by_content
    return found


def content_searches(items, histories):
    """The unseen items nearest to the last item, to the recent ones, and to the last 20 alike."""
    vectors, query = unit(items.content), Query(histories, len(items), filter_seen=True)
    past = vectors[query.recent] * (query.recent >= 0)[:, :, None]
    for decay in (0, 0.5, 1):
        yield scan(query.decayed(decay) @ past, vectors, PLACES, exclude=np.divmod(query.excluded, len(items)))[1]


def show(runs):
    columns = list(dict.fromkeys(column for figures in runs[0].values() for column in figures))
    print(f"| method | {' | '.join(columns)} |\n" + "|---" * (len(columns) + 1) + "|")
    for method in runs[0]:
        cells = [cell([run[method][each] for run in runs if each in run.get(method, {})]) for each in columns]
        print(f"| {method} | {' | '.join(cells)} |", flush=True)


def cell(values):
    """The mean, and with several runs their standard deviation."""
    if not values or max(values) > 1:
        return f"{statistics.mean(values):.0f}" if values else ""
    return f"{statistics.mean(values):.4f}" + (f" ± {statistics.stdev(values):.4f}" if len(values) > 1 else "")


SEQUENCES = ("Beauty", "Sports", "Scientific", "MovieLens")
PARTS = {"Retail": on_orders, **{name: partial(on_sequences, name) for name in SEQUENCES}}
PARTS |= {f"{name}-hidden": partial(on_hidden_items, name) for name in SEQUENCES}
PARTS |= {f"{name}-SASRec": partial(with_sasrec, name) for name in ("Beauty", "Scientific")}
PARTS |= {"Beauty-shuffled": with_shuffled_ids}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", type=Path)
    parser.add_argument("parts", nargs="*", metavar="PART", default=list(PARTS), help=", ".join(PARTS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"no part is named {unknown.pop()}")
    for name in arguments.parts:
        runs = []
        for seed in arguments.seeds:
            work = arguments.work / name / str(seed)
            work.mkdir(parents=True, exist_ok=True)
            runs.append(kept(work / "figures.json", partial(PARTS[name], work, seed)))
        print(f"\n### {name}, seeds {arguments.seeds}\n")
        show(runs)


if __name__ == "__main__":
    main()
