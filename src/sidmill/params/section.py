"""The base of every params section, and the one place where a wrong param becomes a message."""

import difflib
from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationError, model_validator

from sidmill.errors import InputError


def _known_encoding(name: str) -> str:
    try:
        "a".encode(name)
    except LookupError:
        raise ValueError(f'"{name}" is not a text encoding. Try utf-8, cp1252 or utf-16.') from None
    return name


Encoding = Annotated[str, AfterValidator(_known_encoding)]


class Section(BaseModel):
    """Frozen params in which an unknown key is an error that suggests the near one."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, values: Any) -> Any:
        if values is None:  # a YAML heading with nothing under it
            return {}
        if isinstance(values, Mapping):
            for key in values:
                if key not in cls.model_fields:
                    raise ValueError(f'unknown key "{key}". {cls._suggestion(str(key))}')
        return values

    @classmethod
    def _suggestion(cls, key: str) -> str:
        names = {name: name for name in cls.model_fields}
        for name, field in cls.model_fields.items():
            for inner in getattr(field.annotation, "model_fields", ()):
                names.setdefault(inner, f"{name}.{inner}")
        if near := difflib.get_close_matches(key.lower(), names, n=1):
            return f'Did you mean "{names[near[0]]}"?'
        return f"The keys here are {', '.join(cls.model_fields)}."

    @classmethod
    def parse(cls, values: Mapping[str, Any], source: str = "params") -> Self:
        """Validate `values`, or raise an `InputError` that names `source` and the first key at fault."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            fault = error.errors()[0]
            where = ", ".join(filter(None, [source, ".".join(map(str, fault["loc"]))]))
            if fault["type"] == "value_error":
                raise InputError(f"{where}: {fault['ctx']['error']}") from None
            wanted = "Write a date as 2016-12-31" if fault["type"].startswith("date_") else fault["msg"]
            raise InputError(f"{where}: {wanted}, not {fault['input']!r}.") from None
