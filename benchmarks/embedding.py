"""Text embedding: sidmill beside sentence-transformers at its defaults, on the same titles and threads.

    SIDMILL_DATA=FOLDER python benchmarks/embedding.py [--items N] [--threads N]

Each side runs in a process of its own, so that its peak memory is its own. The clock starts once the model is loaded.
sidmill starts with an empty cache and its time includes writing it. It embeds a repeated title once.
"""

import argparse
import multiprocessing
import os
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from sidmill.catalog.items import read_catalog
from sidmill.embed.texts import embed, encoder_revision
from sidmill.params.data import DataParams, EncoderParams

WARM_UP = ["A title that is not in the catalog"]


@dataclass(frozen=True)
class Result:
    vectors: np.ndarray
    seconds: float
    cpu_seconds: float
    peak_bytes: int


def measure(work: Callable[[], np.ndarray]) -> Result:
    wall, cpu = time.perf_counter(), time.process_time()
    vectors = work()
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Result(np.asarray(vectors), wall, cpu, peak)


def run_peer(texts: list[str], params: EncoderParams, device: str) -> Result:
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(params.name, revision=encoder_revision(params), device=device)
    model.encode(WARM_UP)
    return measure(lambda: model.encode(texts))


def run_sidmill(texts: list[str], params: EncoderParams, device: str) -> Result:
    embed(WARM_UP, params, None, device)
    with tempfile.TemporaryDirectory() as cache:
        return measure(lambda: embed(texts, params, Path(cache), device))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--catalog", type=Path, help="default: $SIDMILL_DATA/movielens/titles_86k.csv")
    parser.add_argument("--items", type=int, default=10_000, help="the size of a seeded sample; 0 is all")
    parser.add_argument("--threads", type=int, help="default: torch's own choice")
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    if not arguments.catalog and "SIDMILL_DATA" not in os.environ:
        parser.error("give --catalog, or set SIDMILL_DATA")
    if arguments.threads:
        os.environ.update(dict.fromkeys(["OMP_NUM_THREADS", "RAYON_NUM_THREADS"], str(arguments.threads)))

    path = arguments.catalog or Path(os.environ["SIDMILL_DATA"]) / "movielens" / "titles_86k.csv"
    texts = read_catalog(DataParams(path=str(path))).texts
    if texts is None:
        parser.error(f"{path} holds vectors, not text")
    if arguments.items:
        texts = texts.sample(min(arguments.items, len(texts)), seed=0)

    sides = {
        "sentence-transformers, defaults": (run_peer, EncoderParams()),
        "sidmill, float32": (run_sidmill, EncoderParams(precision="float32")),
        "sidmill, defaults": (run_sidmill, EncoderParams()),
        "sidmill, `encoder.static`": (run_sidmill, EncoderParams(static=True)),
    }
    results = {}
    for name, (run, params) in sides.items():
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            results[name] = process.submit(run, texts.to_list(), params, arguments.device).result()

    peer = next(iter(results.values()))
    threads = os.environ.get("OMP_NUM_THREADS", "default")
    print(f"{len(texts):,} texts of {path.name}, {EncoderParams().name}, {arguments.device}, threads: {threads}\n")
    print("| method | seconds | CPU seconds | texts/s | speed-up | by CPU time | lowest cosine | peak memory |")
    print("|---|---|---|---|---|---|---|---|")
    for name, result in results.items():
        cosine = np.einsum("nd,nd->n", result.vectors, peer.vectors).min()  # both are of unit length
        print(
            f"| {name} | {result.seconds:.1f} | {result.cpu_seconds:.1f} | {len(texts) / result.seconds:,.0f} "
            f"| {peer.seconds / result.seconds:.2f}× | {peer.cpu_seconds / result.cpu_seconds:.2f}× "
            f"| {cosine:.5f} | {result.peak_bytes / 2**20:,.0f} MiB |"
        )


if __name__ == "__main__":
    main()
