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
from safetensors.numpy import save

from sidmill.catalog.split import TEST, TRAIN, VALIDATION
from sidmill.errors import InputError, quoted
from sidmill.formats import ngrams, sft
from sidmill.formats.static import static_arrays
from sidmill.formats.titles import column_as_text
from sidmill.ids import groups, level_columns, token_text, vocabulary
from sidmill.item_numbers import NUMBER, first_numbers, whole_numbers
from sidmill.release.release import Release
from sidmill.storage import atomic, check_outside

log = logging.getLogger("sidmill")

Files = dict[Path, bytes]

METADATA = {"format_version": "1"}
SFT_METADATA = {"format_version": "2"}  # in version 1, `user` was the user's key
SPLITS = {"train": TRAIN, "validation": VALIDATION, "test": TEST}

# Where a spreadsheet could start a cell, whichever separator it expects, and what makes that cell a formula.
FORMULA = r"""((?:^|[;\t\r\n])[\s"]*)([=+\-@＝＋－＠])"""


@dataclass(frozen=True)
class Options:
    """What some formats take besides the release."""

    interactions: pl.DataFrame | None = None  # as `read_interactions` gives them, with `user_key` and `role`
    queries: pl.DataFrame | None = None  # as `read_queries` gives them
    users: Path | None = None  # where to write which key each user's number stands for
    since: Release | None = None
    history: int = sft.DEFAULT_HISTORY
    rows: int = ngrams.DEFAULT_ROWS


def export(release: Release, name: str, out: Path, options: Options) -> list[Path]:
    """Write `release` in the format `name`, and return the files. No file but `out` itself is ever replaced."""
    check_outside(out)
    files = FORMATS[name](release, out, options)
    if options.users:
        files = _user_keys(options.users, options.interactions, {path.parent for path in files} or {out}) | files
    for path, content in files.items():
        check_outside(path)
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


def _lcrec(release: Release, out: Path, options: Options) -> Files:
    index = out if out.suffix == ".json" else out / f"{out.resolve().name}.index.json"
    name = index.name.removesuffix(".json").removesuffix(".index")
    numbers, levels = release.table("items")[NUMBER], release.ids.shape[1]
    titles = column_as_text(release.table("items")["title"])
    ids = release.table("ids").with_columns(numbers, titles).sort("number")
    files = {index.with_name(f"{name}.item2id"): _item2id(ids)}
    files[index] = _json_object(ids, pl.format('"{}": ["{}"]', "number", token_text(levels, between='", "')))
    if ids["title"].is_not_null().any():
        item = pl.struct(pl.col("title").fill_null(""), description=pl.lit("")).struct.json_encode()
        files[index.with_name(f"{name}.item.json")] = _json_object(ids, pl.format('"{}": {}', "number", item))
    if (used := options.interactions) is not None:
        files[index.with_name(f"{name}.inter.json")] = _histories(used.with_columns(item=numbers.gather(used["item"])))
    # The user's own file of titles or histories stays, where it is known to have the item numbers of the index.
    own = [".item.json", ".inter.json"] if (ids["key"] == ids["number"].cast(pl.String)).all() else []
    own += [".item.json"] if index.with_name(f"{name}.item2id").exists() else []
    for path in [path for path in files if path.name.endswith(tuple(own)) and path.is_file()]:
        if path.read_bytes() != files[path]:
            log.warning(f"{path} is there already, and stays as it is.")
            del files[path]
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
    if inside := int((~last["opens"]).sum()):
        log.warning(
            f"LC-Rec tests on each user's last item, which for {inside:,} users is a line of an order whose other "
            "lines it is shown. Its figures will not tell how well it predicts the next order."
        )
    users = used.group_by("user", maintain_order=True).agg(pl.col("item").cast(pl.String))
    return _json_object(users, pl.format('"{}": [{}]', "user", pl.col("item").list.join(", ")))


