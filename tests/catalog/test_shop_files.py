import json

import pytest

from sidmill.catalog.items import ReadOptions, read_catalog
from sidmill.catalog.rules import stored_rules
from sidmill.params.data import DataParams

RELEASED = ReadOptions(rules=stored_rules({"input_version": 2}))
PRODUCTS = "ID,SKU,Name\n200,mug-0,Mug\n201,,Cup\n202,,Jug\n"


@pytest.mark.parametrize(
    ("title", "text"),
    [
        ('<span class="wide grey"', "Boats"),
        ('Sails <a href="https://shop.example/a b', "Sails. Boats"),
        ('Sails <div id="a" cla', "Sails. Boats"),
        ("<b>Sails</b", "Sails. Boats"),
        ("Sails <span", "Sails. Boats"),
        ("When a <b", "When a <b. Boats"),
        ("Size <a metre", "Size <a metre. Boats"),
        ("I <3 x=1", "I <3 x=1. Boats"),
    ],
)
def test_a_tag_that_is_cut_off_is_removed(title, text, read, write):
    path = write("a.jsonl", json.dumps({"id": "a", "title": title, "description": ["Boats"]}))
    assert read(path).texts[0] == text


def test_a_release_that_stored_a_cut_off_tag_keeps_it(write):
    path = write("a.jsonl", json.dumps({"id": "a", "title": '<span class="wide"', "description": "Boats"}))
    assert read_catalog(DataParams(path=str(path)), options=RELEASED).texts[0] == '<span class="wide". Boats'


def test_a_complete_id_is_the_key_where_the_sku_is_optional(read, write):
    assert read(write("a.csv", PRODUCTS)).keys.to_list() == ["200", "201", "202"]
    assert read(write("b.csv", PRODUCTS.replace("1,,", "1,a,").replace("2,,", "2,b,"))).key_column == "SKU"


def test_a_gap_never_changes_the_key_column_of_a_release(write, refusal):
    data = DataParams(path=str(write("a.csv", PRODUCTS)))
    for options in (RELEASED, ReadOptions(columns={"key": ["SKU"]})):
        assert 'the key in column "SKU" is empty' in refusal(read_catalog, data, None, None, options)
