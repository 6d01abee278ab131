"""A release in the forms that other tools read. docs/formats.md describes each."""

import io
import json
from collections.abc import Callable
from itertools import chain
from pathlib import Path

import numpy as np
import polars as pl

from sidmill.catalog.columns import quoted
from sidmill.errors import InputError
from sidmill.formats.trie import vocabulary
from sidmill.ids.prefixes import level_columns, token_text
from sidmill.release.files import MANIFEST, TOKENIZER
from sidmill.release.release import Release, table_of
from sidmill.storage import atomic

Files = dict[Path, bytes]

# Where a spreadsheet could start a cell, whichever separator it expects, and what makes that cell a formula.
FORMULA = r"""((?:^|[;\t\r\n])[\s"]*)([=+\-@＝＋－＠])"""


def export(release: Release, name: str, out: Path) -> list[Path]:
    """Write `release` in the format `name`, and return the files. No file but `out` itself is ever replaced."""
    if name not in FORMATS:
        raise InputError(f"--format {quoted(name)}: the formats are {', '.join(FORMATS)}.")
    for folder in (out.resolve(), *out.resolve().parents):
        if (folder / MANIFEST).is_file() and (folder / TOKENIZER).is_file():
            raise InputError(f"{out} lies in a release, and a release is never changed. Choose another place.")
    files = FORMATS[name](release, out)
    for path, content in files.items():
        if path.is_dir():
            raise InputError(f"{path} is a folder, but the {name} format is a file. Give --out the path of a file.")
        if blocker := next((each for each in path.parents if each.is_file()), None):
            raise InputError(f"{blocker} is a file, so it cannot hold {path.name}. Choose another place.")
        if path != out and path.exists() and path.read_bytes() != content:
            raise InputError(f"{path} is there already, with other content. Move it, or choose another place.")
    for path, content in files.items():
        if path.exists() and not path.is_file():  # a pipe or a device, such as /dev/stdout
            path.write_bytes(content)
            continue
        with atomic(path.resolve()) as draft:
            draft.write_bytes(content)
    return list(files)


def _lcrec(release: Release, out: Path) -> Files:
    index = out if out.suffix == ".json" else out / f"{out.resolve().name}.index.json"
    ids = _numbered(release)
    entry = pl.format('"{}": ["{}"]', "number", token_text(release.ids.shape[1], between='", "'))
    entries = _lines(ids, entry, ",\n").removesuffix(b",\n")
    name = index.name.removesuffix(".json").removesuffix(".index")
    return {index.with_name(f"{name}.item2id"): _item2id(ids), index: b"{\n" + entries + b"\n}\n"}


def _grid(release: Release, out: Path) -> Files:
    import torch

    ids = _numbered(release)
    codes = ids.select(level_columns(release.ids.shape[1])).to_numpy().T
    tensor = np.zeros((len(codes) + 1, len(ids)), np.int64)  # the last row tells equal IDs apart, and none are equal
    tensor[:-1] = codes
    content = io.BytesIO()
    torch.save(torch.from_numpy(tensor), content)
    renumbered = (ids["key"] != ids["number"].cast(pl.String)).any()
    return ({out.with_name(f"{out.stem}.item2id"): _item2id(ids)} if renumbered else {}) | {out: content.getvalue()}


def _openonerec(release: Release, out: Path) -> Files:
    ids = table_of(release, "ids")
    numbers = _whole_numbers(ids["key"])
    codes = pl.Series(release.ids).arr.to_list()
    content = io.BytesIO()
    pl.DataFrame({"pid": ids["key"] if numbers is None else numbers, "codes": codes}).write_parquet(content)
    return {out: content.getvalue()}


def _csv(release: Release, out: Path) -> Files:
    levels = release.ids.shape[1]
    table = table_of(release, "ids").with_columns(table_of(release, "items")["title"], id=token_text(levels))
    table = table.with_columns(pl.col("key", "title").str.replace_all(FORMULA, "${1}'${2}"))
    content = io.BytesIO()
    table.select("key", "id", *level_columns(levels), "title").write_csv(content, include_bom=True)
    return {out: content.getvalue()}


def _hf_tokens(release: Release, out: Path) -> Files:
    return {out: (json.dumps(list(chain(*vocabulary(release))), indent=0) + "\n").encode()}


FORMATS: dict[str, Callable[[Release, Path], Files]] = {
    "lcrec": _lcrec,
    "grid": _grid,
    "openonerec": _openonerec,
    "csv": _csv,
    "hf-tokens": _hf_tokens,
}


def _numbered(release: Release) -> pl.DataFrame:
    """The IDs in order of a `number` from 0. Keys that are such numbers stay, so the user's other files still fit."""
    ids = table_of(release, "ids")
    numbers = _whole_numbers(ids["key"])
    if numbers is not None and (numbers.min(), numbers.max()) == (0, len(ids) - 1):
        return ids.with_columns(number=numbers).sort("number")
    return ids.with_row_index("number")


def _whole_numbers(keys: pl.Series) -> pl.Series | None:
    """The keys as integers, if that loses nothing: "007" is not 7."""
    numbers = keys.cast(pl.Int64, strict=False)
    return numbers if numbers.cast(pl.String).eq_missing(keys).all() else None


def _item2id(ids: pl.DataFrame) -> bytes:
    if len(unfit := ids["key"].filter(ids["key"].str.contains(r"[\t\r\n]"))):
        raise InputError(
            f"The key {quoted(unfit[0])} holds a tab or a line break, which an item2id file cannot. "
            "Change the key, or export as csv or openonerec."
        )
    return _lines(ids, pl.format("{}\t{}", "key", "number"), "\n")


def _lines(table: pl.DataFrame, line: pl.Expr, end: str) -> bytes:
    content = io.BytesIO()
    table.lazy().select(line).sink_csv(content, include_header=False, quote_style="never", line_terminator=end)
    return content.getvalue()
