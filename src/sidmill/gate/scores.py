"""Recommenders judged on a night's new rows, which none of them has learnt, and the choice of the next one."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from sidmill.catalog.log import Log
from sidmill.catalog.split import FOR_GOOD, Split, learnable, roles
from sidmill.gate.checks import TOO_FEW, Check
from sidmill.gate.record import Night, Record
from sidmill.recommender import training
from sidmill.recommender.cases import Cases, cases_after
from sidmill.recommender.evaluation import HEADLINE, baseline_gains, baselines_filter, held_out_cases, model_gains
from sidmill.recommender.histories import Histories
from sidmill.recommender.metrics import PLACES, gains, margin
from sidmill.recommender.model import Model
from sidmill.recommender.trainer import Trainer
from sidmill.release.release import Release

BASELINES = {"popularity": "popularity", "buy_again": "buy-again", "item_knn": "item-kNN"}  # the quick ones
FEWEST_USERS, FEWEST_NIGHTS, USUAL_NIGHTS, PERMUTATIONS = 20, 3, 28, 20
SURE = 3 / 1.96  # times a 95% margin. A check that runs every night must seldom fail by chance.
LEAST_LEAD = 1.25  # over chance, as a factor
STALE = 0.05  # the share of the log that a model may learn by updates before a fresh one is tried
CHAMPION, CANDIDATE = "champion against chance", "candidate against champion"


@dataclass(frozen=True)
class Tonight:
    log: Log
    before: Record | None  # of the champion's log
    champion: Model
    appended: Release  # the champion's IDs on tonight's catalog. Newly trained ones would have seen the new rows.

    @cached_property
    def served(self) -> Model:
        return self.champion.on(self.appended)

    @property
    def cut(self) -> int | None:
        """The time after which the champion has learnt nothing."""
        times = self.champion.provenance.newest, self.before.newest if self.before else None
        return max((time for time in times if time is not None and self.log.time is not None), default=None)

    def not_run(self, name: str) -> Check:
        why = "the log has no times" if self.log.time is None else "the champion does not record its newest row"
        return Check(name, "not run", why)

    def nights_since(self, mark: str) -> list[Night]:
        nights = self.before.nights if self.before else []
        return nights[max((number + 1 for number, night in enumerate(nights) if mark in night), default=0) :]

    @property
    def usual(self) -> list[Night]:
        """The latest nights with enough cases, since a person last accepted a change. Empty while they are too few."""
        nights = [night for night in self.nights_since("accepted") if night.get("cases", 0) >= FEWEST_USERS]
        return nights[-USUAL_NIGHTS:] if len(nights) >= FEWEST_NIGHTS else []


class Judged(NamedTuple):
    checks: list[Check]
    figures: Night


class Choice(NamedTuple):
    model: Model | None  # None if it is refused
    check: Check
    figures: Night
    note: str = ""  # a sentence with a space before it, if a fresh model was tried


def judge_champion(tonight: Tonight) -> Judged:
    """Its scores on each user's first new order, beside those of the baselines and of the same orders permuted."""
    champion, log = tonight.served, tonight.log
    if (cut := tonight.cut) is None:
        return Judged([tonight.not_run(CHAMPION)], {})
    if not len(cases := cases_after(log, cut)):
        return Judged([Check(CHAMPION, TOO_FEW)], {})
    ranked, learnt = champion.rank(cases.histories, PLACES).items, log.before(cut + 1)
    permuted = [gains(ranked, _permuted(cases.orders, seed)) for seed in range(PERMUTATIONS)]
    by_case = {
        "champion": gains(ranked, cases.orders),
        "permuted": {metric: np.mean([each[metric] for each in permuted], 0) for metric in HEADLINE},
    }
    filter_seen = baselines_filter(champion, learnt)
    by_case |= {name: baseline_gains(name, learnt, len(champion.items), cases, filter_seen) for name in BASELINES}
    night = {f"{name}/{metric}": each[metric].mean() for name, each in by_case.items() for metric in HEADLINE}
    own, best = by_case["champion"]["ndcg_10"], by_case[_best_baseline(night)]["ndcg_10"]
    night |= {"margin": margin(own, cases.users), "lead": (own - best).mean()}
    night |= {"lead_margin": margin(own - best, cases.users)}
    night = {"cases": len(cases), **{name: round(float(value), 5) for name, value in night.items()}}
    noise = float(np.std([each["ndcg_10"].mean() for each in permuted], ddof=1))
    return Judged([against_chance(night, noise, tonight.usual)], night)


def _permuted(orders: Histories, seed: int) -> Histories:
    return Histories.from_lengths(np.random.default_rng(seed).permutation(orders.flat()[2]), orders.lengths)


def _best_baseline(night: Night) -> str:
    return max(BASELINES, key=lambda name: night[f"{name}/ndcg_10"])


def against_chance(night: Night, noise: float, usual: list[Night]) -> Check:
    """It fails if the champion has no lead on chance, whose deviation is `noise`, and is surely far below its usual."""
    score, chance, cases = night["champion/ndcg_10"], night["permuted/ndcg_10"], night["cases"]
    finding = f"the champion's NDCG@10 on the new rows is {score:.4f}, and {chance:.4f} with their items permuted"
    if cases >= FEWEST_USERS and score > max(chance + 4 * noise, LEAST_LEAD * chance):
        return Check.of(CHAMPION, True, finding)
    if cases >= FEWEST_USERS and usual:
        level = float(np.median([each["champion/ndcg_10"] for each in usual]))
        doubt = SURE * np.median([each["margin"] * math.sqrt(each["cases"] / cases) for each in usual])
        if score < min(level - doubt, level / 2):
            return Check.of(CHAMPION, False, f"{finding}, where {level:.4f} is usual", "they were shuffled")
    return Check(CHAMPION, TOO_FEW, finding)


