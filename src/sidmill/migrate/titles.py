"""Titles that earlier versions cut short as they stored them. One that only gets its end back has not been edited."""

import polars as pl

CUT_AT = 120  # characters


def with_ends(stored: pl.Expr, now: pl.Expr) -> pl.Expr:
    """The `stored` titles, with each that was cut from its title `now` made whole."""
    return pl.when(stored == now.str.head(CUT_AT)).then(now).otherwise(stored)
