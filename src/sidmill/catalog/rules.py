"""The rules by which a catalog is read and embedded.

A release and its descendants keep the rules that it was made by. Under others its items would look edited, and their
vectors would change. So a change to how a catalog is read or embedded is a new field here, and a new version.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from sidmill.errors import InputError


@dataclass(frozen=True)
class Rules:
    version: int  # a manifest's `input_version`

    # Reading
    unknown_columns: frozenset[str] = frozenset()  # usual names that are not sought
    number_formats: bool = True  # a workbook's 7, shown as 007, is 007
    inner_keys: bool = True  # keys are sought beside a matrix, and inside the records of {name: record}
    printed_lists: bool = True  # text such as ['Drama', 'War'] is read as a list
    numbers_as_text: bool = False  # a usual text column is used even if it holds only numbers
    cut_tags: bool = True  # an HTML tag that is cut off before its > is removed too
    complete_keys: bool = True  # a usual key column with gaps gives way to one that has none

    # Embedding
    as_documents: bool = True  # as a model's `encode_document` does, and not as its `encode` does
    truncate: bool = True  # to the model's `truncate_dim`
    cast: bool = False  # bfloat16 by a cast of the loaded model, which rounds its buffers too

    def cache_key(self, prompt: str | None) -> list[Any]:
        """Their part of the name of an embedding cache. The first caches were named by neither rules nor prompt."""
        return [] if self == FIRST and prompt is None else [min(self.version, 2), prompt]  # 3 embeds as 2


CURRENT = Rules(3)
SECOND = replace(CURRENT, version=2, cut_tags=False, complete_keys=False)
FIRST = replace(
    SECOND,
    version=1,
    unknown_columns=frozenset(
        {"urlhandle", "appname", "prodname", "caption", "detaildesc", "bodyhtml", "vendor", "type"}
    ),
    number_formats=False,
    inner_keys=False,
    printed_lists=False,
    numbers_as_text=True,
    as_documents=False,
    truncate=False,
    cast=True,
)
BY_VERSION = {rules.version: rules for rules in (FIRST, SECOND, CURRENT)}


def stored_rules(manifest: Mapping[str, Any]) -> Rules:
    """Those that a release or a model was made by."""
    if (version := manifest["input_version"]) not in BY_VERSION:
        raise InputError(f"The release has input_version {version}, which this sidmill does not know. Upgrade sidmill.")
    return BY_VERSION[version]
