"""Holding a `transformers` model to the IDs that exist."""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from sidmill.errors import InputError
from sidmill.ids.prefixes import LETTERS
from sidmill.ids.tree import Tree
from sidmill.release.release import Release, load

REMEMBERED_PREFIXES = 4096


def vocabulary(release: Release) -> list[list[str]]:
    """Each level's tokens. Unused codes are there too, so a model's vocabulary serves later releases as well."""
    sizes = release.manifest["codebook_sizes"]
    return [[f"<{letter}_{code}>" for code in range(size)] for letter, size in zip(LETTERS, sizes, strict=False)]


def token_numbers(release: Release, tokenizer: Any) -> list[np.ndarray]:
    """For each level, the numbers that `tokenizer` has for its codes."""
    known, levels = tokenizer.get_vocab(), vocabulary(release)
    if missing := [token for level in levels for token in level if token not in known]:
        raise InputError(
            f"The tokenizer lacks {len(missing):,} of the tokens of release {release.name}, such as {missing[0]}. "
            "Add them with sidmill.lm.add_tokens."
        )
    return [np.array([known[token] for token in level]) for level in levels]


class Trie:
    """A `prefix_allowed_tokens_fn` under which a model generates nothing but IDs of `release`.

        trie = sidmill.Trie(release, tokenizer)
        output = model.generate(**prompt, prefix_allowed_tokens_fn=trie, max_new_tokens=trie.levels)
        trie.keys(output)

    A token tells its own level, so the trie needs no prompt length and keeps no state. After a whole ID, or any other
    token, a new ID starts.
    """

    def __init__(self, release: Release | str | Path, tokenizer: Any) -> None:
        self._release = release if isinstance(release, Release) else load(release)
        self._numbers = token_numbers(self._release, tokenizer)
        self.levels = len(self._numbers)
        self._meanings = {
            int(token): (depth, code) for depth, level in enumerate(self._numbers) for code, token in enumerate(level)
        }
        self._tree = Tree(self._release.ids)
        self._after = lru_cache(REMEMBERED_PREFIXES)(self._following)

    def __call__(self, batch_id: int, input_ids: Any) -> list[int]:
        """The tokens that may follow the sequence `input_ids`."""
        prefix = self._last_prefix([int(number) for number in input_ids[-self.levels :]])
        return list((len(prefix) < self.levels and self._after(prefix)) or self._after(()))

    def __deepcopy__(self, memo: dict[int, Any]) -> "Trie":
        return self  # it never changes, and `transformers` copies the arguments of `generate`

    def keys(self, sequences: Any) -> list[str | None]:
        """The key of the item whose ID ends each sequence, or None if no item's does."""
        found: list[str | None] = []
        for sequence in sequences:
            codes = self._last_prefix([int(number) for number in sequence[-self.levels :]])
            rows = self._tree.rows(codes).tolist() if len(codes) == self.levels else []
            found.append(self._release.keys[rows[0]] if rows else None)
        return found

    def _following(self, prefix: tuple[int, ...]) -> list[int]:
        return self._numbers[len(prefix)][self._tree.next_codes(prefix)].tolist()

    def _last_prefix(self, numbers: Sequence[int]) -> tuple[int, ...]:
        """The codes of the ID, whole or begun, with which `numbers` end."""
        codes: list[int] = []
        for number in numbers:
            depth, code = self._meanings.get(number, (-1, 0))
            codes = [code] if depth == 0 else [*codes, code] if depth == len(codes) else []
        return tuple(codes)
