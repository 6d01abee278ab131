"""Time and peak memory of work that runs in a process of its own. Linux only."""

import math
import multiprocessing
import os
import re
import subprocess
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, wait
from pathlib import Path


def _anonymous(pid):
    """Bytes that no file backs: a memory-mapped catalog does not count, as the system can drop its pages."""
    found = re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(found[1]) * 1024 if found else 0


def call(function, *arguments, patience=math.inf):
    """The result, and the peak of anonymous memory, sampled twenty times a second. After `patience` seconds, None."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        future, peak, start = pool.submit(function, *arguments), 0, time.perf_counter()
        (worker,) = multiprocessing.active_children()
        while not wait([future], 0.05).done:
            peak = max(peak, _anonymous(worker.pid))
            if time.perf_counter() - start > patience:
                worker.kill()
                return None, peak
        return future.result(), peak


def command(line, folder=None):
    """The seconds that a command takes, and the peak of its first process's anonymous memory."""
    with tempfile.TemporaryFile("w+") as output:
        start, peak = time.perf_counter(), 0
        process = subprocess.Popen(line, cwd=folder, stdout=output, stderr=output)
        while process.poll() is None:
            peak = max(peak, _anonymous(process.pid))
            time.sleep(0.02)
        if process.returncode:
            output.seek(0)
            raise SystemExit(f"{line} failed:\n{output.read()}")
    return time.perf_counter() - start, peak


def heading(*names):
    print(f"\n| {' | '.join(names)} |\n{'|---' * len(names)}|".replace("|  |", "| |"), flush=True)


def let_threads_spin():
    """Give a peer its own defaults, which importing sidmill changes. Call this before the peer is imported."""
    from sidmill.threads import SLEEP_WHEN_IDLE

    for name in SLEEP_WHEN_IDLE:
        os.environ.pop(name, None)


def warm(path):
    """Read a file once, so that no side pays for the disk."""
    with Path(path).open("rb") as file:
        while file.read(2**24):
            pass
