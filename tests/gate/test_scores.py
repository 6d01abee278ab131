"""The champion on a night's new rows, and the choice of the next recommender."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest

import sidmill
from sidmill import params as schema
from sidmill.gate.record import make_record, nights_of, record_of, with_record
from sidmill.gate.scores import Tonight, against_chance, judge_champion, next_model, why_afresh
from sidmill.recommender import training
from sidmill.recommender.trainer import Trainer
from tests.shops import KEYS, ON, broken_on, orders, read, shuffled

ROWS = orders(32)


@pytest.fixture(scope="module")
def trainer(tmp_path_factory):
    values = {"recommender": {"epochs": 1, "filter_seen": False}, "tracking": {"tensorboard": False}}
    return Trainer(schema.parse(values), tmp_path_factory.mktemp("work"))


@pytest.fixture(scope="module")
def tonight(trainer):
    """The champion has days 0 to 29, and the log one more."""
    vectors = np.eye(12, dtype="f4")[np.arange(400) % 12] + np.random.default_rng(0).normal(0, 0.1, (400, 12))
    model = {"kind": "rqkmeans", "codebook_sizes": [12, 8, 8]}
    release = sidmill.fit(pl.DataFrame({"key": KEYS, "embedding": vectors}), model=model, train={"epochs": 1})
    learnt = read(ROWS.filter(ON < 30))
    champion = training.train_to_cut(release, learnt, trainer, scratch=False)
    return Tonight(read(ROWS.filter(ON <= 30)), make_record(learnt, KEYS), champion, release)


def after(tonight, nights):
    return replace(tonight, before=replace(tonight.before, nights=nights))


def test_the_champion_is_scored_on_the_new_rows_and_fails_if_they_are_shuffled(tonight):
    (check,), night = judge_champion(tonight)
    assert (check.verdict, night["cases"]) == ("passed", ROWS.filter(ON == 30)["user"].n_unique())
    assert min(night["champion/ndcg_10"], night["buy_again/ndcg_10"]) > 3 * night["permuted/ndcg_10"]

    broken = replace(tonight, log=read(broken_on(ROWS.filter(ON <= 30), 30, shuffled)))
    assert judge_champion(broken).checks[0].verdict == "too few rows to tell"  # with no earlier nights
    assert "as if they were shuffled" in judge_champion(after(broken, [night] * 3)).checks[0].finding
    assert judge_champion(after(broken, [night] * 3 + [night | {"accepted": 1}])).checks[0].verdict != "FAILED"


def test_a_champion_that_records_no_newest_row_is_not_scored(tonight):
    old = replace(tonight.champion, provenance=tonight.champion.provenance.model_copy(update={"newest": None}))
    assert judge_champion(replace(tonight, champion=old, before=None)).checks[0].verdict == "not run"


@pytest.mark.parametrize(
    ("cases", "verdict"), [(5, "too few rows to tell"), (25, "too few rows to tell"), (900, "FAILED")]
)
def test_no_lead_on_chance_fails_only_with_cases_enough_to_show_the_usual_one(cases, verdict):
    usual = [{"champion/ndcg_10": 0.05, "margin": 0.01, "cases": 900}] * 3
    night = {"champion/ndcg_10": 0.005, "permuted/ndcg_10": 0.005, "cases": cases}
    assert against_chance(night, 0.002, usual).verdict == verdict


def test_a_fresh_model_is_due_after_many_new_rows_or_a_fall_behind_a_baseline(tonight):
    night = {"new_rows": 0, "cases": 50, "lead": 0.01, "lead_margin": 0.02}
    assert why_afresh(after(tonight, [night] * 3), night) is None
    assert "behind a baseline" in why_afresh(after(tonight, [night] * 3), night | {"lead": -0.05})
    assert why_afresh(after(tonight, [night | {"lead": -0.05}] * 3), night | {"lead": -0.05}) is None
    assert "of the log was new" in why_afresh(after(tonight, [{"new_rows": 500}]), {})
    assert why_afresh(after(tonight, [{"new_rows": 500, "afresh": 0}]), {}) is None


@pytest.mark.parametrize("stale", [False, True])
def test_the_next_model_is_compared_on_the_new_rows_and_then_learns_them(tonight, trainer, stale):
    choice = next_model(after(tonight, [{"new_rows": 500 * stale}]), tonight.appended, trainer, {})
    assert (choice.check.verdict, choice.figures) == ("passed", {"afresh": 1} if stale else {})
    assert choice.model.provenance.previous == (None if stale else tonight.champion.name)
    assert choice.model.provenance.newest == tonight.log.time.max()


def test_a_worse_candidate_is_refused(tonight, trainer):
    blind = trainer.params.recommender.model_copy(update={"filter_seen": True})  # in a shop where people come back
    worse = replace(trainer, params=trainer.params.model_copy(update={"recommender": blind}))
    choice = next_model(tonight, tonight.appended, worse, {}, force=True)
    assert (choice.model, choice.check.verdict) == (None, "FAILED")


def test_a_release_keeps_its_name_and_its_nights(tonight, tmp_path):
    record = make_record(tonight.log, KEYS, tonight.before, {"afresh": 1})
    with_record(tonight.appended, record).save(tmp_path / "release")
    release, new = sidmill.load(tmp_path / "release"), ROWS.filter(ON == 30)
    assert (release.name, nights_of(tonight.appended)) == (tonight.appended.name, [])
    assert record_of(release).digest.equals(record.digest)
    users = new["user"].n_unique()
    counts = {"time": new["time"].max(), "new_rows": len(new), "users": users, "orders": users}
    assert nights_of(release) == [counts | {"afresh": 1}]
