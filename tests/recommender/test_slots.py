from collections import Counter
from datetime import UTC, date, datetime

import numpy as np
import pandas as pd
import polars as pl
import pytest

from sidmill import InputError
from sidmill.catalog.item_columns import ItemColumns
from sidmill.params.data import DataParams
from sidmill.project.recommending import load_predictor
from sidmill.recommender.events import read_histories
from sidmill.recommender.slots import SLOTS


@pytest.fixture(scope="module")
def model(recommender, shop):
    """Items 0 to 4 of each group are in stock, and the even groups are sold in the UK."""
    rows = [(key, int(key[-1]) < 5, "de" if int(key[:-2]) % 2 else "uk") for key in shop.added.keys]
    return recommender.with_catalog(pl.DataFrame(rows, ["key", "in_stock", "market"], orient="row")).on(shop.added)


def groups(keys):
    return {int(key[:-2]) for key in keys}


def test_each_slot_answers_its_own_question(model):
    history = ["2-3", "3-1", "2-3", "4-1"]

    def ask(history, k, **options):
        return model.recommend([history], k, **options)[0]

    assert groups(ask(history, 3)) == {5}
    assert set(ask(history, 10, slot="again")) == set(history) and ask([], 10, slot="again") == []
    assert not set(ask(history, 1000, slot="new")) & set(history)
    assert ask(history, 1000, filter_seen=True) == ask(history, 1000, slot="new")
    assert len(ask(history, 1000, filter_seen=False)) == 300
    assert set(ask(["7-0"], 9, slot="similar")) == {f"7-{number}" for number in range(1, 10)}
    assert groups(ask(["7-0", "8-0"], 5, slot="basket")) <= {5, 6, 7, 8, 9, 10}  # users pass through the groups in turn
    assert groups(ask(["7-9"], 5, slot="basket")) == {7}  # nobody has had it, so its content stands in
    assert ask(["?"], 5, slot="similar") == ask([], 5, slot="basket") == ask([], 5)


