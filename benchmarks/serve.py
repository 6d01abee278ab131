"""The rate and latency of `sidmill serve` on loopback, beside a bare FastAPI route on the same server settings.

    python -m benchmarks.serve [--items N] [--seconds S] [--connections C] [--workers W [--swaps N]]

With --workers, it compares that many with one, on `/recommend` with a made-up recommender, and then swaps the release
and the recommender under load. Memory is that of all the server's processes, with a shared page counted once.

The load comes from this process: each connection sends its next request as soon as it has the last reply.
"""

import argparse
import asyncio
import json
import os
import platform
import re
import signal
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import cycle
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import psutil

DIMENSIONS = 384
BATCH = 64
PATIENCE = 120  # seconds for which a load waits for a swap


@dataclass
class Load:
    latencies: list[float] = field(default_factory=list)
    releases: list[str] = field(default_factory=list)  # that answered, in order
    failed: int = 0
    seconds: float = 0.0


def serve_bare() -> None:
    from fastapi import FastAPI

    from sidmill.serving.server import create_server, listen

    app = FastAPI()

    @app.get("/items/{key}")
    async def item(key: str) -> dict[str, str]:
        return {"key": key}

    with listen("127.0.0.1", 0) as listener:
        print(f"http://127.0.0.1:{listener.getsockname()[1]}", file=sys.stderr, flush=True)
        create_server(app).run([listener])


@contextmanager
def running(*arguments: str | Path) -> Iterator[tuple[int, subprocess.Popen]]:
    """Start a server, and yield the port that it announces, and its process."""
    with subprocess.Popen([sys.executable, *arguments], stderr=subprocess.PIPE, text=True) as server:
        try:
            assert server.stderr
            if not (found := re.search(r"http://127\.0\.0\.1:(\d+)", line := server.stderr.readline())):
                raise SystemExit(f"The server did not start: {line}")
            yield int(found[1]), server
        finally:
            server.send_signal(signal.SIGINT)


def request(path: str, value: object = None) -> bytes:
    body = b"" if value is None else json.dumps(value).encode()
    head = f"{'POST' if body else 'GET'} {path} HTTP/1.1\r\nHost: localhost\r\n"
    return f"{head}Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body


