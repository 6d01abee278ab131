"""Adding a release's tokens to a tokenizer and a model, with embeddings that start from what the codes mean."""

from itertools import chain
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from scipy import sparse
from tokenizers import AddedToken

from sidmill.errors import InputError
from sidmill.formats.titles import column_as_text
from sidmill.ids import vocabulary
from sidmill.lm.model_note import read_note, write_note
from sidmill.release.release import Release, load, prefix_levels

SAMPLE = 100_000  # items whose titles are read, besides one for each code
BASIS = 2048  # words whose embeddings show how the model's own are spread
# Beside a code's meaning, of length 1: a direction that its level shares, and one that sets it apart from its twins.
LEVEL_WEIGHT, OWN_WEIGHT = 0.5, 0.3


def add_tokens(
    release: Release | str | Path,
    tokenizer: Any,
    model: Any,
    init: Literal["words", "codebooks", "transformers"] = "words",
) -> list[str]:
    """Give `tokenizer` and `model` the tokens of `release`, and return those whose embeddings were started.

    With `"words"` a token starts from the titles of the items that have its code, or if the release has none, as with
    `"codebooks"`: from the codes' vectors. `"transformers"` is what `resize_token_embeddings` gives.
    On a later release, only new tokens are started, and those that no item had before. All that was learnt stays.
    """
    if init not in ("words", "codebooks", "transformers"):
        raise InputError(f'init is {init!r}. Give "words", "codebooks" or "transformers".')
    release = release if isinstance(release, Release) else load(release)
    levels, known = vocabulary(release.manifest["codebook_sizes"]), tokenizer.get_vocab()
    tokens, unused_before = list(chain(*levels)), _unused_before(release, model, known)
    used = {level[code] for level, codes in zip(levels, release.ids.T, strict=True) for code in np.unique(codes)}
    size = len(model.get_input_embeddings().weight)
    again = set() if init == "transformers" else unused_before & used
    started = [each for each in tokens if known.get(each, size) >= size or each in again]

    tokenizer.add_tokens([AddedToken(each, normalized=False) for each in tokens if each not in known])
    numbers = np.array(tokenizer.convert_tokens_to_ids(tokens))
    if numbers.max() >= size:  # a table may have rows to spare, and is never cut
        _resize(model, int(numbers.max()) + 1, mean_resizing=init == "transformers")
    if started and init != "transformers":
        words = np.setdiff1d(np.arange(min(size, len(tokenizer))), numbers)
        _start(release, tokenizer if init == "words" else None, model, words, numbers, np.isin(tokens, started))
    unused = [each for each in tokens if each not in used and (each in unused_before or each not in known)]
    write_note(model, release, unused)
    return started


def _unused_before(release: Release, model: Any, known: dict[str, int]) -> set[str]:
    """The tokens that the model has, but has met on no item. `add_tokens` leaves a note of them in its config."""
    if not (note := read_note(model, release)):
        return set()
    if "<a_0>" not in known:
        raise InputError(
            f"The model has the tokens of release {note['release']}, but the tokenizer has none. "
            "Give the tokenizer that was saved with the model."
        )
    return set(note["unused"].split())


def _resize(model: Any, size: int, mean_resizing: bool) -> None:
    head = model.get_output_embeddings()
    own = None if head is None or head.weight is model.get_input_embeddings().weight else head.weight
    model.resize_token_embeddings(size, mean_resizing=mean_resizing)
    head = model.get_output_embeddings()
    # Resizing ties the head if the config says so, as Flan-T5's does, even though the weights that were loaded differ.
    if own is not None and head.weight is model.get_input_embeddings().weight:
        rows = torch.cat([own.detach(), own.detach().mean(0).expand(size - len(own), -1)])
        head.weight = torch.nn.Parameter(rows, own.requires_grad)


