import json

import polars as pl
import pytest

from sidmill.catalog.interactions import read_interactions, read_log_table
from sidmill.catalog.items import read_catalog
from sidmill.params.data import DataParams

KEYS, T = pl.Series(["1", "2", "3"]), 1_690_000_000
SHAPES = {
    "sessions": [
        {
            "session": 7,
            "ts": T,
            "events": [{"aid": 2, "ts": T + 9, "type": "carts"}, {"aid": 1, "ts": T + 1, "type": "clicks"}],
        },
        {"session": 8, "ts": T, "events": []},
        {"session": 9, "ts": T, "events": [{"aid": 3, "ts": T + 5, "type": "clicks"}]},
    ],
    "analytics": [
        {
            "user_id": user,
            "timestamp": T + time,
            "device": {"os": "x"},
            "ecommerce": items and {"items": [{"item_id": items}]},
        }
        for user, time, items in [(7, 9, "2"), (7, 0, None), (7, 1, "1"), (9, 5, "3")]
    ],
    "orders": [
        {
            "id": 50 + time,
            "customer": {"id": user, "city": "x"},
            "created_at": T + time,
            "line_items": [{"id": 9, "product": {"id": item}}],
        }
        for user, time, item in [(7, 9, 2), (7, 1, 1), (9, 5, 3)]
    ],
}


@pytest.mark.parametrize("kind", ["json", "jsonl", "parquet", "memory", "jsonl folder", "parquet folder"])
@pytest.mark.parametrize("shape", SHAPES)
def test_nested_events_are_read_as_the_flat_log(shape, kind, tmp_path):
    records, suffix = SHAPES[shape], kind.split()[0]
    frame = pl.DataFrame(records)
    parts = [slice(0, 1), slice(1, 2), slice(2, None)] if "folder" in kind else [slice(None)]
    for number, part in enumerate(parts):
        file = tmp_path / f"{number}.{suffix}"
        if suffix == "parquet":
            frame[part].write_parquet(file)
        else:
            file.write_text(json.dumps(records) if kind == "json" else "\n".join(map(json.dumps, records[part])))
    data = DataParams(interactions=str(tmp_path if "folder" in kind else file))
    found = read_interactions(data, KEYS, frame if kind == "memory" else None, user_keys=True)
    events = zip(found.users["key"].gather(found.user), KEYS.gather(found.item), found.time - T, strict=True)
    assert sorted(events) == [("7", "1", 1), ("7", "2", 9), ("9", "3", 5)]


@pytest.mark.parametrize("in_memory", [False, True])
def test_of_two_lists_of_items_one_must_be_chosen(in_memory, write, refusal):
    record = {"user": "ann", "viewed": [{"item_id": "1"}], "bought": [{"item_id": "2"}]}
    data = DataParams(interactions=str(write("a.jsonl", json.dumps(record))))
    given = pl.DataFrame([record]) if in_memory else None
    assert 'each of "viewed", "bought" holds items' in refusal(read_interactions, data, KEYS, given).replace(
        " and", ","
    )
    chosen = data.model_copy(update={"item_column": "bought.item_id"})
    assert read_interactions(chosen, KEYS, given).item.tolist() == [1]


def test_a_record_with_an_item_of_its_own_is_one_row(write):
    record = {"item_id": "1", "user": "ann", "title": [{"item_id": "2"}, {"item_id": "Hat"}]}
    path = str(write("a.jsonl", json.dumps(record)))
    assert read_log_table(DataParams(interactions=path)).height == 1
    assert read_catalog(DataParams(path=path)).texts.to_list() == ["2, Hat"]
