"""The exports that a model is trained on: sft, ngrams, and LC-Rec's log and items."""

import json
import subprocess
import sys

import numpy as np
import polars as pl
import pytest
import torch

import sidmill
from sidmill.commands.export import export
from sidmill.errors import InputError
from sidmill.formats import sft


def examples(path, task="next_item"):
    return pl.read_parquet(path).filter(task=task)


def cases(path, users):
    users, rows = dict(pl.read_parquet(users).rows()), examples(path).select("user", "history", "key").rows()
    return {(users[user], *history, key) for user, history, key in rows}


def new_items(markets):
    keys = [f"new {n}" for n in range(len(markets))]
    return pl.DataFrame({"key": keys, "title": "new", "market": markets, "embedding": np.ones((len(keys), 8))})


def test_each_interaction_is_an_example_in_its_own_part_of_the_split(shop, histories, run, tmp_path, monkeypatch):
    monkeypatch.setattr(sft, "BLOCK", 7)
    out, users = tmp_path / "sft", tmp_path / "users.parquet"
    options = "--history", 3, "--users", users, "--set", "prepare.split=leave-one-out"
    run("export", shop, "--format", "sft", "--out", out, *options)
    release = sidmill.load(shop)
    for name, back in {"train": range(3, 10), "validation": [2], "test": [1]}.items():
        stops = [(user, len(keys) - n) for user, keys in histories.items() for n in back if n < len(keys)]
        expected = {(user, *histories[user][max(stop - 3, 0) : stop + 1]) for user, stop in stops}
        assert cases(out / f"{name}.parquet", users) == expected
        for row in examples(out / f"{name}.parquet").iter_rows(named=True):
            assert row["prompt"] == "History:" + "".join("".join(release.tokens(key)) + "," for key in row["history"])
            assert release.key(row["completion"]) == row["key"]
    code = "".join(release.tokens("001"))
    pairs = {"title_to_id": ("Title: green thing\nID:", code), "id_to_title": (f"ID:{code}\nTitle:", " green thing")}
    for task, pair in pairs.items():
        found = examples(out / "train.parquet", task)
        assert found["key"].to_list() == release.keys[:-1]  # the last has no title
        assert found.row(1)[:2] == pair


def test_a_split_by_time_is_kept_and_another_log_is_warned_of(shop, tmp_path, caplog):
    log = pl.read_csv(shop.with_name("log.csv"), schema_overrides={"item": pl.String})
    release = sidmill.fit(shop.with_name("items.parquet"), interactions=log, previous=shop, prepare={"split": "time"})
    export(release, "sft", tmp_path / "sft", interactions=log, users=(users := tmp_path / "users.parquet"))
    times = {(user, item): time for user, item, time in log.rows()}
    train, validation, test = (
        cases(tmp_path / f"sft/{name}.parquet", users) for name in ("train", "validation", "test")
    )
    assert max(times[user, key] for user, *keys in train for key in keys) <= 0.8 * len(log)
    assert min(times[case[0], case[-1]] for case in validation) >= 0.8 * len(log) - 1
    assert min(times[case[0], case[-1]] for case in test) >= 0.9 * len(log) - 1
    assert "not the log" not in caplog.text
    export(release, "sft", tmp_path / "other", interactions=log[1:])
    assert "not the log" in caplog.text


