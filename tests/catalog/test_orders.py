"""A shop's log: orders, guests, returns and crawlers."""

import random
from datetime import date, datetime, timedelta

import numpy as np
import polars as pl
import pytest

from sidmill.catalog.cooccurrence import cooccurrence
from sidmill.catalog.interactions import read_interactions
from sidmill.catalog.log import Log
from sidmill.params.data import DataParams
from sidmill.stages.identity import log_hashes
from sidmill.storage import array_hash

KEYS = pl.Series(list("abcdefgh"))
NOON = 1_700_000_001


@pytest.fixture
def log(write):
    def log(text, name="log.csv", stored=None, **params):
        params = DataParams(interactions=str(write(name, text)), **params)
        return read_interactions(params, KEYS, user_keys=True, stored=stored)

    return log


def from_rows(rows, names, **options):
    table = pl.DataFrame(rows, names.split(), orient="row")
    return read_interactions(DataParams(), KEYS, table, user_keys=True, **options)


def baskets(log):
    """By user, each order's keys in alphabetical order, with a space between orders."""
    named = log.events.with_columns(user=log.users["key"].gather(log.user), item=KEYS.gather(log.item))
    orders = named.group_by("user", "order", maintain_order=True).agg(pl.col("item").sort().str.join())
    return dict(orders.group_by("user").agg(pl.col("item").str.join(" ")).rows())


def returned(log):
    return sorted(zip(log.users["key"].gather(log.returns["user"]), KEYS.gather(log.returns["item"]), strict=True))


INVOICES = """InvoiceNo,StockCode,Quantity,InvoiceDate,CustomerID
10,a,6,2010-12-01 08:26:00,17850.0
10,b,1,2010-12-02 08:27:00,17850.0
9,c,1,2010-12-01 08:26:00,17850
11,d,2,2010-12-01 09:00:00,
11,e,2,2010-12-01 09:00:00,
12,f,2,2010-12-01 09:00:00,
C13,g,-1,2010-12-03 10:01:00,17850.0
"""
SHOPIFY = """Name,Email,Financial Status,Created at,Lineitem quantity,Lineitem sku,Cancelled at,Id
#1001,ann@x.org,paid,2024-03-01 10:00:05 +0100,1,a,,71
#1001,ann@x.org,,2024-03-01 10:00:05 +0100,1,b,,
#1002,ann@x.org,refunded,2024-03-02 11:00:05 +0100,1,c,,72
#1002,ann@x.org,,2024-03-02 11:00:05 +0100,1,d,,
#1003,ann@x.org,paid,2024-03-03 11:00:05 +0100,1,e,2024-03-04 09:00:00 +0100,73
#1004,,paid,2024-03-03 11:00:05 +0100,1,f,,74
"""
WOOCOMMERCE = """order_id,product_id,customer_id,date_created,product_qty,status
5,a,3,2024-03-01 10:00:05,1,wc-completed
5,b,3,2024-03-01 10:00:05,1,wc-completed
6,c,3,2024-03-02 10:00:05,1,wc-cancelled
"""
GA4 = """event_date,event_timestamp,event_name,user_id,user_pseudo_id,transaction_id,item_id
20231114,1700000009000000,purchase,u,p1,T1,b
20231114,1700000009000000,purchase,u,p1,T1,c
20231114,1700000001000000,view_item,u,p1,(not set),a
20231114,1700000012000000,view_item,u,p1,(not set),d
20231114,1700000020000000,refund,u,p1,T1,c
20231114,1700000002000000,view_item,(not set),p2,(not set),e
"""


@pytest.mark.parametrize(
    ("text", "bought", "sent_back"),
    [
        (INVOICES, {"17850": "c ab", "guest:11": "de", "guest:12": "f"}, [("17850", "g")]),
        (SHOPIFY, {"ann@x.org": "ab", "guest:#1004": "f"}, [("ann@x.org", key) for key in "cde"]),
        (WOOCOMMERCE, {"3": "ab"}, [("3", "c")]),
        (GA4, {"u": "a bc d", "guest:p2": "e"}, [("u", "c")]),
        ("order_id,sku\n2,a\n1,b\n2,c\n", {"guest:1": "b", "guest:2": "ac"}, []),
        (f"user,item,time\nu,c,{NOON}\nu,b,{NOON + 1}\nu,a,{NOON}\n", {"u": "ac b"}, []),
    ],
    ids=["invoices", "shopify", "woocommerce", "ga4", "no users", "one instant"],
)
def test_a_shops_export_needs_no_params(text, bought, sent_back, log):
    found = log(text)
    assert (baskets(found), returned(found)) == (bought, sent_back)
    assert found.users["guest"].to_list() == [key.startswith("guest:") for key in found.users["key"]]


