import json

import numpy as np
import polars as pl
import pytest
from typer.testing import CliRunner

from sidmill.catalog.log import Log
from sidmill.cli import app
from sidmill.evaluate import baselines as module
from sidmill.evaluate.baselines import baselines
from sidmill.evaluate.quality import score
from sidmill.evaluate.verdict import verdict

ITEMS, KINDS = 1500, 30


@pytest.fixture(scope="module")
def world():
    """Vectors of 30 kinds, IDs that start with the kind, and users who each keep to one kind."""
    random = np.random.default_rng(0)
    kinds = random.permutation(ITEMS) % KINDS
    members = np.argsort(kinds, kind="stable").reshape(KINDS, -1)
    ids = np.stack([kinds, np.argsort(members.ravel()) % members.shape[1]], 1)
    vectors = (random.normal(size=(KINDS, 24))[kinds] + 0.3 * random.normal(size=(ITEMS, 24))).astype("f4")
    used = members[random.integers(KINDS, size=(1500, 1)), random.integers(members.shape[1], size=(1500, 6))]
    return vectors, ids, Log.from_events(pl.DataFrame({"user": np.repeat(np.arange(1500), 6), "item": used.ravel()}))


def judge(vectors, ids, histories=None):
    return verdict(score(vectors, ids, histories) | {"baselines": baselines(vectors, ids, histories)}, [])


def moved(histories, rows):
    return Log.from_events(histories.events.with_columns((pl.col("item") + rows) % ITEMS))


@pytest.mark.parametrize("sampled", [False, True])
@pytest.mark.parametrize(("wrong", "grade"), [(0, "good"), (0.35, "fair"), (0.8, "poor")])
def test_ids_are_graded_by_how_many_lie_on_the_wrong_items(world, monkeypatch, wrong, grade, sampled):
    if sampled:
        monkeypatch.setattr(module, "ITEMS", 1000)
    vectors, ids, _ = world
    rows = np.arange(ITEMS)
    np.random.default_rng(0).shuffle(rows[: int(wrong * ITEMS)])
    judged = judge(vectors, ids[rows])
    assert judged.grade == grade
    assert any("In a sample of 1,000 items" in finding.text for finding in judged.findings) == sampled


@pytest.mark.parametrize(
    ("rows", "grade", "words"),
    [
        (0, "good", "an ID of its own"),
        (1, "poor", "row before"),
        (-1, "poor", "row after"),
        (7, "fair", "barely alike"),
    ],
)
def test_histories_of_other_items_are_not_good_even_if_the_ids_follow_them(world, rows, grade, words):
    vectors, ids, histories = world
    judged = judge(vectors, ids, moved(histories, rows))
    assert (judged.grade, words in judged.findings[0].text) == (grade, True)
    if rows:
        assert any(
            words in each.text for each in judge(vectors, np.roll(ids, rows, 0), moved(histories, rows)).findings
        )
    assert baselines(None, ids, moved(histories, rows))["history_shift"] == (-rows if abs(rows) == 1 else 0)


def test_vectors_and_histories_with_no_order_are_named_as_the_cause(world):
    random = np.random.default_rng(0)
    noise = Log.from_events(world[2].events.with_columns(item=random.integers(ITEMS, size=len(world[2]))))
    assert "histories have little order" in judge(*world[:2], noise).findings[0].text
    assert "vectors form no groups" in judge(np.ones((ITEMS, 4), "f4"), world[1]).findings[0].text


def test_the_histories_baseline_is_that_of_ranking_every_item_by_its_count(world):
    histories, counts, chances = (
        world[2].events.group_by("user").agg("item")["item"].to_list(),
        np.zeros((ITEMS, ITEMS)),
        [],
    )
    for history in histories:
        np.add.at(counts, np.ix_(history[:-1], history[:-1]), 1)
    for *_, before, after in histories:
        others = np.delete(counts[before], before)
        if before != after:
            chances.append((100 - (others > counts[before, after]).sum()) / (others == counts[before, after]).sum())
    found = baselines(None, world[1], world[2])["next_item_recall"]
    assert found == pytest.approx({"ids": 1, "histories": np.clip(chances, 0, 1).mean()}, abs=1e-4)


