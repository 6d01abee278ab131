"""Columns of any type as plain text."""

import ast
import html
import warnings
from collections.abc import Sequence

import polars as pl

# Only real tag names, so that "<Untitled>" and "size < 5 > 3" stay.
TAGS = (
    "a|abbr|article|b|big|blockquote|body|br|caption|center|code|col|dd|del|div|dl|dt|em|figure|font|h[1-6]|head|hr|"
    "html|i|iframe|img|input|ins|label|li|link|meta|o:p|ol|p|pre|s|section|small|span|strike|strong|sub|sup|table|"
    "tbody|td|tfoot|th|thead|title|tr|tt|u|ul"
)
MARKUP = rf"(?is)<!--.*?-->|<script\b.*?</script>|<style\b.*?</style>|</?(?:{TAGS})(?:\s[^<>]*)?/?>"
# A tag that the end of a cell cuts off: <span class="wide
CUT_TAG = (
    rf"""(?i)<(?:(?:{TAGS})(?:\s+[\w:-]+=(?:"[^"<>]*"|'[^'<>]*'|[^\s<>"']*))+(?:\s+[\w:-]+|["'][^<>]*)?"""
    rf"""|/(?:{TAGS})|(?:span|div|img|font|br)(?:\s+[\w:-]+)?)\s*/?$"""
)
QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
SPACE = r"[\s\p{Cc}\u{200b}\u{feff}]"
UNTIDY_SPACE = rf"{SPACE}{{2,}}|[{SPACE}&&[^ ]]"  # leaving single spaces unmatched is much quicker

# What word processors and East Asian keyboards type for ASCII. An encoder would see different tokens.
LOOKALIKES = {"‘": "'", "’": "'", "“": '"', "”": '"'} | {chr(0xFEE0 + code): chr(code) for code in range(33, 127)}


def clean(values: pl.Series) -> pl.Series:
    """Any column as text without HTML, with lists joined and white space made single spaces. Missing is ""."""
    text = values.to_frame("text").select(_as_text(pl.col("text"), values.dtype)).to_series().fill_null("")
    escaped = text.str.contains(r"&#?\w+;").arg_true()
    if len(escaped):
        text = text.scatter(escaped, [html.unescape(value) for value in text.gather(escaped)])
    text = text.str.replace_all(MARKUP, " ").str.replace_all(UNTIDY_SPACE, " ").str.strip_chars()
    return text.str.normalize("NFC").str.replace_many(LOOKALIKES)


def without_cut_tag(text: pl.Series) -> pl.Series:
    """Clean text without the start of an HTML tag at its end."""
    return text.str.replace(CUT_TAG, "").str.strip_chars()


def unprinted(values: pl.Series) -> pl.Series:
    """A column of lists printed as text, such as `['Drama', 'War']`, as the lists' own text would be."""
    if values.dtype != pl.String:
        return values
    rows = values.str.contains(rf"^\s*(?:\[\s*\]|(?:[\[\],\s]*u?(?:{QUOTED}))+[\],\s]*\])\s*$").arg_true()
    if not len(rows) or not values.gather(rows).str.contains(r"^\s*\[").all():
        return values

    def joined(parts: list[str]) -> str:
        try:
            parts = [ast.literal_eval(part) if "\\" in part else part[1:-1] for part in parts]
        except (SyntaxError, ValueError):
            parts = [part[1:-1] for part in parts]
        return ", ".join(filter(None, parts)).encode("utf-16", "surrogatepass").decode("utf-16", "replace")

    with warnings.catch_warnings(action="ignore"):  # of escapes such as \/
        return values.clone().scatter(rows, list(map(joined, values.gather(rows).str.extract_all(QUOTED).to_list())))


def _as_text(values: pl.Expr, dtype: pl.DataType) -> pl.Expr:
    if isinstance(dtype, pl.Array):
        return _as_text(values.arr.to_list(), pl.List(dtype.inner))
    if isinstance(dtype, pl.List):
        parts = values.list.eval(_as_text(pl.element(), dtype.inner))  # type: ignore[arg-type]
        return parts.list.filter(pl.element() != "").list.join(", ")
    if isinstance(dtype, pl.Struct):
        fields = [_as_text(values.struct[index], field.dtype) for index, field in enumerate(dtype.fields)]  # type: ignore[arg-type]
        return pl.concat_str(fields, separator=", ", ignore_nulls=True)
    return (values.fill_nan(None) if dtype.is_float() else values).cast(pl.String)


def join(fields: Sequence[pl.Series]) -> pl.Series:
    """Clean fields with ". " between them, leaving out the empty ones."""
    frame = pl.DataFrame({str(index): field for index, field in enumerate(fields)})
    return frame.select(text=pl.concat_str(pl.all().replace("", None), separator=". ", ignore_nulls=True)).to_series()
