"""The one evaluation: models and baselines on the same next orders."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from sidmill.catalog.log import Log
from sidmill.catalog.split import FOR_GOOD, TEST, Split, newest, protocol
from sidmill.ids import groups
from sidmill.recommender.baselines import BASELINES, affordable, most_popular
from sidmill.recommender.cases import MOST_CASES, Cases, cases_after, next_orders
from sidmill.recommender.histories import Histories
from sidmill.recommender.metrics import PLACES, gains, margin
from sidmill.recommender.model import Model

FORMAT_VERSION = 1
USUAL_CASES = 10_000  # enough for a figure that no paper is compared with
HEADLINE = ("ndcg_10", "recall_10")
FEWEST_REPEATS = 0.05  # in a log with a smaller share of repeats, a baseline is stronger for offering none
POPULAR = 0.01  # the share of the catalog that counts as popular, if that is more than one list


def model_gains(model: Model, cases: Cases) -> dict[str, np.ndarray]:
    """Each metric for each case."""
    return gains(model.rank(cases.histories, PLACES).items, cases.orders, _shared_ids(model))


def baseline_gains(name: str, training: Log, items: int, cases: Cases, filter_seen: bool) -> dict[str, np.ndarray]:
    """Each metric for each case. "popularity" and "buy_again" are the quick ones."""
    return gains(BASELINES[name](training, items, cases.histories, filter_seen), cases.orders)


def baselines_filter(model: Model, training: Log) -> bool:
    """Whether the baselines leave out seen items. A ranker can learn that users never come back, and they cannot."""
    if model.params.filter_seen or model.ranker is None:
        return model.params.filter_seen
    return training.events.select("user", "item").n_unique() > (1 - FEWEST_REPEATS) * len(training)


def held_out_cases(interactions: Log, role: np.ndarray, split: Split) -> tuple[Cases, dict[str, Any]]:
    """The test cases of the rows' roles, and how they were cut. The research split by time tests every late order."""
    how = protocol(interactions, split)
    cases = next_orders(
        interactions, role == TEST, every=split == "time", most=MOST_CASES if split in FOR_GOOD else USUAL_CASES
    )
    return cases, {"split": how, "cut": newest(interactions.filter(role < TEST)) if how == "time" else None}


def model_metrics(model: Model, training: Log, cases: Cases, how: Mapping[str, Any], seed: int = 0) -> dict[str, Any]:
    """The evaluation of one model, as its metrics.json holds it."""
    found = evaluate({"model": model}, training, cases, {"format_version": FORMAT_VERSION, **how}, seed=seed)
    return {"protocol": found.pop("protocol"), "model": found.pop("model", {}), "baselines": found}


def metrics_after(model: Model, interactions: Log, time: int, seed: int = 0) -> dict[str, Any]:
    """On each user's next order after `time`, beside baselines that learn what came before."""
    how = {"split": "time", "cut": time}
    return model_metrics(model, interactions.before(time + 1), cases_after(interactions, time), how, seed)


def evaluate(
    models: Mapping[str, Model],
    training: Log,
    cases: Cases,
    how: Mapping[str, Any],
    baselines: Iterable[str] | None = None,
    seed: int = 0,
) -> dict[str, Any]:
    """The figures of each model and baseline, by name, and under "protocol" what was measured, beginning with `how`.

    The models share one catalog and one `filter_seen`. The baselines learn `training`, and `seed` breaks their ties.
    docs/recommending.md lists the figures.
    """
    first = next(iter(models.values()))
    items, filter_seen = len(first.items), baselines_filter(first, training)
    facts = {**how, "dated": training.dated, "items": items}
    facts |= {"filter_seen": first.params.filter_seen, "baselines_filter_seen": filter_seen}
    facts |= {"training_interactions": len(training), "cases": len(cases), "users": len(np.unique(cases.users))}
    if not len(cases):
        return {"protocol": facts}
    lists = {name: (model.rank(cases.histories, PLACES).items, _shared_ids(model)) for name, model in models.items()}
    for name in affordable(items) if baselines is None else baselines:
        lists[name] = BASELINES[name](training, items, cases.histories, filter_seen, seed), None
    counts = np.bincount(training.item, minlength=items)
    kinds, popular = _kinds(cases, counts), most_popular(training, items, seed)[: max(int(POPULAR * items), PLACES)]

    result: dict[str, Any] = {}
    lead: dict[str, np.ndarray] = {}
    for name, (ranked, shared) in lists.items():
        by_case = gains(ranked, cases.orders, shared)
        figures = {metric: values.mean() for metric, values in by_case.items()}
        figures |= {f"{metric}_margin": margin(by_case[metric], cases.users) for metric in HEADLINE}
        if lead:
            figures |= {
                f"{metric}_gap_margin": margin(by_case[metric] - lead[metric], cases.users) for metric in HEADLINE
            }
        lead = lead or by_case
        for kind, (chosen, wanted) in kinds.items():
            if len(chosen):
                figures |= {f"{kind}_{key}": each.mean() for key, each in gains(ranked[chosen], wanted, shared).items()}
        shown = ranked[ranked >= 0]
        figures["coverage"] = len(np.unique(shown)) / items
        figures["popular_share"] = np.isin(shown, popular).sum() / max(len(shown), 1)
        result[name] = {key: round(float(value), 5) for key, value in figures.items()}
    facts |= {f"{kind}_cases": len(chosen) for kind, (chosen, _) in kinds.items()}
    facts |= {"rare_uses": int(np.median(counts)), "short_length": int(np.median(cases.histories.lengths))}
    facts |= {"popular_items": len(popular), "chance_recall_10": round(min(PLACES / items, 1), 5)}
    return result | {"protocol": facts}


def _shared_ids(model: Model) -> np.ndarray | None:
    """With no ranker, a model cannot tell apart the items that share an ID."""
    return None if model.ranker else groups(model.items.ids)


def _kinds(cases: Cases, counts: np.ndarray) -> dict[str, tuple[np.ndarray, Histories]]:
    """For each kind of item or history: the cases that have any, and their orders with only those items."""
    owner, item = np.divmod(pairs := cases.orders.pairs(len(counts)), len(counts))
    repeat, lengths = np.isin(pairs, cases.histories.pairs(len(counts))), cases.histories.lengths
    short = (lengths <= int(np.median(lengths)))[owner]
    masks = {"repeat": repeat, "unseen": ~repeat, "short": short, "long": ~short}
    masks |= {"rare": counts[item] <= int(np.median(counts)), "cold": counts[item] == 0}
    kinds = {}
    for kind, mask in masks.items():
        chosen, sizes = np.unique(owner[mask], return_counts=True)
        kinds[kind] = chosen, Histories.from_lengths(item[mask], sizes)
    return kinds
