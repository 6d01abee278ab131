"""The latency, rate and memory of `POST /recommend` on loopback, with the index of IDs and with the exact scan.

    SIDMILL_DATA=FOLDER python -m benchmarks.recommender_speed [WORK] [--items N] [--seed S]

The items are grown from real vectors, and have the IDs of a default fit. WORK keeps that release. The rest of the model
is made up: every item has its full number of neighbours, and a twentieth are new. The weights are untrained, which
costs no less. A history's items have nothing in common, the index's worst case. Each event has a key and a time.

The server runs in this process, and the bodies are written beforehand. CPU time covers the client and the server.
A busy machine raises it too, though less than wall time.
"""

import argparse
import gc
import http.client
import json
import threading
import time
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import psutil
from threadpoolctl import threadpool_limits

import sidmill
from benchmarks.catalogs import grown, real_vectors
from benchmarks.measuring import heading
from sidmill.commands.recommend import Recommender
from sidmill.params import Params
from sidmill.recommender.audit import random_ids
from sidmill.recommender.candidates import priors
from sidmill.recommender.items import Items
from sidmill.recommender.model import Model, Provenance
from sidmill.recommender.network import Network
from sidmill.recommender.ranker import Ranker
from sidmill.recommender.sources import SOURCES, corpus
from sidmill.recommender.sources.cooccurrence import NEIGHBOURS
from sidmill.recommender.sources.factors import RANK
from sidmill.recommender.trainer import Trainer
from sidmill.release.content import DIMENSIONS
from sidmill.serving.allocators import trim
from sidmill.serving.app import create_app
from sidmill.serving.following import Served
from sidmill.serving.server import create_server, listen

WORK = Path("work/bench-scale")
NEW, STRENGTH = 0.05, 0.05  # the share of new items, and the most that two items go together
REQUESTS, BATCHES = 400, {20: 1000, 500: 50}  # histories, by their events; the server takes few more
DAY, NOW, ORDER = 86_400, 1_700_000_000, 5  # a history has an order of five lines a day


def release_in(work, count, seed):
    if not (path := work / f"{count}-{seed}").exists():
        sidmill.fit(grown(real_vectors(), count, seed), seed=seed).save(path)
    return sidmill.load(path)


def made_up(release, rng):
    """A model of the release's items."""
    trainer, count = Trainer(Params(), Path()), len(release)
    params, items = trainer.model_params, replace(Items.from_release(release), new=rng.random(count) < NEW)
    network = Network(items.ids[:9], items.codebook_sizes, params.width, params.layers)
    arrays = {
        "retriever": {name: tensor.numpy() for name, tensor in network.state_dict().items()},
        "cooccurrence": {
            "sizes": np.full(count, NEIGHBOURS),
            "neighbours": rng.integers(0, count, count * NEIGHBOURS, np.int32),
            "strengths": STRENGTH * rng.random((count * NEIGHBOURS, 2), np.float32),
        },
        "popularity": {"counts": rng.integers(0, 100, (count, 4), np.int32)},
        "repeats": {"rates": rng.random((count, 3), np.float32), "scales": np.array([NOW, DAY, 1, 1, -1])},
        "factors": {"vectors": rng.standard_normal((count, RANK)).astype("f2"), "scales": np.ones(count, np.float32)},
        "affinity": {"follows": np.eye(DIMENSIONS, dtype=np.float32), "appeal": np.zeros(DIMENSIONS, np.float32)},
    }
    sources = [kind(items, arrays.get(kind.name, {}), params) for kind in SOURCES]
    untrained = Ranker.learn(priors(sources), [], trainer)
    provenance = Provenance(trained_on="made-up", previous=None, interactions=0, ranker_interactions=0)
    return Model(items, sources, untrained, params, provenance)


def remade(model, ids, exact_up_to=corpus.EXACT_UP_TO):
    """The model with other IDs, or another size of catalog from which it has an index, and ready to answer."""
    items = replace(model.items, ids=ids)
    sources = [type(source)(items, source.arrays, source.params) for source in model.sources]
    recommender = Recommender(model := replace(model, items=items, sources=sources))
    with patch.object(corpus, "EXACT_UP_TO", exact_up_to):
        recommender.recommend([model.items.table["key"][:1]])
    return model, recommender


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


def overlap(found, exact):
    return np.mean([np.isin(right, own).mean() for own, right in zip(found, exact, strict=True)])


@contextmanager
def serving(recommender):
    """Yields a function from a body to its recommendations."""
    release = SimpleNamespace(name="made-up", manifest={"dimensions": DIMENSIONS})  # no route that needs more is asked
    server = create_server(create_app(SimpleNamespace(served=Served(SimpleNamespace(release=release), recommender))))
    with listen("127.0.0.1", 0) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        connection = http.client.HTTPConnection(*listener.getsockname())

        def ask(body):
            connection.request("POST", "/recommend", body, {"Content-Type": "application/json"})
            return json.loads(connection.getresponse().read())["recommendations"]

        try:
            gc.freeze()  # both as in `sidmill serve`
            with threadpool_limits(1, "blas"):
                yield ask
        finally:
            gc.unfreeze()
            connection.close()
            server.should_exit = True
            thread.join()


def measure(name, model, ids, exact_up_to, asked, exact):
    """A row for each of `asked`. `exact` has the lists of the first to be measured, by the number of events.

    Other IDs change the retriever too, so their lists are not compared.
    """
    trim()
    before, start = psutil.Process().memory_info().rss, time.process_time()
    _, recommender = remade(model, ids, exact_up_to)
    seconds = time.process_time() - start
    trim()
    loading = f"{seconds:.1f} | {(psutil.Process().memory_info().rss - before) / 2**20:,.0f}"
    with serving(recommender) as ask:
        for histories in asked:
            events = histories.shape[1]
            batch = as_body(histories[: BATCHES[events]])
            found = ask(batch)
            kept = f"{overlap(found, exact.setdefault(events, found)):.1%}" if ids is model.items.ids else ""
            single = 1000 * timed(ask, [as_body(each) for each in histories[:REQUESTS, None]])
            cells = [f"{np.percentile(single[:, clock], share):.1f}" for clock in (0, 1) for share in (50, 99)]
            cells += [f"{BATCHES[events] / each:,.0f}" for each in np.median(timed(ask, [batch] * 2), 0)]
            print(f"| {name} | {events} | {' | '.join(cells)} | {kept} | {loading} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", type=Path, nargs="?", default=WORK)
    parser.add_argument("--items", type=int, default=1_000_000)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    count, rng, exact = arguments.items, np.random.default_rng(arguments.seed), {}
    model = made_up(release_in(arguments.work, count, arguments.seed), rng)
    asked = [rng.integers(count, size=(1000, events)) for events in BATCHES]
    times = "ms, p50", "p99", "CPU ms, p50", "p99", "histories a second", "a CPU second"
    heading("", "events", *times, "of the exact top 10", "CPU seconds to get ready", "MiB")
    measure("exact scan", model, model.items.ids, count, asked, exact)
    measure("index", model, model.items.ids, corpus.EXACT_UP_TO, asked, exact)
    measure("index, IDs shuffled", model, random_ids(model.items.ids, 0), corpus.EXACT_UP_TO, asked[:1], exact)


if __name__ == "__main__":
    main()
