"""The index of IDs: beside faiss at a million items, and what it costs a recommender that has learnt a real log.

    SIDMILL_DATA=FOLDER python -m benchmarks.index [WORK] [--parts faiss Beauty] [--seeds 0 1 2]

`faiss` has the model and the histories of `recommender_speed`. Every method seeks the content source's candidates,
among the same vectors, and is set to read the least that finds 97% of them. faiss keeps a byte for each dimension, as
sidmill does. It gives a quarter more candidates, so that its rounding is not held against it. WORK keeps its indexes.
`Beauty` is too small to get an index, so it is given one by force. Times are CPU times, so set OMP_NUM_THREADS=1.
"""

import argparse
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.measuring import heading
from benchmarks.recommender import figures, kept, model_at, sequences, unmeasured
from benchmarks.recommender_speed import WORK, made_up, overlap, release_in, remade, timed
from sidmill.recommender.audit import random_ids
from sidmill.recommender.histories import Histories
from sidmill.recommender.items import Items
from sidmill.recommender.metrics import PLACES
from sidmill.recommender.query import Query
from sidmill.recommender.sources import SOURCES, Content
from sidmill.recommender.sources.content import CANDIDATES, SCANNED_DIMENSIONS
from sidmill.recommender.sources.contract import unit
from sidmill.search.scan import scan

ITEMS, HISTORIES, EVENTS, BATCH = 1_000_000, 512, 20, 128
PEERS = {"IVF4096,SQ8": "nprobe", "HNSW16,SQ8": "efSearch"}
RECALL, STEPS = 0.97, [round(2 ** (power / 4)) for power in range(12, 49)]
CONTENT = SOURCES.index(Content)


def peer_in(path, name, vectors):
    """A faiss index, and the CPU seconds that it took to build."""
    import faiss

    def build():
        start, index = time.process_time(), faiss.index_factory(vectors.shape[1], name, faiss.METRIC_INNER_PRODUCT)
        index.train(vectors[::6].copy())
        index.add(vectors)
        seconds = time.process_time() - start
        faiss.write_index(index, str(path))
        return seconds

    seconds = kept(path.with_suffix(".seconds"), build)
    return faiss.read_index(str(path)), seconds


def beside_faiss(work, seed, with_peers):
    rng = np.random.default_rng(seed)
    model = made_up(release_in(work, ITEMS, seed), rng)
    histories = Histories.from_lengths(rng.integers(ITEMS, size=HISTORIES * EVENTS), np.full(HISTORIES, EVENTS))
    query, content = Query(histories, ITEMS, True), model.sources[CONTENT]
    wanted = content._described(query, {"retriever": model.sources[0].propose(query, {}).items})[2]
    vectors = unit(model.items.content[:, :SCANNED_DIMENSIONS])
    exact = scan(wanted, vectors, CANDIDATES)[1]

    def row(name, search, values, size, seconds):
        """With the first of `values` at which `search(value, queries)` has the recall."""
        for value in values:
            if (recall := overlap(search(value, wanted), exact)) >= RECALL:
                break
        parts = (wanted.reshape(-1, size, wanted.shape[1])[:50] for size in (1, BATCH))
        one, batch = (1000 * np.median(timed(partial(search, value), each)[:, 1]) for each in parts)
        cells = f"{value:,} | {recall:.1%} | {one:.2f} | {batch / BATCH:.2f} | {size / 2**20:.0f} | {seconds:.1f}"
        print(f"| {name} | {cells} |", flush=True)

    def own_rows(name, ids, budgets):
        start = time.process_time()
        index = Content(replace(model.items, ids=ids), {}, model.params).corpus
        seconds, chosen = time.process_time() - start, index.budget
        size = sum(each.nbytes for each in vars(index).values() if isinstance(each, np.ndarray))

        def search(budget, queries):
            index.budget = budget
            return index.scan(queries, CANDIDATES)[1]

        row(f"{name}, as it sets itself: rows", search, [chosen], size, seconds)
        row(f"{name}: rows", search, budgets, size, seconds)
        return chosen

    def peer_row(name, setting):
        import faiss

        peer, seconds = peer_in(path := work / f"{ITEMS}-{seed}-{name}.faiss", name, vectors)

        def search(value, queries):
            faiss.ParameterSpace().set_index_parameter(peer, setting, value)
            return peer.search(queries, CANDIDATES * 5 // 4)[1]

        row(f"faiss {name}: {setting}", search, STEPS, path.stat().st_size, seconds)

    heading(f"seed {seed}", "reads", "recall", "ms for one", "ms each in a batch", "MiB", "seconds to build")
    row("exact scan: rows", lambda _, queries: scan(queries, vectors, CANDIDATES)[1], [ITEMS], vectors.nbytes, 0)
    budget = own_rows("sidmill", model.items.ids, [250 * step for step in STEPS])
    own_rows("IDs shuffled", random_ids(model.items.ids, seed), [budget])
    for name, setting in PEERS.items() if with_peers else ():
        peer_row(name, setting)


def on_beauty(work, seed):
    (work := work / "Beauty" / str(seed)).mkdir(parents=True, exist_ok=True)
    release, learnt, cases = sequences("Beauty", work)
    trained, _ = model_at(work / "model", unmeasured(Items.from_release(release), learnt), seed, "leave-one-out")
    heading(f"seed {seed}", "rows", "Recall@10", "NDCG@10", "of the exact top 10")
    exact = trained.rank(cases.histories, PLACES).items
    indexed, _ = remade(trained, release.ids, 0)
    for name, ranked, rows in (
        ("exact scan", exact, len(release)),
        ("index", indexed.rank(cases.histories, PLACES).items, indexed.sources[CONTENT].corpus.budget),
    ):
        cells = [f"{each:.4f}" for each in figures(ranked, cases.orders).values()]
        print(f"| {name} | {rows:,} | {' | '.join(cells)} | {overlap(ranked, exact):.1%} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", type=Path, nargs="?", default=WORK)
    parser.add_argument("--parts", nargs="+", choices=["faiss", "Beauty"], default=["faiss", "Beauty"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2], help="faiss itself runs only with seed 0")
    arguments = parser.parse_args()
    for seed in arguments.seeds:
        if "faiss" in arguments.parts:
            beside_faiss(arguments.work, seed, with_peers=seed == 0)
        if "Beauty" in arguments.parts:
            on_beauty(arguments.work, seed)


if __name__ == "__main__":
    main()
