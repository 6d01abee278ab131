"""The routes. A request is answered from start to end by the release that was current when it arrived."""

import re
from collections.abc import Collection
from functools import partial
from html import escape
from importlib.metadata import version
from itertools import islice
from typing import Annotated, Any, Self

from fastapi import FastAPI, Query, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, JSONResponse, PlainTextResponse, Response
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import BaseModel, ConfigDict, Field, model_validator
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from sidmill.commands.lookup import Finder, NotFound
from sidmill.errors import InputError, SidmillError
from sidmill.release.release import tokenizer_of
from sidmill.serving.following import Follower, Served
from sidmill.serving.middleware import MAX_BATCH, Metrics, Middleware, failure

MAX_MATCHES = 1000
MAX_HISTORIES = 1000
QUICK_WORK = 2**22  # multiplications, about a millisecond's: less is not worth handing to a thread

Vector = Annotated[list[float], Field(fail_fast=True)]
Keys = Annotated[list[str | int], Field(fail_fast=True)]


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


class Question(Body):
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


def create_app(follower: Follower, hosts: Collection[str] | None = None, token: str | None = None) -> ASGIApp:
    """With `hosts`, a request that names any other host is refused. With `token`, so is one that lacks it."""
    metrics = Metrics(follower)
    # FastAPI's documentation pages load their scripts from a CDN, so there is a plain page in their place.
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
    async def encode(request: Request, batch: Batch) -> JSONResponse:
        """The nearest codes of texts or vectors. Nothing is stored: `sidmill add` gives new items IDs of their own."""
        finder = _finder(request)
        answer = partial(finder.encode, batch.texts, batch.vectors, batch.prefixes)
        quick = batch.vectors and len(batch.vectors) * tokenizer_of(finder.release).work <= QUICK_WORK
        return JSONResponse(answer() if quick else await run_in_threadpool(answer))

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

    @app.get("/metrics", response_class=PlainTextResponse)
    async def counters() -> Response:
        """Requests, their times and what is being served, for Prometheus."""
        return Response(metrics.text(), media_type=CONTENT_TYPE_LATEST)

    @app.get("/", include_in_schema=False)
    async def index(request: Request) -> HTMLResponse:
        return HTMLResponse(
            _page(app.openapi(), _served(request)), headers={"content-security-policy": "default-src 'none'"}
        )

    for kind in (SidmillError, HTTPException, RequestValidationError, Exception):
        app.add_exception_handler(kind, _explain)
    return Middleware(app, metrics, hosts, token)


def _page(schema: dict[str, Any], served: Served) -> str:
    entries = []
    for path, methods in schema["paths"].items():
        for method, route in methods.items():
            body = route.get("requestBody", {}).get("content", {}).get("application/json", {}).get("schema", {})
            fields = schema["components"]["schemas"][body["$ref"].rpartition("/")[2]]["properties"] if body else ()
            takes = [*fields, *(each["name"] for each in route.get("parameters", ()) if each["in"] == "query")]
            text = route["description"] + (f" Takes {', '.join(f'`{name}`' for name in takes)}." if takes else "")
            text = re.sub("`(.*?)`", r"<code>\1</code>", escape(text))
            entries.append(f"<dt><b><code>{method.upper()} {path}</code></b></dt><dd><p>{text}</p></dd>")
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        f"<title>sidmill</title><main><h1>sidmill</h1><p>Serving {served.name}, with {len(served.finder.release):,} "
        f'items. <a href="openapi.json">The schema</a> has every field.</p><dl>{"".join(entries)}</dl></main></html>'
    )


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