async def press(port: int, requests: list[bytes], connections: int, meanwhile: Callable[[Load], Awaitable]) -> Load:
    """The load lasts as long as `meanwhile` does. A connection is opened again only if a reply says that it ends."""
    load, start, asking = Load(), time.perf_counter(), cycle(requests)
    waiting = asyncio.ensure_future(meanwhile(load))

    async def ask(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> bool:
        sent = time.perf_counter()
        writer.write(next(asking))
        status, *lines = (await reader.readuntil(b"\r\n\r\n")).strip().split(b"\r\n")
        headers = dict(line.split(b": ", 1) for line in lines)
        await reader.readexactly(int(headers[b"content-length"]))
        load.latencies.append(time.perf_counter() - sent)
        load.failed += status.split()[1] != b"200"
        load.releases.append(headers.get(b"sidmill-release", b"").decode())
        return headers.get(b"connection") != b"close"

    async def connection() -> None:
        while not waiting.done():
            reader, writer = await asyncio.open_connection("127.0.0.1", port)
            try:
                while await ask(reader, writer) and not waiting.done():
                    pass
            except (ConnectionError, asyncio.IncompleteReadError):
                load.failed += 1
            writer.close()

    await asyncio.gather(waiting, *(connection() for _ in range(connections)))
    load.seconds = time.perf_counter() - start
    return load


def lasting(seconds: float) -> Callable[[Load], Awaitable]:
    return lambda _load: asyncio.sleep(seconds)


def swapping(folder: Path, server: subprocess.Popen, workers: int, swaps: int) -> Callable[[Load], Awaitable]:
    """Point the links at the other release and its recommender, again each time that every worker has followed."""

    async def swap(load: Load) -> None:
        for _ in range(swaps):
            other = "1" if (folder / "champion").readlink().name == "0" else "0"
            for link, target in {"champion": other, "recommender": f"{other}.recommender"}.items():
                (folder / "next").symlink_to(target)
                (folder / "next").replace(folder / link)
            followed = 0
            while followed < workers:
                line = await asyncio.wait_for(asyncio.to_thread(server.stderr.readline), PATIENCE)
                followed += line.startswith("Now serving")
        await asyncio.sleep(1)  # in which the old release's memory is given back
        if len(set(load.releases)) < 2:
            raise SystemExit("The new release did not answer.")

    return swap


def memory(server: subprocess.Popen) -> float:
    """In MiB. A file's pages count whole, where PSS would split a library with any other program that has it."""
    own, files = 0, Counter[str]()
    for process in processes(server):
        own += 1024 * int(re.findall(r"Pss_Anon: +(\d+)", Path(f"/proc/{process.pid}/smaps_rollup").read_text())[0])
        files |= Counter({each.path: each.rss - each.anonymous for each in process.memory_maps()})
    return (own + files.total()) / 2**20


def cpu_seconds(server: subprocess.Popen) -> float:
    return sum(sum(each.cpu_times()[:2]) for each in processes(server))


def wait_until_idle(server: subprocess.Popen) -> None:
    before = 0.0
    while (now := cpu_seconds(server)) > before + 0.03:
        before = now
        time.sleep(1)


def processes(server: subprocess.Popen) -> list[psutil.Process]:
    return [first := psutil.Process(server.pid), *first.children()]


def row(name: str, load: Load, *more: str) -> None:
    p50, p99, worst = 1000 * np.percentile(load.latencies, [50, 99, 100])
    cells = [f"{len(load.latencies) / load.seconds:,.0f}", f"{p50:.1f}", f"{p99:.1f}", f"{worst:.0f}", str(load.failed)]
    print(f"| {' | '.join([name, *cells, *more])} |", flush=True)


def save_releases(folder: Path, vectors: np.ndarray, with_recommenders: bool):
    """Write the releases "0" and "1", whose IDs differ, and return the first."""
    import sidmill

    for seed in (1, 0):
        release = sidmill.fit(vectors, seed=seed, model={"kind": "rqkmeans"}, train={"epochs": 1})
        release.save(folder / str(seed))
        if with_recommenders:
            from benchmarks.recommender_speed import made_up
            from sidmill.recommender.files import save_model

            save_model(made_up(release, np.random.default_rng(seed)), folder / f"{seed}.recommender")
    (folder / "champion").symlink_to("0")
    (folder / "recommender").symlink_to("0.recommender")
    return release


def compare_routes(folder: Path, options: argparse.Namespace, rng: np.random.Generator) -> None:
    def measure(name: str, port: int, requests: list[bytes], meanwhile: Callable | None = None) -> None:
        asyncio.run(press(port, requests, options.connections, lasting(options.seconds / 10)))
        row(name, asyncio.run(press(port, requests, options.connections, meanwhile or lasting(options.seconds))))

    vectors = rng.standard_normal((options.items, DIMENSIONS), np.float32)
    release, rows = save_releases(folder, vectors, False), rng.integers(options.items, size=4096)
    items = [request(f"/items/{row}") for row in rows]
    print("\n| route | requests/s | p50 ms | p99 ms | slowest ms | failed |\n|---|---|---|---|---|---|")
    with running(__file__, "--bare") as (port, _):
        measure("a bare FastAPI route", port, items)
    with running("-m", "sidmill", "serve", folder / "champion", "--port", "0") as (port, server):
        measure("`/items/{key}`", port, items)
        measure("`/ids/{ID}`", port, [request(f"/ids/{a},{b},{c}") for a, b, c in release.ids[rows]])
        measure("`/ids/{first code}`, 20 items", port, [request(f"/ids/{a}") for a in release.ids[rows, 0]])
        for count in (1, BATCH):
            batch = request("/encode", {"vectors": vectors[:count].tolist()})
            measure(f"`/encode`, {count} × {DIMENSIONS}", port, [batch])
        measure("`/items/{key}` through a swap", port, items, swapping(folder, server, 1, 1))


def compare_workers(folder: Path, options: argparse.Namespace, rng: np.random.Generator) -> None:
    """Each worker has one thread, so that only the number of workers differs."""
    save_releases(folder, rng.standard_normal((options.items, 128), np.float32), True)
    histories = rng.integers(options.items, size=(256, 1, 20)).astype(str).tolist()
    requests = [request("/recommend", {"histories": each}) for each in histories]
    command = ["-m", "sidmill", "serve", folder / "champion", "--recommender", folder / "recommender", "--port", "0"]
    os.environ["OMP_NUM_THREADS"] = "1"
    print("\n| `/recommend` | requests/s | p50 ms | p99 ms | slowest ms | failed | MiB | CPU ms |")
    print("|---" * 8 + "|")
    for workers, swaps in [(1, min(2, options.swaps)), (options.workers, options.swaps)]:
        with running(*command, "--workers", str(workers)) as (port, server):
            wait_until_idle(server)  # every worker has loaded
            asyncio.run(press(port, requests, options.connections, lasting(1)))
            before = cpu_seconds(server)
            load = asyncio.run(press(port, requests, options.connections, lasting(options.seconds)))
            each_takes = 1000 * (cpu_seconds(server) - before) / len(load.latencies)
            row(f"{workers} worker(s)", load, f"{memory(server):.0f}", f"{each_takes:.1f}")
            if swaps:
                load = asyncio.run(press(port, requests, workers, swapping(folder, server, workers, swaps)))
                row(f"through {swaps} swaps, {len(load.latencies):,} requests", load, f"{memory(server):.0f}", "")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--items", type=int, default=100_000)
    parser.add_argument("--seconds", type=float, default=5)
    parser.add_argument("--connections", type=int, default=16)
    parser.add_argument("--workers", type=int)
    parser.add_argument("--swaps", type=int, default=20)
    parser.add_argument("--bare", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.bare:
        serve_bare()
        return
    print(f"{options.items:,} items, {options.connections} connections, {os.cpu_count()} {platform.machine()} cores")
    with TemporaryDirectory() as folder:
        (compare_workers if options.workers else compare_routes)(Path(folder), options, np.random.default_rng(0))


if __name__ == "__main__":
    main()
