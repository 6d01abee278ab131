"""The history's own items: how often and how lately this user had each, and how all users come back to it."""

from collections.abc import Mapping
from functools import partial

import numpy as np

from sidmill.catalog.log import Log
from sidmill.recommender.items import Items
from sidmill.recommender.query import Query, places_in
from sidmill.recommender.sources.contract import Features, Proposal, Source
from sidmill.recommender.trainer import Arrays, Trainer

SHRINK = 10.0  # each item's rates start from this many lines at the whole log's
ORDER_DECAYS, LINE_DECAYS = {"last_orders": 0.5, "recent_orders": 0.9}, {"last_lines": 0.95, "recent_lines": 0.995}
HALF_LIFE = 4  # in usual times between orders
OF_ITEM = ("item_again", "item_next", "item_gap")
OF_PAIR = (
    *("count", "lines_per_order", "share", "share_since", "part", "recent_part", "weight", "usual_again"),
    *("orders_since", "lines_since", "age", "gap", "due", "recent_time"),
)
OF_HISTORY = ("orders", "order_size", "last_order_size", "repeat_share", "timed", "idle", "pace")


class Repeats(Source):
    """It alone proposes seen items, and does so even where they are filtered, so that a filter changes no score.

    "rates" is (items, OF_ITEM), each as a logarithm relative to the whole log: how often the user of a line has the
    item again, how often in the very next order, and after how long. "scales" holds the log's newest time, its usual
    time between two orders of a user, its usual time between repeats, its mean weight, and how often its users come
    back to an item.
    """

    name = "repeats"
    features = (*OF_ITEM, *OF_PAIR, *ORDER_DECAYS, *LINE_DECAYS, *OF_HISTORY)
    prior = {"usual_again": 1.0}  # noqa: RUF012

    @classmethod
    def learn(cls, items: Items, interactions: Log, trainer: Trainer, previous: Arrays | None) -> Arrays:
        user, item, order = interactions.user, interactions.item, interactions.order_starts.cumsum()
        times = np.zeros(len(user)) if interactions.time is None else interactions.time.astype(float)
        pauses = np.diff(times)[np.diff(user) == 0]
        pause = np.median(pauses[pauses > 0]) if pauses.any() else 1.0

        rows = np.argsort(user.astype(np.int64) * len(items) + item, kind="stable")
        rows = rows[(~items.new[item] & trainer.supported(interactions))[rows]]
        earlier, later = rows[:-1], rows[1:]
        again = (user[earlier] == user[later]) & (item[earlier] == item[later]) & (order[earlier] < order[later])
        earlier, later = earlier[again], later[again]
        gaps = np.log1p((times[later] - times[earlier]) / pause)
        gap = gaps.mean() if len(gaps) else 0.0

        def per_item(chosen: np.ndarray, values: np.ndarray | None = None) -> np.ndarray:
            return np.bincount(item[chosen], values, len(items))

        chances = per_item(rows[order[rows] < order[np.searchsorted(user, user[rows], "right") - 1]])

        def rate(chosen: np.ndarray) -> np.ndarray:
            usual = (len(chosen) + 1) / (chances.sum() + 1)
            return np.log((per_item(chosen) / usual + SHRINK) / (chances + SHRINK))

        next_order = earlier[order[later] - order[earlier] == 1]
        rates = rate(earlier), rate(next_order), per_item(earlier, gaps - gap) / (per_item(earlier) + SHRINK)
        weight = 1.0 if interactions.weight is None else interactions.weight.mean()
        scales = times.max(), pause, gap, weight, np.log(len(earlier) / (chances.sum() + 1) + 1e-3)
        return {"rates": np.stack(rates, 1, dtype=np.float32), "scales": np.array(scales)}

    def moved_arrays(self, items: Items, rows: np.ndarray) -> Arrays:
        return {**self.arrays, "rates": np.where(rows[:, None] >= 0, self.arrays["rates"][rows], 0)}

    def propose(self, query: Query, earlier: Mapping[str, Proposal]) -> Proposal:
        return Proposal(*query.most_had, partial(self._features, query))

    def _features(self, query: Query, items: np.ndarray) -> Features:
        """What needs times is 0 without them, and so is what describes a pair, for an unseen item."""
        ages, places = self._ages(query), places_in(query.seen, query.pairs(items))
        of_pairs, of_histories = self._of_pairs(query, ages), _of_histories(query, ages)
        found = dict(zip(of_pairs, _stacked(of_pairs)[:, places] * (places >= 0), strict=True))
        found |= dict(zip(of_histories, _stacked(of_histories)[:, :, None], strict=True))
        return found | dict(zip(OF_ITEM, np.moveaxis(self.arrays["rates"].take(items, 0), 2, 0), strict=True))

    def _of_pairs(self, query: Query, ages: np.ndarray) -> Features:
        """For each of `query.seen`."""
        lines, (history, item) = query.lines, np.divmod(query.seen, len(self.items))
        _, _, usual_gap, usual_weight, usual_again = self.arrays["scales"]
        by_pair, ends = np.argsort(lines.pair, kind="stable"), np.bincount(lines.pair).cumsum()
        first, last = by_pair[np.append(0, ends[:-1])], by_pair[ends - 1]  # each pair's lines
        once = np.zeros(len(ages))  # 1 for one line of each item in each order
        once[by_pair] = (np.diff(lines.pair[by_pair], prepend=-1) != 0) | (
            np.diff(lines.order[by_pair], prepend=0) != 0
        )
        count, orders = query.summed(once), lines.orders_back[query.first_lines][history] + 1
        part = once / np.bincount(lines.order, once)[lines.order]  # of its order
        weights = query.histories.weights
        weights = np.ones(len(ages)) if weights is None else np.nan_to_num(weights[lines.row] / usual_weight, nan=1)
        decayed = {name: once * decay**lines.orders_back for name, decay in ORDER_DECAYS.items()}
        decayed |= {name: decay**lines.lines_back for name, decay in LINE_DECAYS.items()}
        decayed |= {"recent_time": once * 0.5 ** (ages / HALF_LIFE)}
        decayed |= {"part": 300 * part, "recent_part": 1000 * part * 0.8**lines.orders_back}
        return {name: np.log1p(query.summed(values)) for name, values in decayed.items()} | {
            "count": np.log1p(count),
            "lines_per_order": np.log(query.summed() / count),
            "share": count / (orders + 1),
            "share_since": count / (lines.orders_back[first] + 2),
            "orders_since": np.log1p(lines.orders_back[last]),
            "lines_since": np.log1p(lines.lines_back[last]),
            "age": np.log1p(ages[last]),
            "gap": np.log1p((ages[first] - ages[last]) / (count - 1).clip(1)),
            "due": np.log1p(ages[last]) - usual_gap - self.arrays["rates"][item, OF_ITEM.index("item_gap")],
            "weight": np.log(query.summed(weights) / query.summed()).clip(-5, 5),
            "usual_again": np.full(len(count), usual_again),
        }

    def _ages(self, query: Query) -> np.ndarray:
        """How long ago each line was, in usual times between orders, or NaN if the history or the log has no times.

        It is asked at the end of the log, or of the history if that is later.
        """
        newest, pause, *_ = self.arrays["scales"]
        if query.histories.times is None or not newest:
            return np.full(len(query.lines.row), np.nan)
        times = query.histories.times[query.lines.row].astype(float)
        now = np.maximum(times[query.last_lines], newest)
        return (now[query.lines.history] - times).clip(0) / pause


def _stacked(features: Features) -> np.ndarray:
    """A row for each, with 0 for NaN."""
    return np.nan_to_num(np.array(list(features.values()), np.float32), copy=False)


def _of_histories(query: Query, ages: np.ndarray) -> Features:
    lines, lengths, first, last = query.lines, query.histories.lengths, query.first_lines, query.last_lines
    orders = lines.orders_back[first] + 1
    return {
        "orders": np.log(orders),
        "order_size": np.log(lengths / orders),
        "last_order_size": np.log(np.bincount(lines.order)[lines.order[last]]),
        "repeat_share": 1 - np.bincount(query.seen // query.catalog_size) / lengths,
        "timed": np.isfinite(ages[last]),
        "idle": np.log1p(ages[last]),
        "pace": np.log1p((ages[first] - ages[last]) / (orders - 1).clip(1)),
    }
