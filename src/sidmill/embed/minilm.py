"""The default text encoder in plain torch, as importing sentence-transformers takes longer than a small job does.

It does the same operations in the same order, so the vectors are the same. The exception is a lone query on a CPU,
whose time goes on reading the weights: it gets them rounded to bytes. It has only what `Encoder` calls.
"""

from collections.abc import Sequence
from typing import Any

import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer
from torch import Tensor
from torch.nn import functional

# Its sizes are written out below, so any other revision goes to sentence-transformers.
MODEL = "sentence-transformers/all-MiniLM-L6-v2", "1110a243fdf4706b3f48f1d95db1a4f5529b4d41"
LAYERS, HEADS = 6, 12


class MiniLM:
    """BERT, then the mean of its tokens, at unit length."""

    max_seq_length = 256
    default_prompt_name = truncate_dim = None

    def __init__(self, device: str, dtype: torch.dtype) -> None:
        from huggingface_hub import hf_hub_download

        weights, tokenizer = (
            hf_hub_download(MODEL[0], file, revision=MODEL[1]) for file in ("model.safetensors", "tokenizer.json")
        )
        self.weights = {name: tensor.to(device, dtype) for name, tensor in load_file(weights).items()}
        self.rounded: dict[str, tuple[Tensor, Tensor]] = {}  # a linear layer's bytes, and each row's scale
        self.prompts: dict[str, str] = {}
        self.tokenizer = Tokenizer.from_file(tokenizer)
        self.tokenizer.enable_padding()

    def preprocess(self, texts: Sequence[str], prompt: str | None, **_: Any) -> dict[str, Tensor]:
        self.tokenizer.enable_truncation(self.max_seq_length)
        encoded = self.tokenizer.encode_batch_fast([(prompt or "") + text for text in texts])
        return {
            "input_ids": torch.tensor([each.ids for each in encoded]),
            "attention_mask": torch.tensor([each.attention_mask for each in encoded]),
        }

    def __call__(self, features: dict[str, Tensor], task: str | None = None) -> dict[str, Tensor]:
        """The texts must be of one length, with no padding."""
        tokens = features["input_ids"]
        linear = self._rounded_linear if task == "query" and len(tokens) == 1 and tokens.is_cpu else self._linear
        hidden = self.weights["embeddings.word_embeddings.weight"][tokens]
        hidden += self.weights["embeddings.token_type_embeddings.weight"][0]
        hidden += self.weights["embeddings.position_embeddings.weight"][: tokens.shape[1]]
        hidden = self._norm("embeddings", hidden)
        for layer in (f"encoder.layer.{number}" for number in range(LAYERS)):
            query, key, value = (
                linear(f"{layer}.attention.self.{name}", hidden).unflatten(2, (HEADS, -1)).transpose(1, 2)
                for name in ("query", "key", "value")
            )
            mixed = functional.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)
            hidden = self._norm(f"{layer}.attention.output", linear(f"{layer}.attention.output.dense", mixed) + hidden)
            inner = functional.gelu(linear(f"{layer}.intermediate.dense", hidden))
            hidden = self._norm(f"{layer}.output", linear(f"{layer}.output.dense", inner) + hidden)
        mean = hidden.sum(1, dtype=torch.float32) / tokens.shape[1]
        return {"sentence_embedding": functional.normalize(mean.to(hidden.dtype))}

    def _linear(self, name: str, given: Tensor) -> Tensor:
        return functional.linear(given, self.weights[f"{name}.weight"], self.weights[f"{name}.bias"])

    def _rounded_linear(self, name: str, given: Tensor) -> Tensor:
        if name not in self.rounded:
            weight = self.weights[f"{name}.weight"]
            scales = (weight.abs().amax(1) / 126).bfloat16()
            self.rounded[name] = (weight / scales[:, None]).round().to(torch.int8), scales
        return torch._weight_int8pack_mm(given[0].bfloat16(), *self.rounded[name])[None] + self.weights[f"{name}.bias"]

    def _norm(self, name: str, given: Tensor) -> Tensor:
        weight, bias = self.weights[f"{name}.LayerNorm.weight"], self.weights[f"{name}.LayerNorm.bias"]
        return functional.layer_norm(given, weight.shape, weight, bias, eps=1e-12)
