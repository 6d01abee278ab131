import polars as pl
import pytest


@pytest.fixture(scope="session")
def histories(shop):
    """Each user's keys, oldest first."""
    log = pl.read_csv(shop.with_name("log.csv"), schema_overrides={"item": pl.String}).sort("timestamp")
    return dict(log.group_by("user").agg("item").rows())
