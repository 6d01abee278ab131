"""Where users wait: small commands, a million titles, and a project's first run and a run with nothing to do.

    SIDMILL_DATA=FOLDER python -m benchmarks.waiting [commands | titles | project]

Times are of whole commands. `project` clones this repository's last commit and installs it, with empty caches.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import polars as pl

import sidmill
from benchmarks import measuring
from benchmarks.catalogs import public
from benchmarks.speed import WORK, catalog

SIDMILL = [sys.executable, "-m", "sidmill"]
KMEANS = "--set=model.kind=rqkmeans"


def table(folder, lines, rounds=1):
    """Each command's median round."""
    measuring.heading("command", "seconds", "GB")
    for name, line in lines.items():
        runs = []
        for _ in range(rounds):
            shutil.rmtree(folder / "out", ignore_errors=True)
            runs.append(measuring.command(line, folder))
        seconds, peak = sorted(runs)[rounds // 2]
        print(f"| {name} | {seconds:.1f} | {peak / 1e9:.2f} |", flush=True)


def commands(folder, items=100_000):
    vectors = np.load(catalog(200_000, 384), mmap_mode="r")[: items + 100]
    rows = pl.DataFrame({"id": [f"sku-{n}" for n in range(len(vectors))], "vector": np.array(vectors)})
    rows[:items].write_parquet(folder / "items.parquet")
    rows[items:].write_parquet(folder / "new.parquet")
    titles = pl.read_csv(public("movielens/titles_86k.csv"))
    titles[:1000].write_csv(folder / "titles.csv")
    titles[1000:1100].write_csv(folder / "new.csv")
    for source, out in [("items.parquet", "release"), ("titles.csv", "worded")]:
        measuring.command([*SIDMILL, "fit", source, "--out", out, KMEANS], folder)
    measuring.command([*SIDMILL, "add", "release", "new.parquet", "--out", "child"], folder)
    print(f"A release of {items:,} × 384.\n")
    lines = {
        "Python, reading the release's IDs with Polars": [
            *(sys.executable, "-c", "import polars, numpy; polars.read_parquet('release/ids.parquet')")
        ],
        "`lookup`": [*SIDMILL, "lookup", "release", "--item", "sku-7"],
        "`diff`": [*SIDMILL, "diff", "release", "child"],
        "`export --format csv`": [*SIDMILL, "export", "release", "--format", "csv", "--out", "out/ids.csv"],
        "`add`, 100 vectors": [*SIDMILL, "add", "release", "new.parquet", "--out", "out"],
        "`add`, 100 texts, to a release of 1,000": [
            *("sh", "-c", 'rm -rf cache; exec "$@"', "", *SIDMILL, "add", "worded", "new.csv", "--out", "out")
        ],
    }
    table(folder, lines, rounds=3)


def titles(folder, items=1_000_000):
    """Each title joins two of MovieLens's, so that nearly all differ."""
    real = pl.read_csv(public("movielens/titles_86k.csv"))["title"]
    first, second = np.random.default_rng(0).integers(len(real), size=(2, items))
    made = real.gather(first).str.replace(r" \(\d+\)$", "") + ": " + real.gather(second)
    made.to_frame("title").with_row_index("id").write_csv(folder / "titles.csv")
    print(f"{items:,} titles of {made.str.len_chars().mean():.0f} characters, from CSV to a release.\n")
    line = [*SIDMILL, "fit", "titles.csv", "--out", "out", "--set=encoder.static=true"]
    table(folder, {"`fit`, with `encoder.static`": line})
    found = sidmill.load(folder / "out").metrics
    print(f"\nExplained variance {found['explained_variance']:.3f}, neighbour recall {found['neighbour_recall']:.3f}.")


def project(folder):
    subprocess.run(["git", "clone", "--quiet", Path(__file__).parents[1], folder / "project"], check=True)
    for name in ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE"):
        os.environ.pop(name, None)
    os.environ.update(UV_CACHE_DIR=str(folder / "uv"), PIP_CACHE_DIR=str(folder / "pip"))
    lines = {
        "the install": ["make", ".venv/installed-run"],
        "the first `make train`": ["make", "train"],
        "`make train`, with nothing to do": ["make", "train"],
    }
    measuring.heading("in a fresh clone", "seconds")
    for name, line in lines.items():
        print(f"| {name} | {measuring.command(line, folder / 'project')[0]:.1f} |", flush=True)


if __name__ == "__main__":
    WORK.mkdir(parents=True, exist_ok=True)
    for part in [each for each in (commands, titles, project) if each.__name__ in sys.argv[1:] or not sys.argv[1:]]:
        with TemporaryDirectory(dir=WORK.resolve()) as scratch:
            os.environ["SIDMILL_CACHE"] = f"{scratch}/cache"
            part(Path(scratch))
        print()
