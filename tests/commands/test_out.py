"""No command writes into a release or a model."""

from pathlib import Path

import pytest
from typer.testing import CliRunner

import sidmill
from sidmill.cli import app

COMMANDS = {
    "recommend recommender --interactions log.csv --out": ["items.parquet", "next.parquet"],
    "export child --format openonerec --out": ["items.parquet", "deeper/ids.parquet"],
    "export child --format lcrec --out": ["", "lcrec"],
    "fit grown.parquet --out": ["next"],
    "add child grown.parquet --out": ["next"],
    "recommender fit child --interactions log.csv --out": ["next"],
    "encode child grown.parquet --out": ["", "codes"],
    "train trajectory --out": ["", "run"],
    "init": ["", "project"],
}


@pytest.mark.parametrize("folder", ["parent", "recommender", "project/releases/champion"])
def test_every_command_refuses_a_place_in_a_release_or_a_model(released_2, folder):
    before = {file: file.read_bytes() for file in Path(folder).iterdir()}
    for command, places in COMMANDS.items():
        for place in places:
            with pytest.raises(sidmill.InputError, match="is never changed"):
                CliRunner().invoke(app, [*command.split(), f"{folder}/{place}"], catch_exceptions=False)
    for stored in (sidmill.load("child"), sidmill.Recommender.load("recommender")):
        with pytest.raises(sidmill.InputError, match="is never changed"):
            stored.save(f"{folder}/copy")
    assert {file: file.read_bytes() for file in Path(folder).iterdir()} == before


def test_an_export_cannot_replace_the_weights_of_a_recipes_model(released):
    words = ["export", "child", "--format", "csv", "--out", "trajectory/model.safetensors"]
    with pytest.raises(sidmill.InputError, match="lies in the model"):
        CliRunner().invoke(app, words, catch_exceptions=False)
