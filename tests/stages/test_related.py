"""Queries and related pairs: how they are read, what they do to the IDs, and that held-out queries stay unseen."""

import json
import logging

import numpy as np
import polars as pl
import pytest

import sidmill
from sidmill import InputError
from sidmill.catalog.items import Catalog
from sidmill.catalog.related import read_queries, read_related
from sidmill.catalog.split import TEST, TRAIN
from sidmill.embed.texts import embed
from sidmill.evaluate.queries import query_figures
from sidmill.params import parse
from sidmill.params.data import DataParams, EncoderParams
from sidmill.release.scratch import scratch_ids
from sidmill.stages.prepare import prepare

KEYS = Catalog(pl.Series(["a", "b", "c", "d"]))
QUICK = {"model.kind": "rqkmeans", "model.codebook_sizes": [12, 8, 16], "train.epochs": 1, "runtime.progress": False}
ITEMS = 480


def rows_of(tmp_path, text, name="queries"):
    (tmp_path / "file.csv").write_text(text)
    rows = {"queries": read_queries, "related": read_related}[name](DataParams(**{name: tmp_path / "file.csv"}), KEYS)
    return sorted(zip(KEYS.keys.gather(rows["item"]), rows["weight"], strict=True))


@pytest.mark.parametrize(
    ("column", "cells", "kept"),
    [
        ("relevance", [3, 2, 1.33, 1], {"a": 3, "b": 2}),
        ("grade", [2, 1, 0, -1], {"a": 2, "b": 1}),
        ("grade", [3, 2, 2, 3], {"a": 3, "b": 2, "c": 2, "d": 3}),
        ("esci_label", "ESCI", {"a": 1, "b": 0.5}),
        ("Label", ["Irrelevant", "Exact", "Partial", "not relevant"], {"b": 1, "c": 0.5}),
        ("clicks", [900, 1, 0, '"2,5"'], {"a": 900, "b": 1, "d": 2.5}),
    ],
)
def test_a_low_grade_is_left_out_and_a_low_count_is_not(tmp_path, column, cells, kept):
    lines = "".join(f"saw,{key},{cell}\n" for key, cell in zip("abcd", cells, strict=True))
    assert dict(rows_of(tmp_path, f"Search Term,product_id,{column}\n{lines}")) == kept


def test_repeats_add_up_or_average_and_what_is_dropped_is_said(tmp_path, caplog):
    caplog.set_level(logging.INFO, "sidmill")
    assert rows_of(tmp_path, "query,sku\nSaw,a\n saw ,a\nsaw,b\nsaw,x\n") == [("a", 2), ("b", 1)]
    assert rows_of(tmp_path, "query,sku,grade\nsaw,a,3\nsaw,a,2\nsaw,b,2\nsaw,b,0\n") == [("a", 2.5)]
    assert "left out 1 of 4 rows" in caplog.text and "Left out 1 with a grade under 1.5" in caplog.text
    assert rows_of(tmp_path, "from,why,to,weight\na,x,b,2\nb,x,a,1\nc,y,d,0\n", "related") == [("a", 3), ("b", 3)]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("queries", "words,item\nsaw,a\n", "named like query"),
        ("queries", "query,item,count\nsaw,a,2\nsaw,b,many\n", 'line 3: "many" in column "count"'),
        ("queries", 'query,item,count\nsaw,a,"1,200"\n', "neither a number"),
        ("queries", "query,item,grade\nsaw,a,0\n", "every row has a weight of 0"),
        ("queries", "query,item\nsaw,x\n", "no item is in the catalog"),
        ("queries", "query,item\n,a\nsaw,b\n", "line 2: the query"),
        ("related", "a,b\nc,d\n", "Give it a header"),
        ("related", "one,two,three\na,b,c\n", "two columns"),
    ],
)
def test_a_bad_file_is_refused_in_a_line(tmp_path, name, text, message):
    with pytest.raises(InputError, match=message):
        rows_of(tmp_path, text, name)


@pytest.fixture(scope="module")
def folder(tmp_path_factory, table):
    """Each query and pair keeps to one of 12 kinds of item, which have nothing to do with content."""
    folder, rng = tmp_path_factory.mktemp("related"), np.random.default_rng(0)
    vectors = rng.standard_normal((ITEMS, 32))
    table(range(ITEMS), vectors).rename(folder / "items.parquet")
    rows = [(f"private {n} <a_1>", item * 12 + n % 12) for n in range(400) for item in rng.choice(40, 6, replace=False)]
    queries = pl.DataFrame(rows, ["query", "item"], orient="row")
    queries.write_csv(folder / "queries.csv")
    queries.select("item", other=pl.col("item").shift().over("query")).drop_nulls().write_csv(folder / "pairs.csv")
    queries.select(user="query", item="item").write_csv(folder / "log.csv")
    sidmill.fit(folder / "items.parquet", params=QUICK, data={"queries": folder / "queries.csv"}).save(folder / "v1")
    return folder


def prepared(folder, catalog="items.parquet", **files):
    return prepare(parse({"data": {name: str(folder / file) for name, file in {"path": catalog, **files}.items()}}))


def test_queries_and_pairs_bring_their_items_under_one_prefix(folder, run):
    for name, data in {"plain": {}, "paired": {"related": folder / "pairs.csv"}}.items():
        sidmill.fit(folder / "items.parquet", params=QUICK, data=data).save(folder / name)

    def recall(path):
        found = json.loads(run("audit", folder / path, "--queries", folder / "queries.csv", "--json"))["queries"]
        assert "query_recall" not in found["test"]  # there is no text encoder
        return found["test"]["same_query_recall"]

    assert recall("plain") < 0.3  # chance is 100 / 480
    assert min(recall("v1"), recall("paired")) > 0.5
    assert recall("v1/index.json") == recall("v1")
    assert "same-query recall" in run("audit", folder / "v1", "--queries", folder / "queries.csv")


