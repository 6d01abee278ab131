"""JSON, JSON Lines and lines of Python dicts as rows of text.

The standard library parses them, because Polars wants one type in each field and real exports mix them.
"""

import ast
import json
import re
import warnings
from collections.abc import Collection, Iterable, Iterator
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

import polars as pl

from sidmill.errors import InputError, quoted
from sidmill.tables import limits
from sidmill.tables.files import Address, read_text, suffix
from sidmill.tables.names import plain
from sidmill.tables.nested import INSIDE, is_sought
from sidmill.tables.table import LINE, Layout, Table, place

ENTRY_KEY = "(entry key)"  # the column for the keys of {key: record} and {key: list}
ENTRY_LIST = "(entry list)"
NUMBER = re.compile(r"-?\d+(\.\d+)?([eE][-+]?\d+)?")


class _Pairs(list[tuple[str, Any]]):
    """A JSON object with its repeated keys kept, which a dict would drop."""


# Numbers stay as typed: 1.10 and a 30-digit key survive. Python writes a missing value as NaN.
_decode = json.JSONDecoder(object_pairs_hook=_Pairs, parse_int=str, parse_float=str, parse_constant=float).decode


def read_json(file: Path, path: Address, layout: Layout) -> Table:
    frame = read_text(file, layout.encoding, lambda text: _parse(text, path, layout), path)
    return Table.from_lines(frame, path, number_cells=True)


def _parse(text: TextIO, path: Address, layout: Layout) -> pl.DataFrame:
    """A record a line, an array of records, `{key: record}`, `{key: list}`, or the values of each column."""

    def from_records(records: Iterable[tuple[int, Any]]) -> pl.DataFrame:
        return _from_records(_unrolled(records, layout.nested) if layout.nested else records, path)

    def from_array(records: Iterable[Any]) -> pl.DataFrame:
        return from_records((-number, record) for number, record in enumerate(records, 1))

    names = layout.names
    lines = ((number, line) for number, line in enumerate(text, 1) if line.strip())
    head = list(islice(lines, 2))
    if not head:
        raise InputError(f"{path}: the file is empty.")
    if re.match(r"\s*\{u?'", head[0][1]):  # as Amazon's 2014 files and Steam's were printed
        with warnings.catch_warnings(action="ignore"):  # of escapes such as \/
            return from_records((number, _literal(line, path, number)) for number, line in chain(head, lines))
    by_line = suffix(path) != ".json" and head[0][1].strip()[0] != "["
    if (by_line or len(head) == 2) and re.fullmatch(r"\s*\{.*\}\s*", head[0][1]):
        return from_records((number, _json(line, path, number)) for number, line in chain(head, lines))
    text.seek(0)
    document = _json(text.read(), path, 1)
    if not isinstance(document, list):
        raise InputError(f"{path}: the JSON must be an array or an object of records, not a single value.")
    if not isinstance(document, _Pairs):
        return from_array(document)
    arrays = [value for _, value in document if type(value) is list]
    if len(arrays) == 1 and arrays[0] and isinstance(arrays[0][0], _Pairs):  # {"count": 2, "items": [{...}, {...}]}
        return from_array(arrays[0])
    fields = [name for name, _ in document]
    by_column = len(fields) <= limits.MAX_COLUMNS and sum(plain(name) in names for name in fields) > 1
    if by_column and all(isinstance(value, _Pairs) for _, value in document):  # as pandas saves: {column: {row: value}}
        rows = [[row for row, _ in column] for _, column in document]
        if all(each == rows[0] for each in rows) and not any(plain(row) in names for row in rows[0][:100]):
            arrays = [[value for _, value in column] for _, column in document]
    if not arrays or len(arrays) < len(document):
        return from_records(_keyed(document, path))
    if by_column and len(set(map(len, arrays))) == 1:
        return from_array(_Pairs(zip(fields, row, strict=True)) for row in zip(*arrays, strict=True))
    return _from_lists(document, path)


def _literal(text: str, path: Address, line: int) -> Any:
    """A Python literal as JSON would give it. Nothing in it is run."""

    def value(node: Any) -> Any:
        if isinstance(node, ast.Dict):
            return _Pairs((str(value(key)), value(inner)) for key, inner in zip(node.keys, node.values, strict=True))
        if isinstance(node, ast.List | ast.Tuple):
            return [value(inner) for inner in node.elts]
        if isinstance(node, ast.Name) and node.id == "nan":
            return None
        found = node.value if isinstance(node, ast.Constant) else ast.literal_eval(node)
        if type(found) is str and not found.isascii():  # Python 2 prints an emoji as two halves
            return found.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        return None if found is None else str(found)

    try:
        return value(ast.parse(text.strip(), mode="eval").body)
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        raise InputError(f"{path}, line {line}: not a Python dict of plain values, as the first line is.") from None


