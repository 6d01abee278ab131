"""Holding a model to the IDs that exist: a mask for `generate`, and a search for each prompt's best keys."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import LogitsProcessor

from sidmill.catalog.key_lists import as_keys, as_list
from sidmill.errors import InputError
from sidmill.lm.generation import Constraint, wrap_generate
from sidmill.lm.model_note import read_note
from sidmill.lm.scorer import Scorer
from sidmill.lm.trie import token_numbers
from sidmill.release.release import Release, load
from sidmill.search.beam import beam_search
from sidmill.search.branches import Branches, TrieTensors
from sidmill.search.trie import Trie

Keys = Iterable[str | int]
KeysByPrompt = Iterable[Keys | None] | None

BANNED = -1e6  # the score of a token that a setting forbids: it comes last, but an ID can still be finished


class Decoder:
    """The IDs of a release, or of those of its items that are `among` some keys, in the tokens of one model.

    `exclude` and `among` in its methods hold a list of keys, or None, for each prompt. Keys that the release lacks are
    passed over. A prompt that ends with the start of an ID, such as `<a_12>`, gets items of that branch.
    """

    def __init__(self, release: Release | str | Path, tokenizer: Any, model: Any, among: Keys | None = None) -> None:
        release = release if isinstance(release, Release) else load(release)
        read_note(model, release)
        numbers = token_numbers(release, tokenizer)
        if max(map(np.max, numbers)) >= len(model.get_input_embeddings().weight):
            raise InputError(f"The model has no embeddings for the tokens of release {release.name}. Use add_tokens.")
        self._tokenizer, self._model, self._keys, ids = tokenizer, model, release.keys, release.ids
        self._rows = {key: row for row, key in enumerate(self._keys)}
        if among is not None:
            if not len(rows := self._find_rows(among, "among")):
                raise InputError(f"among: none of its keys is in release {release.name}.")
            self._keys, ids = [self._keys[row] for row in rows], ids[rows]
            self._rows = {key: row for row, key in enumerate(self._keys)}
        self._levels = {int(token): depth for depth, level in enumerate(numbers) for token in level}
        # The codes of this trie are the model's token numbers.
        self._trie = Trie(np.stack([level[codes] for level, codes in zip(numbers, ids.T, strict=True)], 1))
        self._tensors = TrieTensors(self._trie)

    def recommend(
        self,
        prompts: Iterable[str | Sequence[int]],
        k: int = 10,
        exclude: KeysByPrompt = None,
        among: KeysByPrompt = None,
        *,
        beams: int | None = None,
        renormalize: bool | None = None,
        batch_size: int = 32,
    ) -> list[list[str]]:
        """`k` distinct keys for each prompt, the likeliest first. A list is shorter only if fewer items are left.

        A prompt is a text or its token numbers. The search keeps `k` beams, or `beams` if that is more. With
        `renormalize`, a token's probability is its share among those that may follow, not in the whole vocabulary.
        That is the default for a model whose settings have `renormalize_logits`, as it is in `generate`.
        """
        for name, value in {"k": k, "beams": k if beams is None else beams, "batch_size": batch_size}.items():
            if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < 1:
                raise InputError(f"{name} is {value!r}. Give a whole number from 1 up.")
        if renormalize is None:
            renormalize = bool(self._model.generation_config.renormalize_logits)
        split = [self._split(prompt) for prompt in as_list(prompts, "prompts")]
        unwanted, wanted = self._choices(exclude, among, len(split))
        found: list[list[str]] = [[] for _ in split]
        # A batch's prompts are equally far into an ID, and about equally long.
        order = sorted(range(len(split)), key=lambda n: (len(split[n][1]), len(split[n][0])))
        for _, alike in groupby(order, lambda n: len(split[n][1])):
            group = list(alike)
            for batch in (group[start : start + batch_size] for start in range(0, len(group), batch_size)):
                branches = self._branches([unwanted[n] for n in batch], [wanted[n] for n in batch])
                items = self._search([split[n] for n in batch], branches, max(k, beams or k), renormalize)
                for n, best in zip(batch, items[:, :k].tolist(), strict=True):
                    found[n] = [self._keys[item] for item in best if item >= 0]
        return found

    def mask(self, inputs: Mapping[str, Any], exclude: KeysByPrompt = None, among: KeysByPrompt = None) -> "IdMask":
        """The `LogitsProcessor` for one call of `model.generate(**inputs)`."""
        if not isinstance(inputs, Mapping) or "input_ids" not in inputs:
            raise InputError('mask: give what the tokenizer returned, or {"input_ids": tensor}.')
        read, opening = torch.as_tensor(inputs["input_ids"]), []
        if self._model.config.is_encoder_decoder:
            start, *opening = self._opening()
            given = torch.as_tensor(inputs.get("decoder_input_ids", [[start]] * len(read)))
            # `generate` puts the start token first where it is missing, and forces the next one only right after it.
            read = given if (given[:, 0] == start).any() else torch.nn.functional.pad(given, (1, 0), value=start)
            opening = opening if read.shape[1] == 1 else []
        elif "attention_mask" in inputs and not torch.as_tensor(inputs["attention_mask"])[:, -1].all():
            raise InputError('The prompts are padded on the right. Give the tokenizer padding_side="left".')
        nodes = np.array([self._trie.find(self._begun(row)) for row in read[:, -self._trie.levels :].tolist()])
        return IdMask(self, *self._choices(exclude, among, len(read)), nodes, read, opening)

    @torch.no_grad()
    def _search(
        self, prompts: list[tuple[list[int], list[int]]], branches: Branches, width: int, renormalize: bool
    ) -> np.ndarray:
        """(prompts, width): the best items, and then -1."""
        model, training = self._model, self._model.training
        opening = self._opening() if model.config.is_encoder_decoder else []
        texts, starts = [text for text, _ in prompts], [opening + begun for _, begun in prompts]
        nodes = torch.tensor([self._trie.find(begun) for _, begun in prompts], device=model.device)
        try:
            scorer = Scorer(model.eval(), texts, starts, branches.tensors.code, renormalize)
            leaves = beam_search(scorer, branches, nodes, width).leaves
        finally:
            model.train(training)
        return self._trie.first_items(leaves.cpu().numpy())

    def _branches(self, exclude: list[np.ndarray], among: list[np.ndarray | None]) -> Branches:
        prompts = np.repeat(np.arange(len(exclude)), [len(items) for items in exclude])
        shortlists = {prompt: items for prompt, items in enumerate(among) if items is not None}
        return Branches(self._tensors.to(self._model.device), (prompts, np.concatenate(exclude)), shortlists=shortlists)

    def _split(self, prompt: str | Sequence[int]) -> tuple[list[int], list[int]]:
        """A prompt's tokens without the start of an ID that ends it, and that start."""
        tokens = self._tokenizer(prompt)["input_ids"] if isinstance(prompt, str) else as_list(prompt, "Each prompt")
        config, levels = self._model.config, self._trie.levels
        if not tokens:
            raise InputError("A prompt is empty. Give at least one token.")
        room = getattr(config, "max_position_embeddings", None)
        if room and len(tokens) + (0 if config.is_encoder_decoder else levels - 1) > room:
            raise InputError(f"A prompt has {len(tokens):,} tokens, and the model has room for {room:,}. Shorten it.")
        end = len(tokens) - (config.is_encoder_decoder and tokens[-1] == self._tokenizer.eos_token_id)
        begun = self._begun(tokens[:end])
        return tokens[: end - len(begun)] + tokens[end:], begun

    def _begun(self, tokens: list[int]) -> list[int]:
        """The unfinished ID with which `tokens` end."""
        length = self._levels.get(tokens[-1], -1) + 1 if tokens else 0
        tail = tokens[-length:] if 0 < length < self._trie.levels else []
        return tail if [self._levels.get(token) for token in tail] == list(range(length)) else []

    def _opening(self) -> list[int]:
        """The tokens with which an encoder-decoder starts every answer. BART has two."""
        config = self._model.generation_config
        start = config.bos_token_id if config.decoder_start_token_id is None else config.decoder_start_token_id
        return [token for token in (start, config.forced_bos_token_id) if token is not None]

    def _choices(
        self, exclude: KeysByPrompt, among: KeysByPrompt, prompts: int
    ) -> tuple[list[np.ndarray], list[np.ndarray | None]]:
        def by_prompt(lists: KeysByPrompt, name: str) -> list[np.ndarray | None]:
            lists = [None] * prompts if lists is None else as_list(lists, name)
            if len(lists) != prompts:
                raise InputError(f"{name} has {len(lists):,} entries. Give one for each of {prompts:,} prompts.")
            return [None if keys is None else self._find_rows(keys, f"Each entry of {name}") for keys in lists]

        unwanted = [np.empty(0, np.int64) if rows is None else rows for rows in by_prompt(exclude, "exclude")]
        return unwanted, by_prompt(among, "among")

    def _find_rows(self, keys: Keys, name: str) -> np.ndarray:
        keys = as_keys(keys, name)
        return np.array(sorted({self._rows[key] for key in keys if key in self._rows}), np.int64)


