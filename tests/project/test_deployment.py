"""`make deploy` judges what a worker's clone will have, with real git and DVC, and with folders as their remotes."""

import shutil
import subprocess
from contextlib import chdir
from pathlib import Path

import pytest
from dvc.cli import main as dvc
from projects import CATALOG, Project

from sidmill import InputError
from sidmill.project import source
from sidmill.project.deployment import Source
from sidmill.project.scaffold import create

PUSH = "git add --all && git -c user.name=a -c user.email=a@example.com commit -qm a && git push -q"


def shell(script):
    subprocess.run(["sh", "-ec", script], check=True, capture_output=True)


@pytest.fixture(scope="module")
def pushed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pushed")
    create(folder / "shop")
    Project(folder / "shop").shrink()
    with chdir(folder / "shop"), pytest.MonkeyPatch.context() as patch:
        patch.setenv("DVC_SITE_CACHE_DIR", str(folder / "dvc-site"))
        for command in (["remote", "add", "--default", "shelf", str(folder / "shelf")], ["add", CATALOG], ["push"]):
            assert dvc([*command, "--quiet"]) == 0
        shell("git init --bare ../shop.git; git remote add origin ../shop.git; git config push.default upstream")
        shell(f"git checkout -b mine; {PUSH} --set-upstream origin mine:trunk")
    return folder


@pytest.fixture
def shop(pushed, tmp_path, monkeypatch):
    """A project that is ready to deploy."""
    for name in ("shop", "shop.git"):
        shutil.copytree(pushed / name, tmp_path / name)
    monkeypatch.chdir(tmp_path / "shop")
    monkeypatch.setenv("DVC_SITE_CACHE_DIR", str(tmp_path / "dvc-site"))
    monkeypatch.setenv("DVC_GLOBAL_CONFIG_DIR", str(tmp_path))
    shell(f"git remote set-url origin {tmp_path}/shop.git")
    return Project(tmp_path / "shop")


def test_workers_clone_the_upstream_branch_whatever_else_lies_in_this_copy(shop, tmp_path):
    Path("notes.txt").touch()
    assert dvc(["remote", "modify", "--local", "shelf", "jobs", "2"]) == 0
    assert source() == Source(f"{tmp_path}/shop.git", "trunk", "")


@pytest.mark.parametrize(
    ("script", "fault"),
    [
        (f"cp .dvc/config .dvc/config.local; : > .dvc/config; {PUSH}", "need a default DVC remote in .dvc/config"),
        (f"cp .dvc/config ../config; : > .dvc/config; {PUSH}", "need a default DVC remote in .dvc/config"),
        (f"cp .dvc/config ../own; : > .dvc/config; {PUSH}; cp ../own .dvc/config", "another .dvc/config"),
        ("git update-index --skip-worktree .dvc/config; echo '#' >> .dvc/config", "another .dvc/config"),
        ("sed 's/url = .*/&2/' .dvc/config > .dvc/config.local", "push to another DVC remote"),
        (f"sed -i.old 's,url = .*,url = ../../shelf,' .dvc/config; {PUSH}", "relative path"),
        ("git remote set-url origin ../shop.git", "relative path"),
        ("echo '#' >> params.yaml", "another params.yaml"),
        (f"echo '*.whl' >> .git/info/exclude; git rm --cached vendor/*.whl; {PUSH}", r"\.whl, which is not in git"),
        (f"git rm {CATALOG}.dvc; {PUSH}", f"data.path: a worker's clone will not have {CATALOG}"),
        (f"echo '#' >> params.yaml; {PUSH} --dry-run", "not all pushed"),
    ],
)
def test_what_only_this_copy_has_is_refused(shop, script, fault):
    shell(script)
    with pytest.raises(InputError, match=fault):
        source()


def test_data_that_was_not_pushed_to_dvc_is_refused(shop):
    Path("data/raw/log.csv").write_text("user,item\n")
    assert dvc(["add", "--quiet", "data/raw/log.csv"]) == 0
    shell(PUSH)
    with pytest.raises(InputError, match=r"need data/raw/log\.csv, which DVC's remote does not have"):
        source()


def test_an_input_outside_the_project_needs_its_absolute_path(shop, tmp_path):
    (tmp_path / "log.csv").touch()
    shop.set({"data.interactions": "../log.csv"})
    shell(PUSH)
    with pytest.raises(InputError, match=r"data\.interactions: a worker's clone will not have"):
        source()
    shop.set({"data.interactions": str(tmp_path / "log.csv")})
    shell(PUSH)
    assert source().branch == "trunk"
