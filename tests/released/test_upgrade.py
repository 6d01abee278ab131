"""`sidmill upgrade` on the projects of both released commits, without running them."""

import re
from functools import reduce
from operator import getitem
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from sidmill import InputError
from sidmill.params import gather, read_file
from sidmill.project import open_pipeline
from sidmill.project.scaffold import create, upgrade


@pytest.mark.parametrize("archive", ["released", "released_2"])
def test_old_params_are_refused_until_they_are_rewritten_with_their_meaning_and_comments(archive, request, monkeypatch):
    request.getfixturevalue(archive)
    monkeypatch.chdir("project")
    path = Path("params.yaml")
    path.write_text(text := path.read_text().replace("seeds: []", "seeds: [3]"))
    before = gather(path).parse()
    with pytest.raises(InputError, match="Run `sidmill upgrade`"):
        open_pipeline()

    assert "recommend.seeds is now recommender.audit.seeds" in "\n".join(upgrade(Path()))
    assert open_pipeline().params == before
    assert before.recommender.audit.seeds == (3,)
    assert all(comment in path.read_text() for comment in re.findall("# .*", text))
    for stage in YAML(typ="safe").load(Path("dvc.yaml"))["stages"].values():
        for key in stage.get("do", stage).get("params", ()):  # DVC fails on a key that the file lacks
            reduce(getitem, key.split("."), read_file(path))
    assert upgrade(Path()) == []


@pytest.mark.parametrize(("split", "named"), [("leave-one-out", True), ("time", False)])
def test_a_line_that_gives_an_old_default_is_named_and_kept(released_2, split, named):
    path = Path("project/params.yaml")
    path.write_text(path.read_text().replace("prepare:\n", f"prepare:\n  split: {split}\n"))
    assert ('prepare.split: "leave-one-out" is no longer the default' in "\n".join(upgrade(path.parent))) == named
    assert read_file(path)["prepare"]["split"] == split


def test_the_kind_levels_and_filter_that_the_old_template_gave_are_named(released_2):
    path = Path("project/params.yaml")
    path.write_text(path.read_text().replace("codebook_sizes: [8, 8, 8]", "codebook_sizes: [256, 256, 256]"))
    said = "\n".join(upgrade(path.parent))
    assert 'model.kind: "rqvae" is no longer' in said
    assert "model.codebook_sizes: [256, 256, 256] is no longer" in said
    assert "recommender.filter_seen: true is no longer" in said


def test_old_keys_that_are_typed_into_a_new_project_take_effect(tmp_path, monkeypatch):
    create(tmp_path)
    monkeypatch.chdir(tmp_path)
    with Path("params.yaml").open("a") as file:
        file.write("\nrecommend:\n  keep: true\n  seeds: [1]\n")
    assert open_pipeline().params.recommender.keep
    assert read_file(Path("params.yaml"))["recommender"]["audit"]["seeds"] == [1]
