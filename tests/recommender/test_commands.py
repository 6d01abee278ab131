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
    first, second = recommender.recommend([["8-1", "9-1"], ["20-3"]], 2)
    expected = {"user": ["007", "007", "ann", "ann"], "rank": [1, 2, 1, 2], "key": first + second}
    assert pl.read_parquet(out).to_dict(as_series=False) == expected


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
    }
    for wrong in ({"histories": ["3-1"]}, {"histories": [[]], "k": 0}, {"histories": [[]] * 1001}, {"history": []}):
        assert client.post("/recommend", json=wrong).status_code == 422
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


def test_a_plain_model_folder_is_put_on_each_new_release(recommender, shop, tmp_path):
    point(tmp_path / "release", shop.folder / "release")
    follower = Follower(tmp_path / "release", shop.folder / "model")
    point(tmp_path / "release", shop.folder / "added")
    follower.look()
    reply = TestClient(create_app(follower)).post("/recommend", json={"histories": [["3-1"]], "among": ["4-9"]})
    assert reply.json()["recommendations"] == [["4-9"]]
