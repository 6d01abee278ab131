import json
import re
import shlex
from pathlib import Path

import numpy as np
from typer.testing import CliRunner

import sidmill
from sidmill.cli import app

ROOT = Path(__file__).parents[1]
README = (ROOT / "README.md").read_text()


def test_the_readmes_commands_run_in_order(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = [f"{n},{kind} film number {n}\n" for n, kind in enumerate(["heist", "space", "war", "love"] * 6)]
    for name, some in {"items": rows[:16], "new-items": rows[16:20], "all-items": rows}.items():
        Path(f"{name}.csv").write_text("id,title\n" + "".join(some))
    for command in re.findall(r"^sidmill ([a-z]+ .*#.*|[a-z]+ v\d.*)$", README, re.MULTILINE):
        result = CliRunner().invoke(app, shlex.split(command, comments=True))
        assert result.exit_code == 0, (command, result.exception)
    first, last = (json.loads(Path(name, "index.json").read_text()) for name in ("v1", "v3"))
    assert len(last) == 24
    assert sum(first[key] != last[key] for key in first) <= 1
    assert Path("lcrec").is_dir()
    assert Path("shop/dvc.yaml").is_file()


def test_the_readmes_python_runs(tmp_path, monkeypatch, clustered):
    monkeypatch.chdir(tmp_path)
    np.save("vectors.npy", clustered(100))
    exec(re.search(r"```python\n(.*?)```", README, re.DOTALL)[1], {})
    assert len(sidmill.load("release")) == 100
