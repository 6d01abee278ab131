"""Where a team's workers clone the project from, and whether that clone has all that this copy runs on."""

import os
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from sidmill.engine.run import flatten
from sidmill.errors import InputError
from sidmill.params import Params
from sidmill.project import graph, layout
from sidmill.project.layout import CHAMPION, RAW, RELEASES
from sidmill.project.team import git
from sidmill.tables.folders import local_files

# The files that decide what a run does.
NEEDED = (
    ".dvc/config",
    "params.yaml",
    "dvc.yaml",
    "pipelines/*.py",
    "pipelines/*.sh",
    "recipes/*/params.yaml",
    f"{layout.VENDOR}/*.whl",
    f"{RAW}/*.dvc",
    f"{RELEASES}/*.dvc",
    f"{RELEASES}/*.json",
)
_PATH_PARAMS = re.compile(r".*\.path|data\.(interactions|queries|related)|encoder\.(image_)?name|release\.previous")


@dataclass(frozen=True)
class Source:
    """Where a worker finds the project."""

    repository: str
    branch: str
    folder: str  # within the repository


def source() -> Source:
    """That of the branch that is checked out, once it is seen that a clone would have all it needs."""
    head = f"refs/heads/{git('branch', '--show-current')}"
    remote, branch = (git("for-each-ref", f"--format=%(upstream:{part})", head) for part in ("remotename", "remoteref"))
    unpushed = "Workers clone this branch, which is not all pushed. Run `git push --set-upstream origin HEAD`."
    if remote in ("", "."):
        raise InputError(unpushed)
    repository = git("remote", "get-url", remote)
    _check_repository(remote, repository)
    git("fetch", "--quiet", remote, branch)
    if git("rev-list", "FETCH_HEAD..HEAD"):
        raise InputError(unpushed)
    entries = git("ls-tree", "-r", "-z", "FETCH_HEAD").split("\0")[:-1]
    pushed = {Path(name): facts.split()[2] for facts, name in (entry.split("\t", 1) for entry in entries)}
    _check_files(pushed)
    _check_paths(layout.read_params(), pushed)
    graph.check_shared_remote()
    champion = RELEASES.glob(f"{CHAMPION.readlink().name}*.dvc") if CHAMPION.is_symlink() else []
    if lacking := graph.unpushed([*RAW.glob("*.dvc"), *champion]):
        raise InputError(f"Workers need {lacking[0]}, which DVC's remote does not have. Run `dvc push`.")
    return Source(repository, branch.removeprefix("refs/heads/"), git("rev-parse", "--show-prefix"))


def _check_repository(remote: str, repository: str) -> None:
    address = urlsplit(repository)
    if address.password or (address.username and address.scheme.startswith("http")):
        raise InputError(f"The address of git's remote {remote} holds a login, which Prefect would show. Take it out.")
    if ":" not in repository and not Path(repository).is_absolute():
        raise InputError(f"git's remote {remote} is the relative path {repository}. Give workers its full address.")


def _check_files(pushed: dict[Path, str]) -> None:
    """By content, because `git status` overlooks a file that is ignored, or that is marked as unchanged."""
    files = [path for pattern in NEEDED for path in sorted(Path().glob(pattern))]
    for path, content in zip(files, git("hash-object", "--", *map(str, files)).split(), strict=True):
        if path not in pushed:
            raise InputError(
                f"Workers need {path}, which is not in git. Run `git add --force {path}`, commit and push."
            )
        if pushed[path] != content:
            raise InputError(f"Workers would clone another {path} than this copy has. Commit and push it, or pull.")


def _check_paths(params: Params, pushed: Collection[Path]) -> None:
    """An address or an absolute path is the worker's own business. A relative path must lead into its clone."""
    pulled = [path.with_suffix("") for path in pushed if path.suffix == ".dvc" and path.parent in (RAW, RELEASES)]

    def arrives(path: Path) -> bool:
        return any(each.is_relative_to(path) for each in pushed) or any(map(path.is_relative_to, pulled))

    for name, value in flatten(params.model_dump()).items():
        if not (value and _PATH_PARAMS.fullmatch(name)) or Path(value).is_absolute():
            continue
        given = Path(os.path.normpath(value))
        paths = [given] if given.exists() else local_files(given)  # of a glob
        if not all(map(arrives, paths)):
            raise InputError(
                f"{layout.PARAMS}, {name}: a worker's clone will not have {value}. Keep it in {RAW}/ with `dvc add`, "
                "or give an address or an absolute path that workers can reach."
            )
