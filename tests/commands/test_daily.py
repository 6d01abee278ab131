"""Edits without training, the guard on retiring, and prefix columns."""

import json
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
import torch
from typer.testing import CliRunner

import sidmill
from sidmill import InputError
from sidmill.cli import app
from sidmill.commands.lookup import Finder
from sidmill.release.content import stored_content

TREE = {"model.prefix_columns": ["market", "category"], "model.codebook_sizes": [12, 12], "train.epochs": 2}


def reasons(release):
    return dict(release.table("migration").select("key", "reason").rows())


def counts(release):
    return [release.metrics[name] for name in ("added", "retired", "edited", "moved")]


@pytest.fixture(scope="module")
def items(clustered):
    keys = [f"{number:03}" for number in range(300)]
    return pl.DataFrame({"id": keys, "title": [f"Item {key}" for key in keys], "embedding": clustered(300)})


@pytest.fixture(scope="module")
def first(fit, items):
    return fit(items[:290])


def test_one_command_adds_edits_retires_and_reassigns(first, items, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first.save("v1")
    pl.concat([items[:1], items[1:2].with_columns(title=pl.lit("Renamed")), items[290:]]).write_parquet("new.parquet")
    (tmp_path / "gone.txt").write_bytes(b"\xef\xbb\xbf005\r\n006\r\n")
    arguments = "add v1 new.parquet --retire @gone.txt --retire 007 --reassign 008 --out v2"
    printed = CliRunner().invoke(app, arguments.split()).output
    assert "10 added, 3 removed, 287 in both (1 edited)" in printed
    second = sidmill.load("v2")
    assert counts(second) == [10, 3, 1, 1]
    assert second.table("items")["title"][:3].to_list() == ["Item 000", "Renamed", "Item 002"]
    assert {key for key in second if key in first and second[key] != first[key]} == {"008"}
    assert second["008"][0] == first["008"][0]
    assert second["008"] not in map(first.__getitem__, first)
    assert [reasons(second)[key] for key in ("005", "008", "295")] == ["retired", "reassigned", "added"]
    kept, before = stored_content(second).vectors, stored_content(first).vectors
    assert (len(kept), kept[second.keys.index("009")].tolist()) == (297, before[9].tolist())
    assert sidmill.add(second, retire=["005"]) is second
    assert sidmill.add(second, items[5:6])["005"] == first["005"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "give items"),
        ({"retire": [5]}, 'retire: key "5" .* "005" but for leading zeros'),
        ({"retire": "005", "reassign": "005"}, "both"),
        ({"retire": [f"{number:03}" for number in range(290)]}, "every item"),
        ({"reassign": ["005"], "params": {"release.pinned": ["005"]}}, "may not move"),
    ],
)
def test_what_add_cannot_do_is_refused(options, cause, first):
    with pytest.raises(InputError, match=cause):
        sidmill.add(first, **options)


def test_items_rewritten_as_other_products_move_when_asked(fit, first, items):
    others = [int(np.flatnonzero(first.ids[:, 0] != first.ids[row, 0])[row]) for row in range(20)]
    rewritten = items[:290].with_columns(items["embedding"].gather([*others, *range(20, 290)]))
    assert counts(sidmill.add(first, rewritten)) == [0, 0, 20, 0]
    asked = {"release.reassign_edited": True, "release.max_churn": 0}
    for moved in (sidmill.add(first, rewritten, params=asked), fit(rewritten, asked, previous=first)):
        assert counts(moved) == [0, 0, 20, 20]
        assert (moved.ids[:20, 0] == first.ids[others, 0]).mean() >= 0.9


def test_retiring_much_of_a_catalog_needs_the_users_word(fit, first, items):
    dashed = items[:290].with_columns(pl.col("id").str.replace("^0", "0-"))
    with pytest.raises(InputError, match=r'lacks 100 of the 290 .* resemble old ones, as "0-00" does "000".* to 0\.35'):
        fit(dashed, previous=first)
    allowed = {"release.max_retired": 0.35, "release.max_churn": 0}
    assert counts(fit(dashed, allowed, previous=first)) == [100, 100, 0, 0]


def test_add_reads_the_columns_that_the_release_was_read_by(fit, small_encoder):
    frame = pl.DataFrame({"id": range(8), "ref": list("abcdefgh"), "title": list("stuvwxyz"), "brand": "b"})
    columns = {"data.key_column": "ref", "data.text_columns": "title", "model.codebook_sizes": [2, 8]}
    release = fit(frame, columns | {"encoder.name": str(small_encoder)})
    assert sidmill.add(release, frame) is release


