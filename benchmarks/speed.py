"""Speed and memory beside the fastest peers, on generated catalogs with skewed clusters and duplicates.

    python -m benchmarks.speed [races | busy | growth] [--scale SHARE] [--all-peers]

Every method has the same vectors, codebook sizes and cores, in a process of its own. The catalogs are kept
in work/bench-speed: 2.1 GB for `races`, and 5.7 GB for `growth`.
"""

import argparse
import math
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np

import sidmill
from benchmarks import measuring
from benchmarks.catalogs import generate

WORK = Path("work/bench-speed")
LEVELS = 3
RACES = [(1_000_000, 384, 256), (200_000, 384, 4096), (500_000, 128, 8192)]  # items, dimensions, codes a level
STEPS = {  # of a fit, and the function that does each
    "training": "sidmill.stages.train.train",
    "nearest codes": "sidmill.tokenizer.frozen.Tokenizer.encode",
    "unique IDs": "sidmill.stages.assign.make_unique",
    "content vectors": "sidmill.release.content.Content.fit",
    "scores and report": "sidmill.stages.evaluate.evaluate",
}


def catalog(items, width):
    path = WORK / f"{items}x{width}.npy"
    if not path.exists():
        WORK.mkdir(parents=True, exist_ok=True)
        generate(WORK / "partial.npy", items, width).rename(path)
    measuring.warm(path)
    return path


def level_by_level(path, cluster):
    """The codes, and the seconds."""
    residuals, codes = np.load(path), []
    start = time.perf_counter()
    for level in range(LEVELS):
        centres, assign = cluster(residuals, level)
        codes.append(assign(residuals).astype(np.int64))
        for first in range(0, len(residuals) if level + 1 < LEVELS else 0, 1024):
            residuals[first : first + 1024] -= centres[codes[-1][first : first + 1024]]
    return np.stack(codes, 1), time.perf_counter() - start


def superkmeans(path, size, hierarchical):
    measuring.let_threads_spin()
    from superkmeans import SuperKMeans

    def cluster(vectors, seed):
        kmeans = SuperKMeans(size, vectors.shape[1], hierarchical=hierarchical, seed=seed)
        centres = kmeans.train(vectors)
        return centres, lambda rows: kmeans.assign(rows, centres)

    return level_by_level(path, cluster)


def faiss_kmeans(path, size):
    measuring.let_threads_spin()
    import faiss

    def cluster(vectors, seed):
        kmeans = faiss.Kmeans(vectors.shape[1], size, niter=10, seed=seed)
        kmeans.train(vectors)
        return kmeans.centroids, lambda rows: kmeans.assign(rows)[1]

    return level_by_level(path, cluster)


def load_kernels(every=False):
    """Numba compiles each once after an install, and loads it in later processes."""
    from sidmill.search.matching import matched
    from sidmill.search.nearest_int8 import Search

    search = Search(rows := np.eye(64, dtype=np.float32), np.zeros(64))
    search.best(rows)
    if every:
        search.keep_nearest(rows, 0, np.arange(64), rows.copy(), np.zeros((64, 64), np.int64))
        matched(rows, np.array([64]), np.zeros((1, 64), bool))


def timed_fit(arguments):
    """Run `sidmill fit`, and return the seconds of each of `STEPS`. As for the peers, those leave imports out."""
    from pkgutil import resolve_name

    from sidmill.cli import app
    from sidmill.errors import run_command_line

    seconds = Counter()

    def timed(name, function):
        def call(*given, **named):
            start = time.perf_counter()
            result = function(*given, **named)
            seconds[name] += time.perf_counter() - start
            return result

        return call

    def command(prog_name):
        load_kernels()
        with ExitStack() as stack:
            for name, target in STEPS.items():
                stack.enter_context(patch(target, timed(name, resolve_name(target))))
            stack.enter_context(patch("sys.stdout", sys.stderr))
            app(["fit", *arguments], prog_name, standalone_mode=False)

    run_command_line(command, "sidmill")
    return seconds


def fit(path, *settings):
    """The nearest codes and the IDs, the seconds of each step and of the whole process, and its peak memory."""
    from sidmill.release.release import code_matrix

    with tempfile.TemporaryDirectory(dir=WORK) as folder:
        start = time.perf_counter()
        steps, peak = measuring.call(timed_fit, [str(path), f"--out={folder}/out", *(f"--set={s}" for s in settings)])
        seconds, release = time.perf_counter() - start, sidmill.load(f"{folder}/out")
    nearest = code_matrix(release.table("items"), release.ids.shape[1], "nearest_")
    return nearest, release.ids, steps, seconds, peak


