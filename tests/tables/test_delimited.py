import csv

import pytest

from sidmill.tables import limits
from sidmill.tables.formats import read_table
from sidmill.tables.table import Layout


@pytest.mark.parametrize(
    ("cell", "cause"),
    [("x" * 101, "over the limit of 100"), ('"x\n' + "y\n" * 60, "never closes"), ('"x"y', "closing quote")],
)
def test_too_long_a_cell_is_told_from_a_faulty_quote(cell, cause, write, refusal, monkeypatch):
    monkeypatch.setattr(limits, "MAX_CELL_CHARACTERS", 100)
    path = write("a.csv", "id,title\n" + "1,a\n" * 60 + f"2,{cell}\n")
    before = csv.field_size_limit(100)
    try:
        message = refusal(read_table, path, Layout({"id", "title"}))
    finally:
        csv.field_size_limit(before)
    assert "line 62" in message
    assert cause in message