@torch.no_grad()
def _start(
    release: Release, tokenizer: Any, model: Any, words: np.ndarray, numbers: np.ndarray, started: np.ndarray
) -> None:
    """Each table's new rows are made of its own rows for `words`, so that they have the place and spread of those."""
    sizes, head = release.manifest["codebook_sizes"], model.get_output_embeddings()
    rows = np.union1d(
        np.random.default_rng(0).permutation(len(release))[:SAMPLE],
        np.concatenate([np.unique(codes, return_index=True)[1] for codes in release.ids.T]),
    )
    titles = _titles(release, rows, tokenizer, words) if tokenizer else None
    tables = [model.get_input_embeddings().weight]
    tables += [] if head is None or head.weight is tables[0] else [head.weight]
    for table in tables:
        rng = np.random.default_rng(0)
        basis = table[rng.permutation(words)[:BASIS]].float().cpu().numpy()
        centre, basis = basis.mean(0), basis - basis.mean(0)
        shared, own = (
            rng.standard_normal((count, len(basis)), np.float32) @ basis for count in (len(sizes), sum(sizes))
        )
        if titles:
            weights, parts = titles[0], table[titles[1]].float().cpu().numpy()
        else:
            weights, parts = _codebooks(release, rows)
            parts = parts @ (rng.standard_normal((parts.shape[1], len(basis)), np.float32) @ basis)
        meanings = _unit(_by_code(release.ids[rows], sizes, weights, parts))
        directions = meanings + LEVEL_WEIGHT * _unit(shared).repeat(sizes, 0) + OWN_WEIGHT * _unit(own)
        vectors = centre + _unit(directions) * np.median(np.linalg.norm(basis, axis=1))
        table[numbers[started]] = torch.from_numpy(vectors[started]).to(table)
    if getattr(head, "bias", None) is not None:
        head.bias[numbers[started]] = head.bias[words].mean()


def _titles(release: Release, rows: np.ndarray, tokenizer: Any, words: np.ndarray) -> tuple[Any, np.ndarray] | None:
    """The share of each word in each item's title, by tf-idf, and those words. None if no item has a title."""
    titles = column_as_text(release.table("items")["title"].gather(rows).fill_null(""))
    pieces = tokenizer([title and f" {title}" for title in titles], add_special_tokens=False)["input_ids"]
    item, word = np.repeat(np.arange(len(rows)), list(map(len, pieces))), np.fromiter(chain(*pieces), np.int64)
    plain = np.isin(word, words) & ~np.isin(word, tokenizer.all_special_ids)
    if not plain.any():
        return None
    item, (found, word, counts) = item[plain], np.unique(word[plain], return_inverse=True, return_counts=True)
    rarity = np.log1p(len(rows) / counts)[word]
    return sparse.csr_array((rarity / np.bincount(item, rarity)[item], (item, word)), (len(rows), len(found))), found


def _codebooks(release: Release, rows: np.ndarray) -> tuple[Any, np.ndarray]:
    """Which codes each item is the sum of, and their vectors. A spare code repeats the vector of an earlier one."""
    books = release.tokenizer.codebooks
    levels = zip(release.ids[rows, prefix_levels(release) :].T, map(len, books), strict=True)
    return sparse.hstack([_one_hot(codes % size, size) for codes, size in levels], "csr"), np.concatenate(books)


def _by_code(ids: np.ndarray, sizes: list[int], weights: Any, parts: np.ndarray) -> np.ndarray:
    """For each token, the mean over its items of what the levels before leave unexplained of `weights @ parts`."""
    known = weights.sum(1) > 0
    ids, weights = ids[known], weights[known]
    parts = parts - weights.mean(0) @ parts / weights.sum(1).mean()
    found: list[np.ndarray] = []
    for codes, size in zip(ids.T, sizes, strict=True):
        members = _one_hot(codes, size).T
        sums = (members @ weights) @ parts
        for earlier, means in zip(ids.T, found, strict=False):
            sums -= (members @ _one_hot(earlier, len(means))) @ means
        found.append(sums / np.maximum(members.sum(1), 1)[:, None])
    return np.concatenate(found)


def _one_hot(codes: np.ndarray, size: int) -> Any:
    return sparse.csr_array((np.ones(len(codes), np.float32), (np.arange(len(codes)), codes)), (len(codes), size))


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
