import csv

import numpy as np
import polars as pl
import pytest
import torch

from sidmill.commands.train import train_recipe
from sidmill.errors import InputError
from sidmill.recipes.diffusion_planner.data import open_log, split
from sidmill.recipes.diffusion_planner.data import read_log as read_episodes
from sidmill.recipes.diffusion_planner.params import DataParams


def read_log(path):
    return read_episodes(open_log(path))


def episode(advertiser, steps, done_from=47):
    """Each state is 16 numbers from 100 × advertiser + step, and each action is step + 1."""
    return [
        {
            "deliveryPeriodIndex": 7.0,
            "advertiserNumber": advertiser,
            "budget": 1000 + advertiser,
            "CPAConstraint": 8,
            "realAllCost": 900,
            "realAllConversion": 110,
            "timeStepIndex": float(step),
            "state": tuple(float(100 * advertiser + step + index) for index in range(16)),
            "action": step + 1,
            "reward_continuous": 0.5,
            "done": int(step >= done_from),
        }
        for step in range(steps)
    ]


def written(folder, rows, **dialect):
    path = folder / "log.csv"
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0], **dialect)
        writer.writeheader()
        writer.writerows(rows)
    return path


def test_rows_in_any_order_make_episodes_that_may_end_early(tmp_path):
    rows = episode(1, 48, done_from=29) + episode(2, 5)
    log = read_log(written(tmp_path, list(np.random.default_rng(0).permutation(rows))))
    assert log["length"].tolist() == [48, 5]
    assert log["live"].sum(1).tolist() == [30, 5]
    assert log["states"][1, :7, 0].tolist() == [200, 201, 202, 203, 204, 204, 204]
    assert log["actions"][1, :7].tolist() == [1, 2, 3, 4, 5, 0, 0]
    assert (log["budget"].tolist(), log["expected_conversions"].tolist()) == ([1001, 1002], [24, 2.5])


@pytest.mark.parametrize(
    "spell",
    [lambda state: f"({', '.join(f'np.float64({x})' for x in state)})", list, np.array],
    ids=["numpy scalars", "list", "array"],
)
def test_states_are_read_however_python_printed_them(tmp_path, spell):
    rows = [
        {name.upper(): value for name, value in (row | {"state": spell(row["state"])}).items()} for row in episode(1, 3)
    ]
    assert read_log(written(tmp_path, rows, delimiter=";"))["states"][0, 2].tolist() == list(range(102, 118))


def test_parquet_may_hold_states_as_lists_and_lack_the_optional_columns(tmp_path):
    frame = pl.DataFrame([row | {"state": list(row["state"])} for row in episode(1, 3)])
    frame.drop("done", "reward_continuous").write_parquet(tmp_path / "log.parquet")
    log = read_log(tmp_path / "log.parquet")
    assert log["states"][0, 2].tolist() == list(range(102, 118))
    assert (log["live"].sum(), log["expected_conversions"].tolist()) == (3, [110])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"state": (1, 2)}, "state has 2 values"),
        ({"state": "(" + "1, " * 15 + "2**3)"}, r'value 16 of state is "2\*\*3"'),
        ({"state": (float("nan"),) * 16}, 'value 1 of state is "nan"'),
        ({"action": "1,5"}, 'action is "1,5"'),
        ({"action": -1}, 'action is "-1"'),
        ({"budget": 0}, "above 0"),
        ({"budget": 5}, "budget is 5, but 1001 on line 2"),
        ({"timeStepIndex": 48}, "from 0 to 47"),
        ({"timeStepIndex": 1}, "also on line 3"),
        ({"timeStepIndex": 5}, "no step 4"),
        ({"done": "maybe"}, "must be 0 or 1"),
        ({"advertiserNumber": ""}, "is empty"),
    ],
)
def test_a_wrong_cell_is_named_with_its_line(tmp_path, change, message):
    rows = episode(1, 3)
    with pytest.raises(InputError, match=f"line 4: .*{message}"):
        read_log(written(tmp_path, [*rows[:2], rows[2] | change]))


def test_a_missing_column_is_named(tmp_path):
    rows = [{name: value for name, value in row.items() if name != "action"} for row in episode(1, 3)]
    with pytest.raises(InputError, match='no column "action"'):
        read_log(written(tmp_path, rows))


def test_each_episode_falls_in_one_split(tmp_path):
    path = written(tmp_path, [row for advertiser in range(20) for row in episode(advertiser, 2)])
    parts = split(DataParams(path=str(path)))
    assert list(map(len, parts)) == [16, 2, 2]
    assert sorted(torch.cat([part.budget for part in parts]).tolist()) == list(range(1000, 1020))


def test_a_lone_episode_is_split_in_time_and_training_sees_nothing_later(tmp_path):
    parts = split(DataParams(path=str(written(tmp_path, episode(0, 10)))))
    assert [part.actions[part.live].tolist() for part in parts] == [[1, 2, 3, 4, 5, 6], [7, 8], [9, 10]]
    assert parts[0].states[..., 0].max() == 5
    with pytest.raises(InputError, match="too little"):
        split(DataParams(path=str(written(tmp_path, episode(0, 4)))))


def test_the_real_sample_trains_and_is_judged_offline(data, tmp_path):
    path = data / "bidding" / "trajectory_data.csv"
    params = {"data": {"path": str(path)}, "train": {"steps": 2}, "tracking": {"tensorboard": False}}
    headline = train_recipe("diffusion_planner", tmp_path, params)["headline"]
    assert (headline["metric"], headline["higher_is_better"]) == ("action_error", False)
    assert headline["model"] > 0
    expected = pl.read_csv(path)["action"].diff().abs().tail(10).mean()
    assert headline["baselines"]["previous_multiplier"] == pytest.approx(expected, rel=1e-4)
