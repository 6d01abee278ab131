import json
import shutil

import numpy as np
import polars as pl
import pytest

import sidmill
from sidmill import InputError, Recommender
from sidmill.catalog.interactions import read_interactions
from sidmill.commands.recommend import model_of
from sidmill.engine.tracker import Tracker
from sidmill.params import parse
from sidmill.params.data import DataParams
from sidmill.recommender import candidates
from sidmill.stages.recommender import fit_recommender, score_recommender

HISTORIES = [[f"{group}-1", f"{group + 1}-2"] for group in range(28)]


def groups_of(keys):
    return [int(key.split("-")[0]) for key in keys]


def share_in_next_group(recommender, k=5):
    found = recommender.recommend(HISTORIES, k)
    return np.mean([np.equal(groups_of(keys), group + 2) for group, keys in enumerate(found)])


def used(shop, release=None):
    return read_interactions(DataParams(interactions=str(shop.log)), pl.Series((release or shop.release).keys))


class Steps(Tracker):
    steps = 0

    def log(self, record):
        self.steps = record.step


def test_it_learns_what_comes_next_though_content_points_elsewhere(recommender, shop):
    assert share_in_next_group(recommender) > 0.9
    figures = score_recommender(model_of(recommender), used(shop), "leave-one-out")
    assert figures["cases"] == 400 and figures["recall_10"] > 0.9  # the 8 items of the next group fit in 10 places
    assert score_recommender(model_of(recommender), used(shop), "none") == {}


def test_added_items_compete_with_no_training(recommender, shop):
    moved = recommender.on(shop.added)
    assert (moved.release, recommender.release) == (shop.added.name, shop.release.name)
    assert share_in_next_group(moved) > 0.8
    new = [key for key in shop.added if key not in shop.release]
    assert any(key in new for keys in moved.recommend(HISTORIES) for key in keys)
    # Among the 60 new items, those of the group that behaviour expects come first, by their content.
    found = moved.recommend(HISTORIES, 6, among=new)
    assert np.mean([group + 2 in groups_of(keys) for group, keys in enumerate(found)]) > 0.8
    assert groups_of(moved.recommend([["3-1", "4-9"]], 1)[0]) == [5]  # a new item in a history is read by its ID


def test_retired_items_are_never_recommended_and_the_order_of_the_catalog_does_not_matter(recommender, shop):
    staying = shop.old.filter(~pl.col("key").str.ends_with("-0")).reverse()
    moved = recommender.on(shop.fit("smaller", staying, previous=shop.release))
    assert share_in_next_group(moved) > 0.9
    for keys in moved.recommend([[], ["5-0"], ["4-0", "5-1"]], 1000):
        assert set(staying["key"]) - {"5-1"} <= set(keys) <= set(staying["key"])


def test_unknown_keys_are_passed_over_and_an_empty_history_gets_popular_items(recommender, shop):
    plain, noisy, empty, strange = recommender.recommend([["3-1"], ["?", "3-1", 7], [], ["?"]])
    assert plain == noisy and empty == strange and recommender.recommend([]) == []
    counts = dict(shop.events.group_by("item").len().iter_rows())
    assert np.mean([counts[key] for key in empty]) > np.quantile(list(counts.values()), 0.75)


@pytest.mark.parametrize("seed", range(8))
def test_exclude_and_among_hold_exactly_and_still_fill_k(recommender, shop, seed, monkeypatch):
    monkeypatch.setattr(candidates, "SCANNED_AT_ONCE", 300)  # several blocks
    rng, keys = np.random.default_rng(seed), shop.added.keys

    def some(count):
        return rng.choice(keys, count, replace=False).tolist()

    among = [None, some(0), some(3), some(40), some(200)][seed % 5]
    exclude, k = [some(290), None, some(30)][seed % 3], [10, 1, 150, 25][seed % 4]
    histories = [some(length) for length in (0, 1, 5, 30, 295, 300)]
    for history, found in zip(
        histories, recommender.on(shop.added).recommend(histories, k, exclude, among), strict=True
    ):
        offered = set(keys if among is None else among) - set(exclude or ()) - set(history)
        assert set(found) <= offered and len(set(found)) == len(found) == min(k, len(offered))


def test_an_answer_does_not_depend_on_the_rest_of_the_batch(recommender, shop, monkeypatch):
    rng = np.random.default_rng(0)
    histories = [rng.choice(shop.release.keys, length).tolist() for length in (1, 40, 0, 3, 20, 2, 7)]
    alone = [recommender.recommend([history])[0] for history in histories]
    monkeypatch.setattr(candidates, "HISTORIES_AT_ONCE", 4)
    assert recommender.recommend(histories) == alone


def test_a_saved_model_needs_no_other_folder_and_holds_no_pickle(recommender, shop, tmp_path):
    moved = recommender.on(shop.added)
    moved.save(tmp_path / "model")
    loaded = Recommender.load(tmp_path / "model")
    assert (loaded.name, loaded.recommend(HISTORIES)) == (moved.name, moved.recommend(HISTORIES))
    assert {path.suffix for path in (tmp_path / "model").iterdir()} == {".json", ".parquet", ".safetensors"}
    with pytest.raises(InputError, match="holds another recommender"):
        recommender.save(tmp_path / "model")


