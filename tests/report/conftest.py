import json
import re

import numpy as np
import polars as pl
import pytest

import sidmill

THINGS = ["hammer", "lipstick", "chocolate", "guitar"]
MARKUP = """</script><script>window.ran = 1</script><img src=x onerror="window.ran = 1"><!-- &amp; Zoë"""


@pytest.fixture(scope="session")
def shop(tmp_path_factory):
    """A release of 120 items of four kinds."""
    folder, kinds = tmp_path_factory.mktemp("shop"), np.arange(120) % 4
    vectors = 10 * np.eye(16)[kinds] + np.random.default_rng(0).normal(size=(120, 16))
    titles = [f"Acme {THINGS[kind]} number {n}" for n, kind in enumerate(kinds)]
    table = {"key": [f"sku-{n}" for n in range(120)], "title": titles, "embedding": vectors.tolist()}
    pl.DataFrame(table).write_parquet(folder / "items.parquet")
    release = sidmill.fit(folder / "items.parquet", model={"codebook_sizes": [16, 2, 32]}, train={"epochs": 4})
    release.save(folder / "release")
    return folder / "release"


@pytest.fixture(scope="session")
def marked_up(shop):
    """The report of a child of `shop` whose one new item fits badly, and has markup for a key and a title."""
    item = {"id": [MARKUP], "title": [MARKUP], "embedding": np.linspace(-9, 9, 16, dtype=np.float32)[None]}
    sidmill.add(shop, item, shop.with_name("child"))
    return shop.with_name("child") / "report.html", MARKUP


@pytest.fixture
def data_in():
    """What a page gives its script."""
    return lambda page: json.loads(re.search(rb'id="data">(.*?)</script>', page)[1])
