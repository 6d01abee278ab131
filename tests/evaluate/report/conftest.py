import json
import re

import numpy as np
import polars as pl
import pytest

import sidmill

THINGS = ["hammer", "lipstick", "chocolate", "guitar"]
MARKUP = """</script><svg onload="window.ran = 1"><script>window.ran = 1 <!-- & Zoë"""  # titles keep all this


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
    """A child of `shop` whose one new item fits badly, and has markup for a key and a title."""
    item = {"id": [MARKUP], "title": [MARKUP], "embedding": np.linspace(-9, 9, 16, dtype=np.float32)[None]}
    sidmill.add(shop, item, shop.with_name("child"))
    return shop.with_name("child"), MARKUP


@pytest.fixture(scope="session")
def films(tmp_path_factory):
    """A release of 300 films with the keys 1 to 300. Eight have long titles that differ only near their ends."""
    folder, random = tmp_path_factory.mktemp("films"), np.random.default_rng(0)
    titles = ["Toy Story (1995)", "Toy Story 2 (1999)", "The Story of a Toy (2001)"]
    endings = ["Stone", "Chamber", "Prisoner", "Goblet", "Order", "Prince", "Hallows: Part 1", "Hallows: Part 2"]
    titles += [f"Harry Potter, in the director's long and fully restored cut, and the {each}" for each in endings]
    titles += ["WALL·E (2008)", "The Wallet", "Spider-Man (2002)", "Spider Man and the Art of Amélie"]
    titles += [f"{'A long, long title. ' * 10}It ends in zucchini"]
    titles += [f"The {THINGS[n % 4]} ({1900 + n % 90})" for n in range(len(titles), 300)]
    vectors = 4 * np.eye(16)[np.arange(300) % 4] + random.normal(size=(300, 16))
    table = {"key": np.arange(1, 301), "title": titles, "embedding": vectors.tolist()}
    pl.DataFrame(table).write_parquet(folder / "films.parquet")
    sidmill.fit(
        folder / "films.parquet",
        folder / "release",
        model={"codebook_sizes": [12, 4, 32]},
        train={"epochs": 20, "eval_every_steps": 1},
    )
    return folder / "release"


@pytest.fixture(scope="session")
def progress(films):
    """The metrics of `films` by step, and the step of the checkpoint whose codebook was released."""
    from safetensors.numpy import load_file

    checkpoints = sorted(films.with_name("release.work").glob("*/checkpoints/step-*"))
    history = {}
    for step, _, metrics in json.loads((checkpoints[-1] / "progress.json").read_bytes())["history"]:
        history.setdefault(step, {}).update(metrics)
    codebook = load_file(films / "tokenizer.safetensors")["codebooks.0"]
    weights = {int(each.name[5:]): load_file(each / "weights.safetensors").values() for each in checkpoints}
    (released,) = (step for step, tensors in weights.items() if any(np.array_equal(t, codebook) for t in tensors))
    return history, released


@pytest.fixture(scope="session")
def matrices(tmp_path_factory):
    """Releases with no titles: of one item, of one level, and of one long branch."""
    folder = tmp_path_factory.mktemp("matrices")
    for items, sizes in [(1, [2, 2]), (5, [8]), (400, [1, 400])]:
        vectors = np.random.default_rng(0).normal(size=(items, 3))
        release = sidmill.fit(vectors, model={"kind": "rqkmeans", "codebook_sizes": sizes}, train={"epochs": 1})
        release.save(folder / str(items))
    return sorted(folder.iterdir())


@pytest.fixture(scope="session")
def regrouped(tmp_path_factory):
    """A release of two sources under two prefix columns, in which three items have just changed their category."""
    numbers, names = np.arange(240), ["Tools", "Men's <toys>", ""]
    items = pl.DataFrame({"id": numbers, "title": [f"Item {n}" for n in numbers], "price": numbers % 17})
    items = items.with_columns(
        market=pl.Series(["EU", "US"]).gather(numbers % 2),
        category=pl.Series(names).gather(numbers % 3),
        embedding=5 * np.eye(8)[numbers % 6] + np.random.default_rng(0).normal(size=(240, 8)),
    )
    params = {"model.prefix_columns": ["market", "category"], "model.codebook_sizes": [8, 16], "train.epochs": 2}
    first = sidmill.fit(items, params=params | {"data.sources": {"embedding": 3, "price": 1}})
    moved = items[[0, 6, 12]].with_columns(category=pl.lit(names[1]))
    sidmill.add(first, moved, folder := tmp_path_factory.mktemp("regrouped") / "release", retire=[1], reassign=[2])
    return folder


@pytest.fixture(scope="session")
def revised(films):
    """Two releases after `films`. The first retires film 300 and moves 299. The second makes each kind of change."""
    items, folder = pl.read_parquet(films.with_name("films.parquet")), films.parent
    sidmill.add(films, None, folder / "second", retire=[300], reassign=[299])
    edited = items[:2].with_columns(title=pl.format("{}, restored", "title"))
    given = pl.concat([edited, items[:3].with_columns(key=pl.col("key") + 300)])
    sidmill.add(folder / "second", given, folder / "third", retire=[3], reassign=[2, *range(101, 140)])
    return folder / "second", folder / "third"


@pytest.fixture
def data_in():
    """What a page gives its script."""
    return lambda page: json.loads(re.search(rb'id="data">(.*?)</script>', page)[1])