def standing(night: Night) -> str:
    """A sentence on the champion and its best baseline, with a space before it."""
    if "cases" not in night:
        return ""
    best = _best_baseline(night)
    own, other = night["champion/ndcg_10"], night[f"{best}/ndcg_10"]
    return (
        f" On {night['cases']:,} new orders, the last champion's NDCG@10 was {own:.4f}, "
        f"{'below' if own < other else 'and'} {BASELINES[best]}'s {other:.4f}."
    )


def why_afresh(tonight: Tonight, night: Night) -> str | None:
    """A night's few cases cannot show a small gap to a fresh model, so one is also tried after enough updates."""
    if night.get("cases", 0) >= FEWEST_USERS and tonight.usual:
        lead = float(np.median([each["lead"] for each in tonight.usual]))
        if night["lead"] + SURE * night["lead_margin"] < min(lead, 0):
            return "the champion had fallen behind a baseline"
    log, before = tonight.log, tonight.before
    if before is None or before.newest is None or log.time is None:
        updated = len(log) - tonight.champion.provenance.ranker_interactions
    else:
        updated = sum(each["new_rows"] for each in tonight.nights_since("afresh")) + (log.time > before.newest).sum()
    return (
        f"{updated / len(log):.0%} of the log was new since a fresh one was last tried"
        if updated > STALE * len(log)
        else None
    )


def compare(candidate: Model, champion: Model, cases: Cases, max_loss: float) -> Check:
    """A paired test of Recall@10. The candidate fails if it surely loses more than `max_loss`."""
    new, old = (model_gains(model, cases)["recall_10"] for model in (candidate, champion))
    doubt = SURE * margin(new - old, cases.users) if max_loss >= 0 else 0  # a gain that is demanded must show
    finding = (
        f"the recommender's recall_10 is {new.mean():.4f} ± {doubt:.4f} against the champion's {old.mean():.4f} on "
        f"{len(cases):,} cases, where retrain.max_recall_loss is {max_loss:g}"
    )
    passed = (new - old).mean() + doubt >= -max_loss
    if passed and margin(old, cases.users) * SURE >= old.mean():  # even a candidate that hit nothing would pass
        return Check(CANDIDATE, TOO_FEW, finding)
    return Check.of(CANDIDATE, passed, finding)


def _trial_rows(tonight: Tonight, split: Split) -> tuple[Log, Cases] | Check:
    """The log for a candidate to learn, and cases that neither it nor the champion has learnt. Or else why not."""
    log = tonight.log
    if split in FOR_GOOD:
        if tonight.champion.provenance.split != split:
            return Check(CANDIDATE, "not run", "the champion may have learnt the rows that prepare.split holds back")
        past, cases = log, held_out_cases(log, roles(log, split), split)[0]
    elif tonight.cut is None:
        return tonight.not_run(CANDIDATE)
    else:
        past, cases = log.before(tonight.cut + 1), cases_after(log, tonight.cut)
    enough = len(np.unique(cases.users)) >= FEWEST_USERS and training.has_sequences(past)
    return (past, cases) if enough else Check(CANDIDATE, TOO_FEW)


def _attempt(tonight: Tonight, release: Release, trainer: Trainer, afresh: bool) -> tuple[Model | None, Check]:
    """A candidate learns up to the champion's newest row, is compared with it on the rest, and then learns those."""
    split, max_loss = trainer.params.prepare.split, trainer.params.retrain.max_recall_loss
    start = None if afresh else tonight.champion
    if isinstance(rows := _trial_rows(tonight, split), Check):
        finding = "the recommender's recall_10 is not known, where retrain.max_recall_loss demands a gain"
        check = rows if max_loss >= 0 else Check.of(CANDIDATE, False, finding)
    else:
        past, cases = rows
        if afresh:
            learnt = past.filter(learnable(past, split))
            start = trial = training.train_to_cut(tonight.appended, learnt, trainer, scratch=False)
        else:
            trial = training.fit(tonight.appended, past, replace(trainer, trackers=()), start)
        check = compare(trial, tonight.served, cases, max_loss)
    if check.verdict == "FAILED":
        return None, check
    model = training.fit(release, tonight.log, trainer, start)
    if afresh:  # its trial is stored nowhere
        model = replace(model, provenance=model.provenance.model_copy(update={"previous": None}))
    return model, check


def next_model(tonight: Tonight, release: Release, trainer: Trainer, night: Night, force: bool = False) -> Choice:
    """The recommender for `release`: the champion updated, or a fresh one. If one way fails, the other is tried.

    `night` has the champion's figures. With `force`, only a fresh one will do.
    """
    why = "it was asked for" if force else why_afresh(tonight, night)
    for afresh in [True] if force else [True, False] if why else [False, True]:
        model, check = _attempt(tonight, release, trainer, afresh)
        if model is None:
            continue
        if afresh:
            note = f" The recommender was trained afresh, as {why or 'its update was worse than the champion'}."
            return Choice(model, check, {"afresh": 1}, note)
        if why:
            return Choice(model, check, {"afresh": 0}, " A fresh recommender was worse, so the champion's was updated.")
        return Choice(model, check, {} if model.provenance.previous else {"afresh": 1})
    return Choice(None, check, {})
