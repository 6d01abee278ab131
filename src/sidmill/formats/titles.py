"""Keeping a title plain text for a language model, whose tokenizer finds its control tokens anywhere in a string."""

import polars as pl

# Each pattern is one shape of control token, in two parts. A space goes between them, since some tokenizers would drop
# an invisible character. Full-width brackets count too, since some tokenizers turn them into plain ones.
SHAPES = [
    r"([<＜﹤])([^ <＜﹤>＞﹥]+[>＞﹥]|[|｜])",  # <a_1>, </s>, <extra_id_0>, <|endoftext|>, <｜User｜>
    r"([\[［])(/?(?:[a-z]?[A-Z][A-Z0-9]+|[A-Za-z]+_\w+|unused[0-9]+)[\]］])",  # [SEP], [/INST], [gMASK], [control_8]
    r"([a-z]_)(_)",  # __end__, __en__
    r"([a-z]{2}_)([A-Z])",  # en_XX, eng_Latn
]


def as_text(text: str) -> str:
    """`text` with a space inside whatever looks like an ID's token or a tokenizer's control token."""
    return str(column_as_text(pl.Series([text]))[0])


def column_as_text(texts: pl.Series) -> pl.Series:
    """`as_text` for each value."""
    for shape in SHAPES:
        texts = texts.str.replace_all(shape, "${1} ${2}")
    return texts
