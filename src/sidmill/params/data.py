"""The `data:` and `encoder:` sections of the params."""

import os
from datetime import date
from typing import Annotated, Any, Literal

from pydantic import Field, SerializerFunctionWrapHandler, field_validator, model_serializer

from sidmill.addresses import redacted
from sidmill.params.section import Encoding, Section

DEMO = "demo"

DecimalMark = Literal["point", "comma"]


class SourceParams(Section):
    """One of the things known of an item. A bare number is its weight."""

    weight: float = Field(default=1, gt=0, le=1e6)  # its share of the variance is in proportion to this
    kind: Literal["text", "vector", "image", "number", "category"] | None = None  # None is told from the values
    decimal_mark: DecimalMark | None = None  # of numbers; None is the previous release's, or is told from the values


class DataParams(Section):
    """Where the catalog and its interactions are. A column left unnamed is found by its usual names."""

    path: str | None = None  # None is the demo catalog
    interactions: str | None = None  # a file, or "demo" for the demo catalog's ratings
    queries: str | None = None  # a file of search queries and the items that answer them
    related: str | None = None  # a file of pairs of items
    as_of: date | None = None  # the last day, in UTC, of interactions and of films in the demo catalog
    filter: str | None = Field(default=None, max_length=1_000_000)  # a SQL condition on either input's rows
    columns: tuple[str, ...] | None = Field(default=None, min_length=1)  # in order, for a catalog with no header
    interaction_columns: tuple[str, ...] | None = Field(default=None, min_length=1)
    separator: str | None = Field(default=None, min_length=1, pattern=r'^[^"\r\n]+$')
    key_column: str | None = None
    first_key: int | None = Field(default=None, ge=0, lt=2**62)  # the key of a bare matrix's first row; None is 0
    text_columns: tuple[str, ...] | None = Field(default=None, min_length=1)
    vector_column: str | None = None
    sources: dict[str, SourceParams] | None = Field(default=None, min_length=1)  # by column; "text" is the text columns
    image_roots: tuple[str, ...] = ()  # folders and addresses that image cells may name, besides the catalog's folder
    user_column: str | None = None
    item_column: str | None = None
    history_column: str | None = None  # the items that came before the row's own
    order_column: str | None = None
    time_column: str | None = None
    time_format: str | None = None  # strftime codes, such as "%d/%m/%Y"
    weight_column: str | None = None  # numbers, or the event types of `event_weights`
    event_weights: dict[str, Annotated[float, Field(ge=0, le=1e12)]] | None = None
    repeated_keys: Literal["refuse", "first", "last"] = "refuse"  # for rows of one key that differ
    exact_keys: bool = False  # take keys as typed, also those that look respelt
    incomplete_rows: Literal["refuse", "skip"] = "refuse"  # for rows with no key, user, item, time or weight
    encoding: Encoding = "utf-8"

    @model_serializer(mode="wrap")
    def _without_absent_files(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Manifests and shards are told apart by hashes of these params, which an unused file must not change."""
        return {name: value for name, value in dump(self).items() if value or name not in ("queries", "related")}

    @field_validator("text_columns", "columns", "interaction_columns", "image_roots", mode="before")
    @classmethod
    def _one_name_is_a_list(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @field_validator("queries", "related", mode="before")
    @classmethod
    def _path_as_text(cls, value: Any) -> Any:
        if not isinstance(value, str | os.PathLike | None):
            raise ValueError("give the path of a file.")
        return os.fspath(value) if value else None

    @field_validator("image_roots")
    @classmethod
    def _roots_are_places(cls, roots: tuple[str, ...]) -> tuple[str, ...]:
        for root in roots:
            if not root.strip() or redacted(root) != root:
                raise ValueError(f'"{redacted(root)}" is not a folder, nor an address with no password or signature.')
        return roots

    @field_validator("sources", mode="before")
    @classmethod
    def _weights_alone(cls, value: Any) -> Any:
        if isinstance(value, str | list | tuple):
            value = dict.fromkeys(map(str, [value] if isinstance(value, str) else value), 1)
        if not isinstance(value, dict):
            return value
        return {name: {"weight": each} if isinstance(each, int | float | str) else each for name, each in value.items()}

    @field_validator("separator", mode="before")
    @classmethod
    def _as_typed(cls, value: Any) -> Any:
        return {"tab": "\t", "\\t": "\t", "space": " "}.get(value, value) if isinstance(value, str) else value


class EncoderParams(Section):
    """The sentence-transformers model that turns text into vectors, and the model that does so for images."""

    name: str = Field(default="sentence-transformers/all-MiniLM-L6-v2", min_length=1)  # on the hub, or a folder
    revision: str | None = None
    max_tokens: int = Field(default=128, ge=4)
    precision: Literal["auto", "float32"] = "auto"  # auto is bfloat16 where the hardware is fast at it
    static: bool = False  # sum a vector for each token, distilled from the model: far faster, and blind to word order
    prompt: str | None = None  # put before each text, such as E5's "passage: "; None is the model's document prompt
    query_prompt: str | None = None  # put before a search query; None is the model's, or the one that pairs with prompt
    image_name: str = Field(default="facebook/dinov2-small", min_length=1)
    image_revision: str | None = None
