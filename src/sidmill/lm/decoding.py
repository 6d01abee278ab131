"""Holding a model to the IDs that exist: a mask for `generate`, and a search for each prompt's best keys."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import LogitsProcessor

from sidmill.errors import InputError
from sidmill.formats.trie import token_numbers
from sidmill.lm.search import Beams, search
from sidmill.lm.tree import ROOT, Branches, TokenTree
from sidmill.release.release import Release, load

Keys = Iterable[str | int]
KeysByPrompt = Iterable[Keys | None] | None


class Decoder:
    """The IDs of a release, or of those of its items that are `among` some keys, in the tokens of one model.

    `exclude` and `among` in its methods hold a list of keys, or None, for each prompt. Keys that the release lacks are
    passed over. A prompt that ends with the start of an ID, such as `<a_12>`, gets items of that branch.
    """

    def __init__(self, release: Release | str | Path, tokenizer: Any, model: Any, among: Keys | None = None) -> None:
        release = release if isinstance(release, Release) else load(release)
        numbers = token_numbers(release, tokenizer)
        if max(map(np.max, numbers)) >= len(model.get_input_embeddings().weight):
            raise InputError(f"The model has no embeddings for the tokens of release {release.name}. Use add_tokens.")
        self._tokenizer, self._model, self._keys, ids = tokenizer, model, release.keys, release.ids
        self._rows = {key: row for row, key in enumerate(self._keys)}
        if among is not None:
            if not len(rows := self._rows_of(among, "among")):
                raise InputError(f"among: none of its keys is in release {release.name}.")
            self._keys, ids = [self._keys[row] for row in rows], ids[rows]
            self._rows = {key: row for row, key in enumerate(self._keys)}
        self._levels = {int(token): depth for depth, level in enumerate(numbers) for token in level}
        self._tree = TokenTree(np.stack([level[codes] for level, codes in zip(numbers, ids.T, strict=True)], 1))

    def recommend(
        self,
        prompts: Iterable[str | Sequence[int]],
        k: int = 10,
        exclude: KeysByPrompt = None,
        among: KeysByPrompt = None,
        *,
        beams: int | None = None,
        renormalize: bool = False,
        batch_size: int = 32,
    ) -> list[list[str]]:
        """`k` distinct keys for each prompt, the likeliest first. A list is shorter only if fewer items are left.

        A prompt is a text or its token numbers. The search keeps `k` beams, or `beams` if that is more. With
        `renormalize`, a token's probability is its share among those that may follow, not in the whole vocabulary.
        """
        for name, value in {"k": k, "beams": k if beams is None else beams, "batch_size": batch_size}.items():
            if not isinstance(value, int | np.integer) or value < 1:
                raise InputError(f"{name} is {value!r}. Give a whole number from 1 up.")
        split = [self._split(prompt) for prompt in _listed(prompts, "prompts")]
        unwanted, wanted = self._choices(exclude, among, len(split))
        found: list[list[str]] = [[] for _ in split]
        # A batch's prompts are equally far into an ID, and about equally long.
        order = sorted(range(len(split)), key=lambda n: (len(split[n][1]), len(split[n][0])))
        for _, alike in groupby(order, lambda n: len(split[n][1])):
            group = list(alike)
            for batch in (group[start : start + batch_size] for start in range(0, len(group), batch_size)):
                branches = Branches(self._tree, [unwanted[n] for n in batch], [wanted[n] for n in batch])
                for place, leaf in self._search([split[n] for n in batch], branches, max(k, beams or k), renormalize):
                    found[batch[place]].append(self._key(leaf))
        return [keys[:k] for keys in found]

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
        nodes = self._nodes([self._begun(row) for row in read[:, -self._tree.paths.shape[1] :].tolist()])
        return IdMask(self, *self._choices(exclude, among, len(read)), nodes, read, opening)

    @torch.no_grad()
    def _search(
        self, prompts: list[tuple[list[int], list[int]]], branches: Branches, width: int, renormalize: bool
    ) -> Iterable[tuple[int, int]]:
        model, training = self._model, self._model.training
        opening = self._opening() if model.config.is_encoder_decoder else []
        nodes = self._nodes([begun for _, begun in prompts]).to(model.device)
        try:
            beams = Beams(model.eval(), [text for text, _ in prompts], [opening + begun for _, begun in prompts])
            places, leaves = search(beams, branches.to(model.device), nodes, width, renormalize)
        finally:
            model.train(training)
        return zip(places.tolist(), leaves.tolist(), strict=True)

    def _split(self, prompt: str | Sequence[int]) -> tuple[list[int], list[int]]:
        """A prompt's tokens without the start of an ID that ends it, and that start."""
        tokens = self._tokenizer(prompt)["input_ids"] if isinstance(prompt, str) else _listed(prompt, "Each prompt")
        config, levels = self._model.config, self._tree.paths.shape[1]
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
        tail = tokens[-length:] if 0 < length < self._tree.paths.shape[1] else []
        return tail if [self._levels.get(token) for token in tail] == list(range(length)) else []

    def _nodes(self, prefixes: list[list[int]]) -> Tensor:
        device = self._tree.edges.device
        root = torch.tensor([ROOT], device=device)
        return torch.cat([self._tree.walk(root, torch.tensor([each], device=device).long()) for each in prefixes])

    def _opening(self) -> list[int]:
        """The tokens with which an encoder-decoder starts every answer. BART has two."""
        config = self._model.generation_config
        start = config.bos_token_id if config.decoder_start_token_id is None else config.decoder_start_token_id
        return [token for token in (start, config.forced_bos_token_id) if token is not None]

    def _choices(
        self, exclude: KeysByPrompt, among: KeysByPrompt, prompts: int
    ) -> tuple[list[np.ndarray], list[np.ndarray | None]]:
        def by_prompt(lists: KeysByPrompt, name: str) -> list[np.ndarray | None]:
            lists = [None] * prompts if lists is None else _listed(lists, name)
            if len(lists) != prompts:
                raise InputError(f"{name} has {len(lists):,} entries. Give one for each of {prompts:,} prompts.")
            return [None if keys is None else self._rows_of(keys, f"Each entry of {name}") for keys in lists]

        unwanted = [np.empty(0, np.int64) if rows is None else rows for rows in by_prompt(exclude, "exclude")]
        return unwanted, by_prompt(among, "among")

    def _rows_of(self, keys: Keys, name: str) -> np.ndarray:
        keys = _listed(keys, name)
        if wrong := [kind for kind in set(map(type, keys)) if not issubclass(kind, str | int | np.integer)]:
            raise InputError(f"{name} must hold keys, as strings or integers, not a {wrong[0].__name__}.")
        return np.array(sorted({self._rows[key] for key in map(str, keys) if key in self._rows}), np.int64)

    def _item(self, leaf: int) -> int:
        return self._tree.items[leaf - self._tree.first_leaf]

    def _key(self, leaf: int) -> str:
        return self._keys[self._item(leaf)]


