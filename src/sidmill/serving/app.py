"""The routes. A request is answered from start to end by the release that was current when it arrived."""

import threading
from collections.abc import Callable, Collection
from functools import cache, partial
from itertools import islice
from typing import Annotated, Any, Literal, Self

from fastapi import FastAPI, Query, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, JSONResponse, PlainTextResponse, Response
from fastapi.routing import APIRoute
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import BaseModel, ConfigDict, Field, model_validator
from pydantic_core import from_json
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from sidmill.commands.lookup import Finder, NotFound
from sidmill.errors import InputError, SidmillError
from sidmill.serving.following import Follower, Served
from sidmill.serving.logs import note_lists
from sidmill.serving.metrics import Metrics
from sidmill.serving.middleware import MAX_BATCH, Middleware, failure
from sidmill.serving.page import page
from sidmill.version import __version__

MAX_MATCHES = 1000
MAX_HISTORIES = 1000
MAX_DETAILS = 20_000
QUICK_WORK = 2**22  # multiplications, about a millisecond's: less is not worth handing to a thread

Vector = Annotated[list[float], Field(fail_fast=True)]
Keys = Annotated[list[str | int], Field(fail_fast=True)]
History = Annotated[list[str | int | dict[str, Any]], Field(fail_fast=True)]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _few_keys(cls, given: Any) -> Any:
        """Each unknown key costs an error of its own."""
        return dict(islice(given.items(), 20)) if isinstance(given, dict) else given


class Batch(Body):
    """Either texts or vectors, and each one's values in any prefix columns."""

    texts: Annotated[list[str], Field(min_length=1, max_length=MAX_BATCH, fail_fast=True)] | None = None
    vectors: Annotated[list[Vector], Field(min_length=1, max_length=MAX_BATCH, fail_fast=True)] | None = None
    prefixes: Annotated[list[list[str]], Field(max_length=MAX_BATCH, fail_fast=True)] | None = None

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if (self.texts is None) == (self.vectors is None):
            raise ValueError('give either "texts" or "vectors"')
        return self


class Filters(Body):
    among: Keys | None = Field(default=None, description="The only keys that may be given.")
    where: dict[str, Any] | None = Field(
        default=None, description='For columns of the catalog: a value, a list of values, or {"min": 1, "max": 9}.'
    )


class Search(Filters):
    text: str = Field(description="Words, or a key. No character has a special meaning.")
    limit: int = Field(default=20, ge=1, le=MAX_MATCHES)
    exclude: Keys | None = Field(default=None, description="Keys that may not be given.")


class Question(Filters):
    histories: Annotated[list[History], Field(min_length=1, max_length=MAX_HISTORIES, fail_fast=True)] = Field(
        description='Each is a list of keys, or of events: {"key", "time", "type", "order"} with at least a key.'
    )
    k: int = Field(default=10, ge=1, le=MAX_MATCHES)
    slot: Literal["next", "new", "again", "basket", "similar"] = "next"
    exclude: Keys | Annotated[list[Keys], Field(fail_fast=True)] | None = Field(
        default=None, description="Keys that no history may be given, or a list of them for each history."
    )
    filter_seen: bool | None = Field(default=None, description="Whether to leave out a history's own items.")
    per_prefix: int | Annotated[list[int], Field(fail_fast=True)] | None = Field(
        default=None, description="The most items that may share their first code, or such a cap for each level."
    )
    new_items: int = Field(default=0, description="Places to keep for items with no interactions.")
    details: bool = Field(default=False, description="Whether to add each item's score, title and reason.")

    @model_validator(mode="after")
    def _few_details(self) -> Self:
        if self.details and self.k * len(self.histories) > MAX_DETAILS:
            raise ValueError(f"with details, ask for at most {MAX_DETAILS:,} items in all")
        return self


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


class Match(Item):
    similarity: float | None = Field(description="Of its vector to the text's. Null in a search by keywords alone.")


class Matches(Reply):
    matches: list[Match]


class Encoding(Codes):
    key: str | None = Field(description="The item that has these codes as its ID, if one does.")


class Encodings(Reply):
    results: list[Encoding]


class Detail(BaseModel):
    key: str
    score: float
    title: str | None
    reason: str = Field(examples=["goes with Camp stove"])
    because: str | None = Field(description="The key of the history's item that the reason names.")


class Recommendations(Reply):
    recommender: str = Field(description="The name of the recommender that answered.")
    recommendations: list[list[str]] = Field(description="The keys for each history, best first.")
    unknown: int = Field(description="How many different keys of the histories the release lacks.")
    fallbacks: int = Field(description="How many histories got the most popular items, as they have no known key.")
    short: int = Field(description="How many lists have fewer than k items, as no more qualify.")
    details: list[list[Detail]] | None = None


class _QuickRequest(Request):
    async def json(self) -> Any:
        try:
            return from_json(await self.body())  # seven times as fast on vectors
        except ValueError:
            return await super().json()  # which also reads UTF-16 or a byte order mark, and words a fault for FastAPI


