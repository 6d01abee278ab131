"""DVC: its graph, its stages and experiments, the files that it keeps, and its remote. It appears nowhere else."""

import json
import logging
import os
import sys
import threading
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager, suppress
from contextvars import copy_context
from pathlib import Path
from typing import IO, Any

import psutil

from sidmill.engine.stopping import GRACE_SECONDS
from sidmill.errors import InputError, SidmillError
from sidmill.project.guards import FAILURES, FORMAT_VERSION, OUTCOME, STAGE_LOG
from sidmill.project.layout import GRAPH, PARAMS
from sidmill.storage import atomic, read_json

log = logging.getLogger("sidmill")

os.environ.setdefault("DVC_NO_ANALYTICS", "1")


@contextmanager
def _repo() -> Iterator[Any]:
    from dvc.exceptions import DvcException, ReproductionError
    from dvc.lock import LockError
    from dvc.repo import Repo
    from dvc.stage.exceptions import StageCmdFailedError

    logging.getLogger("dvc").setLevel(logging.ERROR)  # it has advice after each stage, which the flows give once
    logging.getLogger("dvc.stage").setLevel(logging.INFO)
    try:
        with Repo() as repo:
            repo.scm_context.quiet = True
            yield repo
    except DvcException as error:
        cause = error.__cause__ if isinstance(error, ReproductionError) and error.__cause__ else error
        passing = isinstance(cause, LockError | StageCmdFailedError | OSError) and not isinstance(
            cause, FileNotFoundError
        )
        raise (SidmillError if passing else InputError)(f"DVC: {' '.join(str(cause).split())}") from None


def stages(files: list[Path]) -> dict[str, list[str]]:
    """What `dvc repro FILES` would run, each with the stages that it waits for, and after them."""
    import networkx

    with _repo() as repo:
        graph = repo.index.graph  # an edge leads from a stage to one that it needs
        declared = [stage for file in files for stage in repo.stage.collect(str(file))]
        ordered = [stage for last in declared for stage in networkx.dfs_postorder_nodes(graph, last)]
        return {stage.addressing: sorted(each.addressing for each in graph[stage]) for stage in ordered}


def is_current(files: list[Path], names: Container[str] | None = None) -> bool:
    """Whether `dvc repro FILES` would do nothing for the stages `names`, or for any, and for all that they need."""
    import networkx

    with _repo() as repo, repo.lock:
        declared = [stage for file in files for stage in repo.stage.collect(str(file))]
        last = [stage for stage in declared if names is None or stage.addressing in names]
        needed = {stage for each in last for stage in networkx.dfs_postorder_nodes(repo.index.graph, each)}
        return not any(stage.changed() for stage in needed)


def reproduce(stage: str, say: Callable[[str], object]) -> bool:
    """Bring one stage up to date, and return whether it had to run. If it fails, the error is the stage's own."""
    with _stage_errors(stage), _repo() as repo, _relayed(say):
        repo.reproduce([stage], single_item=True)
    return OUTCOME.exists()


@contextmanager
def _stage_errors(stage: str) -> Iterator[None]:
    """Let DVC run stages in the block. If one fails, raise the error that it left in its outcome file."""
    os.environ["SIDMILL_PYTHON"] = sys.executable
    OUTCOME.unlink(missing_ok=True)
    try:
        with _stopping_children():
            yield
    except SidmillError:
        outcome = read_json(OUTCOME, FORMAT_VERSION) if OUTCOME.exists() else {"state": None}
        if outcome["state"] == "running":
            raise SidmillError(f"Stage {stage} was killed, perhaps for lack of memory.") from None
        if outcome["state"] in FAILURES:
            raise FAILURES[outcome["state"]](f"Stage {outcome['stage']} failed: {outcome['message']}") from None
        raise


@contextmanager
def _relayed(say: Callable[[str], object]) -> Iterator[None]:
    """Pass on each line that a stage logs while the block runs."""
    ended = threading.Event()

    def relay(lines: IO[str]) -> None:
        while True:
            last = ended.wait(1)
            for line in lines.readlines():
                say(line.rstrip("\n"))
            if last:
                return

    with STAGE_LOG.open("w+", encoding="utf-8", errors="replace") as lines:
        thread = threading.Thread(target=copy_context().run, args=(relay, lines))
        thread.start()
        try:
            yield
        finally:
            ended.set()
            thread.join()
            STAGE_LOG.unlink(missing_ok=True)


