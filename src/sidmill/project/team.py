"""A run in a worker's fresh clone: it fetches what the team has pushed, and pushes what it makes."""

import subprocess
import zipfile
from pathlib import Path

from sidmill.errors import InputError, SidmillError
from sidmill.project import graph
from sidmill.project.champion import to_reserve
from sidmill.project.layout import CHAMPION, RAW, RELEASES, VENDOR
from sidmill.project.scaffold import PACKAGE

# What a run may change. Outputs are in DVC, so these hold only hashes, params and the champion's link.
VERSIONED = ("dvc.lock", "params.yaml", str(RAW), str(RELEASES), "recipes")


def pull() -> None:
    """Fetch the inputs, the champion, any release whose IDs it must reserve, and the stages' last outputs."""
    _check_installed()
    champion = list(RELEASES.glob(f"{CHAMPION.readlink().name}*.dvc")) if CHAMPION.is_symlink() else []
    graph.pull([*RAW.glob("*.dvc"), *champion])
    if champion and (others := to_reserve(CHAMPION.readlink().name)):
        graph.pull([path.with_suffix(".dvc") for path in others])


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