def check_tree(release, catalog):
    """The leading tokens name each item's own values, and no two items share an ID."""
    markets, categories = (level["values"] for level in release.manifest["prefixes"])
    found = {key: (markets[release[key][0]], categories[release[key][1]]) for key in release}
    assert found == {
        str(key): (market, category) for key, market, category in catalog.select("id", "market", "category").rows()
    }
    assert len(set(map(tuple, release.ids.tolist()))) == len(catalog)


def test_prefixes_stay_pure_through_ten_rounds_of_edits_and_retrains(fit, clustered):
    rng, pool = np.random.default_rng(0), clustered(600)

    def drawn(keys, categories):
        columns = {"market": rng.choice(["uk", "us"], len(keys)), "category": rng.integers(categories, size=len(keys))}
        frame = pl.DataFrame({"id": keys, **columns, "embedding": pool[rng.integers(600, size=len(keys))]})
        return frame.cast({"category": pl.String})

    catalog, gone = drawn(np.arange(300), 4), []
    release = fit(catalog, TREE)  # more items than the codebooks alone could name
    for turn in range(10):
        edited, leaving = np.split(rng.choice(catalog["id"], 20, replace=False), 2)
        changes = drawn(np.r_[edited, gone[:3], 300 + 10 * turn + np.arange(10)].astype(int), 5 + 3 * turn)
        catalog = pl.concat([catalog.filter(~pl.col("id").is_in([*edited, *leaving])), changes])
        before, gone = release, list(leaving)
        if turn % 2:
            release = fit(catalog, TREE | {"release.max_churn": 0.02}, previous=before)
        else:
            release = sidmill.add(before, changes, retire=leaving)
        check_tree(release, catalog)
        regrouped = {key for key in release if key in before and release[key][:2] != before[key][:2]}
        assert regrouped == {key for key, reason in reasons(release).items() if reason == "regrouped"} != set()
        assert release.metrics["moved"] - len(regrouped) <= (6 if turn % 2 else 0)
        retired = release.table("retired").select("a", "b", "c", "d").rows()
        assert not {*retired} & {release[key] for key in release}


def test_a_release_with_prefixes_is_exported_searched_and_encoded(fit, items, tmp_path):
    catalog = items.with_columns(market=pl.lit("uk"), category=pl.Series(["Hats", "Bags", None] * 100))
    release = fit(catalog, TREE, out=tmp_path / "v1")
    assert release.manifest["codebook_sizes"] == [16, 16, 12, 12]
    assert release.manifest["prefixes"][1] == {"column": "category", "values": ["", "Bags", "Hats"], "size": 16}
    CliRunner().invoke(
        app, ["export", str(tmp_path / "v1"), "--format", "hf-tokens", "--out", str(tmp_path / "tokens.json")]
    )
    assert json.loads((tmp_path / "tokens.json").read_text())[::16][:3] == ["<a_0>", "<b_0>", "<c_0>"]
    vocabulary = {token: number for number, token in enumerate(json.loads((tmp_path / "tokens.json").read_text()))}
    trie = sidmill.Trie(release, SimpleNamespace(get_vocab=lambda: vocabulary))
    assert sorted(trie(0, torch.tensor([vocabulary["<a_0>"]]))) == [vocabulary[f"<b_{code}>"] for code in range(3)]
    assert Finder(release).under("0,2", 1)["items"] == 100

    nearest = release.table("items").select("^nearest_.$").to_numpy()[:2].tolist()
    assert release.encode(catalog[:2].to_pandas()).tolist() == nearest
    answer = Finder(release).encode(None, catalog["embedding"][:1].to_list(), [["uk", "Hats"]])
    assert answer["results"][0]["codes"] == nearest[0]
    with pytest.raises(InputError, match="start with the prefix columns"):
        release.encode(catalog["embedding"].to_numpy())
    with pytest.raises(InputError, match="has no value 'Shoes'"):
        release.encode(catalog[:1].with_columns(category=pl.lit("Shoes")))
    with pytest.raises(InputError, match="there are 100 under one prefix"):
        fit(catalog, TREE | {"model.codebook_sizes": [8, 8]})
