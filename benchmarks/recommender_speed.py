"""The latency, rate and memory of `POST /recommend` on loopback, beside a plain exact search by content.

    python -m benchmarks.recommender_speed [--items N...]

The catalog is made up: every item has its full number of links, which is the worst case, and the IDs fill three
codebooks of 256 evenly. The weights are untrained, which costs no less. Each history has 20 items. The server runs in
this process on one thread. CPU time covers the client and the server, and unlike wall time it holds on a busy machine.
"""

import argparse
import http.client
import json
import threading
import time
from types import SimpleNamespace

import numpy as np
import polars as pl
import psutil
import torch

from sidmill.commands.recommend import Recommender
from sidmill.params.retriever import RecommenderParams
from sidmill.recommender.histories import CONTEXT
from sidmill.recommender.model import Facts, Items, Model
from sidmill.recommender.network import Network
from sidmill.recommender.ranker import Ranker
from sidmill.recommender.usage import LINKS, Usage
from sidmill.release.content import DIMENSIONS
from sidmill.serving.app import create_app
from sidmill.serving.following import Served
from sidmill.serving.server import listen, server_of

SIZES = (256, 256, 256)
REQUESTS, BATCH = 400, 1000


def made_up(count, rng):
    params = RecommenderParams()
    ids = np.stack(np.unravel_index(rng.choice(np.prod(SIZES), count, replace=False), SIZES), 1)
    table = pl.DataFrame({"key": np.arange(count)}).select(pl.col("key").cast(str), title=pl.lit(None, str))
    items = Items(table, ids, rng.integers(-127, 127, (count, DIMENSIONS), np.int8))
    linked, strengths = rng.integers(0, count, count * LINKS, np.int32), rng.random((count * LINKS, 2), np.float32)
    usage = Usage(rng.integers(0, 100, (count, 3), np.int32), np.full(count, LINKS), linked, strengths)
    modules = Network(ids[:9], SIZES, params.width, params.layers), Ranker()
    weights = [{name: tensor.numpy() for name, tensor in module.state_dict().items()} for module in modules]
    names = {"release": "made-up", "trained_on": "made-up", "previous": None}
    facts = Facts(**names, codebook_sizes=SIZES, interactions=0, ranker_interactions=0, params=params)
    return Model(facts, items, usage, *weights)


def timed(ask, questions):
    """(questions, 2): the wall and CPU seconds of each."""
    seconds = []
    for question in questions:
        start = np.array([time.perf_counter(), time.process_time()])
        ask(question)
        seconds.append([time.perf_counter(), time.process_time()] - start)
    return np.array(seconds)


def report(name, count, ask, histories, memory=""):
    timed(ask, histories[:20, None])
    single, batch = 1000 * timed(ask, histories[:REQUESTS, None]), timed(ask, [histories])[0]
    cells = [f"{np.percentile(single[:, clock], share):.1f}" for clock in (1, 0) for share in (50, 99)]
    print(f"| {name} | {count:,} | {' | '.join(cells)} | {BATCH / batch[1]:,.0f} | {memory} |", flush=True)


def measure(count):
    rng, before = np.random.default_rng(0), psutil.Process().memory_info().rss
    model, histories = made_up(count, rng), rng.integers(count, size=(BATCH, CONTEXT))
    recommender = Recommender(model)
    recommender.recommend([[0]])
    memory = f"{(psutil.Process().memory_info().rss - before) / 2**20:,.0f}"
    release = SimpleNamespace(name="made-up", manifest={"dimensions": DIMENSIONS})  # no route that needs more is asked
    server = server_of(create_app(SimpleNamespace(served=Served(SimpleNamespace(release=release), recommender))))
    with listen("127.0.0.1", 0) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        connection = http.client.HTTPConnection(*listener.getsockname())

        def ask(part):
            body = json.dumps({"histories": part.astype(str).tolist()})
            connection.request("POST", "/recommend", body.encode(), {"Content-Type": "application/json"})
            assert len(json.loads(connection.getresponse().read())["recommendations"]) == len(part)

        try:
            report("`/recommend`", count, ask, histories, memory)
        finally:
            connection.close()
            server.should_exit = True
            thread.join()

    import faiss

    index = faiss.IndexFlatIP(DIMENSIONS)
    index.add(model.items.content.astype(np.float32))
    faiss.omp_set_num_threads(1)

    def search(part):
        index.search(model.items.content[part].mean(1, dtype=np.float32), 10)

    report("Faiss, exact search by content alone", count, search, histories)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--items", type=int, nargs="+", default=[100_000, 1_000_000])
    torch.set_num_threads(1)
    print("| | items | CPU ms, p50 | p99 | wall ms, p50 | p99 | histories a CPU second, in a batch | MiB |")
    print("|---" * 8 + "|")
    for count in parser.parse_args().items:
        measure(count)


if __name__ == "__main__":
    main()
