"""A trained model, frozen: vectors to codes and back."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import count, takewhile, zip_longest

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from sidmill.hardware import in_parallel, linear
from sidmill.quantize.nearest import distance_bias, tiles
from sidmill.quantize.search import Scorer, Search, fastest_dtype

Affine = tuple[Tensor, Tensor]  # weight and bias

JOINT_CODES = 2048  # up to this many in all, the levels are searched together; their tables grow with its square


def as_tensor(vectors: np.ndarray, device: torch.device | None = None) -> Tensor:
    """A float32 copy of `vectors`, which may be a read-only map."""
    return torch.from_numpy(np.array(vectors)).to(device, torch.float32)


def repeated(rows: Tensor, size: int) -> Tensor:
    """`rows` over and over, until there are `size` of them."""
    return rows if size == len(rows) else rows[torch.arange(size) % len(rows)]


@dataclass(frozen=True, eq=False)
class Tokenizer:
    """Standardise, encode, then at each level take the best code and subtract its vector.

    A level may have spare codes after those of its codebook, for a catalog to grow into. They repeat the codebook's
    vectors in order, `encode` never gives one, and each costs more than any code before it.
    """

    centre: Tensor  # (d,)
    scale: Tensor  # ()
    codebooks: Sequence[Tensor]  # each (codes in use, latent size)
    encoder: Sequence[Affine] = ()  # with a ReLU between one layer and the next
    decoder: Sequence[Affine] = ()
    router: Affine | None = None  # scores the first level's codes in place of their distance
    spare: Sequence[int] = ()  # how many each level has, if any level has some
    _searches: dict[torch.dtype, list[Search]] = field(default_factory=dict, init=False, repr=False)

    @property
    def dimensions(self) -> int:
        return len(self.centre)

    @property
    def in_use(self) -> tuple[int, ...]:
        return tuple(len(codebook) for codebook in self.codebooks)

    @property
    def sizes(self) -> tuple[int, ...]:
        """Each level's codes, with the spare ones."""
        return tuple(map(sum, zip_longest(self.in_use, self.spare, fillvalue=0)))

    @property
    def device(self) -> torch.device:
        return self.centre.device

    def with_sizes(self, sizes: Sequence[int]) -> "Tokenizer":
        """The same tokenizer, with as many spare codes as bring its levels to `sizes`."""
        return replace(self, spare=[size - used for size, used in zip(sizes, self.in_use, strict=True)])

    def tensors(self) -> dict[str, Tensor]:
        """Spare codes have rows too, so that a reader can look up any ID."""
        named = {"centre": self.centre, "scale": self.scale}
        named |= {f"codebooks.{n}": repeated(self.codebooks[n], size) for n, size in enumerate(self.sizes)}
        if any(self.spare):
            named["spare"] = torch.tensor(self.spare)
        layers = {f"encoder.{n}": layer for n, layer in enumerate(self.encoder)}
        layers |= {f"decoder.{n}": layer for n, layer in enumerate(self.decoder)}
        if self.router:
            layers["router"] = repeated(self.router[0], self.sizes[0]), repeated(self.router[1], self.sizes[0])
        for name, (weight, bias) in layers.items():
            named |= {f"{name}.weight": weight, f"{name}.bias": bias}
        return {name: tensor.detach().contiguous() for name, tensor in named.items()}

    @classmethod
    def from_tensors(cls, named: Mapping[str, Tensor]) -> "Tokenizer":
        def present(pattern: str) -> list[Tensor]:
            return [named[name] for name in takewhile(named.__contains__, map(pattern.format, count()))]

        def layers(name: str) -> list[Affine]:
            return list(zip(present(name + ".{}.weight"), present(name + ".{}.bias"), strict=True))

        codebooks, spare = present("codebooks.{}"), named["spare"].tolist() if "spare" in named else ()
        for level, unused in enumerate(spare):
            codebooks[level] = codebooks[level][: len(codebooks[level]) - unused]
        used = len(codebooks[0])
        router = (named["router.weight"][:used], named["router.bias"][:used]) if "router.weight" in named else None
        return cls(named["centre"], named["scale"], codebooks, layers("encoder"), layers("decoder"), router, spare)

    def to(self, device: torch.device) -> "Tokenizer":
        """A copy on `device`. MPS has no float64 with which to settle ties, so it gets the CPU."""
        if device.type == "mps":
            return self
        return self.from_tensors({name: tensor.to(device) for name, tensor in self.tensors().items()})

    def encode(
        self, vectors: np.ndarray, advance: Callable[[int], object] = int, dtype: torch.dtype | None = None
    ) -> np.ndarray:
        """(N, levels) codes. An item's codes depend on neither its batch nor `dtype`, the precision of the search."""
        searches = self._searched_in(dtype or fastest_dtype(self.device))
        codes = np.empty((len(vectors), len(self.sizes)), np.int64)

        def encode(part: slice) -> int:
            residual = self._input(vectors[part], exact=True)
            found = [searches[0](residual)]
            for search, codebook in zip(searches[1:], self.codebooks, strict=False):
                found.append(search(residual.sub_(codebook.index_select(0, found[-1][:, 0]))))
            codes[part] = torch.cat(found, 1).cpu().numpy()
            return len(residual)

        # A fine search has few ties to settle, at a cost that is mostly the same for any size of tile.
        for done in in_parallel(encode, self.tiles(len(vectors), 2 if searches[0].fine else 1), self.device):
            advance(done)
        return codes

    def costs(self, vectors: np.ndarray, prefixes: np.ndarray) -> np.ndarray:
        """(N, codes): what each code of the level after `prefixes` would cost each item, up to a constant per item."""
        searches = self._searched_in(fastest_dtype(self.device))
        level, residual, earlier = prefixes.shape[1], self._input(vectors), self._rows(prefixes)
        if len(searches) > 1:
            for codebook, codes in zip(self.codebooks, earlier.T, strict=False):
                residual -= codebook.index_select(0, codes)
            searches, earlier = searches[level:], earlier[:, :0]
        costs = searches[0].scores(residual, earlier).neg_().cpu().numpy()
        if self.in_use[level] == self.sizes[level]:
            return costs
        codes, used = np.arange(self.sizes[level]), self.in_use[level]
        rank = np.maximum(codes + 1 - used, 0).astype(np.float32)
        return costs[:, codes % used] + rank * (1 + 2 * np.ptp(costs, axis=1, keepdims=True))

    def errors(self, vectors: np.ndarray, codes: np.ndarray) -> np.ndarray:
        """Each item's squared distance from what its `codes` decode to, in the units of `vectors`."""

        def errors(part: slice) -> np.ndarray:
            missed = self.decode(codes[part]).sub_(as_tensor(vectors[part], self.device))
            return torch.linalg.vector_norm(missed, dim=1).square().cpu().numpy()

        return np.concatenate([np.empty(0, np.float32), *in_parallel(errors, self.tiles(len(vectors)), self.device)])

    def decode(self, codes: np.ndarray) -> Tensor:
        """Any codes before the tokenizer's own are an ID's prefix, which adds nothing."""
        rows = self._rows(codes[:, -len(self.sizes) :])
        rows = rows + torch.tensor([0, *self.in_use[:-1]], device=self.device).cumsum(0)
        table, layers = self._decoding
        summed = functional.embedding_bag(rows, table, mode="sum")
        return _through(layers, summed.relu_()) * self.scale + self.centre if layers else summed

    def tiles(self, rows: int, times: int = 1) -> list[slice]:
        widths = [self.dimensions, *self.sizes, *(len(weight) for weight, _ in self.encoder)]
        return list(tiles(rows, -(-max(widths) // times), self.device))

    def _rows(self, codes: np.ndarray) -> Tensor:
        """Each code's row in its codebook."""
        return torch.from_numpy(codes % np.array(self.in_use)[: codes.shape[1]]).to(self.device)

    def _input(self, vectors: np.ndarray, exact: bool = False) -> Tensor:
        """What the searches take."""
        standard = as_tensor(vectors, self.device).sub_(self.centre).div_(self.scale)
        if self._folded or not self.encoder:
            return standard
        if exact:  # how a float32 product rounds depends on the batch
            return _through(self._exact_encoder, standard.double()).float()
        return _through(self.encoder, standard)

    @cached_property
    def _exact_encoder(self) -> list[Affine]:
        return [(weight.double(), bias.double()) for weight, bias in self.encoder]

    @cached_property
    def _folded(self) -> bool:
        """Whether the keys hold a linear encoder. That pays unless it is narrow: in float64 it costs threefold."""
        codes, latent = sum(self.in_use), self.codebooks[0].shape[1]
        cheaper = codes * self.dimensions <= (3 * self.dimensions + codes) * latent
        return len(self.encoder) == 1 and codes <= JOINT_CODES and cheaper

    def _searched_in(self, dtype: torch.dtype) -> list[Search]:
        """One search for all the levels, or one for each."""
        if dtype not in self._searches:
            joint, scorers = sum(self.in_use) <= JOINT_CODES, []
            for level, codebook in enumerate(self.codebooks):
                keys, bias = codebook.double(), distance_bias(codebook.double())
                if self.router and not level:
                    keys, bias = self.router[0].double(), self.router[1].double()
                if self._folded:
                    bias = bias + keys @ self._exact_encoder[0][1]
                scorer = Scorer.of(keys, bias, self.codebooks[:level] if joint else ())
                scorers.append(Scorer(keys @ self._exact_encoder[0][0], scorer.table) if self._folded else scorer)
            self._searches[dtype] = [Search(scorers, dtype)] if joint else [Search([each], dtype) for each in scorers]
        return self._searches[dtype]

    @cached_property
    def _decoding(self) -> tuple[Tensor, Sequence[Affine]]:
        """All code vectors, already through the decoder's linear start, and the layers that are left."""
        table, offset = torch.cat(list(self.codebooks)), torch.zeros((), device=self.device)
        if self.decoder:
            table, offset = linear(table, self.decoder[0][0]), self.decoder[0][1]
        if len(self.decoder) <= 1:
            table, offset = table * self.scale, offset * self.scale + self.centre
        table[: self.in_use[0]] += offset
        return table, self.decoder[1:]


def _through(layers: Sequence[Affine], rows: Tensor) -> Tensor:
    for number, (weight, bias) in enumerate(layers):
        rows = linear(rows.relu() if number else rows, weight, bias)
    return rows