@contextmanager
def _stopping_children() -> Iterator[None]:
    """If the block is interrupted, DVC leaves its stage running. Ask it to save and end, and wait for that."""
    before = set(psutil.Process().children())
    try:
        yield
    finally:
        started = [child for child in psutil.Process().children() if child not in before]
        for child in started:
            with suppress(psutil.NoSuchProcess):
                child.terminate()
        psutil.wait_procs(started, GRACE_SECONDS)


def add(folder: Path) -> None:
    """`dvc add`, without touching the folder's own files."""
    with _repo() as repo:
        _add(repo, folder)


def add_inputs(folder: Path) -> None:
    """Hand DVC each file and folder in `folder` that neither it nor git has yet."""
    entries = [each for each in sorted(folder.glob("[!.]*")) if each.name not in ("README.md", "linked")]
    if lost := [each for each in entries if each.suffix == ".dvc" and not each.with_suffix("").exists()]:
        raise InputError(
            f"{lost[0].with_suffix('')} is missing. Run `dvc pull`, or delete {lost[0]} if it is not needed."
        )
    entries = [each for each in entries if each.suffix != ".dvc" and not each.is_symlink()]
    with _repo() as repo:
        outputs = [Path(out.fs_path) for out in repo.index.outs]
        for path in entries:
            kept = any(output.is_relative_to(path.absolute()) for output in outputs)
            if not kept and not repo.scm.is_tracked(str(path.absolute())):
                _add(repo, path)
                log.info(f"DVC now keeps {path}. Commit {path}.dvc.")


def _add(repo: Any, path: Path) -> None:
    repo.add(str(path), relink=False)
    if not any(Path(out.fs_path) == path.absolute() for out in repo.index.outs):
        raise InputError(
            f".gitignore hides {path.parent}/ from DVC, which would never push {path.name}. Remove the line "
            f'"/{path.parent}/*" or "/{path.parent}/*/".'
        )


def remove(files: list[Path]) -> None:
    """Delete `.dvc` files, and from the cache their outputs and those of stages that ran before the newest was written.

    No input goes, nor the output of a user's own stage, which may be one. Nor does anything that the workspace, another
    branch, a tag or an experiment has. A cache outside the project may be another project's too, and is left alone.
    """
    from dvc.utils.serialize import load_yaml

    newest = max((file.stat().st_mtime for file in files), default=0)
    with _repo() as repo, repo.lock:
        cache, own = repo.cache.local, _has_own_cache(repo)
        runs = [run for run in Path(repo.stage_cache.cache_dir).glob("*/*/*") if own and run.stat().st_mtime <= newest]
        runs = [run for run in runs if "pipelines/stage.sh" in load_yaml(run)["cmd"]]
        hashes = {out.get("md5", "") for file in (*files, *runs) for out in load_yaml(file).get("outs", ())}
        for file in (*files, *runs):
            file.unlink()
        for folder in {run.parent for run in runs if not any(run.parent.iterdir())}:  # DVC fails on an empty one
            folder.rmdir()
        if not own or not (hashes := set(filter(cache.exists, filter(None, hashes)))):
            return
        for listing in [each for each in hashes if each.endswith(".dir")]:
            hashes |= {entry["md5"] for entry in json.loads(Path(cache.oid_to_path(listing)).read_bytes())}
        branches = set(repo.scm.list_branches()) - {repo.scm.get_ref("HEAD", follow=False).removeprefix("refs/heads/")}
        used = repo.used_objs(revs=list(branches), all_tags=True, all_experiments=True, force=True)
        for each in hashes - {found.value for objects in used.values() for found in objects}:
            Path(cache.oid_to_path(each)).unlink(missing_ok=True)


