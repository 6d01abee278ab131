"""The parts that the reports are made of. `note` and `text` escape what they are given, and the others take markup."""

from collections.abc import Iterable, Sequence
from html import escape


def note(words: str) -> str:
    return f"<p>{escape(words)}</p>"


def text(words: str | None) -> str:
    return f'<span dir="auto">{escape(words)}</span>' if words else ""


def section(title: str, body: str) -> str:
    """Nothing, if it has no `body`."""
    return f"<section><h2>{title}</h2>{body}</section>\n" if body else ""


def grid(parts: Iterable[str]) -> str:
    return f'<div class="grid">{"".join(parts)}</div>'


def table(name: str, heads: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """A column with nothing in it is left out."""
    columns = [n for n in range(len(heads)) if any(row[n] for row in rows)]
    head = "".join(f"<th>{heads[n]}</th>" for n in columns)
    body = "".join(
        "<tr>" + "".join(f'<td data-head="{heads[n]}">{row[n]}</td>' for n in columns) + "</tr>" for row in rows
    )
    return f'<table id="{name}"><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>'
