"""The latency, rate and memory of `POST /recommend` on loopback, beside a plain exact search by content.

    python -m benchmarks.recommender_speed [--items N...] [--events N]

The catalog is made up: every item has its full number of neighbours, which is the worst case, and the IDs fill three
codebooks of 256 evenly. The weights are untrained, which costs no less. A twentieth of the items are new.
Each event has a key and a time. The server runs in this process on one thread. The bodies are written beforehand.
CPU time covers the client and the server. A busy machine raises it too, though less than wall time.
"""

import argparse
import gc
import http.client
import json
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import polars as pl
import psutil
import torch

from sidmill.commands.recommend import Recommender
from sidmill.params import Params
from sidmill.recommender.candidates import priors
from sidmill.recommender.items import Items
from sidmill.recommender.model import Model, Provenance
from sidmill.recommender.network import Network
from sidmill.recommender.ranker import Ranker
from sidmill.recommender.sources import SOURCES
from sidmill.recommender.sources.cooccurrence import NEIGHBOURS
from sidmill.recommender.sources.factors import RANK
from sidmill.recommender.trainer import Trainer
from sidmill.release.content import DIMENSIONS
from sidmill.serving.app import create_app
from sidmill.serving.following import Served
from sidmill.serving.server import create_server, listen

SIZES = (256, 256, 256)
REQUESTS, BATCH = 400, 20
DAY, NOW, ORDER = 86_400, 1_700_000_000, 5  # a history has an order of five lines a day


def made_up(count, rng):
    trainer = Trainer(Params(), Path())
    params = trainer.model_params
    ids = np.stack(np.unravel_index(rng.choice(np.prod(SIZES), count, replace=False), SIZES), 1)
    table = pl.DataFrame({"key": np.arange(count)}).select(pl.col("key").cast(str), title=pl.lit(None, str))
    content = rng.integers(-127, 127, (count, DIMENSIONS), np.int8)
    items = Items("made-up", table, ids, SIZES, content, rng.random(count) < 0.05)
    network = Network(ids[:9], SIZES, params.width, params.layers)
    arrays = {
        "retriever": {name: tensor.numpy() for name, tensor in network.state_dict().items()},
        "cooccurrence": {
            "sizes": np.full(count, NEIGHBOURS),
            "neighbours": rng.integers(0, count, count * NEIGHBOURS, np.int32),
            "strengths": rng.random((count * NEIGHBOURS, 2), np.float32),
        },
        "popularity": {"counts": rng.integers(0, 100, (count, 4), np.int32)},
        "repeats": {"rates": rng.random((count, 3), np.float32), "scales": np.array([NOW, DAY, 1, 1, -1])},
        "factors": {"vectors": rng.standard_normal((count, RANK)).astype("f2"), "scales": np.ones(count, np.float32)},
        "affinity": {"follows": np.eye(DIMENSIONS, dtype=np.float32), "appeal": np.ones(DIMENSIONS, np.float32)},
    }
    sources = [kind(items, arrays.get(kind.name, {}), params) for kind in SOURCES]
    untrained = Ranker.learn(priors(sources), [], trainer)
    provenance = Provenance(trained_on="made-up", previous=None, interactions=0, ranker_interactions=0)
    return Model(items, sources, untrained, params, provenance)


def timed(ask, questions):
    """(questions, 2): the wall and CPU seconds of each."""
    seconds = []
    for question in questions:
        start = np.array([time.perf_counter(), time.process_time()])
        ask(question)
        seconds.append([time.perf_counter(), time.process_time()] - start)
    return np.array(seconds)


def as_body(histories):
    times = (NOW - DAY * (np.arange(histories.shape[1])[::-1] // ORDER)).tolist()
    asked = [[{"key": str(key), "time": at} for key, at in zip(keys, times, strict=True)] for keys in histories]
    return json.dumps({"histories": asked}).encode()


def report(name, count, ask, histories, as_question=np.asarray, memory=""):
    questions = [as_question(each) for each in histories[:, None]]
    timed(ask, questions[:20])
    single, batch = 1000 * timed(ask, questions), timed(ask, [as_question(histories[:BATCH])])[0]
    cells = [f"{np.percentile(single[:, clock], share):.1f}" for clock in (1, 0) for share in (50, 99)]
    print(f"| {name} | {count:,} | {' | '.join(cells)} | {BATCH / batch[1]:,.0f} | {memory} |", flush=True)


def measure(count, events):
    rng, before = np.random.default_rng(0), psutil.Process().memory_info().rss
    model, histories = made_up(count, rng), rng.integers(count, size=(REQUESTS, events))
    recommender = Recommender(model)
    recommender.recommend([[0]])
    memory = f"{(psutil.Process().memory_info().rss - before) / 2**20:,.0f}"
    release = SimpleNamespace(name="made-up", manifest={"dimensions": DIMENSIONS})  # no route that needs more is asked
    server = create_server(create_app(SimpleNamespace(served=Served(SimpleNamespace(release=release), recommender))))
    with listen("127.0.0.1", 0) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        connection = http.client.HTTPConnection(*listener.getsockname())

        def ask(body):
            connection.request("POST", "/recommend", body, {"Content-Type": "application/json"})
            assert json.loads(connection.getresponse().read())["short"] == 0

        try:
            gc.freeze()  # as `sidmill serve` does
            report("`/recommend`", count, ask, histories, as_body, memory)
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
    parser.add_argument("--items", type=int, nargs="+", default=[100_000])
    parser.add_argument("--events", type=int, default=500, help="in each history")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    print("| | items | CPU ms, p50 | p99 | wall ms, p50 | p99 | histories a CPU second, in a batch | MiB |")
    print("|---" * 8 + "|")
    for count in arguments.items:
        measure(count, arguments.events)


if __name__ == "__main__":
    main()
