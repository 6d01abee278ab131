"""A trained model, frozen: vectors to codes and back. numpy does a small job alone, as torch is slow to import."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from importlib import import_module
from itertools import count, takewhile, zip_longest
from typing import TYPE_CHECKING, Any

import numpy as np

from sidmill.tiles import in_parallel, product, tiles

if TYPE_CHECKING:
    import torch

Affine = tuple[np.ndarray, np.ndarray]  # weight and bias

TIE = 2.0**-44  # scores that differ by less than this share of their size are equal, and the first code wins
SMALL_JOB = 2**34  # multiplications that numpy does in less time than torch takes to import


def repeated(rows: np.ndarray, size: int) -> np.ndarray:
    """`rows` over and over, until there are `size` of them."""
    return rows if size == len(rows) else rows[np.arange(size) % len(rows)]


@dataclass(frozen=True, eq=False)
class _Level:
    """The code with the highest `residual · key + bias` in float64 is chosen, and its vector leaves the residual."""

    keys: np.ndarray
    bias: np.ndarray  # float64; the others are float32
    vectors: np.ndarray

    @cached_property
    def tie(self) -> tuple[float, float]:
        """Scores are equal if they differ by less than the first times the residual's length, plus the second."""
        return TIE * float(np.linalg.norm(self.keys, axis=1).max()), TIE * float(abs(self.bias).max())


