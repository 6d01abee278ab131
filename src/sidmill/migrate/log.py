"""The log in prepared data of 51cd8ec and 206f824."""

from pathlib import Path

import polars as pl


def events(folder: Path) -> pl.DataFrame | None:
    """It is one table, with no orders, returns or users' hashes."""
    path = folder / "interactions.parquet"
    return pl.read_parquet(path) if path.exists() else None
