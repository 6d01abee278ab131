"""The weights of a semantic-ID model, and their passage to and from a frozen `Tokenizer`."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from sidmill.hardware import linear
from sidmill.params.model import WIDEST_DEFAULT_LATENT, ModelParams
from sidmill.search.nearest import distance_bias, searcher
from sidmill.tiles import joined, tiles
from sidmill.tokenizer.frozen import Affine, Tokenizer, repeated
from sidmill.tokenizer.residual import Level, Router

FREE = -1  # in place of a code that an item must keep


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

    def start_linear(self, into: Tensor, out_of: Tensor, variances: Tensor) -> None:
        """Compute `out_of @ into @ x`, at any depth. `into @ x` must be centred and uncorrelated, with `variances`.

        Hidden units come in opposite pairs, and relu(x) - relu(-x) is x. Training is free to part them.
        """
        for number, weight in enumerate(list(self.weights)[:-1]):
            half = nn.init.orthogonal_(torch.empty((len(weight) + 1) // 2, len(variances))).to(weight.device)
            pairs = torch.cat([half, -half])[: len(weight)]
            weight.copy_(pairs @ into)
            into = pairs.T
            if self.norms:
                norm = self.norms[number].state_dict()
                norm["running_var"].copy_(pairs.square() @ variances)
                norm["weight"].copy_(norm["running_var"].sqrt())
        self.weights[-1].copy_(out_of @ into)

    def folded(self) -> list[Affine]:
        """The layers as they act in evaluation, with each batch norm folded into its linear."""
        layers = list(zip(self.weights, self.biases, strict=True))
        for number, norm in enumerate(self.norms):
            assert isinstance(norm, nn.BatchNorm1d) and norm.running_mean is not None and norm.running_var is not None
            layers[number] = nn.utils.fuse_linear_bn_weights(
                *layers[number], norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
            )
        return [_frozen(layer) for layer in layers]

    def take(self, layers: Sequence[Affine]) -> None:
        for weight, bias, layer in zip(self.weights, self.biases, layers, strict=True):
            weight.copy_(torch.from_numpy(layer[0]))
            bias.copy_(torch.from_numpy(layer[1]))


class Network(nn.Module):
    """Encoder, levels and decoder. For RQ-k-means the encoder and decoder are the identity."""

    centre: Tensor
    scale: Tensor

    def __init__(self, model: ModelParams, dimensions: int, items: int = 0) -> None:
        """`items` is how many it trains on."""
        super().__init__()
        self.items = items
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

    def latents(self, vectors: Tensor) -> Tensor:
        """With no dropout, and no change to the batch norms."""
        was_training = self.encoder.training
        latents = self.encoder.eval()(vectors)
        self.encoder.train(was_training)
        return latents

    def codes(self, vectors: Tensor, depth: int, fixed: Tensor | None = None) -> Tensor:
        """Each vector's first `depth` codes: those that are `fixed`, and otherwise the best."""
        return joined((tile[:1] for tile in self._quantized(vectors, depth, fixed)), len(vectors))[0]

    def codes_and_residuals(self, vectors: Tensor, depth: int, fixed: Tensor | None) -> list[Tensor]:
        return joined(self._quantized(vectors, depth, fixed), len(vectors))

    def _quantized(self, vectors: Tensor, depth: int, fixed: Tensor | None) -> Iterator[tuple[Tensor, Tensor]]:
        keys = [(level.vectors, distance_bias(level.vectors)) for level in self.levels]
        keys[0] = self.router.folded() if self.router else keys[0]
        searches = [searcher(*each, self.items) for each in keys[:depth]]
        for part in tiles(len(vectors), -(-vectors.shape[1] // 8), vectors.device):  # a search has tiles of its own
            residual = self.latents(vectors[part])
            codes = torch.empty(len(residual), depth, dtype=torch.int64, device=vectors.device)
            for number, (level, search) in enumerate(zip(self.levels, searches, strict=False)):
                best = search(residual)
                codes[:, number] = chosen = best if fixed is None else unless_fixed(best, fixed[part, number])
                residual = residual - level.vectors.index_select(0, chosen)
            yield codes, residual

    @torch.no_grad()
    def frozen(self) -> Tokenizer:
        return Tokenizer(
            _array(self.centre),
            _array(self.scale),
            [_array(level.vectors) for level in self.levels],
            self.encoder.folded(),
            self.decoder.folded(),
            _frozen(self.router.folded()) if self.router else None,
        )

    def take(self, tokenizer: Tokenizer) -> None:
        """Copy all but the router, which needs data to start. Spare codes fill up the levels that are larger."""
        self.centre.copy_(torch.from_numpy(tokenizer.centre))
        self.scale.fill_(float(tokenizer.scale))
        self.encoder.take(tokenizer.encoder)
        self.decoder.take(tokenizer.decoder)
        for level, codebook in zip(self.levels, tokenizer.codebooks, strict=True):
            level.vectors.copy_(torch.from_numpy(repeated(codebook, level.size)))


def _array(tensor: Tensor) -> np.ndarray:
    return tensor.numpy(force=True).copy()


def _frozen(layer: tuple[Tensor, Tensor]) -> Affine:
    return _array(layer[0]), _array(layer[1])


def unless_fixed(best: Tensor, fixed: Tensor) -> Tensor:
    return torch.where(fixed == FREE, best, fixed)


def tokenizer_from_weights(model: ModelParams, weights: Mapping[str, Tensor]) -> Tokenizer:
    """The frozen tokenizer in a checkpoint's weights."""
    own = {name.removeprefix("network."): tensor for name, tensor in weights.items() if name.startswith("network.")}
    with torch.random.fork_rng([]):
        network = Network(model, len(own["centre"]))
    network.load_state_dict(own)
    return network.frozen()
