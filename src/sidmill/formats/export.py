"""A release in the forms that other tools read. docs/formats.md describes each."""

import io
import json
import logging
from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np
import polars as pl

from sidmill.catalog.columns import quoted
from sidmill.catalog.split import TEST, TRAIN, VALIDATION
from sidmill.errors import InputError
from sidmill.formats import ngrams, sft
from sidmill.formats.trie import vocabulary
from sidmill.ids.prefixes import groups, level_columns, token_text
from sidmill.release.files import MANIFEST, TOKENIZER
from sidmill.release.numbers import first_numbers, numbers_of, whole_numbers
from sidmill.release.release import Release, table_of
from sidmill.storage import atomic

log = logging.getLogger("sidmill")

Files = dict[Path, bytes]

METADATA = {"format_version": "1"}
SPLITS = {"train": TRAIN, "validation": VALIDATION, "test": TEST}
OFTEN_THE_USERS_OWN = (".item.json", ".inter.json")  # such a file is left as it is, and does not stop an export

# Where a spreadsheet could start a cell, whichever separator it expects, and what makes that cell a formula.
FORMULA = r"""((?:^|[;\t\r\n])[\s"]*)([=+\-@＝＋－＠])"""


@dataclass(frozen=True)
class Options:
    """What some formats take besides the release."""

    interactions: pl.DataFrame | None = None  # as `read_interactions` gives them, with `user_key` and `role`
    since: Release | None = None
    history: int = sft.DEFAULT_HISTORY
    rows: int = ngrams.DEFAULT_ROWS


def export(release: Release, name: str, out: Path, options: Options) -> list[Path]:
    """Write `release` in the format `name`, and return the files. No file but `out` itself is ever replaced."""
    for folder in (out.resolve(), *out.resolve().parents):
        if (folder / MANIFEST).is_file() and (folder / TOKENIZER).is_file():
            raise InputError(f"{out} lies in a release, and a release is never changed. Choose another place.")
    files = FORMATS[name](release, out, options)
    for path, content in list(files.items()):
        if path.is_dir():
            raise InputError(f"{path} is a folder, but the {name} format is a file. Give --out the path of a file.")
        if blocker := next((each for each in path.parents if each.is_file()), None):
            raise InputError(f"{blocker} is a file, so it cannot hold {path.name}. Choose another place.")
        if path != out and path.exists() and path.read_bytes() != content:
            if not path.name.endswith(OFTEN_THE_USERS_OWN):
                raise InputError(f"{path} is there already, with other content. Move it, or choose another place.")
            log.warning(
                f"{path} is there already, and stays as it is. Check that it has the item numbers of the index."
            )
            del files[path]
    for path, content in files.items():
        if path.exists() and not path.is_file():  # a pipe or a device, such as /dev/stdout
            path.write_bytes(content)
            continue
        with atomic(path.resolve()) as draft:
            draft.write_bytes(content)
    return list(files)


def _lcrec(release: Release, out: Path, options: Options) -> Files:
    index = out if out.suffix == ".json" else out / f"{out.resolve().name}.index.json"
    name = index.name.removesuffix(".json").removesuffix(".index")
    numbers, levels = numbers_of(release), release.ids.shape[1]
    ids = table_of(release, "ids").with_columns(numbers, table_of(release, "items")["title"]).sort("number")
    files = {index.with_name(f"{name}.item2id"): _item2id(ids)}
    files[index] = _json_object(ids, pl.format('"{}": ["{}"]', "number", token_text(levels, between='", "')))
    if ids["title"].is_not_null().any():
        item = pl.struct(pl.col("title").fill_null(""), description=pl.lit("")).struct.json_encode()
        files[index.with_name(f"{name}.item.json")] = _json_object(ids, pl.format('"{}": {}', "number", item))
    if (used := options.interactions) is not None:
        files[index.with_name(f"{name}.inter.json")] = _histories(used.with_columns(item=numbers.gather(used["item"])))
    if levels > 3:
        log.warning(
            f"MiniOneRec reads only the first three of these {levels} tokens, which leaves "
            f"{groups(release.ids[:, :3]).max() + 1:,} distinct IDs for {len(release):,} items. For it, fit a release "
            "with three levels. LC-Rec and LETTER read them all."
        )
    return files


def _histories(used: pl.DataFrame) -> bytes:
    last = used.filter(pl.int_range(pl.len()).reverse().over("user") == 0)
    if seen := int((last["role"] == TRAIN).sum()):
        log.warning(
            f"LC-Rec tests on each user's last item, but the release's prepare.split leaves {seen:,} of those for "
            'training. To compare results, fit with "leave-one-out".'
        )
    users = used.group_by("user_key", maintain_order=True).agg(pl.col("item").cast(pl.String))
    user = pl.struct(key="user_key").struct.json_encode().str.strip_prefix('{"key":').str.strip_suffix("}")
    return _json_object(users, pl.format("{}: [{}]", user, pl.col("item").list.join(", ")))