def test_no_cut_in_time_falls_inside_an_order(log):
    found = log(INVOICES)
    assert baskets(found.before(found.time.min() + 1)) == {"17850": "c ab"}
    assert baskets(log(INVOICES, as_of=date(2010, 12, 1))) == baskets(found)
    assert returned(found.before(found.time.max() + 1)) == []


@pytest.mark.parametrize("day", ["2020-01-01", "1577836800", "1577854800", "7"])
def test_with_only_dates_each_row_is_an_order_and_the_file_gives_the_sequence(day, log):
    found = log("user,item,date\n" + "".join(f"{user},{key},{day}\n" for user, key in ["zc", "ya", "za", "zb"]))
    assert list(found.users["key"]) == ["z", "y"] and baskets(found) == {"z": "c a b", "y": "a"}
    assert not found.instants


def test_the_finest_column_orders_the_events_of_a_day(log):
    rows = "1;c;900;2022-06-10\n1;a;40;2022-06-10\n1;d;5000;2022-06-11\n1;b;100;2022-06-10\n"
    assert baskets(log("session_id;item_id;timeframe;eventdate\n" + rows)) == {"1": "a b c d"}
    rows = "u,s1,b,9,2022-06-10\nu,s2,c,1,2022-06-10\nu,s1,a,5,2022-06-10\n"
    assert baskets(log("user_id,session_id,item_id,timeframe,eventdate\n" + rows)) == {"u": "a b c"}


def test_a_file_with_no_header_may_have_its_time_second(log):
    found = log("1,2021-03-01T11:04:05.101Z,b,0\n1,2021-03-01T10:04:05.100Z,a,0\n", "clicks.dat")
    assert baskets(found) == {"1": "a b"}


@pytest.mark.parametrize("nobody", ["NA", "-1", "anonymous", "Guest", "null", "(not set)", "", "0"])
def test_a_placeholder_never_makes_one_user_of_many(nobody, log):
    rows = [(f"s{n}", f"u{n}" if n < 3 else nobody, key) for n in range(20) for key in "ab"]
    found = log("session_id,user_id,item_id\n" + "".join(",".join(row) + "\n" for row in rows))
    assert list(baskets(found).values()) == ["a b"] * 20 and found.users["guest"].sum() == 17
    if nobody:  # with nothing to tell them apart
        assert len(from_rows([row[1:] for row in rows], "user item")) == 6


def test_user_0_is_a_user_where_it_is_like_the_others():
    assert len(baskets(from_rows([(user, "a") for user in range(5) for _ in range(50)], "user item"))) == 5


@pytest.mark.parametrize("quantity", ["-2", "(2)", "2-", "2.00-", "−2"])
def test_a_negative_quantity_is_a_return_however_it_is_written(quantity, log):
    found = log(f"user,item,quantity\nu,a,1\nu,b,{quantity}\nu,c,2\n")
    assert (returned(found), len(found)) == ([("u", "b")], 2)


def test_a_negative_quantity_as_a_weight_is_a_return(log):
    found = log(INVOICES, weight_column="Quantity")
    assert returned(found) == [("17850", "g")] and sorted(found.weight) == [1, 1, 2, 2, 2, 6]


