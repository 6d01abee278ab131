import json

import polars as pl
import pytest
from fastapi.testclient import TestClient
from typer.testing import CliRunner

from sidmill import InputError
from sidmill.cli import app
from sidmill.serving.app import create_app
from sidmill.serving.following import Follower


def run(*words):
    return CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)


def point(link, folder):
    link.with_name("draft").symlink_to(folder)
    link.with_name("draft").replace(link)


def test_fit_again_finds_its_model_and_refuses_to_replace_it(recommender, shop):
    words = ["recommender", "fit", shop.folder / "release", "--interactions", shop.log, "--out", shop.folder / "model"]
    assert f"Recommender {recommender.name}: 240 items" in run(*words, "--set", "recommender.epochs=5").stdout
    with pytest.raises(InputError, match="holds another recommender"):
        run(*words)


def test_a_history_gets_keys_and_titles_and_hears_of_unknown_keys(recommender, shop):
    words = ["recommend", shop.folder / "model", "--release", shop.folder / "added", "--history", "3-1", "?", "4-9"]
    result, (expected,) = run(*words, "--top", 3), recommender.on(shop.added).recommend([["3-1", "4-9"]], 3)
    assert result.stdout.splitlines() == [f"{key}\tItem {key}" for key in expected]
    assert "Passed over 1 key(s)" in result.stderr
    assert json.loads(run(*words, "--top", 3, "--json").stdout)["keys"] == expected


def test_each_user_of_a_log_gets_rows_under_their_own_name(recommender, shop, tmp_path):
    (tmp_path / "log.csv").write_text("user,item,timestamp\n007,9-1,5\nann,20-3,1\n007,8-1,2\n")
    out = tmp_path / "out.parquet"
    run("recommend", shop.folder / "model", "--interactions", tmp_path / "log.csv", "--out", out, "--top", 2)
    events = [[{"key": "8-1", "time": 2}, {"key": "9-1", "time": 5}], [{"key": "20-3", "time": 1}]]
    first, second = recommender.recommend(events, 2, scores=True)
    keys, scores = map(list, zip(*first, *second, strict=True))
    expected = {"user": ["007", "007", "ann", "ann"], "rank": [1, 2, 1, 2], "key": keys}
    assert pl.read_parquet(out).to_dict(as_series=False) == expected | {"score": pytest.approx(scores, abs=1e-4)}
    assert pl.read_parquet_metadata(out)["recommender"] == recommender.name


def test_the_command_filters_for_each_user_whatever_the_size_of_its_blocks(recommender, shop, tmp_path, monkeypatch):
    stock = shop.old.select(SKU="key", **{"In stock": pl.col("key").str.contains("-[0-5]")}, Price=pl.int_range(240))
    stock.write_csv(tmp_path / "stock.csv")
    shop.events.head(70).write_csv(tmp_path / "log.csv")
    words = ["recommend", shop.folder / "model", "--interactions", tmp_path / "log.csv", "--details", "--top", 4]
    words += ["--catalog", tmp_path / "stock.csv", "--where", "in_stock=yes", "--where", "price>=80", "--slot", "new"]
    run(*words, "--out", tmp_path / "all.parquet")
    whole = pl.read_parquet(tmp_path / "all.parquet")
    assert whole.columns == ["user", "rank", "key", "score", "title", "reason", "because"] and len(whole) == 40
    assert {*whole["key"]} <= {*stock.filter("In stock", pl.col("Price") >= 80)["SKU"]}

    monkeypatch.setattr("sidmill.commands.recommend_all.USERS_AT_ONCE", 3)
    sent = whole.filter(user="u004", rank=1).select("user", item="key")
    sent.vstack(pl.DataFrame({"user": "nobody", "item": whole["key"][0]})).write_csv(tmp_path / "sent.csv")
    run(*words, "--out", tmp_path / "rest.parquet", "--exclude-by-user", tmp_path / "sent.csv")
    rest = pl.read_parquet(tmp_path / "rest.parquet")
    changed = whole.join(rest, ["user", "key"], "anti")
    assert len(rest) == 40 and {*changed["user"]} == {"u004"} and sent["item"][0] in changed["key"]


@pytest.mark.parametrize("where", [["price"], ["price>3"], ["price<=low"], ["a==1"], ["price=1", "price>=2"]])
def test_a_condition_that_is_misspelt_is_refused(where):
    with pytest.raises(InputError, match="--where"):
        run("recommend", "model", "--history", *(f"--where={each}" for each in where))


def test_diff_compares_two_recommenders(recommender, shop, tmp_path):
    recommender.on(shop.added).save(tmp_path / "newer")
    same = json.loads(run("diff", shop.folder / "model", shop.folder / "model", "--json").stdout)
    assert (same["lists_unchanged"], same["popular_unchanged"], same["added"]) == (1, 1, 0)
    moved = json.loads(run("diff", shop.folder / "model", tmp_path / "newer", "--json").stdout)
    assert (moved["added"], moved["common"], moved["popular_unchanged"]) == (60, 240, 1)
    assert 0.4 < moved["lists_unchanged"] < 1
    text = run("diff", shop.folder / "model", tmp_path / "newer").stdout
    assert "60 added" in text and f"Recall@10 {recommender.metrics['model']['recall_10']:.4f}" in text
    with pytest.raises(InputError, match="not a recommender"):
        run("diff", shop.folder / "release", shop.folder / "model")