def race(items, width, size, all_peers):
    """Print a table's rows, and return the seconds of each step of the fit."""
    from sidmill.evaluate.quality import explained_variance, neighbour_pairs, prefix_recall
    from sidmill.ids import collision_rate

    path = catalog(items, width)
    measuring.warm(path)
    vectors = np.load(path, mmap_mode="r")
    pairs = neighbour_pairs(vectors, np.random.default_rng(0).permutation(items)[:500])
    peers = [
        ("SuperKMeans, flat", partial(superkmeans, hierarchical=False)),
        ("SuperKMeans, hierarchical", partial(superkmeans, hierarchical=True)),
    ][:: 1 if size <= 256 else -1]  # the one that is likely to be fastest comes first
    peers.append(("faiss k-means, 10 iterations", faiss_kmeans))
    rows, best = [], math.inf
    for name, peer in peers if all_peers else peers[:1]:
        result, peak = measuring.call(peer, path, size, patience=2 * best + 5)
        rows.append((name, *(result or (None, None)), peak))
        best = min(best, result[1]) if result else best
    nearest, ids, steps, seconds, peak = fit(path, f"model.codebook_sizes={[size] * LEVELS}")
    rows.append(("sidmill's quantizer", nearest, steps["training"] + steps["nearest codes"], None))
    rows.append(("`sidmill fit`", ids, seconds, peak))

    print(f"| **{items:,} × {width}, {size:,} codes a level** |" + " |" * 6)
    for name, codes, taken, peak in rows:
        if codes is None:
            print(f"| {name} | stopped | over 2 | | | | |")
            continue
        cells = f"{taken:.1f} | {taken / best:.2f} | {collision_rate(codes):.0%}"
        cells += f" | {explained_variance(vectors, codes):.3f} | {prefix_recall(codes, *pairs):.3f}"
        print(f"| {name} | {cells} | {f'{peak / 1e9:.2f}' if peak else ''} |", flush=True)
    return [*(steps[name] for name in STEPS), seconds - steps.total()]


def races(options):
    measuring.call(load_kernels, True)
    measuring.heading("", "seconds", "× the fastest peer", "collisions", "explained variance", "neighbour recall", "GB")
    steps = [race(int(items * options.scale), *rest, options.all_peers) for items, *rest in RACES]
    measuring.heading("seconds of `sidmill fit`", *(f"{size:,} codes" for _, _, size in RACES))
    for name, seconds in zip([*STEPS, "imports, reading, hashing and writing"], zip(*steps, strict=True), strict=True):
        print(f"| {name} | {' | '.join(f'{each:.1f}' for each in seconds)} |")


def training(path, spin):
    """The CPU seconds and the seconds of eight epochs."""
    if spin:
        measuring.let_threads_spin()
    import torch._dynamo  # noqa: F401  # or the optimizer imports it while the clock runs

    from sidmill.params import parse
    from sidmill.stages.prepare import prepare
    from sidmill.stages.train import train

    params = parse({"data.path": str(path), "train.epochs": 8, "runtime.progress": False})
    prepared = prepare(params)
    with tempfile.TemporaryDirectory() as work:
        cpu, wall = time.process_time(), time.perf_counter()
        train(params, prepared, Path(work))
        return time.process_time() - cpu, time.perf_counter() - wall


def busy(options):
    path, cores = catalog(max(int(6000 * options.scale), 300), 384), len(os.sched_getaffinity(0))
    cases = {"alone": (0, False), f"beside {cores} busy processes": (cores, False)}
    cases |= {f"{name}, with torch's spinning threads": (count, True) for name, (count, _) in cases.items()}
    measuring.heading("", "CPU seconds", "× the first", "seconds")
    unit = None
    for name, (count, spin) in cases.items():
        with ExitStack() as stack:
            for _ in range(count):
                stack.callback(stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"])).kill)
            cpu, wall = measuring.call(training, path, spin)[0]
        unit = unit or cpu
        print(f"| {name} | {cpu:.1f} | {cpu / unit:.2f} | {wall:.1f} |", flush=True)


def growth(options):
    from sidmill.evaluate.quality import explained_variance

    measuring.call(load_kernels, True)
    variance = "explained variance, nearest codes", "unique IDs"
    measuring.heading("items × 128", "levels", "IDs taken", *variance, "seconds", "GB")
    for items in (int(1_000_000 * options.scale), int(10_000_000 * options.scale)):
        nearest, ids, _, seconds, peak = fit(path := catalog(items, 128))
        figures = " | ".join(f"{explained_variance(np.load(path, mmap_mode='r'), each):.3f}" for each in (nearest, ids))
        room = f"{ids.shape[1]} | {items / 256 ** ids.shape[1]:.2%}"
        print(f"| {items:,} | {room} | {figures} | {seconds:.1f} | {peak / 1e9:.1f} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parts = {each.__name__: each for each in (races, busy, growth)}
    parser.add_argument("part", nargs="?", choices=parts, help="default: all")
    parser.add_argument("--scale", type=float, default=1, help="the share of the items to use")
    parser.add_argument("--all-peers", action="store_true", help="also run those that are slower")
    given = parser.parse_args()
    for part in [parts[given.part]] if given.part else parts.values():
        part(given)
