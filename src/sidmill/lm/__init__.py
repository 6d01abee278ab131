"""From a release to a `transformers` model that recommends. docs/language-models.md describes each name.

Names load on first use, so that `sidmill.Trie`, which lives here, imports neither torch nor `transformers`.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sidmill.commands.export import export
    from sidmill.formats.titles import as_text
    from sidmill.lm.decoding import Decoder, IdMask
    from sidmill.lm.embeddings import add_tokens

_HOMES = {
    "Decoder": "lm.decoding",
    "IdMask": "lm.decoding",
    "add_tokens": "lm.embeddings",
    "as_text": "formats.titles",
    "export": "commands.export",
}

__all__ = ["Decoder", "IdMask", "add_tokens", "as_text", "export"]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"sidmill.{_HOMES[name]}"), name)
