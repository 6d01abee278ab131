"""Item numbers: whole numbers from 0 that stand for keys in other tools' files, and hold along a lineage."""

import polars as pl

NUMBER = "number"


def whole_numbers(keys: pl.Series) -> pl.Series | None:
    """The keys as integers, if that loses nothing: "007" is not 7."""
    numbers = keys.cast(pl.Int64, strict=False)
    return numbers if numbers.cast(pl.String).eq_missing(keys).all() else None


def first_numbers(keys: pl.Series) -> pl.Series:
    """0 to N − 1, in order. Keys that are those numbers stay, so the user's other files still fit."""
    numbers = whole_numbers(keys)
    if numbers is None or (numbers.min(), numbers.max()) != (0, len(keys) - 1):
        numbers = pl.int_range(len(keys), eager=True)
    return numbers.alias(NUMBER)


def next_numbers(given: pl.DataFrame, keys: pl.Series) -> pl.Series:
    """A key that the lineage has had keeps its number, and new ones count on from the highest that was ever given.

    While every item's number is its key, that goes for new items too. `given` has the keys and numbers given so far.
    """
    given = given.select("key", NUMBER).drop_nulls(NUMBER).unique(NUMBER, keep="first", maintain_order=True)
    named = given.drop_nulls("key")
    own = whole_numbers(keys)
    if own is not None and (own >= 0).all() and (named["key"] == named[NUMBER].cast(pl.String)).all():
        return own.alias(NUMBER)
    known = keys.to_frame("key").join(named.unique("key", keep="first"), "key", "left", maintain_order="left")[NUMBER]
    return known.fill_null(known.is_null().cum_sum().cast(pl.Int64) + given[NUMBER].max())