def _user_keys(path: Path, used: pl.DataFrame | None, folders: set[Path]) -> Files:
    """The key of each user's number. It stays out of the export's `folders`, which get passed on whole."""
    if used is None:
        raise InputError("--users: there is no log, so there are no users. Give --interactions.")
    if path.suffix.lower() != ".parquet":
        raise InputError(f"--users {path}: the users' keys are written as Parquet. Give a name that ends in .parquet.")
    if inside := [folder for folder in folders if path.resolve().is_relative_to(folder.resolve())]:
        raise InputError(
            f"--users {path} lies in the export's folder, {inside[0]}, so the users' keys would be passed on with it. "
            "Choose a place outside it."
        )
    table = used.select(pl.col("user").cast(pl.Int64), key="user_key").unique("user", maintain_order=True)
    content = io.BytesIO()
    table.write_parquet(content, metadata=METADATA)
    return {path: content.getvalue()}


def _grid(release: Release, out: Path, options: Options) -> Files:
    import torch

    ids = release.table("ids")
    ids = ids.with_columns(first_numbers(ids["key"])).sort("number")  # a tensor has no room for gaps
    codes = ids.select(level_columns(release.ids.shape[1])).to_numpy().T
    tensor = np.zeros((len(codes) + 1, len(ids)), np.int64)  # the last row tells equal IDs apart, and none are equal
    tensor[:-1] = codes
    content = io.BytesIO()
    torch.save(torch.from_numpy(tensor), content)
    renumbered = (ids["key"] != ids["number"].cast(pl.String)).any()
    return ({out.with_name(f"{out.stem}.item2id"): _item2id(ids)} if renumbered else {}) | {out: content.getvalue()}


def _openonerec(release: Release, out: Path, options: Options) -> Files:
    ids = release.table("ids")
    numbers = whole_numbers(ids["key"])
    codes = pl.Series(release.ids).arr.to_list()
    content = io.BytesIO()
    pl.DataFrame({"pid": ids["key"] if numbers is None else numbers, "codes": codes}).write_parquet(content)
    return {out: content.getvalue()}


def _flashrec(release: Release, out: Path, options: Options) -> Files:
    if out.suffix.lower() != ".json":
        raise InputError(
            f"{out}: FlashRec takes a file for a catalog only if its name ends in .json. Give such a name."
        )
    codes = pl.concat_str(level_columns(release.ids.shape[1]), separator=",")
    key = pl.struct("key").struct.json_encode()
    return {out: _json_object(release.table("ids"), pl.format('"{}": {}', codes, key))}


def _static(release: Release, out: Path, options: Options) -> Files:
    arrays = static_arrays(release.ids, max(release.manifest["codebook_sizes"]))
    return {out: save(arrays, METADATA)}


def _csv(release: Release, out: Path, options: Options) -> Files:
    levels = release.ids.shape[1]
    table = release.table("ids").with_columns(release.table("items")["title"], id=token_text(levels))
    table = table.with_columns(pl.col("key", "title").str.replace_all(FORMULA, "${1}'${2}"))
    content = io.BytesIO()
    table.select("key", "id", *level_columns(levels), "title").write_csv(content, include_bom=True)
    return {out: content.getvalue()}


def _hf_tokens(release: Release, out: Path, options: Options) -> Files:
    return {out: (json.dumps(list(chain(*vocabulary(release.manifest["codebook_sizes"]))), indent=0) + "\n").encode()}


def _sft(release: Release, out: Path, options: Options) -> Files:
    import pyarrow.parquet as pq

    if out.suffix.lower() in (".parquet", ".json", ".jsonl", ".csv"):
        raise InputError(f"{out} looks like a file, but the sft format is a folder of Parquet files. Name a folder.")
    files, since = {}, options.since
    for name in ["train"] if since else SPLITS:
        content, writer, counts = io.BytesIO(), None, dict[str, int]()
        for block in sft.examples(release, options.interactions, options.queries, SPLITS[name], options.history, since):
            if block.is_empty():
                continue
            table = block.to_arrow().replace_schema_metadata(SFT_METADATA | {"release": release.name})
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
        raise InputError(
            f"Release {release.name} has no titles, so examples need histories. Give --interactions, or --queries."
        )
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
    table = release.table("ids").select("key", ngrams=pl.Series(rows).arr.to_list())
    content = io.BytesIO()
    table.write_parquet(content, metadata=METADATA | {"release": release.name, "num_embeddings": str(size)})
    return {out: content.getvalue()}


FORMATS: dict[str, Callable[[Release, Path, Options], Files]] = {
    "lcrec": _lcrec,
    "grid": _grid,
    "openonerec": _openonerec,
    "flashrec": _flashrec,
    "static": _static,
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
