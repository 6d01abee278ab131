"""The `data:` and `encoder:` sections of the params."""

from datetime import date
from typing import Any, Literal

from pydantic import Field, field_validator

from sidmill.params.section import Encoding, Section

DEMO = "demo"


class DataParams(Section):
    """Where the catalog and its interactions are. A column left unnamed is found by its usual names."""

    path: str | None = None  # None is the demo catalog
    interactions: str | None = None  # a file, or "demo" for the demo catalog's ratings
    as_of: date | None = None  # the last day, in UTC, of interactions and of films in the demo catalog
    key_column: str | None = None
    text_columns: tuple[str, ...] | None = Field(default=None, min_length=1)
    vector_column: str | None = None
    user_column: str | None = None
    item_column: str | None = None
    time_column: str | None = None
    time_format: str | None = None  # strftime codes, such as "%d/%m/%Y"
    encoding: Encoding = "utf-8"

    @field_validator("text_columns", mode="before")
    @classmethod
    def _one_name_is_a_list(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value


class EncoderParams(Section):
    """The sentence-transformers model that turns text into vectors."""

    name: str = Field(default="sentence-transformers/all-MiniLM-L6-v2", min_length=1)  # on the hub, or a folder
    revision: str | None = None
    max_tokens: int = Field(default=128, ge=4)
    precision: Literal["auto", "float32"] = "auto"  # auto is bfloat16 where the hardware is fast at it
