"""On Retail: whether the printed figure holds in the next month, what the slots score, and the batch command's memory.

    SIDMILL_DATA=FOLDER python -m benchmarks.recommender WORK Retail --seeds 0
    SIDMILL_DATA=FOLDER python -m benchmarks.slots WORK [--users N...]

The first command trains the model. The batch's users are made up, with five items each.
"""

import argparse
import sys
from pathlib import Path

import numpy as np
import polars as pl

import sidmill
from benchmarks.catalogs import public
from benchmarks.measuring import command
from sidmill.catalog.interactions import read_interactions
from sidmill.params.data import DataParams
from sidmill.recommender.cases import cases_after
from sidmill.recommender.histories import Histories
from sidmill.recommender.metrics import gains
from sidmill.recommender.slots import Slot, Slots

MONTH = 30 * 86_400


def next_month(recommender, log):
    print("| Recall@10 / NDCG@10 | cases | model | buy-again |\n|---|---|---|---|")
    for name, metrics in {"printed by fit": recommender.metrics, "the next month": recommender.evaluate(log)}.items():
        rows = metrics["model"], metrics["baselines"]["buy_again"]
        cells = " | ".join(f"{each['recall_10']:.3f} / {each['ndcg_10']:.3f}" for each in rows)
        print(f"| {name} | {metrics['protocol']['cases']:,} | {cells} |")


def slots(model, log):
    cases = cases_after(read_interactions(DataParams(), model.items.table["key"], log), model.provenance.newest)
    fill = Slots(model).fill

    def row(label, slot, histories, wanted):
        items = fill(slot, histories, Histories(histories.items, histories.starts, histories.starts), None).items
        found, codes = gains(items, wanted), np.mean([len(set(model.items.ids[each, 0])) for each in items])
        print(f"| {label} | {found['recall_10'].mean():.3f} | {found['ndcg_10'].mean():.3f} | {codes:.1f} |")

    print("\n| | Recall@10 | NDCG@10 | first codes in a list |\n|---|---|---|---|")
    for cap in (None, 3, 2, 1):
        row(f"next order, per_prefix={cap}", Slot.parse("next", 10, per_prefix=cap), cases.histories, cases.orders)
    orders = cases.orders[cases.orders.lengths >= 4]
    basket = Histories(orders.items, orders.starts, orders.starts + 3, orders.orders)
    for name, cap in [("basket", None), ("basket", 2), ("new", None), ("similar", None)]:
        rest = Histories(orders.items, basket.stops, orders.stops)
        row(f"rest of an order, {name}, per_prefix={cap}", Slot.parse(name, 10, per_prefix=cap), basket, rest)


def batch(work, items, users, slot):
    rng, rows = np.random.default_rng(0), 5 * users
    log = pl.DataFrame({"user": np.arange(rows) // 5, "item": rng.integers(items, size=rows)})
    log.with_columns(timestamp=rng.integers(1_300_000_000, 1_320_000_000, rows)).write_parquet(work / "users.parquet")
    words = ["recommend", "model", "--interactions", "users.parquet", "--out", "lists.parquet", "--slot", slot]
    _, peak = command([sys.executable, "-m", "sidmill", *words], work)
    print(f"| {users:,} | {slot} | {peak / 2**20:,.0f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("--users", type=int, nargs="*", default=[10_000, 1_000_000])
    parser.add_argument("--slot", default="next", help="of the batch")
    arguments = parser.parse_args()
    work = arguments.work / "Retail" / "0"
    recommender = sidmill.Recommender.load(work / "model")
    end = recommender._model.provenance.newest + MONTH
    log = pl.read_parquet(public("retail/log.parquet")).filter(pl.col("timestamp").dt.epoch("s") <= end)
    next_month(recommender, log)
    slots(recommender._model, log)
    print("\n| users | slot | peak MiB |\n|---|---|---|")
    for users in arguments.users:
        batch(work, len(recommender._model.items), users, arguments.slot)


if __name__ == "__main__":
    main()
