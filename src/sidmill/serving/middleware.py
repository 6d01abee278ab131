"""What every request passes through: the host and token checks, the limits on its work, and its count and log."""

import asyncio
import hmac
import logging
import time
import uuid
from collections.abc import Collection, Mapping
from contextlib import nullcontext

from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sidmill.evaluate.summary import printable
from sidmill.serving.following import Served
from sidmill.serving.logs import request_log
from sidmill.serving.metrics import Metrics

MAX_BODY_BYTES = 8 * 2**20
MAX_BATCH = 256
# Parsing holds up every request, for a time that follows these counts and not the bytes.
MAX_CONTAINERS = 100_000  # lists, objects and their keys
MAX_VALUES = 2**20  # or a full batch of vectors, if that is more
LARGE_BODY_BYTES = 2**18  # such requests take turns, so that they cannot hold up all the others
# A small body can ask for much work, so few are answered at once. The rest wait as bytes, unparsed.
BODIES_AT_ONCE = 4
MAX_WAITING_BYTES = 32 * MAX_BODY_BYTES
BYTES_PER_REQUEST = 2**18  # what each counts for beside its body, which limits how many wait
OPEN_PATHS = ("/", "/health", "/ready", "/openapi.json")  # these need no token
MAX_ID_BYTES = 200


def failure(served: Served, status: int, message: str, headers: Mapping[str, str] | None = None) -> JSONResponse:
    return JSONResponse({"release": served.finder.release.name, "error": printable(message)}, status, headers)


class Middleware:
    """`app`, with each request pinned to one release, which its reply names."""

    def __init__(self, app: ASGIApp, metrics: Metrics, hosts: Collection[str] | None, token: str | None) -> None:
        self.app, self.metrics, self.hosts, self.token = app, metrics, hosts, token
        self.turn, self.workers, self.waiting_bytes = asyncio.Lock(), asyncio.Semaphore(BODIES_AT_ONCE), 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        served = scope["sidmill"] = self.metrics.follower.served
        given = dict(scope["headers"]).get(b"x-request-id", b"")[:MAX_ID_BYTES].strip()
        request_id = scope["request_id"] = given.decode("latin-1") or uuid.uuid4().hex
        start = time.perf_counter()

        async def send_named(message: Message) -> None:
            if message["type"] == "http.response.start":
                name = served.finder.release.name.encode()
                message["headers"] = [*message["headers"], (b"sidmill-release", name)]
                message["headers"].append((b"x-content-type-options", b"nosniff"))
                message["headers"].append((b"x-request-id", request_id.encode("latin-1")))
                route = getattr(scope.get("route"), "path", "other")  # never the caller's own path
                status, seconds = message["status"], time.perf_counter() - start
                self.metrics.requests.labels(route, status).inc()
                self.metrics.seconds.labels(route).observe(seconds)
                if request_log.isEnabledFor(logging.INFO):
                    facts = {"request": request_id, "route": route, "status": status, "seconds": round(seconds, 6)}
                    request_log.info("answered", extra=facts | {"release": served.finder.release.name})
            await send(message)

        try:
            self._check(scope)
            if scope["method"] == "POST":
                await self._post(scope, receive, send_named)
            else:
                await self.app(scope, _giving(b""), send_named)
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

    async def _post(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Read the body, which counts as waiting from its first byte, and answer it."""
        body, more = bytearray(), True
        self.waiting_bytes += BYTES_PER_REQUEST
        try:
            while more:
                message = await receive()
                part, more = message.get("body", b""), message.get("more_body", False)
                body += part
                self.waiting_bytes += len(part)
                _check_size(len(body))  # it need not have declared its length
                if self.waiting_bytes > MAX_WAITING_BYTES:
                    raise HTTPException(503, "Too many requests are waiting. Try again.", {"retry-after": "5"})
            _check_counts(body, scope["sidmill"].finder.release.manifest["dimensions"])
            await self._answer(scope, body, send)
        finally:
            self.waiting_bytes -= BYTES_PER_REQUEST + len(body)

    async def _answer(self, scope: Scope, body: bytearray, send: Send) -> None:
        """The reply is sent after its turn, so that a client who reads slowly holds up nobody."""
        reply: asyncio.Queue[Message] = asyncio.Queue()
        try:
            async with self.turn if len(body) > LARGE_BODY_BYTES else nullcontext(), self.workers:
                await self.app(scope, _giving(bytes(body)), reply.put)
        finally:
            while not reply.empty():
                await send(reply.get_nowait())


def _giving(body: bytes) -> Receive:
    async def receive() -> Message:
        return {"type": "http.request", "body": body}

    return receive


def _check_counts(body: bytearray, dimensions: int) -> None:
    if len(body) <= MAX_CONTAINERS:  # too short to be over either limit
        return
    for count, limit, what in [
        (sum(map(body.count, [b"[", b"{", b'":', b'" :'])), MAX_CONTAINERS, "lists, objects and keys"),
        (body.count(b","), max(MAX_VALUES, MAX_BATCH * (dimensions + 1)), "values"),
    ]:
        if count > limit:
            raise HTTPException(413, f"The body is over the limit of {limit:,} {what}. Send smaller batches.")


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise HTTPException(413, f"The body is over the limit of {MAX_BODY_BYTES // 2**20} MiB. Send smaller batches.")
