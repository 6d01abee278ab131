"""The mechanism of `migrate.params`, on a table of its own. test_manual.py puts the real keys through the real one."""

import logging

import pytest

from sidmill import InputError
from sidmill.migrate import params as migrate
from sidmill.params import gather, read_file

OLD = """\
# Ours.
format_version: 1
preset: null  # none yet

fitting:  # tuned in May
  passes: 7  # 9 was no better

train:
  lr: 1e-3
  fast: true  # why not

sweep:
  fitting: {passes: [1, 2]}
"""


@pytest.fixture(autouse=True)
def table(monkeypatch):
    monkeypatch.setattr(migrate, "MOVED", {"fitting.passes": "train.epochs"})
    monkeypatch.setattr(migrate, "DROPPED", {"train.fast": "it always is"})


def test_the_later_value_wins_under_either_key():
    assert gather({"fitting.passes": 7}).parse().train.epochs == 7
    assert gather({"fitting": {"passes": 7}}, ["train.epochs=3"]).parse().train.epochs == 3
    assert gather({"train.epochs": 3}, ["fitting.passes=7"]).parse().train.epochs == 7
    assert gather({"fitting": None}).parse(inherited={"fitting": {"passes": 5}}).train.epochs == 5
    with pytest.raises(InputError, match=r"fitting.passes: this is now train.epochs, which is set to another"):
        gather({"fitting.passes": 7, "train.epochs": 3}).parse()


def test_a_dropped_key_is_named(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("sidmill"), "propagate", True)
    assert gather(None, ["train.fast=true"]).parse() == gather(None).parse()
    assert "--set: train.fast is gone, as it always is." in caplog.text


def test_a_file_is_rewritten_with_its_values_and_comments_and_each_change_is_named(tmp_path):
    (path := tmp_path / "params.yaml").write_text(OLD)
    with pytest.raises(InputError, match=r"fitting.passes is now train.epochs. Run `sidmill upgrade`"):
        migrate.check_current(read_file(path), "params.yaml")
    text, changes = migrate.rewritten(OLD, "params.yaml")
    assert changes == [
        "fitting.passes is now train.epochs",
        "train.fast is gone, as it always is",
        "sweep.fitting.passes is now sweep.train.epochs",
    ]
    for kept in ("# Ours.\nformat_version: 2\npreset: null  # none yet", "# tuned in May", "7  # 9 was no better"):
        assert kept in text
    path.write_text(text)
    sweep = {"train": {"epochs": [1, 2]}}
    assert read_file(path) == {"preset": None, "train": {"epochs": 7, "lr": 0.001}, "sweep": sweep}
    assert migrate.rewritten(text, "params.yaml") == (text, [])
