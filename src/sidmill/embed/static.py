"""Static token vectors, distilled from a transformer as Model2Vec does: a text is the weighted sum of its tokens.

A token's vector is the model's output for that token alone. It is computed when a text first needs it, and always in a
batch of one shape, so it depends on no other text.
"""

from itertools import chain
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer

from sidmill.tiles import in_parallel

BATCH_TOKENS = 128
SMOOTHING = 1e-4  # of the inverse frequency that weighs a token (Arora et al., 2017)


class TokenVectors:
    def __init__(self, model: Any, prompt: str | None, task: dict[str, str], width: int | None) -> None:
        self.model, self.task, self.width = model, task, width
        self.tokenizer = Tokenizer.from_str(model.tokenizer.backend_tokenizer.to_str())
        self.tokenizer.no_padding()
        self.tokenizer.enable_truncation(model.max_seq_length)
        self.frame = model.preprocess(["a"] * BATCH_TOKENS, prompt=prompt, **task)  # each token takes the place of "a"
        special = np.isin(self.frame["input_ids"][0], model.tokenizer.all_special_ids)
        self.place = int(np.flatnonzero(~special).max(initial=0))

        size = self.tokenizer.get_vocab_size()
        frequency = 1 / np.arange(2, size + 2)  # by Zipf's law, as a vocabulary lists its common tokens first
        self.weights = torch.from_numpy(SMOOTHING / (SMOOTHING + frequency / frequency.sum())).float()
        self.centre = self._outputs(np.linspace(0, size - 1, BATCH_TOKENS).astype(np.int64)).mean(0)
        self.table, self.known = torch.zeros(size, len(self.centre)), np.zeros(size, bool)

    def summed(self, texts: list[str]) -> np.ndarray:
        rows = [each.ids for each in self.tokenizer.encode_batch_fast(texts, add_special_tokens=False)]
        tokens = np.fromiter(chain.from_iterable(rows), np.int64)
        new = np.unique(tokens[~self.known[tokens]])
        batches = [new[start : start + BATCH_TOKENS] for start in range(0, len(new), BATCH_TOKENS)]
        for batch, outputs in zip(batches, in_parallel(self._outputs, batches, self.model.device), strict=True):
            self.table[batch] = (outputs - self.centre) * self.weights[batch, None]
        self.known[new] = True
        starts = torch.from_numpy(np.cumsum([0, *map(len, rows[:-1])]))
        return torch.nn.functional.embedding_bag(torch.from_numpy(tokens), self.table, starts, mode="sum").numpy()

    @torch.no_grad()
    def _outputs(self, tokens: np.ndarray) -> torch.Tensor:
        from sentence_transformers.util import batch_to_device

        ids = self.frame["input_ids"].clone()
        ids[: len(tokens), self.place] = torch.from_numpy(tokens)
        features = self.model(batch_to_device({**self.frame, "input_ids": ids}, self.model.device), **self.task)
        return features["token_embeddings"][: len(tokens), :, : self.width].float().mean(1).cpu()
