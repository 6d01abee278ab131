"""`sidmill init` and `upgrade`: a project made from the very files that sidmill's own repository runs on."""

import base64
import hashlib
import logging
import os
import re
import subprocess
import zipfile
from collections.abc import Mapping
from importlib.metadata import distribution
from pathlib import Path

from sidmill.errors import InputError, SidmillError
from sidmill.migrate import params as migrate
from sidmill.params import read_file
from sidmill.project.layout import GRAPH, PARAMS, VENDOR
from sidmill.recipes.models import CLASSES
from sidmill.storage import atomic, check_folder

log = logging.getLogger("sidmill")

PACKAGE = Path(__file__).resolve().parents[1]
FILES = (
    ".dvc/.gitignore",
    ".dvcignore",
    ".gitignore",
    "Makefile",
    "data/raw/README.md",
    "dvc.yaml",
    "params.yaml",
    *(f"recipes/{name}/params.yaml" for name in CLASSES),
    "requirements.lock",
)
# What only a project has, from the folder `starter`. Where the user has a file of that name, theirs stays.
STARTER = (
    ".dockerignore",
    "Dockerfile",
    "README.md",
    "compose.yaml",
    "monitoring/alerts.yml",
    "monitoring/prometheus.yml",
)
# The graphs that a project gets in recipes/NAME/ on first use, since DVC would miss the outputs of any that never ran.
GRAPHS = dict.fromkeys(CLASSES, "recipe_graph.yaml") | {"recommender": "recommender_graph.yaml"}
_WHEEL = "Wheel-Version: 1.0\nGenerator: sidmill\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
_OWN_TARGETS = "\n# For work on sidmill itself."
_DVC_CONFIG = "[core]\n    analytics = false\n    check_update = false\n"  # not copied, as it may name a remote


def template() -> Path:
    """The build puts the files in the package. An editable install still has them in its checkout."""
    return PACKAGE / "template" if (PACKAGE / "template").is_dir() else PACKAGE.parents[1]


def create(folder: Path) -> None:
    """Write the project into `folder`, which may hold other files. Nothing is overwritten."""
    texts = _generated(_templates()) | {".dvc/config": _DVC_CONFIG}
    name = re.sub(r"[^\w.-]+", "-", folder.resolve().name).strip("-") or "project"
    texts[PARAMS.name] = texts[PARAMS.name].replace("project: null", f'project: "{name}"')
    check_folder(folder)
    if taken := [name for name in (*texts, VENDOR.name) if (folder / name).exists()]:
        raise InputError(f"{folder / taken[0]} exists already, and init overwrites nothing. Choose a new folder.")
    folder.mkdir(parents=True, exist_ok=True)
    _ensure_git(folder)
    for name, text in texts.items():
        _write(folder / name, text)
    _write_starter(folder, {})
    _write_wheel(folder / VENDOR)


def upgrade(folder: Path) -> list[str]:
    """Bring a project to this sidmill, and return what was done as lines.

    Its wheel holds the files that it was generated from, which shows what the user has edited. The wheel is replaced
    last, so an upgrade that was cut short can be run again.
    """
    wheels = sorted((folder / VENDOR).glob("sidmill-*.whl"))
    if not wheels or not zipfile.is_zipfile(wheels[-1]):
        raise InputError(f"{folder} has no whole sidmill wheel in {VENDOR}/. Give a project that `sidmill init` made.")
    with zipfile.ZipFile(wheels[-1]) as wheel:
        held = {name: wheel.read(name).decode() for name in wheel.namelist() if "/template/" in name or ".yaml" in name}
        started = {name.partition("/starter/")[2]: wheel.read(name) for name in wheel.namelist() if "/starter/" in name}
    old = _generated({name.partition("/template/")[2]: text for name, text in held.items() if "/template/" in name})
    new = _generated(_templates())
    for recipe, file in GRAPHS.items():
        if (folder / (name := f"recipes/{recipe}/dvc.yaml")).exists():
            old_graph = next((text for path, text in held.items() if path.endswith(f"/{file}")), "")
            old[name], new[name] = vendored(old_graph.replace("NAME", recipe)), _graph(recipe, folder)

    done = [_upgrade_file(folder, name, old.get(name), new.get(name)) for name in sorted({*old, *new})]
    lines = [line for text in done if text for line in text.splitlines()] + _write_starter(folder, started)
    before, written = wheels[-1].read_bytes(), _write_wheel(folder / VENDOR)
    for other in set(wheels) - {written}:
        other.unlink()
    return lines + [f"replaced {written.relative_to(folder)}"] * (written.read_bytes() != before)


def _write_starter(folder: Path, old: Mapping[str, bytes]) -> list[str]:
    """Add each file that is new since the version that wrote `old`, and replace each that is still as it wrote it."""
    lines = []
    for name in STARTER:
        path, new = folder / name, (Path(__file__).with_name("starter") / name).read_bytes()
        now = path.read_bytes() if path.exists() else None
        if now == old.get(name) != new:
            _write(path, new.decode())
            lines.append(f"{'replaced' if now else 'added   '} {name}")
    return lines


