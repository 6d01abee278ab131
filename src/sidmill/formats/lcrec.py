"""An LC-Rec or LETTER checkpoint as a tokenizer. The shape comes from the weights, as the saved flags can be wrong."""

import re
from collections.abc import Mapping
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np
from torch import Tensor

from sidmill.errors import InputError, quoted
from sidmill.formats.torch_file import read_weights
from sidmill.tokenizer.frozen import Affine, Tokenizer

BATCH_NORM_EPSILON = 1e-5  # torch's default, which a state_dict does not record


def read_checkpoint(path: Path) -> Tokenizer:
    weights = {name.removeprefix("module."): tensor for name, tensor in read_weights(path).items()}
    codebooks: list[np.ndarray] = []
    while (name := f"rq.vq_layers.{len(codebooks)}.embedding.weight") in weights:
        codebooks.append(weights[name].float().numpy(force=True))
    try:
        encoder, decoder = _layers(weights, "encoder"), _layers(weights, "decoder")
    except (KeyError, IndexError, RuntimeError):
        raise InputError(f"{path}: its batch norms and linears do not fit together. Copy it again.") from None
    if not (codebooks and encoder and decoder):
        held = f"its weights are named like {quoted(next(iter(weights)))}" if weights else "it holds no weights"
        raise InputError(
            f'{path}: not an LC-Rec or LETTER checkpoint, which has "encoder.mlp_layers", "rq.vq_layers" and '
            f'"decoder.mlp_layers": {held}.'
        )
    layers, (latent, _), dimensions = [*encoder, *decoder], encoder[-1][0].shape, encoder[0][0].shape[1]
    if (
        any(len(before) != after.shape[1] for (before, _), (after, _) in pairwise(layers))
        or any(bias.shape != (len(weight),) for weight, bias in layers)
        or any(codebook.shape[1:] != (latent,) for codebook in codebooks)
        or len(decoder[-1][0]) != dimensions
    ):
        raise InputError(f"{path}: the sizes of its layers and codebooks do not fit together. Copy it again.")
    tokenizer = Tokenizer(np.zeros(dimensions, np.float32), np.ones((), np.float32), codebooks, encoder, decoder)
    if not all(np.isfinite(tensor).all() for tensor in tokenizer.tensors().values()):
        raise InputError(f"{path}: its weights hold NaN or infinity, so training diverged. Give an earlier checkpoint.")
    return tokenizer


def counted_from_one(tokenizer: Tokenizer) -> Tokenizer:
    """The same tokenizer with every code one higher. Each level's new code 0 lies too far off to be the nearest."""
    far = 10 * sum(float(np.linalg.norm(codebook, axis=1).max()) for codebook in tokenizer.codebooks)
    spare = np.full_like(tokenizer.codebooks[0][:1], far / tokenizer.codebooks[0].shape[1] ** 0.5)
    return replace(tokenizer, codebooks=[np.concatenate([spare, codebook]) for codebook in tokenizer.codebooks])


def _layers(weights: Mapping[str, Tensor], network: str) -> list[Affine]:
    """A network's linears, each with the batch norm that follows it folded in."""
    found = (re.fullmatch(rf"{network}\.mlp_layers\.([0-9]{{1,4}})\.weight", name) for name in weights)
    layers: list[tuple[Tensor, Tensor]] = []
    for number in sorted(int(match[1]) for match in found if match):
        stem = f"{network}.mlp_layers.{number}"
        weight, bias = weights[f"{stem}.weight"].double(), weights[f"{stem}.bias"].double()
        if weight.ndim == 2:
            layers.append((weight, bias))
            continue
        gain = weight / (weights[f"{stem}.running_var"].double() + BATCH_NORM_EPSILON).sqrt()
        layers[-1] = layers[-1][0] * gain[:, None], (layers[-1][1] - weights[f"{stem}.running_mean"]) * gain + bias
    return [(weight.float().numpy(force=True), bias.float().numpy(force=True)) for weight, bias in layers]
