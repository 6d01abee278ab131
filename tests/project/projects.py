"""A project on disk with a tiny catalog, driven from outside as a user would."""

import importlib
import os
import shutil
import signal
import subprocess
import sys
import time
import uuid
from contextlib import suppress
from functools import reduce
from pathlib import Path

import numpy as np
import polars as pl
import psutil
from ruamel.yaml import YAML

from sidmill import project
from sidmill.project import champion, layout
from sidmill.project.scaffold import FILES, create
from sidmill.release.release import load
from sidmill.stages.prepare import prepare
from sidmill.tracking import registry
from sidmill.tracking.store import Store
from tests import forking

REPOSITORY = Path(__file__).resolve().parents[2]
CATALOG = "data/raw/items.parquet"
PATIENCE = 600  # only ever spent by a test that is failing


def catalog(items=400, strangers=0):
    """Items around 12 centres. A longer catalog starts with the shorter one, and strangers lie far from them all."""
    centres = np.random.default_rng(0).normal(size=(16, 16))
    keys = [f"item-{n}" for n in range(items)] + [f"stranger-{n}" for n in range(strangers)]
    means = np.concatenate([centres[np.arange(items) % 12], 2 * centres[12 + np.arange(strangers) % 4]])
    noise = np.concatenate(
        [np.random.default_rng(n + 1).normal(size=(m, 16)) for n, m in enumerate([items, strangers])]
    )
    return pl.DataFrame({"id": keys, "vector": (means + 0.4 * noise).astype(np.float32)})


def interactions():
    """60 users, each of whom takes 8 items from around one centre."""
    steps, users = np.tile(np.arange(8), 60), np.repeat(np.arange(60), 8)
    items = [f"item-{n}" for n in users + 12 * steps]
    return pl.DataFrame({"user": users, "item": items, "time": 1_600_000_000 + steps})


def until(condition, process=None, pause=0.05):
    deadline = time.monotonic() + PATIENCE
    while not (found := condition()):
        assert time.monotonic() < deadline
        assert process is None or process.poll() is None, process.log.read_text()
        time.sleep(pause)
    return found


def retrain_here(force=False, accept=False):
    """The retrain flow in this process's folder, without Prefect or DVC's stages. Any training is done already."""
    project.sync_champion()
    shutil.rmtree(layout.PREPARED)
    prepare(layout.read_params()).save(layout.PREPARED)
    outcome = project.gate(project.plan_retrain(force, accept))
    if outcome.status == "promoted":
        project.promote(outcome)
    return outcome


def promote_until(folder, release, step):
    """Promote `release`, and die as the function `step` returns."""
    module, _, function = step.rpartition(".")
    home = importlib.import_module(module)
    original = getattr(home, function)
    setattr(home, function, lambda *args, **options: (original(*args, **options), os.kill(os.getpid(), signal.SIGKILL)))
    os.chdir(folder)
    os.environ["DVC_SITE_CACHE_DIR"] = str(folder.parent / "dvc-site")
    champion.promote(load(release))


