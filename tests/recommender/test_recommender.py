import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch

import sidmill
from sidmill import InputError, Recommender
from sidmill.catalog.interactions import read_interactions
from sidmill.engine.tracker import Tracker
from sidmill.params import parse
from sidmill.params.data import DataParams
from sidmill.project.recommending import load_predictor
from sidmill.recommender import candidates, ranker, training
from sidmill.recommender.audit import audit_ids
from sidmill.recommender.trainer import Trainer

HISTORIES = [[f"{group}-1", f"{group + 1}-2"] for group in range(28)]


def in_groups(keys):
    return [int(key.split("-")[0]) for key in keys]


def share_in_next_group(recommender, k=5):
    found = recommender.recommend(HISTORIES, k)
    return np.mean([np.equal(in_groups(keys), group + 2) for group, keys in enumerate(found)])


def used(shop, release=None):
    return read_interactions(DataParams(interactions=str(shop.log)), pl.Series((release or shop.release).keys))


class Steps(Tracker):
    steps = 0

    def log(self, record):
        self.steps = record.step


def test_it_learns_what_comes_next_though_content_points_elsewhere(recommender, shop):
    assert share_in_next_group(recommender) > 0.9
    assert recommender.metrics["protocol"]["cases"] == 400
    assert recommender.metrics["model"]["recall_10"] > 0.9  # the 8 items of the next group fit in 10 places


def test_added_items_compete_with_no_training(recommender, shop):
    moved = recommender.on(shop.added)
    assert (moved.release, recommender.release) == (shop.added.name, shop.release.name)
    assert share_in_next_group(moved) > 0.8
    new = [key for key in shop.added if key not in shop.release]
    assert any(key in new for keys in moved.recommend(HISTORIES) for key in keys)
    # Among the 60 new items, those of the group that behaviour expects come first, by their content.
    found = moved.recommend(HISTORIES, 6, among=new)
    assert np.mean([group + 2 in in_groups(keys) for group, keys in enumerate(found)]) > 0.8
    assert in_groups(moved.recommend([["3-1", "4-9"]], 1)[0]) == [5]  # a new item in a history is read by its ID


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
    monkeypatch.setattr("sidmill.search.scan.BLOCK_ROWS", 70)  # several blocks
    rng, keys = np.random.default_rng(seed), shop.added.keys

    def some(count):
        return rng.choice(keys, count, replace=False).tolist()

    among = [None, some(0), some(3), some(40), some(200)][seed % 5]
    exclude, k = [some(290), None, some(30)][seed % 3], [10, 1, 150, 25][seed % 4]
    histories = [some(length) for length in (0, 1, 5, 30, 295, 300)]
    for history, found in zip(
        histories, recommender.on(shop.added).recommend(histories, k, exclude, among, filter_seen=True), strict=True
    ):
        offered = set(keys if among is None else among) - set(exclude or ()) - set(history)
        assert set(found) <= offered and len(set(found)) == len(found) == min(k, len(offered))


def test_an_answer_does_not_depend_on_the_rest_of_the_batch(recommender, shop, monkeypatch):
    rng = np.random.default_rng(0)
    histories = [rng.choice(shop.release.keys, length).tolist() for length in (1, 40, 0, 3, 20, 2, 7)]
    alone = [recommender.recommend([history])[0] for history in histories]
    monkeypatch.setattr(candidates, "CANDIDATES_AT_ONCE", 500)  # three histories
    assert recommender.recommend(histories) == alone


def test_a_saved_model_needs_no_other_folder_and_holds_no_pickle(recommender, shop, tmp_path):
    moved = recommender.on(shop.added)
    moved.save(tmp_path / "model")
    loaded = Recommender.load(tmp_path / "model")
    assert (loaded.name, loaded.recommend(HISTORIES)) == (moved.name, moved.recommend(HISTORIES))
    assert {path.suffix for path in (tmp_path / "model").iterdir()} == {".html", ".json", ".parquet", ".safetensors"}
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
        change = {"release": "0" * 12} if damage == "edited" else {"format_version": 3}
        (folder / "recommender.json").write_text(json.dumps(manifest | change))
    with pytest.raises(InputError, match="Upgrade sidmill" if damage == "newer" else "Restore the whole"):
        Recommender.load(folder)


def test_a_finished_fit_is_not_repeated_and_has_learnt_every_row(recommender, shop):
    params, tracker = parse({"recommender": {"epochs": 5}}), Steps()
    again = training.fit(shop.release, used(shop), Trainer(params, shop.folder / "model.work", [tracker]))
    assert (again.name, again.provenance.interactions, tracker.steps) == (recommender.name, 400 * 7, 0)


