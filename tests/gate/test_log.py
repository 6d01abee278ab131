"""The checks of a log against the champion's, which has days 0 to 29."""

import numpy as np
import polars as pl
import pytest

from sidmill.catalog.orders import DAY
from sidmill.gate.checks import accepted, failures, tally
from sidmill.gate.log import check_log
from sidmill.gate.record import make_record
from sidmill.params.schema import RetrainParams
from tests.shops import ITEM, KEYS, ON, START, TIME, USER, broken_on, orders, read, shuffled

ROWS = orders(40)
LEARNT, TONIGHT = ROWS.filter(ON < 30), ROWS.filter(ON <= 30)


def checks(rows, learnt=LEARNT, keys=KEYS, **limits):
    record = None if learnt is None else make_record(read(learnt), KEYS)
    return check_log(record, KEYS, read(rows, keys), keys, RetrainParams(**limits))


def verdicts(*arguments, **options):
    return {check.name: check.verdict for check in checks(*arguments, **options)}


def crawler(rows, hits):
    items = KEYS.sample(hits, with_replacement=True, seed=0)
    return rows.vstack(pl.DataFrame({"user": "bot", "item": items, "time": rows["time"].max() - np.arange(hits)}))


BROKEN = {
    "shuffled": (shuffled, "shuffled"),
    "doubled": (lambda rows: rows.vstack(rows), "twice"),
    "one user": (lambda rows: rows.with_columns(USER.first()), "the same user"),
    "one item": (lambda rows: rows.with_columns(ITEM.first()), "the same item"),
    "item keys": (lambda rows: rows.with_columns(item="SKU" + ITEM), "the catalog lacks"),
    "user keys": (lambda rows: rows.with_columns(user="C" + USER), "user keys were respelt"),
    "half of the rows": (lambda rows: rows.sample(fraction=0.5, seed=0), "missing"),
    "a crawler": (lambda rows: crawler(rows, 300), "crawler"),
}


@pytest.mark.parametrize("kind", BROKEN)
def test_a_broken_day_is_refused_with_its_cause_until_it_is_removed(kind):
    breaking, cause = BROKEN[kind]
    for rows in (TONIGHT, ROWS):  # that night, and after nine good ones
        refusal = failures(checks(broken_on(rows, 30, breaking)))
        assert cause in refusal.partition(" (also failed: ")[0]
        assert "on 2020-09-25" in refusal
    assert not failures(checks(ROWS.filter(ON != 30)))


def test_a_good_night_passes_every_check():
    assert set(verdicts(TONIGHT).values()) == {"passed"}


@pytest.mark.parametrize("seed", range(1, 4))
def test_good_nights_pass_wherever_the_export_cuts_the_day(seed):
    rows, rng = orders(36, seed), np.random.default_rng(seed)
    first, second = sorted((START + rng.integers(30 * DAY, 36 * DAY, 2)).tolist())
    assert not failures(checks(rows.filter(second >= TIME), rows.filter(first >= TIME)))


