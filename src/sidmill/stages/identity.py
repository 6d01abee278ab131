"""What makes two runs, or two releases, the same: the hashes of their inputs, and their params."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import polars as pl

from sidmill.addresses import redacted_values
from sidmill.catalog.log import Log
from sidmill.errors import InputError
from sidmill.migrate import release as migrate
from sidmill.migrate.titles import CUT_AT
from sidmill.params import Params
from sidmill.release.lineage import PREFIX, retitled
from sidmill.release.release import Release
from sidmill.storage import array_hash, file_hash, fingerprint

# The params that can change a release, which its manifest records, and those of them that made its tokenizer.
RECORDED = ("seed", "preset", "data", "encoder", "prepare", "model", "train", "release")
TRAINING = ("seed", "preset", "model", "train")


def input_hashes(items: pl.DataFrame, interactions: Log | None = None) -> dict[str, str]:
    """Of all that is read of the user's files, whatever their format. Releases store these, so none may change."""
    texts = items.select(pl.col("title").str.head(CUT_AT), "text_hash")  # `changed_since` compares the titles' ends
    tables = {"catalog": items.select("key", "content"), "texts": texts}
    if prefixes := [column for column in items if column.name.startswith(PREFIX)]:
        tables["prefixes"] = pl.DataFrame(prefixes)
    hashes = {name: hashlib.sha256(table.write_csv().encode()).hexdigest() for name, table in tables.items()}
    return hashes if interactions is None else hashes | log_hashes(interactions)


def log_hashes(interactions: Log) -> dict[str, str]:
    """If each order has one line, the users count in the file's order, as in the hashes of the first releases."""
    events, orders = interactions.events, [interactions.order]
    if interactions.order_starts.all():
        numbers = interactions.users["first_row"].rank("ordinal") - 1
        events, orders = events.with_columns(user=numbers.gather(events["user"])).sort("user", maintain_order=True), []
    found = array_hash(events["user"].to_numpy(), events["item"].to_numpy(), *orders)
    if "weight" in events.columns:
        found = fingerprint([found, array_hash(events["weight"].to_numpy())])
    return {"interactions": found, "times": array_hash(events["time"].fill_null(0).to_numpy())}


def changed_inputs(before: Mapping[str, str], now: Mapping[str, str]) -> set[str]:
    """The names of the hashes that differ."""
    before = migrate.input_hashes(before, now)
    return {name for name in {*before, *now} if before.get(name) != now.get(name)}


def changed_since(release: Release, items: pl.DataFrame, inputs: Mapping[str, str]) -> set[str]:
    """The names of the inputs that are not those that `release` was made from."""
    changed = changed_inputs(release.manifest["inputs"], inputs) | migrate.unhashed_changes(release.manifest, inputs)
    before, now = release.table("items")["title"], items["title"]
    same_titles = before.is_null().equals(now.is_null()) and not retitled(before, now).any()
    return changed if same_titles else changed | {"texts"}


def recorded(params: Params) -> dict[str, Any]:
    return redacted_values(params.model_dump(mode="json", include=set(RECORDED)))


def has_params(release: Release, params: Params) -> bool:
    """A param that the manifest lacks counts as its default."""
    stored = Params.parse(release.manifest["params"], f"release {release.name}")
    return migrate.comparable(recorded(stored)) == migrate.comparable(recorded(params))


def path_hash(path: Path) -> str:
    """Of a file, or of all the files in a folder."""
    if path.is_file():
        return file_hash(path)
    if not path.is_dir():
        raise InputError(f"{path}: no such file or folder.")
    return fingerprint({str(each.relative_to(path)): file_hash(each) for each in path.rglob("*") if each.is_file()})
