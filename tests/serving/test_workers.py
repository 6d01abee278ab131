"""`serve --workers`, in real processes."""

import json
import os
import re
import signal
import socket
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.client import HTTPConnection

import httpx
import numpy as np
import psutil
import pytest
from fastapi.testclient import TestClient
from prometheus_client.parser import text_string_to_metric_families
from scipy import sparse

import sidmill
from sidmill.serving import sharing
from sidmill.serving.app import create_app
from sidmill.serving.following import Follower
from sidmill.serving.server import create_server
from tests import forking

PATIENCE = 600  # only ever spent by a test that is failing
WAITING = {"content-type": "application/json", "expect": "100-continue"}
SERVE = f"""
import os, posix
from sidmill.cli import main
from sidmill.serving import server, sharing
os.getppid = posix.getppid  # the forking Python has put its client's there
sharing.LEAST_BYTES, server.SECONDS_UNREADY, server.SECONDS_TO_FINISH = 1, 0, {PATIENCE}
main()
"""


def until(condition):
    give_up = time.monotonic() + PATIENCE
    while not (found := condition()):
        assert time.monotonic() < give_up
        time.sleep(0.2)  # reading a process's maps is slow
    return found


def point(link, target):
    link.with_name("draft").symlink_to(target)
    link.with_name("draft").replace(link)


def listening(url):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", httpx.URL(url).port)) == 0


@contextmanager
def serving(venv, log, *arguments):
    """A server in which every array, however small, is shared."""
    command = [venv / "bin/python", "-c", SERVE, "serve", *arguments, "--port", "0", "--workers", "2"]
    with log.open("a") as output, subprocess.Popen(command, stdout=output, stderr=output) as server:
        try:
            yield server
        finally:
            server.kill()


@pytest.fixture(scope="module")
def pairs(releases, tmp_path_factory):
    """The folders of two releases, each with a recommender of its own."""
    folder, rng, keys = tmp_path_factory.mktemp("pairs"), np.random.default_rng(0), sidmill.load(releases[0]).keys
    rows = [
        f"u{user},{key},{1_700_000_000 + n}" for user in range(12) for n, key in enumerate(rng.choice(keys[2:12], 5))
    ]
    (folder / "log.csv").write_text("\n".join(["user,item,time", *rows]))
    params = {"recommender.epochs": 1, "prepare.split": "none", "tracking.tensorboard": False}
    for release in releases:
        sidmill.Recommender.fit(release, folder / "log.csv", params=params).save(folder / release.name)
    return [(release, folder / release.name) for release in releases]


