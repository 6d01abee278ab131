"""The quick way through delimited text: Polars splits it, once a pattern has shown that every line is a whole row."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from sidmill.tables import limits
from sidmill.tables.table import LINE

BLOCK_BYTES = 12 * 2**20
MAX_WIDTH = 500  # the pattern for a wider row is slow to compile


@dataclass(frozen=True)
class Form:
    """How the rows of a file are written. Files that start with the same header share it."""

    header: bytes  # the first line with its end, or nothing if the file has no header
    separator: str
    names: Sequence[str]
    first_name: str  # as it stands in the header, by which to know a repeat of that


def whole_rows(separator: str, width: int) -> str:
    """The pattern of lines that have `width` cells each, which Polars and the csv module read alike."""
    mark, odd = f"\\x{ord(separator):02x}", r'"\r\n\x00\x1c-\x1f'
    cell = f'(?:[^{odd}{mark}]*|"(?:[^{odd}]|"")*")'
    return rf"\A(?:{cell}(?:{mark}{cell}){{{width - 1}}}\r?\n)*$"


def split_files(files: Sequence[bytes], form: Form) -> tuple[pl.DataFrame, list[int]] | None:
    """The rows of these files with their `LINE`, and how many each has. None if any line needs a closer look."""
    bodies = [_body(data, form) for data in files]
    blocks = [_split(block, form) for block in _blocks(b"".join(bodies))]
    if not blocks or any(block is None for block in blocks):
        return None
    heights = np.array([np.count_nonzero(np.frombuffer(body, np.uint8) == ord("\n")) for body in bodies])
    lines = np.arange(heights.sum()) - np.repeat(heights.cumsum() - heights - 1 - bool(form.header), heights)
    frame = pl.concat([block for block in blocks if block is not None], rechunk=False)
    return frame.with_columns(pl.Series(LINE, lines)), heights.tolist()


def _body(data: bytes, form: Form) -> bytes | memoryview:
    """What follows the header, with one line break at its end."""
    if re.search(rb"[^\r\n]\r?\n\Z", data[-3:]):
        return memoryview(data)[len(form.header) :]
    body = data[len(form.header) :].rstrip(b"\r\n")
    return body and body + b"\n"


def _blocks(text: bytes) -> Iterator[bytes]:
    start = 0
    while start < len(text):
        end = text.find(b"\n", start + BLOCK_BYTES) + 1 or len(text)
        yield text[start:end]
        start = end


def _split(block: bytes, form: Form) -> pl.DataFrame | None:
    if len(block) > limits.MAX_CELL_CHARACTERS or block.startswith(b"\xef\xbb\xbf"):
        return None
    text = pl.Series([block], dtype=pl.Binary).cast(pl.String, strict=False)
    if not text.str.contains(whole_rows(form.separator, len(form.names))).item():
        return None
    schema = dict.fromkeys(form.names, pl.String)
    frame = pl.read_csv(block, has_header=False, separator=form.separator, schema=schema).fill_null("")
    lead = frame.to_series()
    if form.header and (lead == form.first_name).any():
        return None
    if frame.filter(lead.str.strip_chars() == "").select(pl.concat_str(pl.all()).str.strip_chars().eq("").any()).item():
        return None
    return frame