@dataclass(frozen=True, eq=False)
class Tokenizer:
    """Standardise, encode, then at each level take the best code and subtract its vector.

    A level may have spare codes after those of its codebook, for a catalog to grow into. They repeat the codebook's
    vectors in order, `encode` never gives one, and each costs more than any code before it.
    """

    centre: np.ndarray  # (d,)
    scale: np.ndarray  # ()
    codebooks: Sequence[np.ndarray]  # each (codes in use, latent size)
    encoder: Sequence[Affine] = ()  # with a ReLU between one layer and the next
    decoder: Sequence[Affine] = ()
    router: Affine | None = None  # scores the first level's codes in place of their distance
    spare: Sequence[int] = ()  # how many each level has, if any level has some
    device: "torch.device | None" = None  # where torch does the products

    @property
    def dimensions(self) -> int:
        return len(self.centre)

    @cached_property
    def in_use(self) -> tuple[int, ...]:
        return tuple(len(codebook) for codebook in self.codebooks)

    @cached_property
    def sizes(self) -> tuple[int, ...]:
        """Each level's codes, with the spare ones."""
        return tuple(map(sum, zip_longest(self.in_use, self.spare, fillvalue=0)))

    def with_sizes(self, sizes: Sequence[int]) -> "Tokenizer":
        """The same tokenizer, with as many spare codes as bring its levels to `sizes`."""
        return replace(self, spare=[size - used for size, used in zip(sizes, self.in_use, strict=True)])

    def tensors(self) -> dict[str, np.ndarray]:
        """Spare codes have rows too, so that a reader can look up any ID."""
        named = {"centre": self.centre, "scale": self.scale}
        named |= {f"codebooks.{n}": repeated(self.codebooks[n], size) for n, size in enumerate(self.sizes)}
        if any(self.spare):
            named["spare"] = np.array(self.spare, np.int64)
        layers = {f"encoder.{n}": layer for n, layer in enumerate(self.encoder)}
        layers |= {f"decoder.{n}": layer for n, layer in enumerate(self.decoder)}
        if self.router:
            layers["router"] = repeated(self.router[0], self.sizes[0]), repeated(self.router[1], self.sizes[0])
        for name, (weight, bias) in layers.items():
            named |= {f"{name}.weight": weight, f"{name}.bias": bias}
        return {name: np.asarray(tensor, order="C") for name, tensor in named.items()}

    @classmethod
    def from_tensors(cls, named: Mapping[str, np.ndarray]) -> "Tokenizer":
        def present(pattern: str) -> list[np.ndarray]:
            return [named[name] for name in takewhile(named.__contains__, map(pattern.format, count()))]

        def layers(name: str) -> list[Affine]:
            return list(zip(present(name + ".{}.weight"), present(name + ".{}.bias"), strict=True))

        codebooks, spare = present("codebooks.{}"), named["spare"].tolist() if "spare" in named else ()
        for level, unused in enumerate(spare):
            codebooks[level] = codebooks[level][: len(codebooks[level]) - unused]
        used = len(codebooks[0])
        router = (named["router.weight"][:used], named["router.bias"][:used]) if "router.weight" in named else None
        return cls(named["centre"], named["scale"], codebooks, layers("encoder"), layers("decoder"), router, spare)

    def to(self, device: "torch.device | str") -> "Tokenizer":
        """A copy that works on `device`. MPS has no float64 with which to settle ties, so it gets the CPU."""
        import torch

        return replace(self, device=torch.device("cpu" if torch.device(device).type == "mps" else device))

    @cached_property
    def work(self) -> int:
        """The multiplications that it takes to score every code for one item."""
        return sum(each.size for each in [*self.codebooks, *(weight for weight, _ in self.encoder)])

    def is_small_job(self, rows: int) -> bool:
        return rows * self.work <= SMALL_JOB

    def encode(self, vectors: np.ndarray, advance: Callable[[int], object] = int) -> np.ndarray:
        """(N, levels) codes. An item's codes depend on neither its batch nor the device."""
        small = self.is_small_job(len(vectors))
        if self.device is None and not small:
            return self.to("cpu").encode(vectors, advance)
        codes = np.empty((len(vectors), len(self.codebooks)), np.int64)
        search = self._scored if small or str(self.device) != "cpu" else self._searched

        def encode(part: slice) -> int:
            codes[part] = search(self._input(vectors[part], np.float64))
            return part.stop - part.start

        for done in self.each(encode, self.tiles(len(vectors))):
            advance(done)
        return codes

    def costs(self, vectors: np.ndarray, prefixes: np.ndarray) -> np.ndarray:
        """(N, codes): what each code of the level after `prefixes` would cost each item, up to a constant per item."""
        level, residuals = prefixes.shape[1], self._input(vectors, np.float32)
        levels = self._levels[1]
        for earlier, codes in zip(levels, prefixes.T, strict=False):
            residuals -= earlier.vectors[codes % len(earlier.vectors)]
        costs = product(residuals, levels[level].keys, self.device)
        np.subtract(-levels[level].bias.astype(np.float32), costs, out=costs)
        if self.in_use[level] == self.sizes[level]:
            return costs
        codes, used = np.arange(self.sizes[level]), self.in_use[level]
        rank = np.maximum(codes + 1 - used, 0).astype(np.float32)
        return costs[:, codes % used] + rank * (1 + 2 * np.ptp(costs, axis=1, keepdims=True))

    def errors(self, vectors: np.ndarray, codes: np.ndarray) -> np.ndarray:
        """Each item's squared distance from what its `codes` decode to, in the units of `vectors`."""

        def errors(part: slice) -> np.ndarray:
            missed = self.decode(codes[part])
            missed -= vectors[part]
            return np.einsum("nd,nd->n", missed, missed)

        return np.concatenate([np.empty(0, np.float32), *self.each(errors, self.tiles(len(vectors)))])

    def decode(self, codes: np.ndarray) -> np.ndarray:
        """Any codes before the tokenizer's own are an ID's prefix, which adds nothing."""
        (tables, layers), columns = self._decoding, (codes[:, -len(self.codebooks) :] % self.in_use).T
        summed = tables[0][columns[0]]
        for table, column in zip(tables[1:], columns[1:], strict=True):
            summed += table[column]
        return self._through(layers, summed.clip(min=0)) * self.scale + self.centre if layers else summed

    def tiles(self, rows: int) -> list[slice]:
        widths = [self.dimensions, *self.sizes, *(len(weight) for weight, _ in self.encoder)]
        return tiles(rows, max(widths), self.device)

    def each(self, work: Callable[[Any], Any], parts: Sequence[Any]) -> Any:
        """`map`, in threads if torch does the products. numpy's have threads of their own."""
        return in_parallel(work, parts, self.device) if self.device else map(work, parts)

    @cached_property
    def _scored(self) -> Callable[[np.ndarray], np.ndarray]:
        """The definition of the codes: every score, in float64. `xp` is numpy, or torch on the device."""
        xp: Any = import_module("torch") if self.device else np
        moved = partial(xp.asarray, device=self.device) if self.device else np.asarray
        levels = [
            (moved(each.keys.T, dtype=xp.float64), moved(each.bias), moved(each.vectors), each.tie)
            for each in self._levels[1]
        ]

        def scored(given: np.ndarray) -> np.ndarray:
            residuals, codes = moved(given), []
            for keys, bias, vectors, (per_length, floor) in levels:
                precise = moved(residuals, dtype=xp.float64)
                scores = precise @ keys + bias
                least = xp.amax(scores, 1) - (per_length * (precise * precise).sum(1) ** 0.5 + floor)
                codes.append(moved(scores >= least[:, None], dtype=xp.uint8).argmax(1))
                residuals -= vectors[codes[-1]]
            return xp.stack(codes, 1).cpu().numpy() if self.device else np.stack(codes, 1)

        return scored

    @cached_property
    def _searched(self) -> Callable[[np.ndarray], np.ndarray]:
        """The same codes on a CPU, with most of them ruled out before they are scored."""
        from sidmill.search.nearest_int8 import Search

        levels = [(level, Search(level.keys, level.bias)) for level in self._levels[1]]

        def searched(residuals: np.ndarray) -> np.ndarray:
            codes = []
            for level, search in levels:
                codes.append(search.best(residuals, level.tie))
                if len(codes) < len(levels):
                    residuals -= level.vectors.take(codes[-1], 0)
            return np.stack(codes, 1)

        return searched

    def _input(self, vectors: np.ndarray, dtype: type) -> np.ndarray:
        """What the first level takes, from an encoder in `dtype`. How a float32 product rounds depends on the batch."""
        standard = np.subtract(vectors, self.centre, dtype=np.float32)
        standard /= self.scale
        layers = self._levels[0]
        return self._through(layers, standard.astype(dtype)).astype(np.float32) if layers else standard

    def _through(self, layers: Sequence[Affine], rows: np.ndarray) -> np.ndarray:
        for number, (weight, bias) in enumerate(layers):
            rows = product(rows.clip(min=0) if number else rows, weight.astype(rows.dtype, copy=False), self.device)
            rows += bias
        return rows

    @cached_property
    def _levels(self) -> tuple[Sequence[Affine], list[_Level]]:
        """The encoder's layers that are left to apply, and the levels.

        A linear encoder is folded into the levels where that is less work, and its inverse is precise enough.
        """
        levels = [_Level(each, -0.5 * np.square(each, dtype=np.float64).sum(1), each) for each in self.codebooks]
        if self.router:
            levels[0] = _Level(self.router[0], self.router[1].astype(np.float64), self.codebooks[0])
        codes, latent = sum(self.in_use), self.codebooks[0].shape[1]
        if len(self.encoder) != 1 or codes * self.dimensions > (4 * self.dimensions + codes) * latent:
            return self.encoder, levels
        weight, bias = (each.astype(np.float64) for each in self.encoder[0])
        gram = weight @ weight.T
        if not (spectrum := np.linalg.eigvalsh(gram))[0] > 1e-2 * spectrum[-1]:
            return self.encoder, levels
        inverse = np.linalg.solve(gram, weight)
        return (), [
            _Level(
                (each.keys @ weight).astype("f4"), each.bias + each.keys @ bias, (each.vectors @ inverse).astype("f4")
            )
            for each in levels
        ]

    @cached_property
    def _decoding(self) -> tuple[list[np.ndarray], Sequence[Affine]]:
        """Each level's vectors, already through the decoder's linear start, and the layers that are left."""
        tables, offset = list(self.codebooks), np.zeros((), np.float32)
        if self.decoder:
            tables, offset = [table @ self.decoder[0][0].T for table in tables], self.decoder[0][1]
        if len(self.decoder) <= 1:
            tables, offset = [table * self.scale for table in tables], offset * self.scale + self.centre
        return [tables[0] + offset, *tables[1:]], self.decoder[1:]