def test_workers_share_arrays_swap_in_pairs_sum_their_counts_and_drain(pairs, forking_venv, tmp_path):
    names = [(sidmill.load(release).name, sidmill.Recommender.load(model).name) for release, model in pairs]
    champion, recommender, log, lists = (tmp_path / name for name in ("champion", "recommender", "log", "lists"))
    point(champion, pairs[0][0])
    point(recommender, pairs[0][1])
    replies, asking = [], True

    def ask(url):
        with httpx.Client(base_url=url, trust_env=False, timeout=PATIENCE) as client:
            while asking:
                question = {"histories": [["sku-2", "sku-3"], ["nobody"]], "k": 3, "among": ["sku-20", "sku-21"]}
                replies.append(client.post("/recommend", json=question).raise_for_status())
                time.sleep(0.05)

    def mapped(worker):
        return {each.path for each in worker.memory_maps() if "/arrays/" in each.path}

    def loaded():
        return len(workers := parent.children()) == 2 and all(map(mapped, workers))

    options = ["--recommender", recommender, "--log-json", "--log-lists", lists]
    with serving(forking_venv, log, champion, *options) as server, ThreadPoolExecutor(2) as pool:
        url = until(lambda: re.search(r"http://127\.0\.0\.1:\d+", log.read_text()))[0]
        parent = psutil.Process(forking.forks[server.pid])
        askers = [pool.submit(ask, url) for _ in range(2)]
        try:
            until(lambda: loaded() and replies)
            before = mapped(parent.children()[0])
            point(champion, pairs[1][0])
            until(lambda: "once they agree" in log.read_text())
            point(recommender, pairs[1][1])
            until(lambda: names[1][0] in log.read_text() and replies[-1].json()["release"] == names[1][0])
        finally:
            asking = False
        assert [asker.result() for asker in askers] == [None, None]
        assert {(reply.json()["release"], reply.json()["recommender"]) for reply in replies} == set(names)
        until(lambda: mapped(parent.children()[0]) == mapped(parent.children()[1]) != before)

        for worker in (killed := parent.children()):  # their counts outlive them
            worker.kill()
        until(lambda: not set(killed) & set(parent.children()) and loaded())
        families = text_string_to_metric_families(httpx.get(f"{url}/metrics", trust_env=False, timeout=PATIENCE).text)
        found = {each.name: each.value for family in families for each in family.samples if "route" not in each.labels}
        counts = ("history_keys", "unknown_keys", "lists", "fallback_lists", "short_lists")
        assert [found[f"sidmill_{name}_total"] / len(replies) for name in counts] == [3, 1, 2, 1, 2]
        assert found["sidmill_newest_event_age_seconds"] - found["sidmill_model_age_seconds"] == pytest.approx(
            min(file.stat().st_mtime for file in pairs[1][1].iterdir()) - 1_700_000_004, abs=60
        )

        lines = [json.loads(line) for line in lists.read_text().splitlines()]
        assert {
            (each["request"], each["history"]): (each["recommender"], each["slot"], each["keys"]) for each in lines
        } == {
            (reply.headers["x-request-id"], n): (reply.json()["recommender"], "next", keys)
            for reply in replies
            for n, keys in enumerate(reply.json()["recommendations"])
        }

        workers, body = parent.children(), b'{"histories": [["sku-2"]]}'
        last = HTTPConnection(url.removeprefix("http://"), timeout=PATIENCE)
        last.request("POST", "/recommend", headers=WAITING | {"content-length": len(body)})
        last.sock.recv(1, socket.MSG_PEEK)  # a worker has asked for the body
        server.send_signal(signal.SIGTERM)
        until(lambda: not listening(url))
        last.send(body)
        assert (len(json.load(last.getresponse())["recommendations"][0]), server.wait(PATIENCE)) == (10, 0)
    assert not any(worker.is_running() for worker in workers)
    assert not any(map(os.path.exists, before))
    logged = [json.loads(line) for line in log.read_text().splitlines()]
    assert {each.get("request") for each in logged} >= {reply.headers["x-request-id"] for reply in replies}
    assert "sku-2" not in log.read_text()


def test_a_server_that_is_told_to_stop_is_alive_but_not_ready(releases):
    stopping = threading.Event()
    client = TestClient(app := create_app(Follower(releases[0]), token="sesame", stopping=stopping))
    assert client.get("/ready", headers={"x-request-id": "mine"}).raise_for_status().headers["x-request-id"] == "mine"
    (server := create_server(app, stopping)).handle_exit(signal.SIGTERM, None)
    assert [client.get(path).status_code for path in ("/health", "/ready")] == [200, 503]
    assert server.config.timeout_lame_duck == 3


def test_a_folder_that_no_worker_could_serve_is_refused_once(forking_venv, tmp_path):
    with serving(forking_venv, tmp_path / "log", tmp_path) as server:
        assert server.wait(PATIENCE) == 2
    (line,) = (tmp_path / "log").read_text().splitlines()
    assert "not a release" in line


def test_an_array_is_shared_wherever_it_lies_and_its_file_goes_when_nobody_has_it(tmp_path):
    def model(seed):
        rng = np.random.default_rng(seed)
        columns, matrix = rng.random((300, 400)).T, sparse.csr_array(rng.random((300, 300)))
        return {"sources": [({"columns": columns, "again": columns},)], "matrix": matrix, "files": {"a": bytes(2**18)}}

    one, two, folder = model(0), model(0), tmp_path / "arrays"
    sharing.share_arrays(one, folder)
    files = set(folder.iterdir())
    sharing.share_arrays(two, folder)
    assert len(files) == 4 and set(folder.iterdir()) == files
    for shared in (one, two):
        assert np.array_equal(shared["sources"][0][0]["again"], model(0)["sources"][0][0]["columns"])
        assert (shared["matrix"] != model(0)["matrix"]).nnz == 0 and shared["files"]["a"] == bytes(2**18)
    del one, shared
    sharing.free_unused(folder)
    assert set(folder.iterdir()) == files
    del two
    sharing.free_unused(folder)
    assert not list(folder.iterdir())