class IdMask(LogitsProcessor):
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
        nodes: Tensor,
        read: Tensor,
        opening: list[int],
    ) -> None:
        """Generation starts from the tokens `read`. The `opening` follows them, and then the walk from `nodes`."""
        self._decoder, self._exclude, self._among, self._nodes, self._opening = decoder, exclude, among, nodes, opening
        self._branches, self._start = Branches(decoder._tree, exclude, among), read.shape[1] + len(opening)
        self._read = read
        ends = [decoder._model.generation_config.eos_token_id, decoder._tokenizer.eos_token_id, 0]
        self._end = int(np.ravel(next(end for end in ends if end is not None))[0])
        self.max_new_tokens: int = len(opening) + decoder._tree.paths.shape[1] + 1

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if self._opening and input_ids.shape[1] == self._start - 1:
            return scores.fill_(-torch.inf).index_fill_(1, input_ids.new_tensor(self._opening), 0)
        beams, children = self._branches.to(scores.device).children_of(*self._walk(input_ids))
        places = self._branches.tree.token.index_select(0, children).add_(beams, alpha=scores.shape[1])
        kept = scores.take(places)
        if len(kept) and kept.max() == -torch.inf:
            raise InputError(
                f"The settings of generate forbid every ID. Give max_new_tokens={self.max_new_tokens}, "
                "so that a forced end token comes after it, and no_repeat_ngram_size=0."
            )
        scores.fill_(-torch.inf).put_(places, kept)
        ended = torch.bincount(beams, minlength=len(scores)) == 0
        scores[:, self._end] = torch.where(ended, 0, -torch.inf)  # it is certain, so it changes no beam's rank
        return scores

    def keys(self, sequences: Any) -> list[list[str]]:
        """For each prompt, the keys in the output of `generate`, in its order and once each."""
        tree, found = self._branches.tree, [dict[str, None]() for _ in self._nodes]
        prompts, nodes = self._walk(getattr(sequences, "sequences", sequences))
        for prompt, node in zip(prompts.tolist(), nodes.tolist(), strict=True):
            if tree.first_leaf <= node < tree.nowhere:
                item, among = self._decoder._item(node), self._among[prompt]
                if item not in self._exclude[prompt] and (among is None or item in among):  # a beam that had no choice
                    found[prompt][self._decoder._key(node)] = None
        return list(map(list, found))

    def __deepcopy__(self, memo: dict[int, Any]) -> "IdMask":
        return self  # it never changes, and `transformers` copies the arguments of `generate`

    def _walk(self, sequences: Tensor) -> tuple[Tensor, Tensor]:
        """Each sequence's prompt, and the node that it has come to."""
        tree, (count, length) = self._branches.tree, self._read.shape
        firsts = sequences[:: max(len(sequences) // count, 1), :length]
        if len(sequences) % count or not firsts.equal(self._read.to(firsts)):
            raise InputError("This mask was made for other prompts. Call Decoder.mask for each batch.")
        device, levels = tree.edges.device, tree.paths.shape[1]
        prompts = torch.arange(count, device=device).repeat_interleave(len(sequences) // count)
        made = sequences[:, self._start : self._start + levels].to(device)
        return prompts, tree.walk(self._nodes.to(device)[prompts], made)


def _listed(values: Any, name: str) -> list[Any]:
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
        raise InputError(f"{name} must be a list, not a {type(values).__name__}.")
    return values.tolist() if hasattr(values, "tolist") else list(values)
