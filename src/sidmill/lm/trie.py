"""`sidmill.Trie`: the trie of a release's IDs, as the callback that `transformers` asks for each next token."""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from sidmill.errors import InputError
from sidmill.ids import vocabulary
from sidmill.lm.generation import Constraint, wrap_generate
from sidmill.lm.model_note import read_note
from sidmill.release.release import Release, load
from sidmill.search import trie

REMEMBERED_PREFIXES = 4096


def token_numbers(release: Release, tokenizer: Any) -> list[np.ndarray]:
    """For each level, the numbers that `tokenizer` has for its codes."""
    known, levels = tokenizer.get_vocab(), vocabulary(release.manifest["codebook_sizes"])
    if missing := [token for level in levels for token in level if token not in known]:
        raise InputError(
            f"The tokenizer lacks {len(missing):,} of the tokens of release {release.name}, such as {missing[0]}. "
            "Add them with sidmill.lm.add_tokens."
        )
    return [np.array([known[token] for token in level]) for level in levels]


class Trie(Constraint):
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
        self._trie = trie.Trie(self._release.ids)
        self._after = lru_cache(REMEMBERED_PREFIXES)(self._following)
        self._checked_note: Any = None
        wrap_generate()

    def __call__(self, batch_id: int, input_ids: Any) -> list[int]:
        """The tokens that may follow the sequence `input_ids`."""
        prefix = self._last_prefix([int(number) for number in input_ids[-self.levels :]])
        return list((len(prefix) < self.levels and self._after(prefix)) or self._after(()))

    def settings(self, model: Any, call: dict[str, Any]) -> dict[str, Any]:
        if getattr(model.config, "sidmill", None) != self._checked_note:
            self._checked_note = read_note(model, self._release)
        # BART forces a first and a last token, and each would take the place of an ID's.
        own, length = model.generation_config, call.get("max_new_tokens")
        changed: dict[str, Any] = {} if own.forced_eos_token_id is None else {"forced_eos_token_id": None}
        opens = model.config.is_encoder_decoder and call.get("forced_bos_token_id", own.forced_bos_token_id) is not None
        if opens and "decoder_input_ids" not in call and length and length % self.levels == 0:
            changed["max_new_tokens"] = length + 1
        return changed

    def keys(self, sequences: Any) -> list[str | None]:
        """The key of the item whose ID ends each sequence, or None if no item's does."""
        found: list[str | None] = []
        for sequence in sequences:
            codes = self._last_prefix([int(number) for number in sequence[-self.levels :]])
            rows = self._trie.rows(codes).tolist() if len(codes) == self.levels else []
            found.append(self._release.keys[rows[0]] if rows else None)
        return found

    def _following(self, prefix: tuple[int, ...]) -> list[int]:
        return self._numbers[len(prefix)][self._trie.next_codes(prefix)].tolist()

    def _last_prefix(self, numbers: Sequence[int]) -> tuple[int, ...]:
        """The codes of the ID, whole or begun, with which `numbers` end."""
        codes: list[int] = []
        for number in numbers:
            depth, code = self._meanings.get(number, (-1, 0))
            codes = [code] if depth == 0 else [*codes, code] if depth == len(codes) else []
        return tuple(codes)
