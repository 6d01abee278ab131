"""Text to vectors, computing only those that the cache lacks."""

import logging
import os
import re
from collections.abc import Callable, Iterator, Sequence
from functools import cache as remembered
from itertools import product
from pathlib import Path

import numpy as np
import polars as pl

from sidmill.catalog import hashes
from sidmill.catalog.rules import CURRENT, Rules
from sidmill.embed import cache as shards
from sidmill.errors import InputError, SidmillError
from sidmill.params.data import EncoderParams
from sidmill.progress import progress
from sidmill.storage import file_hash, fingerprint
from sidmill.tables.matrices import allocate

log = logging.getLogger("sidmill")

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

SHARD_TEXTS = 4_096  # the most that a kill can lose
CHARACTERS_PER_TOKEN = 32  # far more than any tokenizer averages, so text past this is never read
MODEL_FILES = ("config.json", "modules.json")  # every encoder has one or both


def embed(
    texts: Sequence[str] | pl.Series,
    params: EncoderParams,
    cache: Path | None = None,
    device: str = "cpu",
    query: bool = False,
    rules: Rules = CURRENT,
) -> np.ndarray:
    """One unit-length float32 vector per text. A large result is memory-mapped, beside the cache if there is one.

    With `query`, the texts are search queries, which a model may embed otherwise than the texts of items.
    """
    series = _as_series(texts).str.slice(0, CHARACTERS_PER_TOKEN * params.max_tokens)
    source, revision = resolve(params.name, params.revision, "encoder.")
    settings = [revision, params.max_tokens, params.precision, *rules.cache_key(params.prompt)]
    if params.static:
        settings.append("static")
    if query:
        settings += ["query", params.query_prompt]

    def encode(rows: np.ndarray, advance: Callable[[int], object]) -> np.ndarray:
        from sidmill.embed.encoder import load

        return load(params, source, revision, device, rules).encode(series.gather(rows).to_list(), advance, query)

    # Texts of like length share a shard, so that few of its batches are part empty.
    lengths = series.str.len_bytes().to_numpy()
    folder = cache and cache / fingerprint(settings)
    return cached(hashes.digests(series), lengths, encode, folder, SHARD_TEXTS, "text", params.name)


def cached(
    digests: np.ndarray,
    order: np.ndarray,
    encode: Callable[[np.ndarray, Callable[[int], object]], np.ndarray],
    folder: Path | None,
    shard: int,
    unit: str,
    model: str,
) -> np.ndarray:
    """A vector for each digest. Rows that `folder` lacks go to `encode` once each, a shard at a time, by `order`."""
    names, firsts, name_of_row = np.unique(digests, return_index=True, return_inverse=True)
    done = np.zeros(len(names), bool)

    def gathered() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        if folder:
            folder.mkdir(parents=True, exist_ok=True)
            yield from shards.find(folder, names)
        todo = np.flatnonzero(~done)
        if folder:
            log.info(f"{unit.title()} vectors: {done.sum():,} from the cache, {len(todo):,} to embed with {model}.")
        todo = todo[np.argsort(order[firsts[todo]], kind="stable")]
        with progress("Embedding", len(names), unit, done=int(done.sum())) as advance:
            for start in range(0, len(todo), shard):
                part = todo[start : start + shard]
                block = encode(firsts[part], advance)
                if folder:
                    shards.write_shard(folder, names[part], block)
                yield part, block

    vectors = np.empty((0, 0), np.float32)
    for part, block in gathered():
        if not len(vectors):
            vectors = allocate(len(digests), block.shape[1], np.float32, folder)
        vectors[firsts[part]] = block
        done[part] = True
    originals = firsts[name_of_row]
    repeats = np.flatnonzero(originals != np.arange(len(digests)))
    for start in range(0, len(repeats), shard):
        rows = repeats[start : start + shard]
        vectors[rows] = vectors[originals[rows]]
    return vectors


def _as_series(texts: Sequence[str] | pl.Series) -> pl.Series:
    if isinstance(texts, str):
        raise InputError("texts: give a list of texts, not one string.")
    try:
        series = texts if isinstance(texts, pl.Series) else pl.Series(list(texts))
    except (TypeError, UnicodeError):
        raise InputError("texts: each must be a string of valid Unicode.") from None
    if series.is_empty():
        raise InputError("texts: there are none to embed.")
    if series.dtype != pl.String or series.has_nulls():
        raise InputError("texts: each must be a string of valid Unicode.")
    return series


def encoder_revision(params: EncoderParams) -> str:
    """What pins the encoder: its hub commit, or a hash of the content of its folder."""
    return resolve(params.name, params.revision, "encoder.")[1]


def resolve(name: str, wanted: str | None, param: str) -> tuple[str, str]:
    """The folder or full hub name to load, and its revision. `param` is what the two params' names start with."""
    folder = Path(name).expanduser()
    if folder.is_dir():
        revision = _folder_revision(folder)
        if wanted not in (None, revision):
            raise InputError(
                f"{folder}: the encoder's files have changed: they hash to {revision}, but revision "
                f"{wanted} is asked for. Restore them, or fit again with no {param}revision."
            )
        return str(folder), revision
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
        raise InputError(f'{param}name: "{name}" is not a folder, nor a hub name such as "owner/model".')
    return _hub_revision(name, wanted, param)


def _folder_revision(folder: Path) -> str:
    names = [path.relative_to(folder) for path in folder.rglob("*") if path.is_file()]
    files = {name.as_posix(): folder / name for name in names if not any(part[0] == "." for part in name.parts)}
    if not files.keys() & set(MODEL_FILES):
        raise InputError(f"{folder}: not an encoder. The folder has no modules.json or config.json.")
    return fingerprint(
        {name: _hash(path, path.stat().st_size, path.stat().st_ctime_ns) for name, path in files.items()}
    )


@remembered
def _hash(path: Path, size: int, changed: int) -> str:
    """Hashed again only when the size or the time of change differs."""
    return file_hash(path)


@remembered
def _hub_revision(name: str, revision: str | None, param: str) -> tuple[str, str]:
    if "/" in name and re.fullmatch(r"[0-9a-f]{40}", revision or ""):
        return name, str(revision)
    from huggingface_hub import errors, hf_hub_download

    repositories = [name] if "/" in name else [f"sentence-transformers/{name}", name]
    # A copy already downloaded wins, so that a push to the hub does not change a project's vectors.
    for offline, repository, file in product((True, False), repositories, MODEL_FILES):
        try:
            snapshot = Path(hf_hub_download(repository, file, revision=revision, local_files_only=offline)).parent
            return repository, snapshot.name
        except (OSError, ValueError, errors.EntryNotFoundError) as error:
            failure = error
    status = getattr(getattr(failure.__cause__ or failure, "response", None), "status_code", None)
    if isinstance(failure, errors.LocalEntryNotFoundError) and status not in (401, 403, 404):
        raise SidmillError(
            f'{param}name: "{name}" is not downloaded, and the Hugging Face hub cannot be reached. '
            "Connect, or name a folder that holds the model."
        )
    at = f' at revision "{revision}"' if revision else ""
    raise InputError(
        f'{param}name: "{name}" is not a folder, and the Hugging Face hub has no such model{at}. '
        "Check the spelling, or set HF_TOKEN if it is private."
    )
