"""`sidmill embed` and `sidmill encode`."""

import os
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest

import sidmill
from sidmill.commands import shard
from sidmill.commands.shard import embed_shards, encode_shards
from sidmill.embed.texts import embed
from sidmill.params import parse

TITLES = [" ".join(np.random.default_rng(n).choice(list("abcdefgh"), 3 + n % 9)) for n in range(90)]
ITEMS = pl.DataFrame({"id": [f"{n:03}" for n in range(90)], "title": TITLES})
NAMES = ["day=1/part-0.parquet", "day=1/part-1.parquet", "day=2/part-0.parquet"]


@pytest.fixture
def shards(tmp_path):
    for name, part in zip(NAMES, ITEMS.iter_slices(30), strict=True):
        part.write_parquet(tmp_path / "shards" / name, mkdir=True)
    ITEMS.clear().write_parquet(tmp_path / "shards/empty.parquet")
    return tmp_path / "shards"


@pytest.fixture
def params(small_encoder):
    return parse({"encoder.name": str(small_encoder), "runtime.device": "cpu"})


@pytest.fixture(scope="module")
def release(small_encoder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharded")
    ITEMS.write_parquet(folder / "items.parquet")
    values = {"encoder.name": str(small_encoder), "model.codebook_sizes": [8, 8, 8], "train.epochs": 2}
    sidmill.fit(folder / "items.parquet", folder / "release", params=values)
    return folder / "release"


def joined(folder):
    return pl.concat(pl.read_parquet(folder / name) for name in NAMES)


def test_shards_get_the_vectors_and_codes_of_the_whole_catalog(shards, params, release, tmp_path):
    assert embed_shards(params, shards, tmp_path / "vectors") == 90
    np.testing.assert_array_equal(joined(tmp_path / "vectors")["vector"].to_numpy(), embed(TITLES, params.encoder))
    expected = list(zip(ITEMS["id"], *sidmill.load(release).encode(TITLES).T, strict=True))
    for source in (shards, tmp_path / "vectors"):
        encode_shards(params, release, source, tmp_path / "codes")
        assert joined(tmp_path / "codes").rows() == expected


def test_ray_writes_the_bytes_of_one_process_and_keeps_a_gpus_process(shards, params, release, tmp_path, monkeypatch):
    pytest.importorskip("ray")
    from sidmill.engine.launchers.ray import cluster

    class Counted(SimpleNamespace):
        def __call__(self, _):
            return {"process": os.getpid(), "gpu": os.environ["CUDA_VISIBLE_DEVICES"]}

    monkeypatch.setenv("RAY_OVERRIDE_RESOURCES", '{"GPU": 1}')  # Ray schedules by it, whether or not there is one
    # The workers embed with the default encoder, which spares each the import of transformers.
    alone, on_ray = (parse({"runtime": {"device": "cpu", **more}}) for more in ({}, {"launcher": "ray", "workers": 2}))
    embed_shards(params, shards, tmp_path / "vectors")
    with cluster(on_ray.runtime):
        for name, chosen in {"one": alone, "ray": on_ray}.items():
            embed_shards(chosen, shards, tmp_path / name / "vectors")
            encode_shards(chosen, release, tmp_path / "vectors", tmp_path / name / "codes")
        with pytest.raises(sidmill.InputError, match="holds vectors already"):
            embed_shards(on_ray, tmp_path / "vectors" / NAMES[0], tmp_path / "twice")
        monkeypatch.setattr(shard, "_Job", Counted)
        done = list(shard._on_ray(Counted(params=parse({"runtime.launcher": "ray"})), [{"n": "n"}] * 4))
    assert [each["gpu"] for each in done] == ["0"] * 4
    assert len({each["process"] for each in done}) == 1
    for file in (f"{kind}/{name}" for kind in ("vectors", "codes") for name in NAMES):
        assert (tmp_path / "ray" / file).read_bytes() == (tmp_path / "one" / file).read_bytes()


def test_only_missing_and_edited_shards_are_done_again(shards, params, tmp_path):
    out = tmp_path / "vectors"
    embed_shards(params, shards, out)
    kept = (out / NAMES[2]).stat().st_ino
    (out / NAMES[0]).unlink()
    ITEMS[30:40].write_parquet(shards / NAMES[1])
    assert embed_shards(params, shards, out) == len(joined(out)) == 70
    assert (out / NAMES[2]).stat().st_ino == kept


def test_other_files_are_neither_replaced_nor_left_among_the_output(shards, params, tmp_path):
    ITEMS.write_parquet(tmp_path / "mine" / NAMES[0], mkdir=True)
    with pytest.raises(sidmill.InputError, match="not the output of one of these shards"):
        embed_shards(params, shards, tmp_path / "mine")
    assert pl.read_parquet(tmp_path / "mine" / NAMES[0]).equals(ITEMS)
    with pytest.raises(sidmill.InputError, match="lies inside"):
        embed_shards(params, shards, shards / "vectors")
    embed_shards(params, shards, tmp_path / "out")
    (shards / NAMES[0]).unlink()
    with pytest.raises(sidmill.InputError, match="not the output of one of these shards"):
        embed_shards(params, shards, tmp_path / "out")
