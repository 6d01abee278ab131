"""Speed and memory beside the fastest peers, on generated catalogs with skewed clusters and duplicates.

    python -m benchmarks.speed [million | codebooks | both | growth] [--items N] [--width N]

Every method has the same vectors, codebook sizes and cores, in a process of its own. The catalogs are kept
in work/bench-speed: 1.5 GB for `million`, and 5.7 GB for `growth`.
"""

import argparse
import math
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import sidmill
from benchmarks import measuring
from benchmarks.catalogs import generate

WORK = Path("work/bench-speed")
LEVELS = 3
AVX2 = {"ATEN_CPU_CAPABILITY": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2", "OPENBLAS_CORETYPE": "Haswell"}
AVX2 |= {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": ""}
KINDS = ("rqkmeans", "rqvae")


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
    from superkmeans import SuperKMeans

    def cluster(vectors, seed):
        kmeans = SuperKMeans(size, vectors.shape[1], hierarchical=hierarchical, seed=seed)
        centres = kmeans.train(vectors)
        return centres, lambda rows: kmeans.assign(rows, centres)

    return level_by_level(path, cluster)


def faiss_kmeans(path, size):
    import faiss

    def cluster(vectors, seed):
        kmeans = faiss.Kmeans(vectors.shape[1], size, niter=10, seed=seed)
        kmeans.train(vectors)
        return kmeans.centroids, lambda rows: kmeans.assign(rows)[1]

    return level_by_level(path, cluster)


def rqkmeans(path, size, epochs=None):
    """What the peers do: train, and give every item its nearest codes."""
    from sidmill.params import parse
    from sidmill.stages.prepare import prepare
    from sidmill.stages.train import train

    def run(file, codes):
        model = {"kind": "rqkmeans", "codebook_sizes": [codes] * LEVELS}
        params = parse({"data.path": str(file), "model": model, "train.epochs": epochs, "runtime.progress": False})
        prepared = prepare(params)
        with tempfile.TemporaryDirectory() as work:
            start = time.perf_counter()
            found = train(params, prepared, Path(work)).tokenizers["best-loss"].encode(prepared.vectors)
            return found, time.perf_counter() - start

    run(catalog(70_000, 32), 256)  # no method's time includes its imports, and sidmill makes some on first use
    return run(path, size)


def scores(path, codes):
    from sidmill.evaluate.quality import explained_variance, neighbour_recall
    from sidmill.ids.prefixes import collision_rate

    vectors = np.load(path, mmap_mode="r")
    queries = np.random.default_rng(0).permutation(len(vectors))[:500]
    return collision_rate(codes), explained_variance(vectors, codes), neighbour_recall(vectors, codes, queries)


def fit(path, kind, *more):
    """The whole command: its IDs, seconds and peak memory."""
    measuring.warm(path)
    with tempfile.TemporaryDirectory(dir=WORK) as folder:
        settings = [f"--set={each}" for each in (f"model.kind={kind}", "runtime.progress=false", *more)]
        line = [sys.executable, "-m", "sidmill", "fit", path, "--out", f"{folder}/release", *settings]
        seconds, peak = measuring.command(line)
        return np.array(sidmill.load(f"{folder}/release").ids), seconds, peak


def row(name, path, codes, seconds, unit, peak):
    collisions, variance, recall = measuring.call(scores, path, codes)[0]
    cells = f"{seconds:.1f} | {seconds / unit:.2f} | {collisions:.0%} | {variance:.3f} | {recall:.3f}"
    print(f"| {name} | {cells} | {peak / 1e9:.2f} |", flush=True)


def heading(title, ratio):
    print(f"{title}\n\n| | seconds | × {ratio} | collisions | explained variance | neighbour recall | GB |")
    print("|---" * 7 + "|")


def race(items, width, size, patience, rounds=1):
    """Each bare method's fastest round counts. A peer is stopped once it has taken `patience` times the best one's."""
    path = catalog(items, width)
    flat, tree = (f"SuperKMeans, `hierarchical={each}`" for each in (False, True))
    peers = {flat: (superkmeans, path, size, False), tree: (superkmeans, path, size, True)}
    peers = dict(reversed(peers.items())) if size > 256 else peers  # the one that is likely to be faster comes first
    peers["faiss k-means, 10 iterations"] = (faiss_kmeans, path, size)
    ours = {"sidmill `rqkmeans`": ({}, None), "held to AVX2": (AVX2, None)}
    ours |= {"with `train.epochs=1`": ({}, 1)} if size == 256 else {}  # larger codebooks get one epoch anyway
    runs, best = {name: [] for name in [*peers, *ours]}, math.inf
    for turn in range(rounds):
        for name, method in peers.items():
            if turn == 0 or (runs[name] and min(runs[name])[0] < 2 * best):
                result, peak = measuring.call(*method, patience=patience * best + 5)
                runs[name] += [(result[1], peak, result[0])] if result else []
                best = min(best, result[1]) if result else best
        for name, (environment, epochs) in ours.items():
            (codes, seconds), peak = measuring.call(rqkmeans, path, size, epochs, environment=environment)
            runs[name].append((seconds, peak, codes))
    heading(f"{items:,} × {width}, {LEVELS} × {size:,} codes.", "the fastest peer")
    for name, found in runs.items():
        if found:
            seconds, peak, codes = min(found)
            row(name, path, codes, seconds, best, peak)
        else:
            print(f"| {name} | stopped | over {patience:g} | | | | |")
    for kind in KINDS:
        ids, seconds, peak = fit(path, kind, f"model.codebook_sizes={[size] * LEVELS}")
        row(f"`sidmill fit`, `{kind}`", path, ids, seconds, best, peak)


def million(items=1_000_000, width=384):
    race(items, width, 256, patience=5, rounds=2)


def codebooks(items=200_000, width=384):
    race(items, width, 4096, patience=2)


def both(items=1_000_000, width=128):
    race(items, width, 8192, patience=1)


def growth(items=10_000_000, width=128):
    heading(f"`sidmill fit` with `rqkmeans`, at {width} dimensions.", "the row above")
    before = None
    for count in (items // 100, items // 10, items):
        ids, seconds, peak = fit(path := catalog(count, width), "rqkmeans")
        row(f"{count:,} items", path, ids, seconds, before or seconds, peak)
        before = seconds


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parts = {each.__name__: each for each in (million, codebooks, both, growth)}
    parser.add_argument("part", nargs="?", choices=parts, help="default: all")
    parser.add_argument("--items", type=int)
    parser.add_argument("--width", type=int)
    given = vars(parser.parse_args())
    for part in [parts[given["part"]]] if given["part"] else parts.values():
        part(**{name: given[name] for name in ("items", "width") if given[name]})
        print()
