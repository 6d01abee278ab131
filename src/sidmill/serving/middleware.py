"""What every request passes through: the host and token checks, the limits on its body, and Prometheus's counters."""

import asyncio
import hmac
import time
from collections.abc import Collection, Mapping
from contextlib import nullcontext

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sidmill.evaluate.summary import printable
from sidmill.serving.following import Follower, Served

MAX_BODY_BYTES = 8 * 2**20
MAX_BATCH = 256
# Parsing holds up every request, for a time that follows these counts and not the bytes.
MAX_CONTAINERS = 100_000  # lists, objects and their keys
MAX_VALUES = 2**20  # or a full batch of vectors, if that is more
LARGE_BODY_BYTES = 2**18  # such requests take turns, so that they cannot hold up all the others
MAX_WAITING_BYTES = 32 * MAX_BODY_BYTES
OPEN_PATHS = ("/", "/health", "/openapi.json")  # these need no token


def failure(served: Served, status: int, message: str, headers: Mapping[str, str] | None = None) -> JSONResponse:
    return JSONResponse({"release": served.finder.release.name, "error": printable(message)}, status, headers)


class Metrics:
    def __init__(self, follower: Follower) -> None:
        self.follower, self.registry = follower, (registry := CollectorRegistry())
        ProcessCollector(registry=registry)
        buckets = [0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 2.5, 10]
        self.requests = Counter("sidmill_requests", "Requests answered", ["route", "status"], registry=registry)
        self.seconds = Histogram(
            "sidmill_request_seconds", "Time to answer", ["route"], registry=registry, buckets=buckets
        )
        self.items = Gauge("sidmill_items", "Items being served", ["release", "recommender"], registry=registry)
        self.refused = Gauge("sidmill_refused", "1 while the newest release cannot be taken up", registry=registry)

    def text(self) -> bytes:
        release, recommender = (served := self.follower.served).finder.release, served.recommender
        self.items.clear()
        self.items.labels(release.name, recommender.name if recommender else "").set(len(release))
        self.refused.set(self.follower.refused is not None)
        return generate_latest(self.registry)


class Middleware:
    """`app`, with each request pinned to one release, which its reply names."""

    def __init__(self, app: ASGIApp, metrics: Metrics, hosts: Collection[str] | None, token: str | None) -> None:
        self.app, self.metrics, self.hosts, self.token = app, metrics, hosts, token
        self.turn, self.waiting_bytes = asyncio.Lock(), 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        served = scope["sidmill"] = self.metrics.follower.served
        start = time.perf_counter()

        async def send_named(message: Message) -> None:
            if message["type"] == "http.response.start":
                name = served.finder.release.name.encode()
                message["headers"] = [*message["headers"], (b"sidmill-release", name)]
                message["headers"].append((b"x-content-type-options", b"nosniff"))
                route = getattr(scope.get("route"), "path", "other")  # never the caller's own path
                self.metrics.requests.labels(route, message["status"]).inc()
                self.metrics.seconds.labels(route).observe(time.perf_counter() - start)
            await send(message)

        try:
            self._check(scope)
            if body := await _body(receive) if scope["method"] == "POST" else b"":
                _check_counts(body, served.finder.release.manifest["dimensions"])
            await self._answer(scope, body, send_named)
        except HTTPException as refusal:
            await failure(served, refusal.status_code, refusal.detail, refusal.headers)(scope, receive, send_named)
        return None

    def _check(self, scope: Scope) -> None:
        headers = dict(scope["headers"])
        host = headers.get(b"host", b"localhost").decode("latin-1").lower()
        if self.hosts is not None and host not in self.hosts and host.rpartition(":")[0] not in self.hosts:
            # A web page can point a name of its own at 127.0.0.1, and so read a server that answers to any name.
            raise HTTPException(421, "This server is for its own machine. Ask for it as localhost.")
        if self.token and scope["path"] not in OPEN_PATHS:
            scheme, _, given = headers.get(b"authorization", b"").partition(b" ")
            if scheme.lower() != b"bearer" or not hmac.compare_digest(given, self.token.encode()):
                advice = 'This server needs its token. Send it as "Authorization: Bearer TOKEN".'
                raise HTTPException(401, advice, {"www-authenticate": "Bearer"})
        _check_size(int(headers.get(b"content-length", 0)))

    async def _answer(self, scope: Scope, body: bytes, send: Send) -> None:
        async def receive() -> Message:
            return {"type": "http.request", "body": body}

        size = len(body) * (len(body) > LARGE_BODY_BYTES)
        if self.waiting_bytes + size > MAX_WAITING_BYTES:
            raise HTTPException(503, "Too many large requests are waiting. Try again.", {"retry-after": "5"})
        self.waiting_bytes += size
        try:
            async with self.turn if size else nullcontext():
                await self.app(scope, receive, send)
        finally:
            self.waiting_bytes -= size


async def _body(receive: Receive) -> bytes:
    body, more = bytearray(), True
    while more:
        message = await receive()
        body += message.get("body", b"")
        more = message.get("more_body", False)
        _check_size(len(body))  # it need not have declared its length
    return bytes(body)


def _check_counts(body: bytes, dimensions: int) -> None:
    for count, limit, what in [
        (sum(map(body.count, [b"[", b"{", b'":', b'" :'])), MAX_CONTAINERS, "lists, objects and keys"),
        (body.count(b","), max(MAX_VALUES, MAX_BATCH * (dimensions + 1)), "values"),
    ]:
        if count > limit:
            raise HTTPException(413, f"The body is over the limit of {limit:,} {what}. Send smaller batches.")


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise HTTPException(413, f"The body is over the limit of {MAX_BODY_BYTES // 2**20} MiB. Send smaller batches.")