def _unrolled(records: Iterable[tuple[int, Any]], names: Collection[str]) -> Iterator[tuple[int, Any]]:
    """A record for each inner one with a field of `names`, with the columns that `nested.unnested` takes."""
    sought = lru_cache(4096)(lambda parent, field: is_sought(parent, field, names))

    def inner(value: Any) -> list[_Pairs]:
        return [value] if type(value) is _Pairs else [each for each in value if type(each) is _Pairs]

    def holds(name: str, value: Any) -> bool:
        return isinstance(value, list) and any(
            sought(name, field) or holds(field, deeper) for record in inner(value) for field, deeper in record
        )

    def rows(record: _Pairs, start: str, parent: str) -> list[list[tuple[str, Any]]]:
        found = any(sought(parent, name) and not isinstance(value, list) for name, value in record)
        own, below = [], []
        for name, value in record:
            if not found and holds(name, value):
                below += [row for each in inner(value) for row in rows(each, start + name + INSIDE, name)]
            elif type(value) is _Pairs and (start or not found) and not (value and value[0][0].startswith("$")):
                own += [(f"{start}{name}.{field}", deeper) for field, deeper in value]
            else:
                own.append((start + name, value))
        return [own + row for row in below] or [own]

    for number, record in records:
        if type(record) is _Pairs and any(isinstance(value, list) for _, value in record):
            yield from ((number, _Pairs(row)) for row in rows(record, "", ""))
        else:
            yield number, record


def _json(text: str, path: Address, line: int) -> Any:
    try:
        return _decode(text.rstrip())
    except json.JSONDecodeError as error:
        place = f"line {line + error.lineno - 1}, column {error.colno}"
        raise InputError(f"{path}, {place}: not valid JSON ({error.msg.removesuffix(' at')}).") from None
    except RecursionError:
        raise InputError(f"{path}, line {line}: the JSON is nested too deeply.") from None


def _keyed(document: _Pairs, path: Address) -> Iterator[tuple[int, Any]]:
    for number, (key, record) in enumerate(document, 1):
        if not isinstance(record, _Pairs):
            raise InputError(f'{path}, entry {number}: {quoted(key)} must hold a record such as {{"title": "..."}}.')
        yield -number, _Pairs([(ENTRY_KEY, key), *record])


def _from_lists(document: _Pairs, path: Address) -> pl.DataFrame:
    """Each user's history, or each item's vector."""
    entries: dict[str, int] = {}
    for number, (key, values) in enumerate(document, 1):
        if entries.setdefault(key, number) != number:
            raise InputError(f"{path}, entry {number}: {quoted(key)} also appears on entry {entries[key]}.")
        if not all(type(value) is str for value in values):
            raise InputError(f"{path}, entry {number}: {quoted(key)} must hold a list of item keys or of numbers.")
    return pl.DataFrame(
        [list(entries), [values for _, values in document], [-number for number in entries.values()]],
        schema={ENTRY_KEY: pl.String, ENTRY_LIST: pl.List(pl.String), LINE: pl.Int64},
        orient="col",
    )


def _from_records(records: Iterable[tuple[int, Any]], path: Address) -> pl.DataFrame:
    chunks, fields = [], set()
    records = iter(records)
    while batch := list(islice(records, 2_000)):
        columns: dict[str, list[str | None]] = {}
        for row, (number, record) in enumerate(batch):
            if not isinstance(record, _Pairs):
                raise InputError(f'{path}, {place(number)}: not a record such as {{"id": "...", "title": "..."}}.')
            for name, value in record:
                if name not in columns:
                    fields.add(name)
                    limits.check_count(path, len(fields), limits.MAX_COLUMNS, "fields")
                    columns[name] = [None] * len(batch)
                if columns[name][row] is not None:
                    raise InputError(f"{path}, {place(number)}: field {quoted(name)} appears twice.")
                columns[name][row] = value if type(value) is str else None if type(value) is float else _flat(value)
        try:
            frame = pl.DataFrame(columns, schema=dict.fromkeys(columns, pl.String))
        except (UnicodeEncodeError, TypeError):
            raise InputError(
                f"{path}, {place(batch[0][0])} or soon after: text holds half of a \\u surrogate pair."
            ) from None
        chunks.append(pl.DataFrame([*frame, pl.Series(LINE, [number for number, _ in batch])]))
    return pl.concat(chunks, how="diagonal") if chunks else pl.DataFrame(schema={LINE: pl.Int64})


def _flat(value: Any) -> str:
    """A list or object as the text of its values. What would make it pass for a shorter or denser vector is kept."""
    if _is_numbers(value):
        return ", ".join("null" if number is None else str(number) for number in value)
    if isinstance(value, _Pairs) and sum(_is_numbers(inner) for _, inner in value) > 1:  # indices and values
        return ", ".join(f"{name}: [{_flat(inner)}]" for name, inner in value)
    parts, pending = [], [value]
    while pending:
        value = pending.pop()
        if isinstance(value, list):
            pending += [inner for _, inner in value[::-1]] if isinstance(value, _Pairs) else value[::-1]
        elif value not in (None, ""):
            parts.append(str(value))
    return ", ".join(parts)


def _is_numbers(value: Any) -> bool:
    """Whether it is a flat list that starts with numbers, perhaps after nulls."""
    if type(value) is not list:
        return False
    start = list(islice((each for each in value if each is not None), 3))
    numbers = bool(start) and all(type(each) is str and NUMBER.fullmatch(each) for each in start)
    return numbers and "" not in value and set(map(type, value)) <= {str, float, type(None)}
