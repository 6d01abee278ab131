"""What makes two runs, or two releases, the same: the hashes of their inputs and code, and their params."""

import hashlib
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from sidmill.errors import InputError
from sidmill.params import Params
from sidmill.release.lineage import PREFIX
from sidmill.release.release import Release, table_of
from sidmill.storage import file_hash, fingerprint

PACKAGE = Path(__file__).parents[1]
# Besides its own folder, all the code that a built-in model's weights can follow from.
SHARED_CODE = ("catalog/*.py", "engine/**/*.py", "hardware.py", "ids/*.py", "quantize/*.py", "recipes/*.py")
# The params that can change a release, which its manifest records, and those of them that made its tokenizer.
RECORDED = ("seed", "preset", "data", "encoder", "prepare", "model", "train", "release")
TRAINING = ("seed", "preset", "model", "train")


def input_hashes(items: pl.DataFrame, interactions: pl.DataFrame | None = None) -> dict[str, str]:
    """Of all that is read of the user's files, whatever their format. Releases store these, so none may change."""
    tables = {"catalog": items.select("key", "content"), "texts": items.select("title", "text_hash")}
    if prefixes := [column for column in items if column.name.startswith(PREFIX)]:
        tables["prefixes"] = pl.DataFrame(prefixes)
    hashes = {name: hashlib.sha256(table.write_csv().encode()).hexdigest() for name, table in tables.items()}
    if interactions is not None:
        hashes["interactions"] = array_hash(interactions["user"].to_numpy(), interactions["item"].to_numpy())
        hashes["times"] = array_hash(interactions["time"].fill_null(0).to_numpy())
        if "weight" in interactions.columns:
            hashes["interactions"] = fingerprint(
                [hashes["interactions"], array_hash(interactions["weight"].to_numpy())]
            )
    return hashes


def changed_inputs(before: Mapping[str, str], now: Mapping[str, str]) -> set[str]:
    """The names of the hashes that differ. The first releases have no "texts" or "times", which then cannot."""
    unknown = set() if "texts" in before else {"texts", "times"}
    return {name for name in {*before, *now} - unknown if before.get(name) != now.get(name)}


def changed_since(release: Release, items: pl.DataFrame, inputs: Mapping[str, str]) -> set[str]:
    """`changed_inputs` for a release, which can make up for hashes that it lacks."""
    stored = release.manifest
    changed = changed_inputs(stored["inputs"], inputs)
    if "texts" not in stored["inputs"]:
        changed |= set() if table_of(release, "items")["title"].equals(items["title"]) else {"texts"}
        changed |= {"times"} & inputs.keys() if stored["params"]["prepare"]["split"] == "time" else set()
    return changed


def recorded(params: Params) -> dict[str, Any]:
    return params.model_dump(mode="json", include=set(RECORDED))


def has_params(release: Release, params: Params) -> bool:
    """A param that did not exist when the release was made counts as its default, and so does an earlier default."""
    then, now = recorded(Params.parse(release.manifest["params"], f"release {release.name}")), recorded(params)
    for values in (then, now):
        values["train"]["batch_size"] = values["train"]["batch_size"] or 1024
    return then == now


def code_files(recipe: type) -> set[Path]:
    """For a user's recipe, only their own files, so that its runs resume after an upgrade of sidmill."""
    modules = [sys.modules[base.__module__] for base in recipe.__mro__]
    modules = modules[: modules.index(sys.modules["sidmill.engine.recipe"])]
    files = {Path(file) for module in modules if (file := getattr(module, "__file__", None))}
    if own := [file for file in files if file.is_relative_to(PACKAGE)]:
        files |= {each for file in own for each in file.parent.glob("*.py")}
        files |= {each for pattern in SHARED_CODE for each in PACKAGE.glob(pattern)}
    return files


def code_hash(recipe: type) -> str:
    return fingerprint(sorted(map(file_hash, code_files(recipe))))


def array_hash(*arrays: np.ndarray) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()


def path_hash(path: Path) -> str:
    """Of a file, or of all the files in a folder."""
    if path.is_file():
        return file_hash(path)
    if not path.is_dir():
        raise InputError(f"{path}: no such file or folder.")
    return fingerprint({str(each.relative_to(path)): file_hash(each) for each in path.rglob("*") if each.is_file()})
