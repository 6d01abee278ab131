"""A run in a worker's fresh clone: it fetches what the team has pushed, and pushes what it makes."""

import subprocess
import zipfile
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from sidmill.errors import InputError, SidmillError
from sidmill.project import graph
from sidmill.project.layout import CHAMPION, RAW, RELEASES, VENDOR
from sidmill.project.scaffold import PACKAGE

# What a run may change. Outputs are in DVC, so these hold only hashes, params and the champion's link.
VERSIONED = ("dvc.lock", "params.yaml", str(RAW), str(RELEASES), "recipes")


@dataclass(frozen=True)
class Source:
    """Where a worker finds the project."""

    repository: str
    branch: str
    folder: str  # within the repository


def source() -> Source:
    """That of the branch that is checked out, once it is seen that a clone would have all it needs."""
    branch = git("branch", "--show-current")
    remote = git("for-each-ref", "--format=%(upstream:remotename)", f"refs/heads/{branch}")
    if not remote or git("rev-list", "@{upstream}..HEAD"):
        raise InputError(
            "Workers clone this branch, which is not all pushed. Run `git push --set-upstream origin HEAD`."
        )
    repository = git("remote", "get-url", remote)
    address = urlsplit(repository)
    if address.password or (address.username and address.scheme.startswith("http")):
        raise InputError(f"The address of git's remote {remote} holds a login, which Prefect would show. Take it out.")
    if not graph.has_remote():
        raise InputError("Workers need a DVC remote. Run `dvc remote add --default shelf s3://BUCKET/dvc`, and push.")
    return Source(repository, branch, git("rev-parse", "--show-prefix"))


def pull() -> None:
    """Fetch the inputs, the champion and the stages' last outputs."""
    _check_installed()
    champion = list(RELEASES.glob(f"{CHAMPION.readlink().name}*.dvc")) if CHAMPION.is_symlink() else []
    graph.pull([*RAW.glob("*.dvc"), *champion])


def push(message: str) -> None:
    """The data goes first, so that git never names what DVC's remote lacks."""
    graph.push()
    git("add", "--all", "--", *(name for name in VERSIONED if Path(name).exists()))
    if git("diff", "--cached", "--name-only"):
        known = git("config", "--default", "", "user.email")
        git(
            *([] if known else ["-c", "user.name=sidmill", "-c", "user.email=sidmill@localhost"]),
            "commit",
            "-m",
            message,
        )
    git("push", "--quiet")


def git(*arguments: str) -> str:
    done = subprocess.run(["git", *arguments], capture_output=True, text=True, stdin=subprocess.DEVNULL)
    if done.returncode:
        causes = [line for line in done.stderr.splitlines() if not line.startswith(("hint:", "To "))]
        raise SidmillError(f"git {arguments[0]} failed: {' '.join(' '.join(causes).split())}")
    return done.stdout.strip()


def _check_installed() -> None:
    """DVC would record a result of this worker's sidmill as one of the project's wheel."""
    for path in VENDOR.glob("sidmill-*.whl"):
        with zipfile.ZipFile(path) as wheel:
            for name in wheel.namelist():
                own = PACKAGE.parent / name
                is_code = name.endswith(".py") and "/template/" not in name
                if is_code and not (own.is_file() and own.read_bytes() == wheel.read(name)):
                    raise InputError(f"This worker's sidmill is not {path}. Start it anew: `git pull && make worker`.")
