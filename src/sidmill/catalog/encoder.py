"""A sentence-transformers model, run so that a text's vector depends on nothing but the text.

Only texts of equal token count share a batch, so no time goes on padding. Each count has one batch shape, because a
matrix kernel picks its order of summation by shape, and a last-digit change can flip a code.
"""

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError

from sidmill.catalog.static import TokenVectors
from sidmill.errors import InputError
from sidmill.hardware import fast_at_bfloat16
from sidmill.params.data import EncoderParams
from sidmill.quantize.tiles import in_parallel

CPU_BATCH_TOKENS = 256
GPU_BATCH_TOKENS = 2_048  # each count's last batch is filled up, so larger ones would mostly compute filler
TOKENIZE_AT_ONCE = 2_048


class Encoder:
    def __init__(self, params: EncoderParams, source: str, revision: str | None, device: str) -> None:
        self.device = torch.device(device)
        fast = params.precision == "auto" and fast_at_bfloat16(self.device)
        dtype, legacy = torch.bfloat16 if fast else torch.float32, params.version == 1
        self.model = _load(params.name, source, revision, device, None if legacy else dtype).eval()
        self.static = math.isinf(self.model.max_seq_length or 0)  # a table of token vectors has no length limit
        if not self.static:
            self.model.max_seq_length = min(params.max_tokens, self.model.max_seq_length or params.max_tokens)
        if legacy or self.static:  # a cast rounds buffers too, such as rotary frequencies
            self.model.to(torch.float32 if self.static else dtype)
        self.lock = threading.Lock()  # a fast tokenizer cannot be shared between threads
        self.name = params.name
        # As `encode_document` does. The first releases did as `encode` does, and kept every dimension.
        prompts = self.model.prompts
        named = [name for name in ("document", "passage", "corpus") if name in prompts and not legacy]
        own = prompts.get(named[0] if named else self.model.default_prompt_name)
        self.prompt = (own if params.prompt is None else params.prompt) or None
        self.task = {} if legacy else {"task": "document"}
        self.width = None if legacy else self.model.truncate_dim
        distil = params.static and not self.static
        self.tokens = TokenVectors(self.model, self.prompt, self.task, self.width) if distil else None

    def encode(self, texts: Sequence[str], advance: Callable[[int], object]) -> np.ndarray:
        """Unit-length float32 vectors. `advance` is told of each batch's texts as it is done."""
        with self.lock:
            if self.tokens:
                vectors = self.tokens.summed(list(texts))
                advance(len(texts))
            else:
                vectors = self._by_model(texts, advance)
        lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
        if not np.isfinite(lengths).all():
            raise InputError(f'encoder.name: "{self.name}" gives NaN vectors. Try encoder.precision=float32.')
        return vectors / np.maximum(lengths, 1e-12)

    def _by_model(self, texts: Sequence[str], advance: Callable[[int], object]) -> np.ndarray:
        rows, parts = [], []
        for batch, part in in_parallel(self._forward, list(self._batches(texts)), self.device):
            parts.append(part)
            rows.append(batch)
            advance(len(batch))
        return torch.cat(parts).cpu().numpy()[np.argsort(np.concatenate(rows))]

    @torch.inference_mode()
    def _forward(self, batch: tuple[np.ndarray, dict[str, Any]]) -> tuple[np.ndarray, torch.Tensor]:
        rows, features = batch
        return rows, self.model(dict(features), **self.task)["sentence_embedding"][: len(rows), : self.width].float()

    def _batches(self, texts: Sequence[str]) -> Iterator[tuple[np.ndarray, dict[str, Any]]]:
        """The rows of `texts` in each batch, and the model's input for it."""
        from sentence_transformers.util import batch_to_device

        if self.static:
            features = self.model.preprocess(list(texts), prompt=self.prompt, **self.task)
            yield np.arange(len(texts)), batch_to_device(features, self.device)
            return
        groups: dict[int, list[tuple[torch.Tensor, dict[str, torch.Tensor]]]] = {}
        for start in range(0, len(texts), TOKENIZE_AT_ONCE):
            features = self.model.preprocess(
                list(texts[start : start + TOKENIZE_AT_ONCE]), prompt=self.prompt, **self.task
            )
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
            size = max(1, budget // count)
            for start in range(0, len(rows), size):
                filled = torch.arange(start, start + size, device=self.device).clamp(max=len(rows) - 1)
                yield (
                    rows[start : start + size].numpy(),
                    {**features, **{name: tokens[name][filled] for name in tokens}},
                )


@lru_cache(maxsize=2)
def load(params: EncoderParams, source: str, revision: str, device: str) -> Encoder:
    return Encoder(params, source, None if Path(source).is_dir() else revision, device)


def _load(name: str, source: str, revision: str | None, device: str, dtype: torch.dtype | None) -> Any:
    from sentence_transformers import SentenceTransformer
    from transformers.utils import logging as transformers_logging

    transformers_logging.disable_progress_bar()
    try:
        options = {"dtype": dtype} if dtype else None
        return SentenceTransformer(
            source, revision=revision, device=device, trust_remote_code=False, model_kwargs=options
        )
    except (OSError, ValueError, ImportError, LookupError, TypeError, SafetensorError) as error:
        cause = "it needs its own code run, which sidmill never does" if "trust_remote_code" in str(error) else error
        raise InputError(f'encoder.name: cannot load "{name}": {str(cause).strip().splitlines()[0]}') from None
