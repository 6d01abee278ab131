"""The rate and latency of `sidmill serve` on loopback, beside a bare FastAPI route on the same server settings.

    python benchmarks/serve.py [--items N] [--seconds S] [--connections C]

The load comes from this process: each connection sends its next request as soon as it has the last reply.
"""

import argparse
import asyncio
import json
import os
import platform
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import cycle
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

DIMENSIONS = 384
BATCH = 64
PATIENCE = 120  # seconds for which a load waits for the swap


@dataclass
class Load:
    latencies: list[float] = field(default_factory=list)
    releases: set[bytes] = field(default_factory=set)
    failed: int = 0
    seconds: float = 0.0


def serve_bare() -> None:
    from fastapi import FastAPI

    from sidmill.serving.server import listen, server_of

    app = FastAPI()

    @app.get("/items/{key}")
    async def item(key: str) -> dict[str, str]:
        return {"key": key}

    with listen("127.0.0.1", 0) as listener:
        print(f"http://127.0.0.1:{listener.getsockname()[1]}", file=sys.stderr, flush=True)
        server_of(app).run([listener])


@contextmanager
def running(*arguments: str | Path) -> Iterator[int]:
    """Start a server, and yield the port that it announces."""
    with subprocess.Popen([sys.executable, *arguments], stderr=subprocess.PIPE, text=True) as server:
        try:
            assert server.stderr
            if not (found := re.search(r"http://127\.0\.0\.1:(\d+)", line := server.stderr.readline())):
                raise SystemExit(f"The server did not start: {line}")
            yield int(found[1])
        finally:
            server.terminate()


def request(path: str, value: object = None) -> bytes:
    body = b"" if value is None else json.dumps(value).encode()
    head = f"{'POST' if body else 'GET'} {path} HTTP/1.1\r\nHost: localhost\r\n"
    return f"{head}Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body


async def press(
    port: int, requests: list[bytes], connections: int, seconds: float, swap: Callable[[], object] | None = None
) -> Load:
    """With `swap`, it is called a quarter of the way in, and the load lasts until a second release has answered."""
    load, start, asking = Load(), time.perf_counter(), cycle(requests)

    async def connection() -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        while (sent := time.perf_counter()) < start + (PATIENCE if swap and len(load.releases) < 2 else seconds):
            try:
                writer.write(next(asking))
                status, *lines = (await reader.readuntil(b"\r\n\r\n")).strip().split(b"\r\n")
                headers = dict(line.split(b": ", 1) for line in lines)
                await reader.readexactly(int(headers[b"content-length"]))
            except (ConnectionError, asyncio.IncompleteReadError):
                load.failed += 1
                break
            load.latencies.append(time.perf_counter() - sent)
            load.failed += status.split()[1] != b"200"
            load.releases.add(headers.get(b"sidmill-release", b""))
        writer.close()

    if swap:
        asyncio.get_running_loop().call_later(seconds / 4, swap)
    await asyncio.gather(*(connection() for _ in range(connections)))
    load.seconds = time.perf_counter() - start
    if swap and len(load.releases) < 2:
        raise SystemExit("The server did not take up the new release.")
    return load


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--items", type=int, default=100_000)
    parser.add_argument("--seconds", type=float, default=5)
    parser.add_argument("--connections", type=int, default=16)
    parser.add_argument("--bare", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.bare:
        serve_bare()
        return

    import sidmill

    def measure(name: str, port: int, requests: list[bytes], swap: Callable[[], object] | None = None) -> None:
        asyncio.run(press(port, requests, options.connections, options.seconds / 10))
        load = asyncio.run(press(port, requests, options.connections, options.seconds, swap))
        p50, p99, worst = 1000 * np.percentile(load.latencies, [50, 99, 100])
        rate = len(load.latencies) / load.seconds
        print(f"| {name} | {rate:,.0f} | {p50:.1f} | {p99:.1f} | {worst:.0f} | {load.failed} |", flush=True)

    rng = np.random.default_rng(0)
    vectors = rng.standard_normal((options.items, DIMENSIONS), np.float32)
    rows = rng.integers(options.items, size=4096)
    items = [request(f"/items/{row}") for row in rows]
    with TemporaryDirectory() as name:
        folder = Path(name)
        for seed in (1, 0):
            release = sidmill.fit(vectors, seed=seed, model={"kind": "rqkmeans"}, train={"epochs": 1})
            release.save(folder / str(seed))
        (folder / "champion").symlink_to("0")
        (folder / "next").symlink_to("1")

        print(
            f"{options.items:,} items, {options.connections} connections, {os.cpu_count()} {platform.machine()} cores"
        )
        print("\n| route | requests/s | p50 ms | p99 ms | slowest ms | failed |\n|---|---|---|---|---|---|")
        with running(__file__, "--bare") as port:
            measure("a bare FastAPI route", port, items)
        with running("-m", "sidmill", "serve", folder / "champion", "--port", "0") as port:
            measure("`/items/{key}`", port, items)
            measure("`/ids/{ID}`", port, [request(f"/ids/{a},{b},{c}") for a, b, c in release.ids[rows]])
            measure("`/ids/{first code}`, 20 items", port, [request(f"/ids/{a}") for a in release.ids[rows, 0]])
            for count in (1, BATCH):
                batch = request("/encode", {"vectors": vectors[:count].tolist()})
                measure(f"`/encode`, {count} × {DIMENSIONS}", port, [batch])
            measure(
                "`/items/{key}` through a swap", port, items, partial((folder / "next").replace, folder / "champion")
            )


if __name__ == "__main__":
    main()
