"""The server's page: find an item, build a basket, and see what each slot recommends. It holds no item itself."""

import re
from collections.abc import Iterator, Mapping
from html import escape
from importlib.resources import files
from typing import Any

from sidmill.evaluate.report.document import document


def page(schema: Mapping[str, Any], needs_token: bool) -> str:
    """`schema` is the server's, in OpenAPI."""
    body = files(__package__).joinpath("page.html").read_text("utf-8")
    body = body.format(routes="".join(_routes(schema)), unless_guarded="" if needs_token else "hidden")
    return document(__package__, "sidmill", body, "page.css", ["page.js"], connect="'self'")


def _routes(schema: Mapping[str, Any]) -> Iterator[str]:
    for path, methods in schema["paths"].items():
        for method, route in methods.items():
            body = route.get("requestBody", {}).get("content", {}).get("application/json", {}).get("schema", {})
            fields = schema["components"]["schemas"][body["$ref"].rpartition("/")[2]]["properties"] if body else ()
            takes = [*fields, *(each["name"] for each in route.get("parameters", ()) if each["in"] == "query")]
            text = route["description"] + (f" Takes {', '.join(f'`{name}`' for name in takes)}." if takes else "")
            text = re.sub("`(.*?)`", r"<code>\1</code>", escape(text))
            yield f"<dt><code>{method.upper()} {path}</code></dt><dd>{text}</dd>"