def test_neither_held_out_queries_nor_the_order_of_rows_change_the_vectors(folder):
    keys = Catalog(pl.Series(map(str, range(ITEMS))))
    rows = read_queries(DataParams(queries=folder / "queries.csv"), keys)
    rows = rows.select("query", item=pl.when(role=TRAIN).then("item").otherwise(0))
    rows.sample(fraction=1, shuffle=True, seed=0).write_csv(folder / "other.csv")
    pl.read_parquet(folder / "items.parquet").reverse().write_parquet(folder / "reversed.parquet")
    first = prepared(folder, queries="queries.csv")
    np.testing.assert_array_equal(prepared(folder, queries="other.csv").vectors, first.vectors)
    turned = prepared(folder, "reversed.parquet", queries="other.csv")
    np.testing.assert_allclose(turned.vectors[::-1], first.vectors, atol=1e-4)


def test_each_file_counts_beside_the_others_and_has_a_hash(folder):
    files = {"interactions": "log.csv", "queries": "queries.csv", "related": "pairs.csv"}
    every = prepared(folder, **files)
    for name in files:
        without = prepared(folder, **{other: file for other, file in files.items() if other != name})
        assert abs(without.vectors - every.vectors).max() > 0.05
        assert name in every.inputs and name not in without.inputs
    assert not {"queries", "related"} & DataParams().model_dump().keys()


def test_a_release_of_queries_is_retrained_added_to_and_holds_no_query(folder, table):
    parent, files = sidmill.load(folder / "v1"), {"related": folder / "pairs.csv"}
    assert not any(b"private" in parent.file(name) for name in parent.manifest["files"])
    child = sidmill.fit(folder / "items.parquet", previous=parent, params=QUICK, data=files)
    assert child.metrics["unchanged"] >= 0.95
    added = sidmill.add(child, table(["new"], np.ones((1, 32))))
    assert added["new"][0] == child.encode(np.ones(32))[0]  # no query has it, so its content decides
    log = prepared(folder, interactions="log.csv").interactions
    assert len(np.unique(scratch_ids(parent, log), axis=0)) == ITEMS


def test_the_export_holds_out_the_queries_that_the_ids_have_not_seen(folder, run):
    release, given = sidmill.load(folder / "v1"), folder / "queries.csv"
    run("export", folder / "v1", "--format", "sft", "--out", folder / "sft", "--queries", given)
    parts = {name: pl.read_parquet(folder / f"sft/{name}.parquet") for name in ("train", "validation", "test")}
    assert sum(part["prompt"].n_unique() for part in parts.values()) == 400
    assert all(row["completion"] == "".join(release.tokens(row["key"])) for row in parts["test"].iter_rows(named=True))
    assert parts["test"]["prompt"].str.contains(r"^Query: private \d+ < a_1>\nID:$").all()
    learnt = parts["train"].select(query=pl.col("prompt").str.extract(r"(private \d+)") + " <a_1>", item="key")
    learnt.write_csv(folder / "learnt.csv")
    assert prepared(folder, queries="learnt.csv").inputs == release.manifest["inputs"]
    run(
        "export", folder / "v1", "--format=sft", "--out", folder / "all", "--queries", given, "--set=prepare.split=none"
    )
    assert [len(pl.read_parquet(path)) for path in (folder / "all").iterdir()] == [2400]


def test_a_querys_text_pulls_the_one_item_that_answers_it(tmp_path, small_encoder):
    pl.DataFrame({"key": list("abcd"), "title": ["a b", "c", "d e f", "g"]}).write_csv(tmp_path / "items.csv")
    (tmp_path / "queries.csv").write_text("query,key\nx y z,b\n")
    data = {"path": str(tmp_path / "items.csv"), "queries": tmp_path / "queries.csv"}
    found = prepare(parse({"data": data, "encoder": {"name": str(small_encoder)}}))
    query = embed(["x y z"], EncoderParams(name=str(small_encoder)), query=True)[0]
    mean = found.content.mean(0)
    assert (found.vectors[1] - mean) @ (query - mean) > (found.content[1] - mean) @ (query - mean)
    np.testing.assert_allclose(found.vectors[[0, 2, 3]], found.content[[0, 2, 3]], atol=1e-6)


def test_query_recall_is_the_mean_over_lots_of_a_search_by_prefix():
    rng = np.random.default_rng(0)
    codes, asked = rng.integers([3, 2, 9], size=(700, 3)), rng.integers([4, 2, 9], size=(20, 3))
    group = np.sort(np.r_[np.arange(20), rng.integers(20, size=80)])
    rows = pl.DataFrame({"group": group, "query": group.astype(str), "item": rng.permutation(700)[:100], "role": TEST})
    shared = (codes[None] == asked[:, None]).cumprod(2).sum(2)
    ranks = (-shared + rng.random((100, 1, 700))).argsort().argsort()
    found = (ranks[:, group, rows["item"]] < 100).mean(0)
    expected = np.mean([found[group == each].mean() for each in range(20)])
    figures = query_figures(rows, codes, lambda texts: asked[texts.cast(int)])
    assert figures["test"]["query_recall"] == pytest.approx(expected, abs=0.01)
    assert figures["train"] == {"queries": 0}
