"""A `transformers` model as the scorer of the beam search.

`generate` reads a prompt once for each beam, and ranks the whole vocabulary. This reads it once, and scores only the
tokens that can follow.
"""

import inspect
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from sidmill.search.beam import Step

LOWEST = -1e30  # in place of -inf, so that an ID that the model rules out comes last, and lists stay full


class Scorer:
    """Holds what the model has read so far, with a row for each beam. At first each prompt has one."""

    def __init__(
        self, model: Any, prompts: list[list[int]], starts: list[list[int]], node_tokens: Tensor, renormalize: bool
    ) -> None:
        """`starts` are equally long. They follow the prompts, or are an encoder-decoder's first input."""
        self.node_tokens, self.renormalize = node_tokens, renormalize
        self.model, self.cache, self.encoded = model, None, None
        self.takes = inspect.signature(getattr(model, "get_base_model", lambda: model)().forward).parameters
        self.cache_name = "cache" if "cache" in self.takes else "past_key_values"  # by the version of transformers
        if model.config.is_encoder_decoder:
            tokens, self.mask = _padded(prompts, "right", model.device)
            self.encoded = model.get_encoder()(input_ids=tokens, attention_mask=self.mask)[0]
            self.tokens = torch.tensor(starts, device=model.device)
        else:
            joined = [prompt + start for prompt, start in zip(prompts, starts, strict=True)]
            self.tokens, self.mask = _padded(joined, "left", model.device)

    def __call__(self, step: Step) -> Tensor:
        if step.number:
            self._extend(step.origins, self.node_tokens[step.nodes])
        logits, tokens = self._logits(), self.node_tokens[step.children]
        scores = logits[step.beams, tokens]
        if self.renormalize:
            logits = logits.new_full((len(logits), int(tokens.max() - tokens.min()) + 1), -torch.inf)
            logits[step.beams, tokens - tokens.min()] = scores
        return (scores - logits.logsumexp(1)[step.beams]).nan_to_num_(LOWEST, neginf=LOWEST)

    def _logits(self) -> Tensor:
        """(beams, vocabulary), for the next token."""
        unread = slice(None) if self.cache is None else slice(-1, None)
        given: dict[str, Any] = {"attention_mask": self.mask, self.cache_name: self.cache, "use_cache": True}
        if self.encoded is not None:
            given |= {"encoder_outputs": (self.encoded,), "decoder_input_ids": self.tokens[:, unread]}
        else:
            optional = {"position_ids": (self.mask.cumsum(1) - 1).clamp_(min=0)[:, unread], "logits_to_keep": 1}
            given |= {name: value for name, value in optional.items() if name in self.takes}
            given["input_ids"] = self.tokens[:, unread]
        output = self.model(**given)
        self.cache = output.get(self.cache_name)
        return output.logits[:, -1].float().to(self.tokens.device)

    def _extend(self, parents: Tensor, tokens: Tensor) -> None:
        """The new beams are the old ones `parents`, each with one more token."""
        self.tokens, self.mask = torch.column_stack([self.tokens[parents], tokens]), self.mask[parents]
        if self.encoded is not None:
            self.encoded = self.encoded[parents]
        else:
            self.mask = torch.column_stack([self.mask, torch.ones_like(tokens)])
        if self.cache is not None:
            self.cache.reorder_cache(parents)


def _padded(rows: list[list[int]], side: str, device: torch.device) -> tuple[Tensor, Tensor]:
    """The tokens, and the attention mask."""
    tokens = pad_sequence([torch.tensor(row) for row in rows], True, -1, side).to(device)
    return tokens.clamp(min=0), (tokens >= 0).long()
