"""Stop each of a team's servers, and kill the run, after each step of a promotion. The next run must finish it.

    python -m benchmarks.promotion [FAULT]...

Each run is the deployed retrain flow in a fresh clone, as a worker starts it, with no waits between retries. A server
stays down until that run has ended. All the while, a client asks `sidmill serve models:/shop@champion` for an item.
"""

import importlib
import multiprocessing
import os
import subprocess
import sys
import threading
import time
from collections import Counter
from contextlib import suppress
from itertools import product
from multiprocessing.connection import Connection
from pathlib import Path

import httpx
import numpy as np
import polars as pl

from benchmarks.team import HOST, PATIENCE, Servers, free_port, missing

STEPS = {
    "added to DVC": "sidmill.project.graph.add",
    "link swapped": "sidmill.project.champion._point",
    "dvc push": "sidmill.project.graph.push",
    "git push": "sidmill.project.team.push",
    "registered": "sidmill.tracking.registry.propose_promotion",
    "alias moved": "sidmill.tracking.registry.set_alias",
}
FAULTS = ("worker", "s3", "postgres", "mlflow", "prefect")
NO_WAITS = {
    "AWS_MAX_ATTEMPTS": "1",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    "PREFECT_CLIENT_MAX_RETRIES": "0",
    **{f"GIT_{who}_{what}": "benchmark" for who in ("AUTHOR", "COMMITTER") for what in ("NAME", "EMAIL")},
}


def retrain(clone: Path, step: str | None, pipe: Connection) -> None:
    """Run the flow. Once the function `step` has returned for the first time, say so, and wait for the fault."""
    os.chdir(clone)
    sys.path.insert(0, str(clone))
    with clone.with_suffix(".log").open("w") as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
    if step:
        module, _, name = step.rpartition(".")
        home = importlib.import_module(module)
        original = getattr(home, name)

        def then_wait(*arguments: object, **options: object) -> None:
            original(*arguments, **options)
            setattr(home, name, original)
            pipe.send("reached")
            pipe.recv()

        setattr(home, name, then_wait)
    importlib.import_module("pipelines.retrain").retrain(share=True)


class Trial:
    def __init__(self, servers: Servers) -> None:
        from sidmill.project.scaffold import create

        self.servers, self.folder, self.items, self.runs = servers, servers.folder, 400, 0
        self.context = multiprocessing.get_context("forkserver")
        slow = ["dvc.repo", "dvc_s3", "mlflow.pyfunc", "prefect.flow_engine", "sidmill.stages.evaluate"]
        self.context.set_forkserver_preload(slow)
        shop = self.folder / "shop"
        create(shop)
        edits = {
            "params.yaml": {"path: null": f"path: {self.folder}/items.parquet", "max_drift: 0.01": "max_drift: 1"},
            "pipelines/train.py": {"[2, 20]": "0"},
        }
        for name, changes in edits.items():
            for old, new in changes.items():
                (shop / name).write_text((shop / name).read_text().replace(old, new))
        script = f"""git init --bare ../shop.git; git remote add origin ../shop.git
            {sys.executable} -m dvc remote add --default shelf s3://team/dvc
            git add --all; git commit --message Start; git push --set-upstream origin HEAD"""
        subprocess.run(["sh", "-ec", script], cwd=shop, check=True, capture_output=True)

    def grow(self) -> None:
        self.items += 1
        vectors = np.random.default_rng(0).normal(size=(self.items, 16)).astype(np.float32)
        pl.DataFrame({"id": range(self.items), "vector": vectors}).write_parquet(self.folder / "items.parquet")

    def run(self, step: str | None = None, fault: str | None = None) -> tuple[bool, Path]:
        """Whether the run succeeded, and its clone."""
        self.runs += 1
        clone, (near, far) = self.folder / f"clone-{self.runs}", self.context.Pipe()
        subprocess.run(["git", "clone", "--quiet", self.folder / "shop.git", clone], check=True)
        process = self.context.Process(target=retrain, args=(clone, step, far))
        process.start()
        far.close()
        if fault:
            near.recv()
            if fault == "worker":
                process.kill()
            else:
                self.servers.stop(fault)
                near.send("go on")
        process.join(PATIENCE)
        process.kill()
        if fault and fault != "worker":
            self.servers.start(fault)
        return process.exitcode == 0, clone


def ask(address: str, replies: Counter, done: threading.Event) -> None:
    with httpx.Client(base_url=address, trust_env=False, timeout=60) as client:
        while not done.wait(0.1):
            try:
                replies[client.get("/items/7").status_code] += 1
            except httpx.TransportError:
                replies["no reply"] += 1


def follows(address: str, name: str) -> bool:
    deadline = time.monotonic() + PATIENCE / 2
    while time.monotonic() < deadline:
        with suppress(httpx.TransportError):
            if httpx.get(f"{address}/health", trust_env=False).json()["release"] == name:
                return True
        time.sleep(0.5)
    return False


def main(faults: list[str]) -> int:
    from sidmill import load

    with Servers() as servers:
        os.environ.update(servers.environment | NO_WAITS | {"DVC_SITE_CACHE_DIR": str(servers.folder / "dvc")})
        for name in servers.ports:
            servers.start(name)
        trial, port = Trial(servers), free_port()
        trial.grow()
        succeeded, clone = trial.run()
        if not succeeded:
            sys.exit(clone.with_suffix(".log").read_text())
        champion, address, replies, done = (
            load(clone / "releases/champion"),
            f"http://{HOST}:{port}",
            Counter(),
            threading.Event(),
        )
        command = [sys.executable, "-m", "sidmill", "serve", "models:/shop@champion", "--port", str(port)]
        whole = 0
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as server:
            try:
                follows(address, champion.name)
                threading.Thread(target=ask, args=(address, replies, done), daemon=True).start()
                print("| fault | after | that run | the next run | one new champion, served |\n|---|---|---|---|---|")
                for fault, (label, step) in product(faults, STEPS.items()):
                    trial.grow()
                    (first, _), (second, clone) = trial.run(step, fault), trial.run()
                    parent, champion = champion, load(clone / "releases/champion")
                    right = (champion.manifest["parent"], len(champion)) == (parent.name, trial.items)
                    right = right and second and follows(address, champion.name)
                    ended = ["finished" if each else "failed" for each in (first, second)]
                    print(f"| {fault} | {label} | {' | '.join(ended)} | {'yes' if right else 'NO'} |", flush=True)
                    if not second:
                        print(clone.with_suffix(".log").read_text()[-2000:], file=sys.stderr)
                    whole += right
            finally:
                done.set()
                server.terminate()
    cases, failed = len(faults) * len(STEPS), replies.total() - replies[200]
    print(f"\n{whole} of {cases} promotions were completed. {failed} of {replies.total():,} requests failed.")
    return int(whole < cases or failed > 0)


if __name__ == "__main__":
    sys.exit(f"This benchmark needs {missing()}." if missing() else main(sys.argv[1:] or list(FAULTS)))