@pytest.mark.parametrize(
    "words",
    [
        [],
        ["3-1"],
        ["--interactions", "log.csv"],
        ["--history", "--out", "out.parquet"],
        ["--interactions", "log.csv", "--out", "out.csv"],
        ["--interactions", "log.parquet", "--out", "log.parquet"],
    ],
)
def test_flags_that_do_not_go_together_are_refused(words):
    with pytest.raises(InputError, match="parquet"):
        run("recommend", "model", *words)


def test_the_route_answers_as_the_model_does(recommender, shop):
    client = TestClient(create_app(Follower(shop.folder / "release", shop.folder / "model")))
    question = {"histories": [["3-1", "?"], [], [12]], "k": 3, "exclude": ["4-0"], "among": shop.release.keys[:50]}
    assert client.post("/recommend", json=question).json() == {
        "release": shop.release.name,
        "recommender": recommender.name,
        "recommendations": recommender.recommend(**question),
        "unknown": 2,
        "fallbacks": 2,
        "short": 0,
    }
    events = [[{"key": "3-1", "time": 1717113600}, {"key": "3-2", "type": "return"}], ["5-1"]]
    slot = {"histories": events, "slot": "similar", "exclude": [[], ["5-2"]], "per_prefix": 3, "details": True}
    assert client.post("/recommend", json=slot).json()["details"] == [
        [each._asdict() for each in found] for found in recommender.recommend(**slot)
    ]
    for wrong in ({"histories": ["3-1"]}, {"histories": [[]], "k": 0}, {"histories": [[]] * 1001}, {"history": []}):
        assert client.post("/recommend", json=wrong).status_code == 422
    assert client.post("/recommend", json={"histories": [[]] * 21, "k": 1000, "details": True}).status_code == 422
    for wrong in ({"k": True}, {"exclude": [True]}, {"exclude": [["4-0"]]}, {"among": {"item": ["4-0"]}}):
        assert client.post("/recommend", json=question | wrong).status_code == 422
    reply = TestClient(create_app(Follower(shop.folder / "release"))).post("/recommend", json=question)
    assert reply.status_code == 404 and "--recommender" in reply.json()["error"]


@pytest.mark.parametrize("first", ["release", "model"])
def test_two_links_are_swapped_as_one_whichever_moves_first(recommender, shop, tmp_path, first):
    newer = recommender.on(shop.added)
    newer.save(tmp_path / "newer")
    targets = {"release": shop.folder / "added", "model": tmp_path / "newer"}
    for name in targets:
        point(tmp_path / name, shop.folder / name)
    follower = Follower(tmp_path / "release", tmp_path / "model")
    client = TestClient(create_app(follower))

    def after_moving(name):
        point(tmp_path / name, targets.pop(name))
        follower.look()
        reply = client.post("/recommend", json={"histories": [[]]}).json()
        return reply["release"], reply["recommender"], bool(client.get("/health").json()["refused"])

    assert after_moving(first) == (shop.release.name, recommender.name, True)
    assert after_moving(*targets) == (shop.added.name, newer.name, False)


def test_the_server_follows_the_stock_and_keeps_the_last_sound_table(recommender, shop, tmp_path):
    point(tmp_path / "release", shop.folder / "release")
    (stock := tmp_path / "stock.csv").write_text("sku,in_stock\n4-1,true\n4-2,false\n")
    follower = Follower(tmp_path / "release", shop.folder / "model", catalog=stock)
    client = TestClient(create_app(follower))

    def after_a_look():
        follower.look()
        reply = client.post("/recommend", json={"histories": [["3-1"]], "where": {"in_stock": True}}).json()
        return sorted(*reply["recommendations"]), reply["short"], bool(client.get("/health").json()["refused"])

    assert after_a_look() == (["4-1"], 1, False)
    stock.write_text("sku,in_stock\n4-1,false\n4-2,true\n4-9,true\n")
    assert after_a_look() == (["4-2"], 1, False)
    stock.write_text("")
    assert after_a_look() == (["4-2"], 1, True)
    point(tmp_path / "release", shop.folder / "added")
    assert after_a_look() == (["4-2", "4-9"], 1, True)
    stock.write_text("sku,in_stock\n4-3,true\n")
    assert after_a_look() == (["4-3"], 1, False)
    assert client.post("/recommend", json={"histories": [[]], "where": "in_stock = 1"}).status_code == 422


def test_a_plain_model_folder_is_put_on_each_new_release(recommender, shop, tmp_path):
    point(tmp_path / "release", shop.folder / "release")
    follower = Follower(tmp_path / "release", shop.folder / "model")
    point(tmp_path / "release", shop.folder / "added")
    follower.look()
    reply = TestClient(create_app(follower)).post("/recommend", json={"histories": [["3-1"]], "among": ["4-9"]})
    assert reply.json()["recommendations"] == [["4-9"]]
