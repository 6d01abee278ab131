"""Which of a catalog's columns hold its keys, text and vectors. What the params name wins over what is found."""

import logging

import polars as pl

from sidmill.catalog import columns, tables, text, vectors
from sidmill.catalog.columns import listed, plain, quoted
from sidmill.catalog.records import ENTRY_KEY, ENTRY_LIST
from sidmill.catalog.sources import TEXT
from sidmill.catalog.tables import Table
from sidmill.errors import InputError
from sidmill.params.data import DataParams

log = logging.getLogger("sidmill")

WORDS = r"\p{L}{2}|\p{Han}"


def named(params: DataParams) -> list[str]:
    return [*filter(None, [params.key_column, params.vector_column, *(params.text_columns or ())])]


def fields_beside(table: Table, params: DataParams, key: str | None, sources: list[str]) -> list[str]:
    """The text columns of a catalog with several sources. One that is a source of its own is not found again."""
    if params.text_columns:
        return [columns.named(table.columns, name, "data.text_columns", table.path) for name in params.text_columns]
    found = _text_columns(table, [name for name in table.columns if name != key], key, False)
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


def key_column(table: Table, params: DataParams, legacy: bool) -> str | None:
    """None if the table is only vectors."""
    param, names = "data.key_column", [name for name in table.columns if name not in table.matrices]
    if params.key_column and (names or not table.matrices):
        return columns.named(names, params.key_column, param, table.path)
    if legacy and (table.matrices or ENTRY_KEY in names):
        return ENTRY_KEY if ENTRY_KEY in names else None
    usual = [name for name in columns.KEY if not (legacy and name in columns.LATER)]
    found = columns.usual(names, [*usual, *(f"{name}s" for name in usual if table.matrices)], param, table.path)
    if ENTRY_KEY in names:
        if found and not table.column(found).cast(pl.String).equals(table.column(ENTRY_KEY)):
            raise InputError(
                f"{table.path}: the keys could be the entries' names, such as {quoted(table.column(ENTRY_KEY)[0])}, or "
                f'their field {quoted(found)}. Set {param} to "entry_key" or to {quoted(found)}.'
            )
        return ENTRY_KEY
    like = columns.like_ids(names)
    leading = [name for name in names[:1] if name in (*like, tables.INDEX) or plain(name) == "handle"]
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


def content_columns(
    table: Table, params: DataParams, key: str | None, legacy: bool, prefixes: list[str]
) -> tuple[list[str], list[str]]:
    """The text columns, and those of the vector if it is to be used."""
    text_param, vector_param = "data.text_columns", "data.vector_column"
    others = [name for name in table.columns if name not in (key, ENTRY_KEY, *prefixes)]
    vector = None
    if params.vector_column and list(table.matrices) != [vectors.BARE]:
        vector = columns.named(table.columns, params.vector_column, vector_param, table.path)
    elif table.matrices:
        vector = vectors.only_matrix(table)
    elif key is None:
        return [], others
    if params.text_columns and others != [vectors.BARE]:
        fields = [columns.named(table.columns, name, text_param, table.path) for name in params.text_columns]
        if numbers := [name for name in fields if name != vector and vectors.holds_vectors(table, name)]:
            log.warning(
                f"{table.path}: {listed(numbers)} holds vectors, which are embedded as text. See {vector_param}."
            )
        return fields, [vector] if vector else []

    vector = vector or columns.usual(table.columns, columns.VECTOR, vector_param, table.path)
    fields = [name for name in _text_columns(table, others, key, legacy) if name != vector]
    if fields or vector:
        return fields, [vector] if vector else []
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


def _text_columns(table: Table, others: list[str], key: str | None, legacy: bool) -> list[str]:
    """The usual columns that hold words, the title first."""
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
    unknown = (
        columns.LATER if legacy else set() if "handle" in plain(key or "") else {"type"}
    )  # a shop's kind of product
    groups = [[name for name in group if name not in unknown] for group in (columns.TITLE, *zip(columns.DETAILS))]
    found = [columns.usual(table.columns, group, "data.text_columns", table.path) for group in groups]
    fields = [name for name in found if name and not vectors.holds_vectors(table, name)]
    return [name for name in fields if legacy or not _only_numbers(table, name)]


def _only_numbers(table: Table, name: str) -> bool:
    """Whether a column holds numbers, such as those of categories, which say nothing to a text encoder."""

    def numbers(values: pl.Series) -> bool:
        return len(values) > 0 and bool(text.clean(values).str.contains(r"^[-\d\s.,;|\[\]]*$").all())

    return numbers(table.sample(name)) and numbers(table.column(name))