def test_a_crawler_is_left_out_and_a_wholesaler_stays(said):
    rows = [(f"u{user}", "a", NOON + 86_400 * day) for user in range(50) for day in range(4)]
    rows += [("wholesaler", KEYS[line % 8], NOON + 86_400 * (line // 100)) for line in range(6_000)]
    rows += [("quick", "b", NOON + second) for second in range(2_000)]
    rows += [("steady", "b", NOON + 1_000 * step) for step in range(25_000)]
    assert len(from_rows(rows, "user item time")) == 6_200
    assert 'left out 27,000 interactions of 2 account(s) taken for crawlers, "quick", "steady"' in said.text
    assert len(from_rows(rows, "user item time", crawlers=True)) == len(rows)


def random_invoices(draw):
    rows = []
    for invoice in range(60):
        user, start = draw.choice([*"uvwxyz", ""]), datetime(2020, 1, 1, 9, 1) + timedelta(hours=draw.randrange(9))
        for key in draw.choices(KEYS.to_list(), k=draw.randint(1, 7)):
            rows.append((invoice, user, key, start + timedelta(minutes=draw.randrange(2)), draw.choice([-1, 1, 2, 3])))
    return pl.DataFrame(rows, ["invoice", "user", "item", "time", "quantity"], orient="row")


@pytest.mark.parametrize("seed", range(4))
def test_a_log_is_the_same_however_its_rows_and_its_catalog_are_shuffled_or_split(seed, tmp_path):
    table = random_invoices(random.Random(seed))
    table = table.drop("invoice").filter(pl.col("user") != "") if seed % 2 else table
    for number, part in enumerate(table.sample(fraction=1, shuffle=True, seed=seed).iter_slices(50)):
        part.write_csv(tmp_path / f"{number}.csv")
    one = read_interactions(DataParams(weight_column="quantity"), KEYS, table)
    params = DataParams(interactions=str(tmp_path), weight_column="quantity")
    other = read_interactions(params, KEYS)
    assert one.events.equals(other.events) and one.returns.equals(other.returns)
    assert one.users["hash"].equals(other.users["hash"]) and log_hashes(one) == log_hashes(other)
    assert np.array_equal(read_interactions(params, KEYS.reverse()).item, 7 - one.item)


def test_the_lines_of_an_order_cooccur_as_a_set():
    counts = cooccurrence(from_rows([("u", key, NOON) for key in "abc"], "user item time"), 3, 5).toarray()
    assert counts.tolist() == (0.5 - np.eye(3) / 2).tolist()


def test_a_log_whose_orders_have_one_line_keeps_the_hash_that_the_first_releases_store():
    users = "zyxzwvy"
    found = from_rows([(user, KEYS[row], NOON + row) for row, user in enumerate(users)], "user item time")
    expected = np.uint32([0, 0, 1, 1, 2, 3, 4]), np.uint32([0, 3, 1, 6, 2, 4, 5])
    assert log_hashes(found)["interactions"] == array_hash(*expected)


def test_a_saved_log_opens_whole_but_for_its_users_keys(log, tmp_path):
    assert Log.load(tmp_path) is None
    pl.DataFrame({"user": [0, 0], "item": [3, 1], "time": [5, 6]}).write_parquet(tmp_path / "interactions.parquet")
    assert Log.load(tmp_path).events.rows() == [(0, 3, 5, 0), (0, 1, 6, 1)]
    (found := log(INVOICES)).save(tmp_path)
    opened = Log.load(tmp_path)
    assert opened.events.equals(found.events) and opened.returns.equals(found.returns)
    assert opened.users.equals(found.users.drop("key"))
    assert (opened.dated, opened.instants, opened.reading) == (True, True, found.reading)


def test_a_stored_reading_applies_to_any_log_of_its_columns_and_yields_to_the_user(log, said):
    rows, names = "u,a,keep\nu,b,look\n", ["who", "item", "event"]
    params = {"interaction_columns": names, "user_column": "who", "event_weights": {"keep": 1, "look": 0}}
    stored = log(rows, **params).reading
    assert baskets(log(rows, "other.csv", stored)) == {"u": "a"}
    assert baskets(log("event,item,who\nkeep,c,v\nlook,d,v\n", "headed.csv", stored)) == {"v": "c"}
    assert baskets(log(rows, "other.csv", stored, event_weights=None)) == {"u": "a b"}
    assert baskets(log("user,item\nw,e\n", "plain.csv", stored)) == {"w": "e"}
    assert "its columns are not those of the earlier log" in said.text
