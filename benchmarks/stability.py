"""What a churn budget buys under drift, and how long `sidmill add` takes on a large release.

SIDMILL_DATA=FOLDER python -m benchmarks.stability [drift] [add]
"""

import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import sidmill
from benchmarks.catalogs import generate, public_vectors
from sidmill.evaluate.quality import score


def drift():
    """Beauty's release meets a catalog that has gained all of Scientific."""
    old = public_vectors("Beauty")
    vectors = np.concatenate([old, public_vectors("Scientific")])
    print("| model | after the drift | old IDs unchanged | collisions | explained variance | neighbour recall |")
    print("|---|---|---|---|---|---|")
    for kind in ("rqvae", "rqkmeans"):
        params = {"model.kind": kind, "runtime.progress": False}
        parent = sidmill.fit(old, params=params)
        releases = {"`sidmill add`": sidmill.add(parent, vectors)}
        for churn in (0, 0.05):
            releases[f"budget {churn}"] = sidmill.fit(
                vectors, previous=parent, params=params, release={"max_churn": churn}
            )
        releases["from scratch"] = sidmill.fit(vectors, params=params)
        for label, release in releases.items():
            found, unchanged = score(vectors, release.ids), (release.ids[: len(old)] == parent.ids).all(1).mean()
            print(
                f"| `{kind}` | {label} | {unchanged:.1%} | {found['collision_rate']:.0%} "
                f"| {found['explained_variance']:.3f} | {found['neighbour_recall']:.3f} |",
                flush=True,
            )


def add_to_a_million():
    """Whole commands, from start to exit. The peer of `add` is fitting again."""
    with TemporaryDirectory() as scratch:
        folder = Path(scratch)
        generate(folder / "old.npy", 1_000_000, 384)
        generate(folder / "new.npy", 1000, 384)
        commands = {
            "`fit`, 1,000,000 × 384, `rqkmeans`": "fit old.npy --out parent --set model.kind=rqkmeans",
            "`add`, 1,000 more": "add parent new.npy --out child",
        }
        print("\n| command | seconds | × the first |\n|---|---|---|")
        times = []
        for label, command in commands.items():
            start = time.perf_counter()
            subprocess.run(
                [sys.executable, "-m", "sidmill", *command.split()], cwd=folder, check=True, capture_output=True
            )
            times.append(time.perf_counter() - start)
            print(f"| {label} | {times[-1]:.1f} | {times[-1] / times[0]:.2f} |", flush=True)
        child = sidmill.load(folder / "child")
        print(f"\nThe new release has {len(child):,} items and a collision rate of {child.metrics['collision_rate']}.")


if __name__ == "__main__":
    for part in sys.argv[1:] or ["drift", "add"]:
        {"drift": drift, "add": add_to_a_million}[part]()
