import gzip

import numpy as np
import pytest
import torch
from test_diffusion_planner import TINY

from sidmill.commands.train import train_recipe
from sidmill.errors import InputError
from sidmill.recipes.diffusion_planner.data import open_log, read_auctions, split
from sidmill.recipes.diffusion_planner.market import play
from sidmill.recipes.diffusion_planner.params import DataParams

ROWS = [(0, 70, 0.25), (1, 6, 0.5), (0, 0, 0.125)]  # click, price, value


def lines(rows, separator=" "):
    return "".join(separator.join(map(str, row)) + "\n" for row in rows)


def read(folder, text, name="log.txt"):
    (folder / name).write_bytes(gzip.compress(text.encode()) if name.endswith(".gz") else text.encode())
    return read_auctions(open_log(folder / name))


def drawn(folder, count=2000, **data):
    """A log in which the value tells the row."""
    rng = np.random.default_rng(0)
    rows = zip(rng.integers(2, size=count), rng.integers(100, size=count), 0.1 + np.arange(count) / 2**14, strict=True)
    (folder / "log.txt").write_text(lines(rows))
    torch.manual_seed(0)
    return {"path": str(folder / "log.txt"), "step_auctions": 5, "episodes": 8, "validation": 20, "test": 6} | data


@pytest.mark.parametrize(
    ("text", "name"),
    [
        (lines(ROWS), "log.txt.gz"),
        (lines(ROWS, "\t").replace("\n", "\r\n\r\n"), "log.tsv"),
        ("June\n\npCTR;Market Price;Click;note\n" + lines([(*row[::-1], "a b") for row in ROWS], ";"), "log.csv"),
        ("click,bidprice,payprice,pctr\n" + lines([(bool(row[0]), 300, *row[1:]) for row in ROWS], ","), "log.csv"),
    ],
)
def test_auctions_are_the_same_however_they_were_saved(tmp_path, text, name):
    assert read(tmp_path, text, name).tolist() == [list(row[::-1]) for row in ROWS]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (lines(row[::-1] for row in ROWS), "line 1: .* must be 0 or 1"),
        (lines((click, value, price) for click, price, value in ROWS), "line 1: .* must be 0 to 1"),
        (lines([*ROWS, (0, -5, 0.1)]), 'line 4: .* is "-5"'),
        (lines(row[1:] for row in ROWS), "no header and three columns"),
        ("click,price\n0,5\n", 'no column "pctr"'),
    ],
)
def test_a_wrong_log_of_auctions_is_named(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, text)


def test_a_log_too_short_for_three_parts_says_how_many_auctions_it_needs(tmp_path):
    with pytest.raises(InputError, match=r"1,599 auctions, but steps of 5 need 1,600.*lower data\.step_auctions"):
        split(DataParams(**drawn(tmp_path, 1599)))
    assert len(split(DataParams(**drawn(tmp_path, 1600)))[1].auctions) == 48


def test_training_validation_and_the_test_follow_each_other_in_time(tmp_path):
    train, *later = split(DataParams(**drawn(tmp_path)))
    rows = [((days.auctions[:, 0].flatten() - 0.1) * 2**14).round().tolist() for days in later]
    assert rows == [list(range(1200, 1500)), list(range(1500, 2000))]
    assert (train.states[..., 12].max() - 0.1) * 2**14 == pytest.approx(1197, abs=0.01)  # the mean of the last five


def test_a_replayed_day_is_what_bidding_on_each_auction_in_turn_gives(tmp_path):
    days = split(DataParams(**drawn(tmp_path)))[2]
    bids = days.usual_multiplier[:, None] * torch.linspace(0.3, 2, 6)[:, None] * (0.5 + torch.rand(6, 48))
    played = play(days, lambda states, *_: bids[:, states.shape[1] - 1])
    assert 0 < played.live[:, -1].sum() < 6
    for day, start in enumerate(days.start):
        cost = value = clicks = 0
        for place, (worth, price, click) in enumerate(days.auctions[start : start + 48].mT.flatten(0, 1).tolist()):
            if bids[day, place // 5] * worth > price:
                if cost + price > days.budget[day]:
                    break
                cost, value, clicks = cost + price, value + worth, clicks + click
        found = played.cost[day], played.conversions[day], days.clicks(played.actions)[day]
        assert list(map(float, found)) == pytest.approx([cost, value, clicks], rel=1e-4)


def test_the_usual_multiplier_just_meets_the_tighter_of_budget_and_target(tmp_path):
    days = split(DataParams(**drawn(tmp_path, 8000)))[1]
    value, price, _ = days.auctions.transpose(0, 1).flatten(1)
    won = (days.usual_multiplier[:, None] * value > price).float()
    cost, cpa = won @ price * 48 / len(days.auctions), (won @ price) / (won @ value)
    assert (cost / days.budget).maximum(cpa / days.target_cpa).tolist() == pytest.approx([1] * 20, abs=0.02)


def test_a_log_with_no_clicks_and_a_column_called_state_is_played_in_closed_loop(tmp_path):
    data = drawn(tmp_path, validation=2, test=2)
    rows = [(*line.split()[1:], "Ohio") for line in (tmp_path / "log.txt").read_text().splitlines()]
    (tmp_path / "log.txt").write_text(lines([("price", "pctr", "state"), *rows], ","))
    values = TINY | {"data": data, "train": {"steps": 2}, "tracking": {"tensorboard": False}}
    metrics = train_recipe("diffusion_planner", tmp_path / "out", values)
    assert metrics["headline"]["metric"] == "score" and "clicks" not in metrics["details"]
    assert 0 < metrics["headline"]["baselines"]["logging_policies"] < metrics["details"]["hindsight_score"]


def test_ipinyou_is_read_whole(data):
    auctions = read_auctions(open_log(data / "ipinyou" / "2997.txt.gz"))
    np.testing.assert_allclose(auctions, np.loadtxt(data / "ipinyou" / "2997.txt.gz")[:, ::-1], rtol=1e-6)