def test_fine_tuning_learns_the_new_log_in_one_short_run(recommender, shop, tmp_path):
    events = shop.events.with_columns(pl.col("item").str.replace("-0", "-9"))
    tuned = Recommender.fit(shop.added, shop.file("later", events), tmp_path / "model", previous=recommender)
    (run,) = (tmp_path / "model.work").glob("*/run.json")
    assert json.loads(run.read_bytes())["params"]["train"]["epochs"] == 1  # a fifth of the previous model's
    assert tuned._model.provenance.previous == recommender.name and share_in_next_group(tuned) > 0.9

    assert {*np.array(shop.added.keys)[tuned._model.items.new]} == {f"{group}-8" for group in range(30)}  # still unused

    def share_with_the_newly_used(model):
        return np.mean([f"{group + 2}-9" in keys for group, keys in enumerate(model.recommend(HISTORIES, 8))])

    assert share_with_the_newly_used(tuned) > share_with_the_newly_used(recommender.on(shop.added)) + 0.3


def test_ids_from_scratch_are_refused_and_get_a_fresh_model(recommender, shop, caplog, monkeypatch):
    monkeypatch.setattr(sidmill.commands.recommend.log, "propagate", True)
    renamed = shop.fit("renamed", shop.old, seed=1)
    with pytest.raises(InputError, match="another ID, so it does not follow from"):
        recommender.on(renamed)
    child = sidmill.add(shop.release, reassign=shop.release.keys)
    assert recommender.on(child).release == child.name and "so it will recommend less well" in caplog.text
    fresh = Recommender.fit(renamed, shop.log, previous=recommender, params={"recommender.epochs": 1})
    assert "as most items have another ID" in caplog.text and fresh._model.provenance.previous is None


def test_it_learns_from_orders_whether_users_come_back_and_a_request_chooses(recommender, shop):
    """Each user takes two staples of their own in every order, and one item by chance."""
    rng, keys = np.random.default_rng(0), np.array(shop.release.keys)
    staples = rng.permutation(keys).reshape(120, 2)
    rows = [
        (user, key, 1_700_000_000 + 86_400 * 7 * week + 60 * user)
        for user in range(120)
        for week in range(8)
        for key in (*staples[user], rng.choice(keys))
    ]
    events = pl.DataFrame(rows, ["user", "item", "timestamp"], orient="row")
    model = Recommender.fit(shop.release, events, params={"recommender.epochs": 1})
    timed = [[{"key": key, "time": time} for _, key, time in rows[24 * user :][:24]] for user in range(20)]
    for histories in (timed, [[event["key"] for event in history] for history in timed]):
        assert [{*found} for found in model.recommend(histories, 2)] == [{*each} for each in staples[:20]]
    mixed, unseen = (model.recommend(timed[:1], 30, scores=True, filter_seen=each)[0] for each in (False, True))
    own = {event["key"] for event in timed[0]}
    assert [key for key, _ in unseen[:10]] == [key for key, _ in mixed if key not in own][:10]
    assert not any(
        {*found} & {*history} for found, history in zip(recommender.recommend(HISTORIES), HISTORIES, strict=True)
    )


def test_the_shortest_log_gives_a_model_that_goes_by_content(shop):
    log = shop.file("short", pl.DataFrame({"user": [1, 1], "item": ["0-0", "0-1"]}))
    with pytest.raises(InputError, match='split "leave-one-out" leaves none'):
        Recommender.fit(shop.release, log, params={"prepare.split": "leave-one-out"})
    model = Recommender.fit(shop.release, log, params={"recommender.epochs": 1})
    assert in_groups(model.recommend([["9-0"]], 5)[0]).count(9) >= 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"histories": ["3-1", "4-1"]}, "Each history must be a list, not a str"),
        ({"histories": {"ann": ["3-1"]}}, "histories must be a list, not a dict"),
        ({"histories": [[7.0]]}, "not a float"),
        ({"histories": [[]], "among": "3-1"}, "among must be a list"),
        ({"histories": [[]], "k": 0}, "1 to 1,000"),
        ({"histories": [[]], "k": True}, "k is True"),
        ({"histories": [[]], "exclude": np.array([True, False])}, "not a bool"),
        ({"histories": [[]], "exclude": pl.Series(["3-1", None])}, "not a missing value"),
        ({"histories": [[]], "exclude": pd.DataFrame({"key": ["3-1"], "stock": [0]})}, "a table of 2 columns"),
        ({"histories": pl.DataFrame({"item": ["3-1", "4-1"]})}, "Each history must be a list, not a str"),
    ],
)
def test_a_wrong_question_gets_one_line(recommender, shop, arguments, message):
    with pytest.raises(InputError, match=message):
        recommender.recommend(**arguments)
    with pytest.raises(InputError, match=message):
        load_predictor(shop.folder / "model")(arguments)


