"""Runs docs/getting-started.md, and checks the output that it shows."""

import csv
import re
import shlex
from pathlib import Path

import pytest
from typer.testing import CliRunner

from sidmill.cli import app
from sidmill.commands.sample import write_sample
from sidmill.errors import InputError

ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "docs/getting-started.md").read_text()
PRODUCT = r"(P\d{3})[ \t]+([A-Z][a-z].*)"
# What may differ between CPUs, and so is compared by its shape.
VARYING = {
    r"\b[0-9a-f]{12}\b": "NAME",
    r"<a_\d+><b_\d+><c_\d+>": "ID",
    PRODUCT: "PRODUCT",
    r"[1-9]\d* moved": "0 moved",
}


def shape(text):
    for pattern, name in VARYING.items():
        text = re.sub(pattern, name, text)
    return [" ".join(line.split()) for line in text.splitlines()]


def run(command, monkeypatch):
    program, *arguments = shlex.split(command)
    if program == "cd":
        monkeypatch.chdir(*arguments)
        return ""
    if program == "head":
        return "\n".join(Path(arguments[1]).read_text().splitlines()[: -int(arguments[0])])
    assert program == "sidmill"
    result = CliRunner().invoke(app, arguments)
    assert result.exit_code == 0, (command, result.exception)
    return result.stdout


def test_the_commands_print_what_the_page_shows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    session = "".join(re.findall(r"```console\n(.*?)```", PAGE, re.DOTALL))
    printed = {}
    for step in re.split(r"^\$ ", session, flags=re.MULTILINE)[1:]:
        command, _, shown = step.partition("\n")
        printed[command] = run(command, monkeypatch)
        expected, found = shape(shown), shape(printed[command])
        if expected[-1:] == ["..."]:
            expected, found = expected[:-1], found[: len(expected) - 1]
        if expected[:1] == ["..."]:
            expected, found = expected[1:], found[1 - len(expected) :]
        assert found == expected, command

    with Path("items-later.csv").open() as file:
        products = {row["sku"]: row for row in csv.DictReader(file)}
    for key, title in re.findall(PRODUCT, "\n".join([session, *printed.values()])):
        assert products[key]["title"] == title

    def output(part):
        (text,) = (text for command, text in printed.items() if part in command)
        return text

    for part, department in {
        "lookup": "Camping",
        "recommend model-1": "Camping",
        "recommend model-2": "Fishing",
    }.items():
        assert {products[key]["category"] for key, _ in re.findall(PRODUCT, output(part))} == {department}
    assert int(re.search(r"(\d+) moved", output("--previous v1"))[1]) <= 0.05 * 320


def test_the_readmes_ids_are_those_of_the_page():
    examples = re.findall(r"^ +(<a_\S+) +(.*)", (ROOT / "README.md").read_text(), re.MULTILINE)
    assert examples
    assert set(examples) <= set(re.findall(r"(<a_\S+) +P\d+ +(.*)", PAGE))


def test_the_sample_can_be_written_again_but_replaces_no_other_file(tmp_path):
    assert write_sample(tmp_path) == write_sample(tmp_path)
    (tmp_path / "items.csv").unlink()
    (tmp_path / "log.csv").write_text("mine")
    with pytest.raises(InputError, match=r"log\.csv exists"):
        write_sample(tmp_path)
    assert (tmp_path / "log.csv").read_text() == "mine"
    assert not (tmp_path / "items.csv").exists()
