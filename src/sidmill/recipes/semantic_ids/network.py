"""The weights of a semantic-ID model, and their passage to and from a frozen `Tokenizer`."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from sidmill.hardware import linear
from sidmill.params.model import WIDEST_DEFAULT_LATENT, ModelParams
from sidmill.quantize.residual import Level, Router
from sidmill.quantize.tokenizer import Affine, Tokenizer


class Mlp(nn.Module):
    """Dropout, linear, batch norm if asked, ReLU; the last layer ends at its linear. One width makes the identity."""

    def __init__(self, widths: Sequence[int], dropout: float, batch_norm: bool) -> None:
        super().__init__()
        self.dropout = dropout
        self.weights = nn.ParameterList(torch.randn(out, into) * (2 / into) ** 0.5 for into, out in pairwise(widths))
        self.biases = nn.ParameterList(torch.zeros(width) for width in widths[1:])
        self.norms = nn.ModuleList(nn.BatchNorm1d(width) for width in widths[1:-1] if batch_norm)

    def forward(self, rows: Tensor) -> Tensor:
        for number, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            rows = linear(functional.dropout(rows, self.dropout, self.training), weight, bias)
            if number < len(self.norms):
                norm = self.norms[number]
                rows = norm.train(self.training and len(rows) > 1)(rows)  # one row has no variance
            if number + 1 < len(self.weights):
                rows = rows.relu()
        return rows

    def folded(self) -> list[Affine]:
        """The layers as they act in evaluation, with each batch norm folded into its linear."""
        layers = list(zip(self.weights, self.biases, strict=True))
        for number, norm in enumerate(self.norms):
            assert isinstance(norm, nn.BatchNorm1d) and norm.running_mean is not None and norm.running_var is not None
            layers[number] = nn.utils.fuse_linear_bn_weights(
                *layers[number], norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
            )
        return layers

    def take(self, layers: Sequence[Affine]) -> None:
        for weight, bias, layer in zip(self.weights, self.biases, layers, strict=True):
            weight.copy_(layer[0])
            bias.copy_(layer[1])


class Network(nn.Module):
    """Encoder, levels and decoder. For RQ-k-means the encoder and decoder are the identity."""

    centre: Tensor
    scale: Tensor

    def __init__(self, model: ModelParams, dimensions: int) -> None:
        super().__init__()
        widths = [dimensions]
        if model.kind == "rqvae":
            widths += [*model.layers, model.latent_size or min(dimensions, WIDEST_DEFAULT_LATENT)]
        self.register_buffer("centre", torch.zeros(dimensions))
        self.register_buffer("scale", torch.ones(()))
        self.encoder = Mlp(widths, model.dropout, model.batch_norm)
        self.decoder = Mlp(widths[::-1], model.dropout, model.batch_norm)
        by_gradient = model.kind == "rqvae" and model.codebook_update == "gradient"
        self.levels = [Level(size, widths[-1], by_gradient) for size in model.codebook_sizes]
        self.quantizer = nn.ModuleList(self.levels)
        self.router = Router(model.codebook_sizes[0], widths[-1]) if model.routed else None

    @torch.no_grad()
    def frozen(self) -> Tokenizer:
        tokenizer = Tokenizer(
            self.centre,
            self.scale,
            [level.vectors for level in self.levels],
            self.encoder.folded(),
            self.decoder.folded(),
            self.router.folded() if self.router else None,
        )
        return Tokenizer.from_tensors({name: tensor.clone() for name, tensor in tokenizer.tensors().items()})

    def take(self, tokenizer: Tokenizer) -> None:
        """Copy all but the router, which needs data to start."""
        self.centre.copy_(tokenizer.centre)
        self.scale.copy_(tokenizer.scale)
        self.encoder.take(tokenizer.encoder)
        self.decoder.take(tokenizer.decoder)
        for level, codebook in zip(self.levels, tokenizer.codebooks, strict=True):
            level.vectors.copy_(codebook)
