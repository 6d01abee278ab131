import json
import subprocess
import sys

import numpy as np
import polars as pl
import pytest
import torch

from sidmill.catalog.log import Log
from sidmill.engine.tracker import Tracker
from sidmill.errors import InputError
from sidmill.params import parse
from sidmill.recommender.audit import audit_ids
from sidmill.recommender.sources import retriever
from sidmill.recommender.table import table

METHODS = ("retriever", "random_ids", "item_knn", "popularity")
GROUPS, SIZE = 40, 8
CODES = np.indices((GROUPS, SIZE)).reshape(2, -1).T


def audit_params(split="leave-one-out", **audit):
    audit = {"width": 64, "layers": 1, "epochs": 1} | audit
    return parse({"prepare": {"split": split}, "recommender": {"audit": audit}})


def walks(users=200, length=6):
    """Each user steps from group to group in order and takes any item of each, so the first code tells all."""
    rng = np.random.default_rng(0)
    groups = (rng.integers(0, GROUPS, (users, 1)) + np.arange(length)) % GROUPS
    items = groups * SIZE + rng.integers(0, SIZE, groups.shape)
    times = np.sort(rng.integers(0, 10**6, groups.shape))
    return Log.from_events(
        pl.DataFrame({"user": np.arange(users).repeat(length), "item": items.ravel(), "time": times.ravel()})
    )


class Records(Tracker):
    def __init__(self):
        self.runs, self.records = [], []

    def start(self, run, history):
        self.runs.append(run)

    def log(self, record):
        self.records.append(record)


@pytest.mark.parametrize("bfloat16", [False, True])
def test_meaningful_ids_beat_random_ids_and_the_baselines(tmp_path, monkeypatch, bfloat16):
    if bfloat16 and not retriever.fast_at_bfloat16(torch.device("cpu")):
        pytest.skip("this CPU has no bfloat16")
    if not bfloat16:
        monkeypatch.setattr(retriever, "fast_at_bfloat16", lambda device: False)
    log = Records()
    result = audit_ids(CODES, walks(), audit_params(epochs=12, random_ids=True), tmp_path, [log])
    assert result["retriever"]["recall_10"] > 0.85  # the 8 items of the next group fit in 10 places
    assert max(result[name]["recall_10"] for name in ("random_ids", "item_knn", "popularity")) < 0.4
    assert json.loads(json.dumps(result)) == result
    assert len(log.runs) == 1 and "eval/ndcg_10" in log.records[-1].metrics


def test_one_id_for_all_items_is_worth_a_draw_by_lot(tmp_path):
    result = audit_ids(np.zeros((GROUPS * SIZE, 3), int), walks(), audit_params(), tmp_path)
    assert result["retriever"]["recall_5"] == result["retriever"]["ndcg_10"] == pytest.approx(1 / 320, abs=1e-5)


@pytest.mark.parametrize("split", ["leave-one-out", "time"])
def test_held_out_items_never_reach_training(tmp_path, split):
    frame = walks(60)
    if split == "time":
        validation, test = (pl.col("time") > frame.events["time"].quantile(share, "lower") for share in (0.8, 0.9))
    else:
        validation, test = (pl.int_range(pl.len()) % 6 >= place for place in (4, 5))

    def trained(changed, name):
        log, item = Records(), pl.when(changed).then((pl.col("item") + 101) % len(CODES)).otherwise("item")
        audit_ids(
            CODES, Log.from_events(frame.events.with_columns(item=item)), audit_params(split), tmp_path / name, [log]
        )
        (weights,) = log.runs[0].checkpoints.glob("*/weights.safetensors")
        return weights.read_bytes(), log.runs[0].fingerprint

    weights, fingerprint = trained(pl.lit(False), "same")
    assert trained(test, "test") == (weights, fingerprint)
    assert trained(validation, "validation")[0] == weights
    assert trained(~validation, "train")[0] != weights


def test_seen_items_are_filtered_for_every_method_or_for_none_with_no_new_training(tmp_path):
    frame = Log.from_events(
        pl.DataFrame({"user": np.arange(8).repeat(5), "item": np.arange(8).repeat(5)})
    )  # every target is a repeat
    codes, log = np.indices((2, 4)).reshape(2, -1).T, Records()
    filtered = audit_ids(codes, frame, audit_params(random_ids=True), tmp_path)
    allowed = audit_ids(codes, frame, audit_params(random_ids=True, filter_seen=False), tmp_path, [log])
    assert [filtered[method]["recall_10"] for method in METHODS] == [0] * 4
    assert [allowed[method]["recall_10"] for method in METHODS] == [1] * 4
    assert not log.records
    assert filtered["buy_again"]["recall_10"] == 1 and table(filtered).startswith("A baseline wins: buy-again")
    assert "filter_seen=false" in table(filtered) and "filter_seen" not in table(allowed)


def test_rare_items_are_the_less_used_half_and_the_table_says_so(tmp_path):
    lists = [[0, 1, 4, 2], [0, 1, 4, 3], [0, 2, 4, 1]]  # training uses: 3, 2, 1, 0, 0
    frame = Log.from_events(pl.DataFrame({"user": np.arange(3).repeat(4), "item": np.ravel(lists)}))
    lines = table(audit_ids(np.arange(5)[:, None], frame, audit_params(), tmp_path)).splitlines()
    assert "Next order, leave-one-out: 3 cases, 5 items" in lines and max(map(len, lines)) <= 100
    means, kinds = (line.split() for line in lines if line.startswith("  popularity"))
    # Popularity ranks the three targets first, second and first: (1 + 1 / log2(3) + 1) / 3.
    assert means[:5] == ["popularity", "1.0000", "±", "0.0000", "0.8770"]
    assert kinds == ["popularity", "-", "1.0000", "1.0000", "-", "1.0000", "1.0000"]
    assert ["cases", "0", "3", "3", "0", "2", "1"] in map(str.split, lines)


@pytest.mark.parametrize(
    ("codes", "frame", "split", "message"),
    [
        (CODES, None, "leave-one-out", "needs interactions"),
        (CODES, walks(length=3), "leave-one-out", "at least four orders"),
        (CODES, walks().before(0), "leave-one-out", "at least four orders"),
        (CODES, Log.from_events(walks().events.with_columns(time=0)), "time", "a late one"),
        (CODES[:10], walks(), "leave-one-out", "only 10 items have an ID"),
        (CODES / 2, walks(), "leave-one-out", "integer codes"),
    ],
)
def test_bad_input_gets_one_line(tmp_path, codes, frame, split, message):
    with pytest.raises(InputError, match=message) as caught:
        audit_ids(codes, frame, audit_params(split), tmp_path)
    assert "\n" not in str(caught.value)


def test_the_params_of_the_sections_retriever_and_recommend_keep_their_meaning():
    network = {"epochs": 3, "lr": 0.1, "width": 192, "layers": 3, "beam": 30, "filter_seen": False, "random_ids": True}
    found = parse({"retriever": network, "recommend.seeds": [4], "recommend.keep": True, "recommender.epochs": 7})
    assert found.recommender.audit.model_dump() == network | {"seeds": (4,)}
    assert (found.recommender.keep, found.recommender.epochs, found.recommender.filter_seen) == (True, 7, False)


def test_the_params_import_no_torch():
    program = "import sys, sidmill.params.recommender; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0