class IdMask(LogitsProcessor, Constraint):
    """Lets each sequence finish one real ID, and then only end. Made by `Decoder.mask`, for one batch of prompts.

        mask = decoder.mask(inputs)
        output = model.generate(**inputs, logits_processor=[mask], max_new_tokens=mask.max_new_tokens)
        mask.keys(output)

    It writes into the scores that it is given, since a copy of them would take ten times as long as all the rest.
    """

    def __init__(
        self,
        decoder: Decoder,
        exclude: list[np.ndarray],
        among: list[np.ndarray | None],
        nodes: np.ndarray,
        read: Tensor,
        opening: list[int],
    ) -> None:
        """Generation starts from the tokens `read`. The `opening` follows them, and then the walk from `nodes`."""
        self._decoder, self._exclude, self._among, self._nodes, self._opening = decoder, exclude, among, nodes, opening
        self._read, self._start = read, read.shape[1] + len(opening)
        self._branches = decoder._branches(exclude, among)
        ends = [decoder._model.generation_config.eos_token_id, decoder._tokenizer.eos_token_id, 0]
        self._end = int(np.ravel(next(end for end in ends if end is not None))[0])
        self.max_new_tokens: int = len(opening) + decoder._trie.levels + 1
        wrap_generate()

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if self._opening and input_ids.shape[1] == self._start - 1:
            return scores.fill_(-torch.inf).index_fill_(1, input_ids.new_tensor(self._opening), 0)
        prompts, nodes = (torch.from_numpy(each).to(scores.device) for each in self._walk(input_ids))
        beams, children = self._branches.to(scores.device).expand(prompts, nodes)
        places = beams, self._branches.tensors.code.index_select(0, children)
        kept = scores[places]  # MPS has no `take` or `put_`, and deterministic mode refuses the latter
        if len(kept) and kept.max() == -torch.inf:
            raise InputError(
                f"The settings of generate forbid every ID. Give max_new_tokens={self.max_new_tokens}, "
                "so that a forced end token comes after it, and leave out no_repeat_ngram_size."
            )
        kept.clamp_(min=BANNED)
        scores.fill_(-torch.inf).index_put_(places, kept)
        ended = torch.bincount(beams, minlength=len(scores)) == 0
        scores[:, self._end] = torch.where(ended, 0, -torch.inf)  # it is certain, so it changes no beam's rank
        return scores

    def keys(self, sequences: Any) -> list[list[str]]:
        """For each prompt, the keys in the output of `generate`, in its order and once each."""
        trie, found = self._decoder._trie, [dict[str, None]() for _ in self._nodes]
        prompts, nodes = self._walk(getattr(sequences, "sequences", sequences))
        whole = (nodes >= trie.first_leaf) & (nodes < trie.nowhere)
        for prompt, item in zip(prompts[whole].tolist(), trie.first_items(nodes[whole]).tolist(), strict=True):
            among = self._among[prompt]
            if item not in self._exclude[prompt] and (among is None or item in among):  # a beam that had no choice
                found[prompt][self._decoder._keys[item]] = None
        return list(map(list, found))

    def settings(self, model: Any, call: dict[str, Any]) -> dict[str, Any]:
        return {}  # `max_new_tokens` leaves room for the tokens that a model forces

    def _walk(self, sequences: Tensor) -> tuple[np.ndarray, np.ndarray]:
        """Each sequence's prompt, and the node that it has come to."""
        trie, (count, length) = self._decoder._trie, self._read.shape
        firsts = sequences[:: max(len(sequences) // count, 1), :length]
        if len(sequences) % count or not firsts.equal(self._read.to(firsts)):
            raise InputError("This mask was made for other prompts. Call Decoder.mask for each batch.")
        prompts = np.arange(count).repeat(len(sequences) // count)
        generated = sequences[:, self._start : self._start + trie.levels].cpu().numpy()
        return prompts, trie.walk(self._nodes[prompts], generated)
