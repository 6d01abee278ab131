"""A log replayed a night at a time through the gate: how many good nights it refuses, and how many broken ones.

    SIDMILL_DATA=FOLDER python -m benchmarks.nights WORK [PART]... [--every 5] [--learn-every 1] [--epochs 1] [--seed 0]

Each night's whole log goes through the reader, and then through the functions that `make retrain` calls. A refused
night is not learnt, so its rows pile up. Every few nights, the new rows are also broken in each way. The recommender is
scored, compared and updated on IDs that stay as they were. WORK keeps its runs. `--epochs 0` leaves it out.

The parts are Retail, MovieLens, MovieLens-monthly and updates. The last holds the flow's model to a fresh one.
"""

import argparse
import logging
import re
from collections import Counter, defaultdict
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

import sidmill
from benchmarks.catalogs import public
from sidmill import params as schema
from sidmill.catalog import demo
from sidmill.catalog.interactions import read_interactions
from sidmill.catalog.orders import DAY
from sidmill.commands.fit import fit_catalog
from sidmill.errors import InputError
from sidmill.gate.checks import TOO_FEW, failures
from sidmill.gate.log import check_log
from sidmill.gate.old_rows import date_text
from sidmill.gate.record import make_record
from sidmill.gate.scores import Tonight, judge_champion, next_model
from sidmill.params.data import DataParams
from sidmill.recommender import training
from sidmill.recommender.cases import next_orders
from sidmill.recommender.evaluation import model_gains
from sidmill.recommender.trainer import Trainer

NIGHTS = 60
YEARS = 2013, 2014
USER, ITEM, TIME = map(pl.col, ("user", "item", "time"))


def crawler(hits):
    """One account that opens an item every two seconds."""

    def breaking(new, keys):
        items, times = keys.sample(hits, with_replacement=True, seed=0), new["time"].max() - 2 * np.arange(hits)
        return pl.concat([new, pl.DataFrame({"user": "bot", "item": items, "time": times})])

    return breaking


# How each kind breaks the new rows, the check that is meant for it, and words of the cause that its refusal must give.
BROKEN = {
    "shuffled": (lambda new, keys: new.with_columns(ITEM.shuffle(0)), "repeats", "shuffled"),
    "doubled": (lambda new, keys: pl.concat([new, new]), "copies", "twice"),
    "one user": (lambda new, keys: new.with_columns(USER.first()), "one user", "same user|all users"),
    "one item": (lambda new, keys: new.with_columns(ITEM.first()), "one item", "same item"),
    "item keys respelt": (lambda new, keys: new.with_columns(item="SKU-" + ITEM), "unknown items", "respelt"),
    "user keys respelt": (lambda new, keys: new.with_columns(user="C-" + USER), "new users", "respelt"),
    "times in another unit": (lambda new, keys: new.with_columns(TIME * 1000), "times", "time"),
    "half of the rows missing": (lambda new, keys: new.sample(fraction=0.5, seed=0), "rows a user", "missing"),
    "half of the users missing": (lambda new, keys: new.filter(USER.rank("dense") % 2 == 0), "users", "missing"),
    "a crawler of 500 rows": (crawler(500), "busiest account", "crawler"),
    "a crawler of 5,000 rows": (crawler(5000), "busiest account", "crawler"),
}
WHOLE = ("shuffled", "doubled", "one user", "user keys respelt", "half of the rows missing")  # also done to all rows


def read(rows, keys):
    return read_interactions(DataParams(), keys, rows)


class Replay:
    """A champion, and the gate that it has passed."""

    def __init__(self, rows, release, trainer):
        self.release, self.trainer, self.keys = release, trainer, release.table("ids")["key"]
        log = read(rows, self.keys)
        self.record = make_record(log, self.keys)
        self.model = training.fit(release, log, trainer) if trainer else None

    def judge(self, log):
        """The checks of the data, and the champion's figures."""
        checks = check_log(self.record, self.keys, log, self.keys, schema.Params().retrain)
        if not self.model or failures(checks):
            return checks, {}
        scored, night = judge_champion(Tonight(log, self.record, self.model, self.release))
        return checks + scored, night

    def night(self, rows, learn=True):
        """All the checks of a night, which is promoted unless one fails. Without `learn`, the model stays."""
        checks, night = self.judge(log := read(rows, self.keys))
        model = self.model
        if model and learn and not failures(checks):
            tonight = Tonight(log, self.record, self.model, self.release)
            model, check, figures, _ = next_model(tonight, self.release, self.trainer, night)
            checks, night = [*checks, check], night | figures
        if not failures(checks):
            self.record, self.model = make_record(log, self.keys, self.record, night), model
        return checks

    def fate(self, rows, name, cause):
        try:
            checks = self.judge(log := read(rows, self.keys))[0]
            refusal = failures(checks)
        except InputError as error:
            refusal = str(error)
        if refusal:
            return "refused" if re.search(cause, refusal.partition("(also failed")[0]) else "refused for another cause"
        if cause in log.left_out.filter(self.record.newest < TIME)["why"]:
            return "left out"
        return TOO_FEW if any((check.name, check.verdict) == (name, TOO_FEW) for check in checks) else "let through"


