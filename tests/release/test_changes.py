import json

import numpy as np
import polars as pl
import pytest
from typer.testing import CliRunner

import sidmill
from sidmill.catalog import items as reading
from sidmill.cli import app
from sidmill.errors import InputError
from sidmill.release.changes import changes
from sidmill.release.diff import diff
from sidmill.stages.identity import changed_since, input_hashes
from tests.releases import TINY

QUICK = {"model": TINY, "train": {"epochs": 1}}


def catalog(keys, seed=0):
    """Every title has over 120 characters."""
    titles = [f"{'é' * 130} {key}" for key in keys]
    vectors = np.random.default_rng(seed).normal(size=(100, 8))[list(keys)]
    return pl.DataFrame({"key": list(map(str, keys)), "title": titles, "embedding": vectors})


@pytest.fixture(scope="module")
def cut():
    """A release whose titles were cut at 120 characters, as earlier versions cut them."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reading, "TITLE_CHARACTERS", 120)
        return sidmill.fit(catalog(range(40)), **QUICK)


def test_a_title_that_only_gets_its_end_back_is_not_edited(cut):
    items = catalog(range(40))
    for whole in (sidmill.add(cut, items), sidmill.fit(items, previous=cut, release={"max_churn": 0})):
        table = whole.table("items").with_columns(items["key"])
        assert table["title"].equals(items["title"])
        assert whole.metrics["edited"] == diff(cut, whole)["edited"] == diff(whole, cut)["edited"] == 0
        assert changes(whole).is_empty()
        assert whole.manifest["inputs"] == cut.manifest["inputs"]
        assert not changed_since(cut, table, input_hashes(table))


def test_an_edit_to_the_end_of_a_whole_title_is_noticed(cut):
    whole = sidmill.add(cut, catalog(range(40)))
    later = sidmill.add(whole, catalog([7]).with_columns(pl.col("title") + "!"))
    assert changes(later).select("key", "reason", "old_title").rows() == [("7", "kept", f"{'é' * 130} 7")]
    table = later.table("items").with_columns(later.table("ids")["key"])
    assert changed_since(whole, table, input_hashes(table)) == {"texts"}


def test_every_change_along_a_lineage_is_told_and_counted_as_diff_counts_it(cut):
    rng, old, ever = np.random.default_rng(0), cut, {}
    for night in range(6):
        ever |= {"".join(old.tokens(key)): key for key in old}
        keys = rng.permutation(old.keys).tolist()
        given = catalog(rng.choice(60, 8, replace=False), seed=night % 2)
        new = sidmill.add(old, given, retire=keys[:3], reassign=keys[3:6])
        table, found = changes(new), diff(old, new)
        assert found["moved"] == len(table.drop_nulls(["old_id", "new_id"]))
        assert found["removed"] == (table["reason"] == "retired").sum()
        assert found["edited"] == table["edited"].sum() == new.metrics["edited"]
        assert found["added"] == table["reason"].is_in(["added", "returned"]).sum()
        in_use = {"".join(new.tokens(key)) for key in new}
        told = dict(table.drop_nulls("old_id").select("old_id", "key").iter_rows())
        assert told == {tokens: key for tokens, key in ever.items() if tokens not in in_use}
        old = new


def test_lookup_says_what_happened_to_a_key_or_an_old_id_and_why(cut, run, tmp_path):
    new = sidmill.add(cut, None, tmp_path / "new", retire=["1"], reassign=["2"])
    sidmill.add(new, None, tmp_path / "later", retire=["3"])
    was, now = ("".join(each.tokens("2")) for each in (cut, new))
    result = CliRunner().invoke(app, ["lookup", str(tmp_path / "new"), "--item", "2"])
    assert result.stdout == f"{now}\t2\t{'é' * 120}\n"
    assert result.stderr == f"It was given a new ID on request. Its ID was {was}.\n"
    (change,) = json.loads(run("lookup", tmp_path / "new", "--item", "2", "--json"))["changes"]
    assert (change["reason"], change["old_id"], change["new_id"]) == ("reassigned", was, now)
    left = "".join(cut.tokens("1"))
    for folder, words, message in [
        ("new", ["--id", was], f'"2" moved from it to {now}. It was given a new ID on request.'),
        ("new", ["--item", "1"], f'left the catalog. Its ID was {left}. Its title was "éé'),
        ("later", ["--id", was], 'An earlier release gave it to the item "2"'),
        ("later", ["--id", left], 'retired with the item "1"'),
        ("later", ["--item", "1"], f"retired by an earlier release, when it left the catalog. Its ID was {left}."),
    ]:
        with pytest.raises(InputError, match=message):
            run("lookup", tmp_path / folder, *words)


def test_a_release_of_206f824_tells_its_moves(released_2):
    found = diff(sidmill.load("parent"), child := sidmill.load("child"))
    assert len(changes(child).drop_nulls(["old_id", "new_id"])) == found["moved"] > 0
