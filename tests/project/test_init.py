"""`sidmill init`, from a built wheel."""

import shutil
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from projects import Project

import sidmill
from sidmill.project.scaffold import create


def environment_with(wheel, folder):
    """A new environment that has the wheel, and borrows this one's other packages."""
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    Project(folder).run(sys.executable, "-m", "pip", "--python", folder / "bin/python", "install", "--no-deps", wheel)
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    return folder


def test_a_project_from_a_wheel_trains_after_the_wheel_and_its_environment_are_gone(tmp_path, prefect, trained):
    (tmp_path / "outside").mkdir()
    outside = Project(tmp_path / "outside", PYTHONPATH="")
    outside.run(sys.executable, "-m", "build", "--no-isolation", "--outdir", "dist", trained.folder)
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

    installs = [line for line in project.run("env", "make", "--dry-run", "train").splitlines() if "pip install" in line]
    assert installs
    assert all(f"vendor/{wheel.name}" in line for line in installs)


def test_init_keeps_the_users_files_and_overwrites_nothing(tmp_path):
    (tmp_path / "items.csv").write_text("mine")
    create(tmp_path)
    (tmp_path / "params.yaml").write_text("edited")
    with pytest.raises(sidmill.InputError, match="exists already"):
        create(tmp_path)
    assert [(tmp_path / name).read_text() for name in ("items.csv", "params.yaml")] == ["mine", "edited"]
    with pytest.raises(sidmill.InputError, match="is a file"):
        create(tmp_path / "items.csv/project")