class _QuickRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Any]:
        handle = super().get_route_handler()

        async def quickly(request: Request) -> Response:
            return await handle(_QuickRequest(request.scope, request.receive))

        return quickly


def create_app(
    follower: Follower,
    hosts: Collection[str] | None = None,
    token: str | None = None,
    stopping: threading.Event | None = None,
) -> ASGIApp:
    """With `hosts`, a request that names any other host is refused. With `token`, so is one that lacks it."""
    metrics = Metrics(follower)
    # FastAPI's documentation pages load their scripts from a CDN, so the page at / lists the routes in their place.
    app = FastAPI(
        title="sidmill",
        version=__version__,
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
        responses={"4XX": {"model": Failure}, "5XX": {"model": Failure}},
    )
    app.router.route_class = _QuickRoute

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

    @app.post("/search", response_model=Matches)
    def search(request: Request, asked: Search) -> JSONResponse:
        """The items that best answer a text, by its keywords and its meaning."""
        return JSONResponse(_finder(request).search(asked.text, asked.limit, asked.exclude, asked.among, asked.where))

    @app.post("/encode", response_model=Encodings)
    async def encode(request: Request, batch: Batch) -> JSONResponse:
        """The nearest codes of texts or vectors. Nothing is stored: `sidmill add` gives new items IDs of their own."""
        finder = _finder(request)
        answer = partial(finder.encode, batch.texts, batch.vectors, batch.prefixes)
        quick = batch.vectors and len(batch.vectors) * finder.release.tokenizer.work <= QUICK_WORK
        return JSONResponse(answer() if quick else await run_in_threadpool(answer))

    @app.post("/recommend", response_model=Recommendations)
    def recommend(request: Request, question: Question) -> JSONResponse:
        """The best items in a slot for each history, whose own keys or events come oldest first."""
        if not (recommender := _served(request).recommender):
            raise NotFound("This server has no recommender. Start it with --recommender MODEL.")
        from sidmill.commands.recommend import answer
        from sidmill.recommender.slots import Slot

        slot = Slot.parse(question.slot, question.k, question.filter_seen, question.per_prefix, question.new_items)
        filters = question.exclude, question.among, question.where
        found = answer(recommender, question.histories, slot, *filters, question.details)
        unknown, short = len(found.unknown), sum(len(each) < slot.k for each in found.keys)
        reply: dict[str, Any] = {"release": recommender.release, "recommender": recommender.name}
        reply |= {"recommendations": found.keys, "unknown": unknown, "fallbacks": found.fallbacks, "short": short}
        if found.details:
            reply["details"] = [[each._asdict() for each in one_list] for one_list in found.details]
        metrics.count(
            slot.name,
            history_keys=found.known + unknown,
            unknown_keys=unknown,
            lists=len(found.keys),
            fallback_lists=found.fallbacks,
            short_lists=short,
        )
        note_lists(request.scope["request_id"], reply, slot.name)
        return JSONResponse(reply)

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

    @app.get("/ready", response_model=Reply)
    async def ready(request: Request) -> JSONResponse:
        """Whether to send it requests. It says no from the moment that it is told to stop."""
        if stopping and stopping.is_set():
            raise HTTPException(503, "The server is stopping.")
        return JSONResponse({"release": _finder(request).release.name})

    @app.get("/metrics", response_class=PlainTextResponse)
    async def counters() -> Response:
        """Requests, their times and what is being served, for Prometheus."""
        return Response(metrics.text(), media_type=CONTENT_TYPE_LATEST)

    html = cache(lambda: page(app.openapi(), needs_token=bool(token)))

    @app.get("/", include_in_schema=False)
    async def index() -> HTMLResponse:
        return HTMLResponse(html(), headers={"content-security-policy": "frame-ancestors 'none'"})

    for kind in (SidmillError, HTTPException, RequestValidationError, Exception):
        app.add_exception_handler(kind, _explain)
    return Middleware(app, metrics, hosts, token)


def _served(request: Request) -> Served:
    return request.scope["sidmill"]


def _finder(request: Request) -> Finder:
    return _served(request).finder


async def _explain(request: Request, error: Exception) -> JSONResponse:
    served = _served(request)
    if isinstance(error, RequestValidationError):
        fault = error.errors()[0]
        advice = " Send JSON, with Content-Type: application/json." if isinstance(error.body, bytes) else ""
        return failure(served, 422, f"{'.'.join(map(str, fault['loc']))[:200]}: {fault['msg']}.{advice}")
    if isinstance(error, HTTPException):
        advice = ". The page at / and /openapi.json list the routes." if error.status_code in (404, 405) else ""
        return failure(served, error.status_code, f"{error.detail}{advice}", error.headers)
    if isinstance(error, SidmillError):
        status = 404 if isinstance(error, NotFound) else 422 if isinstance(error, InputError) else 503
        return failure(served, status, str(error))
    return failure(served, 500, "The server failed. Its log has the cause.")
