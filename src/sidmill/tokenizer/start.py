"""Setting weights from the data, not by gradient: the start of a network and of its levels, and dead codes' revival."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from sidmill.search.kmeans import principal_axes
from sidmill.search.nearest import nearest
from sidmill.tiles import tiles
from sidmill.tokenizer.network import Network

GLANCE = 16_384  # items: 64 for each of 256 codes


@dataclass(frozen=True)
class Sample:
    """The training items, on the device and in random order."""

    vectors: Tensor  # standardised
    neighbours: Tensor  # (items, neighbours): rows of `vectors`. Empty if there is no router.
    fixed: Tensor | None  # (items, levels), with a parent release: the code that an item must keep, or FREE
    codes: int  # in the largest level

    @property
    def for_start(self) -> Tensor:
        """What k-means looks at."""
        return self.vectors[: max(len(self.for_glance), 24 * self.codes)]

    @property
    def for_glance(self) -> Tensor:
        """What revival and the count of collisions look at."""
        return self.vectors[: max(min(GLANCE, 64 * self.codes), 2 * self.codes)]

    def quantized(self, network: Network, depth: int) -> list[Tensor]:
        """The first `depth` codes of `for_glance`, and their residuals."""
        return network.codes_and_residuals(self.for_glance, depth, self.fixed)


def start_autoencoder(network: Network, sample: Sample) -> None:
    """Make the encoder the projection on the principal axes, and the decoder its inverse.

    From random weights, a deep encoder moves the latents faster than the codes can follow, and most codes die.
    """
    *hidden, latent = map(len, network.encoder.biases)
    vectors = sample.for_glance
    axes = principal_axes(vectors, min([latent, *((width + 1) // 2 for width in hidden)]))
    variances, padding = (vectors @ axes.T).square().mean(0), torch.eye(latent, len(axes), device=axes.device)
    network.encoder.start_linear(axes, padding, variances)
    network.decoder.start_linear(padding.T, axes.T, variances)


def start_levels(network: Network, sample: Sample, numbers: range, by_kmeans: bool, iterations: int | None) -> None:
    if by_kmeans and numbers:
        residuals = network.codes_and_residuals(sample.for_start, numbers[0], sample.fixed)[1]
        for number in numbers:
            level, smoothed = network.levels[number], None
            if number == 0 and network.router:
                smoothed = _smoothed(network.latents(sample.vectors), sample.neighbours)[: len(residuals)]
            rounds = iterations or (2 if number else 4 if smoothed is None else 10)
            codes = level.start(residuals, rounds, first=number == 0, cluster_on=smoothed)
            codes = codes if smoothed is None else nearest(residuals, level.vectors, network.items)
            for part in tiles(len(codes), residuals.shape[1], codes.device):
                residuals[part] -= level.vectors.index_select(0, codes[part])
    if network.router and 0 in numbers:
        network.router.start(network.levels[0].vectors, torch.ones(()))
        network.router.start(network.levels[0].vectors, first_level_error(network, sample))


def _smoothed(latents: Tensor, neighbours: Tensor) -> Tensor:
    """Each item's mean with its neighbours, taken twice. Clusters of these have borders that few neighbours cross."""
    for _ in range(2):
        latents = (latents + functional.embedding_bag(neighbours, latents, mode="sum")) / (neighbours.shape[1] + 1)
    return latents


def first_level_error(network: Network, sample: Sample) -> Tensor:
    # The floor is for catalogs with fewer distinct vectors than codes, which fit with no error at all.
    return mean_square(sample.quantized(network, 1)[1]).clamp(min=1e-3 * mean_square(network.levels[0].vectors))


def revive(network: Network, sample: Sample, number: int, dead: Tensor) -> None:
    """Give each of a level's `dead` codes half of a code whose items fit badly."""
    codes, residuals = sample.quantized(network, number + 1)
    picks = torch.multinomial(residuals.square().sum(1) + 1e-12, len(dead), replacement=True)
    split = dead, codes[picks, number], 0.1 * residuals[picks]
    if network.router and number == 0:
        network.router.split(*split)
    network.levels[number].split(*split)


def mean_square(vectors: Tensor) -> Tensor:
    return vectors.square().sum(1).mean().clamp(min=1e-12)