@pytest.mark.parametrize("damage", ["cut", "missing", "edited", "newer"])
def test_damage_is_refused(recommender, shop, tmp_path, damage):
    folder = shutil.copytree(shop.folder / "model", tmp_path / "model")
    manifest = json.loads((folder / "recommender.json").read_bytes())
    if damage == "cut":
        (folder / "items.parquet").write_bytes((folder / "items.parquet").read_bytes()[:-9])
    elif damage == "missing":
        (folder / "ranker.safetensors").unlink()
    else:
        change = {"release": "0" * 12} if damage == "edited" else {"format_version": 2}
        (folder / "recommender.json").write_text(json.dumps(manifest | change))
    with pytest.raises(InputError, match="Upgrade sidmill" if damage == "newer" else "Restore the whole"):
        Recommender.load(folder)


def test_a_finished_fit_is_not_repeated_and_held_out_items_never_reach_it(recommender, shop):
    last_two = pl.int_range(pl.len()) % 7 >= 5
    other = used(shop).with_columns(item=pl.when(last_two).then((pl.col("item") + 17) % 240).otherwise("item"))
    params, tracker = parse({"recommender": {"epochs": 5}}), Steps()
    again = fit_recommender(shop.release, other, params, shop.folder / "model.work", [tracker])
    assert (again.name, again.facts.interactions, tracker.steps) == (recommender.name, 400 * 5, 0)


def test_carrying_on_learns_the_new_log_in_one_short_run(recommender, shop, tmp_path):
    events = shop.events.with_columns(pl.col("item").str.replace("-0", "-9"))
    carried = Recommender.fit(shop.added, shop.file("later", events), tmp_path / "model", previous=recommender)
    (run,) = (tmp_path / "model.work").glob("*/run.json")
    assert json.loads(run.read_bytes())["params"]["train"]["epochs"] == 1  # a fifth of the previous model's
    assert model_of(carried).facts.previous == recommender.name and share_in_next_group(carried) > 0.9

    def share_with_the_newly_used(model):
        return np.mean([f"{group + 2}-9" in keys for group, keys in enumerate(model.recommend(HISTORIES, 8))])

    assert share_with_the_newly_used(carried) > share_with_the_newly_used(recommender.on(shop.added)) + 0.3


def test_ids_from_scratch_get_a_warning_and_a_fresh_model(recommender, shop, caplog, monkeypatch):
    monkeypatch.setattr(sidmill.commands.recommend.log, "propagate", True)
    renamed = shop.fit("renamed", shop.old, seed=1)
    recommender.on(renamed)
    assert "another ID, so it will recommend less well" in caplog.text
    fresh = Recommender.fit(renamed, shop.log, previous=recommender, params={"recommender.epochs": 1})
    assert "as most items have another ID" in caplog.text and model_of(fresh).facts.previous is None


def test_without_the_filter_it_learns_that_users_come_back(shop):
    events = pl.DataFrame({"user": np.arange(200).repeat(6), "item": np.repeat(shop.release.keys[:200], 6)})
    params = {"recommender": {"epochs": 1, "filter_seen": False}}
    model = Recommender.fit(shop.release, shop.file("loyal", events), params=params)
    assert model.recommend([[key] for key in shop.release.keys[:20]], 1) == [[key] for key in shop.release.keys[:20]]


def test_the_shortest_log_gives_a_model_that_goes_by_content(shop):
    log = shop.file("short", pl.DataFrame({"user": [1, 1], "item": ["0-0", "0-1"]}))
    with pytest.raises(InputError, match='split "leave-one-out" leaves none'):
        Recommender.fit(shop.release, log)
    model = Recommender.fit(shop.release, log, params={"prepare.split": "none", "recommender.epochs": 1})
    assert groups_of(model.recommend([["9-0"]], 5)[0]).count(9) >= 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"histories": ["3-1", "4-1"]}, "Each history must be a list, not a str"),
        ({"histories": {"ann": ["3-1"]}}, "histories must be a list, not a dict"),
        ({"histories": [[7.0]]}, "not a float"),
        ({"histories": [[]], "among": "3-1"}, "among must be a list"),
        ({"histories": [[]], "k": 0}, "1 to 1,000"),
    ],
)
def test_a_wrong_question_gets_one_line(recommender, arguments, message):
    with pytest.raises(InputError, match=message):
        recommender.recommend(**arguments)


def test_an_unrelated_release_is_refused(recommender, shop):
    with pytest.raises(InputError, match=r"has codebooks \[8, 8, 8\]"):
        recommender.on(shop.fit("narrow", shop.old, (8, 8, 8)))
    with pytest.raises(InputError, match="none of the items"):
        recommender.on(shop.fit("strange", shop.old.with_columns(key="x" + pl.col("key"))))
