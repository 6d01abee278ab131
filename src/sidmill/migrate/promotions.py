"""Projects whose champions were promoted before there was a history of promotions."""

from collections.abc import Collection, Mapping
from typing import Any

from sidmill.storage import fingerprint


def served(champion: Mapping[str, Any], history: Collection[str], kept: Collection[str]) -> Collection[str]:
    """The releases that may have been in use. A manifest of format 1 may be older than the history, so then all are."""
    return kept if champion["format_version"] == 1 else history


def promotion_id(tag: str | None, release: str) -> str:
    """A champion in MLflow that has no `tag` begins a history."""
    return tag or fingerprint([None, release])
