"""A sentence-transformers model, run so that a text's vector depends on nothing but the text.

Only texts of equal token count share a batch, so no time goes on padding. Each count has one batch shape, because a
matrix kernel picks its order of summation by shape, and a last-digit change can flip a code.
"""

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError

from sidmill.catalog.rules import CURRENT, Rules
from sidmill.embed import minilm
from sidmill.embed.static import TokenVectors
from sidmill.errors import InputError
from sidmill.hardware import fast_at_bfloat16
from sidmill.params.data import EncoderParams
from sidmill.tiles import in_parallel

CPU_BATCH_TOKENS = 256
GPU_BATCH_TOKENS = 2_048  # each count's last batch is filled up, so larger ones would mostly compute filler
TOKENIZE_AT_ONCE = 2_048
# The query prompt that goes with a document prompt: of E5, Nomic Embed, Jina and EmbeddingGemma.
QUERY_PROMPTS = {
    "passage: ": "query: ",
    "search_document: ": "search_query: ",
    "Passage: ": "Query: ",
    "Document: ": "Query: ",
    "title: none | text: ": "task: search result | query: ",
}


class Encoder:
    def __init__(
        self, params: EncoderParams, source: str, revision: str | None, device: str, rules: Rules = CURRENT
    ) -> None:
        self.device = torch.device(device)
        fast = params.precision == "auto" and fast_at_bfloat16(self.device)
        dtype = torch.bfloat16 if fast else torch.float32
        self.model = _load(params, source, revision, device, dtype, rules)
        self.static = math.isinf(self.model.max_seq_length or 0)  # a table of token vectors has no length limit
        if not self.static:
            self.model.max_seq_length = min(params.max_tokens, self.model.max_seq_length or params.max_tokens)
        self.lock = threading.Lock()  # a fast tokenizer cannot be shared between threads
        self.name = params.name
        prompts = self.model.prompts
        named = [name for name in ("document", "passage", "corpus") if name in prompts and rules.as_documents]
        own = prompts.get(named[0] if named else self.model.default_prompt_name)
        self.prompt = (own if params.prompt is None else params.prompt) or None
        self.task = {"task": "document"} if rules.as_documents else {}
        paired = {prompt.strip(): query for prompt, query in QUERY_PROMPTS.items()}.get((self.prompt or "").strip())
        # A prompt set by hand that has no known pair, such as "clustering: ", is one that both sides take.
        usual = prompts.get("query") or paired or (params.prompt if rules.as_documents else self.prompt)
        self.query_prompt = (usual if params.query_prompt is None else params.query_prompt) or None
        self.width = self.model.truncate_dim if rules.truncate else None
        distil = params.static and not self.static
        self.tokens = TokenVectors(self.model, self.prompt, self.task, self.width) if distil else None

    def encode(self, texts: Sequence[str], advance: Callable[[int], object], query: bool = False) -> np.ndarray:
        """Unit-length float32 vectors, of items' texts or of search queries. `advance` is told of each finished batch.

        Distilled token vectors serve both, as they are centred on the prompt that they were made with.
        """
        prompt, task = (self.query_prompt, {"task": "query"}) if query else (self.prompt, self.task)
        with self.lock:
            if self.tokens:
                vectors = self.tokens.summed(list(texts))
                advance(len(texts))
            else:
                vectors = self._by_model(texts, advance, prompt, task)
        lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
        if not np.isfinite(lengths).all():
            raise InputError(f'encoder.name: "{self.name}" gives NaN vectors. Try encoder.precision=float32.')
        return vectors / np.maximum(lengths, 1e-12)

    def _by_model(
        self, texts: Sequence[str], advance: Callable[[int], object], prompt: str | None, task: dict[str, str]
    ) -> np.ndarray:
        rows, parts = [], []
        for batch, part in in_parallel(
            partial(self._forward, task), list(self._batches(texts, prompt, task)), self.device
        ):
            parts.append(part)
            rows.append(batch)
            advance(len(batch))
        return torch.cat(parts).cpu().numpy()[np.argsort(np.concatenate(rows))]

    @torch.inference_mode()
    def _forward(
        self, task: dict[str, str], batch: tuple[np.ndarray, dict[str, Any]]
    ) -> tuple[np.ndarray, torch.Tensor]:
        rows, features = batch
        return rows, self.model(dict(features), **task)["sentence_embedding"][: len(rows), : self.width].float()

    def _batches(
        self, texts: Sequence[str], prompt: str | None, task: dict[str, str]
    ) -> Iterator[tuple[np.ndarray, dict[str, Any]]]:
        """The rows of `texts` in each batch, and the model's input for it."""
        if self.static:
            from sentence_transformers.util import batch_to_device

            features = self.model.preprocess(list(texts), prompt=prompt, **task)
            yield np.arange(len(texts)), batch_to_device(features, self.device)
            return
        groups: dict[int, list[tuple[torch.Tensor, dict[str, torch.Tensor]]]] = {}
        for start in range(0, len(texts), TOKENIZE_AT_ONCE):
            features = self.model.preprocess(list(texts[start : start + TOKENIZE_AT_ONCE]), prompt=prompt, **task)
            mask = features["attention_mask"].bool()
            per_token = {name: value for name, value in features.items() if getattr(value, "shape", None) == mask.shape}
            counts = mask.sum(dim=1)
            for count in counts.unique().tolist():
                rows = (counts == count).nonzero()[:, 0]
                unpadded = {name: value[rows][mask[rows]].view(len(rows), count) for name, value in per_token.items()}
                groups.setdefault(count, []).append((rows + start, unpadded))
        budget = CPU_BATCH_TOKENS if self.device.type == "cpu" else GPU_BATCH_TOKENS
        for count, group in sorted(groups.items()):
            rows = torch.cat([part_rows for part_rows, _ in group])
            tokens = {name: torch.cat([part[name] for _, part in group]).to(self.device) for name in per_token}
            # Somebody waits for a lone query, and its last digits decide no code.
            size = 1 if len(texts) == 1 and task.get("task") == "query" else max(1, budget // count)
            for start in range(0, len(rows), size):
                filled = torch.arange(start, start + size, device=self.device).clamp(max=len(rows) - 1)
                yield (
                    rows[start : start + size].numpy(),
                    {**features, **{name: tokens[name][filled] for name in tokens}},
                )


@lru_cache(maxsize=2)
def load(params: EncoderParams, source: str, revision: str, device: str, rules: Rules) -> Encoder:
    return Encoder(params, source, None if Path(source).is_dir() else revision, device, rules)


def _load(
    params: EncoderParams, source: str, revision: str | None, device: str, dtype: torch.dtype, rules: Rules
) -> Any:
    try:
        if (source, revision) == minilm.MODEL and not params.static:
            return minilm.MiniLM(device, dtype)
        return _sentence_transformer(source, revision, device, dtype, rules.cast)
    except (OSError, ValueError, ImportError, LookupError, TypeError, SafetensorError) as error:
        cause = "it needs its own code run, which sidmill never does" if "trust_remote_code" in str(error) else error
        raise InputError(f'encoder.name: cannot load "{params.name}": {str(cause).strip().splitlines()[0]}') from None


def _sentence_transformer(source: str, revision: str | None, device: str, dtype: torch.dtype, cast: bool) -> Any:
    from sentence_transformers import SentenceTransformer
    from transformers.utils import logging as transformers_logging

    transformers_logging.disable_progress_bar()
    options = None if cast else {"dtype": dtype}
    model = SentenceTransformer(source, revision=revision, device=device, trust_remote_code=False, model_kwargs=options)
    if math.isinf(model.max_seq_length or 0):  # a table of token vectors
        return model.float().eval()
    return (model.to(dtype) if cast else model).eval()  # a cast rounds buffers too, such as rotary frequencies
