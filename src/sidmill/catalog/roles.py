"""Which of a catalog's columns hold its keys, text and vectors. What the params name wins over what is found.

What a release was read by wins over it too, so that the rows of one file cannot change how an item is read.
"""

import logging
from collections.abc import Mapping, Sequence

import polars as pl

from sidmill.catalog import columns, totals
from sidmill.catalog.rules import CURRENT, Rules
from sidmill.catalog.sources import TEXT
from sidmill.errors import InputError, listed, quoted
from sidmill.params.data import DataParams
from sidmill.tables import matrices, text, vectors
from sidmill.tables.names import like_ids, plain
from sidmill.tables.records import ENTRY_KEY, ENTRY_LIST
from sidmill.tables.table import INDEX, Table, is_empty

log = logging.getLogger("sidmill")

WORDS = r"\p{L}{2}|\p{Han}"

Columns = Mapping[str, Sequence[str]]  # by role: "key", "text" and "vector"


def named(params: DataParams) -> list[str]:
    return [*filter(None, [params.key_column, params.vector_column, *(params.text_columns or ())])]


def _still_there(names: Sequence[str], before: Sequence[str]) -> list[str]:
    """Those of the columns `before` that are among `names`, as they are spelt now."""
    spelt = {plain(name): name for name in reversed(names)} | {name: name for name in names}
    return [found for name in before if (found := spelt.get(name) or spelt.get(plain(name)))]


def has_content(table: Table, params: DataParams, before: Columns) -> bool:
    """Whether the params, a release or the usual names point to a column of text or of vectors."""
    if (
        params.text_columns
        or params.vector_column
        or params.sources
        or _still_there(table.columns, before.get("vector", ()))
    ):
        return True
    vector = columns.usual(table.columns, columns.VECTOR, "data.vector_column", table.path)
    return bool(vector or _text_columns(table, table.columns, None, CURRENT, before.get("text", ())))


def fields_beside(table: Table, params: DataParams, key: str | None, sources: list[str], before: Columns) -> list[str]:
    """The text columns of a catalog with several sources. One that is a source of its own is not found again."""
    if params.text_columns:
        return [columns.named(table.columns, name, "data.text_columns", table.path) for name in params.text_columns]
    found = _text_columns(table, [name for name in table.columns if name != key], key, CURRENT, before.get("text", ()))
    if TEXT not in (params.sources or ()):
        return found
    if found := [name for name in found if name not in sources]:
        return found
    raise columns.missing("text", table.columns, "data.text_columns", table.path, "data.columns")


def check_nameless(table: Table, params: DataParams) -> None:
    advice = 'Name its columns in order with data.columns, such as "[id, title, genres]".'
    if any(plain(name) not in map(plain, table.columns) for name in named(params)):
        raise InputError(f"{table.path}: it has no header, as {table.place(0)} is data like the rest. {advice}")
    log.warning(f"{table.path}: it has no header, so its columns are told by what they hold. {advice}")


def key_column(table: Table, params: DataParams, rules: Rules, before: Columns) -> str | None:
    """None if the table is only vectors."""
    param, names = "data.key_column", [name for name in table.columns if name not in table.matrices]
    if params.key_column and (names or not table.matrices):
        return columns.named(names, params.key_column, param, table.path)
    if (kept := _still_there(names, before.get("key", ()))) and not table.nameless:
        return kept[0]
    if not rules.inner_keys and (table.matrices or ENTRY_KEY in names):
        return ENTRY_KEY if ENTRY_KEY in names else None
    usual = [name for name in columns.KEY if name not in rules.unknown_columns]
    found = columns.usual(names, [*usual, *(f"{name}s" for name in usual if table.matrices)], param, table.path)
    if ENTRY_KEY in names:
        if found and not table.column(found).cast(pl.String).equals(table.column(ENTRY_KEY)):
            raise InputError(
                f"{table.path}: the keys could be the entries' names, such as {quoted(table.column(ENTRY_KEY)[0])}, or "
                f'their field {quoted(found)}. Set {param} to "entry_key" or to {quoted(found)}.'
            )
        return ENTRY_KEY
    if found and rules.complete_keys and params.incomplete_rows == "refuse":
        return _complete_key(table, found, [name for each in usual for name in names if plain(name) == each])
    like = like_ids(names)
    leading = [name for name in names[:1] if name in (*like, INDEX) or plain(name) == "handle"]
    if found := found or next(iter(like if len(like) == 1 else leading), None):
        return found
    if table.nameless:
        bare = table.sample(names[0]).str.contains(".", literal=True).any() and vectors.spread_columns(table, names)
        return None if bare == names else names[0]
    if table.matrices:
        floats = [name for name in names if table.schema[name].is_float() or table.schema[name].is_nested()]
        if distinct := [name for name in names if name not in floats and table.column(name).is_unique().all()]:
            raise InputError(f"{table.path}: {listed(distinct)} may be the keys of its rows. Choose with {param}.")
        return None
    if table.lines is None and not table.shards and all(dtype.is_numeric() for dtype in table.schema.dtypes()):
        return None
    raise columns.missing("key", names, param, table.path, "data.columns")


