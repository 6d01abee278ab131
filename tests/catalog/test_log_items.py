import numpy as np
import polars as pl
import pytest

import sidmill
from sidmill.catalog import interactions
from sidmill.params import parse
from sidmill.stages.prepare import read_items

COLUMNS = ["order_id", "sku", "description", "quantity", "unit_price", "customer_id", "timestamp", "aisle"]
SMALL = {"model": {"kind": "rqkmeans", "codebook_sizes": [4, 16]}}


def day(number, *lines):
    """Each line is a key and a text, and perhaps a quantity, a price and a customer."""
    time = f"2020-01-{number:02} 10:00"
    rows = [
        (f"{number}0{at}", *line, *("1", "2.5", f"c{at % 3}")[len(line) - 2 :], time, "hats")
        for at, line in enumerate(lines)
    ]
    return pl.DataFrame(rows, schema=COLUMNS, orient="row")


STOCK = [(f"k{number}", f"red hat {number}") for number in range(12)]
LOG = pl.concat(
    [
        day(1, ("b", "MUG"), ("b", "Cup"), ("b", "MUG "), ("a", "Sun hat"), ("a", "Hat"), ("POST", "Postage")),
        day(
            2, *[("a", "damages", "-3", "0", "")] * 2, *[("b", "found", "9", "0", "")] * 3, ("x", "lost", "-1", "0", "")
        ),
        day(3, ("c", "Free gift", "1", "0"), ("c", "", "1", "1")),
    ]
)


def titles(table, **data):
    catalog = read_items(parse({"data": data}), None, table, log_table=table)
    return list(zip(catalog.keys, catalog.titles, strict=True))


def test_each_item_has_its_most_common_text_in_purchases_whatever_the_order_of_rows():
    for seed in range(5):
        shuffled = LOG.sample(fraction=1, shuffle=True, seed=seed)
        assert titles(shuffled) == [("POST", "Postage"), ("a", "Hat"), ("b", "MUG"), ("c", "Free gift")]


def test_a_date_and_a_filter_cut_the_catalog():
    assert titles(LOG, as_of="2020-01-02", filter="sku <> 'POST'") == [("a", "Hat"), ("b", "MUG")]


def test_a_prefix_column_has_its_most_common_value():
    table = day(1, *[("a", "Hat")] * 3).with_columns(aisle=pl.Series(["caps", "hats", "hats"]))
    catalog = read_items(parse({"model": {"prefix_columns": ["aisle"]}}), None, table, log_table=table)
    assert catalog.prefixes[0].to_list() == ["hats"]


def test_a_log_with_no_text_gets_one_line(refusal):
    assert "both the catalog and the log, but has no column of the items' text" in refusal(
        titles, LOG.drop("description")
    )


def test_two_spellings_of_a_folder_are_read_once(tmp_path, monkeypatch, said):
    (tmp_path / "days").mkdir()
    LOG.with_columns(embedding=pl.lit("1 2")).write_csv(tmp_path / "days/1.csv")
    monkeypatch.chdir(tmp_path)
    params = parse({"data": {"path": "days", "interactions": f"{tmp_path}/./days/", "filter": "sku <> 'POST'"}})
    catalog = read_items(params, None)
    (tmp_path / "days/1.csv").unlink()
    assert {*catalog.keys.gather(interactions.read_interactions(params.data, catalog).item)} == {"a", "b", "c"}
    assert "Left out 1 item(s) that nobody has bought" in said.text
    assert "not in the catalog" not in said.text


@pytest.fixture
def first_night(small_encoder):
    table = day(1, *STOCK, *STOCK, ("85123A", "blue mug"), ("85123A", "blue mug"), ("POST", "postage"))
    data = {"filter": "sku <> 'POST' AND unit_price > 0"}
    return table, sidmill.fit(table, interactions=table, data=data, encoder={"name": str(small_encoder)}, **SMALL)


def title(release, key):
    return release.table("items")["title"][list(release.keys).index(key)]


def test_a_retrain_keeps_a_title_until_another_is_twice_as_common(first_night):
    table, release = first_night
    for count, expected in [(3, "blue mug"), (4, "blue mug"), (5, "blue cup")]:
        grown = pl.concat(
            [table, day(2, *[("85123A", "blue cup")] * count, ("85123a", "blue jug"), ("POST", "postage"))]
        )
        made = sidmill.fit(grown, interactions=grown, previous=release)
        assert title(made, "85123A") == expected
        assert {*made.keys} - {*release.keys} == {"85123a"}


def test_add_takes_the_new_items_of_a_day_through_the_stored_filter(first_night):
    release = first_night[1]
    made = sidmill.add(release, day(2, ("85123A", "blue cup"), ("85123a", "blue jug"), ("POST", "postage")))
    assert [*made.keys] == [*release.keys, "85123a"]
    assert title(made, "85123A") == "blue mug"
    assert np.array_equal(made.ids[:-1], release.ids)
    assert sidmill.add(made, day(3, ("k1", "another name"))) is made


def test_add_still_edits_an_item_from_a_plain_catalog(first_night):
    made = sidmill.add(first_night[1], pl.DataFrame({"sku": ["k1", "POST"], "description": ["green cap", "postage"]}))
    assert title(made, "k1") == "green cap"
    assert "POST" not in made.keys


def test_later_nights_read_the_log_as_the_first_did(tmp_path):
    def save(name, table):
        vectors = pl.format("{} {}", pl.col("sku").str.len_bytes(), pl.col("sku").str.slice(1))
        table = table.with_columns(embedding=vectors).rename({"sku": "ref", "customer_id": "who"})
        (tmp_path / name).write_bytes(table.write_csv().replace("red", "röd").encode("cp1252"))
        return tmp_path / name

    first, later = day(1, *STOCK), day(2, ("k20", "red cap"))
    data = {"item_column": "ref", "user_column": "who", "encoding": "cp1252"}
    release = sidmill.fit(save("1.csv", first), interactions=tmp_path / "1.csv", data=data, **SMALL)
    assert title(sidmill.add(release, save("2.csv", later)), "k20") == "röd cap"
    assert title(sidmill.fit(tmp_path, interactions=tmp_path, previous=release), "k20") == "röd cap"


def test_a_shopify_export_is_titled_by_its_lines_and_a_refunded_order_does_not_count():
    rows = [("#1", "paid", "a", "Hat"), ("#2", "refunded", "a", "Cap"), ("#2", "", "a", "Cap")]
    table = pl.DataFrame(rows, ["Name", "Financial Status", "Lineitem sku", "Lineitem name"], orient="row")
    assert titles(table) == [("a", "Hat")]
