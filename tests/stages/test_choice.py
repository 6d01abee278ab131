"""The defaults choose the kind and the levels by the catalog's size."""

import logging

import numpy as np
import polars as pl
import pytest

import sidmill
from sidmill import InputError
from sidmill.commands.fit import fit_prepared
from sidmill.params import parse
from sidmill.release.lineage import PREFIX
from sidmill.stages import choice
from sidmill.stages.prepare import prepare, read_items


def chosen(items, values=(), **columns):
    table = pl.DataFrame({"key": np.zeros(items, np.int8), **{PREFIX + name: each for name, each in columns.items()}})
    model = choice.with_choices(parse(dict(values)), table, None).model
    return model.kind, list(model.codebook_sizes)


@pytest.mark.parametrize(
    ("items", "values", "kind", "sizes"),
    [
        (250_000, {}, "rqvae", [256] * 3),
        (1_048_576, {}, "rqkmeans", [256] * 3),
        (1_048_577, {}, "rqkmeans", [256] * 4),
        (100_000, {"model.codebook_sizes": [4096] * 3}, "rqvae", [4096] * 3),
        (100_001, {"model.codebook_sizes": [4096] * 3}, "rqkmeans", [4096] * 3),
        (2_000_000, {"model.kind": "rqvae", "model.codebook_sizes": [256] * 3}, "rqvae", [256] * 3),
        (2_000_000, {"model.latent_size": 32}, "rqvae", [256] * 4),
        (2_000_000, {"model.level_epochs": [0, 1, 2]}, "rqkmeans", [256] * 3),
        (2_000_000, {"train.init": {"path": "run"}}, "rqvae", [256] * 3),
        (300_000, {"preset": "staged"}, "rqvae", [256] * 4),
    ],
)
def test_the_size_decides_only_what_the_params_leave_open(items, values, kind, sizes):
    assert chosen(items, values) == (kind, sizes)


def test_prefix_columns_spare_a_level():
    assert chosen(2_000_000, market=pl.Series(["de", "fr"]).gather(np.arange(2_000_000) % 2))[1] == [256] * 3


def test_a_choice_is_said_recorded_and_kept_by_a_child(clustered, tmp_path, monkeypatch, caplog):
    vectors, quick = clustered(400), {"train.epochs": 2}
    with monkeypatch.context() as lowered, caplog.at_level(logging.INFO, "sidmill"):
        lowered.setattr(choice, "RQVAE_UP_TO", 100)
        lowered.setattr(choice, "IDS_PER_ITEM", 2**16)
        parent = sidmill.fit(vectors[:300], tmp_path / "v1", params=quick)
        assert sidmill.fit(vectors[:300], tmp_path / "v1", params=quick).name == parent.name
    assert "For 300 items, model.kind is rqkmeans" in caplog.text
    assert "model.codebook_sizes is [256, 256, 256, 256]" in caplog.text

    params = parse(quick)  # as in a project, whose params inherit nothing
    child = fit_prepared(params, prepare(params, read_items(params, parent, vectors), parent), parent, tmp_path)
    for release in (parent, child):
        model = release.manifest["params"]["model"]
        assert (model["kind"], model["codebook_sizes"], release.ids.shape[1]) == ("rqkmeans", [256] * 4, 4)
    with pytest.raises(InputError, match=r"model\.kind is rqvae, but release"):
        sidmill.fit(vectors, previous=parent, model={"kind": "rqvae"})