@pytest.mark.parametrize("seed", range(20))
def test_filters_caps_and_reserved_places_hold_exactly_and_still_fill_k(model, shop, seed):
    rng, keys, slot = np.random.default_rng(seed), shop.added.keys, list(SLOTS)[seed % 5]
    histories = [rng.choice(keys, length, replace=False).tolist() for length in (0, 1, 12, 280)]
    exclude = [rng.choice(keys, length, replace=False).tolist() for length in rng.permutation([0, 3, 100, 295])]
    k, cap, where = [4, 12, 40][seed % 3], [None, 1, 2, None][seed // 5], {"market": "UK"} if seed % 2 else None
    options = {"slot": slot, "where": where, "per_prefix": cap, "new_items": [0, 0, 3, 3][seed // 5]}
    found = model.recommend(histories, k, exclude, filter_seen=slot != "again", scores=True, **options)
    for history, unwanted, scored in zip(histories, exclude, found, strict=True):
        left = {key for key in keys if (key in history) == (slot == "again") and key not in unwanted}
        left = {key for key in left if not where or int(key[:-2]) % 2 == 0}
        chosen, scores = [key for key, _ in scored], [score for _, score in scored]

        def room(keys):
            return sum(min(count, cap or k) for count in Counter(shop.added[key][0] for key in keys).values())

        assert set(chosen) <= left and len(set(chosen)) == len(chosen) == room(chosen) == min(k, room(left))
        assert scores == sorted(scores, reverse=True)
        new = {key for key in left if key not in shop.release}
        assert len(new & set(chosen)) >= min(options["new_items"], room(new))


def test_a_cap_keeps_the_best_of_each_prefix_and_may_be_on_a_later_level(model, shop):
    (plain,), (varied,) = (model.recommend([["3-1"]], 8, per_prefix=cap) for cap in (None, 2))
    assert varied[0] == plain[0] and len(groups(varied)) > len(groups(plain))
    (deeper,) = model.recommend([["3-1"]], 30, per_prefix=[30, 1])
    assert len({shop.added[key][:2] for key in deeper}) == 30 > len({shop.added[key][0] for key in deeper})


def test_a_reason_is_a_true_link_to_the_history(model, shop):
    history = ["2-3", "3-1", "2-3"]
    (found,) = model.recommend([history], 300, filter_seen=False, details=True)
    assert [each[:2] for each in found] == model.recommend([history], 300, filter_seen=False, scores=True)[0]
    reasons = {each.key: each.reason for each in found}
    assert (reasons["2-3"], reasons["3-1"]) == ("chosen 2 times before", "chosen before")
    assert (reasons["3-9"], reasons["20-1"]) == ("new, and similar to Item 3-1", "chosen by others")
    users = {key: set(rows["user"]) for (key,), rows in shop.events.group_by("item")}
    linked = [each for each in found if each.reason.startswith("goes with")]
    assert linked and all(users[each.key] & users[each.because] for each in linked)
    assert all((each.title, each.reason[10:]) == (f"Item {each.key}", f"Item {each.because}") for each in linked)
    assert {each.reason for each in model.recommend([[]], details=True)[0]} == {"popular"}


def test_events_are_sorted_grouped_and_weighed_as_a_log_is():
    noon = datetime(2024, 5, 31, 12, tzinfo=UTC)
    events = [
        {"key": "b", "time": "2024-05-31T14:00+02:00", "type": "Buy"},
        {"key": "c", "time": noon.timestamp() * 1000},
        {"key": 7, "time": date(2024, 5, 1), "type": "view"},
        {"key": "a", "time": "2024-05-01"},
        {"key": "a", "type": "order_refunded"},
        {"key": "?", "time": noon},
    ]
    named = [{"key": "a", "order": 1}, {"key": "b", "order": 1}, "c"]
    histories, returned, unknown = read_histories(
        [events, named], {"a": 0, "b": 1, "c": 2, "7": 3}, {"view": 1, "buy": 8}
    )
    assert (histories.items.tolist(), returned, unknown) == ([3, 0, 1, 2, 0, 1, 2], [[0], []], ["?"])
    assert np.diff(histories.orders).tolist() == [1, 1, 0, 1, 0, 1]
    np.testing.assert_equal(histories.times, [1714521600] * 2 + [noon.timestamp()] * 2 + [np.nan] * 3)
    np.testing.assert_equal(histories.weights, [1, 1, 8, 1] + [np.nan] * 3)
    with pytest.raises(InputError, match="knows only view"):
        read_histories([[{"key": "a", "type": "like"}]], {"a": 0}, {"view": 1})


@pytest.mark.parametrize("slot", SLOTS)
def test_a_returned_item_stays_out(model, slot):
    (best,) = model.recommend([["3-1", "3-2"]], 1, slot=slot)[0]
    assert best not in model.recommend([["3-1", "3-2", {"key": best, "type": "return"}]], 1000, slot=slot)[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"slot": "home"}, "Choose one of next, new, again, basket, similar"),
        ({"slot": "again", "filter_seen": True}, "cannot follow"),
        ({"filter_seen": "no"}, "cannot follow"),
        ({"per_prefix": 0}, "per_prefix takes 1"),
        ({"per_prefix": [1] * 4}, "only 3 levels"),
        ({"new_items": 11}, "Reserve 0 to 10"),
        ({"exclude": [["4-0"], ["4-1"]]}, "one for each of 1 histories"),
        ({"where": "market = 'uk'"}, "where must map"),
        ({"where": {"markt": "uk"}}, 'Did you mean "market"'),
        ({"where": {"market": None}}, "give a text"),
        ({"where": {"market": True}}, "neither numbers nor true or false"),
        ({"where": {"in_stock": {"over": 1}}}, "a range has a number"),
        ({"histories": [[{"item": "3-1"}]]}, 'but no "item"'),
        ({"histories": [[{"time": 5}]]}, "not a missing value"),
        ({"histories": [[{"key": "3-1", "time": "31/05/24"}]]}, "Give a Unix time"),
        ({"histories": [[{"key": "3-1", "time": 5}, "3-2"]]}, "every event or for none"),
    ],
)
def test_a_wrong_request_gets_one_line(model, options, message):
    with pytest.raises(InputError, match=message):
        model.recommend(**{"histories": [["3-1"]]} | options)


