import polars as pl
import pytest

from sidmill.catalog.interactions import read_interactions
from sidmill.catalog.items import read_catalog
from sidmill.params.data import DataParams

ITEMS = """sku,title,Unit Price,cost,brand,added,live,type
POST,Postage,0,0,,25.03.2020 10:00,false,fee
7,Hat,9.5,10,Acme,26.03.2020 10:00,True,hat
8,Cap,10,9,Bolt,01.04.2020 10:00,TRUE,hat
9,Mug,,2,,,,mug
"""
LOG = "user,sku,type,qty,timestamp\nann,POST,buy,1,1\nann,7,buy,1,2\nann,8,view,0,3\nbob,9,buy,2,4\n"


@pytest.mark.parametrize(
    ("condition", "keys"),
    [
        ("SKU NOT IN ('POST', 'M') AND unitprice > 0", "7 8"),
        ('"Unit Price" >= 10', "8"),  # as text, 9.5 would pass
        ("unit_price = 9.5 OR unit_price IN (0, 3)", "POST 7"),
        ("unit_price BETWEEN 1 AND 9.5", "7"),
        ("unit_price > cost", "8"),
        ("unit_price - cost < 0", "7"),
        ("sku NOT IN (7, 8)", "POST 9"),
        ("length(sku) = 1", "7 8 9"),
        ("brand <> 'Acme'", "POST 8 9"),
        ("brand NOT IN ('Acme') AND title NOT ILIKE 'post%'", "8 9"),
        ("brand IS NULL", "POST 9"),
        ("NOT (cost > 5 OR unit_price > 0)", "POST 9"),
        ("added <= '2020-03-26'", "POST 7"),
        ("added > '2020-03-26 09:59'", "7 8"),
        ("added >= DATE '2020-03-26'", "7 8"),
        ("EXTRACT(MONTH FROM added) = 4", "8"),
        ("live", "7 8"),
        ("live = false", "POST"),
        ("catalog.type = 'hat'", "7 8"),
    ],
)
def test_a_filter_keeps_the_items_that_it_describes(condition, keys, read, write):
    assert read(write("a.csv", ITEMS), filter=condition).keys.to_list() == keys.split()


def test_typed_columns_and_amounts_compare_as_the_condition_does():
    added = pl.Series(["2020-03-25", "2020-03-26", "2020-03-27"]).str.to_date()
    items = pl.DataFrame(
        {"id": [1, 2, 3], "title": ["A", "B", "C"], "added": added, "price": ["1,50", "12,00", "3,25"]}
    )
    for condition, keys in [("id <> '2'", ["1", "3"]), ("added > '2020-03-26'", ["3"]), ("price > 3", ["2", "3"])]:
        assert read_catalog(DataParams(filter=condition), items).keys.to_list() == keys


def both(write, condition):
    data = DataParams(path=str(write("a.csv", ITEMS)), interactions=str(write("log.csv", LOG)), filter=condition)
    catalog = read_catalog(data)
    return catalog.keys.to_list(), catalog.keys.gather(read_interactions(data, catalog).item).to_list()


def test_each_condition_applies_to_the_input_that_has_its_columns(write, said):
    assert both(write, "cost > 0 AND log.type = 'buy'") == (["7", "8", "9"], ["7", "9"])
    assert "left out 1 interactions with items that were left out of the catalog" in said.text
    assert "WARNING" not in said.text


def test_empty_cells_are_counted(read, write, said):
    read(write("a.csv", ITEMS), filter="unit_price > 0")
    assert 'left out 2 of 4 rows. 1 row(s) have no number in "Unit Price"' in said.text


@pytest.mark.parametrize(
    ("condition", "words"),
    [
        ("cots > 0", 'Did you mean "cost"?'),
        ("cost > 0 OR qty > 0", "neither the catalog nor the log has all of"),
        ("cost >", "not a SQL condition"),
        ("cost > 0 qty", '"qty" at its end'),
        ("title > 3", '"Postage" in column "title" is not a number'),
        ("cost + 1", "is not true or false"),
        ("type = 'buy'", "write log.COLUMN or catalog.COLUMN"),
    ],
)
def test_a_faulty_filter_gets_one_line(condition, words, write, refusal):
    assert words in refusal(both, write, condition)


@pytest.mark.parametrize("query", ["SELECT sku FROM read_csv('{}')", "/**/ SELECT sku FROM \"READ_CSV\"/**/('{}')"])
def test_a_filter_reads_no_file(query, write, refusal):
    assert "read a file" in refusal(both, write, f"sku IN ({query.format(write('other.csv', ITEMS))})")


def test_a_later_log_is_read_through_the_stored_filter_and_a_new_one_is_checked(write, said, refusal):
    keys, path = pl.Series(["7", "8", "9"]), str(write("log.csv", LOG))
    stored = {"columns": ["user", "sku"], "params": {"filter": "cost > 0 AND qty > 0"}}
    assert read_interactions(DataParams(interactions=path), keys, stored=stored).item.tolist() == [0, 2]
    assert "WARNING" not in said.text
    mistyped = DataParams(interactions=path, filter="qtty > 0")
    assert 'Did you mean "qty"?' in refusal(read_interactions, mistyped, keys, stored=stored)
