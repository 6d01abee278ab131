"""From a release to a `transformers` model that recommends. docs/language-models.md describes each name."""

from sidmill.commands.export import export
from sidmill.lm.decoding import Decoder, IdMask
from sidmill.lm.embeddings import add_tokens

__all__ = ["Decoder", "IdMask", "add_tokens", "export"]