TABLES = {
    "pandas": lambda values: pd.DataFrame({"item": values}),
    "Polars": lambda values: pl.DataFrame({"item": values}),
    "lazy": lambda values: pl.LazyFrame({"item": values}),
    "Arrow": lambda values: pl.DataFrame({"item": values}).to_arrow(),
    "Arrow column": lambda values: pl.DataFrame({"item": values}).to_arrow()["item"],
    "array": lambda values: np.array(values).reshape(len(values), -1),
}


@pytest.mark.parametrize("kind", TABLES)
def test_a_table_of_one_column_stands_for_its_list(recommender, shop, kind):
    table, histories = TABLES[kind], HISTORIES[:3]
    sold_out, market = recommender.recommend(histories, 5)[0], shop.release.keys[:60]
    expected = recommender.recommend(histories, 5, sold_out, market)
    assert not {*sold_out} & {*expected[0]}
    assert recommender.recommend(map(table, histories), 5, table(sold_out), table(market)) == expected
    predict = load_predictor(shop.folder / "model")
    question = {"histories": table(histories), "k": np.array(5), "exclude": table(sold_out), "among": table(market)}
    assert predict(question) == expected and predict(table(histories)) == recommender.recommend(histories)
    assert set(shop.release) - set(sidmill.add(shop.release, retire=table(sold_out))) == set(sold_out)


def test_mlflows_predictor_passes_over_no_argument(recommender, shop):
    predict = load_predictor(shop.folder / "model")
    with pytest.raises(InputError, match="a table of 2 columns"):
        predict(pd.DataFrame({"histories": [["3-1"]], "exclude": [["4-0"]]}))
    with pytest.raises(InputError, match="optionally k, exclude, among"):
        predict({"histories": [["3-1"]], "excluded": ["4-0"]})


def test_a_model_follows_a_prefix_level_that_grows_and_goes_back(shop):
    group = pl.col("key").str.split("-").list.first()
    model = {"kind": "rqkmeans", "codebook_sizes": [32, 8], "items_per_code": None, "prefix_columns": ["shelf"]}
    first = sidmill.fit(
        shop.old.with_columns(shelf=group.str.tail(1).is_in([*"02468"]).cast(str)), model=model, train={"epochs": 2}
    )
    grown = sidmill.add(first, shop.catalog.join(shop.old, "key", "anti").with_columns(shelf=group))
    assert [each.manifest["codebook_sizes"][0] for each in (first, grown)] == [16, 64]
    old = Recommender.fit(first, shop.log, params={"recommender.epochs": 1})
    assert len(old.on(grown).recommend([["3-9"]], 1000)[0]) == len(grown)
    assert old.on(grown).on(first).recommend(HISTORIES) == old.recommend(HISTORIES)
    tuned = Recommender.fit(grown, shop.log, previous=old)
    assert tuned._model.provenance.previous == old.name
    assert min(map(share_in_next_group, (old.on(grown), tuned, tuned.on(first)))) > 0.7


def test_no_source_holds_one_persons_trail(recommender, shop, tmp_path):
    params, models = parse({"prepare": {"split": "none"}, "recommender": {"epochs": 1}}), []
    for trail in (["3-8", "20-9", "11-8"], ["11-8", "3-8", "20-9"]):  # nobody else uses these, and one user often does
        events = pl.concat([shop.events, pl.DataFrame({"user": "z", "item": [*trail * 8, "5-1"]})])
        log = read_interactions(DataParams(interactions=str(shop.file("loner", events))), pl.Series(shop.added.keys))
        models.append(training.fit(shop.added, log, Trainer(params, tmp_path), recommender._model))
    for source in ("cooccurrence", "retriever", "factors", "affinity"):
        np.testing.assert_equal(*(each.arrays()[source] for each in models))