@pytest.mark.parametrize(("rows", "grade"), [(0, "good"), (1, "poor")])
def test_a_published_index_is_poor_on_histories_shifted_by_one_item(data, tmp_path, rows, grade):
    histories = json.loads((data / "beauty/Beauty.inter.json").read_bytes())
    shifted = {user: [(item + rows) % 12_101 for item in items] for user, items in histories.items()}
    (tmp_path / "inter.json").write_text(json.dumps(shifted))
    words = ["audit", data / "beauty/published/rkmeans_zcr_cf.index.json", "--interactions", tmp_path / "inter.json"]
    findings = json.loads(CliRunner().invoke(app, [*map(str, words), "--json"]).stdout)["verdict"]["findings"]
    assert [each["grade"] for each in findings if "histories" in each["text"] or "behaviour" in each["text"]] == [grade]


def recalls(content, use=None, items=10_000):
    """Figures beside the baselines of a typical catalog."""
    found = {"items": items, "neighbour_recall": {"ids": content, "kmeans": 0.5}}
    if use is None:
        return {"neighbour_recall": content, "baselines": found}
    found |= {"next_item_recall": {"ids": use, "kmeans": 0.08, "histories": 0.2}, "history_shift": 0}
    return {"neighbour_recall": content, "next_item_recall": use, "baselines": found}


SOUND = {"items": 10_000, "collision_rate": 0, "codes_used": [256, 256], "perplexity": [250, 250]}


@pytest.mark.parametrize(
    ("change", "grade", "words"),
    [
        ({}, "good", "has an ID of its own"),
        ({"collision_rate": 0.0001}, "fair", "1 of 10,000 items (0.01%)"),
        ({"collision_rate": 0.02}, "poor", "200 of 10,000 items (2%)"),
        ({"codes_used": [256, 150]}, "fair", "Level 2 uses only 150 of its 256"),
        ({"codes_used": [20, 256]}, "poor", "Level 1 uses only 20 of its 256"),
        ({"perplexity": [20, 250]}, "poor", "Level 1 is lopsided"),
        ({"perplexity": [250, 20]}, "fair", "Level 2 is lopsided"),
        (recalls(0.3), "fair", "often get unlike IDs"),
        (recalls(0.115), "poor", "say little about the vectors"),
        (recalls(0.3, 0.15), "good", "has an ID of its own"),
        (recalls(0.3, 0.06), "fair", "often get unlike IDs"),
        (recalls(0.115, 0.129), "fair", "give up most content for behaviour"),
        (recalls(0.5, 0.016), "fair", "barely follow behaviour"),
        ({"neighbour_recall": 0.02, "baselines": {}}, "poor", "no more neighbours than random IDs"),
        ({"unchanged": 0.5}, "fair", "50% of old items changed"),
        ({"items": 50, "codes_used": [45, 45], "perplexity": [43, 43]}, "good", "has an ID of its own"),
    ],
)
def test_the_worst_finding_comes_first_and_sets_the_grade(change, grade, words):
    judged = verdict(SOUND | recalls(0.5) | change, [256, 256])
    assert judged.grade == grade
    assert words in judged.findings[0].text


def test_a_level_that_follows_a_prefix_column_may_be_lopsided_and_may_part_neighbours():
    assert verdict(SOUND | recalls(0.5) | {"perplexity": [20, 250]}, [256, 256], 1).grade == "good"
    judged = verdict(SOUND | recalls(0.115), [256, 256], 1)
    assert (judged.grade, "prefix columns" in judged.findings[0].text) == ("fair", True)


def test_figures_that_were_stored_without_baselines_are_not_called_ready():
    assert "not compared with a baseline" in verdict(SOUND | {"neighbour_recall": 0.115}, [256, 256]).headline