def _complete_key(table: Table, first: str, usual: list[str]) -> str:
    """`first`, unless it has gaps and another of the `usual` columns has none, as an ID beside an optional SKU."""
    if len(usual) < 2 or not (gaps := is_empty(table.column(first))).any():
        return first
    for name in usual:
        cells = table.column(name)
        if not (cells.dtype.is_nested() or is_empty(cells).any()) and cells.is_unique().all():
            if cells.filter(gaps).cast(pl.String).str.contains(totals.LABEL).all():
                break
            log.info(f"{table.path}: {quoted(first)} is not the key, as {gaps.sum():,} row(s) have none.")
            return name
    return first


def content_columns(
    table: Table, params: DataParams, key: str | None, rules: Rules, prefixes: list[str], before: Columns
) -> tuple[list[str], list[str]]:
    """The text columns, and those of the vector if it is to be used."""
    text_param, vector_param = "data.text_columns", "data.vector_column"
    others = [name for name in table.columns if name not in (key, ENTRY_KEY, *prefixes)]
    vector, kept = None, _still_there(others, before.get("vector", ()))
    kept = kept if len(kept) == len(before.get("vector", ())) else []
    if params.vector_column and list(table.matrices) != [matrices.BARE]:
        vector = columns.named(table.columns, params.vector_column, vector_param, table.path)
    elif table.matrices:
        vector = kept[0] if kept and kept[0] in table.matrices else matrices.only_matrix(table)
    elif key is None:
        return [], kept if len(kept) == len(others) else others
    if params.text_columns and others != [matrices.BARE]:
        fields = [columns.named(table.columns, name, text_param, table.path) for name in params.text_columns]
        if numbers := [name for name in fields if name != vector and vectors.holds_vectors(table, name)]:
            log.warning(
                f"{table.path}: {listed(numbers)} holds vectors, which are embedded as text. See {vector_param}."
            )
        return fields, [vector] if vector else []

    if not (vector or kept):
        vector = columns.usual(table.columns, columns.VECTOR, vector_param, table.path)
    found = [vector] if vector else kept
    fields = [name for name in _text_columns(table, others, key, rules, before.get("text", ())) if name not in found]
    if fields or found:
        return fields, found
    lists = [name for name in others if vectors.holds_vectors(table, name)]
    if len(lists) > 1:
        raise InputError(f"{table.path}: any of {listed(lists)} could be the vectors. Choose with {vector_param}.")
    matrix = table.lines is None and not table.shards and all(table.schema[name].is_float() for name in others)
    if found := lists or (others if matrix and len(others) > 1 else vectors.spread_columns(table, others)):
        return [], found
    if len(others) == 1 and others != [ENTRY_LIST] and text.clean(table.column(others[0])).str.contains(WORDS).any():
        return others, []  # words, not a price
    param = f"{text_param} or {vector_param}"
    raise columns.missing("text or vector", table.columns, param, table.path, "data.columns")


def _text_columns(table: Table, others: list[str], key: str | None, rules: Rules, before: Sequence[str]) -> list[str]:
    """Those that a release was read by `before`, or else the usual columns that hold words, the title first."""
    if (kept := _still_there(table.columns, before)) and len(kept) == len(before):
        return kept
    if table.nameless:
        samples = {name: table.sample(name) for name in others}
        prose = [
            name
            for name, cells in samples.items()
            if cells.n_unique() > min(len(cells) - 1, 1)
            and (cells.str.contains(WORDS) & ~cells.str.contains(r"^\s*(\w+://|[\[{]|\d+-\w+-\d+$)")).sum()
            > len(cells) / 2
        ]
        distinct = [name for name in prose if samples[name].n_unique() > 0.8 * len(samples[name])]
        return list(dict.fromkeys([*distinct[:1], *prose]))
    unknown = rules.unknown_columns | (set() if "handle" in plain(key or "") else {"type"})  # a shop's kind of product
    groups = [[name for name in group if name not in unknown] for group in (columns.TITLE, *zip(columns.DETAILS))]
    found = [columns.usual(table.columns, group, "data.text_columns", table.path) for group in groups]
    fields = [name for name in found if name and (name in kept or not vectors.holds_vectors(table, name))]
    fields += [name for name in kept if name not in fields]
    return [name for name in fields if rules.numbers_as_text or name in kept or not _only_numbers(table, name)]


def _only_numbers(table: Table, name: str) -> bool:
    """Whether a column holds numbers, such as those of categories, which say nothing to a text encoder."""

    def numbers(values: pl.Series) -> bool:
        return len(values) > 0 and bool(text.clean(values).str.contains(r"^[-\d\s.,;|\[\]]*$").all())

    return numbers(table.sample(name)) and numbers(table.column(name))
