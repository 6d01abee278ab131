"""Speed and memory beside the fastest peers, on generated catalogs with skewed clusters and duplicates.

    python -m benchmarks.speed [million | growth | codebooks] [--items N] [--width N]

Every method has the same vectors, codebook sizes and cores, in a process of its own. The catalogs are kept
in work/bench-speed: 1.5 GB for `million`, and 5.7 GB for `growth`.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from itertools import product
from pathlib import Path

import numpy as np

from benchmarks import measuring
from benchmarks.catalogs import generate

WORK = Path("work/bench-speed")
CODES, LEVELS = 256, 3
ROUNDS = 3  # of the bare methods, in turn; each one's fastest counts
KINDS = ("rqkmeans", "rqvae")


def catalog(items, width):
    path = WORK / f"{items}x{width}.npy"
    if not path.exists():
        WORK.mkdir(parents=True, exist_ok=True)
        generate(WORK / "partial.npy", items, width).rename(path)
    measuring.warm(path)
    return path


def level_by_level(path, cluster):
    """The codes, the seconds in all, and the seconds of those spent assigning."""
    residuals, codes, assigning = np.load(path), [], 0.0
    start = time.perf_counter()
    for level in range(LEVELS):
        centres, assign = cluster(residuals, level)
        before = time.perf_counter()
        codes.append(assign(residuals).astype(np.int64))
        for first in range(0, len(residuals) if level + 1 < LEVELS else 0, 1024):
            residuals[first : first + 1024] -= centres[codes[-1][first : first + 1024]]
        assigning += time.perf_counter() - before
    return np.stack(codes, 1), time.perf_counter() - start, assigning


def superkmeans(path, hierarchical):
    from superkmeans import SuperKMeans

    def cluster(vectors, seed):
        kmeans = SuperKMeans(CODES, vectors.shape[1], hierarchical=hierarchical, seed=seed)
        centres = kmeans.train(vectors)
        return centres, lambda rows: kmeans.assign(rows, centres)

    return level_by_level(path, cluster)


def faiss_kmeans(path):
    import faiss

    def cluster(vectors, seed):
        kmeans = faiss.Kmeans(vectors.shape[1], CODES, niter=10, seed=seed)
        kmeans.train(vectors)
        return kmeans.centroids, lambda rows: kmeans.assign(rows)[1]

    return level_by_level(path, cluster)


def rqkmeans(path):
    """What the peers do: train, and give every item its nearest codes."""
    from sidmill.params import parse
    from sidmill.stages.prepare import prepare
    from sidmill.stages.train import train

    params = parse({"data.path": str(path), "model.kind": "rqkmeans", "runtime.progress": False})
    prepared = prepare(params)
    with tempfile.TemporaryDirectory() as work:
        start = time.perf_counter()
        tokenizer = train(params, prepared, Path(work)).tokenizers["best-loss"]
        trained = time.perf_counter()
        codes = tokenizer.encode(prepared.vectors)
        return codes, time.perf_counter() - start, time.perf_counter() - trained


def matmul_limit(width):
    """The precision in which sidmill searches here, and the best FLOP/s of bare products in it, on all cores."""
    import torch

    from sidmill.hardware import linear
    from sidmill.quantize.search import fastest_dtype
    from sidmill.quantize.tiles import in_parallel

    dtype, best = fastest_dtype(torch.device("cpu")), 0.0
    keys, parts = torch.randn(LEVELS * CODES, width).to(dtype), range(16 * torch.get_num_threads())
    for rows in (512, 2048, 4096):
        block = torch.randn(rows, width).to(dtype)
        for multiply in (linear, torch.nn.functional.linear):
            for each in (map, in_parallel) * 2:
                start = time.perf_counter()
                list(each(lambda _, multiply=multiply, block=block: len(multiply(block, keys)), parts))
                best = max(best, 2 * rows * keys.numel() * len(parts) / (time.perf_counter() - start))
    return str(dtype).removeprefix("torch."), best


def explained(path, codes):
    from sidmill.evaluate.quality import explained_variance
    from sidmill.ids.prefixes import collision_rate

    return collision_rate(codes), explained_variance(np.load(path, mmap_mode="r"), codes)


def fit(path, kind, *more):
    """The whole command: its metrics, seconds and peak memory."""
    measuring.warm(path)
    with tempfile.TemporaryDirectory(dir=WORK) as folder:
        settings = [f"--set={each}" for each in (f"model.kind={kind}", "runtime.progress=false", *more)]
        line = [sys.executable, "-m", "sidmill", "fit", path, "--out", f"{folder}/release", *settings]
        seconds, peak = measuring.command(subprocess.Popen(line, stdout=subprocess.DEVNULL))
        return json.loads(Path(folder, "release/metrics.json").read_text()), seconds, peak


def million(items=1_000_000, width=384):
    path = catalog(items, width)
    (precision, limit), _ = measuring.call(matmul_limit, width)
    methods = {
        "SuperKMeans, `hierarchical=False`": (superkmeans, path, False),
        "SuperKMeans, defaults": (superkmeans, path, None),
        "faiss k-means, 10 iterations": (faiss_kmeans, path),
        "sidmill `rqkmeans`": (rqkmeans, path),
    }
    print(f"{items:,} × {width}. The matmul limit is {limit / 1e9:.0f} GFLOP/s, in {precision}.\n")
    print("| | seconds | × the first | encoding, share of the limit | collisions | explained variance | GB |")
    print("|---|---|---|---|---|---|---|")
    times = []

    def row(name, seconds, share, collisions, variance, peak):
        times.append(seconds)
        cells = f"{seconds:.1f} | {seconds / times[0]:.2f} | {share} | {collisions:.0%} | {variance:.3f}"
        print(f"| {name} | {cells} | {peak / 1e9:.2f} |", flush=True)

    runs = {name: [] for name in methods}
    for name, method in list(methods.items()) * ROUNDS:
        measuring.warm(path)
        runs[name].append(measuring.call(*method))
    for name, found in runs.items():
        (codes, seconds, encoding), peak = min(found, key=lambda run: run[0][1])
        share = 2 * items * width * LEVELS * CODES / encoding / limit
        row(name, seconds, f"{share:.0%}", *measuring.call(explained, path, codes)[0], peak)
    for kind in KINDS:
        metrics, seconds, peak = fit(path, kind)
        row(f"`sidmill fit`, `{kind}`", seconds, "", metrics["collision_rate"], metrics["explained_variance"], peak)


def growth(items=10_000_000, width=128):
    print(f"`sidmill fit` at {width} dimensions.\n")
    print("| | items | seconds | × the row above | collisions | explained variance | GB |")
    print("|---|---|---|---|---|---|---|")
    for kind in KINDS:
        before = None
        for count in (items // 100, items // 10, items):
            metrics, seconds, peak = fit(catalog(count, width), kind)
            cells = f"{count:,} | {seconds:.1f} | {f'{seconds / before:.1f}' if before else ''}"
            quality = f"{metrics['collision_rate']:.0%} | {metrics['explained_variance']:.3f}"
            print(f"| `{kind}` | {cells} | {quality} | {peak / 1e9:.2f} |", flush=True)
            before = seconds


def codebooks(items=100_000, width=128):
    print(f"`sidmill fit` on {items:,} × {width}, for two epochs.\n")
    print("| | codes a level | seconds | × the first | collisions | fewest codes used | explained variance | GB |")
    print("|---|---|---|---|---|---|---|---|")
    first = None
    for kind, size in product(KINDS, (CODES, 8192)):
        sizes = f"model.codebook_sizes={[size] * LEVELS}"
        metrics, seconds, peak = fit(catalog(items, width), kind, sizes, "model.items_per_code=null", "train.epochs=2")
        first = first or seconds
        cells = f"{size:,} | {seconds:.1f} | {seconds / first:.1f} | {metrics['collision_rate']:.0%}"
        quality = f"{min(metrics['codes_used']):,} | {metrics['explained_variance']:.3f}"
        print(f"| `{kind}` | {cells} | {quality} | {peak / 1e9:.2f} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", nargs="?", choices=["million", "growth", "codebooks"], help="default: all")
    parser.add_argument("--items", type=int)
    parser.add_argument("--width", type=int)
    given = vars(parser.parse_args())
    for part in [each for each in (million, growth, codebooks) if given["part"] in (None, each.__name__)]:
        part(**{name: given[name] for name in ("items", "width") if given[name]})
        print()