def _grid(release: Release, out: Path, options: Options) -> Files:
    import torch

    ids = table_of(release, "ids")
    ids = ids.with_columns(first_numbers(ids["key"])).sort("number")  # a tensor has no room for gaps
    codes = ids.select(level_columns(release.ids.shape[1])).to_numpy().T
    tensor = np.zeros((len(codes) + 1, len(ids)), np.int64)  # the last row tells equal IDs apart, and none are equal
    tensor[:-1] = codes
    content = io.BytesIO()
    torch.save(torch.from_numpy(tensor), content)
    renumbered = (ids["key"] != ids["number"].cast(pl.String)).any()
    return ({out.with_name(f"{out.stem}.item2id"): _item2id(ids)} if renumbered else {}) | {out: content.getvalue()}


def _openonerec(release: Release, out: Path, options: Options) -> Files:
    ids = table_of(release, "ids")
    numbers = whole_numbers(ids["key"])
    codes = pl.Series(release.ids).arr.to_list()
    content = io.BytesIO()
    pl.DataFrame({"pid": ids["key"] if numbers is None else numbers, "codes": codes}).write_parquet(content)
    return {out: content.getvalue()}


def _csv(release: Release, out: Path, options: Options) -> Files:
    levels = release.ids.shape[1]
    table = table_of(release, "ids").with_columns(table_of(release, "items")["title"], id=token_text(levels))
    table = table.with_columns(pl.col("key", "title").str.replace_all(FORMULA, "${1}'${2}"))
    content = io.BytesIO()
    table.select("key", "id", *level_columns(levels), "title").write_csv(content, include_bom=True)
    return {out: content.getvalue()}


def _hf_tokens(release: Release, out: Path, options: Options) -> Files:
    return {out: (json.dumps(list(chain(*vocabulary(release))), indent=0) + "\n").encode()}


def _sft(release: Release, out: Path, options: Options) -> Files:
    import pyarrow.parquet as pq

    if out.suffix.lower() in (".parquet", ".json", ".jsonl", ".csv"):
        raise InputError(f"{out} looks like a file, but the sft format is a folder of Parquet files. Name a folder.")
    files, since = {}, options.since
    for name in ["train"] if since else SPLITS:
        content, writer, counts = io.BytesIO(), None, dict[str, int]()
        for block in sft.examples(release, options.interactions, SPLITS[name], options.history, since):
            if block.is_empty():
                continue
            table = block.to_arrow().replace_schema_metadata(METADATA | {"release": release.name})
            writer = writer or pq.ParquetWriter(content, table.schema, compression="zstd")
            writer.write_table(table, row_group_size=2**16)
            counts[block["task"][0]] = counts.get(block["task"][0], 0) + len(block)
        if writer:
            writer.close()
            files[out / f"{name}.parquet"] = content.getvalue()
            log.info(f"{name}: {', '.join(f'{count:,} {task}' for task, count in counts.items())}.")
    if stale := [path for name in SPLITS if (path := out / f"{name}.parquet").exists() and path not in files]:
        raise InputError(f"{stale[0]} is there already, and would be loaded too. Move it, or choose another place.")
    if not files and not since:
        raise InputError(f"Release {release.name} has no titles, so examples need histories. Give --interactions.")
    if not files and since:
        log.warning(f"There is nothing to learn again since release {since.name}, so nothing was written.")
    return files


def _ngrams(release: Release, out: Path, options: Options) -> Files:
    rows, size = ngrams.prefix_ngrams(release, options.rows)
    log.info(f"The table needs {size:,} rows.")
    for length in range(1, rows.shape[1] + 1):
        prefixes = groups(release.ids[:, :length]).max() + 1
        if lost := prefixes - pl.Series(rows[:, length - 1]).n_unique():
            log.warning(
                f"{lost:,} of the {prefixes:,} prefixes of {length} token(s) are hashed to a row that another has. "
                "Raise --rows for fewer."
            )
    table = table_of(release, "ids").select("key", ngrams=pl.Series(rows).arr.to_list())
    content = io.BytesIO()
    table.write_parquet(content, metadata=METADATA | {"release": release.name, "num_embeddings": str(size)})
    return {out: content.getvalue()}


FORMATS: dict[str, Callable[[Release, Path, Options], Files]] = {
    "lcrec": _lcrec,
    "grid": _grid,
    "openonerec": _openonerec,
    "csv": _csv,
    "hf-tokens": _hf_tokens,
    "sft": _sft,
    "ngrams": _ngrams,
}


def _item2id(ids: pl.DataFrame) -> bytes:
    if len(unfit := ids["key"].filter(ids["key"].str.contains(r"[\t\r\n]"))):
        raise InputError(
            f"The key {quoted(unfit[0])} holds a tab or a line break, which an item2id file cannot. "
            "Change the key, or export as csv or openonerec."
        )
    return _lines(ids, pl.format("{}\t{}", "key", "number"), "\n")


def _json_object(table: pl.DataFrame, entry: pl.Expr) -> bytes:
    return b"{\n" + _lines(table, entry, ",\n").removesuffix(b",\n") + b"\n}\n"


def _lines(table: pl.DataFrame, line: pl.Expr, end: str) -> bytes:
    content = io.BytesIO()
    table.lazy().select(line).sink_csv(content, include_header=False, quote_style="never", line_terminator=end)
    return content.getvalue()