def nights(rows, release, trainer, days, every, learn_every):
    """The last `NIGHTS` periods of so many `days` that have any rows."""
    period = TIME // (days * DAY)
    periods = rows.select(period.unique().sort().tail(NIGHTS + 1)).to_series()
    replay = Replay(rows.filter(period <= periods[0]), release, trainer)
    refused, verdicts, fates = 0, defaultdict(Counter), defaultdict(Counter)
    for number, last in enumerate(periods[1:], 1):
        tonight, old, new = rows.filter(period <= last), rows.filter(period < last), rows.filter(period == last)
        for name, (breaking, meant, cause) in BROKEN.items() if every and number % every == 0 else ():
            fates[name][replay.fate(pl.concat([old, breaking(new, replay.keys)]), meant, cause)] += 1
            if name in WHOLE and number % (4 * every) == 0:
                fates[f"the whole log: {name}"][
                    replay.fate(breaking(tonight, replay.keys), "old rows", "champion")
                ] += 1
        for check in (checks := replay.night(tonight, learn=number % learn_every == 0)):
            verdicts[check.name][check.verdict] += 1
        if failures(checks):
            refused += 1
            print(f"{date_text(new['time'].max())} was refused: {failures(checks)}.", flush=True)
    print(f"\nOf {len(periods) - 1} good nights, {refused} were refused.\n")
    show("check of good nights", verdicts, ("passed", "FAILED", TOO_FEW, "not run"))
    show("broken night", fates, ("refused", "refused for another cause", "left out", TOO_FEW, "let through"))
    if trainer:
        series = pl.DataFrame(replay.record.nights, infer_schema_length=None)
        for name, mean in series.select("^.*/ndcg_10$").mean().row(0, named=True).items():
            print(f"{name}: {mean:.4f}")
        print(f"A fresh model was kept on {sum(night.get('afresh', 0) for night in replay.record.nights)} nights.")


def updates(rows, release, trainer):
    """The flow runs each quarter. After each year, its model and a fresh one predict every order of the next."""
    year, quarter = pl.from_epoch(TIME).dt.year(), pl.from_epoch(TIME).dt.quarter()
    replay = Replay(rows.filter(year < YEARS[0]), release, trainer)
    recalls = defaultdict(list)
    for last in YEARS:
        for part in range(1, 5):
            if refusal := failures(replay.night(rows.filter(year * 4 + quarter <= last * 4 + part))):
                print(f"Quarter {part} of {last} was refused: {refusal}.")
        learnt, later = (read(rows.filter(year <= each), replay.keys) for each in (last, last + 1))
        cases = next_orders(later, later.time > learnt.time.max(), every=True)
        for name, model in {"flow": replay.model, "fresh": training.fit(release, learnt, trainer)}.items():
            recalls[name].append(model_gains(model, cases)["recall_10"])
        print(
            f"{last + 1}, {len(cases):,} cases:", *(f"{name} {each[-1].mean():.4f}" for name, each in recalls.items())
        )
    flow, fresh = (np.concatenate(each).mean() for each in recalls.values())
    print(f"The flow's Recall@10 is {flow:.4f}, which is {flow / fresh:.1%} of a fresh model's {fresh:.4f}.")
    afresh = [date_text(each["time"]) for each in replay.record.nights if each.get("afresh")]
    print(f"It kept a fresh model on {', '.join(afresh) or 'no night'}.")


def show(title, counters, columns):
    print(f"| {title} | {' | '.join(columns)} |\n{'|---' * (len(columns) + 1)}|")
    for name, counter in counters.items():
        print(f"| {name} | {' | '.join(str(counter[key]) for key in columns)} |")
    print()


def retail():
    rows = pl.read_parquet(public("retail/log.parquet"))
    rows = rows.select(user="user_id", item="item_id", time=pl.col("timestamp").dt.epoch("s"))
    return rows, public("retail/Retail.emb-minilm-td.npy")


def movielens():
    return demo.ratings(None).select("user", item="key", time="time"), None


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", type=Path)
    parser.add_argument("parts", nargs="*", metavar="PART")
    parser.add_argument("--every", type=int, default=5, help="nights between broken ones, or 0 for none")
    parser.add_argument("--learn-every", type=int, default=1, help="nights between the recommender's trainings")
    parser.add_argument("--epochs", type=int, help="of the retriever")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    nightly = partial(nights, every=arguments.every, learn_every=arguments.learn_every)
    parts = {
        "Retail": (retail, partial(nightly, days=1)),
        "MovieLens": (movielens, partial(nightly, days=1)),
        "MovieLens-monthly": (movielens, partial(nightly, days=28)),
        "updates": (movielens, updates),
    }
    logging.getLogger("sidmill").setLevel(logging.ERROR)
    params = schema.parse(
        {"seed": arguments.seed, "recommender": {"epochs": arguments.epochs} if arguments.epochs else {}}
    )
    trainer = None if arguments.epochs == 0 else Trainer(params, arguments.work / "runs")
    for name in arguments.parts or parts:
        source, replay = parts[name]
        (rows, catalog), place = source(), arguments.work / source.__name__
        release = sidmill.load(place) if place.exists() else fit_catalog(schema.gather({}), place, catalog, None, None)
        print(f"\n### {name}\n")
        replay(rows.with_columns(pl.col("user", "item").cast(str)), release, trainer)


if __name__ == "__main__":
    main()