def test_where_is_never_passed_over_for_want_of_a_table(recommender, shop):
    with pytest.raises(InputError, match="--catalog"):
        recommender.recommend([[]], where={"in_stock": True})
    for table, message in [({"code": ["3-1"]}, "no key column"), ({"sku": ["x"]}, "holds no key")]:
        with pytest.raises(InputError, match=message):
            recommender.with_catalog(pd.DataFrame(table))


STOCK = """ID,SKU,Market,In stock,Units,Price
11,a,UK ,Yes,3,"$1,299.00"
12,a,NO,no,0,$5.50
13,b,no,TRUE,12.0,$20
14,c,uk,,-1,
15,gone,uk,1,1,$1
"""


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        ({"market": "uk"}, "ac"),
        ({"market": ["de", "no"]}, "ab"),
        ({"market": []}, ""),
        ({"market": ["0", "\ud800"]}, ""),
        ({"market": "uk' OR '1'='1"}, ""),
        ({"in_stock": True}, "ab"),
        ({"in_stock": 0}, "a"),
        ({"in_stock": True, "market": "no"}, "b"),  # each condition is of the same row
        ({"units": 12}, "b"),
        ({"units": True}, "ab"),
        ({"units": {"max": 0}}, "ac"),
        ({"price": {"min": 6, "max": 1299}}, "ab"),
    ],
)
def test_where_reads_cells_as_a_shop_writes_them(tmp_path, where, expected):
    (tmp_path / "stock.csv").write_text(STOCK)
    table = ItemColumns.read(tmp_path / "stock.csv", DataParams(), pl.Series([*"abcd"]))
    assert "".join(np.array([*"abcd"])[table.passing(where)]) == expected


def test_a_number_that_reads_two_ways_is_refused_only_where_it_matters():
    stock = pl.DataFrame({"key": [*"abc"], "units": ["1,500", "0", "#N/A"], "price": ["1.299,50", "12,50", "7"]})
    table = ItemColumns.read(stock, DataParams(), stock["key"])
    assert table.passing({"units": {"min": 1}, "price": 1299.5}).tolist() == [True, False, False]
    with pytest.raises(InputError, match='"1,500" reads two ways'):
        table.passing({"units": {"min": 5}})


def test_a_cell_may_list_values_and_the_file_may_go(tmp_path):
    columns = {"id": [1.0, 2.0, None], "tags": [["x", "y"], [], ["y"]], "vector": [[0.5]] * 3}
    pl.DataFrame(columns).write_parquet(tmp_path / "items.parquet")
    table = ItemColumns.read(tmp_path / "items.parquet", DataParams(), pl.Series(["2", "1"]))
    (tmp_path / "items.parquet").unlink()
    assert table.passing({"tags": "y"}).tolist() == [False, True]
    assert table.on(pl.Series(["1", "3"])).passing({"tags": "x"}).tolist() == [True, False]


def test_mlflow_passes_a_request_on_as_its_server_hands_it_over(recommender, shop):
    ((first,),) = recommender.recommend([["3-1"]], 1, slot="similar")
    asked = {
        "histories": [[{"key": "3-1"}]] * 2,
        "exclude": [[first], ["9-9"]],
        "slot": "similar",
        "per_prefix": [9, 9],
    }
    found = load_predictor(shop.folder / "model")(
        {name: np.array(each) for name, each in asked.items()} | {"details": True}
    )
    assert [[each["key"] for each in items] for items in found] == recommender.recommend(**asked)
    assert found[0][0]["key"] != first == found[1][0]["key"]
