from itertools import pairwise

import numpy as np
import polars as pl

from sidmill.catalog.log import Log
from sidmill.catalog.split import TEST, TRAIN, VALIDATION, roles
from sidmill.recommender.cases import next_orders
from sidmill.recommender.histories import CONTEXT, pack, windows
from sidmill.recommender.recipe import PackedWindows


def frame_of(lengths):
    """Every interaction has an item of its own, so an item says where it came from."""
    return Log.from_events(
        pl.DataFrame({"user": np.repeat(np.arange(len(lengths)), lengths), "item": np.arange(sum(lengths))})
    )


def listed(histories):
    return [histories.items[a : b + 1].tolist() for a, b in zip(histories.starts, histories.stops, strict=True)]


def cases(frame, role, wanted, most):
    known = role <= wanted
    return next_orders(frame.filter(known), role[known] == wanted, every=True, most=most).histories


def test_batches_hold_each_training_step_once_and_nothing_held_out():
    frame = frame_of([1, 2, 3, 4, 5, 9, 11, CONTEXT + 2, CONTEXT + 3, CONTEXT + 4, 70])
    data = PackedWindows(windows(frame.filter(roles(frame, "leave-one-out") == TRAIN)))
    batch = data.batch(np.arange(len(data))[::-1], np.random.default_rng(0))
    real = batch["targets"] >= 0
    expected = [pair for user in frame.events.partition_by("user") for pair in pairwise(user["item"].to_list()[:-2])]
    assert sorted(zip(batch["items"][real].tolist(), batch["targets"][real].tolist(), strict=True)) == expected
    follows = batch["positions"][:, 1:] > 0
    assert (batch["items"][:, 1:][follows] == batch["targets"][:, :-1][follows]).all()


def test_a_case_has_all_that_its_user_did_before():
    frame = frame_of([1, 2, 4])
    role = roles(frame, "leave-one-out")
    assert listed(cases(frame, role, TEST, 10)) == [[1, 2], [3, 4, 5, 6]]
    assert listed(cases(frame, role, VALIDATION, 10)) == [[3, 4, 5]]
    assert len(cases(frame, role, TEST, 1)) == 1


def test_by_time_a_user_may_have_several_cases_or_none():
    frame, role = frame_of([4, 2, 2]), np.array([0, 1, 2, 2, 0, 0, 2, 2])
    assert listed(cases(frame, role, TEST, 10)) == [[0, 1, 2], [0, 1, 2, 3], [6, 7]]
    assert listed(windows(frame.filter(role == TRAIN))) == [[4, 5]]


def test_packed_histories_neither_overlap_nor_cross_rows_and_leave_little_room():
    lengths = np.random.default_rng(0).geometric(0.2, 2000).clip(max=CONTEXT)
    slots = pack(lengths)
    taken = np.concatenate([np.arange(slot, slot + length) for slot, length in zip(slots, lengths, strict=True)])
    assert len(set(taken)) == len(taken) > 0.99 * taken.max()
    assert (slots % CONTEXT + lengths <= CONTEXT).all()