def test_an_update_holds_just_the_examples_that_the_old_release_lacks(shop, histories, run, tmp_path, caplog):
    items = pl.read_parquet(shop.with_name("items.parquet"))
    key = histories["u8"][0]
    renamed = items[9].with_columns(title=pl.lit("renamed"))
    moved = items[int(key)].with_columns(items[int(key) - 1]["embedding"])
    sidmill.add(shop, pl.concat([renamed, moved, new_items(["us"])]), tmp_path / "later", reassign=[key])
    run("export", shop, "--format", "sft", "--out", tmp_path / "old")
    run("export", tmp_path / "later", "--format", "sft", "--out", tmp_path / "new")
    run("export", tmp_path / "later", "--format", "sft", "--since", shop, "--out", tmp_path / "update")
    old, new, update = (pl.read_parquet(tmp_path / name / "train.parquet").rows() for name in ("old", "new", "update"))
    assert update == [row for row in new if row not in old]
    assert {row[3] for row in update if row[2] == "title_to_id"} == {key, "009", "new 0"}
    assert any(key in row[5] for row in update)
    assert [file.name for file in (tmp_path / "update").iterdir()] == ["train.parquet"]

    assert export(shop, "sft", tmp_path / "nothing", since=shop) == []
    assert "nothing to learn again" in caplog.text
    for release, since, out, message in [
        (shop, tmp_path / "later", "swapped", "Swap the two"),
        (tmp_path / "later", shop, "old", r"validation\.parquet is there already"),
    ]:
        with pytest.raises(InputError, match=message):
            export(release, "sft", tmp_path / out, since=since)


def test_options_that_cannot_apply_are_refused(named, shop, released, tmp_path):
    for release, name, out, options, message in [
        (named, "csv", "ids.csv", {"since": named}, "--since is for --format sft"),
        (named, "csv", "ids.csv", {"params": {"data": {"user_column": "who"}}}, "--format csv has none"),
        (named, "sft", "sft", {"since": shop}, "does not descend from"),
        (named, "sft", "sft", {"history": 0}, "--history is 0"),
        (named, "sft", "train.jsonl", {}, "a folder of Parquet files"),
        ("matrix", "sft", "sft", {}, "has no titles"),
    ]:
        with pytest.raises(InputError, match=message):
            export(release, name, tmp_path / out, **options)


def test_lcrec_files_match_one_another_and_the_release_before(shop, histories, tmp_path, caplog):
    def exported(release, folder):
        export(release, "lcrec", tmp_path / folder / "Shop", users=tmp_path / folder / "users.parquet")
        stem = tmp_path / folder / "Shop/Shop"
        keys = dict(line.split("\t")[::-1] for line in stem.with_suffix(".item2id").read_text().splitlines())
        return keys, *(json.loads(stem.with_suffix(f".{end}.json").read_bytes()) for end in ("index", "item", "inter"))

    later = sidmill.add(shop, new_items(["us"]), retire=["000"])
    before, (keys, index, items, inter) = exported(shop, "1")[0], exported(later, "2")
    assert keys == {number: key for number, key in before.items() if key != "000"} | {"48": "new 0"}
    assert index == {number: later.tokens(key) for number, key in keys.items()}
    assert list(items) == list(index)
    assert items["1"] == {"title": "green thing", "description": ""}
    kept = {user: left for user, used in histories.items() if (left := [key for key in used if key != "000"])}
    users = dict(pl.read_parquet(tmp_path / "2/users.parquet").rows())
    assert {users[int(user)]: [keys[str(number)] for number in numbers] for user, numbers in inter.items()} == kept
    assert f"leaves {len({later[key][:3] for key in later})} distinct IDs for 48 items" in caplog.text


@pytest.mark.parametrize("name", ["lcrec", "sft"])
def test_an_export_is_the_same_whatever_the_users_keys_and_their_order(shop, tmp_path, name, caplog):
    caplog.set_level("INFO")
    log = pl.read_csv(shop.with_name("log.csv"), schema_overrides={"item": pl.String})
    mailed = log.with_columns(pl.col("user").str.reverse() + "@example.org")
    logs = {"plain": log, "rising": mailed.sort("user"), "falling": mailed.sort("user", descending=True)}
    written = [export(shop, name, tmp_path / folder / "Shop", interactions=each) for folder, each in logs.items()]
    assert len({tuple(path.read_bytes() for path in paths) for paths in written}) == 1
    assert {path for path in tmp_path.rglob("*") if path.is_file()} == {path for paths in written for path in paths}
    assert "example.org" not in caplog.text


