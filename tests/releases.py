"""Small releases, and ways to make them, that the tests of several folders share."""

import numpy as np
import polars as pl
import pytest
from typer.testing import CliRunner

import sidmill
from sidmill.cli import app

SMALL = {"model.codebook_sizes": [16, 16, 16], "train.epochs": 4, "train.batch_size": 128, "runtime.progress": False}
TINY = {"kind": "rqkmeans", "codebook_sizes": [6, 5, 7]}
KEYS = ["007", "a/b c?é", *(f"sku-{n}" for n in range(2, 80))]
TITLES = ["Bond \x1b[2J", *(f"Item {n}" for n in range(1, 80))]
WORDS = ["red", "green", "blue", "grey"]


@pytest.fixture
def run():
    """Run a command in this process, and return its output."""
    return lambda *words: CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False).stdout


@pytest.fixture(scope="session")
def fit():
    """`sidmill.fit` with a small model."""
    return lambda catalog, params=None, **options: sidmill.fit(catalog, params=SMALL | (params or {}), **options)


@pytest.fixture(scope="session")
def table(tmp_path_factory):
    """Writes a catalog of keys and vectors, and gives its path."""

    def write(keys, vectors):
        path = tmp_path_factory.mktemp("catalog") / "items.parquet"
        pl.DataFrame({"id": list(map(str, keys)), "embedding": np.asarray(vectors, "f4")}).write_parquet(path)
        return path

    return write


@pytest.fixture(scope="session")
def vectors():
    return np.random.default_rng(0).normal(size=(len(KEYS), 8)).astype(np.float32)


@pytest.fixture(scope="session")
def releases(tmp_path_factory, vectors):
    """The folders of two releases of one catalog, with different IDs. The catalog lies beside them."""
    folder = tmp_path_factory.mktemp("releases")
    pl.DataFrame({"key": KEYS, "title": TITLES, "embedding": vectors.tolist()}).write_parquet(folder / "items.parquet")
    for seed in (0, 1):
        model = {"kind": "rqkmeans", "codebook_sizes": [4, 5, 12]}
        sidmill.fit(folder / "items.parquet", seed=seed, model=model, train={"epochs": 1}).save(folder / str(seed))
    return folder / "0", folder / "1"


@pytest.fixture(scope="session")
def worded(tmp_path_factory):
    """The folder of a release of texts."""
    folder = tmp_path_factory.mktemp("worded")
    titles = ["Steel claw hammer", "Cordless drill", "Red lipstick", "Black mascara", "Dark chocolate", "Green tea"]
    pl.DataFrame({"key": [title.split()[-1] for title in titles], "title": titles}).write_csv(folder / "items.csv")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SIDMILL_CACHE", str(folder / "cache"))
        release = sidmill.fit(folder / "items.csv", model={"kind": "rqkmeans", "codebook_sizes": [6, 2]})
    release.save(folder / "release")
    return folder / "release"


@pytest.fixture(scope="session")
def release_of(tmp_path_factory):
    """The folder of a quick release of random vectors, with these keys."""

    def release_of(keys, titles=None, **params):
        folder = tmp_path_factory.mktemp("release")
        vectors = np.random.default_rng(0).normal(size=(len(keys), 8))
        table = {"key": keys, "title": titles or keys, "embedding": vectors.tolist()}
        pl.DataFrame(table).write_parquet(folder / "items.parquet")
        sidmill.fit(folder / "items.parquet", model=TINY, train={"epochs": 1}, **params).save(folder / "release")
        return folder / "release"

    return release_of


@pytest.fixture(scope="session")
def named(release_of):
    """A release whose keys are not item numbers."""
    return release_of(["007", "NA", 'say "hi", é', "9223372036854775808", *(f"sku-{n}" for n in range(56))])


@pytest.fixture(scope="session")
def shop(tmp_path_factory):
    """A release with a prefix level, and the log that it was fitted with. A title tells its item's cluster."""
    folder, rng = tmp_path_factory.mktemp("shop"), np.random.default_rng(0)
    clusters = np.arange(48) % len(WORDS)
    items = {
        "key": [f"{n:03}" for n in range(48)],
        "title": [f"{WORDS[cluster]} thing" for cluster in clusters[:-1]] + [""],
        "market": ["us", "us", "de"] * 16,
        "embedding": 10 * np.eye(8)[clusters] + rng.normal(size=(48, 8)),
    }
    pl.DataFrame(items).write_parquet(folder / "items.parquet")
    rows = [(f"u{user}", key) for user in range(30) for key in rng.choice(items["key"], 1 + user % 9, replace=False)]
    log = pl.DataFrame(rows, ["user", "item"], orient="row").with_columns(timestamp=rng.permutation(len(rows)))
    log.write_csv(folder / "log.csv")
    model = {"kind": "rqkmeans", "codebook_sizes": [4, 3, 6], "prefix_columns": ["market"]}
    settings = {"model": model, "train": {"epochs": 1}, "prepare": {"collaborative_weight": 0}}
    sidmill.fit(folder / "items.parquet", interactions=folder / "log.csv", **settings).save(folder / "release")
    return folder / "release"