def test_dates_without_a_time_of_day_are_judged_too():
    rows = TONIGHT.with_columns(TIME // DAY * DAY)
    learnt = rows.filter(ON < 30)
    assert not failures(checks(rows, learnt))
    assert "shuffled" in failures(checks(broken_on(rows, 30, shuffled), learnt))


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        (shuffled(TONIGHT), "of the champion's rows have changed"),
        (TONIGHT.with_columns(USER.first()), "of the champion's rows have changed"),
        (TONIGHT.with_columns(TIME + 3600), "times shifted"),
        (TONIGHT.vstack(TONIGHT), "there twice on 30 day(s)"),
        (TONIGHT.vstack(TONIGHT.filter(ON == 3)), "there twice on 1 day(s), first 2020-08-29"),
        (TONIGHT.vstack(LEARNT.with_columns(TIME - 1)), "two exports were joined"),
        (TONIGHT.filter(USER.str.ends_with("7").not_()), "of the champion's rows are missing"),
        (TONIGHT.filter(ON != 3), "missing or changed on 1 day(s), first 2020-08-29"),
        (TONIGHT.with_columns(TIME // DAY), "another unit"),
        (broken_on(TONIGHT, 30, lambda rows: rows.with_columns(TIME * 2 + 10**9)), "another unit"),
    ],
)
def test_what_the_champion_learnt_must_be_there_once(rows, cause):
    assert cause in failures(checks(rows))


def test_days_may_expire_and_users_and_items_may_go():
    assert not failures(checks(TONIGHT.filter(TIME > START + 4.5 * DAY)))
    assert not failures(checks(TONIGHT.filter(~USER.is_in(["u1", "u2", "u3", "u4", "u5"]))))
    assert not failures(checks(TONIGHT, keys=KEYS.slice(60)))


def test_a_raised_limit_lets_rows_be_lost():
    rows = TONIGHT.filter(USER.str.ends_with("7").not_(), ON != 3)
    assert not failures(checks(rows, max_lost_interactions=0.3))


def test_a_sudden_best_seller_and_a_crawler_that_reading_leaves_out_are_no_faults():
    buyers = pl.DataFrame({"user": [f"fan{n}" for n in range(600)], "item": "item-399", "time": TONIGHT["time"].max()})
    assert not failures(checks(pl.concat([TONIGHT, buyers], how="vertical_relaxed")))
    assert not failures(checks(broken_on(TONIGHT, 30, lambda rows: crawler(rows, 5000))))


def test_a_sale_may_bring_many_times_the_orders_or_many_small_ones():
    past = ROWS.filter(ON.is_between(31, 37)).with_columns(time=START + 30 * DAY + TIME % DAY)
    assert not failures(checks(TONIGHT.vstack(past)))
    deals = {"user": [f"fan{n}" for n in range(60)], "item": KEYS[-5:].to_list() * 12, "time": TONIGHT["time"].max()}
    assert not failures(checks(pl.concat([TONIGHT, pl.DataFrame(deals)], how="vertical_relaxed")))


def test_a_shop_of_two_orders_a_day_cannot_tell_much_but_notices_a_crawler():
    rows = orders(31, seed=1, users=2)
    learnt = rows.filter(ON < 30)
    assert verdicts(rows, learnt)["repeats"] == "too few rows to tell"
    assert not failures(checks(rows, learnt))
    assert "crawler" in failures(checks(crawler(rows, 300), learnt))


def test_a_quiet_day_is_held_back_only_while_it_is_the_newest():
    def quiet(rows):
        return rows.filter(USER.rank("dense") % 10 == 0)

    assert "missing (also failed: users, orders)" in failures(checks(broken_on(TONIGHT, 30, quiet)))
    assert not failures(checks(broken_on(ROWS.filter(ON <= 31), 30, quiet)))


def test_a_lasting_change_is_refused_until_it_is_accepted_once():
    rows = ROWS.vstack(ROWS.filter(ON >= 30)).filter(ON <= 31)
    found = checks(rows)
    assert failures(found)
    assert not failures(accepted(found))
    assert tally(accepted(found)) == f" Checks passed: {len(found) - 1} of {len(found)}. Accepted: copies."
    assert not failures(checks(ROWS.vstack(ROWS.filter(ON >= 30)).filter(ON <= 32), rows))


def test_a_check_that_cannot_tell_or_did_not_run_has_not_passed():
    young = verdicts(ROWS.filter(ON <= 2), ROWS.filter(ON < 2))
    assert (young["old rows"], young["repeats"]) == ("passed", "too few rows to tell")
    assert verdicts(TONIGHT.drop("time"), LEARNT.drop("time")) == {
        "old rows": "passed",
        "old rows once": "passed",
        "new rows": "not run",
    }
    assert "Not run, as the champion has no record of its log: old rows." in tally(checks(TONIGHT, None))


def test_logs_with_no_times_and_champions_with_no_record_are_still_guarded():
    assert "have changed" in failures(checks(shuffled(TONIGHT.drop("time")), LEARNT.drop("time")))
    assert "twice" in failures(checks(TONIGHT.vstack(TONIGHT).drop("time"), LEARNT.drop("time")))
    assert "shuffled" in failures(checks(broken_on(TONIGHT, 30, shuffled), None))