def keep_only_workspace() -> None:
    """`dvc gc --workspace`."""
    with _repo() as repo:
        if not _has_own_cache(repo):
            raise InputError(
                f"DVC's cache, {repo.cache.local.path}, may be other projects' too, and still has the old data. "
                "Run `dvc gc --workspace --projects OTHER…` with each of them."
            )
        repo.gc(workspace=True, force=True)


def _has_own_cache(repo: Any) -> bool:
    return Path(repo.cache.local.path).resolve().is_relative_to(Path(repo.root_dir).resolve())


def experiment(stage: str, settings: list[str], metrics: Path) -> tuple[str, dict[str, Any]]:
    """Run up to `stage` with `settings`, in a copy of the project. Returns the experiment's name and its `metrics`."""
    from dvc.api import DVCFileSystem

    with _repo() as repo:
        if repo.scm.no_commits or not repo.scm.is_tracked(str(GRAPH.absolute())):
            raise InputError("DVC's experiments start from a commit. Run `git add --all && git commit` first.")
        with _stage_errors(stage):
            found = repo.experiments.run(targets=[stage], params=settings, tmp_dir=True)
            if not found:
                raise SidmillError(f"The experiment with {' '.join(settings)} failed.")
        (revision,) = found
        with DVCFileSystem(repo.root_dir, rev=revision).open(metrics.as_posix()) as file:
            return repo.experiments.get_exact_name([revision])[revision] or revision[:7], json.load(file)


def check_shared_remote() -> None:
    """A clone has .dvc/config alone. That must name the remote to which this copy pushes."""
    from dvc.config_schema import RelPath

    def default(config: Any) -> Any:
        return config["remote"].get(config["core"].get("remote", "").lower(), {}).get("url")

    with _repo() as repo:
        shared, own = default(repo.config.load_one("repo")), default(repo.config)
    if not shared:
        raise InputError(
            "Workers need a default DVC remote in .dvc/config, as they have no config.local or global config. "
            "Run `dvc remote add --default shelf s3://BUCKET/dvc`, commit and push."
        )
    if isinstance(shared, RelPath):
        raise InputError("The DVC remote in .dvc/config is a relative path. Give workers its full address.")
    if own != shared:
        raise InputError(".dvc/config.local has this copy push to another DVC remote than workers use. Take that out.")


def unpushed(files: list[Path]) -> list[str]:
    """The outputs of the `.dvc` files that the remote lacks. An import comes from its source, and is left out."""
    with _repo() as repo, _remote_errors():
        kept = [stage.relpath for stage in repo.index.stages if Path(stage.relpath) in files and not stage.is_import]
        states = repo.status(kept, cloud=True) if kept else {}
    return sorted(name for name, state in states.items() if state in ("new", "missing"))


def pull(needed: list[Path]) -> None:
    """Fetch the outputs of the `.dvc` files `needed`, or their source's newest if they are imports."""
    from dvc.exceptions import DvcException

    with _repo() as repo, _remote_errors():
        imports = [stage.relpath for stage in repo.index.stages if stage.is_import and Path(stage.relpath) in needed]
        if kept := [str(path) for path in needed if str(path) not in imports]:
            repo.pull(kept)
        if imports:
            repo.update(imports)
        with suppress(DvcException):  # a stage whose output is not there runs again
            repo.pull([str(GRAPH)], allow_missing=True)


def push() -> None:
    with _repo() as repo, _remote_errors():
        repo.push()


@contextmanager
def _remote_errors() -> Iterator[None]:
    """Each kind of remote has errors of its own."""
    try:
        yield
    except Exception as error:
        raise SidmillError(f"DVC's remote: {' '.join(str(error).split())[:300]}") from None


def set_param(section: str, key: str, value: Any) -> None:
    """Change one value in params.yaml, and keep its comments."""
    from dvc.utils.serialize import dumps_yaml, parse_yaml_for_update

    values = parse_yaml_for_update(PARAMS.read_text(encoding="utf-8"), PARAMS)
    if (values.get(section) or {}).get(key) != value:
        values[section] = values.get(section) or {}
        values[section][key] = value
        with atomic(PARAMS.resolve()) as draft:
            draft.write_text(dumps_yaml(values), encoding="utf-8")
