import polars as pl
import pytest
import xlsxwriter

from sidmill.catalog.items import ReadOptions, read_catalog
from sidmill.params.data import DataParams

ITEMS = "id,title,price\n1,Pen,1.50\n2,Ink,2\n4,Cap,4\n"


@pytest.mark.parametrize(
    "foot",
    [
        "Total,,7.50",
        ",Total,7.50",
        "Grand total:,,",
        "SUM,3 items,",
        "Total,Total,$7.50",
        "7,Total,7.5",
        "Subtotal,,7.5\n\nTotal,,9",
    ],
)
def test_a_row_of_totals_is_no_item(foot, write, read, said):
    assert read(write("a.csv", ITEMS + foot)).keys.to_list() == ["1", "2", "4"]
    assert "line 5: skipped a row of totals" in said.text


@pytest.mark.parametrize("last", ["5,Total,7.50", "5,Total,", "Total,Toothpaste,7.50", "Total,Total,3", "sum,1984,3"])
def test_an_item_called_total_is_one(last, write, read):
    assert read(write("a.csv", ITEMS + last)).keys.to_list() == ["1", "2", "4", last.split(",")[0]]


def test_a_word_vector_for_total_is_an_item(write, read):
    assert read(write("a.csv", "key,e0,e1,e2\na,.1,.2,.3\ntotal,.4,.5,.6\n")).keys.to_list() == ["a", "total"]


def test_a_stored_key_is_always_an_item(write):
    params = DataParams(path=str(write("a.csv", ITEMS + "Total,,7.50")))
    assert read_catalog(params, options=ReadOptions(stored_keys=pl.Series(["Total"]))).keys[-1] == "Total"


def test_a_workbooks_row_of_totals_is_no_item(read, tmp_path):
    with xlsxwriter.Workbook(tmp_path / "a.xlsx") as book:
        sheet = book.add_worksheet()
        for row, cells in enumerate([["sku", "title", "stock"], ["a", "Total", 2], ["b", "Ink", 3], ["Total"]]):
            sheet.write_row(row, 0, cells)
        sheet.write_formula("C4", "=SUM(C2:C3)", value=5)
    assert read(tmp_path / "a.xlsx").keys.to_list() == ["a", "b"]
