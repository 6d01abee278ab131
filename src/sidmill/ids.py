"""IDs as rows of codes, and as tokens."""

import string
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from sidmill.errors import InputError
from sidmill.params.model import MAX_CODES

LETTERS = string.ascii_lowercase
NONE = -1  # in place of a code or a row


@dataclass(frozen=True)
class PreviousIds:
    """What a catalog's items had before. The first five have a row for every item."""

    old: np.ndarray  # (items, levels): the ID that the item has or, if it returns, once had; NONE if it is new
    surviving: np.ndarray  # it is in the parent
    edited: np.ndarray  # it survives, with other content
    regrouped: np.ndarray  # it survives, with another value in a prefix column, so it must move
    reassigned: np.ndarray  # it survives, and the user wants it to move
    taken: np.ndarray  # every ID that the lineage has given out, none of which another item may get
    former: np.ndarray  # the reserved IDs that an item of this catalog may take back
    former_rows: np.ndarray  # that item

    @property
    def new(self) -> np.ndarray:
        return self.old[:, 0] == NONE

    @property
    def forced(self) -> np.ndarray:
        return self.regrouped | self.reassigned

    @property
    def returning(self) -> np.ndarray:
        return ~self.surviving & ~self.new


def prefix_codes(
    values: Sequence[pl.Series], known: Sequence[Mapping[str, Any]]
) -> tuple[list[np.ndarray], list[dict[str, Any]]]:
    """Each item's code in each prefix column, and each column's name and values, as a manifest holds them.

    A code is a place among the values. Those that are `known` keep theirs, and new ones follow in alphabetical order.
    A level's `size` leaves room for as many values again, so that a new one seldom changes the vocabulary.
    """
    codes, columns = [], []
    for level, column in enumerate(values):
        old = known[level]["values"] if known else []
        names = [*old, *sorted(set(column.unique()) - set(old))]
        if len(names) > MAX_CODES:
            raise InputError(
                f'model.prefix_columns: "{column.name}" has {len(names):,} values. The limit is {MAX_CODES:,}.'
            )
        codes.append(column.replace_strict(names, list(range(len(names))), return_dtype=pl.Int64).to_numpy())
        size = known[level]["size"] if known else 0
        size = size if len(names) <= size else min(max(2 ** (2 * len(names) - 1).bit_length(), 16), MAX_CODES)
        columns.append({"column": column.name, "values": names, "size": size})
    return codes, columns


def packed(codes: np.ndarray) -> np.ndarray:
    """One integer per row, equal for equal rows and ordered as the rows are, however many levels there are."""
    numbers = np.zeros(len(codes), np.int64)
    for column in codes.T:
        size = int(column.max(initial=0)) + 1
        if int(numbers.max(initial=0)) >= 2**62 // size:
            numbers = np.unique(numbers, return_inverse=True)[1]
        numbers = numbers * size + column
    return numbers


def groups(codes: np.ndarray) -> np.ndarray:
    """Number the distinct rows of `codes` from 0, and give each row its number."""
    numbers = packed(codes)
    if numbers.max(initial=0) < 4 * len(numbers):  # a table is quicker than a sort
        return (np.cumsum(np.bincount(numbers) > 0) - 1)[numbers]
    return np.unique(numbers, return_inverse=True)[1]


def without_gaps(codes: np.ndarray) -> tuple[np.ndarray, list[int]]:
    """Any tool's codes, renumbered from 0 at each level, and how many each level then has."""
    codes = np.stack([np.unique(column, return_inverse=True)[1] for column in codes.T], 1)
    return codes, (codes.max(0) + 1).tolist()


def collision_rate(codes: np.ndarray) -> float:
    """(items − distinct IDs) / items."""
    return 1 - (np.count_nonzero(np.diff(np.sort(packed(codes)))) + 1) / len(codes)


def usage(codes: np.ndarray) -> dict[str, Any]:
    """Collisions, and for each level the codes in use and the perplexity: how many evenly used codes they amount to."""
    shares = [counts[counts > 0] / len(codes) for counts in map(np.bincount, codes.T)]
    return {
        "items": len(codes),
        "collision_rate": collision_rate(codes),
        "codes_used": [len(level) for level in shares],
        "perplexity": [round(float(np.exp(-(level * np.log(level)).sum())), 2) for level in shares],
    }


def tokens(codes: Sequence[int]) -> list[str]:
    return [f"<{letter}_{code}>" for letter, code in zip(LETTERS, codes, strict=False)]


def vocabulary(sizes: Sequence[int]) -> list[list[str]]:
    """Each level's tokens. Unused codes are there too, so a model's vocabulary serves later releases as well."""
    return [[f"<{letter}_{code}>" for code in range(size)] for letter, size in zip(LETTERS, sizes, strict=False)]


def level_columns(levels: int) -> list[str]:
    """The names of the levels in a table: a, b, c and so on, as in the tokens."""
    return list(LETTERS[:levels])


def code_columns(codes: np.ndarray, prefix: str = "") -> list[pl.Series]:
    names = level_columns(codes.shape[1])
    return [pl.Series(prefix + name, column, pl.Int32) for name, column in zip(names, codes.T, strict=True)]


def token_text(levels: int, prefix: str = "", between: str = "") -> pl.Expr:
    """The tokens of a table's code columns, joined by `between`."""
    pattern = between.join(f"<{name}_{{}}>" for name in level_columns(levels))
    return pl.format(pattern, *(prefix + name for name in level_columns(levels)))
