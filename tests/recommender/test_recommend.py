import json
import subprocess
import sys

import numpy as np
import polars as pl
import pytest
import torch

from sidmill.engine.tracker import Tracker
from sidmill.errors import InputError
from sidmill.params import parse
from sidmill.stages import recommend as stage
from sidmill.stages.recommend import recommend, table

GROUPS, SIZE = 40, 8
CODES = np.indices((GROUPS, SIZE)).reshape(2, -1).T


def params_of(split="leave-one-out", **retriever):
    return parse({"prepare": {"split": split}, "retriever": {"width": 64, "layers": 1, "epochs": 1} | retriever})


def walks(users=200, length=6):
    """Each user steps from group to group in order and takes any item of each, so the first code tells all."""
    rng = np.random.default_rng(0)
    groups = (rng.integers(0, GROUPS, (users, 1)) + np.arange(length)) % GROUPS
    items = groups * SIZE + rng.integers(0, SIZE, groups.shape)
    times = np.sort(rng.integers(0, 10**6, groups.shape))
    return pl.DataFrame({"user": np.arange(users).repeat(length), "item": items.ravel(), "time": times.ravel()})


class Log(Tracker):
    def __init__(self):
        self.runs, self.records = [], []

    def start(self, run, history):
        self.runs.append(run)

    def log(self, record):
        self.records.append(record)


@pytest.mark.parametrize("bfloat16", [False, True])
def test_meaningful_ids_beat_random_ids_and_the_baselines(tmp_path, monkeypatch, bfloat16):
    if bfloat16 and not stage.fast_at_bfloat16(torch.device("cpu")):
        pytest.skip("this CPU has no bfloat16")
    if not bfloat16:
        monkeypatch.setattr(stage, "fast_at_bfloat16", lambda device: False)
    log = Log()
    result = recommend(CODES, walks(), params_of(epochs=12, random_ids=True), tmp_path, [log])
    assert result["retriever"]["recall_10"] > 0.85  # the 8 items of the next group fit in 10 places
    assert max(result[name]["recall_10"] for name in ("random_ids", "item_knn", "popularity")) < 0.4
    assert json.loads(json.dumps(result)) == result
    assert len(log.runs) == 1 and "eval/ndcg_10" in log.records[-1].metrics


def test_one_id_for_all_items_is_worth_a_draw_by_lot(tmp_path):
    result = recommend(np.zeros((GROUPS * SIZE, 3), int), walks(), params_of(), tmp_path)
    assert result["retriever"]["recall_5"] == result["retriever"]["ndcg_10"] == pytest.approx(1 / 320, abs=1e-5)


@pytest.mark.parametrize("split", ["leave-one-out", "time"])
def test_held_out_items_never_reach_training(tmp_path, split):
    frame = walks(60)
    if split == "time":
        validation, test = (pl.col("time") > frame["time"].quantile(share, "lower") for share in (0.8, 0.9))
    else:
        validation, test = (pl.int_range(pl.len()) % 6 >= place for place in (4, 5))

    def trained(changed, name):
        log, item = Log(), pl.when(changed).then((pl.col("item") + 101) % len(CODES)).otherwise("item")
        recommend(CODES, frame.with_columns(item=item), params_of(split), tmp_path / name, [log])
        (weights,) = log.runs[0].checkpoints.glob("*/weights.safetensors")
        return weights.read_bytes(), log.runs[0].fingerprint

    weights, fingerprint = trained(pl.lit(False), "same")
    assert trained(test, "test") == (weights, fingerprint)
    assert trained(validation, "validation")[0] == weights
    assert trained(~validation, "train")[0] != weights


def test_seen_items_are_filtered_for_every_method_or_for_none_with_no_new_training(tmp_path):
    frame = pl.DataFrame({"user": np.arange(8).repeat(5), "item": np.arange(8).repeat(5)})  # every target is a repeat
    codes, log = np.indices((2, 4)).reshape(2, -1).T, Log()
    filtered = recommend(codes, frame, params_of(random_ids=True), tmp_path)
    allowed = recommend(codes, frame, params_of(random_ids=True, filter_seen=False), tmp_path, [log])
    assert [filtered[method]["recall_10"] for method in stage.METHODS] == [0] * 4
    assert [allowed[method]["recall_10"] for method in stage.METHODS] == [1] * 4
    assert not log.records
    assert "8 cases repeat a seen item" in table(filtered) and "repeat" not in table(allowed)


def test_rare_items_are_the_less_used_half_and_the_table_says_so(tmp_path):
    lists = [[0, 1, 4, 2], [0, 1, 4, 3], [0, 2, 4, 1]]  # training uses: 3, 2, 1, 0, 0
    frame = pl.DataFrame({"user": np.arange(3).repeat(4), "item": np.ravel(lists)})
    lines = table(recommend(np.arange(5)[:, None], frame, params_of(), tmp_path)).splitlines()
    assert lines[0] == "Next item among 5: 3 test cases, leave-one-out split, seen items filtered"
    # Popularity ranks the three targets first, second and first: (1 + 1 / log2(3) + 1) / 3.
    assert lines[-4].split() == ["popularity", "1.0000", "1.0000", "0.8770", "0.8770", "1.0000", "0.8155", "1.0000"]
    assert lines[-2] == "  Rare: 2 cases whose item has at most 1 training use(s)."
    assert lines[-1].startswith("  Cold: 1 cases")


@pytest.mark.parametrize(
    ("codes", "frame", "split", "message"),
    [
        (CODES, None, "leave-one-out", "needs interactions"),
        (CODES, walks(length=3), "leave-one-out", "at least four interactions"),
        (CODES, walks().clear(), "leave-one-out", "at least four interactions"),
        (CODES, walks().with_columns(time=0), "time", "a late one"),
        (CODES, walks(), "none", "nothing is held out"),
        (CODES[:10], walks(), "leave-one-out", "only 10 items have an ID"),
        (CODES / 2, walks(), "leave-one-out", "integer codes"),
    ],
)
def test_bad_input_gets_one_line(tmp_path, codes, frame, split, message):
    with pytest.raises(InputError, match=message) as caught:
        recommend(codes, frame, params_of(split), tmp_path)
    assert "\n" not in str(caught.value)


def test_the_params_import_no_torch():
    program = "import sys, sidmill.params.retriever; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0
