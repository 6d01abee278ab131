"""The routes. A request is answered from start to end by the release that was current when it arrived."""

from collections.abc import Awaitable, Callable, Collection
from importlib.metadata import version
from typing import Annotated, Any, Self

from fastapi import FastAPI, Query, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel, ConfigDict, Field, model_validator
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sidmill.commands.lookup import Finder, NotFound
from sidmill.errors import InputError, SidmillError
from sidmill.evaluate.summary import printable
from sidmill.serving.following import Follower, Served

MAX_BODY_BYTES = 8 * 2**20
MAX_BATCH = 256
MAX_MATCHES = 1000
MAX_HISTORIES = 1000
TOO_LARGE = f"The body is over the limit of {MAX_BODY_BYTES // 2**20} MiB. Send smaller batches."

Vector = Annotated[list[float], Field(fail_fast=True)]
Keys = Annotated[list[str | int], Field(fail_fast=True)]


class Batch(BaseModel):
    """Either texts or vectors, and each one's values in any prefix columns."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    texts: Annotated[list[str], Field(min_length=1, max_length=MAX_BATCH, fail_fast=True)] | None = None
    vectors: Annotated[list[Vector], Field(min_length=1, max_length=MAX_BATCH, fail_fast=True)] | None = None
    prefixes: Annotated[list[list[str]], Field(max_length=MAX_BATCH, fail_fast=True)] | None = None

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if (self.texts is None) == (self.vectors is None):
            raise ValueError('give either "texts" or "vectors"')
        return self


class Question(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    histories: Annotated[list[Keys], Field(min_length=1, max_length=MAX_HISTORIES, fail_fast=True)]
    k: int = Field(default=10, ge=1, le=MAX_MATCHES)
    exclude: Keys | None = Field(default=None, description="Keys that no history may be given.")
    among: Keys | None = Field(default=None, description="The only keys that may be given.")


class Reply(BaseModel):
    release: str = Field(description="The name of the release that answered.")


class Failure(Reply):
    error: str


class Health(Reply):
    items: int
    codebook_sizes: list[int]
    dimensions: int
    recommender: str | None
    refused: str | None = Field(description="Why the release that is now at the served path was not taken up.")


class Codes(BaseModel):
    id: list[str] = Field(examples=[["<a_12>", "<b_3>", "<c_250>"]])
    codes: list[int] = Field(examples=[[12, 3, 250]])


class Item(Codes):
    key: str
    title: str | None


class OneItem(Item, Reply):
    pass


class Branch(Reply):
    prefix: list[str]
    items: int = Field(description="How many items lie under the prefix.")
    matches: list[Item]


class Encoding(Codes):
    key: str | None = Field(description="The item that has these codes as its ID, if one does.")


class Encodings(Reply):
    results: list[Encoding]


class Recommendations(Reply):
    recommender: str = Field(description="The name of the recommender that answered.")
    recommendations: list[list[str]] = Field(description="The keys for each history, best first.")
    unknown: int = Field(description="How many different keys of the histories the release lacks.")


def create_app(follower: Follower, hosts: Collection[str] | None = None) -> ASGIApp:
    """With `hosts`, a request that names any other host is refused."""
    # FastAPI's documentation pages load their scripts from a CDN, so only the schema is served.
    app = FastAPI(
        title="sidmill",
        version=version("sidmill"),
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
        responses={"4XX": {"model": Failure}, "5XX": {"model": Failure}},
    )

    # Look-ups take microseconds, so they run on the event loop. Returning a response skips a second validation.
    @app.get("/items/{key:path}", response_model=OneItem)
    async def item(request: Request, key: str) -> JSONResponse:
        """An item's ID."""
        return JSONResponse(_finder(request).item(key))

    @app.get("/ids/{tokens}", response_model=Branch)
    async def items_under(
        request: Request,
        tokens: str,
        limit: Annotated[int, Query(ge=1, le=MAX_MATCHES)] = 20,
        offset: Annotated[int, Query(ge=0, lt=2**40)] = 0,
    ) -> JSONResponse:
        """The item with an ID, or the items under a prefix, written as `12,3` or as `<a_12><b_3>`."""
        return JSONResponse(_finder(request).under(tokens, limit, offset))

    @app.post("/encode", response_model=Encodings)
    def encode(request: Request, batch: Batch) -> JSONResponse:
        """The nearest codes of texts or vectors. Nothing is stored: `sidmill add` gives new items IDs of their own."""
        return JSONResponse(_finder(request).encode(batch.texts, batch.vectors, batch.prefixes))

    @app.post("/recommend", response_model=Recommendations)
    def recommend(request: Request, question: Question) -> JSONResponse:
        """The best items for each history, whose own keys come oldest first."""
        if not (recommender := _served(request).recommender):
            raise NotFound("This server has no recommender. Start it with --recommender MODEL.")
        from sidmill.commands.recommend import unknown_keys

        found = recommender.recommend(question.histories, question.k, question.exclude, question.among)
        unknown = unknown_keys(recommender, (key for history in question.histories for key in history))
        names = {"release": recommender.release, "recommender": recommender.name}
        return JSONResponse({**names, "recommendations": found, "unknown": len(unknown)})

    @app.get("/health", response_model=Health)
    async def health(request: Request) -> JSONResponse:
        """Which release and recommender are being served."""
        manifest, recommender = _finder(request).release.manifest, _served(request).recommender
        facts = {name: manifest[name] for name in ("items", "codebook_sizes", "dimensions")}
        return JSONResponse(
            {
                "release": manifest["name"],
                **facts,
                "recommender": recommender and recommender.name,
                "refused": follower.refused,
            }
        )

    for kind in (SidmillError, HTTPException, RequestValidationError, Exception):
        app.add_exception_handler(kind, _explain)
    return _guarded(app, follower, hosts)


