import numpy as np
import polars as pl
import pytest

import sidmill
from sidmill.commands.add import add

GROUPS, SIZE, OLD = 30, 10, 8  # of each group, the items from `OLD` on are added after training


class Shop:
    """Items "group-number", alike in content within a group. Each user takes one item of each group in turn."""

    params = {"recommender.epochs": 5, "tracking.tensorboard": False}  # noqa: RUF012

    def __init__(self, folder):
        self.folder, rng = folder, np.random.default_rng(0)
        group, number = np.divmod(np.arange(GROUPS * SIZE), SIZE)
        vectors = rng.standard_normal((GROUPS, 24))[group] + 0.3 * rng.standard_normal((len(group), 24))
        keys = [f"{a}-{b}" for a, b in zip(group, number, strict=True)]
        self.catalog = pl.DataFrame({"key": keys, "title": [f"Item {key}" for key in keys], "embedding": vectors})
        self.old = self.catalog.filter(number < OLD)
        groups = (rng.integers(0, GROUPS, (400, 1)) + np.arange(7)) % GROUPS
        items = [f"{group}-{rng.integers(OLD)}" for group in groups.ravel()]
        self.events = pl.DataFrame({"user": [f"u{user:03}" for user in np.arange(400).repeat(7)], "item": items})
        self.log = self.file("log", self.events)
        self.release = self.fit("release", self.old)
        self.added = add(self.release, self.file("whole", self.catalog), folder / "added")

    def file(self, name, table):
        table.write_parquet(self.folder / f"{name}.parquet")
        return self.folder / f"{name}.parquet"

    def fit(self, name, catalog, sizes=(32, 8, 8), **options):
        model = {"kind": "rqkmeans", "codebook_sizes": sizes, "items_per_code": None}
        release = sidmill.fit(self.file(name, catalog), model=model, train={"epochs": 2}, **options)
        release.save(self.folder / name)
        return release


@pytest.fixture(scope="session")
def shop(tmp_path_factory):
    return Shop(tmp_path_factory.mktemp("shop"))


@pytest.fixture(scope="session")
def recommender(shop):
    """It is saved in the shop's folder, as "model"."""
    return sidmill.Recommender.fit(shop.release, shop.log, shop.folder / "model", params=shop.params)