def test_a_model_of_format_1_keeps_its_name_and_loses_only_what_one_person_did(released_2, monkeypatch, tmp_path):
    def paired(recommender):
        arrays = recommender._model.arrays()["cooccurrence"]
        rows = np.concatenate([np.flatnonzero(arrays["sizes"]), arrays["neighbours"]])
        return set(recommender._model.items.table["key"].gather(rows))

    old, loner = Recommender.load("recommender"), {f"k{n}" for n in range(150, 156)}
    stored = json.loads((released_2 / "recommended.json").read_bytes())
    old.save(tmp_path / "again")
    again = Recommender.load(tmp_path / "again")
    assert old.name == again.name == json.loads((released_2 / "recommender/recommender.json").read_bytes())["name"]
    assert old.recommend(stored["histories"], scores=True) == again.recommend(stored["histories"], scores=True)
    assert paired(old) == paired(old.on(sidmill.add("child", "grown.parquet"))) != set() == paired(old) & loner
    assert old._model.ranker.arrays["new_item_bonus"] == pytest.approx(np.log(2.5))

    monkeypatch.setattr("sidmill.migrate.recommender.FEWEST_INTERACTIONS", 0)
    whole = Recommender.load("recommender")
    assert paired(whole) & loner and whole.recommend(stored["histories"]) == stored["keys"]


def test_an_edited_model_of_format_1_is_refused(released_2, tmp_path):
    manifest = shutil.copytree("recommender", tmp_path / "edited") / "recommender.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_bytes()) | {"release": "0" * 12}))
    with pytest.raises(InputError, match="Restore the whole"):
        Recommender.load(manifest.parent)


def test_scores_come_with_the_same_keys_and_fall(recommender, shop):
    moved, histories, among = recommender.on(shop.added), [["3-1"], []], ["4-1", "4-9", "9-2"]
    scored = moved.recommend(histories, 5, among=among, scores=True)
    assert [[key for key, _ in each] for each in scored] == moved.recommend(histories, 5, among=among)
    assert all(each == sorted(each, key=lambda pair: -pair[1]) and len(each) == 3 for each in scored)


def test_the_bonus_gives_new_items_their_share_of_the_first_places():
    """New items are a tenth of the candidates, and alike but for a score that is 2 lower."""
    rng, weights = np.random.default_rng(0), ranker.Ranker.learn({"score": 1.0}, [], Trainer(parse({}), Path()))
    new, every = rng.random((1000, 100)) < 0.1, np.ones((1000, 100), bool)
    choices = ranker.Choices((rng.standard_normal(new.shape) - 2 * new)[..., None], every, every, new, new, every[:, 0])
    assert weights._bonus(choices, 0.1) == pytest.approx(2, abs=0.15) and weights._bonus(choices, 0) == 0


def test_a_pair_counts_by_what_swapping_it_would_do_to_ndcg_and_an_empty_place_is_in_none():
    scores, chosen = torch.tensor([[1.0, ranker.NEVER, 3.0, 0.0]]), torch.tensor([[1.0, 0, 0, 0]])
    up, down = 1 - 1 / np.log2(3), 1 / np.log2(3) - 1 / 2  # the chosen item is second of three
    expected = (up * np.log1p(np.exp(3 - 1)) + down * np.log1p(np.exp(0 - 1))) / (up + down)
    assert ranker.pairs_loss(scores, chosen, torch.ones(1)).item() == pytest.approx(expected)
    assert ranker.pairs_loss(scores, 0 * chosen, torch.ones(1)) == 0


def test_divergence_names_the_rate_that_the_user_set(recommender, shop, tmp_path, monkeypatch):
    for previous in (None, recommender):
        with pytest.raises(InputError, match=r"Lower recommender\.lr \(now 1e\+30\),"):
            Recommender.fit(shop.release, shop.log, previous=previous, params={"recommender.lr": 1e30})
    with pytest.raises(InputError, match=r"Lower recommender\.audit\.lr \(now 1e\+30\),"):
        audit_ids(shop.release.ids, used(shop), parse({"recommender.audit.lr": 1e30}), tmp_path)
    forward = ranker.Network.forward
    monkeypatch.setattr(ranker.Network, "forward", lambda self, features: forward(self, features * np.nan))
    with pytest.raises(InputError, match=r"Lower recommender\.lr \(now 0\.01\),"):
        Recommender.fit(shop.release, shop.log, params={"recommender.epochs": 1})


def test_an_unrelated_release_is_refused(recommender, shop):
    with pytest.raises(InputError, match=r"has codebooks \[8, 8, 8\]"):
        recommender.on(shop.fit("narrow", shop.old, (8, 8, 8)))
    with pytest.raises(InputError, match="none of the items"):
        recommender.on(shop.fit("strange", shop.old.with_columns(key="x" + pl.col("key"))))