def _served(request: Request) -> Served:
    return request.scope["sidmill"]


def _finder(request: Request) -> Finder:
    return _served(request).finder


async def _explain(request: Request, error: Exception) -> JSONResponse:
    finder = _finder(request)
    if isinstance(error, RequestValidationError):
        fault = error.errors()[0]
        advice = " Send JSON, with Content-Type: application/json." if isinstance(error.body, bytes) else ""
        return _failure(finder, 422, f"{'.'.join(map(str, fault['loc']))[:200]}: {fault['msg']}.{advice}")
    if isinstance(error, HTTPException):
        advice = ". /openapi.json lists the routes." if error.status_code in (404, 405) else ""
        return _failure(finder, error.status_code, f"{error.detail}{advice}", error.headers)
    if isinstance(error, SidmillError):
        status = 404 if isinstance(error, NotFound) else 422 if isinstance(error, InputError) else 503
        return _failure(finder, status, str(error))
    return _failure(finder, 500, "The server failed. Its log has the cause.")


def _failure(finder: Finder, status: int, message: str, headers: Any = None) -> JSONResponse:
    return JSONResponse({"release": finder.release.name, "error": printable(message)}, status, headers)


def _guarded(app: ASGIApp, follower: Follower, hosts: Collection[str] | None) -> ASGIApp:
    """`app`, with each request pinned to one release, that release named in the reply, and the limits held."""

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await app(scope, receive, send)
        served = scope["sidmill"] = follower.served
        finder = served.finder
        headers, answer = dict(scope["headers"]), app

        async def send_named(message: Message) -> None:
            if message["type"] == "http.response.start":
                named = [(b"sidmill-release", finder.release.name.encode()), (b"x-content-type-options", b"nosniff")]
                message["headers"] = [*message["headers"], *named]
            await send(message)

        host = headers.get(b"host", b"localhost").decode("latin-1").lower()
        if hosts is not None and host not in hosts and host.rpartition(":")[0] not in hosts:
            # A web page can point a name of its own at 127.0.0.1, and so read a server that answers to any name.
            answer = _failure(finder, 421, "This server is for its own machine. Ask for it as localhost.")
        elif int(headers.get(b"content-length", 0)) > MAX_BODY_BYTES:
            answer = _failure(finder, 413, TOO_LARGE)
        return await answer(scope, _limited(receive), send_named)

    return guarded


def _limited(receive: Receive) -> Callable[[], Awaitable[Message]]:
    """`receive`, for a body that does not declare its length."""
    size = 0

    async def limited() -> Message:
        nonlocal size
        message = await receive()
        if (size := size + len(message.get("body", b""))) > MAX_BODY_BYTES:
            raise HTTPException(413, TOO_LARGE)
        return message

    return limited
