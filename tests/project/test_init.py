"""`sidmill init`, from a built wheel."""

import json
import re
import shutil
import sys
import sysconfig
import venv
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from projects import CATALOG, Project, until

import sidmill
from benchmarks.team import free_port
from sidmill.params import parse, read_file
from sidmill.project.scaffold import create, upgrade
from sidmill.release.diff import diff


def environment_with(wheel, folder):
    """A new environment that has the wheel, and borrows this one's other packages."""
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    install = ["--python", folder / "bin/python", "install", "--no-deps", "--no-compile", wheel]
    Project(folder).run(sys.executable, "-m", "pip", *install)
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    return folder


def test_a_checkout_trains_from_its_own_source_as_a_project_does(tmp_path, prefect, trained):
    checkout = Project.checkout(tmp_path / "checkout", trained.venv)
    checkout.environment |= {"PREFECT_API_URL": str(prefect.base_url), "PYTHONPATH": ""}
    with (checkout / "src/sidmill/stages/assign.py").open("a") as file:
        file.write('\nprint("my own source")\n')
    assert "my own source" in checkout.run("make", "train")
    assert (checkout / "data/release/index.json").read_bytes() == (trained / "data/release/index.json").read_bytes()
    assert checkout.run("git", "status", "--porcelain") == f" M src/sidmill/stages/assign.py\n{trained.status}"


def test_a_project_from_a_wheel_trains_after_the_wheel_and_its_environment_are_gone(tmp_path, prefect, trained):
    (tmp_path / "outside").mkdir()
    outside = Project(tmp_path / "outside", PYTHONPATH="")
    source = Project.checkout(outside / "source").folder
    outside.run(sys.executable, "-m", "build", "--no-isolation", "--outdir", "dist", source)
    installed = environment_with(next(outside.folder.glob("dist/*.whl")), outside / "venv")
    outside.run(installed / "bin/sidmill", "init", tmp_path / "mine")
    shutil.rmtree(outside.folder)

    (wheel,) = tmp_path.glob("mine/vendor/*.whl")
    own = environment_with(wheel, tmp_path / "own")
    project = Project(tmp_path / "mine", own, PREFECT_API_URL=str(prefect.base_url), PYTHONPATH="")
    assert str(own) in project.run(own / "bin/python", "-c", "import sidmill; print(sidmill.__file__)")
    project.shrink()
    project.run("make", "train")
    assert (project / "data/release/index.json").read_bytes() == (trained / "data/release/index.json").read_bytes()
    assert all("vendor" in stage.get("do", stage)["deps"] for stage in project.read("dvc.yaml")["stages"].values())

    installs = [line for line in project.run("env", "make", "--dry-run", "train").splitlines() if "[pipeline" in line]
    assert installs
    assert all(f"vendor/{wheel.name}" in line for line in installs)
    follow_the_dockerfile(project, tmp_path / "image")


def follow_the_dockerfile(project, image):
    """In a folder with only the files that it copies. The project's environment stands in for its long install."""
    steps = [
        line.split(" ", 1) for line in (project / "Dockerfile").read_text().splitlines() if re.match("[A-Z]+ ", line)
    ]
    (image / "releases").mkdir(parents=True)
    port, inside, last = free_port(), Project(image, project.venv), dict(steps)
    inside.environment = {name: inside.environment[name] for name in ("PATH", "PROJECT_UNDER_TEST")}
    for *sources, target in (words.split() for kind, words in steps if kind == "COPY"):
        assert {f"!{name}" for name in sources} <= set((project / ".dockerignore").read_text().split())
        project.run("cp", "-r", *sources, image / target)
    (install,) = [words for kind, words in steps if kind == "RUN" and "make ." in words]
    planned = inside.run("sh", "-c", f"{install} --dry-run")
    assert "--constraint requirements.lock vendor/sidmill-" in planned and "--torch-backend cpu" in planned
    assert last["USER"] not in ("root", "0")

    (image / "releases/champion").symlink_to(project / "data/release")
    entry = " ".join(json.loads(last["ENTRYPOINT"]) + json.loads(last["CMD"])).replace("0.0.0.0", "127.0.0.1")
    server = inside.start(*entry.replace("8000", str(port)).split(), "WORKERS=2")
    try:
        until(lambda: "Serving" in server.log.read_text(), server)
        inside.run(*json.loads(last["HEALTHCHECK"].partition("CMD")[2].replace("8000", str(port))))
    finally:
        inside.stop()


def test_init_keeps_the_users_files_and_overwrites_nothing(tmp_path):
    (tmp_path / "items.csv").write_text("mine")
    create(tmp_path)
    (tmp_path / "params.yaml").write_text("edited")
    with pytest.raises(sidmill.InputError, match="exists already"):
        create(tmp_path)
    assert [(tmp_path / name).read_text() for name in ("items.csv", "params.yaml")] == ["mine", "edited"]
    with pytest.raises(sidmill.InputError, match="is a file"):
        create(tmp_path / "items.csv/project")


def test_a_project_of_the_first_release_upgrades_and_retrains_with_its_ids_kept(released, prefect, forking_venv):
    project = Project(released / "project", forking_venv, PREFECT_API_URL=str(prefect.base_url))
    project.run("git", "init")
    first, params = project.champion(), project.read("params.yaml")
    assert "replaced pipelines/retrain.py" in project.run("sidmill", "upgrade")
    assert parse(project.read("params.yaml")) == parse(params | {"format_version": 2})
    assert upgrade(project.folder) == []

    items = pl.DataFrame({"id": [f"item-{n}" for n in range(240)], "vector": np.load("vectors.npy")})
    items.write_parquet(project / CATALOG)
    project.run("make", "retrain", "FORCE=1")
    change = diff(first, project.agreed_champion())
    assert [change[name] for name in ("is_parent", "same_tokenizer", "added", "edited")] == [True, False, 40, 0]
    assert change["moved"] <= 0.05 * 200


def test_upgrade_keeps_an_edited_file_and_says_what_to_merge(released, tmp_path):
    old, fresh = released / "project", tmp_path / "fresh"
    create(fresh)
    edited = (old / "pipelines/train.py").read_text() + "# mine\n"
    (old / "pipelines/train.py").write_text(edited)
    (old / "params.yaml").write_text((old / "params.yaml").read_text().replace("prune:\n  keep_runs: 3", ""))
    (merge,) = [line for line in upgrade(old) if "Merge" in line]
    assert "pipelines/train.py.new" in merge
    assert (old / "pipelines/train.py").read_text() == edited
    assert (old / "pipelines/train.py.new").read_text() == (fresh / "pipelines/train.py").read_text()
    for name in ("Makefile", "dvc.yaml", "pipelines/retrain.py", next(fresh.glob("vendor/*")).relative_to(fresh)):
        assert (old / name).read_bytes() == (fresh / name).read_bytes()
    assert read_file(old / "params.yaml").keys() == read_file(fresh / "params.yaml").keys()
    with pytest.raises(sidmill.InputError, match="no whole sidmill wheel"):
        upgrade(tmp_path)