class Project:
    def __init__(self, folder, venv=sys.prefix, **environment):
        self.folder, self.venv, self.mark = folder, venv, uuid.uuid4().hex
        self.environment = {
            **{name: value for name, value in os.environ.items() if not name.startswith(("MAKE", "GIT_"))},
            **{f"GIT_{who}_NAME": "Test" for who in ("AUTHOR", "COMMITTER")},
            **{f"GIT_{who}_EMAIL": "test@example.com" for who in ("AUTHOR", "COMMITTER")},
            "DVC_SITE_CACHE_DIR": str(folder.parent / "dvc-site"),
            "OMP_NUM_THREADS": "1",
            "PROJECT_UNDER_TEST": self.mark,
            "PYTHONPATH": str(REPOSITORY / "src"),
            **environment,
        }

    def use_real_python(self):
        """Have each command and stage start as it does for a user, seconds later than a fork would."""
        self.venv = sys.prefix
        (self / ".venv").unlink()
        (self / ".venv").symlink_to(sys.prefix)

    @classmethod
    def checkout(cls, folder, venv=sys.prefix):
        """This repository, with a tiny catalog in place of the demo."""
        for name in (*FILES, ".dvc/config", "LICENSE", "README.md", "pyproject.toml"):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(REPOSITORY / name, folder / name)
        for name in ("pipelines", "src"):
            shutil.copytree(REPOSITORY / name, folder / name)
        cls(folder).run("git", "init")
        return cls(folder, venv)._ready()

    @classmethod
    def init(cls, folder, venv):
        """What `sidmill init` makes. DVC reads and hashes it much sooner than a checkout."""
        create(folder)
        return cls(folder, venv)._ready()

    def _ready(self):
        (self / ".venv").symlink_to(self.venv)
        self.shrink()
        self.commit()
        return self

    def shrink(self):
        catalog().write_parquet(self.folder / CATALOG)
        self.set({"data.path": CATALOG, "model.codebook_sizes": [16, 16, 16], "train.epochs": 8})

    def copy(self, folder, **environment):
        shutil.copytree(self.folder, folder, symlinks=True, ignore=shutil.ignore_patterns(".prefect"))
        return Project(folder, self.venv, **environment)

    def __truediv__(self, name):
        return self.folder / name

    def start(self, *command):
        log = self.folder.parent / f"{uuid.uuid4().hex}.log"
        with log.open("a") as output:
            process = subprocess.Popen(
                self._resolved(command), cwd=self.folder, env=self.environment, stdout=output, stderr=output
            )
        process.log = log
        return process

    def run(self, *command, status=0):
        process = self.start(*command)
        process.wait(PATIENCE)
        output = process.log.read_text()
        assert process.returncode == status, output
        assert "Traceback" not in output, output
        return output

    def _resolved(self, command):
        program, *arguments = map(str, command)
        if program == "make":
            return [program, *arguments, f"VENV={self.venv}"]
        if program == "python":
            return [f"{self.venv}/bin/python", *arguments]
        if program in ("dvc", "mlflow", "pipelines", "prefect", "sidmill"):
            return [f"{self.venv}/bin/python", "-m", program, *arguments]
        return [program, *arguments]

    def commit(self):
        self.run("git", "add", "--all")
        self.run("git", "-c", "commit.gpgsign=false", "commit", "--message", "Test")

    def read(self, name):
        return YAML(typ="safe").load(self / name)

    def set(self, values):
        yaml = YAML()
        params = yaml.load(self / "params.yaml")
        for name, value in values.items():
            *sections, key = name.split(".")
            reduce(lambda outer, section: outer.setdefault(section, {}), sections, params)[key] = value
        yaml.dump(params, self / "params.yaml")

    def processes(self, word=""):
        """The living processes that this project's commands started, however indirectly."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("PROJECT_UNDER_TEST") == self.mark and word in " ".join(process.cmdline()):
                    found.append(process)
        return found

    def stage(self, name):
        """The process that is doing the work of a stage."""
        (process,) = self.processes(f"project stage {name}")
        return process if self.venv == sys.prefix else psutil.Process(forking.forks[process.pid])

    def stop(self):
        for process in self.processes():
            with suppress(psutil.Error):
                process.kill()

    def aliased(self, alias):
        return registry.aliased(Store(self.folder), alias)

    def champion(self):
        return load(self / "releases/champion")

    def agreed_champion(self):
        """The champion, once the link, DVC, MLflow and the next run's parent have been seen to name it."""
        release = self.champion()
        assert self.read(f"releases/{release.name}.dvc")["outs"][0]["path"] == release.name
        assert self.aliased("champion").tags["sidmill.release"] == release.name
        assert self.read("params.yaml")["release"]["previous"] == f"releases/{release.name}"
        return release
