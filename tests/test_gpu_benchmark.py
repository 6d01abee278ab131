"""`python -m benchmarks.gpu`, small and on the CPU, from a plain copy of the source."""

import json
import os
import shutil
import subprocess
from pathlib import Path

from benchmarks.gpu.__main__ import NAMES

REPOSITORY = Path(__file__).parents[1]


def checked(folder, venv, *names):
    line = [venv / "bin/python", "-m", "benchmarks.gpu", "--device=cpu", "--small", "--minutes=60", *names]
    status = subprocess.run(line, cwd=folder, env=os.environ | {"PYTHONPATH": ""}).returncode
    return status, json.loads((folder / "gpu.json").read_text())["checks"]


def test_every_check_passes_and_one_that_fails_does_not_stop_the_next(forking_venv, tmp_path):
    for name in ("src", "benchmarks"):
        shutil.copytree(REPOSITORY / name, tmp_path / name)
    status, checks = checked(tmp_path, forking_venv)
    assert {name: found["faults"] for name, found in checks.items()} == {name: [] for name in NAMES}
    assert status == 0 and checks["machine"]["figures"]["source"] == str(tmp_path / "src/sidmill")
    assert checks["resume"]["figures"]["the release has the same bytes"]

    (tmp_path / "src/sidmill/recipes/trajectory/recipe.py").write_text("raise RuntimeError('out of memory')")
    status, checks = checked(tmp_path, forking_venv, "trajectory", "machine")
    assert status == 1 and [found["faults"] for found in checks.values()] == [["RuntimeError: out of memory"], []]
