"""Beam search over the IDs that exist.

`generate` reads a prompt once for each beam, ranks the whole vocabulary and pads a thin branch with copies. This reads
it once, ranks only the tokens that can follow, and keeps no more beams than there are prefixes.
"""

import inspect
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from sidmill.lm.tree import Branches


class Beams:
    """What a model has read so far, with a row for each beam. At first each prompt has one."""

    def __init__(self, model: Any, prompts: list[list[int]], starts: list[list[int]]) -> None:
        """`starts` are equally long. They follow the prompts, or are an encoder-decoder's first input."""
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

    def logits(self) -> Tensor:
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

    def extend(self, parents: Tensor, tokens: Tensor) -> None:
        """The new beams are the old ones `parents`, each with one more token."""
        self.tokens, self.mask = torch.column_stack([self.tokens[parents], tokens]), self.mask[parents]
        if self.encoded is not None:
            self.encoded = self.encoded[parents]
        else:
            self.mask = torch.column_stack([self.mask, torch.ones_like(tokens)])
        if self.cache is not None:
            self.cache.reorder_cache(parents)


def search(beams: Beams, branches: Branches, nodes: Tensor, width: int, renormalize: bool) -> tuple[Tensor, Tensor]:
    """Up to `width` leaves for each prompt, under its node, the likeliest first. Returns their prompts, and them."""
    tree = branches.tree
    prompts, totals = torch.arange(len(nodes), device=nodes.device), torch.zeros(len(nodes), device=nodes.device)
    while True:
        parents, nodes = branches.children_of(prompts, nodes)
        if not len(nodes):
            return parents, nodes
        logits, tokens = beams.logits(), tree.token[nodes]
        scores = logits[parents, tokens]
        if renormalize:
            logits = logits.new_full((len(logits), int(tokens.max() - tokens.min()) + 1), -torch.inf)
            logits[parents, tokens - tokens.min()] = scores
        totals, prompts = (totals - logits.logsumexp(1))[parents] + scores, prompts[parents]
        order = totals.argsort(descending=True, stable=True)
        prompts, by_prompt = prompts[order].sort(stable=True)
        best = torch.arange(len(prompts), device=nodes.device) - torch.searchsorted(prompts, prompts) < width
        order, prompts = order[by_prompt[best]], prompts[best]
        nodes, totals = nodes[order], totals[order]
        if nodes[0] >= tree.first_leaf:
            return prompts, nodes
        beams.extend(parents[order], tokens[order])


def _padded(rows: list[list[int]], side: str, device: torch.device) -> tuple[Tensor, Tensor]:
    """The tokens, and the attention mask."""
    tokens = pad_sequence([torch.tensor(row) for row in rows], True, -1, side).to(device)
    return tokens.clamp(min=0), (tokens >= 0).long()