def _upgrade_file(folder: Path, name: str, old: str | None, new: str | None) -> str | None:
    path = folder / name
    now = path.read_text(encoding="utf-8", errors="surrogateescape") if path.exists() else None
    if path.name == PARAMS.name and now and new and now != old:
        return _upgrade_params(path, name, now, new)
    if new in (old, now):
        return None
    if new is None:
        if now != old:
            return f"kept     {name}, which you edited. This version does not use it."
        path.unlink()
        return f"removed  {name}"
    if now in (old, None):
        _write(path, new)
        return f"{'replaced' if now else 'added   '} {name}"
    _write(path.with_name(path.name + ".new"), new)
    return f"kept     {name}, which you edited. Merge {name}.new into it before the next run, then delete that."


def _upgrade_params(path: Path, name: str, now: str, new: str) -> str | None:
    """The user's own values and comments stay, under today's keys. DVC needs every heading."""
    present, text, changes = read_file(path), now, list[str]()
    if name == PARAMS.name:  # a recipe's file has other keys
        present, (text, changes) = migrate.current(present, name), migrate.rewritten(now, name)
        if text != now:  # it is of an earlier version
            changes += migrate.old_defaults(present)
    missing = [part for part in new.split("\n\n")[1:] if part.partition(":")[0] not in present]
    if text == now and not missing:
        return None
    _write(path, "\n\n".join(part.rstrip("\n") for part in [text, *missing]) + "\n")
    lines = [f"rewrote  {name} in format {migrate.FORMAT_VERSION}"] * (text != now)
    lines += [f"         {change}" for change in changes]
    return "\n".join(lines + [f"extended {name}, with new sections at their defaults"] * bool(missing))


def rename_params() -> None:
    """Give old keys in this project's params.yaml today's names, unless DVC is reading it or needs the old ones."""
    if "DVC_STAGE" in os.environ or not migrate.changes(read_file(PARAMS), str(PARAMS)):
        return
    if not any(key in GRAPH.read_text(encoding="utf-8") for key in migrate.MOVED):
        text, changes = migrate.rewritten(PARAMS.read_text(encoding="utf-8"), str(PARAMS))
        _write(PARAMS.resolve(), text)
        log.warning(f"Rewrote {PARAMS}: {'; '.join(changes)}.")


def ensure_graph(recipe: str) -> Path:
    """The path of one of `GRAPHS` in this project, where it is written if it is not yet."""
    if not (path := Path("recipes", recipe, "dvc.yaml")).exists():
        _write(path, _graph(recipe, Path()))
    return path


def _graph(recipe: str, project: Path) -> str:
    text = Path(__file__).with_name(GRAPHS[recipe]).read_text(encoding="utf-8").replace("NAME", recipe)
    return vendored(text) if (project / VENDOR).is_dir() else text


def _templates() -> dict[str, str]:
    source = template()
    names = [*FILES, *(f"pipelines/{path.name}" for path in sorted((source / "pipelines").glob("*.*")))]
    return {name: (source / name).read_text(encoding="utf-8") for name in names}


def _generated(templates: Mapping[str, str]) -> dict[str, str]:
    own = {"Makefile": templates["Makefile"].partition(_OWN_TARGETS)[0], "dvc.yaml": vendored(templates["dvc.yaml"])}
    return {**templates, **own}


def _write(path: Path, text: str) -> None:
    with atomic(path) as draft:
        draft.write_text(text, encoding="utf-8")


def vendored(graph: str) -> str:
    """The same stages, depending on the wheel in place of the modules."""
    return re.sub(r"(?m)^( +- )src/.*\n(?: +- src/.*\n)*", rf"\1{VENDOR}\n", graph)


def _ensure_git(folder: Path) -> None:
    """DVC needs a repository that does not ignore the project. It may be one that the folder lies in."""

    def git(*arguments: str) -> subprocess.CompletedProcess[str]:
        return subprocess.run(["git", *arguments], cwd=folder, capture_output=True, text=True)

    try:
        if git("check-ignore", "dvc.yaml").returncode == 1:  # 0 is ignored, and 128 no repository
            return
    except FileNotFoundError:
        raise SidmillError("DVC needs git, which is not installed. Install it, and run init again.") from None
    if (made := git("init")).returncode:
        raise SidmillError(f"{folder}: git init failed: {' '.join(made.stderr.split())}")


def _write_wheel(folder: Path) -> Path:
    """The installed sidmill as a wheel again, so that every clone installs the same code. It is reproducible."""
    installed = distribution("sidmill")
    info, path = f"sidmill-{installed.version}.dist-info", folder / f"sidmill-{installed.version}-py3-none-any.whl"
    own = [each for each in PACKAGE.rglob("*") if each.is_file() and "__pycache__" not in each.parts]
    files = {f"sidmill/{each.relative_to(PACKAGE).as_posix()}": each.read_bytes() for each in own}
    files |= {f"sidmill/template/{name}": text.encode() for name, text in _templates().items()}
    files = dict(sorted(files.items()))
    for name in ("METADATA", "entry_points.txt", "licenses/LICENSE"):
        if text := installed.read_text(name):
            files[f"{info}/{name}"] = text.encode()
    files[f"{info}/WHEEL"] = _WHEEL.encode()
    record = [f"{name},sha256={_digest(content)},{len(content)}\n" for name, content in files.items()]
    files[f"{info}/RECORD"] = "".join([*record, f"{info}/RECORD,,\n"]).encode()
    with atomic(path) as draft, zipfile.ZipFile(draft, "w") as wheel:
        for name, content in files.items():
            entry = zipfile.ZipInfo(name)
            entry.external_attr = 0o100644 << 16
            wheel.writestr(entry, content, zipfile.ZIP_DEFLATED)
    return path


def _digest(content: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()