def test_the_users_keys_are_never_written_into_the_export_or_over_another_file(shop, named, tmp_path):
    (tmp_path / "mine.parquet").write_text("mine")
    for release, name, out, users, message in [
        (shop, "sft", "out", "out/more/users.parquet", "lies in the export's folder"),
        (shop, "lcrec", "out/Shop.index.json", "out/users.parquet", "lies in the export's folder"),
        (shop, "sft", "out", "users.csv", "ends in .parquet"),
        (shop, "sft", "out", "mine.parquet", "is there already"),
        (shop, "sft", "out", shop / "users.parquet", "release"),
        (named, "lcrec", "out", "users.parquet", "there is no log"),
    ]:
        with pytest.raises(InputError, match=message):
            export(release, name, tmp_path / out, users=tmp_path / users)
    assert [path.name for path in tmp_path.iterdir()] == ["mine.parquet"]


def test_the_users_own_item_file_stays_only_if_it_has_the_item_numbers(named, release_of, tmp_path, caplog):
    (tmp_path / "Shop.item.json").write_text("{}")
    with pytest.raises(InputError, match=r"Shop\.item\.json is there already"):
        export(named, "lcrec", tmp_path / "Shop.index.json")
    numbered = release_of([str(number) for number in range(40)], ["Mug"] * 40)
    assert [path.name for path in export(numbered, "lcrec", tmp_path / "Shop.index.json")] == [
        "Shop.item2id",
        "Shop.index.json",
    ]
    assert (tmp_path / "Shop.item.json").read_text() == "{}"
    assert "stays as it is" in caplog.text
    assert "MiniOneRec" not in caplog.text


def ngrams(release, path, **options):
    export(release, "ngrams", path, **options)
    return dict(pl.read_parquet(path).rows()), int(pl.read_parquet_metadata(path)["num_embeddings"])


def test_ngrams_that_fit_count_the_prefixes_and_feed_an_embedding_bag(named, tmp_path):
    release, (rows, size) = sidmill.load(named), ngrams(named, tmp_path / "ngrams.parquet")
    prefixes = [*np.ndindex(6), *np.ndindex(6, 5), *np.ndindex(6, 5, 7)]
    assert size == len(prefixes)
    assert rows == {key: [prefixes.index(release[key][:length]) for length in (1, 2, 3)] for key in release}
    assert torch.nn.EmbeddingBag(size, 4)(torch.tensor(list(rows.values()))).shape == (60, 4)


def test_hashed_ngrams_are_splitmix64_and_hold_when_a_prefix_level_grows(shop, tmp_path, caplog):
    def splitmix64(state):
        state = (state + 0x9E3779B97F4A7C15) % 2**64
        state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        state = (state ^ state >> 27) * 0x94D049BB133111EB % 2**64
        return state ^ state >> 31

    assert splitmix64(0) == 0xE220A8397B1DCDAF
    release, (rows, size) = sidmill.load(shop), ngrams(shop, tmp_path / "few.parquet", rows=50)
    for key in release:
        digest = 0
        assert rows[key] == [50 * n + (digest := splitmix64(digest + c)) % 50 for n, c in enumerate(release[key])]
    assert size == 200
    assert f"{48 - len({each[3] for each in rows.values()})} of the 48 prefixes of 4 token(s)" in caplog.text

    later = sidmill.add(shop, new_items(list("abcdefghijklmnopq")), retire=["000"])
    assert later.manifest["codebook_sizes"] != release.manifest["codebook_sizes"]
    (before, old_size), (after, size) = (ngrams(each, tmp_path / "ngrams.parquet") for each in (release, later))
    assert size == old_size
    assert {key for key in before if before[key] != after.get(key)} == {"000"}


def test_exports_import_no_heavy_library(shop, tmp_path):
    script = f"""
import sys
from sidmill.commands.export import export
for name in ("lcrec", "csv", "sft", "ngrams"):
    export({str(shop)!r}, name, name)
print(*{{"torch", "transformers", "scipy"}} & set(sys.modules))
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert done.stdout == "\n"
